"""`log_softmax`, `nll_loss` and probability targets on class shards, each with its own gradient.

These hold whole float32 shards, as their unsharded twins do, but never gather one.
"""

from typing import Any, cast

import torch
from torch import Tensor

from shardloss._api import checks
from shardloss._buffer.fields import SAVED, TOTALS
from shardloss._buffer.options import Options
from shardloss._buffer.tensors import Support, Targets
from shardloss._dtensor.placement import LogitsOnMesh
from shardloss._loss.autograd import OnceDifferentiable, check_backward, linear_map, wrappers_of
from shardloss._loss.call import Call
from shardloss._loss.function import traced_forward
from shardloss._loss.passes import sum_op


def _summed(call: Call, tensor: Tensor, over_batch: bool) -> Any:
    """Every rank gets the whole upstream gradient of a sum over ranks, so it passes through."""
    return linear_map(tensor, Tensor.detach, lambda part: sum_op(call, part, over_batch))


def _any_class(layout: LogitsOnMesh, local: Tensor) -> Call:
    call = layout.call(Targets(local.new_zeros(local.shape[:-1], dtype=torch.int64)))
    return call._replace(options=Options(vocab_size=layout.vocab_size))


class _LogSoftmax(OnceDifferentiable):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, dtype: torch.dtype, call: Call) -> Tensor:
        wide = logits.double() if dtype == torch.float64 else logits
        saved = traced_forward(call, wide, trains=False).saved
        max_logit, sum_exp = (
            saved[:, at].reshape(*logits.shape[:-1], 1) for at in (SAVED.max_logit, SAVED.sum_exp)
        )
        ctx.save_for_backward(logits, max_logit, sum_exp, *wrappers_of(call, [logits]))
        ctx.call = call._replace(wrappers=())
        return (wide - max_logit).sub_(sum_exp.log()).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        check_backward()
        logits, max_logit, sum_exp, *_ = ctx.saved_tensors
        grad = grad.to(max_logit.dtype)
        row_sum = sum_op(ctx.call, grad.sum(-1, keepdim=True), False)
        # From the logits: a log-probability rounded to 16 bits has lost its small complement.
        result = (logits - max_logit).exp_().mul_(-row_sum / sum_exp).add_(grad)
        return result.to(logits.dtype), None, None


def log_softmax(layout: LogitsOnMesh, logits: Tensor, dtype: torch.dtype) -> Any:
    """Return this rank's shard of the result, classes last."""
    local = layout.activation("logits", logits)
    if torch.promote_types(dtype, logits.dtype) != dtype:
        local = local.to(dtype)
    return _LogSoftmax.apply(local, dtype, _any_class(layout, local))


def _reduced(layout: LogitsOnMesh, call: Call, losses: Tensor, weight: Tensor) -> Tensor:
    if (reduction := layout.options.reduction) != "mean":
        return layout.result(losses if reduction == "none" else losses.sum())
    totals = [losses.new_zeros(())] * TOTALS.size
    totals[TOTALS.loss] = losses.sum()
    totals[TOTALS.weight] = weight.sum()
    summed = torch.stack(totals)
    summed = _summed(call, summed, True) if call.batch_groups else summed
    return layout.result(summed[TOTALS.loss] / summed[TOTALS.weight].detach())


def soft_cross_entropy(
    layout: LogitsOnMesh, logits: Tensor, target: Tensor, weight: Tensor | None
) -> Tensor:
    checks.check_floats("target", target, logits)
    if layout.options.ignore_index >= 0:
        raise ValueError("ignore_index does not apply to a target of probabilities; leave it out")
    # Copies, because autograd would not see a DTensor change under its local tensor.
    dtype = torch.promote_types(target.dtype, torch.float32)
    shares = layout.activation("target", target).to(dtype, copy=True)
    if smoothing := layout.options.label_smoothing:
        shares = shares * (1 - smoothing) + smoothing / layout.vocab_size
    if weight is not None:
        checks.check_class_weights(weight, logits)
        if len(weight) != layout.vocab_size:
            raise ValueError(f"weight must have {layout.vocab_size} entries, got {len(weight)}")
        shares = shares * layout.per_class("weight", weight).clone()
    logprobs = log_softmax(layout, logits, torch.promote_types(logits.dtype, torch.float32))
    call = _any_class(layout, logprobs)
    losses = _summed(call, -(shares * logprobs).sum(-1), False)
    return _reduced(layout, call, losses, torch.ones_like(losses))


def _only_value(call: Call, local: Tensor) -> Tensor:
    """The log-sum-exp over a support of one class is that class's value, with the loss's checks."""
    outputs = traced_forward(call, local, trains=False)
    # Subtracting a maximum of +inf has left NaN.
    is_infinite = outputs.saved[:, SAVED.max_logit].isposinf().view(local.shape[:-1])
    return torch.where(is_infinite, torch.inf, cast(Tensor, outputs.results.logsumexp))


def nll_loss(layout: LogitsOnMesh, logprobs: Tensor, call: Call) -> Tensor:
    target, class_weight, _ = call.targets
    counted = target != call.options.ignore_index
    options = call.options._replace(kind="token_stats", reduction="none", has_support=True)
    offsets = torch.arange(target.numel() + 1, device=target.device)
    alone = call._replace(options=options, support=Support(target.flatten(), offsets))
    classes = layout.per_class("classes", torch.arange(layout.vocab_size, device=target.device))
    wanted = target[..., None].clone()  # the caller may change it before the backward pass
    dtype = logprobs.dtype
    picked = linear_map(
        layout.activation("logprobs", logprobs),
        lambda grad: grad.to(dtype)[..., None].where(classes == wanted, 0),
        lambda local: _only_value(alone, local),
    )
    weight = counted.to(picked.dtype)
    if class_weight is not None:
        weight = torch.where(counted, torch.take(class_weight, target * counted), 0)
    return _reduced(layout, call, torch.where(counted, -picked * weight, 0), weight)

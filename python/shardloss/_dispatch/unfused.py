"""`log_softmax`, `nll_loss` and probability targets on class shards, each with its own gradient.

These hold whole float32 shards, as their unsharded twins do, but never gather one.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._api import checks
from shardloss._buffer.fields import RECORD, SAVED, TOTALS
from shardloss._buffer.options import Options
from shardloss._buffer.tensors import Targets
from shardloss._checks import judge
from shardloss._checks.buffer import new_buffer, records_of
from shardloss._dtensor.placement import LogitsOnMesh
from shardloss._loss import passes
from shardloss._loss.autograd import OnceDifferentiable, check_backward, wrappers_of
from shardloss._loss.call import Call, kernels_for
from shardloss._loss.function import traced_forward
from shardloss._loss.ops import Op


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _sum(call: Call, tensor: Tensor, over_batch: bool) -> list[Tensor]:
    total = tensor.clone(memory_format=torch.contiguous_format)
    if over_batch:
        passes.sum_over_batch(call, total)
    else:
        dist.all_reduce(total, group=call.group)
    return [total]


def _pick(call: Call, values: Tensor) -> tuple[Tensor, Tensor]:
    """From `[rows, width]`, each row's value at its target, and the target's local column.

    The buffer is the loss's without slots, so wrong shards and targets fail in the same way.
    """
    kernels = kernels_for(call, values.dtype, values.shape[1])
    target = call.targets.target.flatten()
    plan = kernels.plan._replace(record_size=RECORD.slots)
    if plan.world > 1:
        passes.open_call(call, kernels, plan.buffer_size(len(target)), passes.Opening(trains=False))
    dtype = torch.promote_types(values.dtype, torch.float32)
    buffer = new_buffer(call.targets, plan, dtype, kernels.ledger)
    picked = records_of(buffer, plan)[:, RECORD.picked]
    column = torch.where(target == call.options.ignore_index, -1, target - plan.start)
    if plan.valid_width:
        safe = column.clamp(0, plan.valid_width - 1)
        picked.copy_(torch.where(column == safe, values.gather(1, safe[:, None])[:, 0], 0))
    dist.all_reduce(buffer, group=call.group)
    found = judge.count_faults(judge.findings(buffer, call.targets, plan))
    if plan.refusal or (found.is_cpu and found):
        passes.fail(call, plan, buffer)
    return picked.clone(memory_format=torch.contiguous_format), column


def _fake_pick(call: Call, values: Tensor) -> tuple[Tensor, Tensor]:
    rows = values.shape[0]
    return _widened(values.new_empty(rows)), call.targets.target.new_empty(rows)


sum_op = Op(
    "sum", "Tensor tensor, bool over_batch", 1, _sum, lambda _, x, __: [x.new_empty(x.shape)]
)
pick_op = Op("pick", "Tensor values", 2, _pick, _fake_pick)


class _Summed(OnceDifferentiable):
    """Every rank gets the whole upstream gradient of a sum over ranks, so it passes through."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, call: Call, over_batch: bool) -> Any:
        return sum_op(call, tensor, over_batch)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        check_backward()
        return grad, None, None


class _Picked(OnceDifferentiable):
    @staticmethod
    def forward(ctx: Any, values: Tensor, call: Call) -> Any:
        picked, column = pick_op(call, values)
        ctx.save_for_backward(column)
        ctx.width = values.shape[1]
        ctx.dtype = values.dtype
        return picked

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        check_backward()
        (column,) = ctx.saved_tensors
        hit = torch.arange(ctx.width, device=column.device) == column[:, None]
        return torch.where(hit, grad.to(ctx.dtype)[:, None], 0), None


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
    summed = _Summed.apply(summed, call, True) if call.batch_groups else summed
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
    losses = _Summed.apply(-(shares * logprobs).sum(-1), call, False)
    return _reduced(layout, call, losses, torch.ones_like(losses))


def nll_loss(layout: LogitsOnMesh, logprobs: Tensor, call: Call) -> Tensor:
    local = layout.activation("logprobs", logprobs)
    target, class_weight, _ = call.targets
    picked = _Picked.apply(local.reshape(target.numel(), local.shape[-1]), call).view(target.shape)
    counted = target != call.options.ignore_index
    weight = counted.to(picked.dtype)
    if class_weight is not None:
        weight = torch.where(counted, torch.take(class_weight, target * counted), 0)
    return _reduced(layout, call, torch.where(counted, -picked * weight, 0), weight)

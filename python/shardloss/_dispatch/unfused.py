"""`log_softmax`, `nll_loss` and probability targets on class shards, each with its own gradient.

These hold whole float32 shards, as their unsharded twins do, but never gather one.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._api import checks
from shardloss._contract import faults
from shardloss._contract.fields import RECORD, SAVED, TOTALS
from shardloss._contract.options import Options
from shardloss._contract.plan import Merged, Tokens
from shardloss._engine.autograd import OnceDifferentiable, check_backward, saved_tensors
from shardloss._engine.call import Call, fail, global_mean, kernels_for
from shardloss._engine.logits_loss import forward_op
from shardloss._engine.ops import Op
from shardloss._placement.dtensor import LogitsFrame


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _sum(call: Call, tensor: Tensor, over_batch: bool) -> list[Tensor]:
    total = tensor.clone(memory_format=torch.contiguous_format)
    if over_batch:
        global_mean(total, call)
    else:
        dist.all_reduce(total, group=call.group)
    return [total]


def _pick(call: Call, values: Tensor) -> tuple[Tensor, Tensor]:
    """From `[rows, width]`, each row's value at its target, and the target's local column.

    The buffer is the loss's without slots, so wrong shards and targets fail in the same way.
    """
    plan = kernels_for(call, values, values.shape[1]).plan._replace(record_size=RECORD.slots)
    buffer = faults.new_buffer(call.tokens, plan, torch.promote_types(values.dtype, torch.float32))
    picked, target = faults.records(buffer, plan)[:, RECORD.picked], call.tokens.target.flatten()
    column = torch.where(target == call.options.ignore_index, -1, target - plan.start)
    if plan.live:
        safe = column.clamp(0, plan.live - 1)
        picked.copy_(torch.where(column == safe, values.gather(1, safe[:, None])[:, 0], 0))
    dist.all_reduce(buffer, group=call.group)
    found = faults.count_faults(faults.findings(buffer, call.tokens, plan))
    if plan.refusal or (found.is_cpu and found):
        fail(buffer, plan, call)
    return picked.clone(memory_format=torch.contiguous_format), column


def _fake_pick(call: Call, values: Tensor) -> tuple[Tensor, Tensor]:
    rows = values.shape[0]
    return _widened(values.new_empty(rows)), call.tokens.target.new_empty(rows)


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


class _Local(OnceDifferentiable):
    """`frame.local`. Under `to_local`, older releases give uneven shards' gradients odd strides."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, frame: LogitsFrame) -> Tensor:
        ctx.frame = frame
        return frame.local(tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.frame.like_logits(grad, None), None


class _Picked(OnceDifferentiable):
    @staticmethod
    def forward(ctx: Any, values: Tensor, call: Call) -> Any:
        picked, column = pick_op(call, values)
        ctx.save_for_backward(column)
        ctx.width, ctx.dtype = values.shape[1], values.dtype
        return picked

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        check_backward()
        (column,) = ctx.saved_tensors
        hit = torch.arange(ctx.width, device=column.device) == column[:, None]
        return torch.where(hit, grad.to(ctx.dtype)[:, None], 0), None


def _any_class(local: Tensor, frame: LogitsFrame) -> Call:
    return frame.call(Options(), Tokens(local.new_zeros(local.shape[:-1], dtype=torch.int64)))


class _LogSoftmax(OnceDifferentiable):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, dtype: torch.dtype, frame: LogitsFrame) -> Tensor:
        local = frame.local(logits)
        local = local.double() if dtype == torch.float64 else local
        saved = Merged(*forward_op(_any_class(local, frame), local)).saved
        peak, total = (
            saved[:, at].reshape(*local.shape[:-1], 1) for at in (SAVED.peak, SAVED.total)
        )
        ctx.save_for_backward(logits, peak, total)
        ctx.frame = frame
        return frame.like_logits((local - peak).sub_(total.log()).to(dtype), logits)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        frame, (logits, peak, total) = ctx.frame, saved_tensors(ctx)
        grad = frame.local(grad).to(peak.dtype)
        row_sum = sum_op(_any_class(grad, frame), grad.sum(-1, keepdim=True), False)
        # From the logits: a log-probability rounded to 16 bits has lost its small complement.
        result = (frame.local(logits) - peak).exp_().mul_(-row_sum / total).add_(grad)
        return frame.like_logits(result.to(logits.dtype), logits), None, None


def log_softmax(logits: Tensor, dtype: torch.dtype, frame: LogitsFrame) -> Any:
    if torch.promote_types(dtype, logits.dtype) != dtype:
        logits = logits.to(dtype)
    return _LogSoftmax.apply(logits, dtype, frame)


def _reduced(losses: Tensor, weight: Tensor, call: Call, frame: LogitsFrame) -> Tensor:
    if frame.reduction != "mean":
        return frame.result(losses if frame.reduction == "none" else losses.sum())
    totals = [losses.new_zeros(())] * TOTALS.size
    totals[TOTALS.loss], totals[TOTALS.weight] = losses.sum(), weight.sum()
    summed = torch.stack(totals)
    summed = _Summed.apply(summed, call, True) if call.batch_groups else summed
    return frame.result(summed[TOTALS.loss] / summed[TOTALS.weight].detach())


def soft_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, options: Options, frame: LogitsFrame
) -> Tensor:
    checks.check_floats("target", target, logits)
    classes = frame.vocab_size
    if options.ignore_index >= 0:
        raise ValueError("ignore_index does not apply to a target of probabilities; leave it out")
    shares = _widened(frame.local(target))
    if options.label_smoothing:
        shares = shares * (1 - options.label_smoothing) + options.label_smoothing / classes
    if weight is not None:
        checks.check_class_weights(weight, logits)
        if weight.shape[0] != classes:
            raise ValueError(f"weight must have {classes} entries, got {weight.shape[0]}")
        shares = shares * frame.per_class("weight", weight)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    logprobs = _Local.apply(log_softmax(logits, dtype, frame), frame)
    call = _any_class(logprobs, frame)
    losses = _Summed.apply(-(shares * logprobs).sum(-1), call, False)
    return _reduced(losses, torch.ones_like(losses), call, frame)


def nll_loss(logprobs: Tensor, call: Call, frame: LogitsFrame) -> Tensor:
    local, (target, class_weight, _) = _Local.apply(logprobs, frame), call.tokens
    picked = _Picked.apply(local.reshape(target.numel(), local.shape[-1]), call).view(target.shape)
    counted = target != call.options.ignore_index
    weight = counted.to(picked.dtype)
    if class_weight is not None:
        weight = torch.where(counted, torch.take(class_weight, target * counted), 0)
    return _reduced(torch.where(counted, -picked * weight, 0), weight, call, frame)

"""`log_softmax`, `nll_loss` and probability targets on class shards, each with its own gradient.

These hold whole float32 shards, as their unsharded twins do, but never gather one.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss import _checks, _faults, _ops, _passes, _torch_private
from shardloss._autograd import refuse_second_derivative
from shardloss._dtensor import LogitsFrame
from shardloss._options import Options
from shardloss._plan import Tokens
from shardloss._sharding import Sharding, plan_for


@torch.library.custom_op("shardloss::summed", mutates_args=())
def summed(tensor: Tensor, group_name: str) -> Tensor:
    """The sum over a group. Every rank gets the whole upstream gradient, so it passes through."""
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=_torch_private.group_named(group_name))
    return total


def _pass_through(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    refuse_second_derivative()
    return grad, None


@torch.library.custom_op("shardloss::batch_totals", mutates_args=())
def batch_totals(totals: Tensor, group_names: str) -> Tensor:
    """Like `summed`, for a mean's totals, which also carry the faults of other ranks."""
    totals = totals.clone()
    groups = tuple(map(_torch_private.group_named, group_names.split(" ")))
    _passes.global_mean(totals, Sharding(batch_groups=groups))
    return totals


for _op in (summed, batch_totals):
    _op.register_fake(lambda tensor, _: tensor.new_empty(tensor.shape))
    _op.register_autograd(_pass_through)


def _class_group(frame: LogitsFrame) -> str:
    return frame.mesh.get_group(frame.class_axis).group_name


def _is_set(faults: Tensor) -> bool:
    """Off the CPU, the device asserts instead."""
    return faults.is_cpu and bool(faults)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class _Local(torch.autograd.Function):
    """`frame.local`. Under `to_local`, older releases give uneven shards' gradients odd strides."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, frame: LogitsFrame) -> Tensor:
        ctx.frame = frame
        return frame.local(tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.frame.like_logits(grad, None), None


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, dtype: torch.dtype, frame: LogitsFrame) -> Tensor:
        local = frame.local(logits)
        if dtype == torch.float64:
            local = local.double()
        any_class = Tokens(local.new_zeros(local.shape[:-1], dtype=torch.int64).flatten())
        saved = _ops.loss_op(local, *_ops.pack(any_class, Options("none"), frame.sharding))[4]
        peak, total = (saved[:, field].reshape(*local.shape[:-1], 1) for field in range(2))
        ctx.save_for_backward(logits, peak, total)
        ctx.frame = frame
        return frame.like_logits((local - peak).sub_(total.log()).to(dtype), logits.stride())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative()
        frame = ctx.frame
        with frame.resume():
            logits, peak, total = ctx.saved_tensors
        grad = frame.local(grad).to(peak.dtype)
        row_sum = summed(grad.sum(-1, keepdim=True), _class_group(frame))
        # From the logits: a log-probability rounded to 16 bits has lost its small complement.
        result = (frame.local(logits) - peak).exp_().mul_(-row_sum / total).add_(grad)
        return frame.like_logits(result.to(logits.dtype), logits.stride()), None, None


def log_softmax(logits: Tensor, dtype: torch.dtype, frame: LogitsFrame) -> Any:
    if torch.promote_types(dtype, logits.dtype) != dtype:
        logits = logits.to(dtype)
    return _LogSoftmax.apply(logits, dtype, frame)


def _reduced(losses: Tensor, weight: Tensor, options: Options, frame: LogitsFrame) -> Tensor:
    if not options.reduces:
        return frame.result(losses, False)
    if options.output == "sum":
        return frame.result(losses.sum(), True)
    totals = torch.stack([losses.sum(), weight.sum(), losses.new_zeros(())])
    if frame.sharding.batch_groups:
        totals = batch_totals(totals, " ".join(g.group_name for g in frame.sharding.batch_groups))
    return frame.result(totals[0] / totals[1].detach(), True)


def soft_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, options: Options, frame: LogitsFrame
) -> Tensor:
    _checks.check_floats("target", target, logits)
    classes = logits.shape[frame.class_dim]
    if options.ignore_index >= 0:
        raise ValueError("ignore_index does not apply to a target of probabilities; leave it out")
    if frame.result_dtype is not None:
        frame.result_dtype = torch.promote_types(frame.result_dtype, target.dtype)
    shares = _widened(frame.local(target))
    if options.label_smoothing:
        shares = shares * (1 - options.label_smoothing) + options.label_smoothing / classes
    if weight is not None:
        _checks.check_class_weights(weight, logits)
        if weight.shape[0] != classes:
            raise ValueError(f"weight must have {classes} entries, got {weight.shape[0]}")
        shares = shares * frame.class_weights(weight)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    logprobs = _Local.apply(log_softmax(logits, dtype, frame), frame)
    losses = summed(-(shares * logprobs).sum(-1), _class_group(frame))
    return _reduced(losses, torch.ones_like(losses), options, frame)


@torch.library.custom_op(
    "shardloss::pick",
    mutates_args=(),
    schema=f"(Tensor values, {_ops.CALL_SCHEMA}) -> (Tensor, Tensor)",
)
def pick_op(values: Tensor, *call: Any) -> tuple[Tensor, Tensor]:
    """From `[rows, width]`, each row's value at its target, and the target's local column.

    The buffer is the loss's without slots, so wrong shards and targets fail in the same way.
    """
    tokens, options, sharding = _ops.unpack(call)
    plan = plan_for(options, sharding, tokens, values.shape[1]).without_slots()
    buffer = _faults.new_buffer(tokens, plan, torch.promote_types(values.dtype, torch.float32))
    picked = _faults.records(buffer, plan)[:, 0]
    column = torch.where(tokens.target == options.ignore_index, -1, tokens.target - plan.start)
    if plan.live:
        safe = column.clamp(0, plan.live - 1)
        picked.copy_(torch.where(column == safe, values.gather(1, safe[:, None])[:, 0], 0))
    dist.all_reduce(buffer, group=sharding.group)
    if plan.problem or _is_set(_faults.count_faults(buffer, tokens, plan)):
        _passes.fail(buffer, tokens, plan, sharding)
    return picked.clone(memory_format=torch.contiguous_format), column


@pick_op.register_fake
def _(values: Tensor, *call: Any) -> tuple[Tensor, Tensor]:
    return _widened(values.new_empty(values.shape[0])), call[0].new_empty(values.shape[0])


def _save_pick(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.width, ctx.dtype, ctx.others = inputs[0].shape[1], inputs[0].dtype, len(inputs) - 1


def _pick_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    refuse_second_derivative()
    (column,) = ctx.saved_tensors
    hit = torch.arange(ctx.width, device=column.device) == column[:, None]
    return torch.where(hit, grad.to(ctx.dtype)[:, None], 0), *[None] * ctx.others


pick_op.register_autograd(_pick_backward, setup_context=_save_pick)


def nll_loss(logprobs: Tensor, tokens: Tokens, options: Options, frame: LogitsFrame) -> Tensor:
    local = _Local.apply(logprobs, frame)
    rows = local.reshape(tokens.target.shape[0], local.shape[-1])
    picked, _ = pick_op(rows, *_ops.pack(tokens, options, frame.sharding))
    counted = tokens.target != options.ignore_index
    weight = counted.to(picked.dtype)
    if tokens.weight is not None:
        weight = torch.where(counted, tokens.weight[tokens.target * counted], 0)
    losses = torch.where(counted, -picked * weight, 0)
    return _reduced(losses.view(local.shape[:-1]), weight, options, frame)

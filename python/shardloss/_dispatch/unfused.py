"""`log_softmax`, `nll_loss` and probability targets on class shards, each with its own gradient.

These hold whole float32 shards, as their unsharded twins do, but never gather one.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._api import checks
from shardloss._checks import judge
from shardloss._checks.buffer import new_buffer, records_of
from shardloss._contract.fields import RECORD, SAVED, TOTALS
from shardloss._contract.options import Options
from shardloss._contract.tensors import Targets
from shardloss._engine.autograd import OnceDifferentiable, check_backward, saved_tensors
from shardloss._engine.batch import fail, global_totals
from shardloss._engine.call import Call, kernels_for, open_call
from shardloss._engine.logits import traced_forward
from shardloss._engine.ops import Op
from shardloss._placement.dtensor import LogitsSharding


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _sum(call: Call, tensor: Tensor, over_batch: bool) -> list[Tensor]:
    total = tensor.clone(memory_format=torch.contiguous_format)
    if over_batch:
        global_totals(total, call)
    else:
        dist.all_reduce(total, group=call.group)
    return [total]


def _pick(call: Call, values: Tensor) -> tuple[Tensor, Tensor]:
    """From `[rows, width]`, each row's value at its target, and the target's local column.

    The buffer is the loss's without slots, so wrong shards and targets fail in the same way.
    """
    kernels, target = (
        kernels_for(call, values.dtype, values.shape[1]),
        call.targets.target.flatten(),
    )
    plan = kernels.plan._replace(record_size=RECORD.slots)
    if plan.world > 1:
        open_call(call, kernels, plan.buffer_size(len(target)), trains=False)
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
        fail(buffer, plan, call)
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


class _Local(OnceDifferentiable):
    """`frame.local`. Under `to_local`, older releases give uneven shards' gradients odd strides."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sharding: LogitsSharding) -> Tensor:
        ctx.sharding = sharding
        return sharding.local(tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.sharding.like_logits(grad, None), None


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


def _any_class(local: Tensor, sharding: LogitsSharding) -> Call:
    return sharding.call(Options(), Targets(local.new_zeros(local.shape[:-1], dtype=torch.int64)))


class _LogSoftmax(OnceDifferentiable):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, dtype: torch.dtype, sharding: LogitsSharding) -> Tensor:
        local = sharding.local(logits)
        local = local.double() if dtype == torch.float64 else local
        saved = traced_forward(_any_class(local, sharding), local, trains=False).saved
        max_logit, sum_exp = (
            saved[:, at].reshape(*local.shape[:-1], 1) for at in (SAVED.max_logit, SAVED.sum_exp)
        )
        ctx.save_for_backward(logits, max_logit, sum_exp)
        ctx.sharding = sharding
        return sharding.like_logits((local - max_logit).sub_(sum_exp.log()).to(dtype), logits)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        sharding, (logits, max_logit, sum_exp) = ctx.sharding, saved_tensors(ctx)
        grad = sharding.local(grad).to(max_logit.dtype)
        row_sum = sum_op(_any_class(grad, sharding), grad.sum(-1, keepdim=True), False)
        # From the logits: a log-probability rounded to 16 bits has lost its small complement.
        result = (sharding.local(logits) - max_logit).exp_().mul_(-row_sum / sum_exp).add_(grad)
        return sharding.like_logits(result.to(logits.dtype), logits), None, None


def log_softmax(logits: Tensor, dtype: torch.dtype, sharding: LogitsSharding) -> Any:
    if torch.promote_types(dtype, logits.dtype) != dtype:
        logits = logits.to(dtype)
    return _LogSoftmax.apply(logits, dtype, sharding)


def _reduced(losses: Tensor, weight: Tensor, call: Call, sharding: LogitsSharding) -> Tensor:
    if sharding.reduction != "mean":
        return sharding.result(losses if sharding.reduction == "none" else losses.sum())
    totals = [losses.new_zeros(())] * TOTALS.size
    totals[TOTALS.loss], totals[TOTALS.weight] = losses.sum(), weight.sum()
    summed = torch.stack(totals)
    summed = _Summed.apply(summed, call, True) if call.batch_groups else summed
    return sharding.result(summed[TOTALS.loss] / summed[TOTALS.weight].detach())


def soft_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: Options,
    sharding: LogitsSharding,
) -> Tensor:
    checks.check_floats("target", target, logits)
    classes = sharding.vocab_size
    if options.ignore_index >= 0:
        raise ValueError("ignore_index does not apply to a target of probabilities; leave it out")
    # Copies, because autograd would not see a DTensor change under its local tensor.
    shares = sharding.local(target).to(torch.promote_types(target.dtype, torch.float32), copy=True)
    if options.loss.label_smoothing:
        shares = (
            shares * (1 - options.loss.label_smoothing) + options.loss.label_smoothing / classes
        )
    if weight is not None:
        checks.check_class_weights(weight, logits)
        if weight.shape[0] != classes:
            raise ValueError(f"weight must have {classes} entries, got {weight.shape[0]}")
        shares = shares * sharding.per_class("weight", weight).clone()
    dtype = torch.promote_types(logits.dtype, torch.float32)
    logprobs = _Local.apply(log_softmax(logits, dtype, sharding), sharding)
    call = _any_class(logprobs, sharding)
    losses = _Summed.apply(-(shares * logprobs).sum(-1), call, False)
    return _reduced(losses, torch.ones_like(losses), call, sharding)


def nll_loss(logprobs: Tensor, call: Call, sharding: LogitsSharding) -> Tensor:
    local, (target, class_weight, _) = _Local.apply(logprobs, sharding), call.targets
    picked = _Picked.apply(local.reshape(target.numel(), local.shape[-1]), call).view(target.shape)
    counted = target != call.options.ignore_index
    weight = counted.to(picked.dtype)
    if class_weight is not None:
        weight = torch.where(counted, torch.take(class_weight, target * counted), 0)
    return _reduced(torch.where(counted, -picked * weight, 0), weight, call, sharding)

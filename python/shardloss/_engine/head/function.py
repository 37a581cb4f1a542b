"""Any kind of call on a head, with any objective, under autograd."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardloss._checks.agreement import Agreement
from shardloss._contract.results import TokenStats
from shardloss._engine import ops
from shardloss._engine.autograd import OnceDifferentiable, mark_constants, restore, save
from shardloss._engine.call import Call, without_tokens
from shardloss._engine.head import compile, passes
from shardloss._engine.head.data_parallel import DataParallelTokens, DataRanks
from shardloss._engine.head.objectives import Objective, OwnReduction, TokenLoss, TokenLossObjective
from shardloss._engine.head.products import Head
from shardloss._engine.head.step import Request, needs_of
from shardloss._engine.head.tokens import ReplicatedTokens
from shardloss._engine.sharding import LOCAL, Sharding
from shardloss._engine.teacher import aligned


class HeadLoss(OnceDifferentiable):
    """`tensors` are those of the step's heads, which autograd must see as arguments."""

    @staticmethod
    def forward(
        ctx: Any, step: Any, sharding: Sharding, *tensors: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """`step` is a `Step`, or a tracer's `Request`."""
        outputs, ctx.formed = (compile if step.needs.traced else passes).forward(step)
        results, constants = step.objective.outputs(outputs.results)
        save(ctx, step.call, sharding, outputs, *tensors)
        mark_constants(ctx, constants)
        # Only saved tensors may wait for the backward pass, since hooks may move those.
        ctx.step = replace(step, call=ctx.call, head=None, teacher=None)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved, totals, tensors = restore(ctx)
        head, teacher = compile.unflatten_heads(tensors)
        step = replace(ctx.step, call=call, head=head, teacher=teacher)
        upstream = step.objective.upstream(grads, totals)
        if step.objective.is_sum and upstream.value is None:
            upstream = upstream._replace(value=saved.new_zeros(()))
        # The first backward pass uses up what the forward pass formed. Any later one recomputes.
        formed, ctx.formed = ctx.formed, None
        is_traced = not call.options.head.data_parallel and ops.is_traced(*head, saved, *upstream)
        if step.needs.traced and formed is not None:
            found = compile.scale(step, formed, saved, upstream)
        elif step.needs.traced or is_traced:
            found = compile.recompute(step, saved, upstream)
        else:
            found = passes.backward(step, formed, saved, upstream)
        return None, None, *compile.flatten_heads(found, None)


def _apply(step: Request, sharding: Sharding) -> Sequence[Any]:
    tensors = compile.flatten_heads(step.head, step.teacher)
    results: Sequence[Any] = HeadLoss.apply(step, sharding, *tensors)
    return results


def _request(
    call: Call,
    dtype: torch.dtype,
    heads: tuple[Head, Head | None],
    loss: TokenLoss | None,
    traced: bool,
) -> Request:
    objective = Objective(call, dtype) if loss is None else TokenLossObjective(call, dtype, loss)
    needs = needs_of(call, dtype, heads[0], objective, traced)
    return Request(call, dtype, *heads, objective, needs)


def _on_replicated_tokens(
    call: Call,
    dtype: torch.dtype,
    *tensors: Any,
    sharding: Sharding = LOCAL,
    loss: TokenLoss | None = None,
) -> Sequence[Any]:
    traced = ops.is_traced(*tensors, *call.targets, call.ids, *(call.support or ()))
    request = _request(call, dtype, compile.unflatten_heads(tensors), loss, traced)
    return _apply(request if traced else request.on(ReplicatedTokens(call)), sharding)


_recorded = ops.Differentiable(
    "head_loss", f"ScalarType dtype, {compile.HEADS}", _on_replicated_tokens
)


def _aligned(call: Call, dtype: torch.dtype, head: Head, teacher: Head, size: int) -> Head:
    with torch.no_grad():
        return Head(
            teacher.input, *aligned(call, size, teacher[1:], 0, head.weight.shape[0], dtype)
        )


def head_loss(
    call: Call,
    dtype: torch.dtype,
    head: Head,
    teacher: Head | None,
    teacher_size: int | None,
    loss: TokenLoss | None,
    sharding: Sharding,
) -> Sequence[Any]:
    """Return the fields of the kind's results, all local. With a `loss`, its sum comes first.

    `dtype` is that of the products. A `teacher_size` says that the teacher's shard is cut from so
    many classes, and has yet to be lined up with the student's.
    """
    if teacher is not None and teacher_size is not None:
        teacher = _aligned(call, dtype, head, teacher, teacher_size)
    tensors = compile.flatten_heads(head, teacher)
    if loss is None and ops.records_autograd():
        return _recorded(call, dtype, *tensors)
    if loss is None or not ops.is_traced(*head, *call.targets, *loss.per_token):
        return _on_replicated_tokens(call, dtype, *tensors, sharding=sharding, loss=loss)
    # Custom ops take no callables, so `loss_fn` runs outside.
    stats = head_loss(call, dtype, head, None, None, None, sharding)
    target = call.targets.target
    flat = TokenStats._make(x if x is None else x[None].flatten(0, target.dim()) for x in stats)
    per_token = [each.clone() for each in loss.per_token]  # a DTensor's changes would go unseen
    total = loss.total(flat, per_token, target.flatten() == call.options.ignore_index)
    return total, *(x if x is None else x.detach() for x in stats)


def data_parallel_head_loss(
    call: Call,
    dtype: torch.dtype,
    head: Head,
    teacher: Head | None,
    teacher_size: int | None,
    loss: TokenLoss | None,
    sharding: Sharding,
    ranks: DataRanks,
    agreement: Agreement,
) -> Sequence[Any]:
    """Return what `head_loss` does, for this rank's own tokens."""
    request = _request(call, dtype, (head, teacher), loss, traced=False)
    tokens = DataParallelTokens(call, ranks, agreement)
    request = replace(request, needs=tokens.agree(request, teacher_size))
    if call.options.reduction != "none":
        per_token = call._replace(options=call.options._replace(reduction="none"))
        request = replace(request, call=per_token, objective=OwnReduction(call, tokens, dtype))
    # The kernels' faults reach a replica's own ranks anyway, and on a GPU they end the job.
    may_fail_alone = loss is not None or (ranks.replicas and head.input.is_cpu)
    with agreement.sharing_errors() if may_fail_alone else nullcontext():
        if teacher is not None and teacher_size is not None:
            teacher = _aligned(without_tokens(call), dtype, head, teacher, teacher_size)
        return _apply(replace(request, teacher=teacher).on(tokens), sharding)

"""Any kind of call on a head, with any objective, under autograd."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardloss._buffer.results import TokenStats
from shardloss._buffer.tensors import Results
from shardloss._head import compile, passes
from shardloss._head.batches import agree
from shardloss._head.data_parallel import DataRanks
from shardloss._head.objectives import OwnReduction, TokenLoss
from shardloss._head.products import Head
from shardloss._head.step import Request, make_request
from shardloss._loss import ops
from shardloss._loss.autograd import OnceDifferentiable, restore, save
from shardloss._loss.call import Call
from shardloss._loss.teacher import aligned


class HeadLoss(OnceDifferentiable):
    """`tensors` are those of the step's heads, which autograd must see as arguments."""

    @staticmethod
    def forward(ctx: Any, step: Any, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        """`step` is a `Step`, or a tracer's `Request`."""
        outputs, ctx.formed = (compile if step.traced else passes).forward(step)
        outputs = outputs._replace(results=step.objective.finish(outputs.results))
        save(ctx, step.call, outputs, *tensors)
        # Only saved tensors may wait for the backward pass, since hooks may move those.
        ctx.step = replace(step, call=ctx.call, head=None, teacher=None, in_forward=False)
        return tuple(outputs.results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved, upstream, tensors = restore(ctx, grads)
        head, teacher = compile.unflatten_heads(tensors)
        step = replace(ctx.step, call=call, head=head, teacher=teacher)
        if step.objective.is_sum and upstream.value is None:
            upstream = upstream._replace(value=saved.new_zeros(()))
        # The first backward pass uses up what the forward pass formed. Any later one recomputes.
        formed, ctx.formed = ctx.formed, None
        is_traced = not call.options.data_parallel and ops.is_traced(*head, saved, *upstream)
        if step.traced and formed is not None:
            found = compile.scale(step, formed, saved, upstream)
        elif step.traced or is_traced:
            found = compile.recompute(step, saved, upstream)
        else:
            found = passes.backward(step, formed, saved, upstream)
        return None, *compile.flatten_heads(found, None)


def _apply(step: Request) -> Any:
    return HeadLoss.apply(step, *compile.flatten_heads(step.head, step.teacher))


def _on_replicated_tokens(
    call: Call, dtype: torch.dtype, *tensors: Tensor | None, loss: TokenLoss | None = None
) -> Any:
    traced = ops.is_traced(*tensors, *call.tensors())
    request = make_request(call, dtype, *compile.unflatten_heads(tensors), loss, traced)
    return _apply(request if traced else request.on_replicated_tokens())


_recorded = ops.Differentiable(
    "head_loss", f"ScalarType dtype, {compile.HEADS}", _on_replicated_tokens, ops.RESULTS
)


def _lined_up(call: Call, dtype: torch.dtype, head: Head, teacher: Head | None) -> Head | None:
    if teacher is None or call.options.teacher_vocab_size is None:
        return teacher
    with torch.no_grad():
        return Head(teacher.input, *aligned(call, 0, head.weight.shape[0], dtype, *teacher[1:]))


def _on_own_tokens(request: Request, ranks: DataRanks) -> Results:
    step = agree(request, ranks)
    call = step.call
    # The kernels' faults reach a replica's own ranks anyway, and on a GPU they end the job.
    has_replicas = len(ranks.agreement.groups) > 1
    may_fail_alone = step.objective.name == "loss_fn" or (has_replicas and step.head.input.is_cpu)
    if call.options.reduction != "none":
        per_token = call._replace(options=call.options._replace(reduction="none"))
        step = replace(step, call=per_token, objective=OwnReduction(call, step.tokens, step.dtype))
    with ranks.agreement.sharing_errors() if may_fail_alone else nullcontext():
        teacher = _lined_up(step.call.without_tokens(), step.dtype, step.head, step.teacher)
        return Results(*_apply(replace(step, teacher=teacher)))


def head_loss(
    call: Call,
    dtype: torch.dtype,
    head: Head,
    teacher: Head | None,
    loss: TokenLoss | None,
    ranks: DataRanks | None,
) -> Results:
    """`dtype` is that of the matmuls. With `ranks`, each has its own tokens."""
    if ranks is not None:
        return _on_own_tokens(make_request(call, dtype, head, teacher, loss, traced=False), ranks)
    tensors = compile.flatten_heads(head, _lined_up(call, dtype, head, teacher))
    if loss is None:
        return Results(*_recorded(call, dtype, *tensors))
    if not ops.is_traced(*head, *call.targets, *loss.per_token):
        return Results(*_on_replicated_tokens(call, dtype, *tensors, loss=loss))
    # Custom ops take no callables, so `loss_fn` runs outside.
    results = Results(*_recorded(call, dtype, *tensors))
    target = call.targets.target
    stats = TokenStats._make(results.map(lambda result: result[None].flatten(0, target.dim()))[:4])
    per_token = [rows.clone() for rows in loss.per_token]  # a DTensor's changes would go unseen
    total = loss.total(stats, per_token, target.flatten() == call.options.ignore_index)
    return results.map(Tensor.detach)._replace(total=total)

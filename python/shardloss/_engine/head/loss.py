"""Any kind of call on a head, with any objective, under autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._contract.results import TokenStats
from shardloss._engine import ops
from shardloss._engine.autograd import OnceDifferentiable, mark_constants, restore, save
from shardloss._engine.call import Call
from shardloss._engine.head import step as passes
from shardloss._engine.head import traced
from shardloss._engine.head.gradients import Gradients
from shardloss._engine.head.objectives import Objective, TokenLoss, TokenLossObjective
from shardloss._engine.head.precision import Precision
from shardloss._engine.head.projection import Head
from shardloss._engine.head.setup import Request, Setup
from shardloss._engine.sharding import LOCAL, Sharding


class HeadLoss(OnceDifferentiable):
    """Takes local tensors, as `flatten_heads` lists them, and gives local results."""

    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        request: Request,
        objective: Objective,
        sharding: Sharding,
        *tensors: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        heads, ctx.request, ctx.objective = traced.unflatten_heads(tensors), request, objective
        if request.traced:
            (outputs, ctx.pending), ctx.exchange = (
                traced.forward(call, request, objective, *heads),
                None,
            )
        else:
            step = Setup(call, request, *heads)
            (outputs, ctx.pending), ctx.exchange = passes.forward(step, objective), step.exchange
        results, constants = objective.outputs(outputs.results)
        save(ctx, call, sharding, outputs, *tensors)
        mark_constants(ctx, constants)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved, totals, tensors = restore(ctx)
        (head, teacher), request, objective = (
            traced.unflatten_heads(tensors),
            ctx.request,
            ctx.objective,
        )
        upstream = objective.upstream(grads, totals)
        if objective.is_sum and upstream.value is None:
            upstream = upstream._replace(value=saved.new_zeros(()))
        # The first backward pass uses up what the forward pass left. Any later one recomputes.
        pending, ctx.pending = ctx.pending, None
        if isinstance(pending, Gradients):
            factor = objective.factor(upstream, Precision(request.dtype).is_float16)
            found = traced.scale(call, request, head, pending, factor)
        elif ops.is_traced(*head, saved, *upstream):
            found = traced.recompute(
                call, request, head, teacher, saved, objective.of_results(upstream)
            )
        else:
            step = Setup(call, request, head, teacher, ctx.exchange)
            saved = saved[: step.exchange.selected]
            found = passes.backward(step, pending or passes.Recompute(), objective, saved, upstream)
        return None, None, None, None, *found, None, None, None


def _apply(
    call: Call,
    dtype: torch.dtype,
    *tensors: Tensor | None,
    sharding: Sharding = LOCAL,
    objective: Objective | None = None,
) -> Sequence[Any]:
    objective, grad_mode = objective or Objective(call), torch.is_grad_enabled()
    input, weight, bias = (grad_mode and x is not None and x.requires_grad for x in tensors[:3])
    in_checkpoint = grad_mode and _torch_private.in_checkpoint()
    # A checkpoint would keep early gradients, and form them a second time.
    early = objective.is_sum and (input or weight or bias) and not in_checkpoint
    early = early and Precision(dtype).can_accumulate(call)
    is_traced = ops.is_traced(*tensors, *call.targets, call.ids)
    request = Request(dtype, input, weight, bias, in_checkpoint, early, is_traced)
    results: Sequence[Any] = HeadLoss.apply(call, request, objective, sharding, *tensors)
    return results


_recorded = ops.Differentiable("head_loss", f"ScalarType dtype, {traced.HEADS}", _apply)


def head_loss(
    call: Call, dtype: torch.dtype, head: Head, teacher: Head | None, sharding: Sharding
) -> Sequence[Any]:
    """The fields of the kind's results, all local."""
    tensors = traced.flatten_heads(head, teacher)
    if ops.records_autograd():
        return _recorded(call, dtype, *tensors)
    return _apply(call, dtype, *tensors, sharding=sharding)


def head_token_loss(
    call: Call, dtype: torch.dtype, head: Head, loss: TokenLoss, sharding: Sharding
) -> Sequence[Any]:
    """The sum, and then the detached statistics, all local."""
    if not ops.is_traced(*head, *call.targets, *loss.per_token):
        tensors, objective = traced.flatten_heads(head, None), TokenLossObjective(call, loss)
        return _apply(call, dtype, *tensors, sharding=sharding, objective=objective)
    # No op can hold a function.
    stats, target = head_loss(call, dtype, head, None, sharding), call.targets.target
    flat = TokenStats._make(x if x is None else x[None].flatten(0, target.dim()) for x in stats)
    per_token = [each.clone() for each in loss.per_token]  # a DTensor's changes would go unseen
    total = loss.total(flat, per_token, target.flatten() == call.options.ignore_index)
    return total, *(x if x is None else x.detach() for x in stats)

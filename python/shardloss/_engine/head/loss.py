"""Any kind of call on a head, with any objective, under autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardloss._contract.results import TokenStats
from shardloss._engine import ops
from shardloss._engine.autograd import OnceDifferentiable, mark_constants, restore, save
from shardloss._engine.call import Call
from shardloss._engine.head import step as passes
from shardloss._engine.head import traced
from shardloss._engine.head.exchange import ReplicatedTokens
from shardloss._engine.head.gradients import Gradients
from shardloss._engine.head.objectives import Objective, OwnReduction, TokenLoss, TokenLossObjective
from shardloss._engine.head.own_tokens import DataRanks, OwnTokens
from shardloss._engine.head.precision import Precision
from shardloss._engine.head.projection import Head
from shardloss._engine.head.request import Request, make_request
from shardloss._engine.head.sparse_setup import make_setup
from shardloss._engine.sharding import LOCAL, Sharding


class HeadCall(NamedTuple):
    """With local tensors."""

    call: Call
    dtype: torch.dtype  # of the products
    head: Head
    teacher: Head | None
    loss: TokenLoss | None
    sharding: Sharding


class HeadLoss(OnceDifferentiable):
    """Takes local tensors, as `flatten_heads` lists them, and gives local results."""

    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        request: Request,
        objective: Objective,
        exchange: ReplicatedTokens | None,
        sharding: Sharding,
        *tensors: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        heads = traced.unflatten_heads(tensors)
        ctx.request, ctx.objective, ctx.exchange = request, objective, exchange
        if request.traced:
            outputs, ctx.pending = traced.forward(call, request, objective, *heads)
        else:
            step = make_setup(call, request, *heads, exchange)
            outputs, ctx.pending = passes.forward(step, objective)
        results, constants = objective.outputs(outputs.results)
        save(ctx, call, sharding, outputs, *tensors)
        mark_constants(ctx, constants)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved, totals, tensors = restore(ctx)
        head, teacher = traced.unflatten_heads(tensors)
        request, objective = ctx.request, ctx.objective
        upstream = objective.upstream(grads, totals)
        if objective.is_sum and upstream.value is None:
            upstream = upstream._replace(value=saved.new_zeros(()))
        # The first backward pass uses up what the forward pass left. Any later one recomputes.
        pending, ctx.pending = ctx.pending, None
        if isinstance(pending, Gradients):
            factor = objective.factor(upstream, Precision(request.dtype).is_float16)
            found = traced.scale(call, request, head, pending, factor)
        elif not isinstance(ctx.exchange, OwnTokens) and ops.is_traced(*head, saved, *upstream):
            upstream = objective.of_results(upstream)
            found = traced.recompute(call, request, head, teacher, saved, upstream)
        else:
            step = make_setup(call, request, head, teacher, ctx.exchange)
            pending = pending or passes.Recompute()
            found = passes.backward(step, pending, objective, saved[step.rows], upstream)
        return None, None, None, None, None, *found, None, None, None


def _apply(
    call: Call,
    dtype: torch.dtype,
    *tensors: Any,
    sharding: Sharding = LOCAL,
    objective: Objective | None = None,
) -> Sequence[Any]:
    objective = objective or Objective(call)
    is_traced = ops.is_traced(*tensors, *call.targets, call.ids, *(call.support or ()))
    request = make_request(call, dtype, Head(*tensors[:3]), objective.is_sum, is_traced)
    exchange = None if is_traced else ReplicatedTokens(call)
    results: Sequence[Any] = HeadLoss.apply(call, request, objective, exchange, sharding, *tensors)
    return results


_recorded = ops.Differentiable("head_loss", f"ScalarType dtype, {traced.HEADS}", _apply)


def head_loss(given: HeadCall) -> Sequence[Any]:
    """The fields of the kind's results, all local. With a `loss`, its sum comes before them."""
    call, dtype, head, teacher, loss, sharding = given
    tensors = traced.flatten_heads(head, teacher)
    if loss is None and ops.records_autograd():
        return _recorded(call, dtype, *tensors)
    if loss is None or not ops.is_traced(*head, *call.targets, *loss.per_token):
        objective = None if loss is None else TokenLossObjective(call, loss)
        return _apply(call, dtype, *tensors, sharding=sharding, objective=objective)
    # No op can hold a function.
    stats, target = head_loss(given._replace(loss=None)), call.targets.target
    flat = TokenStats._make(x if x is None else x[None].flatten(0, target.dim()) for x in stats)
    per_token = [each.clone() for each in loss.per_token]  # a DTensor's changes would go unseen
    total = loss.total(flat, per_token, target.flatten() == call.options.ignore_index)
    return total, *(x if x is None else x.detach() for x in stats)


def own_tokens_loss(
    given: HeadCall, ranks: DataRanks, aligned_teacher: Callable[[], Head | None]
) -> Sequence[Any]:
    """The same with `data_parallel`. Aligning is a collective, so it follows the roll call."""
    call, dtype, head, teacher, loss, sharding = given
    objective = Objective(call) if loss is None else TokenLossObjective(call, loss)
    request = make_request(call, dtype, head, objective.is_sum, traced=False)
    heads = [head] if teacher is None else [head, teacher]
    exchange = OwnTokens(call, request, heads, objective.name, ranks)
    if call.options.reduction != "none":
        objective = OwnReduction(call, exchange, Precision(dtype).one(call))
        call = call._replace(options=call.options._replace(reduction="none"))
    tensors = traced.flatten_heads(head, aligned_teacher())
    results = HeadLoss.apply(call, exchange.request, objective, exchange, sharding, *tensors)
    return tuple(results)

"""What every autograd function here shares."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._contract.options import SUPPORT_KINDS
from shardloss._contract.tensors import Outputs, Support, Targets
from shardloss._engine.call import Call
from shardloss._engine.sharding import Sharding


class OnceDifferentiable(torch.autograd.Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError("shardloss does not support forward-mode differentiation")


def check_backward() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "shardloss does not support double backward: its gradient cannot be differentiated. "
            "Call backward without create_graph=True"
        )
    if _torch_private.batches_gradients() or _torch_private.under_transform():
        raise NotImplementedError(
            "shardloss does not support batched gradients, as from is_grads_batched, vectorize or "
            "vmap. Run a backward pass for each"
        )


def saved_tensors(ctx: Any) -> Any:
    """Starts a backward pass whose `ctx` holds a sharding."""
    check_backward()
    if ctx.sharding.resume is None:
        return ctx.saved_tensors
    with ctx.sharding.resume():
        return ctx.saved_tensors


def save(
    ctx: Any, call: Call, sharding: Sharding, outputs: Outputs, *inputs: Tensor | None
) -> None:
    """So that a tensor which changes before the backward pass is either copied or noticed."""
    ctx.set_materialize_grads(False)
    totals = outputs.totals if call.options.reduction == "mean" else None
    given = [*call.targets, call.ids, call.teacher, *(call.support or ()), *inputs]
    for index, tensor in enumerate(given):
        # Such a tensor cannot be saved, because nothing counts its changes.
        if tensor is not None and tensor.is_inference() and ctx.next_functions:
            given[index] = tensor.clone()
    originals = () if sharding.is_local else sharding.originals(given)
    ctx.save_for_backward(outputs.saved, totals, *given, *originals)
    if call.teacher is not None or call.support is not None:
        call = call._replace(teacher=None, support=None)  # the node outlives its backward pass
    ctx.call, ctx.sharding = call, sharding


def restore(ctx: Any) -> tuple[Call, Tensor, Tensor | None, list[Tensor]]:
    """The call, the rows' saved numbers, a mean's totals, and the inputs and originals."""
    saved, totals, target, weight, temperature, ids, teacher, *inputs = saved_tensors(ctx)
    call = ctx.call
    own_target, own_weight, own_temperature = call.targets
    unchanged = target is own_target and weight is own_weight and temperature is own_temperature
    if not (unchanged and ids is call.ids and teacher is None):  # hooks may replace tensors
        call = call._replace(targets=Targets(target, weight, temperature), ids=ids, teacher=teacher)
    if call.options.kind in SUPPORT_KINDS:
        return call._replace(support=Support(*inputs[:2])), saved, totals, inputs[2:]
    return call, saved, totals, inputs


def mark_constants(ctx: Any, results: Sequence[Tensor | None]) -> None:
    ctx.mark_non_differentiable(*(each for each in results if each is not None))

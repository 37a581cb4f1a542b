"""What every autograd function here shares."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._buffer.tensors import Outputs, Upstream, new_tuple
from shardloss._loss.call import CALL_TENSORS, Call

Map = Callable[[Tensor], Any]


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


class _LinearMap(OnceDifferentiable):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, transpose: Map, function: Map) -> Any:
        ctx.transpose = transpose
        return function(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        check_backward()
        return ctx.transpose(grad), None, None


def linear_map(tensor: Tensor, transpose: Map, function: Map = Tensor.detach) -> Any:
    """Return `function(tensor)`, by default the tensor itself, with `transpose` as its backward."""
    return _LinearMap.apply(tensor, transpose, function)


def nodes_behind(last: Any, ends: Sequence[object] = ()) -> Iterator[Any]:
    """Yield a node and each that precedes it, once. The walk stops short of the `ends`."""
    seen = {None, *ends}
    pending = [last]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            yield node


def wrappers_of(call: Call, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """Return what to save beside `tensors`, so that autograd sees every change to those."""
    if not call.wrappers or _torch_private.saved_tensor_hooks() is not None:
        return []  # under hooks autograd counts no changes, and they would copy these as well
    return [wrapper for wrapper in call.wrappers if _torch_private.shares_memory(tensors, wrapper)]


def save(ctx: Any, call: Call, outputs: Outputs, *inputs: Tensor | None) -> None:
    """End a forward pass, so that a tensor which changes before its backward pass is noticed."""
    ctx.set_materialize_grads(False)
    results = outputs.results
    if results.total is not None or results.ids is not None or results.divergence is not None:
        constants = results[3:] if results.total is None else results[:-1]
        ctx.mark_non_differentiable(*(result for result in constants if result is not None))
    tensors = [*call.tensors(), *inputs]
    for index, tensor in enumerate(tensors):
        # Such a tensor cannot be saved, because nothing counts its changes.
        if tensor is not None and tensor.is_inference() and ctx.next_functions:
            tensors[index] = tensor.clone()
    totals = outputs.totals if call.options.reduction == "mean" else None
    ctx.save_for_backward(outputs.saved, totals, *tensors, *wrappers_of(call, tensors))
    if call.teacher is not None or call.support is not None or call.wrappers:
        call = call._replace(teacher=None, support=None, wrappers=())  # the node outlives them
    ctx.call = call


def restore(
    ctx: Any, grads: Sequence[Tensor | None]
) -> tuple[Call, Tensor, Upstream, list[Tensor]]:
    """Start a backward pass, from the gradients of the `Results`.

    Return the call, the saved numbers, their gradients, and the inputs followed by the wrappers.
    """
    check_backward()
    saved, totals, *tensors = ctx.saved_tensors
    call = ctx.call.with_tensors(tensors[:CALL_TENSORS])
    value, logsumexp, entropy, *_, total = grads
    if total is not None:
        value = total
    elif value is not None and call.ids is not None:
        value = value.reshape(-1, value.shape[-1])
    else:
        value = _per_row(value)
    if call.options.kind == "token_stats":
        logsumexp, entropy = map(_per_row, (logsumexp, entropy))
    upstream = new_tuple(Upstream, (value, logsumexp, entropy, totals))
    return call, saved, upstream, tensors[CALL_TENSORS:]


def _per_row(grad: Tensor | None) -> Tensor | None:
    return grad if grad is None or grad.dim() < 2 else grad.reshape(-1)

"""What every autograd function here shares."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._contract.plan import Merged, Tokens, Upstream
from shardloss._engine.call import NO_OTHERS, Call, Others
from shardloss._engine.frame import Frame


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
    """Starts a backward pass whose `ctx` holds a frame."""
    check_backward()
    if ctx.frame.resume is None:
        return ctx.saved_tensors
    with ctx.frame.resume():
        return ctx.saved_tensors


def keep(
    ctx: Any, call: Call, frame: Frame, merged: Merged, *inputs: Tensor | None
) -> tuple[Tensor, ...]:
    """Saves what `restore` gives back, and returns those results that were asked for."""
    ctx.set_materialize_grads(False)
    others = () if call.others is NO_OTHERS else call.others
    ctx.save_for_backward(*call.tokens, merged.saved, merged.totals, *others, *inputs)
    # The node outlives its backward pass, and must not keep a teacher's logits alive.
    ctx.call, ctx.frame = call._replace(others=Others()) if others else call, frame
    if not (others or call.options.token_stats or call.options.k):
        return (frame.result(merged.value),)
    results = *merged[:4], merged.divergence, merged.cross_entropy
    return tuple(frame.result(result) for result in results if result is not None)


def _per_row(
    grad: Tensor | None, frame: Frame, dtype: torch.dtype, ids: int | None = None
) -> Tensor | None:
    if grad is None:
        return None
    grad = frame.upstream(grad)
    grad = grad.reshape(-1, ids) if ids else grad.reshape(-1) if grad.dim() > 1 else grad
    return grad if grad.dtype is dtype else grad.to(dtype)


def restore(
    ctx: Any, grads: Sequence[Tensor | None]
) -> tuple[Call, Tensor, Upstream, list[Tensor]]:
    """The call, the rows' saved numbers, the local gradients of the results, and the inputs."""
    frame, call = ctx.frame, ctx.call
    target, weight, temperature, saved, totals, *inputs = saved_tensors(ctx)
    if target is not call.tokens.target:  # saved-tensor hooks give back copies
        call = call._replace(tokens=Tokens(target, weight, temperature))
    if call.others is not NO_OTHERS:
        count = len(Others._fields)
        call, inputs = call._replace(others=Others(*inputs[:count])), inputs[count:]
    value, logsumexp, entropy = _per_row(grads[0], frame, saved.dtype, call.options.ids), None, None
    if call.options.token_stats:
        logsumexp, entropy = (_per_row(grad, frame, saved.dtype) for grad in (*grads, None)[1:3])
    totals = totals if call.options.reduction == "mean" else None
    return call, saved, Upstream(value, logsumexp, entropy, totals), inputs

"""The loss of logits under autograd. Eager and traced calls run the same function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._contract.plan import Merged, Upstream
from shardloss._engine import overwriting, rows
from shardloss._engine.autograd import OnceDifferentiable, keep, restore
from shardloss._engine.call import Call, kernels_for
from shardloss._engine.frame import LOCAL, Frame
from shardloss._engine.kinds import kind_of
from shardloss._engine.ops import Differentiable, Op, is_traced

UPSTREAM = (
    "Tensor saved, Tensor? of_value, Tensor? of_logsumexp, Tensor? of_entropy, Tensor? totals"
)


def fake_merged(call: Call, dtype: torch.dtype) -> Merged:
    like = call.tokens.target.new_empty(0, dtype=torch.promote_types(dtype, torch.float32))
    return kind_of(call.options).fake(call, like)


def _forward(call: Call, logits: Tensor) -> Merged:
    return rows.forward(call, kernels_for(call, logits, logits.shape[-1]), logits)


def _backward(call: Call, logits: Tensor, saved: Tensor, *upstream: Tensor | None) -> list[Tensor]:
    kernels, out = kernels_for(call, logits, logits.shape[-1]), torch.empty_like(logits)
    return [rows.backward(call, kernels, logits, saved.contiguous(), Upstream(*upstream), out)]


forward_op = Op(
    "logits_forward",
    "Tensor logits",
    len(Merged._fields),
    _forward,
    lambda call, logits: fake_merged(call, logits.dtype),
)
backward_op = Op(
    "logits_backward",
    f"Tensor logits, {UPSTREAM}",
    1,
    _backward,
    lambda call, logits, *rest: [torch.empty_like(logits)],
    communicates=False,
)


class LogitsLoss(OnceDifferentiable):
    """Takes DTensors as they are: saving only their local tensor would hide in-place changes."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, call: Call, frame: Frame, traced: bool
    ) -> tuple[Tensor, ...]:
        local = frame.local(logits)
        if traced:
            merged, ctx.kernels = Merged(*forward_op(call, local)), None
        else:
            ctx.kernels = kernels = kernels_for(call, local, local.shape[-1])
            merged = rows.forward(call, kernels, local)
            if call.options.inplace_backward:
                ctx.claim = overwriting.claim(ctx, logits, call.others.teacher)
        return keep(ctx, call, frame, merged, logits)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved, upstream, (logits,) = restore(ctx, grads)
        local = ctx.frame.local(logits)
        if ctx.kernels is None or is_traced(local, *upstream):
            grad = backward_op(call, local, saved, *upstream)
        else:
            claim = ctx.claim if call.options.inplace_backward else None
            out = local.detach() if claim is not None and claim.take(logits) else None
            grad = rows.backward(call, ctx.kernels, local, saved, upstream, out)
        return ctx.frame.like_logits(grad, logits), None, None, None


# `apply` without its Python wrapper, which serves the transforms that have been refused by now.
_apply_directly = super(torch.autograd.Function, LogitsLoss).apply


def _apply(call: Call, logits: Tensor) -> Any:
    return LogitsLoss.apply(logits, call, LOCAL, is_traced(logits, *call.tokens, *call.others))


_traced_loss = Differentiable("logits_loss", "Tensor logits", _apply)


def logits_loss(call: Call, logits: Tensor, frame: Frame) -> Sequence[Tensor]:
    """The value, and then the other results that were asked for, in `Merged`'s order."""
    as_it_is = type(logits) is Tensor or torch.compiler.is_dynamo_compiling()
    if is_traced(
        logits if as_it_is else _torch_private.local_of(logits), *call.tokens, *call.others
    ):
        return [frame.result(each) for each in _traced_loss(call, frame.local(logits))]
    results: Sequence[Tensor] = _apply_directly(logits, call, frame, False)
    return results

"""The loss of logits under autograd. Eager and traced calls run the same function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._backends import Kernels
from shardloss._contract.tensors import Outputs, Upstream
from shardloss._engine import inplace, ops, rows
from shardloss._engine.autograd import OnceDifferentiable, mark_constants, restore, save
from shardloss._engine.call import Call, kernels_for
from shardloss._engine.kinds import KINDS
from shardloss._engine.sharding import LOCAL, Sharding


def _kernels(call: Call, logits: Tensor) -> Kernels:
    teacher_width = None if call.teacher is None else call.teacher.shape[-1]
    return kernels_for(call, logits.dtype, logits.shape[-1], teacher_width)


def _backward(call: Call, logits: Tensor, saved: Tensor, *upstream: Tensor | None) -> list[Tensor]:
    kernels, out = _kernels(call, logits), torch.empty_like(logits)
    return [rows.backward(call, kernels, logits, saved.contiguous(), Upstream(*upstream), out)]


_forward_op = ops.Op(
    "logits_forward",
    "Tensor logits, bool trains",
    ops.OUTPUTS,
    lambda call, logits, trains: ops.flatten(
        rows.forward(call, _kernels(call, logits), logits, trains)
    ),
    lambda call, logits, trains: ops.flatten(ops.fake_outputs(call, logits.dtype)),
)
_backward_op = ops.Op(
    "logits_backward",
    f"Tensor logits, {ops.UPSTREAM}",
    1,
    _backward,
    lambda call, logits, *rest: [torch.empty_like(logits)],
    communicates=False,
)


def traced_forward(call: Call, logits: Tensor, trains: bool) -> Outputs:
    return ops.unflatten(call, _forward_op(call, logits, trains))


class LogitsLoss(OnceDifferentiable):
    """Takes DTensors directly, to avoid the autograd node of `to_local`."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, call: Call, sharding: Sharding, traced: bool
    ) -> tuple[Tensor | None, ...]:
        local = logits if sharding.is_local else sharding.local(logits)
        trains = bool(ctx.next_functions)
        if traced:
            outputs, ctx.kernels = traced_forward(call, local, trains), None
        else:
            ctx.kernels = kernels = _kernels(call, local)
            outputs = rows.forward(call, kernels, local, trains)
            if call.options.inplace_backward:
                ctx.claim = inplace.claim(ctx, logits, call.teacher)
        save(ctx, call, sharding, outputs, logits)
        results = tuple(outputs.results) if sharding.is_local else sharding.results(outputs.results)
        kind = KINDS[call.options.kind]
        if kind.constants:
            mark_constants(ctx, [getattr(kind.Results(*results), name) for name in kind.constants])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved, totals, (logits, *_) = restore(ctx)
        sharding, local = ctx.sharding, logits
        if not sharding.is_local:
            local, grads = sharding.local(logits), tuple(sharding.local_grads(grads, saved))
        upstream = KINDS[call.options.kind].upstream(grads, totals)
        if ctx.kernels is None or ops.is_traced(local, *upstream):
            grad = _backward_op(call, local, saved, *upstream)
        else:
            claim = ctx.claim if call.options.inplace_backward else None
            out = local.detach() if claim is not None and claim.take(logits) else None
            grad = rows.backward(call, ctx.kernels, local, saved, upstream, out)
        return grad if sharding.is_local else sharding.like_logits(grad, logits), None, None, None


# `apply` without its Python wrapper, which serves the transforms that have been refused by now.
apply_directly: Callable[..., Sequence[Any]] = super(torch.autograd.Function, LogitsLoss).apply


def _apply(call: Call, logits: Tensor, sharding: Sharding = LOCAL) -> Sequence[Tensor | None]:
    local = logits if type(logits) is Tensor else _torch_private.local_of(logits)
    traced = ops.is_traced(local, *call.targets, call.ids, call.teacher, *(call.support or ()))
    results: Sequence[Tensor | None] = apply_directly(logits, call, sharding, traced)
    return results


_recorded = ops.Differentiable("logits_loss", "Tensor logits", _apply)


def logits_loss(call: Call, logits: Tensor, sharding: Sharding) -> Sequence[Any]:
    """The fields of the kind's results."""
    if ops.records_autograd():
        return sharding.results(_recorded(call, sharding.local(logits)))
    return _apply(call, logits, sharding)

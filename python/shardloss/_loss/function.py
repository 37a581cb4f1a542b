"""The loss of logits under autograd. Eager and traced calls run the same function."""

from typing import Any

import torch
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._buffer.tensors import Outputs, Results, Upstream, new_tuple
from shardloss._loss import inplace, ops, passes, strides
from shardloss._loss.autograd import OnceDifferentiable, restore, save
from shardloss._loss.call import Call, kernels_for


def _kernels(call: Call, logits: Tensor) -> Kernels:
    teacher_width = None if call.teacher is None else call.teacher.shape[-1]
    return kernels_for(call, logits.dtype, logits.shape[-1], teacher_width)


def _forward(call: Call, kernels: Kernels, logits: Tensor, trains: bool) -> Outputs:
    with passes.profiled("forward", kernels):
        if (rows := strides.as_rows(logits)) is None:
            rows = logits.flatten(0, -2)
        outputs = passes.forward(call, kernels, rows, passes.Opening(trains))
        if call.batch_groups and outputs.totals is not None:
            return passes.reduced(call, outputs.saved, outputs.totals)
        return outputs


def _backward(
    call: Call,
    kernels: Kernels,
    logits: Tensor,
    saved: Tensor,
    upstream: Upstream,
    out: Tensor | None = None,
) -> Tensor:
    """Return the gradient, in `out` if that is given. `out` may be `logits`."""
    with passes.profiled("backward", kernels):
        rows = strides.as_rows(logits)
        if out is None:
            out = strides.new_gradient(logits, rows)
        out_rows = out if rows is logits or rows is None else strides.viewed(out, rows.shape)
        if rows is not None and out_rows is not None:
            passes.backward(call, kernels, rows, out_rows, saved, upstream, notes=True)
            return out
        rows = logits.clone(memory_format=torch.contiguous_format).flatten(0, -2)
        passes.backward(call, kernels, rows, rows, saved, upstream, notes=True)
        return out.copy_(rows.view(out.shape))


def _run_backward_op(call: Call, logits: Tensor, saved: Tensor, *grads: Tensor) -> Tensor:
    kernels = _kernels(call, logits)
    out = torch.empty_like(logits)
    return _backward(call, kernels, logits, saved.contiguous(), Upstream(*grads), out)


_forward_op = ops.Op(
    "logits_forward",
    "Tensor logits, bool trains",
    lambda call, logits, trains: ops.flatten(
        _forward(call, _kernels(call, logits), logits, trains)
    ),
    lambda call, logits, trains: ops.flatten(ops.fake_outputs(call, logits.dtype)),
    ops.OUTPUTS,
)
_backward_op = ops.Op(
    "logits_backward",
    f"Tensor logits, {ops.UPSTREAM}",
    _run_backward_op,
    lambda call, logits, *rest: torch.empty_like(logits),
    communicates=False,
)


def traced_forward(call: Call, logits: Tensor, trains: bool) -> Outputs:
    return ops.unflatten(_forward_op(call, logits, trains))


class LogitsLoss(OnceDifferentiable):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: Call, traced: bool) -> tuple[Tensor | None, ...]:
        trains = bool(ctx.next_functions)
        ctx.kernels = ctx.claim = None
        if traced:
            outputs = traced_forward(call, logits, trains)
        else:
            ctx.kernels = _kernels(call, logits)
            outputs = _forward(call, ctx.kernels, logits, trains)
            if call.options.inplace_backward:
                ctx.claim = inplace.claim(ctx, logits, call.teacher)
        save(ctx, call, outputs, logits)
        return tuple(outputs.results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, None, None]:
        call, saved, upstream, (logits, *wrappers) = restore(ctx, grads)
        if ctx.kernels is None or ops.is_traced(logits, *upstream):
            return _backward_op(call, logits, saved, *upstream), None, None
        overwrites = ctx.claim is not None and ctx.claim.take(logits, wrappers)
        out = logits.detach() if overwrites else None
        return _backward(call, ctx.kernels, logits, saved, upstream, out), None, None


# `apply` without its Python wrapper, which serves the transforms that have been refused by now.
_apply = super(torch.autograd.Function, LogitsLoss).apply
_recorded = ops.Differentiable(
    "logits_loss",
    "Tensor logits",
    lambda call, logits: _apply(logits, call, ops.is_traced(logits, *call.tensors())),
    ops.RESULTS,
)


def eager_loss(call: Call, logits: Tensor) -> Results:
    """Return `logits_loss` where no tracer is at work."""
    return new_tuple(Results, _apply(logits, call, False))


def logits_loss(call: Call, logits: Tensor) -> Results:
    return Results(*_recorded(call, logits))

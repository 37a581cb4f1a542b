"""Autograd for eager calls. `_ops` serves traced ones, at a higher cost per call."""

import weakref
from typing import Any

import torch
from torch import Tensor

from shardloss import _head_passes, _passes
from shardloss._frame import Frame
from shardloss._head_passes import Head, Settings
from shardloss._options import Options
from shardloss._plan import Merged, Tokens
from shardloss._products import scaled


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "shardloss does not support double backward: its gradient cannot be differentiated. "
            "Call backward without create_graph=True"
        )


def in_token_shape(tensor: Tensor, shape: torch.Size) -> Tensor:
    # Detached, because autograd forbids changing a view that a custom function returned.
    return tensor if tensor.shape == shape else tensor.view(shape).detach()


def _with_storage(grad: Tensor | None) -> Tensor | None:
    """A wrapper, such as a collective's pending result, has no memory for a kernel to read."""
    return grad if grad is None or type(grad) is Tensor else grad.clone()


def _results(
    ctx: Any, merged: Merged, frame: Frame, options: Options, shape: torch.Size
) -> tuple[Tensor | None, ...]:
    ctx.set_materialize_grads(False)
    if options.reduces:
        return frame.result(merged.value, True), None, None, None
    return tuple(
        None if tensor is None else frame.result(in_token_shape(tensor, shape), False)
        for tensor in merged[:4]
    )


class LogitsLoss(torch.autograd.Function):
    """Takes DTensors as they are: saving only their local tensor would hide in-place changes."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, frame: Frame, tokens: Tokens, options: Options, inplace: bool
    ) -> tuple[Tensor | None, ...]:
        local = frame.local(logits)
        merged = _passes.forward(local, tokens, options, frame.sharding)
        ctx.save_for_backward(logits, merged.saved, merged.totals, *tokens)
        ctx.frame, ctx.options = frame, options
        ctx.overwritable = weakref.ref(logits) if inplace else None
        return _results(ctx, merged, frame, options, local.shape[:-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        frame, options = ctx.frame, ctx.options
        with frame.resume():
            logits, saved, totals, *tokens = ctx.saved_tensors
        local_grads = tuple(
            None if grad is None else _with_storage(frame.upstream(grad, options.reduces))
            for grad in grads[:3]
        )
        upstream = _passes.make_upstream(local_grads, options, totals, saved.dtype)
        local, out = frame.local(logits), None
        # Saved-tensor hooks, such as checkpointing's, hand back another tensor and turn off the
        # version check. Nothing would then notice a second user, so that one is not overwritten.
        if ctx.overwritable is not None and ctx.overwritable() is logits:
            torch.autograd.graph.increment_version([logits, local])
            out = local.detach()
        out = _passes.backward(
            local, Tokens(*tokens), options, frame.sharding, saved, upstream, out
        )
        return frame.like_logits(out, logits.stride()), None, None, None, None


class HeadLoss(torch.autograd.Function):
    """Takes local tensors and gives local results."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        frame: Frame,
        tokens: Tokens,
        options: Options,
        settings: Settings,
    ) -> tuple[Tensor | None, ...]:
        head = Head(input, weight, bias)
        merged, early, factor = _head_passes.forward(
            head, tokens, options, frame.sharding, settings
        )
        ctx.save_for_backward(*head, merged.saved, merged.totals, *tokens)
        ctx.frame, ctx.options, ctx.settings = frame, options, settings
        ctx.early, ctx.factor = early, factor
        ctx.set_materialize_grads(False)
        return merged[:4]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        with ctx.frame.resume():
            input, weight, bias, saved, totals, *tokens = ctx.saved_tensors
        head = Head(input, weight, bias)
        upstream = _passes.make_upstream(
            tuple(map(_with_storage, grads[:3])), ctx.options, totals, saved.dtype
        )
        # The first backward scales the early gradients in place and gives them away, which
        # needs no copy. Any later one recomputes.
        gradients, factor, ctx.early, ctx.factor = ctx.early, ctx.factor, None, None
        if factor is not None and upstream.value is not None:
            factor = factor * upstream.value
            finished = [
                None if grad is None or like is None else scaled(grad, factor, like.dtype)
                for grad, like in zip(gradients, head, strict=True)
            ]
        else:
            gradients = _head_passes.backward(
                head,
                Tokens(*tokens),
                ctx.options,
                ctx.frame.sharding,
                ctx.settings,
                saved,
                upstream,
            )
            finished = list(gradients)  # autograd rounds each to its tensor's dtype
        return *finished, None, None, None, None

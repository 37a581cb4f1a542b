"""From checked options to results: picks the frame, and the eager or the traced route."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardloss import _checks, _layout, _ops
from shardloss._autograd import HeadLoss, LogitsLoss
from shardloss._frame import Frame, is_dtensor
from shardloss._head_passes import Head, Settings
from shardloss._options import Options, positive_integer
from shardloss._plan import Tokens
from shardloss._sharding import Group, make_sharding

Placing = tuple[Group, int | None, int | None]  # group, vocab_size, vocab_start


def _is_traced(*tensors: Tensor | None) -> bool:
    if torch.compiler.is_compiling():
        return True
    return any(t is not None and type(t) not in (Tensor, torch.nn.Parameter) for t in tensors)


def _refuse_placing(placing: Placing) -> None:
    if any(value is not None for value in placing):
        raise ValueError(
            "a DTensor carries its own group and sizes: leave out group, vocab_size and vocab_start"
        )


def _results(
    outputs: Any, frame: Frame, options: Options, shape: torch.Size
) -> tuple[Tensor | None, ...]:
    if options.reduces:
        return frame.result(outputs[0], True), None, None, None
    return tuple(None if out is None else frame.result(out.view(shape), False) for out in outputs)


def logits_frame(logits: Tensor, options: Options, placing: Placing) -> Frame:
    _checks.check_rows("logits", logits)
    if not is_dtensor(logits):
        return Frame(make_sharding(*placing))
    from shardloss._dtensor import logits_frame as dtensor_frame

    _refuse_placing(placing)
    return dtensor_frame(logits, -1, options.output)


def on_logits(
    logits: Tensor, frame: Frame, tokens: Tokens, options: Options, inplace: bool = False
) -> Any:
    """Returns the value, log-sum-exp, entropy and argmax; those that are off are None."""
    if not torch.compiler.is_compiling():
        local = frame.peek(logits)
        if inplace and _layout.overlaps_itself(local):
            raise ValueError(
                "inplace_backward needs logits whose elements do not share memory, got strides "
                f"{local.stride()} for shape {tuple(local.shape)}"
            )
        if not _is_traced(local, *tokens):
            return LogitsLoss.apply(logits, frame, tokens, options, inplace)
    local = frame.local(logits)
    outputs = _ops.loss(local, tokens, options, frame.sharding)
    return _results(outputs, frame, options, local.shape[:-1])


def on_head(
    head: Head,
    tokens: tuple[Tensor, Tensor | None, Tensor | None],
    options: Options,
    placing: Placing,
    chunk_size: int | None,
    reduce_input_grad: bool,
    adjust: Callable[[Frame, torch.dtype], None] | None = None,
) -> Any:
    """Like `on_logits`. `adjust(frame, dtype)` lets the context set its part of the frame."""
    input, weight, bias = head
    dtype = _checks.check_head(input, weight, bias)
    chunk_size = 0 if chunk_size is None else positive_integer("chunk_size", chunk_size)
    frame: Frame
    if is_dtensor(input) or is_dtensor(weight):
        from shardloss._dtensor import HeadFrame

        _refuse_placing(placing)
        frame = HeadFrame(input, weight, options.output, reduce_input_grad)
        reduce_input_grad = frame.reduce_input_grad
    else:
        frame = Frame(make_sharding(*placing))
    if adjust is not None:
        adjust(frame, dtype)
    local_tokens = _checks.make_tokens(frame, input, input.shape[:-1], *tokens)
    input = frame.local_input(input)
    weight = frame.local_parameter("linear_weight", weight)
    bias = None if bias is None else frame.local_parameter("linear_bias", bias)

    local = Head(input.reshape(local_tokens.target.shape[0], input.shape[-1]), weight, bias)
    needs = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in local]
    settings = Settings(dtype, chunk_size, bool(reduce_input_grad), *needs)
    if _is_traced(*local, *local_tokens):
        outputs = _ops.head_loss(local, local_tokens, options, frame.sharding, settings)
    else:
        outputs = HeadLoss.apply(*local, frame, local_tokens, options, settings)
    return _results(outputs, frame, options, input.shape[:-1])

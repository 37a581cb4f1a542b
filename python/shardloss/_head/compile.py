"""A head's passes as custom ops, for `torch.compile` and other tracers.

The schedule depends on the number of tokens, so an op makes it when it runs.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardloss._buffer.tensors import Outputs, Upstream
from shardloss._head import passes
from shardloss._head.objectives import Objective
from shardloss._head.products import Head
from shardloss._head.step import Request, Step
from shardloss._loss import ops
from shardloss._loss.call import Call

HEADS = (
    "Tensor input, Tensor linear_weight, Tensor? bias, Tensor? low_rank, "
    "Tensor? teacher_input, Tensor? teacher_weight, Tensor? teacher_bias, Tensor? teacher_low_rank"
)
_STEP = f"ScalarType dtype, bool[] switches, {HEADS}"
_SIZE = len(Head._fields)


def flatten_heads(head: Head, teacher: Head | None) -> tuple[Tensor | None, ...]:
    return *head, *(teacher or [None] * _SIZE)


def unflatten_heads(tensors: Sequence[Any]) -> tuple[Head, Head | None]:
    head, teacher = tensors[:_SIZE], tensors[_SIZE : 2 * _SIZE]
    return Head(*head), None if teacher[0] is None else Head(*teacher)


def _flatten(request: Request) -> tuple[Any, ...]:
    switches = [request.in_forward, request.in_checkpoint, *request.needs_grad]
    return request.dtype, switches, *flatten_heads(request.head, request.teacher)


def _unflatten(call: Call, dtype: torch.dtype, switches: list[bool], *tensors: Any) -> Request:
    in_forward, in_checkpoint, *grads = switches
    heads = unflatten_heads(tensors)
    objective = Objective(call, dtype)
    return Request(call, dtype, *heads, objective, grads, in_forward, in_checkpoint, traced=True)


def _runnable(call: Call, *arguments: Any) -> Step:
    return _unflatten(call, *arguments).on_replicated_tokens()


def _fake_grads(request: Request, dtype: torch.dtype | None = None) -> Head:
    return Head._make(
        like.new_empty(like.shape, dtype=dtype) if needed and like is not None else None
        for like, needed in zip(request.head, request.needs_grad, strict=True)
    )


def _forward(*arguments: Any) -> Sequence[Any]:
    """Return the outputs, any gradients that lack their factor, and their provisional divisor."""
    step = _runnable(*arguments)
    tokens = step.tokens
    outputs, formed = passes.forward(step)
    skipped = tokens.shape.numel() - tokens.selected
    padded = outputs._replace(saved=torch.nn.functional.pad(outputs.saved, (0, 0, 0, skipped)))
    if formed is None:
        return *ops.flatten(padded), *[None] * (_SIZE + 1)
    input = None
    if formed.input is not None:
        input = formed.input.grad
        input[tokens.selected :].zero_()
        input = input.view(step.head.input.shape)
    parameters = formed.finish_parameters(step, None)
    return *ops.flatten(padded), input, *parameters, step.objective.divisor


def _fake_forward(*arguments: Any) -> Sequence[Any]:
    request = _unflatten(*arguments)
    outputs = ops.fake_outputs(request.call, request.dtype)
    if not request.in_forward:
        return *ops.flatten(outputs), *[None] * (_SIZE + 1)
    grads = _fake_grads(request, torch.float32 if request.dtype == torch.float16 else None)
    return *ops.flatten(outputs), *grads, outputs.saved.new_empty(())


def _unflatten_backward(call: Call, saved: Tensor, *rest: Any) -> tuple[Step, Tensor, Upstream]:
    count = len(Upstream._fields)
    return _runnable(call, *rest[count:]), saved.contiguous(), Upstream(*rest[:count])


def _backward(*arguments: Any) -> Head:
    step, saved, upstream = _unflatten_backward(*arguments)
    return passes.backward(step, None, saved, upstream)


def _finish_input_grad(*arguments: Any) -> Tensor:
    """Sum the gradient over the ranks, and give each token its row."""
    step = _runnable(*arguments)
    grad = step.projections[0].input.clone(memory_format=torch.contiguous_format)
    total = step.tokens.input_grad(grad, wide=False)
    total.send(step.shard_kernels, None)
    return total.result()


def _note(*arguments: Any) -> Tensor:
    """Return a copy of the upstream gradient, so that no compiler drops or moves this op."""
    step, saved, upstream = _unflatten_backward(*arguments)
    passes.note(step, saved[step.rows], upstream)
    return upstream.value.clone()  # type: ignore[union-attr]


_note_op = ops.Op(
    "head_note",
    f"{ops.UPSTREAM}, {_STEP}",
    _note,
    lambda call, saved, value, *rest: value.new_empty(()),
    communicates=False,
)
_forward_op = ops.Op("head_forward", _STEP, _forward, _fake_forward, ops.OUTPUTS + _SIZE + 1)
_backward_op = ops.Op(
    "head_backward",
    f"{ops.UPSTREAM}, {_STEP}",
    _backward,
    lambda call, *rest: _fake_grads(_unflatten(call, *rest[1 + len(Upstream._fields) :])),
    _SIZE,
)
# Its `input` is the input's gradient, whose first rows are the selected tokens'.
_input_grad_op = ops.Op(
    "head_input_grad",
    _STEP,
    _finish_input_grad,
    lambda call, dtype, switches, grad, *rest: grad.new_empty(grad.shape),
)


def forward(request: Request) -> tuple[Outputs, Head | None]:
    """Return the outputs, and any gradients that lack their factor."""
    *outputs, request.objective.divisor = _forward_op(request.call, *_flatten(request))
    grads = Head(*outputs[-_SIZE:]) if request.in_forward else None
    return ops.unflatten(outputs[:-_SIZE]), grads


def scale(request: Request, grads: Head, saved: Tensor, upstream: Upstream) -> Head:
    """Multiply by the factor in PyTorch's ops, which a compiler fuses and runs in place."""
    if request.call.world() > 1:
        upstream = upstream._replace(
            value=_note_op(request.call, saved, *upstream, *_flatten(request))
        )
    factor = request.objective.factor(upstream).reshape(1)
    scaled = Head._make(
        None if grad is None else torch.where(grad == 0, 0, grad * factor).to(like.dtype)  # type: ignore[union-attr]
        for grad, like in zip(grads, request.head, strict=True)
    )
    if scaled.input is None:
        return scaled
    of_grad = replace(request, head=request.head._replace(input=scaled.input))
    return scaled._replace(input=_input_grad_op(request.call, *_flatten(of_grad)))


def recompute(request: Request, saved: Tensor, upstream: Upstream) -> Head:
    upstream = request.objective.of_results(upstream)
    return Head(*_backward_op(request.call, saved, *upstream, *_flatten(request)))

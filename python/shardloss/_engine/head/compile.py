"""A head's passes as custom ops, for `torch.compile` and other tracers.

The schedule depends on the number of tokens, so an op makes it when it runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss._contract.tensors import Outputs, Upstream
from shardloss._engine import ops
from shardloss._engine.call import Call
from shardloss._engine.head import step as passes
from shardloss._engine.head.objectives import Objective
from shardloss._engine.head.products import Head
from shardloss._engine.head.step import Step
from shardloss._engine.head.tokens import ReplicatedTokens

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


def _flatten(step: Step) -> tuple[Any, ...]:
    switches = [step.in_checkpoint, step.grads_in_forward, *step.needs_grad]
    return step.call, step.dtype, switches, *flatten_heads(step.head, step.teacher)


def _unflatten(call: Call, dtype: torch.dtype, switches: list[bool], *tensors: Any) -> Step:
    (in_checkpoint, in_forward, *needs_grad), heads = switches, unflatten_heads(tensors)
    return Step(call, dtype, *heads, Objective(call), needs_grad, in_checkpoint, in_forward, True)


def _runnable(*arguments: Any) -> Step:
    step = _unflatten(*arguments)
    step.tokens = ReplicatedTokens(step.call)
    return step


def _fake_grads(step: Step, dtype: torch.dtype | None = None) -> list[Tensor | None]:
    return [
        each.new_empty(each.shape, dtype=dtype) if needed and each is not None else None
        for each, needed in zip(step.head, step.needs_grad, strict=True)
    ]


def _forward(*arguments: Any) -> Sequence[Any]:
    """Return the outputs, any gradients that lack their factor, and what stood in for it."""
    step = _runnable(*arguments)
    (outputs, pending), tokens = passes.forward(step), step.tokens
    skipped = tokens.shape.numel() - tokens.selected
    padded = outputs._replace(saved=torch.nn.functional.pad(outputs.saved, (0, 0, 0, skipped)))
    if pending is None:
        return *ops.flatten(padded), *[None] * (_SIZE + 1)
    if not isinstance(pending, passes.GradientSums):
        upstream = step.objective.unscaled_upstream(tokens, step.rows, step.unit)
        pending = passes.from_logits(step, pending, outputs.saved, upstream, unscaled=True)
    input = None
    if pending.input is not None:
        input = pending.input.grad
        input[tokens.selected :].zero_()
        input = input.view(step.head.input.shape)
    parameters = pending.parameters.finish(step.shard_kernels, None)
    return *ops.flatten(padded), input, *parameters, step.objective.unit


def _fake_forward(*arguments: Any) -> Sequence[Any]:
    step = _unflatten(*arguments)
    outputs = ops.fake_outputs(step.call, step.dtype)
    if not step.grads_in_forward:
        return *ops.flatten(outputs), *[None] * (_SIZE + 1)
    grads = _fake_grads(step, torch.float32 if step.is_float16 else None)
    return *ops.flatten(outputs), *grads, outputs.saved.new_empty(())


def _backward(*arguments: Any) -> Head:
    step, (saved, *upstream) = _runnable(*arguments), arguments[3 + 2 * _SIZE :]
    return passes.backward(step, None, saved.contiguous(), Upstream(*upstream))


def _finish_input_grad(*arguments: Any) -> list[Tensor]:
    """Sum the gradient over the ranks if that is still to do, and give each token its row."""
    step = _runnable(*arguments)
    tokens, grad = step.tokens, step.head.input.clone(memory_format=torch.contiguous_format)
    grad = grad.view(tokens.shape.numel(), grad.shape[-1])
    if not step.schedule.sums_in_forward and (work := tokens.start_sum(grad)) is not None:
        work.wait()
    return [tokens.spread_grad(grad)]


def _note(*arguments: Any) -> list[Tensor]:
    """Return a copy of the upstream gradient, so that no compiler drops or moves this op."""
    step, (saved, *upstream) = _runnable(*arguments), arguments[3 + 2 * _SIZE :]
    passes.note(step, saved.contiguous()[step.rows], Upstream(*upstream))
    return [upstream[0].clone()]


_note_op = ops.Op(
    "head_note",
    f"{_STEP}, {ops.UPSTREAM}",
    1,
    _note,
    lambda *arguments: [arguments[4 + 2 * _SIZE].new_empty(())],
    communicates=False,
)
_forward_op = ops.Op("head_forward", _STEP, ops.OUTPUTS + _SIZE + 1, _forward, _fake_forward)
_backward_op = ops.Op(
    "head_backward",
    f"{_STEP}, {ops.UPSTREAM}",
    _SIZE,
    _backward,
    lambda *arguments: _fake_grads(_unflatten(*arguments)),
)
# Its `input` is the input's gradient, whose first rows are the selected tokens'.
_input_grad_op = ops.Op(
    "head_input_grad",
    _STEP,
    1,
    _finish_input_grad,
    lambda call, dtype, switches, grad, *rest: [grad.new_empty(grad.shape)],
)


def forward(step: Step) -> tuple[Outputs, Head | None]:
    """Return the outputs, and any gradients that lack their factor."""
    *outputs, step.objective.unit = _forward_op(*_flatten(step))
    grads = Head(*outputs[-_SIZE:]) if step.grads_in_forward else None
    return ops.unflatten(step.call, outputs[:-_SIZE]), grads


def scale(step: Step, grads: Head, saved: Tensor, upstream: Upstream) -> Head:
    """Multiply by the factor in PyTorch's ops, which a compiler fuses and runs in place."""
    if step.call.world() > 1:
        upstream = upstream._replace(value=_note_op(*_flatten(step), saved, *upstream))
    factor = step.objective.factor(upstream, step.is_float16).reshape(1)
    scaled = Head._make(
        None if grad is None else torch.where(grad == 0, 0, grad * factor).to(like.dtype)  # type: ignore[union-attr]
        for grad, like in zip(grads, step.head, strict=True)
    )
    if scaled.input is None:
        return scaled
    call, dtype, switches, _, *others = _flatten(step)
    return scaled._replace(input=_input_grad_op(call, dtype, switches, scaled.input, *others))


def recompute(step: Step, saved: Tensor, upstream: Upstream) -> Head:
    upstream = step.objective.of_results(upstream)
    return Head(*_backward_op(*_flatten(step), saved, *upstream))

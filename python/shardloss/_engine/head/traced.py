"""A head's passes as custom ops. The schedule is made when they run, for it follows the batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss._contract.tensors import Outputs, Upstream
from shardloss._engine import ops
from shardloss._engine.call import Call
from shardloss._engine.head import step as passes
from shardloss._engine.head.exchange import ReplicatedTokens
from shardloss._engine.head.gradients import Gradients
from shardloss._engine.head.objectives import Objective
from shardloss._engine.head.precision import Precision
from shardloss._engine.head.projection import Head
from shardloss._engine.head.request import Request
from shardloss._engine.head.setup import schedule_for
from shardloss._engine.head.sparse_setup import make_setup

HEADS = (
    "Tensor input, Tensor linear_weight, Tensor? bias, "
    "Tensor? teacher_input, Tensor? teacher_weight, Tensor? teacher_bias"
)
_REQUEST = "ScalarType dtype, bool[] switches"


def flatten_heads(head: Head, teacher: Head | None) -> tuple[Tensor | None, ...]:
    return *head, *(teacher or (None, None, None))


def unflatten_heads(tensors: Sequence[Any]) -> tuple[Head, Head | None]:
    return Head(*tensors[:3]), None if tensors[3] is None else Head(*tensors[3:6])


def _fake_grads(request: Request, head: Head, dtype: torch.dtype | None) -> list[Tensor | None]:
    needs = request.needs_input, request.needs_weight, request.needs_bias
    pairs = zip(head, needs, strict=True)
    return [
        x.new_empty(x.shape, dtype=dtype) if needed and x is not None else None
        for x, needed in pairs
    ]


def _forward(call: Call, dtype: torch.dtype, switches: list[bool], *heads: Any) -> Sequence[Any]:
    """The outputs; and from an early request, the unscaled gradients and their unit."""
    step = make_setup(call, Request(dtype, *switches), *unflatten_heads(heads))
    objective = Objective(call)
    outputs, pending = passes.forward(step, objective)
    skipped = len(step.exchange.ignored) - step.exchange.selected
    padded = outputs._replace(saved=torch.nn.functional.pad(outputs.saved, (0, 0, 0, skipped)))
    if isinstance(pending, passes.Recompute):
        return *ops.flatten(padded), None, None, None, None
    upstream, input = objective.unscaled_upstream(step), None
    is_saved = isinstance(pending, passes.SavedLogits)
    sums: Any = pending.sums(step, outputs.saved, upstream, True) if is_saved else pending.sums  # type: ignore[operator]
    if sums.input is not None:
        input = sums.input.grad
        input[step.exchange.selected :].zero_()
        input = input.view(step.head.input.shape)
    parameters = sums.parameters.finish(step.shard_kernels, None)
    return *ops.flatten(padded), input, *parameters, objective.unit


def _fake_forward(
    call: Call, dtype: torch.dtype, switches: list[bool], *heads: Any
) -> Sequence[Any]:
    request, outputs = Request(dtype, *switches), ops.fake_outputs(call, dtype)
    if not request.early:
        return *ops.flatten(outputs), None, None, None, None
    wide = torch.float32 if Precision(dtype).is_float16 else None
    grads = _fake_grads(request, unflatten_heads(heads)[0], wide)
    return *ops.flatten(outputs), *grads, outputs.saved.new_empty(())


def _backward(call: Call, dtype: torch.dtype, switches: list[bool], *tensors: Any) -> Gradients:
    step = make_setup(call, Request(dtype, *switches), *unflatten_heads(tensors))
    saved, *upstream = tensors[6:]
    saved = saved[: step.exchange.selected].contiguous()
    return passes.backward(step, passes.Recompute(), Objective(call), saved, Upstream(*upstream))


def _deliver(
    call: Call, dtype: torch.dtype, switches: list[bool], grad: Tensor, width: int
) -> list[Tensor]:
    """The input's gradient, whose first rows are the selected tokens', as `InputGrad` ends it."""
    exchange, hidden = ReplicatedTokens(call), grad.shape[-1]
    grad = grad.clone(memory_format=torch.contiguous_format).view(len(exchange.ignored), hidden)
    schedule = schedule_for(call, Request(dtype, *switches), exchange.selected, (width, hidden), 0)
    if not schedule.sums_in_forward and (work := exchange.start_sum(grad)) is not None:
        work.wait()
    return [exchange.spread_grad(grad)]


_forward_op = ops.Op(
    "head_forward", f"{_REQUEST}, {HEADS}", ops.OUTPUTS + 4, _forward, _fake_forward
)
_backward_op = ops.Op(
    "head_backward",
    f"{_REQUEST}, {HEADS}, {ops.UPSTREAM}",
    len(Gradients._fields),
    _backward,
    lambda _, dtype, switches, *rest: _fake_grads(Request(dtype, *switches), Head(*rest[:3]), None),
)
_deliver_op = ops.Op(
    "head_input_grad",
    f"{_REQUEST}, Tensor grad, SymInt width",
    1,
    _deliver,
    lambda call, dtype, switches, grad, width: [grad.new_empty(grad.shape)],
)


def forward(
    call: Call, request: Request, objective: Objective, head: Head, teacher: Head | None
) -> tuple[Outputs, Gradients | None]:
    """With any gradients that lack their factor."""
    dtype, *switches = request
    *outputs, input, weight, bias, objective.unit = _forward_op(
        call, dtype, switches, *flatten_heads(head, teacher)
    )
    return ops.unflatten(call, outputs), Gradients(input, weight, bias) if request.early else None


def scale(call: Call, request: Request, head: Head, grads: Gradients, factor: Tensor) -> Gradients:
    """In PyTorch's ops, which a compiler fuses and runs in place."""
    input, weight, bias = (
        None
        if grad is None or like is None
        else torch.where(grad == 0, 0, grad * factor.reshape(1)).to(like.dtype)
        for grad, like in zip(grads, head, strict=True)
    )
    if input is not None:
        dtype, *switches = request
        input = _deliver_op(call, dtype, switches, input, head.weight.shape[0])
    return Gradients(input, weight, bias)


def recompute(
    call: Call,
    request: Request,
    head: Head,
    teacher: Head | None,
    saved: Tensor,
    upstream: Upstream,
) -> Gradients:
    dtype, *switches = request
    return Gradients(
        *_backward_op(call, dtype, switches, *flatten_heads(head, teacher), saved, *upstream)
    )

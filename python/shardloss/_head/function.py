"""Any kind of call on a head, under autograd. Tracers reach its passes through custom ops.

The schedule depends on the number of tokens, so an op makes it when it runs.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardloss._buffer.results import TokenStats
from shardloss._buffer.tensors import Outputs, Results, Upstream
from shardloss._head import passes
from shardloss._head.data_parallel import DataRanks, agree
from shardloss._head.objectives import Objective, OwnReduction, TokenLoss
from shardloss._head.products import Head
from shardloss._head.step import Request, Step, make_request
from shardloss._loss import ops
from shardloss._loss.autograd import OnceDifferentiable, restore, save
from shardloss._loss.call import Call
from shardloss._loss.teacher import aligned

_HEADS = (
    "Tensor input, Tensor linear_weight, Tensor? bias, Tensor? low_rank, "
    "Tensor? teacher_input, Tensor? teacher_weight, Tensor? teacher_bias, Tensor? teacher_low_rank"
)
_STEP = f"ScalarType dtype, bool[] switches, {_HEADS}"
_SIZE = len(Head._fields)


def _flatten_heads(head: Head, teacher: Head | None) -> tuple[Tensor | None, ...]:
    return *head, *(teacher or [None] * _SIZE)


def _unflatten_heads(tensors: Sequence[Any]) -> tuple[Head, Head | None]:
    head, teacher = tensors[:_SIZE], tensors[_SIZE : 2 * _SIZE]
    return Head(*head), None if teacher[0] is None else Head(*teacher)


def _flatten(request: Request) -> tuple[Any, ...]:
    switches = [request.in_forward, request.in_checkpoint, *request.needs_grad]
    return request.dtype, switches, *_flatten_heads(request.head, request.teacher)


def _unflatten(call: Call, dtype: torch.dtype, switches: list[bool], *tensors: Any) -> Request:
    in_forward, in_checkpoint, *grads = switches
    heads = _unflatten_heads(tensors)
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


def _traced_forward(request: Request) -> tuple[Outputs, Head | None]:
    """Return the outputs, and any gradients that lack their factor."""
    *outputs, request.objective.divisor = _forward_op(request.call, *_flatten(request))
    grads = Head(*outputs[-_SIZE:]) if request.in_forward else None
    return ops.unflatten(outputs[:-_SIZE]), grads


def _traced_scale(request: Request, grads: Head, saved: Tensor, upstream: Upstream) -> Head:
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


def _traced_recompute(request: Request, saved: Tensor, upstream: Upstream) -> Head:
    upstream = request.objective.of_results(upstream)
    return Head(*_backward_op(request.call, saved, *upstream, *_flatten(request)))


class HeadLoss(OnceDifferentiable):
    """`tensors` are those of the step's heads, which autograd must see as arguments."""

    @staticmethod
    def forward(ctx: Any, step: Request, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        outputs, ctx.formed = (
            passes.forward(step) if isinstance(step, Step) else _traced_forward(step)
        )
        outputs = outputs._replace(results=step.objective.finish(outputs.results))
        save(ctx, step.call, outputs, *tensors)
        # Only saved tensors may wait for the backward pass, since hooks may move those.
        ctx.step = replace(step, call=ctx.call, head=None, teacher=None, in_forward=False)  # type: ignore[arg-type]
        return tuple(outputs.results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved, upstream, tensors = restore(ctx, grads)
        head, teacher = _unflatten_heads(tensors)
        step = replace(ctx.step, call=call, head=head, teacher=teacher)
        if step.objective.is_sum and upstream.value is None:
            upstream = upstream._replace(value=saved.new_zeros(()))
        # The first backward pass uses up what the forward pass formed. Any later one recomputes.
        formed, ctx.formed = ctx.formed, None
        is_traced = not call.options.data_parallel and ops.is_traced(*head, saved, *upstream)
        if step.traced and formed is not None:
            found = _traced_scale(step, formed, saved, upstream)
        elif step.traced or is_traced:
            found = _traced_recompute(step, saved, upstream)
        else:
            found = passes.backward(step, formed, saved, upstream)
        return None, *_flatten_heads(found, None)


def _apply(step: Request) -> Any:
    return HeadLoss.apply(step, *_flatten_heads(step.head, step.teacher))


def _on_replicated_tokens(
    call: Call, dtype: torch.dtype, *tensors: Tensor | None, loss: TokenLoss | None = None
) -> Any:
    traced = ops.is_traced(*tensors, *call.tensors())
    request = make_request(call, dtype, *_unflatten_heads(tensors), loss, traced)
    return _apply(request if traced else request.on_replicated_tokens())


_recorded = ops.Differentiable(
    "head_loss", f"ScalarType dtype, {_HEADS}", _on_replicated_tokens, ops.RESULTS
)


def _lined_up(call: Call, dtype: torch.dtype, head: Head, teacher: Head | None) -> Head | None:
    if teacher is None or call.options.teacher_vocab_size is None:
        return teacher
    with torch.no_grad():
        return Head(teacher.input, *aligned(call, 0, head.weight.shape[0], dtype, *teacher[1:]))


def _on_own_tokens(request: Request, ranks: DataRanks) -> Results:
    step = agree(request, ranks)
    call = step.call
    # The kernels' faults reach a replica's own ranks anyway, and on a GPU they end the job.
    has_replicas = len(ranks.agreement.groups) > 1
    may_fail_alone = step.objective.name == "loss_fn" or (has_replicas and step.head.input.is_cpu)
    if call.options.reduction != "none":
        per_token = call._replace(options=call.options._replace(reduction="none"))
        step = replace(step, call=per_token, objective=OwnReduction(call, step.tokens, step.dtype))
    with ranks.agreement.sharing_errors() if may_fail_alone else nullcontext():
        teacher = _lined_up(step.call.without_tokens(), step.dtype, step.head, step.teacher)
        return Results(*_apply(replace(step, teacher=teacher)))


def head_loss(
    call: Call,
    dtype: torch.dtype,
    head: Head,
    teacher: Head | None,
    loss: TokenLoss | None,
    ranks: DataRanks | None,
) -> Results:
    """`dtype` is that of the matmuls. With `ranks`, each has its own tokens."""
    if ranks is not None:
        return _on_own_tokens(make_request(call, dtype, head, teacher, loss, traced=False), ranks)
    tensors = _flatten_heads(head, _lined_up(call, dtype, head, teacher))
    if loss is None:
        return Results(*_recorded(call, dtype, *tensors))
    if not ops.is_traced(*head, *call.targets, *loss.per_token):
        return Results(*_on_replicated_tokens(call, dtype, *tensors, loss=loss))
    # Custom ops take no callables, so `loss_fn` runs outside.
    results = Results(*_recorded(call, dtype, *tensors))
    target = call.targets.target
    stats = TokenStats._make(results.map(lambda result: result[None].flatten(0, target.dim()))[:4])
    per_token = [rows.clone() for rows in loss.per_token]  # a DTensor's changes would go unseen
    total = loss.total(stats, per_token, target.flatten() == call.options.ignore_index)
    return results.map(Tensor.detach)._replace(total=total)

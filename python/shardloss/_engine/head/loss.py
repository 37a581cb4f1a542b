"""Any kind of call on a head, under autograd."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss import _torch_private
from shardloss._contract.fields import TOTALS
from shardloss._contract.plan import Merged, Upstream
from shardloss._engine.autograd import OnceDifferentiable, keep, restore
from shardloss._engine.call import Call, profiled, reduced
from shardloss._engine.frame import Frame
from shardloss._engine.head import chunks
from shardloss._engine.head.backward import Kept, backward
from shardloss._engine.head.forward import Early, Request, early_dtype, forward
from shardloss._engine.head.operands import Gradients, Head, Needs, new_gradients, sums_input_grad
from shardloss._engine.head.products import scale_into
from shardloss._engine.head.selection import Selection
from shardloss._engine.logits_loss import UPSTREAM, fake_merged
from shardloss._engine.ops import Differentiable, Op, is_traced

# float16 gradients formed before the loss scale is known are raised to the top of their range.
_FLOAT16_TOP = 2.0**15
_MOST_HEADROOM = 32.0
_HEAD = "Tensor input, Tensor linear_weight, Tensor? bias, ScalarType dtype"


def _z_loss_bound(call: Call) -> float:
    """The most that z-loss can add to the gradient of a float16 logit."""
    options = call.options
    if options.z_loss and call.scheduled is not None:
        return math.inf
    largest_logit = options.softcap or torch.finfo(torch.float16).max * options.logit_scale
    return 2 * options.z_loss * (largest_logit + 24 * math.log(2))


class _Summed:
    """The objective of a mean or a sum: every token's loss has the same upstream gradient."""

    def __init__(self, call: Call, dtype: torch.dtype) -> None:
        target, weight, _ = call.tokens
        self.scale = target.new_ones((), dtype=torch.promote_types(dtype, torch.float32))
        if dtype == torch.float16:
            heaviest = self.scale
            if weight is not None and weight.numel():
                heaviest = weight[: call.options.valid_vocab_size].abs().max().clamp(min=1e-12)
            bound = (heaviest + _z_loss_bound(call)) * call.options.logit_scale
            self.scale = (_FLOAT16_TOP / bound).log2().floor().exp2()

    def upstream(self, merged: Merged, selection: Selection, rows: slice) -> Upstream:
        return Upstream(self.scale)

    def whole_upstream(self, selection: Selection) -> Upstream:
        return Upstream(self.scale)


def _forward(call: Call, head: Head, request: Request) -> tuple[Merged, Early | Kept, Tensor]:
    objective = _Summed(call, request.dtype if request.early else torch.float32)
    merged, held = forward(call, head, request, objective)
    return reduced(merged, call), held, objective.scale


def _run_forward(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    needs: list[bool],
    early: bool,
) -> Sequence[Tensor | None]:
    request = Request(dtype, Needs(*needs), early)
    merged, held, scale = _forward(call, Head(input, weight, bias), request)
    if isinstance(held, Kept):
        return *merged, *Gradients(), None
    if held.parameters is not None:
        held.parameters.finish()
    return *merged, *held.gradients, scale


def _fake_forward(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    needs: list[bool],
    early: bool,
) -> Sequence[Tensor | None]:
    merged = fake_merged(call, dtype)
    if not early:
        return *merged, *Gradients(), None
    gradients = new_gradients(Head(input, weight, bias), Needs(*needs), early_dtype(dtype))
    return *merged, *gradients, merged.saved.new_empty(())


def _run_backward(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    needs: Sequence[bool],
    saved: Tensor,
    *upstream: Tensor | None,
    kept: Kept | None = None,
) -> Gradients:
    head, flat = Head(input, weight, bias), Upstream(*upstream)
    return backward(call, head, dtype, Needs(*needs), saved.contiguous(), flat, kept)


def _sum_if_late(call: Call, grad: Tensor, width: int, dtype: torch.dtype) -> list[Tensor]:
    """Only at run time is it known whether the forward pass has summed the input's gradient."""
    grad = grad.clone(memory_format=torch.contiguous_format)
    if sums_input_grad(call) and chunks.choose(call, grad.shape[-1], width, dtype).short:
        _sum_selected(call, grad)
    return [grad]


def _sum_selected(call: Call, grad: Tensor, selection: Selection | None = None) -> None:
    """The same collective as `InputGradient`'s, for a gradient that has been spread."""
    selection = selection or Selection(call)
    whole = grad.view(-1, grad.shape[-1])
    rows = selection.take(whole)
    dist.all_reduce(rows, group=call.group)
    if selection.index is not None:
        whole.index_copy_(0, selection.index, rows)


forward_op = Op(
    "head_forward",
    f"{_HEAD}, bool[] needs, bool early",
    len(Merged._fields) + len(Gradients._fields) + 1,
    _run_forward,
    _fake_forward,
)
backward_op = Op(
    "head_backward",
    f"{_HEAD}, bool[] needs, {UPSTREAM}",
    len(Gradients._fields),
    _run_backward,
    lambda call, input, weight, bias, dtype, needs, *rest: new_gradients(
        Head(input, weight, bias), Needs(*needs)
    ),
)
late_sum_op = Op(
    "head_late_sum",
    "Tensor grad, SymInt width, ScalarType dtype",
    1,
    _sum_if_late,
    lambda call, grad, *rest: [grad.new_empty(grad.shape)],
)


@profiled("head_backward")
def finish_early(call: Call, head: Head, early: Early, factor: Tensor) -> Gradients:
    """Applies the factor in place. What no counted token touched stays 0 whatever the factor."""
    ignored = call.tokens.target == call.options.ignore_index
    if early.parameters is not None:
        early.parameters.finish(torch.where(ignored.all(), 0, factor))
    if (grad := early.gradients.input) is None:
        return early.gradients
    result = grad if grad.dtype == head.input.dtype else head.input.new_empty(grad.shape)
    scale_into(result, grad, factor)
    result.masked_fill_(ignored[..., None], 0)
    if not early.input_is_summed and sums_input_grad(call):
        _sum_selected(call, result, early.selection)
    return early.gradients._replace(input=result)


def finish_late(
    call: Call, head: Head, request: Request, saved: Tensor, upstream: Upstream, held: object
) -> Sequence[Tensor | None]:
    """From logits, which are recomputed unless the forward pass has kept them."""
    arguments = *head, request.dtype, request.needs, saved, *upstream
    if is_traced(*head, saved, *upstream):
        return Gradients(*backward_op(call, *arguments))
    return _run_backward(call, *arguments, kept=held if isinstance(held, Kept) else None)


def _finish_traced(
    call: Call, head: Head, dtype: torch.dtype, early: Gradients, factor: Tensor
) -> Gradients:
    input, weight, bias = (
        None
        if grad is None or like is None
        else torch.where(grad == 0, 0, grad * factor.reshape(1)).to(like.dtype)
        for grad, like in zip(early, head, strict=True)
    )
    if input is not None and sums_input_grad(call):
        input = late_sum_op(call, input, head.weight.shape[0], dtype)
    return Gradients(input, weight, bias)


class HeadLoss(OnceDifferentiable):
    """Takes local tensors and gives local results."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        call: Call,
        request: Request,
        frame: Frame,
    ) -> tuple[Tensor, ...]:
        head, ctx.request = Head(input, weight, bias), request
        if request.may_keep:
            merged, ctx.held, ctx.scale = _forward(call, head, request)
        else:
            *results, ctx.scale = forward_op(
                call, *head, request.dtype, request.needs, request.early
            )
            merged, early = Merged(*results[:-3]), Gradients(*results[-3:])
            ctx.held = early if request.early else None
        return keep(ctx, call, frame, merged, *head)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved, upstream, tensors = restore(ctx, grads)
        head, request = Head(*tensors), ctx.request
        # The first backward gives away what the forward pass left. Any later one recomputes.
        held, ctx.held = ctx.held, None
        if isinstance(held, (Early, Gradients)) and upstream.value is not None:
            factor = upstream.value / ctx.scale
            if upstream.totals is not None:
                factor = factor / upstream.totals[TOTALS.weight]
            if isinstance(held, Gradients):
                return *_finish_traced(call, head, request.dtype, held, factor), None, None, None
            if not is_traced(factor):
                return *finish_early(call, head, held, factor), None, None, None
        return *finish_late(call, head, request, saved, upstream, held), None, None, None


def request_for(head: Head, dtype: torch.dtype, summed: bool, traced: bool) -> Request:
    needs = Needs._make(torch.is_grad_enabled() and t is not None and t.requires_grad for t in head)
    # A checkpoint would keep early gradients, and form them a second time.
    early = summed and any(needs) and not _torch_private.in_checkpoint()
    return Request(dtype, needs, early, may_keep=not traced)


def _apply(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    resume: Callable[[], Any] | None = None,
) -> Any:
    head = Head(input, weight, bias)
    bounded = dtype != torch.float16 or (
        call.options.beta is None and _z_loss_bound(call) <= _MOST_HEADROOM
    )
    summed, traced = (
        call.options.reduction != "none" and bounded,
        is_traced(*head, *call.tokens, *call.others),
    )
    return HeadLoss.apply(*head, call, request_for(head, dtype, summed, traced), Frame(resume))


_traced_loss = Differentiable("head_loss", _HEAD, _apply)


def head_loss(call: Call, head: Head, dtype: torch.dtype, frame: Frame) -> Sequence[Tensor]:
    """Like `logits_loss`, for local tensors."""
    if torch.compiler.is_dynamo_compiling() or (
        frame.resume is None and is_traced(*head, *call.tokens, *call.others)
    ):
        results = _traced_loss(call, *head, dtype)
    else:
        results = _apply(call, *head, dtype, frame.resume)
    return [frame.result(each) for each in results]

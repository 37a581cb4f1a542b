"""One step of a head, from top to bottom.

The forward pass goes by chunks of tokens. A sum's gradients are known up to one factor, so it can
form them while it has each chunk's logits. Otherwise the backward pass recomputes those. Each
row's log-sum-exp is known by then, so that pass can go by blocks of classes, and one product
finishes each block of the weight's gradient.
"""

import math
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss import _torch_private
from shardloss._backends import Kernels
from shardloss._contract.fields import ANY, HeadAgreed
from shardloss._contract.tensors import Outputs, Upstream
from shardloss._engine.call import Call, kernels_for, profiled
from shardloss._engine.head import schedule
from shardloss._engine.head.objectives import Objective
from shardloss._engine.head.products import STUDENT, TEACHER, Head, ParameterGrads, Projection
from shardloss._engine.head.schedule import Mode, Schedule
from shardloss._engine.head.tokens import InputGrad, Tokens
from shardloss._engine.kinds import KINDS
from shardloss._engine.sparse import SparseMatrix

_FLOAT16_TOP = 2.0**15
_MOST_HEADROOM = 32.0  # that z-loss may take of float16's range
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_OBJECTIVES = ("none", "sum", "mean", "token_stats", "loss_fn")


def _z_loss_bound(call: Call) -> float:
    """Return the most that z-loss can add to the gradient of a float16 logit."""
    options, scheduled = call.options, call.scheduled
    if scheduled is not None and (options.loss.z_loss or "z_loss" in scheduled.names):
        return math.inf
    largest_logit = options.softcap or torch.finfo(torch.float16).max * options.logit_scale
    return 2 * options.loss.z_loss * (largest_logit + 24 * math.log(2))


def _class_weight_bound(call: Call) -> Tensor | float:
    """Return the largest class weight that multiplies a logit's gradient."""
    (target, weight, _), options = call.targets, call.options
    if weight is None or not (weight.numel() and target.numel()):
        return 1.0
    weight = weight[: options.valid_vocab_size].abs()
    of_targets = weight[target.clamp(0, len(weight) - 1)] * (target != options.ignore_index)
    # A class that is no target counts only in the smoothing.
    return (of_targets.max() + options.loss.label_smoothing * weight.mean()).clamp(min=1e-12)


@dataclass
class Step:
    """A call on a head, with local tensors. Each pass has its own copy, and its own properties."""

    call: Call
    dtype: torch.dtype  # of the products' factors, and so of the logits' gradient
    head: Head
    teacher: Head | None
    objective: Objective
    needs_grad: Sequence[bool]  # for each of the head's tensors
    in_checkpoint: bool
    grads_in_forward: bool  # they are known there, up to a factor
    traced: bool
    float32_grads: Sequence[bool] = (False,) * len(Head._fields)  # as `grad_dtype` asks
    tokens: Tokens = None  # type: ignore[assignment]  # a tracer cannot count them

    @property
    def is_float16(self) -> bool:
        """Its gradients need the loss scale, which only the backward pass brings."""
        return self.dtype == torch.float16

    def one(self) -> Tensor:
        dtype = torch.promote_types(self.dtype, torch.float32)
        return self.call.targets.target.new_ones((), dtype=dtype)

    def unit(self) -> Tensor:
        """Return what stands in for the gradients' factor. In float16 it fills their range."""
        if not self.is_float16:
            return self.one()
        bound = _class_weight_bound(self.call) + _z_loss_bound(self.call)
        bound = self.one() * bound * self.call.options.logit_scale
        return (_FLOAT16_TOP / bound).log2().floor().exp2()

    def logits_dtype(self, factors: torch.dtype) -> torch.dtype:
        return torch.promote_types(factors, self.call.options.head.logits_dtype or factors)

    @cached_property
    def kind(self) -> Any:
        return KINDS[self.call.options.kind]

    @cached_property
    def _shard(self) -> tuple[torch.dtype, int, int | None, str | None]:
        refusal, teacher = self.head.shape_error(STUDENT), self.teacher
        if teacher is not None:
            refusal = refusal or teacher.shape_error(TEACHER)
        widths = len(self.head.weight), teacher and len(teacher.weight)
        return self.logits_dtype(self.dtype), *widths, refusal

    @cached_property
    def shard_kernels(self) -> Kernels:
        return kernels_for(self.call, *self._shard)

    def kernels(self, call: Call, classes: slice) -> Kernels:
        return kernels_for(call, *self._shard, (classes.start, classes.stop))

    @cached_property
    def rows(self) -> slice:
        return slice(0, self.tokens.row_count)

    @cached_property
    def classes(self) -> slice:
        return slice(0, self.shard_kernels.plan.valid_width)

    @cached_property
    def projections(self) -> list[Projection]:
        """The student's, and any teacher's."""
        heads = [(self.head, self.dtype)]
        heads += [(self.teacher, self.teacher.weight.dtype)] if self.teacher else []
        return [Projection(head, self.classes.stop, dtype) for head, dtype in heads]

    @cached_property
    def schedule(self) -> Schedule:
        call, options, width = self.call, self.call.options, len(self.head.weight)
        data_parallel = options.head.data_parallel is not None
        shape = schedule.Shape(
            tokens=self.rows.stop if data_parallel else call.targets.target.numel(),
            selected=self.rows.stop,
            hidden=self.head.input.shape[-1],
            classes=-(-options.vocab_size // call.world()) if options.vocab_size else width,
            world=call.world(),
            on_cpu=call.targets.target.is_cpu,
            itemsize=self.dtype.itemsize,
            chunk_size=options.head.chunk_size,
            per_token=options.reduction == "none",
            grads_in_forward=self.grads_in_forward,
            sums_unscaled=not (self.is_float16 or data_parallel),
            data_parallel=data_parallel,
            widened=self.logits_dtype(self.dtype) != self.dtype,
            sparse=call.support is not None,
        )
        _, trains_weight, *_ = self.needs_grad
        return schedule.make_schedule(shape, self.classes.stop, trains_weight, any(self.needs_grad))

    @property
    def multiplies_input(self) -> bool:
        """Whether a parameter's gradient is a product with the input."""
        _, weight, _, low_rank = self.needs_grad
        return weight or low_rank

    def new_logits(self, rows: int, width: int) -> list[Tensor]:
        """Return room for the student's logits, and any teacher's. A support needs none."""
        if self.call.support is not None:
            return []
        return [x.new_logits(rows, width, self.logits_dtype(x.dtype)) for x in self.projections]

    def inputs(self, rows: slice, masked: bool) -> list[Tensor]:
        """Return the student's hidden states, and any teacher's."""
        return [
            self.tokens.inputs(each.input, rows, each.dtype, masked and not index)
            for index, each in enumerate(self.projections)
        ]

    def project(
        self, call: Call, logits: list[Tensor], inputs: list[Tensor], rows: slice, classes: slice
    ) -> list[Any]:
        """Fill `logits`, always in the schedule's chunks and blocks, and return them."""
        if call.support is not None:
            kernels = self.kernels(call, classes)
            return [self.projections[0].project_sparse(call, kernels, inputs[0])]
        for projection, out, input in zip(self.projections, logits, inputs, strict=True):
            for _, tokens in _within(self.schedule.chunks, rows):
                for block, columns in _within(self.schedule.blocks, classes):
                    projection.project(out[tokens, columns], input[tokens], block)
        return logits

    def upstream_for(self, upstream: Upstream, rows: slice) -> Upstream:
        *grads, totals = upstream
        value, logsumexp, entropy = (
            g if g is None or g.dim() == 0 else self.tokens.take(g, rows) for g in grads
        )
        return self.tokens.gather_upstream(Upstream(value, logsumexp, entropy, totals), rows)

    def differentiate(
        self, call: Call, logits: list[Any], classes: slice, saved: Tensor, upstream: Upstream
    ) -> Any:
        """Turn the student's logits into their gradient, and return it."""
        own, *teacher = logits
        if isinstance(own, SparseMatrix):
            return own.differentiated(call, saved, upstream)
        call = call._replace(teacher=teacher[0]) if teacher else call
        self.kind.gradient(call, self.kernels(call, classes), own, own, saved, upstream)
        return own

    def narrowed(self, grad: Any) -> Any:
        """Return the logits' gradient in the products' dtype."""
        if isinstance(grad, SparseMatrix) or grad.dtype == self.dtype:
            return grad
        return self.projections[0].new_logits(len(grad), grad.shape[1], self.dtype).copy_(grad)


def _within(parts: list[slice], whole: slice) -> list[tuple[slice, slice]]:
    """Return the parts that `whole` covers, which is one or all, each with its place in it."""
    return [(whole, slice(None))] if whole in parts else [(part, part) for part in parts]


def make_step(
    call: Call,
    dtype: torch.dtype,
    head: Head,
    teacher: Head | None,
    objective: Objective,
    traced: bool,
) -> Step:
    """Read what only the caller's thread knows: the grad mode, and any checkpoint."""
    grad_mode = torch.is_grad_enabled()
    needs_grad = [grad_mode and each is not None and each.requires_grad for each in head]
    in_checkpoint = grad_mode and _torch_private.in_checkpoint()
    # A checkpoint would keep the gradients, and form them a second time.
    in_forward = objective.is_sum and any(needs_grad) and not in_checkpoint and call.support is None
    if in_forward and dtype == torch.float16:  # one unit must bring all of them into its range
        has_one_unit = call.options.kind == "cross_entropy" and not call.options.head.data_parallel
        in_forward = has_one_unit and _z_loss_bound(call) <= _MOST_HEADROOM
    float32_grads = [
        needed and not traced and each.is_leaf and each.grad_dtype == torch.float32  # type: ignore[union-attr]
        for each, needed in zip(head, needs_grad, strict=True)
    ]
    flags = needs_grad, in_checkpoint, in_forward, traced, float32_grads
    return Step(call, dtype, head, teacher, objective, *flags)


class GradientSums:
    """A head's gradients while they are being summed over tiles of the logits' gradient.

    It holds none of the caller's tensors, so it may wait for the backward pass.
    """

    def __init__(self, step: Step, chunks: int, blocks: int, unscaled: bool) -> None:
        """There are so many tiles each way. If `unscaled`, their factor is to come."""
        needs_range = unscaled and step.is_float16
        # An op returns finished tensors, so their own dtype must have that range.
        dtype = torch.float32 if needs_range and step.traced else None
        grads = [
            each.new_empty(each.shape, dtype=torch.float32 if wide else dtype) if needed else None  # type: ignore[union-attr]
            for each, needed, wide in zip(
                step.head[1:], step.needs_grad[1:], step.float32_grads[1:], strict=True
            )
        ]
        hidden, wide = step.head.weight.shape[1], chunks > 1 or needs_range
        self.parameters = ParameterGrads(grads, step.classes.stop, hidden, wide)
        self.input: InputGrad | None = None
        self._wide, self._dtype = blocks > 1 or needs_range, dtype
        self._sends = not unscaled or step.schedule.sums_in_forward

    def add_to_input(self, step: Step, grad: Tensor, rows: slice, classes: slice) -> None:
        if not step.needs_grad[0]:
            return
        student = step.projections[0]
        if self.input is None:
            whole = student.input.new_empty(student.input.shape, dtype=self._dtype)
            self.input = step.tokens.input_grad(whole, self._wide)
        self.input.add(student, grad, rows, classes)
        if self._sends and (rows.stop, classes.stop) == (step.rows.stop, step.classes.stop):
            self.input.send(step.shard_kernels, None)

    def add(self, step: Step, grad: Tensor, input: Tensor, rows: slice, classes: slice) -> None:
        """The input's goes first, so its sum over the ranks overlaps the weight's last product."""
        self.add_to_input(step, grad, rows, classes)
        self.parameters.add(grad, input, rows, classes)

    def input_grad(self) -> Any:
        return None if self.input is None else self.input.result()

    def finish(self, step: Step, factor: Tensor | None = None) -> Head:
        """Return the gradients, those of the parameters multiplied by `factor`."""
        if (scale := step.tokens.parameter_scale) != 1:
            factor = (step.one() if factor is None else factor) * scale
        parameters: list[Any] = self.parameters.finish(step.shard_kernels, factor)
        return Head(self.input_grad(), *parameters)


# What a forward pass leaves for the backward pass: unscaled gradients, the logits, or nothing.
Pending: TypeAlias = GradientSums | list[Tensor] | None


class _Chunk(NamedTuple):
    rows: slice
    call: Call
    input: Tensor
    logits: list[Tensor]
    buffer: Tensor
    kept: Any
    message: Tensor  # starts with the buffer
    work: Any


def _first_message(step: Step, call: Call, inputs: list[Tensor], buffer: Tensor) -> Tensor:
    """Return the first chunk's buffer, with all that the ranks compare beyond a plain loss's."""
    tokens, input, options = step.tokens, step.head.input, step.call.options.head
    if not options.data_parallel:  # then all tokens are compared, and not just the chunk's
        call, inputs = step.call, [each.input for each in step.projections]
    summed = 0  # the input's gradient: never, in the forward or the backward pass, or by DTensor
    if step.needs_grad[0] and tokens.sums_grad:
        summed = 1 if step.schedule.sums_in_forward else 2
    elif step.needs_grad[0] and options.dtensor_reduces:
        summed = 3
    kernels, target = step.shard_kernels, call.targets.target
    agreed = HeadAgreed(
        hidden_size=input.shape[-1] % 2**24,
        input_dtype=4 * _DTYPES.index(step.dtype) + _DTYPES.index(input.dtype) if summed else ANY,
        logits_dtype=options.logits_dtype is not None,
        head_tokens=target.numel() % 2**24,
        skipped_low=tokens.digest % 2**24,
        skipped_high=tokens.digest >> 24,
        chunk=step.schedule.chunks[0].stop % 2**24,
        objective=_OBJECTIVES.index(step.objective.name) if step.needs_grad[0] else ANY,
        checkpoint=step.in_checkpoint,
        input_grad=summed,
    )
    size = schedule.first_message_size(target.numel(), kernels.plan)
    message = torch.nn.functional.pad(buffer, (0, size - len(buffer)))
    kernels.write_head_checks(message, agreed, inputs, target)
    return message


def _start_chunk(step: Step, rows: slice, logits: list[Tensor]) -> _Chunk:
    """Form a chunk's logits and their statistics, and start to sum those over the ranks."""
    inputs = step.inputs(rows, step.schedule.mode is Mode.ACCUMULATE and step.multiplies_input)
    call = step.tokens.gather_call(step.call, rows)
    logits = step.project(call, logits, inputs, rows, step.classes)
    call = call._replace(teacher=logits[1]) if step.teacher else call
    buffer, kept = step.kind.statistics(call, step.kernels(call, step.classes), logits[0])
    message, work = buffer, None
    if call.world() > 1:
        if rows.start == 0:
            message = _first_message(step, call, inputs, buffer)
        work = dist.all_reduce(message, group=call.group, async_op=True)
    return _Chunk(rows, call, inputs[0], logits, message[: len(buffer)], kept, message, work)


def _wait_for(chunk: _Chunk) -> _Chunk:
    if chunk.work is not None:
        chunk.work.wait()
    return chunk


def _summed_chunks(step: Step, workspace: list[Tensor]) -> Generator[_Chunk, None, None]:
    """Yield each chunk once its all-reduce has arrived, while the next one's is under way."""
    chunks, depth, in_flight = step.schedule.chunks, step.schedule.depth, deque[_Chunk]()
    try:
        for index, rows in enumerate(chunks):
            keeps_all = step.schedule.mode is Mode.SAVE_LOGITS
            first = rows.start if keeps_all else index % depth * chunks[0].stop
            logits = [each[first : first + rows.stop - rows.start] for each in workspace]
            in_flight.append(_start_chunk(step, rows, logits))
            # Ranks that disagree may have no second chunk in common, so the verdict precedes it.
            while len(in_flight) > (depth - 1 if 0 < index < len(chunks) - 1 else 0):
                yield _wait_for(in_flight.popleft())
    finally:
        for chunk in in_flight:  # all ranks raise at the same chunk, so these complete
            _wait_for(chunk)


def _merge(step: Step, chunk: _Chunk) -> Outputs:
    call, kernels = chunk.call, step.kernels(chunk.call, step.classes)
    outputs = step.kind.merge(call, kernels, chunk.logits[0], chunk.buffer, chunk.kept)
    if len(chunk.message) > len(chunk.buffer):
        kernels.compare_inputs(chunk.message)
        step.kind.check(call, kernels, chunk.message)
    return outputs._replace(results=step.tokens.own_results(outputs.results, chunk.rows))


def _unscaled_grad(step: Step, chunk: _Chunk, saved: Tensor) -> Tensor:
    upstream = step.tokens.gather_upstream(step.objective.unscaled_upstream(step.unit), chunk.rows)
    return step.differentiate(chunk.call, chunk.logits, step.classes, saved, upstream)


def _multiply_at_once(step: Step, grad: Tensor, unscaled: bool) -> GradientSums:
    """Multiply all rows' gradient, in an order that needs no more memory than the unfused loss."""
    sums, input = GradientSums(step, 1, 1, unscaled), step.projections[0].input
    if step.multiplies_input:
        input = step.tokens.inputs(input, step.rows, step.dtype, masked=True)
    sums.parameters.add(grad, input, step.rows, step.classes)
    del input
    sums.add_to_input(step, grad, step.rows, step.classes)
    return sums


def _joined(step: Step, parts: list[Outputs]) -> Outputs:
    """Return the call's outputs, from those of its chunks."""

    def cat(tensors: Any) -> Tensor:
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    results, saved, totals = zip(*parts, strict=True)
    outputs = parts[0]._replace(saved=cat(saved))
    if outputs.totals is None:
        fields = zip(*results, strict=True)
        spread = [None if each[0] is None else step.tokens.spread(cat(each)) for each in fields]
        return outputs._replace(results=step.kind.Results(*spread))
    if len(parts) == 1 and not step.call.batch_groups:
        return outputs
    return step.kind.reduced(step.call, outputs, torch.stack(totals).sum(0))


@profiled("head_forward", lambda step: step.shard_kernels)
def forward(step: Step) -> tuple[Outputs, Pending]:
    mode, chunks, depth, *_ = step.schedule
    step.tokens.cut(chunks)
    rows = step.rows.stop if mode is Mode.SAVE_LOGITS else depth * chunks[0].stop
    workspace, parts, sums = step.new_logits(rows, step.classes.stop), [], None
    if mode is Mode.NARROW:
        narrowed = step.projections[0].new_logits(step.rows.stop, step.classes.stop, step.dtype)
    with closing(_summed_chunks(step, workspace)) as arriving:
        for chunk in arriving:
            parts.append(part := _merge(step, chunk))
            step.objective.of_chunk(step.tokens, part.results, chunk.rows, any(step.needs_grad))
            if mode is Mode.ACCUMULATE:
                sums = sums or GradientSums(step, len(chunks), 1, unscaled=True)
                grad = step.narrowed(_unscaled_grad(step, chunk, part.saved))
                sums.add(step, grad, chunk.input, chunk.rows, step.classes)
                del grad
            elif mode is Mode.NARROW:
                narrowed[chunk.rows] = _unscaled_grad(step, chunk, part.saved)
    outputs = _joined(step, parts)
    if mode is Mode.SAVE_LOGITS:
        return outputs, workspace
    if mode is Mode.NARROW:
        del workspace, chunk
        sums = _multiply_at_once(step, narrowed, unscaled=True)
    if sums is not None and sums.input is not None:
        sums.input.wait()
    return outputs, sums


def from_logits(
    step: Step, logits: list[Tensor], saved: Tensor, upstream: Upstream, unscaled: bool
) -> GradientSums:
    """Form the gradients from all rows' logits. It empties that list, to free them early."""
    call = step.tokens.gather_call(step.call, step.rows)
    upstream = step.upstream_for(upstream, step.rows)
    grad = step.narrowed(step.differentiate(call, logits, step.classes, saved, upstream))
    logits.clear()
    return _multiply_at_once(step, grad, unscaled)


def _recompute(step: Step, saved: Tensor, upstream: Upstream) -> GradientSums:
    chunks, blocks = step.schedule.tiles
    workspace = step.new_logits(chunks[0].stop, blocks[0].stop)
    if len(chunks) == len(blocks) == 1 and not step.call.options.head.data_parallel:
        workspace = step.project(
            step.call, workspace, step.inputs(step.rows, False), step.rows, step.classes
        )
        return from_logits(step, workspace, saved, upstream, unscaled=False)
    sums = GradientSums(step, len(chunks), len(blocks), unscaled=False)
    for rows in chunks:
        call, of_rows = step.tokens.gather_call(step.call, rows), step.upstream_for(upstream, rows)
        inputs = step.inputs(rows, step.multiplies_input)
        for classes in blocks:
            logits = [each[: len(inputs[0]), : classes.stop - classes.start] for each in workspace]
            logits = step.project(call, logits, inputs, rows, classes)
            grad = step.differentiate(call, logits, classes, saved[rows], of_rows)
            sums.add(step, step.narrowed(grad), inputs[0], rows, classes)
    return sums


@profiled("head_backward", lambda step, *_: step.shard_kernels)
def backward(step: Step, pending: Pending, saved: Tensor, upstream: Upstream) -> Head:
    """Return the gradient of each of the head's tensors."""
    saved, input_grad = saved[step.rows], None
    if isinstance(pending, GradientSums):
        factor = step.objective.factor(upstream, step.is_float16)
        if pending.input is not None:
            pending.input.send(step.shard_kernels, factor)
        if (common := step.tokens.common_factor(factor)) is not None:
            return pending.finish(step, common)
        # The parameters' gradients mix tokens that turn out to have different factors.
        input_grad, step.needs_grad = pending.input_grad(), [False, *step.needs_grad[1:]]
        del pending.parameters
        pending = None
    upstream = step.objective.of_results(upstream)
    if pending is None:
        grads = _recompute(step, saved, upstream).finish(step)
    else:
        grads = from_logits(step, pending, saved, upstream, unscaled=False).finish(step)
    return grads if input_grad is None else grads._replace(input=input_grad)

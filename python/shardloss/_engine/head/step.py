"""One step of a head, from top to bottom.

The forward pass goes by chunks of tokens. If the gradients are known up to a factor, it forms them
while it has each chunk's logits. That is so for a sum, and for each token of a frozen head.
Otherwise the backward pass recomputes the logits. Each row's log-sum-exp is known by then, so that
pass can go by blocks of classes, and one product finishes each block of the weight's gradient.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss import _torch_private
from shardloss._backends import Kernels
from shardloss._checks.facts import ANY, Facts, encode
from shardloss._contract.tensors import Outputs, Upstream
from shardloss._engine.call import Call, infers, kernels_for, open_call
from shardloss._engine.head import schedule
from shardloss._engine.head.objectives import Objective
from shardloss._engine.head.products import (
    ALIGNMENT,
    STUDENT,
    TEACHER,
    Head,
    ParameterGrads,
    Projection,
)
from shardloss._engine.head.schedule import Mode, Schedule
from shardloss._engine.head.tokens import InputGrad, Tokens
from shardloss._engine.kinds import KINDS
from shardloss._engine.sparse import SparseMatrix

Pass = TypeVar("Pass", bound=Callable[..., Any])

_FLOAT16_TOP = 2.0**15
_MOST_HEADROOM = 32.0  # that z-loss may take of float16's range
_SPARE_BYTES = 128 << 20  # that a GPU spends beside the schedule's allowance
# Frozen heads whose entropy or log-sum-exp has had a gradient. Their forward passes form none.
_recomputing_heads = set[Hashable]()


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
        options, bound = (
            self.call.options,
            _class_weight_bound(self.call) + _z_loss_bound(self.call),
        )
        bound = self.one() * bound * (options.logit_scale / options.temperature)
        return (_FLOAT16_TOP / bound).log2().floor().exp2()

    @property
    def head_key(self) -> Hashable:
        """Return what tells this use of a head from others, from step to step."""
        return self.call.options.stats, self.head.weight.shape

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
            sums_unscaled=self.objective.is_sum and not (self.is_float16 or data_parallel),
            data_parallel=data_parallel,
            widened=self.is_widened,
            sparse=call.support is not None,
            heads=1 if self.teacher is None else 2,
        )
        _, trains_weight, *_ = self.needs_grad
        return schedule.make_schedule(shape, self.classes.stop, trains_weight, any(self.needs_grad))

    @property
    def is_widened(self) -> bool:
        """Whether the logits are dense and wider than their gradient."""
        is_asked = self.call.options.head.logits_dtype is not None
        return is_asked and self.dtype.itemsize == 2 and self.call.support is None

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

    def new_grad(self, rows: int, width: int) -> Tensor | None:
        """Return room for the logits' gradient, unless it can overwrite them."""
        return self.projections[0].new_logits(rows, width, self.dtype) if self.is_widened else None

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

    def differentiate(
        self,
        call: Call,
        logits: list[Any],
        out: Tensor | None,
        classes: slice,
        saved: Tensor,
        upstream: Upstream,
    ) -> Any:
        """Return the gradient of the student's logits, in `out` or else in their place."""
        own, *teacher = logits
        if isinstance(own, SparseMatrix):
            return own.differentiated(call, saved, upstream)
        call = call._replace(teacher=teacher[0]) if teacher else call
        out = own if out is None else out
        self.kind.gradient(call, self.kernels(call, classes), own, out, saved, upstream)
        return out


def _within(parts: list[slice], whole: slice) -> list[tuple[slice, slice]]:
    """Return the equal parts that `whole` covers, each with its place in `whole`."""
    length, start = parts[0].stop or 1, whole.start
    covered = parts[start // length : -(-whole.stop // length) or 1]
    return [(part, slice(part.start - start, part.stop - start)) for part in covered]


def _forms_grads_in_forward(step: Step) -> bool:
    call, options, (needs_input, *of_parameters) = step.call, step.call.options, step.needs_grad
    # A checkpoint would keep the gradients, and form them a second time.
    if not any(step.needs_grad) or step.in_checkpoint or call.support is not None:
        return False
    if step.is_float16:  # one unit must bring all of them into its range
        has_one_unit = step.objective.name != "loss_fn" and options.kind != "distillation"
        has_one_unit &= call.targets.temperature is None and not options.head.data_parallel
        if not has_one_unit or _z_loss_bound(call) > _MOST_HEADROOM:
            return False
    if step.objective.is_sum:
        return True
    # A token's input gradient is one row times its upstream gradient, if it has just one.
    is_frozen = needs_input and not any(of_parameters) and call.ids is None
    return is_frozen and not step.traced and step.head_key not in _recomputing_heads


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
    float32_grads = [
        needed and not traced and each.is_leaf and each.grad_dtype == torch.float32  # type: ignore[union-attr]
        for each, needed in zip(head, needs_grad, strict=True)
    ]
    step = Step(call, dtype, head, teacher, objective, needs_grad, in_checkpoint, False, traced)
    step.grads_in_forward, step.float32_grads = _forms_grads_in_forward(step), float32_grads
    return step


class _Tile(NamedTuple):
    """A part of the logits' gradient, in the products' dtype."""

    grad: Any
    input: Tensor | None  # its rows' hidden states, if those are at hand and masked
    rows: slice
    classes: slice


class GradientSums:
    """A head's gradients while they are being summed over tiles of the logits' gradient.

    It holds none of the caller's tensors, so it may wait for the backward pass.
    """

    def __init__(self, step: Step, tile: _Tile, unscaled: bool) -> None:
        """`tile` is the first one. If `unscaled`, their factor is to come."""
        needs_range = unscaled and step.is_float16
        # An op returns finished tensors, so their own dtype must have that range.
        dtype = torch.float32 if needs_range and step.traced else None
        grads = [
            each.new_empty(each.shape, dtype=torch.float32 if wide else dtype) if needed else None  # type: ignore[union-attr]
            for each, needed, wide in zip(
                step.head[1:], step.needs_grad[1:], step.float32_grads[1:], strict=True
            )
        ]
        # A sum over all ranks' tokens may overflow float16 where their mean does not.
        is_divided = step.is_float16 and step.tokens.parameter_scale != 1
        wide = tile.rows != step.rows or needs_range or is_divided
        self.parameters = ParameterGrads(grads, step.classes.stop, step.head.weight.shape[1], wide)
        self.input: InputGrad | None = None
        # A frozen head's only product is far faster in float32 on CPUs without 16-bit arithmetic.
        is_slow = step.head.weight.is_cpu and unscaled and not step.objective.is_sum
        self._wide, self._dtype = tile.classes != step.classes or needs_range or is_slow, dtype
        self._sends = not unscaled or step.schedule.sums_in_forward

    def _add_to_input(self, step: Step, tile: _Tile) -> None:
        if not step.needs_grad[0]:
            return
        student, (grad, _, rows, classes) = step.projections[0], tile
        if self.input is None:
            whole = student.input.new_empty(student.input.shape, dtype=self._dtype)
            self.input = step.tokens.input_grad(whole, self._wide)
        self.input.add(student, grad, rows, classes)
        if self._sends and (rows.stop, classes.stop) == (step.rows.stop, step.classes.stop):
            self.input.send(step.shard_kernels, None)

    def _add_to_parameters(self, step: Step, tile: _Tile) -> None:
        grad, input, rows, classes = tile
        if input is None:
            input = step.projections[0].input
            if step.multiplies_input:
                input = step.tokens.inputs(input, rows, step.dtype, masked=True)
        self.parameters.add(grad, input, rows, classes)

    def add(self, step: Step, tile: _Tile) -> None:
        """The input's goes first, so its sum over the ranks overlaps the weight's last product.

        In the other order, a copy of the input is gone before its gradient is allocated.
        """
        order, input = [self._add_to_input, self._add_to_parameters], step.projections[0].input
        may_copy = step.tokens.sums_grad and not input.is_cpu and input.nbytes <= _SPARE_BYTES
        if tile.input is None and self.input is None and not may_copy:
            order.reverse()
        for add in order:
            add(step, tile)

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


def _facts(step: Step, token_count: int) -> Facts:
    """Return what decides a head's collectives, or the scale of its summed gradient."""
    tokens, input = step.tokens, step.head.input
    summed = 0  # the input's gradient: never, in the forward or the backward pass, or by DTensor
    if step.needs_grad[0] and tokens.sums_grad:
        summed = 1 if step.schedule.sums_in_forward else 2
    elif step.needs_grad[0] and step.call.options.head.dtensor_reduces:
        summed = 3
    return step.shard_kernels.plan.facts._replace(
        hidden_size=input.shape[-1],
        dtypes=(step.dtype, input.dtype) if summed else ANY,
        tokens=token_count,
        token_digest=tokens.digest,
        chunk=step.schedule.chunks[0].stop,
        objective=step.objective.name if step.needs_grad[0] else ANY,
        checkpoint=step.in_checkpoint,
        gradients=summed,
    )


def _first_message(
    step: Step, call: Call, inputs: list[Tensor], logits: Tensor
) -> tuple[Tensor, Tensor, Any]:
    """Return the first chunk's statistics, after the message that adds a head's checks to them."""
    kernels, target = step.kernels(call, step.classes), call.targets.target
    if not call.options.head.data_parallel:  # then all tokens are compared, not just the chunk's
        target, inputs = step.call.targets.target, [each.input for each in step.projections]
    facts = _facts(step, target.numel())._replace(parts=kernels.plan.parts)
    size = schedule.first_message_size(target.numel(), kernels.plan)
    open_call(call, kernels, size, any(step.needs_grad), facts)
    buffer, kept = step.kind.statistics(call, kernels, logits)
    message = torch.nn.functional.pad(buffer, (0, size - len(buffer)))
    kernels.write_head_checks(message, encode(facts), inputs, target)
    return message, buffer, kept


def _multiplies_chunks(step: Step) -> bool:
    """Whether the forward pass multiplies each chunk's gradient on its own."""
    plan = step.schedule
    return plan.mode is Mode.ACCUMULATE and len(plan.runs) == len(plan.chunks)


def _start_chunk(step: Step, rows: slice, logits: list[Tensor]) -> _Chunk:
    """Form a chunk's logits and their statistics, and start to sum those over the ranks."""
    # In this order, nothing that this chunk needs queues behind the next one's hidden states.
    call = step.tokens.gather_call(step.call, rows)
    inputs = step.inputs(rows, _multiplies_chunks(step) and step.multiplies_input)
    logits = step.project(call, logits, inputs, rows, step.classes)
    call = call._replace(teacher=logits[1]) if step.teacher else call
    if call.world() > 1 and rows.start == 0:
        message, buffer, kept = _first_message(step, call, inputs, logits[0])
    else:
        buffer, kept = step.kind.statistics(call, step.kernels(call, step.classes), logits[0])
        message = buffer
    work = None
    if call.world() > 1:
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
    if len(chunk.message) > len(chunk.buffer) and infers(call):
        kernels.compare_inputs(chunk.message)
        step.kind.check(call, kernels, chunk.message)
    return outputs._replace(results=step.tokens.own_results(outputs.results, chunk.rows))


def _forward_tiles(
    step: Step, parts: list[Outputs], workspace: list[Tensor]
) -> Generator[_Tile, None, None]:
    """Append each chunk's outputs to `parts`. When accumulating, yield each run's gradient."""
    runs, accumulates = step.schedule.runs, step.schedule.mode is Mode.ACCUMULATE
    room, trains = None, any(step.needs_grad)
    with closing(_summed_chunks(step, workspace)) as arriving:
        for chunk in arriving:
            rows, outputs = chunk.rows, _merge(step, chunk)
            parts.append(outputs)
            step.objective.of_chunk(step.tokens, outputs.results, rows, trains)
            if not accumulates:
                continue
            upstream = step.objective.unscaled_upstream(step.tokens, rows, step.unit)
            run = runs[rows.start // (runs[0].stop or 1)]
            room = step.new_grad(runs[0].stop, step.classes.stop) if room is None else room
            out = None if room is None else room[rows.start - run.start : rows.stop - run.start]
            grad = step.differentiate(
                chunk.call, chunk.logits, out, step.classes, outputs.saved, upstream
            )
            if rows == run:
                yield _Tile(
                    grad, chunk.input if _multiplies_chunks(step) else None, run, step.classes
                )
            elif rows.stop == run.stop and room is not None:
                yield _Tile(room[: run.stop - run.start], None, run, step.classes)


def _multiply(step: Step, tiles: Iterator[_Tile], unscaled: bool) -> GradientSums | None:
    """Return the sums of all tiles' products, if there are any."""
    sums = None
    for tile in tiles:
        if (tile.rows, tile.classes) == (step.rows, step.classes):
            next(tiles, None)  # which frees the logits before the gradients are allocated
        sums = sums or GradientSums(step, tile, unscaled)
        sums.add(step, tile)
        del tile
    return sums


def _profiled(run: Pass) -> Pass:
    """Name a pass and its back end in a profiler's trace."""

    @wraps(run)
    def named(step: Step, *arguments: Any) -> Any:
        if not _torch_private.is_profiling():
            return run(step, *arguments)
        name = f"shardloss::head_{run.__name__}[{step.shard_kernels.name}]"
        with _torch_private.profiler_range(name):
            return run(step, *arguments)

    return cast(Pass, named)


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


@_profiled
def forward(step: Step) -> tuple[Outputs, Pending]:
    (mode, chunks, depth, *_), parts = step.schedule, list[Outputs]()
    step.tokens.cut(step.call, chunks)
    rows = step.rows.stop if mode is Mode.SAVE_LOGITS else depth * chunks[0].stop
    logits = step.new_logits(rows, step.classes.stop)
    with closing(_forward_tiles(step, parts, logits)) as tiles:
        kept = logits if mode is Mode.SAVE_LOGITS else None
        del logits
        sums = _multiply(step, tiles, unscaled=True)
    outputs = _joined(step, parts)
    if sums is not None and sums.input is not None:
        sums.input.wait()
    return outputs, sums or kept


def from_logits(
    step: Step, logits: list[Tensor], saved: Tensor, upstream: Upstream, unscaled: bool
) -> GradientSums:
    """Form the gradients from all rows' logits. It empties that list, to free them early."""
    rows, classes = step.rows, step.classes
    call, upstream = step.tokens.gather_call(step.call, rows), step.tokens.of_rows(upstream, rows)
    out = step.new_grad(rows.stop, classes.stop)
    tile = _Tile(
        step.differentiate(call, logits, out, classes, saved, upstream), None, rows, classes
    )
    logits.clear()
    sums = GradientSums(step, tile, unscaled)
    sums.add(step, tile)
    return sums


def _recomputed_tiles(step: Step, saved: Tensor, upstream: Upstream) -> Iterator[_Tile]:
    plan, tokens = step.schedule, step.tokens
    runs, blocks = plan.recomputed_runs, plan.blocks
    # A 16-bit gradient has its own room, so float32 logits need only that of a chunk.
    pieces = plan.chunks if step.is_widened else runs
    # In the forward pass a block is not contiguous, and by that cuBLAS chooses how to add a bias.
    width = blocks[0].stop + ALIGNMENT * (len(blocks) > 1)
    workspace, room = step.new_logits(pieces[0].stop, width), step.new_grad(runs[0].stop, width)
    # A single tile masks its input later, once its logits are gone.
    keeps_input = len(runs) * len(blocks) > 1 or step.call.options.head.data_parallel is not None
    upstream = tokens.gather_upstream(upstream)
    for run in runs:
        parts = [
            (rows, place, tokens.gather_call(step.call, rows), tokens.of_rows(upstream, rows))
            for rows, place in _within(pieces, run)
        ]
        inputs = step.inputs(run, keeps_input and step.multiplies_input)
        for classes in blocks:
            columns = slice(classes.stop - classes.start)
            for rows, place, call, of_rows in parts:
                logits = [each[: rows.stop - rows.start, columns] for each in workspace]
                logits = step.project(call, logits, [x[place] for x in inputs], rows, classes)
                out = None if room is None else room[place, columns]
                grad = step.differentiate(call, logits, out, classes, saved[rows], of_rows)
            grad = grad if room is None else room[: run.stop - run.start, columns]
            yield _Tile(grad, inputs[0] if keeps_input else None, run, classes)


def _scale_by_token(
    step: Step, sums: GradientSums, upstream: Upstream, has_others: bool
) -> Head | None:
    """Finish a frozen head's gradient, unless a result other than the first has one too."""
    if has_others or sums.input is None:
        _recomputing_heads.add(step.head_key)
        sums.input = None
        return None
    factor = step.objective.factor(upstream, step.is_float16)
    sums.input.send(step.shard_kernels, step.tokens.of_selected(factor.reshape(-1)))
    return Head(sums.input_grad(), None, None, None)  # type: ignore[arg-type]


def note(step: Step, saved: Tensor, upstream: Upstream) -> None:
    """Add this backward pass to the group's ledger, if there is one."""
    if step.tokens.shares_upstream and step.shard_kernels.plan.world > 1:
        call, upstream = step.tokens.shared(step.call, step.objective.of_results(upstream))
        step.kind.note(call, step.shard_kernels, saved, upstream)


@_profiled
def backward(step: Step, pending: Pending, saved: Tensor, upstream: Upstream) -> Head:
    """Return the gradient of each of the head's tensors."""
    saved, input_grad = saved[step.rows], None
    is_summed = isinstance(pending, GradientSums) and step.objective.is_sum
    factor = step.objective.factor(upstream, step.is_float16) if is_summed else None
    value, *others = upstream
    has_others = value is None or any(grad is not None for grad in others)
    common, has_others = step.tokens.open_backward(factor, has_others)
    note(step, saved, upstream)
    if isinstance(pending, GradientSums) and not is_summed:
        if (grads := _scale_by_token(step, pending, upstream, has_others)) is not None:
            return grads
    elif isinstance(pending, GradientSums):
        if pending.input is not None:
            pending.input.send(step.shard_kernels, factor)
        if common is not None:
            return pending.finish(step, common)
        # The parameters' gradients mix tokens that turn out to have different factors.
        input_grad, step.needs_grad = pending.input_grad(), [False, *step.needs_grad[1:]]
        del pending.parameters
    upstream = step.objective.of_results(upstream)
    if isinstance(pending, list):
        sums = from_logits(step, pending, saved, upstream, unscaled=False)
    else:
        sums = cast(GradientSums, _multiply(step, _recomputed_tiles(step, saved, upstream), False))
    grads = sums.finish(step)
    return grads if input_grad is None else grads._replace(input=input_grad)

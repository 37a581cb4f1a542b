"""`fp8_backward`: the gradients' two matmuls with FP8 operands.

A row of the logits' gradient is a few large entries and a long tail, and FP8's error would come
from the large ones. So those stay exact, as a sparse matrix, and only the tail is e5m2. Each row
of the tail has its own scale, which goes into that token's hidden state before it becomes e4m3.

The weight is centred first, and its centre meets each row's exact sum. Otherwise a channel that is
nearly the same for all classes, whose gradient cancels, would get the same error on every token.

PyTorch's `_scaled_mm` cannot add to its result. So the tails of many chunks, at one byte a logit,
wait for one matmul with their hidden states, and most calls have only one such run.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._buffer.tensors import (
    EXACT_ENTRIES,
    FP8_MULTIPLE,
    Pattern,
    SplitGradient,
)
from shardloss._head.products import Chunk, GradTile, SparseMatrix, UpstreamOf
from shardloss._head.schedule import Schedule
from shardloss._head.step import Step

_RUN = 12288  # tokens, and one more for each channel: adding up runs then costs under a tenth
_BLOCK = 64 << 20  # elements of a matmul's result that wait to be added
# An H100's rates, in nanoseconds: what FP8 saves of a multiply-add, a byte, and a launch.
_SAVED = 2 / 650e3 - 2 / 1250e3
_BYTE = 1 / 2800
_LAUNCH = 4000


def _padded(size: int, multiple: int = FP8_MULTIPLE) -> int:
    return size + -size % multiple


def pays(step: Step, runs: int) -> bool:
    """Return whether a GPU's matmuls save more than the passes around them cost."""
    tokens = step.rows.stop
    width = step.classes.stop
    hidden = step.head.input.shape[-1]
    of_input, of_weight = step.needs_grad[:2]
    matmuls = of_input + of_weight
    chunks = len(step.schedule.chunks)
    reads = chunks if step.call.options.data_parallel else runs  # of the weight, for exact entries
    bytes_per_weight = of_input * (5 + 2 * reads) + of_weight * (12 * runs - 10)
    moved = tokens * (2 * width + matmuls * 24 * hidden) + bytes_per_weight * width * hidden
    cost = moved * _BYTE + (2 * chunks + 8 * reads + 24 * runs) * _LAUNCH
    return matmuls * tokens * width * hidden * _SAVED > cost


def schedule_of(step: Step) -> Schedule | None:
    """Return the step's chunks in this method's runs, or None where it is not to be used.

    A CPU uses it at any size, since it is only there to show the numerics.
    """
    tokens = step.rows.stop
    hidden = step.head.input.shape[-1]
    if not (step.call.options.fp8_backward and tokens and hidden and step.classes.stop):
        return None
    # Several runs need a float32 sum, which takes the memory of `2 * hidden` tokens' tails.
    count = 1 if tokens <= _RUN + 3 * hidden else -(-tokens // (_RUN + hidden))
    runs: dict[int, list[slice]] = {}
    for rows in step.schedule.chunks:
        runs.setdefault((rows.start + rows.stop) * count // (2 * tokens), []).append(rows)
    if not (step.head.weight.is_cpu or pays(step, len(runs))):
        return None
    return Schedule(list(runs.values()), step.schedule.blocks, [step.classes], len(runs) > 1)


def _centre(weight: Tensor) -> Tensor:
    """Any row near the mean will do, so a few hundred stand for all."""
    return weight[:: len(weight) // 256 or 1].mean(0, dtype=torch.float32)


class _Factor(NamedTuple):
    """A matmul's right factor in e4m3."""

    kernels: Kernels
    transposed: Tensor
    scales: tuple[Tensor, Tensor]  # of the left factor, which is 1, and of this one
    centre: Tensor  # float32

    @classmethod
    def cast(
        cls, kernels: Kernels, matrix: Tensor, centre: Tensor, row_scales: Tensor
    ) -> "_Factor":
        """Return `(matrix - centre) * row_scales[:, None]`. No centre passes the largest entry."""
        depth, width = matrix.shape
        largest = (torch.linalg.vector_norm(matrix, torch.inf, 1) * row_scales).max()
        scale = largest / (torch.finfo(torch.float8_e4m3fn).max / 2)
        scale.clamp_(min=torch.finfo(scale.dtype).tiny)
        out = matrix.new_empty((_padded(width, 16), _padded(depth)), dtype=torch.float8_e4m3fn)
        kernels.cast_transposed(out, matrix, centre, row_scales / scale)
        return cls(kernels, out, (torch.ones_like(scale), scale), centre)

    def multiply(self, tail: Tensor, out: Tensor) -> Tensor:
        """`out` is contiguous, and as wide as the padded factor."""
        self.kernels.multiply_fp8(out, tail, self.transposed.t(), self.scales)
        return out

    def new_result(self, rows: int) -> Tensor:
        """A tail needs no more digits than bfloat16's, but all its range."""
        return self.transposed.new_empty((rows, len(self.transposed)), dtype=torch.bfloat16)


class _Run:
    """The logits' gradient of a run of chunks. As a tile's, it multiplies their hidden states."""

    def __init__(self, step: Step, rows: slice) -> None:
        count = rows.stop - rows.start
        like = step.head.weight.new_empty(0, dtype=torch.float32)
        self.kernels = step.kernels(step.call, step.classes)
        self.dtype = step.dtype
        self.columns = like.new_empty((count, EXACT_ENTRIES), dtype=torch.int32)
        self.rows = torch.arange(count * EXACT_ENTRIES, dtype=torch.int32, device=like.device)
        self.rows //= EXACT_ENTRIES
        self.exact = like.new_empty((count, EXACT_ENTRIES))
        self.scales, self.sums = like.new_empty((2, count))
        self.by_class = self.input = None
        if any(step.needs_grad[1:]):
            shape = _padded(step.classes.stop), _padded(count)
            self.by_class = like.new_empty(shape, dtype=torch.float8_e5m2)
            self.input = like.new_empty((count, step.head.input.shape[-1]), dtype=step.dtype)

    def add(
        self, place: slice, chunk: Chunk, upstream_of: UpstreamOf, room: Tensor | None
    ) -> Tensor | None:
        """Split a chunk's gradient. Return its tail by tokens, if there is `room` for that."""
        _, call, inputs, logits = chunk
        lead = place.start % FP8_MULTIPLE
        by_token = None if room is None else room[: _padded(lead + len(logits))]
        by_class = None
        if self.by_class is not None and self.input is not None:
            by_class = self.by_class[:, place.start - lead : _padded(place.stop)]
            self.input[place] = inputs[0]
        of_rows = self.columns[place], self.exact[place], self.scales[place], self.sums[place]
        out = SplitGradient(*of_rows, by_token, by_class, lead)
        self.kernels.split_gradient(logits, out, call.targets, *upstream_of(chunk))
        return None if room is None else room[lead : lead + len(logits)]

    def sparse(self, place: slice) -> SparseMatrix:
        columns = self.columns[place].view(-1)
        starts = torch.arange(0, len(columns) + 1, EXACT_ENTRIES, device=columns.device)
        pattern = Pattern(starts, self.rows[: len(columns)], columns)
        return SparseMatrix(self.kernels, pattern, self.exact[place].view(-1), self.dtype)

    def uncentred(self, place: slice, result: Tensor, factor: _Factor) -> tuple[Tensor, Tensor]:
        """Return these tokens' tails times the whole factor, and their scales."""
        product = result[place, : len(factor.centre)]
        return product.addcmul_(self.sums[place, None], factor.centre), self.scales[place, None]

    @property
    def T(self) -> "_Run":
        return self

    def multiply_into(self, out: Tensor, dense: Tensor, accumulate: bool) -> None:
        """The tail goes first, so that the far larger exact part is rounded only once."""
        assert self.by_class is not None
        width = dense.shape[1]
        factor = _Factor.cast(self.kernels, dense, self.scales.new_zeros(width), self.scales)
        tail = self.by_class[: len(out)]
        if not accumulate and out.is_contiguous() and width == len(factor.transposed):
            factor.multiply(tail, out)
        else:
            size = _padded(_BLOCK // width)
            for block, rows in zip(out.split(size), tail.split(size), strict=True):
                part = factor.multiply(rows, factor.new_result(len(rows)))[:, :width]
                block.add_(part) if accumulate else block.copy_(part)
        self.sparse(slice(None)).T.multiply_into(out, dense, True)


def tiles(
    step: Step, schedule: Schedule, projected: Iterator[Chunk], upstream_of: UpstreamOf
) -> Iterator[GradTile]:
    """Yield tiles for the input's gradient, and then each run's tile for the parameters'."""
    projection = step.projections[0]
    factors = []
    room = None
    if step.needs_grad[0]:
        ones = step.one().expand(step.classes.stop)
        weights = (x for x in (projection.weight, projection.low_rank) if x is not None)
        factors = [_Factor.cast(step.shard_kernels, w, _centre(w), ones) for w in weights]
        shape = _padded(schedule.longest_chunk + FP8_MULTIPLE), _padded(step.classes.stop)
        room = ones.new_empty(shape, dtype=torch.float8_e5m2)
    for chunks in schedule.runs:
        span = slice(chunks[0].start, chunks[-1].stop)
        run = _Run(step, span)
        results = [factor.new_result(span.stop - span.start) for factor in factors]
        first = span.start  # of the tokens that await their exact entries
        for rows in chunks:
            place = slice(rows.start - span.start, rows.stop - span.start)
            if (tail := run.add(place, next(projected), upstream_of, room)) is None:
                continue
            for factor, result in zip(factors, results, strict=True):
                factor.multiply(tail, result[place])
            # Tokens that have travelled take their gradient back chunk by chunk.
            if rows.stop == span.stop or step.call.options.data_parallel:
                place = slice(first - span.start, place.stop)
                tails = [run.uncentred(place, *pair) for pair in zip(results, factors, strict=True)]
                yield GradTile(
                    run.sparse(place), None, slice(first, rows.stop), step.classes, tails
                )
                first = rows.stop
        if run.input is not None:
            yield GradTile(run, run.input, span, step.classes, for_input=False)
        del run, results

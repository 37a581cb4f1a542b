"""Walking rows in 16-byte vectors, whatever their width, stride and first address.

A span of a row is an aligned body of whole vectors, plus a few elements at either edge. A step
covers `[rows, columns]`. A row's values have shape `[rows, 1]`; with one row to a program they
are scalars, which keeps Triton from moving them between threads.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import KernelParams, Rows, Strided
from .formulas import Token, softcapped
from .launch import INTERPRETED

# Kinds of step.
WHOLE = tl.constexpr(0)  # inside the body, so it needs no mask
PARTIAL = tl.constexpr(1)  # may pass the body's end
EDGE = tl.constexpr(2)  # the single elements before and after the body


class Span(NamedTuple):
    low: tl.tensor
    high: tl.tensor
    body: tl.tensor  # the first aligned column
    length: tl.tensor  # of the body


class ColumnStep(NamedTuple):
    """The columns `first + offsets`."""

    first: tl.tensor
    offsets: tl.tensor
    exists: tl.tensor
    start: tl.tensor  # the least of them


class Route(NamedTuple):
    """How many steps of each kind a span's body takes.

    The target's step goes with the last, partial one, so that the main loop need not look for it.
    """

    whole: tl.tensor
    partial: tl.tensor
    target_step: tl.tensor
    last_step: tl.tensor


@triton.jit
def most(x: tl.tensor) -> tl.tensor:
    """The largest of a value over the program's rows."""
    if len(x.shape) > 0:
        x = tl.max(x)
    return x


@triton.jit
def program_rows(V: tl.constexpr) -> tl.tensor:
    row = tl.program_id(0)
    if V.tile.rows > 1:
        row = row * V.tile.rows + tl.arange(0, V.tile.rows)[:, None]
    return row


@triton.jit
def row_at(rows: Rows, row: tl.tensor) -> Strided:
    row = row.to(tl.uint32)  # which divides faster
    count = tl.cast(rows.inner, tl.uint32)
    outer, inner = (row // count).to(tl.int64), (row % count).to(tl.int64)
    return Strided(rows.pointer + outer * rows.outer_stride + inner * rows.row_stride, rows.stride)


@triton.jit
def row_beside(rows: Rows, leader: Rows, row: tl.tensor, V: tl.constexpr) -> Strided:
    """Tensors that line up have the same outer and inner indices, so they share one division."""
    if V.tile.vector > 1:
        rows = Rows(rows.pointer, leader.inner, rows.outer_stride, rows.row_stride, rows.stride)
    return row_at(rows, row)


@triton.jit
def make_span(row: Strided, low: tl.tensor, high: tl.tensor, V: tl.constexpr) -> Span:
    size: tl.constexpr = row.pointer.dtype.element_ty.primitive_bitwidth // 8
    past_boundary = (row.pointer.to(tl.int64) // size & (V.tile.align - 1)).to(tl.int32)
    body = low + (-(past_boundary + low) & (V.tile.align - 1))
    # As a product, the length shows the compiler that no mask ends inside a vector.
    return Span(low, high, body, tl.maximum(high - body, 0) // V.tile.vector * V.tile.vector)


@triton.jit
def body_step(span: Span, index: tl.tensor, V: tl.constexpr) -> ColumnStep:
    offsets = index * V.tile.columns + tl.arange(0, V.tile.columns)[None, :]
    return ColumnStep(span.body, offsets, offsets < span.length, span.body + index * V.tile.columns)


@triton.jit
def make_route(span: Span, target_column: tl.tensor, V: tl.constexpr) -> Route:
    if V.tile.rows == 1:
        steps = span.length // V.tile.columns
        offset = target_column - span.body
        # Without its sign, an offset before the body lies after it.
        target_step = tl.minimum((offset.to(tl.uint32) // V.tile.columns).to(tl.int32), steps)
        aside = (target_step < steps).to(tl.int32)
        ragged = (span.length > steps * V.tile.columns).to(tl.int32)
        route = Route(steps - aside, aside + ragged, target_step, steps)
    else:
        route = Route(0, 1, 0, 0)
    return route


@triton.jit
def whole_step(span: Span, route: Route, turn: tl.tensor, V: tl.constexpr) -> ColumnStep:
    return body_step(span, turn + (route.target_step <= turn).to(tl.int32), V)


@triton.jit
def partial_step(span: Span, route: Route, turn: tl.tensor, V: tl.constexpr) -> ColumnStep:
    # Were it linear in `turn`, LLVM would keep a counter for each of a thread's elements.
    return body_step(span, tl.where(turn == 0, route.target_step, route.last_step), V)


@triton.jit
def is_column(step: ColumnStep, column: tl.tensor) -> tl.tensor:
    # A place within a vector is a constant, so each element costs one comparison.
    return step.offsets & 7 == column - step.first - (step.offsets & ~7)


@triton.jit
def edge_step(span: Span, V: tl.constexpr) -> ColumnStep:
    column = span.low + tl.arange(0, V.tile.edge)[None, :]
    column += tl.where(column < span.body, 0, span.length)
    return ColumnStep(tl.zeros_like(span.low), column, column < span.high, span.low)


@triton.jit
def _aligned(starts: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """The pointers of a step, with the promise that each row's start on a 16-byte boundary."""
    # The sum is made here because Triton loses a hint on a function's argument.
    return tl.multiple_of(starts + offsets, [1, 16])


@triton.jit
def pointers(row: Strided, step: ColumnStep, KIND: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    if V.tile.vector == 1:
        found = row.pointer + (step.first + step.offsets).to(tl.int64) * row.stride
    elif KIND == EDGE:
        found = row.pointer + step.offsets
    else:
        found = _aligned(row.pointer + step.first, step.offsets)
    return found


@triton.jit
def load(source: tl.tensor, step: ColumnStep, KIND: tl.constexpr) -> tl.tensor:
    values = tl.load(source) if KIND == WHOLE else tl.load(source, step.exists, 0.0)
    if values.dtype == tl.bfloat16:  # a conversion takes two instructions for a word's upper half
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        values = bits.to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def _narrowed(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return x.to(DTYPE)


@triton.jit
def _narrowed_by_hand(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif DTYPE.is_fp8():  # adding a number whose last place is the result's rounds to that place
        octave = (x.to(tl.uint32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        octave = tl.maximum(octave, 2.0 ** (1 - DTYPE.exponent_bias))
        large = octave * (1.5 * 2 ** (23 - DTYPE.fp_mantissa_width))
        x = x + large - large
    return x.to(DTYPE)


# A GPU rounds to nearest even; the interpreter would cut the digits off.
narrowed = _narrowed_by_hand if INTERPRETED else _narrowed


@triton.jit
def store(destination: tl.tensor, x: tl.tensor, step: ColumnStep, KIND: tl.constexpr) -> None:
    x = narrowed(x, destination.dtype.element_ty)
    tl.store(destination, x, None if KIND == WHOLE else step.exists)


@triton.jit
def class_weights(
    weight: tl.tensor, step: ColumnStep, KIND: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Of a step's columns. `weight` points at the shard's first class."""
    if not V.class_weights:
        weights = tl.full(step.offsets.shape, 1.0, tl.float32)
    elif V.weights_aligned and KIND != EDGE:
        weights = load(_aligned(weight + step.first, step.offsets), step, KIND)
    else:
        weights = load(weight + step.first + step.offsets, step, KIND)
    return weights


@triton.jit
def _zero_span(destination: Strided, span: Span, V: tl.constexpr) -> None:
    for index in range(tl.cdiv(span.length, V.tile.columns) if V.tile.rows == 1 else 1):
        step = body_step(span, index, V)
        tl.store(pointers(destination, step, PARTIAL, V), 0.0, step.exists)
    if V.tile.vector > 1:
        edge = edge_step(span, V)
        tl.store(pointers(destination, edge, EDGE, V), 0.0, edge.exists)


@triton.jit
def statistics_span(
    row: Strided, token: Token, config: KernelParams, length: tl.tensor, V: tl.constexpr
) -> Span:
    """This program's valid columns. An ignored row has none, so it is never read."""
    low = tl.program_id(1) * length
    high = tl.where(token.counted, tl.minimum(low + length, config.valid_width), 0)
    return make_span(row, tl.zeros_like(high) + low, high, V)


@triton.jit
def gradient_span(
    destination: Strided, token: Token, config: KernelParams, length: tl.tensor, V: tl.constexpr
) -> Span:
    """The same. It zeros this program's other columns."""
    low = tl.zeros_like(token.target) + tl.program_id(1) * length
    high = tl.where(token.exists, tl.minimum(low + length, config.width), low)
    valid_width = tl.where(
        token.counted, tl.minimum(tl.maximum(config.valid_width, low), high), low
    )
    if most(high - valid_width) > 0:
        _zero_span(destination, make_span(destination, valid_width, high, V), V)
    return make_span(destination, low, valid_width, V)


@triton.jit
def pick(
    row: Strided,
    column: tl.tensor,
    tanh_scale: tl.tensor,
    config: KernelParams,
    CAPPED: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """The `v` of a column, or 0 if another rank holds it."""
    owned = (column >= 0) & (column < config.valid_width)
    x = tl.load(row.pointer + column.to(tl.int64) * row.stride, owned, 0.0)
    return tl.where(owned, softcapped(x.to(tl.float32), tanh_scale, CAPPED, V), 0.0)

"""Walking rows in 16-byte vectors, whatever their width, stride and first address.

A span of a row is an aligned body of whole vectors, plus a few elements at either edge. A step
covers `[rows, columns]`. A row's values have shape `[rows, 1]`; with one row to a program they
are scalars, which keeps Triton from moving them between threads.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Span(NamedTuple):
    low: tl.tensor
    high: tl.tensor
    body: tl.tensor  # the first aligned column
    length: tl.tensor  # of the body


@triton.jit
def most(x: tl.tensor) -> tl.tensor:
    """The largest of a value over the program's rows."""
    if len(x.shape) > 0:
        x = tl.max(x)
    return x


@triton.jit
def program_rows(TILE: tl.constexpr) -> tl.tensor:
    row = tl.program_id(0)
    if TILE.rows > 1:
        row = row * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    return row


@triton.jit
def row_pointers(
    base: tl.tensor, row: tl.tensor, inner: tl.tensor, outer_stride: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    return base + (row // inner).to(tl.int64) * outer_stride + (row % inner).to(tl.int64) * stride


@triton.jit
def make_span(row_ptr: tl.tensor, low: tl.tensor, high: tl.tensor, TILE: tl.constexpr) -> Span:
    size: tl.constexpr = row_ptr.dtype.element_ty.primitive_bitwidth // 8
    element = (row_ptr.to(tl.int64) // size).to(tl.int32)
    body = low + (-(element + low) & (TILE.align - 1))
    # As a product, the length shows the compiler that no mask ends inside a vector.
    return Span(low, high, body, tl.maximum(high - body, 0) // TILE.vector * TILE.vector)


@triton.jit
def step_offsets(step: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Columns of a step, counted from the start of the body."""
    return step * TILE.columns + tl.arange(0, TILE.columns)[None, :]


@triton.jit
def _aligned(starts: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """The pointers of a step, with the promise that each row's start on a 16-byte boundary."""
    # The sum is made here because Triton loses a hint on a function's argument.
    return tl.multiple_of(starts + offsets, [1, 16])


@triton.jit
def step_pointers(
    row_ptr: tl.tensor, stride: tl.tensor, span: Span, offsets: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    if TILE.vector > 1:
        pointers = _aligned(row_ptr + span.body, offsets)
    else:
        pointers = row_ptr + (span.body + offsets).to(tl.int64) * stride
    return pointers


@triton.jit
def edge_columns(span: Span, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The columns before and after the body, and which of them exist."""
    column = span.low + tl.arange(0, TILE.edge)[None, :]
    column += tl.where(column < span.body, 0, span.length)
    return column, column < span.high


@triton.jit
def load_masked(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.load(pointers) if mask is None else tl.load(pointers, mask=mask, other=0.0)
    return values.to(tl.float32)


@triton.jit
def class_weights(
    weight: tl.tensor, first: tl.tensor, offsets: tl.tensor, mask: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Weights of the classes `first + offsets`, or 1 if there are none."""
    if weight is None:
        weights = tl.full(offsets.shape, 1.0, tl.float32)
    elif ALIGNED:
        weights = load_masked(_aligned(weight + first, offsets), mask)
    else:
        weights = load_masked(weight + first + offsets, mask)
    return weights

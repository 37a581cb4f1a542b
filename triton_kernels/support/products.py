"""A head's products over a support. Each reads a row of the weight per entry, and nothing else.

project:   values[e] = input[row[e]] . weight[column[e]] + bias[column[e]]
multiply:  out[r] = sum of values[e] * dense[column[e]] over the entries of row r
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer.tensors import Pattern

from ..arguments import Prepared
from ..formulas import NO_CLASS, zeros
from ..launch import Int64, Launcher
from ..tiles import narrowed
from ..tuning import VECTOR_BYTES
from .pattern import Entries, entries_of, program_entries
from .values import load_entries

_VECTOR = 8  # elements, so that 16 bytes of any dtype lie within or past a row's end
_SHORTEST_SEGMENT = 256
_MOST_SEGMENTS = 2048  # each takes a float32 row of the result
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Matrix(NamedTuple):
    pointer: Any
    row_stride: Int64
    stride: Int64
    width: int


class Sparse(NamedTuple):
    """A `Pattern` with its values, in compressed rows."""

    starts: Any
    columns: Any
    entries: Any  # the values; in a kernel, every tuple has an attribute of that name
    rows: int
    segment: Int64  # entries


class Product(NamedTuple):
    """All that is fixed at compile time."""

    rows: int  # entries per step
    columns: int
    vector: int  # 1 unless every row of every matrix is contiguous and aligned
    operand: Any  # to which the factors are rounded
    result: Any
    adds: bool  # a bias, or to what `out` holds
    dtypes: str  # of the matrices


@triton.jit
def pointers_of(
    matrix: Matrix, row: tl.tensor, column: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """With which of them lie within their row."""
    start = matrix.pointer + row.to(tl.int64) * matrix.row_stride
    if V.vector == 1:
        found = start + column.to(tl.int64) * matrix.stride
    else:
        found = tl.multiple_of(start + column, [1, 16])
    # As a product, the width shows the compiler that no mask ends inside a vector.
    return found, column < matrix.width // V.vector * V.vector


@triton.jit
def _load(
    matrix: Matrix, row: tl.tensor, column: tl.tensor, present: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    source, within = pointers_of(matrix, row[:, None], column, V)
    x = tl.load(source, present[:, None] & within, 0.0).to(tl.float32)
    if matrix.pointer.dtype.element_ty != V.operand:
        x = narrowed(x, V.operand).to(tl.float32)
    return x


@triton.jit
def project_values_kernel(
    entries: Entries,
    order: tl.tensor,
    values: tl.tensor,
    input: Matrix,
    weight: Matrix,
    bias: tl.tensor,
    V: tl.constexpr,
) -> None:
    """In the order of the columns, absent entries come last, and neighbours share a weight."""
    place = program_entries(V)
    entry = tl.where(place < entries.size, tl.load(order + place, place < entries.size, 0), place)
    row, column, present = load_entries(entries, entry)
    if tl.max(present.to(tl.int32)) != 0:
        sums = zeros(V.rows, V.columns, tl.float32)
        for block in range(0, input.width, V.columns):
            channel = block + tl.arange(0, V.columns)[None, :]
            of_weight = _load(weight, column, channel, present, V)
            sums = tl.fma(_load(input, row, channel, present, V), of_weight, sums)
        logit = tl.sum(sums, 1)
        if V.adds:
            logit += tl.load(bias + column, present, 0.0).to(tl.float32)
        tl.store(values + entry, narrowed(logit, V.result).to(tl.float32), present)


@triton.jit
def _add_entries(
    sums: tl.tensor, a: Sparse, start: tl.tensor, end: tl.tensor, dense: Matrix, V: tl.constexpr
) -> tl.tensor:
    for block in range(start, end, V.rows):
        entry = block + tl.arange(0, V.rows)
        column = tl.load(a.columns + entry, entry < end, NO_CLASS)
        value = tl.load(a.entries + entry, column != NO_CLASS, 0.0)
        of_dense = _load(dense, column, _channels(V), column != NO_CLASS, V)
        sums = tl.fma(value[:, None], of_dense, sums)
    return sums


@triton.jit
def _channels(V: tl.constexpr) -> tl.tensor:
    return tl.program_id(1) * V.columns + tl.arange(0, V.columns)[None, :]


@triton.jit
def sum_segments_kernel(segments: Matrix, a: Sparse, dense: Matrix, V: tl.constexpr) -> None:
    """Sums each segment of the entries that lies within one row, so long rows get many programs."""
    segment = tl.program_id(0)
    start = segment.to(tl.int64) * a.segment
    low, high = 0, a.rows  # bisects for the first row that ends past `start`
    while low < high:
        middle = (low + high) // 2
        is_past = tl.load(a.starts + middle + 1) > start
        low, high = tl.where(is_past, low, middle + 1), tl.where(is_past, middle, high)
    if tl.load(a.starts + low + 1, low < a.rows, 0) >= start + a.segment:
        sums = zeros(V.rows, V.columns, tl.float32)
        sums = _add_entries(sums, a, start, start + a.segment, dense, V)
        destination, within = pointers_of(segments, segment, _channels(V), V)
        tl.store(destination, tl.sum(sums, 0, keep_dims=True), within)


@triton.jit
def multiply_sparse_kernel(
    out: Matrix, segments: Matrix, a: Sparse, dense: Matrix, V: tl.constexpr
) -> None:
    row = tl.program_id(0)
    start, end = tl.load(a.starts + row), tl.load(a.starts + row + 1)
    if V.adds and start == end:
        return
    first = tl.cdiv(start, a.segment)  # the row's whole segments
    last = tl.maximum(end // a.segment, first)
    sums = zeros(V.rows, V.columns, tl.float32)
    sums = _add_entries(sums, a, start, tl.minimum(first * a.segment, end), dense, V)
    for block in range(first, last, V.rows):
        segment = block + tl.arange(0, V.rows)[:, None]
        source, within = pointers_of(segments, segment, _channels(V), V)
        sums += tl.load(source, within & (segment < last), 0.0)
    sums = _add_entries(sums, a, last * a.segment, end, dense, V)
    destination, within = pointers_of(out, row, _channels(V), V)
    total = tl.sum(sums, 0, keep_dims=True)
    if V.adds:
        total += tl.load(destination, within, 0.0).to(tl.float32)
    tl.store(destination, narrowed(total, V.result), within)


def matrix_of(tensor: Tensor) -> Matrix:
    return Matrix(tensor, tensor.stride(0), tensor.stride(1), tensor.shape[1])


def is_aligned(tensor: Tensor) -> bool:
    offsets = tensor.data_ptr() | tensor.stride(0) * tensor.element_size()
    return tensor.stride(1) == 1 and offsets % VECTOR_BYTES == tensor.shape[1] % _VECTOR == 0


def _launcher(
    call: Prepared, kernel: Any, aligned: bool, adds: bool, *dtypes: torch.dtype
) -> Launcher:
    rows, columns = (16, 256) if kernel is project_values_kernel else (4, 1024)
    operand, result = (_DTYPES[each] for each in dtypes[:2])
    vector = _VECTOR if aligned else 1
    variant = Product(
        rows, columns // (1 if aligned else 4), vector, operand, result, adds, str(dtypes)
    )
    return call.launcher(kernel, variant)


def project_values(
    call: Prepared, pattern: Pattern, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    assert pattern.by_column is not None
    values = torch.empty_like(pattern.columns, dtype=torch.float32)
    switches = is_aligned(input) and is_aligned(weight), bias is not None
    launch = call.once(
        _launcher, project_values_kernel, *switches, input.dtype, call.dtype, weight.dtype
    )
    head = matrix_of(input), matrix_of(weight), input if bias is None else bias
    launch.run(launch.grid(len(values)), entries_of(pattern), pattern.by_column[1], values, *head)
    return values


def multiply_sparse(
    call: Prepared,
    out: Tensor,
    a: Pattern,
    values: Tensor,
    b: Tensor,
    operand: torch.dtype,
    accumulate: bool,
) -> None:
    switches = is_aligned(out) and is_aligned(b), accumulate
    variant = *switches, operand, out.dtype, b.dtype
    launch = call.once(_launcher, multiply_sparse_kernel, *variant)
    width = out.shape[1]
    length = max(_SHORTEST_SEGMENT, -(-len(values) // _MOST_SEGMENTS))
    count = len(values) // length
    blocks = -(-width // launch.variant.columns)
    factors = Sparse(a.starts, a.columns, values, len(out), length), matrix_of(b)
    segments = matrix_of(values.new_empty((count, width)))
    if count:
        call.once(_launcher, sum_segments_kernel, *variant).run(
            (count, blocks, 1), segments, *factors
        )
    launch.run((len(out), blocks, 1), matrix_of(out), segments, *factors)

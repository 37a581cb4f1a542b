"""A matmul's right factor in e4m3: scaled, transposed and padded with zeros, in one pass."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arguments import Prepared, Strided, strided
from ..launch import launcher
from ..support.products import Matrix, is_aligned, matrix_of, pointers_of
from ..tiles import narrowed


class CastVariant(NamedTuple):
    vector: int  # elements: 1 unless the matrix's rows are contiguous and aligned
    rows: int = 128
    columns: int = 64


@triton.jit
def cast_transposed_kernel(
    out: Matrix,
    matrix: Matrix,
    rows: tl.tensor,
    centre: tl.tensor,
    factors: Strided,
    height: tl.tensor,
    V: tl.constexpr,
) -> None:
    row = tl.program_id(0) * V.rows + tl.arange(0, V.rows)
    column = tl.program_id(1) * V.columns + tl.arange(0, V.columns)
    source, within = pointers_of(matrix, row[:, None], column[None, :], V)
    x = tl.load(source, within & (row < rows)[:, None], 0.0).to(tl.float32)
    x -= tl.load(centre + column, column < matrix.width, 0.0)[None, :]
    x *= tl.load(factors.pointer + row * factors.stride, row < rows, 0.0)[:, None]
    starts = out.pointer + column.to(tl.int64) * out.row_stride
    destination = tl.multiple_of(starts[:, None] + row[None, :], [1, 16])
    tl.store(destination, tl.trans(narrowed(x, tl.float8e4nv)), (column < height)[:, None])


def cast_transposed(
    call: Prepared, out: Tensor, matrix: Tensor, centre: Tensor, factors: Tensor
) -> None:
    shape = CastVariant(8 if is_aligned(matrix) else 1)
    launch = launcher(cast_transposed_kernel, shape, matrix.dtype, out.device, num_warps=8)
    grid = out.shape[1] // shape.rows, -(-len(out) // shape.columns), 1
    given = matrix_of(matrix), len(matrix), centre, strided(factors, factors)
    launch.run(grid, matrix_of(out), *given, len(out))


def multiply_fp8(
    call: Prepared, out: Tensor, a: Tensor, b: Tensor, scales: tuple[Tensor, Tensor]
) -> None:
    """Fast accumulation would drop the tail's small entries, so it stays off."""
    torch._scaled_mm(a, b, *scales, out_dtype=out.dtype, out=out)

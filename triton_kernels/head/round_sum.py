"""From a float32 sum of products to a gradient: scaled, rounded once, in one pass and in place."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import tiles
from ..arguments import Prepared, Strided, strided
from ..launch import Int64, launcher

_SPAN = 8192  # elements per program, where there are no rows to keep together


class SumVariant(NamedTuple):
    vector: int  # elements: every piece's width is a multiple of it
    rounds: bool  # or it only scales, in place
    columns: int = 2048  # per step


class SumPieces(NamedTuple):
    """A program rounds one row of each. The last row of `back` may be short."""

    front: Tensor  # in the memory of `out`'s row
    back: Tensor
    front_width: int
    back_width: int
    back_size: Int64


@triton.jit
def _round_run(
    out: tl.tensor, source: tl.tensor, count: tl.tensor, factor: tl.tensor, V: tl.constexpr
) -> None:
    count = count // V.vector * V.vector  # which tells Triton that a vector shares one mask
    for block in range(0, count, V.columns):
        column = block + tl.arange(0, V.columns)
        sources, destinations = source + column, out + column
        if V.vector > 1:
            sources, destinations = tl.multiple_of(sources, 16), tl.multiple_of(destinations, 16)
        x = tl.load(sources, column < count, 0.0).to(tl.float32)
        x = tiles.narrowed(tl.where(x == 0, 0.0, x * factor), out.dtype.element_ty)
        tl.debug_barrier()  # narrower values land on what other threads read
        tl.store(destinations, x, column < count)


@triton.jit
def round_sum_kernel(out: tl.tensor, pieces: SumPieces, factor: Strided, V: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    number = 1.0
    if factor.stride >= 0:
        number = tl.load(factor.pointer + row * factor.stride)
    if not V.rounds:  # noqa: SIM102
        if number == 1:  # as after `loss.backward()`
            return
    width = pieces.front_width + pieces.back_width
    first = row * pieces.back_width
    out += row * width
    _round_run(out, pieces.front + row * (width // 2), pieces.front_width, number, V)
    count = tl.minimum(pieces.back_size - first, pieces.back_width).to(tl.int32)
    _round_run(out + pieces.front_width, pieces.back + first, count, number, V)


def round_sum(call: Prepared, out: Tensor, pieces: Sequence[Tensor], factor: Tensor | None) -> None:
    front, back = pieces[0], pieces[-1]
    if out.numel() == 0 or (back is out and factor is None):
        return
    widths = 0, _SPAN if factor is None or factor.dim() == 0 else out.shape[1]
    if len(pieces) > 1 and front.numel():
        widths = front.shape[1], back.shape[1]
    aligned = not (widths[0] | widths[1] | back.numel()) % 8 and not out.storage_offset() % 8
    launch = launcher(
        round_sum_kernel,
        SumVariant(8 if aligned else 1, back is not out),
        (out.dtype, back.dtype),
        out.device,
    )
    given = SumPieces(front if widths[0] else back[:1, :1], back, *widths, back.numel())
    stand_in = out.new_empty(1, dtype=torch.float32) if factor is None else factor
    launch.run((-(-back.numel() // widths[1]), 1, 1), out, given, strided(factor, stand_in))

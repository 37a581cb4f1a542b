"""Each token's first id that is not ignored, which the row kernels take for its target."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..formulas import block_of_rows
from ..launch import Int64, launcher
from .ids import Ids, ids_of


class Sizes(NamedTuple):
    rows: int
    ignore_index: Int64


class FirstVariant(NamedTuple):
    rows: int = 32
    columns: int = 32


@triton.jit
def first_ids_kernel(ids: Ids, target: tl.tensor, sizes: Sizes, V: tl.constexpr) -> None:
    row = block_of_rows(V)
    count = ids.per_row
    exists = row < sizes.rows
    source = ids.pointer + row.to(tl.int64) * count
    first = tl.where(tl.load(source, exists, 0) == sizes.ignore_index, count, 0)
    for block in range(0, count, V.columns):
        place = block + tl.arange(0, V.columns)[None, :]
        wanted = exists & (place < count) & (first == count)
        counted = wanted & (tl.load(source + place, wanted, 0) != sizes.ignore_index)
        first = tl.minimum(first, tl.min(tl.where(counted, place, count), 1, keep_dims=True))
    tl.store(target + row, tl.load(source + first % count, exists), exists)


def first_ids(ids: Tensor, ignore_index: int) -> Tensor:
    target = ids.new_empty(ids.shape[:-1])
    launch = launcher(first_ids_kernel, FirstVariant(), ids.dtype, ids.device)
    rows = target.numel()
    launch.run(launch.grid(rows), ids_of(ids), target, Sizes(rows, ignore_index))
    return target

"""Several ids over a support. Their kernels take the values as one row that all tokens share."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer.tensors import Pattern, Targets, Upstream

from ..arguments import KernelParams, Prepared
from ..several_ids.backward import scatter_ids
from ..several_ids.forward import gather_ids
from ..several_ids.ids import Ids, ids_of
from .pattern import Entries, entries_of, entry_launcher, program_entries


class ByColumn(NamedTuple):
    """The entries' stable sort."""

    columns: Any
    order: Any


@triton.jit
def find_entries_kernel(
    entries: Entries,
    by_column: ByColumn,
    ids: Ids,
    out: tl.tensor,
    rows: tl.tensor,
    config: KernelParams,
    V: tl.constexpr,
) -> None:
    """Bisect for the first entry of each id's column in its row. That one was not dropped."""
    place = program_entries(V)
    exists = place // ids.per_row < rows
    column = tl.load(ids.pointer + place, exists, 0) - config.start
    first = tl.load(entries.starts + place // ids.per_row, exists, 0)
    low = tl.zeros_like(place)
    left = entries.size
    while left > 1:
        last = low + left // 2 - 1
        found = tl.load(by_column.columns + last, exists, 0)
        is_earlier = (found == column) & (tl.load(by_column.order + last, exists, 0) < first)
        low = tl.where((found < column) | is_earlier, last + 1, low)
        left -= left // 2
    tl.store(out + place, tl.load(by_column.order + low, exists, 0), exists)


def _entries_of(call: Prepared, pattern: Pattern, ids: Tensor) -> Tensor:
    """Return each id's entry, or any entry for one that is not there."""
    assert pattern.by_column is not None
    launch = call.once(entry_launcher, find_entries_kernel)
    out = torch.empty_like(ids)
    found = entries_of(pattern), ByColumn(*pattern.by_column), ids_of(ids), out
    launch.run(launch.grid(ids.numel()), *found, len(pattern.starts) - 1, call.params)
    return out


def gather_sparse_ids(
    call: Prepared, pattern: Pattern, values: Tensor, ids: Tensor, targets: Targets, buffer: Tensor
) -> None:
    rows = values.expand(targets.target.numel(), -1)
    gather_ids(call, rows, ids, targets, buffer, _entries_of(call, pattern, ids))


def scatter_sparse_ids(
    call: Prepared,
    pattern: Pattern,
    values: Tensor,
    ids: Tensor,
    targets: Targets,
    saved: Tensor,
    grad: Tensor,
    rest: Upstream,
) -> None:
    rows = values.expand(targets.target.numel(), -1)
    scatter_ids(call, rows, ids, targets, saved, grad, rest, _entries_of(call, pattern, ids))

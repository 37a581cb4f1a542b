"""The entries that a support names. Each row has its target or its several ids, and then its set.

Programs take entries, not rows, so a set of thousands among sets of two holds no one up.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer.tensors import Pattern, Support, Targets

from ..arguments import Batch, KernelParams, Prepared, Variant, batch_of
from ..formulas import NO_CLASS
from ..launch import Int64, Launcher
from ..several_ids.ids import Ids, ids_of

ENTRIES = 256  # per program


class Sets(NamedTuple):
    """`Support`."""

    ids: Any
    size: Int64
    offsets: Any


class Entries(NamedTuple):
    """`Pattern`."""

    starts: Any
    rows: Any
    columns: Any
    size: Int64


def sets_of(support: Support) -> Sets:
    return Sets(support.ids, len(support.ids), support.offsets)


def entries_of(pattern: Pattern) -> Entries:
    return Entries(*pattern[:3], len(pattern.rows))


def entry_launcher(call: Prepared, kernel: Any, entropy: bool = False) -> Launcher:
    variant = Variant(call.plan.fields, entropy=entropy, rows=ENTRIES, **call.own_tanh())
    return call.launcher(kernel, variant)


@triton.jit
def program_entries(V: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * V.rows + tl.arange(0, V.rows)


@triton.jit
def _start(sets: Sets, lead: Ids, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Among the entries, even if the offset is bad."""
    offset = tl.minimum(tl.maximum(tl.load(sets.offsets + row, mask, 0), 0), sets.size)
    return offset + row * lead.per_row


@triton.jit
def _row_of(
    entry: tl.tensor, sets: Sets, lead: Ids, rows: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """By bisection."""
    row = tl.zeros_like(entry)
    left = rows
    while left > 1:
        middle = row + left // 2
        row = tl.where(_start(sets, lead, middle, exists) <= entry, middle, row)
        left -= left // 2
    return row


@triton.jit
def pattern_kernel(
    sets: Sets, lead: Ids, out: Entries, batch: Batch, config: KernelParams, V: tl.constexpr
) -> None:
    entry = program_entries(V)
    tl.store(
        out.starts + entry, _start(sets, lead, entry, entry <= batch.rows), entry <= batch.rows
    )
    exists = entry < out.size
    row = _row_of(entry, sets, lead, batch.rows, exists)
    target = tl.load(batch.target + row, exists, 0)
    turn = entry - _start(sets, lead, row, exists)
    counted = exists & (target != config.ignore_index)
    place = entry - (row + 1) * lead.per_row
    leads = counted & (turn >= 0) & (turn < lead.per_row)
    in_set = counted & ~leads & (place >= 0) & (place < sets.size)
    id = tl.where(in_set, tl.load(sets.ids + place, in_set, 0), target)
    id = tl.where(leads, tl.load(lead.pointer + row * lead.per_row + turn, leads, 0), id)
    here = (
        (id != config.ignore_index)
        & (id >= config.start)
        & (id < config.start + config.valid_width)
    )
    column = tl.where(counted & here, id - config.start, NO_CLASS)
    tl.store(out.rows + entry, row.to(tl.int32), exists)
    tl.store(out.columns + entry, column.to(tl.int32), exists)


@triton.jit
def drop_repeats_kernel(
    entries: Entries, sorted_columns: tl.tensor, order: tl.tensor, V: tl.constexpr
) -> None:
    """After a stable sort by column, a repeat follows its twin."""
    place = program_entries(V)
    follows = (place > 0) & (place < entries.size)
    column = tl.load(sorted_columns + place, follows, NO_CLASS)
    alike = (column != NO_CLASS) & (column == tl.load(sorted_columns + place - 1, follows, 0))
    entry = tl.load(order + place, alike, 0)
    twin = tl.load(order + place - 1, alike, 0)
    alike &= tl.load(entries.rows + entry, alike, 0) == tl.load(entries.rows + twin, alike, 0)
    tl.store(entries.columns + entry, NO_CLASS, alike)


def pattern_of(
    call: Prepared, support: Support, targets: Targets, ids: Tensor | None = None
) -> Pattern:
    count = targets.target.numel()
    lead = Ids(targets.target, 1) if ids is None else ids_of(ids)
    size = count and len(support.ids) + count * lead.per_row
    starts = support.ids.new_empty(count + 1)
    rows = starts.new_empty(size, dtype=torch.int32)
    pattern = Pattern(starts, rows, torch.empty_like(rows))
    entries = entries_of(pattern)
    batch = batch_of(targets, rows.view(torch.float32))
    launch = call.once(entry_launcher, pattern_kernel)
    launch.run(launch.grid(size + 1), sets_of(support), lead, entries, batch, call.params)
    by_column = pattern.columns.sort(stable=True)
    launch = call.once(entry_launcher, drop_repeats_kernel)
    launch.run(launch.grid(size), entries, *by_column)
    return pattern._replace(by_column=by_column)

"""Walking `[rows, K]` ids, `[V.rows, V.columns]` at a time."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer.fields import SAVED
from shardloss._checks.faults import DIGEST_FACTORS

from ..arguments import KernelParams, Prepared, Variant
from ..formulas import NO_CLASS

SAVED_SIZE = tl.constexpr(SAVED.size)
OF_ID, OF_PLACE, MIXING = map(tl.constexpr, DIGEST_FACTORS)


class Ids(NamedTuple):
    pointer: Any
    per_row: int


class IdStep(NamedTuple):
    place: tl.tensor  # within the row
    exists: tl.tensor
    counted: tl.tensor
    id: tl.tensor


def ids_of(ids: Tensor) -> Ids:
    return Ids(ids, ids.shape[-1])


def ids_variant(call: Prepared) -> Variant:
    columns = 16 if (call.plan.options.ids) <= 16 else 64
    return Variant(call.plan.fields, rows=512 // columns, columns=columns)


@triton.jit
def load_ids(
    ids: Ids, row: tl.tensor, place: tl.tensor, row_exists: tl.tensor, config: KernelParams
) -> IdStep:
    exists = place < tl.where(row_exists, ids.per_row, 0)
    id = tl.load(ids.pointer + row.to(tl.int64) * ids.per_row + place, exists, 0)
    return IdStep(place, exists, exists & (id != config.ignore_index), id)


@triton.jit
def is_bad(step: IdStep, config: KernelParams) -> tl.tensor:
    return step.counted & ((step.id < 0) | (step.id >= config.classes))


@triton.jit
def is_here(step: IdStep, config: KernelParams) -> tl.tensor:
    return step.counted & (step.id >= config.start) & (step.id < config.start + config.valid_width)


@triton.jit
def hashed(step: IdStep, config: KernelParams) -> tl.tensor:
    """As `hashed` of `id_codes` in `shardloss._checks.buffer`."""
    code = tl.where(is_bad(step, config), NO_CLASS, tl.where(step.counted, step.id + 1, 0))
    mixed = code.to(tl.uint32) * OF_ID + step.place.to(tl.uint32) * OF_PLACE
    mixed = (mixed ^ mixed >> 15) * MIXING
    return tl.where(step.exists, mixed ^ mixed >> 13, 0)


@triton.jit
def saved_of(saved: tl.tensor, row: tl.tensor, ids: Ids, V: tl.constexpr) -> tl.tensor:
    """What the merge saved of a row. Each id's `v` follows."""
    return saved + row.to(tl.int64) * (V.fields.saved.size + ids.per_row)


@triton.jit
def copy_saved(to: tl.tensor, source: tl.tensor, exists: tl.tensor) -> None:
    for field in tl.static_range(SAVED_SIZE):
        tl.store(to + field, tl.load(source + field, exists), exists)

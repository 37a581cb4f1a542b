"""A shard's k largest logits, in order. One program takes a row.

They lie in the k blocks with the largest maxima, which the statistics kernel has written. So the
same selection runs twice: over the maxima, and over the columns of the blocks that it chose. It
finds the k-th largest value by bisection, in registers, and keeps what is not below it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss._backends import reference
from shardloss._buffer.plan import LARGEST_K_FOR_KERNELS
from shardloss._buffer.tensors import Targets

from .. import tiles
from ..arguments import KernelParams, Prepared, Rows, Strided, rows_of
from ..formulas import INFINITY, NO_CLASS
from ..launch import Launcher
from .keys import ABSENT, LARGEST, key_of

_SPARE_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}
SORTED_AT_ONCE = tl.constexpr(64)


class SelectVariant(NamedTuple):
    block: int
    maxima: int  # in a step; 0 if the whole row is read again
    columns: int  # in a step
    spare_bits: int  # the low bits of a key, which the bisection need not find


class Stream(NamedTuple):
    """Values in blocks of `V.block`, in the order of their indices."""

    source: Strided
    size: tl.tensor  # indices from here on do not exist
    listed: tl.tensor  # the blocks, unless they are all
    blocks: tl.tensor


@triton.jit
def _load(source: Strided, index: tl.tensor, exists: tl.tensor) -> tl.tensor:
    x = tl.load(source.pointer + index.to(tl.int64) * source.stride, exists, 0.0)
    return tl.where(exists, x.to(tl.float32), -INFINITY)


@triton.jit
def _raised_floor(keys: tl.tensor, floor: tl.tensor, k: tl.tensor) -> tl.tensor:
    """A key that k of these reach and at most k pass, or `floor` if that is no lower."""
    ceiling = tl.max(keys)
    while floor < ceiling:
        middle = (floor >> 1) + (ceiling >> 1) + ((floor | ceiling) & 1)
        count = tl.sum((keys >= middle).to(tl.int32))
        floor = tl.where(count >= k, middle, floor)
        ceiling = tl.where(count > k, ceiling, middle - (count < k).to(tl.int32))
    return floor


@triton.jit
def _keep(
    kept: tl.tensor, index: tl.tensor, keys: tl.tensor, floor: tl.tensor, k: tl.tensor
) -> tl.tensor:
    """Stores the indices of the keys above the floor, and of the first on it. Returns how many."""
    above, level = keys > floor, keys == floor
    both = above.to(tl.int32) + (level.to(tl.int32) << 16)  # two counts in one word
    so_far = tl.cumsum(both, 0)
    total = tl.sum(both)
    room = k - (total & 0xFFFF)
    place = (so_far & 0xFFFF) + tl.minimum(so_far >> 16, room) - 1
    tl.debug_barrier()  # all threads have read what this overwrites
    tl.store(kept + place, index, above | (level & (so_far >> 16 <= room)))
    tl.debug_barrier()
    return (total & 0xFFFF) + tl.minimum(total >> 16, room)


@triton.jit
def _select(
    stream: Stream,
    kept: tl.tensor,
    floor: tl.tensor,
    k: tl.tensor,
    LISTED: tl.constexpr,
    STEP: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """Leaves the indices of the k largest in `kept`, ascending, and returns their floor.

    A step takes those that have been kept so far, and fills up with new blocks.
    """
    lane = tl.arange(0, STEP)
    slot = tl.arange(0, STEP // V.block)[:, None]
    held = tl.zeros_like(floor)
    done = tl.zeros_like(floor)
    while done < stream.blocks:
        taken = tl.cdiv(held, V.block)
        block = done + slot - taken
        is_new = (slot >= taken) & (block < stream.blocks)
        if LISTED:
            block = tl.load(stream.listed + block, is_new, 0)
        new = tl.where(is_new, block * V.block + tl.arange(0, V.block)[None, :], stream.size)
        index = tl.where(lane < held, tl.load(kept + lane, lane < held, 0), tl.reshape(new, STEP))
        exists = index < stream.size
        keys = tl.where(exists, key_of(_load(stream.source, index, exists)) >> V.spare_bits, ABSENT)
        floor = _raised_floor(keys, floor, k)
        held = _keep(kept, index, keys, floor, k)
        done += STEP // V.block - taken
    return floor


@triton.jit
def _store_sorted(
    out: tl.tensor, logits: Strided, kept: tl.tensor, k: tl.tensor, config: KernelParams
) -> None:
    """Each logit goes after as many as beat it. Padding ties with -inf, and so stays last."""
    count = tl.minimum(k, config.valid_width)
    for block in range(0, k, SORTED_AT_ONCE):
        place = block + tl.arange(0, SORTED_AT_ONCE)
        column = tl.load(kept + place, place < count, 0)
        x = _load(logits, column, place < count)
        key = key_of(x)[:, None]
        rank = tl.zeros_like(place)
        for other in range(0, k, SORTED_AT_ONCE):
            theirs = other + tl.arange(0, SORTED_AT_ONCE)
            their_x = _load(logits, tl.load(kept + theirs, theirs < count, 0), theirs < count)
            earlier = (theirs[None, :] < place[:, None]).to(tl.int32)
            rank += tl.sum((key_of(their_x)[None, :] + earlier > key).to(tl.int32), 1)
        id = tl.where(place < count, config.start + column, NO_CLASS)
        tl.store(out + 2 * rank, x, place < k)
        tl.store(out + 2 * rank + 1, id.to(tl.float32), place < k)


@triton.jit
def select_kernel(
    logits: Rows,
    maxima: tl.tensor,  # [rows, blocks], holding the logits' dtype
    scratch: tl.tensor,  # [rows, 2, k]
    out: tl.tensor,  # [rows, k, 2]
    k: tl.tensor,
    config: KernelParams,
    V: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    source = tiles.row_at(logits, row)
    offset = row.to(tl.int64) * 2 * k
    chosen, kept = scratch + offset, scratch + offset + k
    floor = tl.full((), -LARGEST >> V.spare_bits, tl.int32)
    blocks = tl.cdiv(config.valid_width, V.block)
    if V.maxima:
        own = maxima.to(logits.pointer.dtype) + row.to(tl.int64) * blocks
        if config.valid_width % V.block != 0:  # the statistics kernel leaves a ragged block out
            column = (blocks - 1) * V.block + tl.arange(0, V.block)
            largest = tl.max(_load(source, column, column < config.valid_width))
            tl.store(own + blocks - 1, largest.to(own.dtype.element_ty))
            tl.debug_barrier()
        of_maxima = Stream(Strided(own, 1), blocks, chosen, tl.cdiv(blocks, V.block))
        floor = _select(of_maxima, chosen, floor, k, False, V.maxima, V)
        blocks = k
    columns = Stream(source, config.valid_width, chosen, blocks)
    _select(columns, kept, floor, k, V.maxima > 0, V.columns, V)
    _store_sorted(out + offset, source, kept, k, config)


def _step(size: int) -> int:
    """All at once if they fit. Otherwise it has room for k and as many again."""
    return 512 if size <= 512 else 2 * LARGEST_K_FOR_KERNELS


def _launcher(call: Prepared) -> Launcher:
    plan = call.plan
    spare_bits = _SPARE_BITS[call.dtype]
    shape = SelectVariant(32, 0, _step(plan.valid_width), spare_bits)
    if plan.blocks:
        columns = _step(plan.options.k * plan.block)
        shape = SelectVariant(plan.block, _step(plan.blocks), columns, spare_bits)
    return call.launcher(select_kernel, shape, num_warps=2)  # the bisection waits for them all


def select(call: Prepared, logits: Tensor, targets: Targets, maxima: Tensor) -> Tensor:
    rows = targets.target.numel()
    k = call.plan.options.k
    if k > LARGEST_K_FOR_KERNELS:
        return reference.Kernels.select(call, logits, targets, maxima)
    out = maxima.new_empty(rows, k, 2)
    scratch = maxima.new_empty(rows, 2, k, dtype=torch.int32)
    if rows:
        maxima = maxima if call.plan.blocks else out  # a stand-in
        launch = call.once(_launcher)
        launch.run((rows, 1, 1), rows_of(logits), maxima, scratch, out, k, call.params)
    return out

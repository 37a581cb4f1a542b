"""One read of the shard: online max and sum-exp, the target's logit, and the optional sums."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss._contract.plan import Tokens

from . import checks, tiles
from .arguments import Batch, Numbers, Prepared, Rows, Strided, batch_of, rows_of, split
from .formulas import (
    INFINITY,
    LOG2_E,
    LOWEST,
    NO_CLASS,
    Sums,
    across_lanes,
    added,
    empty_sums,
    load_token,
    rebased,
    record_of,
    squashed,
)
from .tiles import EDGE, PARTIAL, WHOLE, Step


class Source(NamedTuple):
    """A row, and what turns its logits into terms of the sums."""

    row: Strided
    weight: tl.tensor
    gain: tl.tensor
    squash: tl.tensor
    target_column: tl.tensor


@triton.jit
def _by_lane(x: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """`[rows, columns]` as `[rows, repeats, lanes, vector]`, the way that threads hold it."""
    repeats: tl.constexpr = max(1, x.shape[1] // (V.tile.lanes * V.tile.vector))
    return tl.reshape(x, x.shape[0], repeats, V.tile.lanes, x.shape[1] // (repeats * V.tile.lanes))


@triton.jit
def _lane_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 3), 1)


@triton.jit
def _lane_max(x: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(x, 3), 1)


@triton.jit
def _per_element(x: tl.tensor) -> tl.tensor:
    if len(x.shape) > 0:
        x = x[:, None, :, None]
    return x


@triton.jit
def _masked(x: tl.tensor, exists: tl.tensor, other: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    if KIND != WHOLE:
        x = tl.where(exists, x, other)
    return x


@triton.jit
def _absorb(sums: Sums, source: Source, step: Step, KIND: tl.constexpr, V: tl.constexpr) -> Sums:
    """Adds one step to each thread's own sums, so the loop needs no shuffle or barrier."""
    x = _by_lane(tiles.load(tiles.pointers(source.row, step, KIND, V), step, KIND), V)
    exists = _by_lane(step.exists, V)
    others = _by_lane(step.exists & ~tiles.is_column(step, source.target_column), V)
    v = _masked(squashed(x, source.squash, V), others, -INFINITY, KIND)
    peak = tl.maximum(sums.peak, _lane_max(v))
    gap = v - _per_element(peak)
    exp = tl.exp2(gap * _per_element(source.gain * LOG2_E))
    _, _, spread, mass, moment, best, first = sums
    if V.smoothing:
        weights = _by_lane(tiles.class_weights(source.weight, step, KIND, V), V)
        spread = _lane_sum(_masked(weights * gap, others, 0.0, KIND))
        mass = _lane_sum(_masked(tl.broadcast_to(weights, gap.shape), others, 0.0, KIND))
    if V.entropy:
        if KIND != WHOLE or not V.softcap:
            gap = tl.maximum(gap, LOWEST)  # 0 * -inf would be NaN
        moment = _lane_sum(exp * gap)
    if V.argmax:
        x = _masked(x, exists, -INFINITY, KIND)
        best = _lane_max(x)
        hits = tl.where(x == _per_element(best), _by_lane(step.offsets, V), NO_CLASS)
        offset = tl.min(tl.min(_masked(hits, exists, NO_CLASS, KIND), 3), 1)
        first = tl.minimum(step.first + offset, NO_CLASS)
    more = Sums(peak, _lane_sum(exp), spread, mass, moment, best, first)
    return added(rebased(sums, peak, source.gain), more)


@triton.jit
def _scan(source: Source, span: tiles.Span, V: tl.constexpr) -> Sums:
    sums = empty_sums(V.tile.rows, V.tile.lanes)
    route = tiles.make_route(span, source.target_column, V)
    if V.tile.rows == 1:
        for turn in range(route.whole):
            sums = _absorb(sums, source, tiles.whole_step(span, route, turn, V), WHOLE, V)
    for turn in range(route.partial):
        sums = _absorb(sums, source, tiles.partial_step(span, route, turn, V), PARTIAL, V)
    if V.tile.vector > 1:
        sums = _absorb(sums, source, tiles.edge_step(span, V), EDGE, V)
    return across_lanes(sums, source.gain)


@triton.jit
def _store_slot(
    slot: tl.tensor, sums: Sums, start: tl.tensor, exists: tl.tensor, V: tl.constexpr
) -> None:
    tl.store(slot + V.fields.slot.peak, sums.peak, exists)
    tl.store(slot + V.fields.slot.total, sums.total, exists)
    if V.smoothing:
        tl.store(slot + V.fields.slot.spread, sums.spread, exists)
        tl.store(slot + V.fields.slot.mass, sums.mass, exists)
    if V.entropy:
        tl.store(slot + V.fields.slot.moment, sums.moment, exists)
    if V.argmax:
        winner = tl.where(sums.first == NO_CLASS, 0, start + sums.first + 1)
        tl.store(slot + V.fields.slot.best, sums.best, exists)
        tl.store(slot + V.fields.slot.winner, winner.to(tl.float32), exists)


@triton.jit
def statistics_kernel(
    logits: Rows,
    buffer: tl.tensor,
    batch: Batch,
    numbers: Numbers,
    entry: tl.tuple,
    length: tl.tensor,  # columns per program
    V: tl.constexpr,
) -> None:
    row, part = tiles.program_rows(V), tl.program_id(1)
    token = load_token(batch, row, numbers)
    own_row = tiles.row_at(logits, row)

    # An ignored row gets an empty span, so it is never read.
    high = tl.where(token.counted, tl.minimum((part + 1) * length, numbers.live), 0)
    span = tiles.make_span(own_row, tl.zeros_like(high) + part * length, high, V)
    column, weight = token.target - numbers.start, batch.weight + numbers.start
    sums = _scan(Source(own_row, weight, token.gain, numbers.squash, column), span, V)

    record = record_of(buffer, row, numbers)
    own = numbers.rank * numbers.parts * V.fields.slot.size + V.fields.record.slots
    _store_slot(record + own + part * V.fields.slot.size, sums, numbers.start, token.exists, V)
    if part == 0:
        owned = (column >= 0) & (column < numbers.live)
        x = tl.load(own_row.pointer + column.to(tl.int64) * own_row.stride, owned, 0.0)
        picked = tl.where(owned, squashed(x.to(tl.float32), numbers.squash, V), 0.0)
        tl.store(record + V.fields.record.picked, picked, token.exists)
        checks.store_token(record, batch, token, V)
        # Zeroing the slots that no program of this rank fills saves a launch.
        own_end = own + tl.num_programs(1) * V.fields.slot.size
        end = tl.where(token.exists, numbers.record_size, 0)
        for block in range(V.fields.record.slots, numbers.record_size, 128):
            position = block + tl.arange(0, 128)[None, :]
            vacant = (position < own) | (position >= own_end)
            tl.store(record + position, 0.0, vacant & (position < end))
        if tl.program_id(0) == 0:
            checks.store_header(buffer, entry, numbers, V)


def statistics(call: Prepared, logits: Tensor, tokens: Tokens) -> Tensor:
    plan, rows = call.plan, tokens.target.numel()
    buffer = logits.new_empty(plan.buffer_size(rows), dtype=torch.float32)
    source = rows_of(logits)
    launch, tile = call.row_launcher(
        statistics_kernel, source, source.stride == 1, tokens.weight, plan.options.entropy
    )
    length, spans = split(plan.live, tile, plan.parts)
    grid = -(-rows // tile.rows) or 1, spans, 1
    launch.run(grid, source, buffer, batch_of(tokens, buffer), call.numbers, plan.entry, length)
    return buffer

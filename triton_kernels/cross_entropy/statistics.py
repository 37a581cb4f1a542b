"""One read of the shard: online max and sum-exp, the target's logit, and the optional sums."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss._contract.plan import Tokens

from .. import checks, tiles
from ..arguments import Batch, Numbers, Prepared, Rows, Strided, batch_of, rows_of
from ..formulas import (
    INFINITY,
    LOG2_E,
    LOWEST,
    NO_CLASS,
    Sums,
    added,
    empty_sums,
    load_token,
    rebased,
    record_of,
    squashed,
)
from ..lanes import across_lanes, by_lane, lane_max, lane_sum, masked, per_element
from ..launch import Launcher
from ..tiles import EDGE, PARTIAL, WHOLE, Step
from ..tuning import VECTOR_BYTES, split
from .launchers import NO_WEIGHTS, Weights, class_weights, row_launcher


class Source(NamedTuple):
    """A row, and what turns its logits into terms of the sums."""

    row: Strided
    weight: tl.tensor
    gain: tl.tensor
    squash: tl.tensor
    target_column: tl.tensor
    maxima: tl.tensor
    blocks: tl.tensor


@triton.jit
def _store_maxima(source: Source, x: tl.tensor, step: Step, V: tl.constexpr) -> None:
    count: tl.constexpr = x.shape[1] // V.block
    block = step.start // V.block + tl.arange(0, count)
    maxima = tl.max(tl.reshape(x, count, V.block), 1).to(source.maxima.dtype.element_ty)
    tl.store(source.maxima + block, maxima, block < source.blocks)


@triton.jit
def _absorb(sums: Sums, source: Source, step: Step, KIND: tl.constexpr, V: tl.constexpr) -> Sums:
    x = tiles.load(tiles.pointers(source.row, step, KIND, V), step, KIND)
    if V.block and KIND != EDGE:
        _store_maxima(source, x, step, V)
    x, exists = by_lane(x, V), by_lane(step.exists, V)
    others = by_lane(step.exists & ~tiles.is_column(step, source.target_column), V)
    v = masked(squashed(x, source.squash, V.softcap, V), others, -INFINITY, KIND)
    peak = tl.maximum(sums.peak, lane_max(v))
    gap = v - per_element(peak)
    exp = tl.exp2(gap * per_element(source.gain * LOG2_E))
    _, _, spread, mass, moment, best, first = sums
    if V.smoothing:
        weights = by_lane(tiles.class_weights(source.weight, step, KIND, V), V)
        spread = lane_sum(masked(weights * gap, others, 0.0, KIND))
        if KIND != WHOLE and not V.class_weights:
            # Ones alone would be counted across threads; tied to the logits, they lie as those do.
            weights = tl.where(gap == gap, weights, gap)
        mass = lane_sum(masked(tl.broadcast_to(weights, gap.shape), others, 0.0, KIND))
    if V.entropy:
        if KIND != WHOLE or not V.softcap:
            gap = tl.maximum(gap, LOWEST)  # 0 * -inf would be NaN
        moment = lane_sum(exp * gap)
    if V.argmax:
        x = masked(x, exists, -INFINITY, KIND)
        best = lane_max(x)
        # Columns count from the step's start, which leaves fewer of them in registers.
        within = by_lane(step.offsets + (step.first - step.start), V)
        hits = masked(tl.where(x == per_element(best), within, NO_CLASS), exists, NO_CLASS, KIND)
        first = tl.minimum(step.start + tl.min(tl.min(hits, 3), 1), NO_CLASS)
    more = Sums(peak, lane_sum(exp), spread, mass, moment, best, first)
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
    own_row, column = tiles.row_at(logits, row), token.target - numbers.start
    weight, maxima, blocks = batch.weight + numbers.start, buffer, 0
    if V.block:  # of whole blocks, and in the logits' dtype, which holds them exactly
        maxima = record_of(buffer, batch.rows, numbers).to(logits.pointer.dtype)
        maxima += row.to(tl.int64) * tl.cdiv(numbers.live, V.block)
        blocks = tl.where(token.exists, numbers.live // V.block, 0)
    source = Source(own_row, weight, token.gain, numbers.squash, column, maxima, blocks)
    sums = _scan(source, tiles.statistics_span(own_row, token, numbers, length, V), V)

    record = record_of(buffer, row, numbers)
    _store_slot(record + checks.own_slot(numbers, part, V), sums, numbers.start, token.exists, V)
    if part == 0:
        picked = tiles.pick(own_row, column, numbers.squash, numbers, V.softcap, V)
        tl.store(record + V.fields.record.picked, picked, token.exists)
        checks.open_record(record, batch, token, numbers, V)
        if tl.program_id(0) == 0:
            checks.store_header(buffer, entry, numbers, V)


def _starts_aligned(rows: Rows) -> bool:
    strides = (rows.outer_stride | rows.row_stride) * rows.pointer.element_size()
    return bool((rows.pointer.data_ptr() | strides) % VECTOR_BYTES == 0)


def _launcher(call: Prepared, in_vectors: bool, weights: Weights) -> tuple[Launcher, int, int, int]:
    """With a program's rows and columns, and the programs that share a row."""
    plan, switches = call.plan, (call.plan.options.entropy, call.plan.options.argmax)
    launch, tile = row_launcher(call, statistics_kernel, in_vectors, weights, *switches, plan.block)
    return launch, tile.rows, *split(plan.live, tile, plan.parts)


def statistics(call: Prepared, logits: Tensor, tokens: Tokens) -> Tensor:
    plan, rows, source = call.plan, tokens.target.numel(), rows_of(logits)
    size = plan.records + rows * (plan.record_size + plan.blocks)
    buffer = logits.new_empty(size, dtype=torch.float32)
    in_vectors = source.stride == 1 and (not plan.blocks or _starts_aligned(source))
    weights = NO_WEIGHTS if tokens.weight is None else class_weights(call, source, tokens.weight)
    launch, together, length, spans = call.once(_launcher, in_vectors, weights)
    grid = -(-rows // together) or 1, spans, 1
    launch.run(grid, source, buffer, batch_of(tokens, buffer), call.numbers, plan.entry, length)
    return buffer

"""One read of the shard: online max and sum-exp, the target's logit, and the optional sums."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer.tensors import Targets

from .. import checks, tiles
from ..arguments import (
    Batch,
    KernelParams,
    NotesPointer,
    Prepared,
    Rows,
    Strided,
    batch_of,
    rows_of,
)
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
    softcapped,
)
from ..lanes import across_lanes, by_lane, lane_max, lane_max_or_nan, lane_sum, masked, per_element
from ..launch import Launcher
from ..tiles import EDGE, PARTIAL, WHOLE, ColumnStep
from ..tuning import VECTOR_BYTES, split
from . import binned
from .binned import Bins
from .launchers import NO_WEIGHTS, Weights, class_weights, row_launcher, row_variant


class Source(NamedTuple):
    """A row, and what turns its logits into terms of the sums."""

    row: Strided
    weight: tl.tensor
    scale: tl.tensor
    tanh_scale: tl.tensor
    target_column: tl.tensor
    maxima: tl.tensor
    blocks: tl.tensor


@triton.jit
def _store_maxima(source: Source, x: tl.tensor, step: ColumnStep, V: tl.constexpr) -> None:
    count: tl.constexpr = x.shape[1] // V.block
    block = step.start // V.block + tl.arange(0, count)
    maxima = tl.max(tl.reshape(x, count, V.block), 1).to(source.maxima.dtype.element_ty)
    tl.store(source.maxima + block, maxima, block < source.blocks)


@triton.jit
def _absorb(
    sums: Sums, bins: Bins, source: Source, step: ColumnStep, KIND: tl.constexpr, V: tl.constexpr
) -> tuple[Sums, Bins]:
    x = tiles.load(tiles.pointers(source.row, step, KIND, V), step, KIND)
    if V.block and KIND != EDGE:
        _store_maxima(source, x, step, V)
    x = by_lane(x, V)
    exists = by_lane(step.exists, V)
    others = by_lane(step.exists & ~tiles.is_column(step, source.target_column), V)
    v = masked(softcapped(x, source.tanh_scale, V.softcap, V), others, -INFINITY, KIND)
    top = lane_max_or_nan(v) if V.invariant else lane_max(v)
    max_logit = tl.maximum(sums.max_logit, top)
    # Beside the bins, the ordinary sum only tells whether it is 0 or NaN, as its largest term does.
    gap = (per_element(top) if V.invariant and not V.entropy else v) - per_element(max_logit)
    exp = tl.exp2(gap * per_element(source.scale * LOG2_E))
    _, _, sum_logits, sum_weights, moment, best, first = sums
    if V.smoothing:
        weights = by_lane(tiles.class_weights(source.weight, step, KIND, V), V)
        sum_logits = lane_sum(masked(weights * gap, others, 0.0, KIND))
        if KIND != WHOLE and not V.class_weights:
            # Ones alone would be counted across threads; tied to the logits, they lie as those do.
            weights = tl.where(gap == gap, weights, gap)
        sum_weights = lane_sum(masked(tl.broadcast_to(weights, gap.shape), others, 0.0, KIND))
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
    if V.invariant:
        bins = binned.absorb(bins, v, sums.max_logit, max_logit, source.scale)
    more = Sums(max_logit, lane_sum(exp), sum_logits, sum_weights, moment, best, first)
    return added(rebased(sums, max_logit, source.scale), more), bins


@triton.jit
def _rescan(source: Source, span: tiles.Span, max_logit: tl.tensor, V: tl.constexpr) -> Bins:
    """The bins once more, for logits that are too large for `binned.absorb`."""
    bins = binned.empty(V.tile.rows, V.tile.edge)
    for first in range(tiles.most(span.low), tiles.most(span.high), V.tile.edge):
        column = first + tl.arange(0, V.tile.edge)[None, :]
        wanted = (column < span.high) & (column != source.target_column)
        x = tl.load(source.row.pointer + column.to(tl.int64) * source.row.stride, wanted, 0.0)
        v = tl.where(
            wanted, softcapped(x.to(tl.float32), source.tanh_scale, V.softcap, V), -INFINITY
        )
        bins = binned.added(bins, binned.of_any_logits(v, max_logit, source.scale))
    return binned.of_rows(bins)


@triton.jit
def _scan(source: Source, span: tiles.Span, V: tl.constexpr) -> tuple[Sums, Bins]:
    sums = empty_sums(V.tile.rows, V.tile.lanes)
    bins = Bins(0, 0, 0)
    if V.invariant:
        bins = binned.empty(V.tile.rows, V.tile.lanes)
    route = tiles.make_route(span, source.target_column, V)
    if V.tile.rows == 1:
        for turn in range(route.whole):
            step = tiles.whole_step(span, route, turn, V)
            sums, bins = _absorb(sums, bins, source, step, WHOLE, V)
    for turn in range(route.partial):
        step = tiles.partial_step(span, route, turn, V)
        sums, bins = _absorb(sums, bins, source, step, PARTIAL, V)
    if V.tile.vector > 1:
        sums, bins = _absorb(sums, bins, source, tiles.edge_step(span, V), EDGE, V)
    total = across_lanes(sums, source.scale)
    if V.invariant:
        bins = binned.across_lanes(bins, sums.max_logit, total.max_logit, source.scale)
        if tiles.most(binned.is_too_large(total, source.scale).to(tl.int32)) != 0:
            bins = _rescan(source, span, total.max_logit, V)
        if not V.entropy:  # the same for every tile
            sum_exp = tl.where(total.sum_exp > 0, 1.0, total.sum_exp)
            max_logit, _, sum_logits, sum_weights, moment, best, first = total
            total = Sums(max_logit, sum_exp, sum_logits, sum_weights, moment, best, first)
    return total, bins


@triton.jit
def store_slot(
    slot: tl.tensor, sums: Sums, bins: Bins, start: tl.tensor, exists: tl.tensor, V: tl.constexpr
) -> None:
    tl.store(slot + V.fields.slot.max_logit, sums.max_logit, exists)
    tl.store(slot + V.fields.slot.sum_exp, sums.sum_exp, exists)
    if V.smoothing:
        tl.store(slot + V.fields.slot.sum_logits, sums.sum_logits, exists)
        tl.store(slot + V.fields.slot.sum_weights, sums.sum_weights, exists)
    if V.entropy:
        tl.store(slot + V.fields.slot.moment, sums.moment, exists)
    if V.argmax:
        winner = tl.where(sums.first == NO_CLASS, 0, start + sums.first + 1)
        tl.store(slot + V.fields.slot.best, sums.best, exists)
        tl.store(slot + V.fields.slot.winner, winner.to(tl.float32), exists)
    if V.invariant:
        binned.store(slot + V.fields.slot.bins, bins, exists)


@triton.jit
def statistics_kernel(
    logits: Rows,
    buffer: tl.tensor,
    batch: Batch,
    config: KernelParams,
    entry: tl.tuple,
    notes: NotesPointer,
    length: tl.tensor,  # columns per program
    V: tl.constexpr,
) -> None:
    row = tiles.program_rows(V)
    part = tl.program_id(1)
    token = load_token(batch, row, config)
    own_row = tiles.row_at(logits, row)
    column = token.target - config.start
    weight = batch.weight + config.start
    maxima = buffer
    blocks = 0
    if V.block:  # of whole blocks, and in the logits' dtype, which holds them exactly
        maxima = record_of(buffer, batch.rows, config).to(logits.pointer.dtype)
        maxima += row.to(tl.int64) * tl.cdiv(config.valid_width, V.block)
        blocks = tl.where(token.exists, config.valid_width // V.block, 0)
    source = Source(own_row, weight, token.scale, config.tanh_scale, column, maxima, blocks)
    sums, bins = _scan(source, tiles.statistics_span(own_row, token, config, length, V), V)

    record = record_of(buffer, row, config)
    store_slot(record + checks.own_slot(config, part, V), sums, bins, config.start, token.exists, V)
    if part == 0:
        picked = tiles.pick(own_row, column, config.tanh_scale, config, V.softcap, V)
        tl.store(record + V.fields.record.picked, picked, token.exists)
        checks.open_record(record, batch, token, config, V)
        if tl.program_id(0) == 0:
            checks.store_header(buffer, entry, notes, config, V)


def _starts_aligned(rows: Rows) -> bool:
    strides = (rows.outer_stride | rows.row_stride) * rows.pointer.element_size()
    return bool((rows.pointer.data_ptr() | strides) % VECTOR_BYTES == 0)


def _launcher(call: Prepared, in_vectors: bool, weights: Weights) -> tuple[Launcher, int, int, int]:
    """With a program's rows and columns, and the programs that share a row."""
    plan = call.plan
    variant = row_variant(call, weights)._replace(
        entropy=plan.options.entropy,
        argmax=plan.options.argmax,
        block=plan.block,
        invariant=plan.options.invariant,
    )
    launch, tile = row_launcher(call, statistics_kernel, variant, in_vectors, call.dtype.itemsize)
    return launch, tile.rows, *split(plan.valid_width, tile, plan.parts)


def statistics(call: Prepared, logits: Tensor, targets: Targets) -> Tensor:
    plan = call.plan
    rows = targets.target.numel()
    source = rows_of(logits)
    size = plan.records + rows * (plan.record_size + plan.blocks)
    buffer = logits.new_empty(size, dtype=torch.float32)
    in_vectors = source.stride == 1 and (not plan.blocks or _starts_aligned(source))
    weights = NO_WEIGHTS if targets.weight is None else class_weights(call, source, targets.weight)
    launch, together, length, spans = call.once(_launcher, in_vectors, weights)
    grid = -(-rows // together) or 1, spans, 1
    launch.run(
        grid,
        source,
        buffer,
        batch_of(targets, buffer),
        call.params,
        plan.entry,
        call.notes(buffer),
        length,
    )
    return buffer

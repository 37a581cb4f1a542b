"""One read of the shard: online max and sum-exp, the target's logit, and the optional sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss._plan import Plan, Tokens

from . import tiles
from .formulas import (
    HEADER_FIELDS,
    INFINITY,
    LOG2_E,
    LOWEST,
    NO_CLASS,
    SLOTS_START,
    Sums,
    Token,
    across_lanes,
    added,
    empty_sums,
    load_token,
    rebased,
    record_pointers,
    record_size,
    squashed,
    with_integers,
)
from .launch import (
    Problem,
    compile_options,
    launch,
    row_switches,
    shared_arguments,
    smoothing_weight,
    split,
    tile_for,
    weights_line_up,
)


@triton.jit
def _by_lane(x: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """`[rows, columns]` as `[rows, repeats, lanes, vector]`, the way that threads hold it."""
    repeats: tl.constexpr = max(1, x.shape[1] // (TILE.lanes * TILE.vector))
    return tl.reshape(x, x.shape[0], repeats, TILE.lanes, x.shape[1] // (repeats * TILE.lanes))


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
def _masked(x: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    if mask is not None:
        x = tl.where(mask, x, other)
    return x


@triton.jit
def _absorb(
    sums: Sums,
    pointers: tl.tensor,
    first: tl.tensor,  # the classes are `first + offsets`
    offsets: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    squash: tl.tensor,
    SWITCHES: tl.constexpr,
    TILE: tl.constexpr,
    WEIGHTS_ALIGNED: tl.constexpr,
) -> Sums:
    """Adds one step to each thread's own sums, so the loop needs no shuffle or barrier."""
    x = _by_lane(tiles.load_masked(pointers, mask), TILE)
    exists = None if mask is None else _by_lane(mask, TILE)
    v = _masked(squashed(x, squash, SWITCHES), exists, -INFINITY)
    peak = tl.maximum(sums.peak, _lane_max(v))
    gap = v - _per_element(peak)
    exp = tl.exp2(gap * _per_element(gain * LOG2_E))
    spread, mass, moment, best, index = sums.spread, sums.mass, sums.moment, sums.best, sums.first
    if SWITCHES.smoothing:
        weights = _by_lane(tiles.class_weights(weight, first, offsets, mask, WEIGHTS_ALIGNED), TILE)
        spread = _lane_sum(_masked(weights * gap, exists, 0.0))
        mass = _lane_sum(_masked(tl.broadcast_to(weights, gap.shape), exists, 0.0))
    if SWITCHES.entropy:
        if mask is not None or not SWITCHES.softcap:
            gap = tl.maximum(gap, LOWEST)  # 0 * -inf would be NaN
        moment = _lane_sum(exp * gap)
    if SWITCHES.argmax:
        x = _masked(x, exists, -INFINITY)
        best = _lane_max(x)
        hits = tl.where(x == _per_element(best), _by_lane(offsets, TILE), NO_CLASS)
        index = tl.minimum(first + tl.min(tl.min(_masked(hits, exists, NO_CLASS), 3), 1), NO_CLASS)
    return added(
        rebased(sums, peak, gain), Sums(peak, _lane_sum(exp), spread, mass, moment, best, index)
    )


@triton.jit
def _scan(
    row_ptr: tl.tensor,
    stride: tl.tensor,
    span: tiles.Span,
    weight: tl.tensor,
    gain: tl.tensor,
    problem: Problem,
    SWITCHES: tl.constexpr,
    TILE: tl.constexpr,
    WEIGHTS_ALIGNED: tl.constexpr,
) -> Sums:
    sums = empty_sums(TILE.rows, TILE.lanes)
    first = problem.start + span.body
    steps = 0
    if TILE.rows == 1:
        steps = span.length // TILE.columns
        for step in range(steps):
            offsets = tiles.step_offsets(step, TILE)
            sums = _absorb(
                sums, tiles.step_pointers(row_ptr, stride, span, offsets, TILE), first, offsets,
                None, weight, gain, problem.squash, SWITCHES, TILE, WEIGHTS_ALIGNED,
            )  # fmt: skip
    if tiles.most(span.length) > steps * TILE.columns:
        offsets = tiles.step_offsets(steps, TILE)
        sums = _absorb(
            sums, tiles.step_pointers(row_ptr, stride, span, offsets, TILE), first, offsets,
            offsets < span.length, weight, gain, problem.squash, SWITCHES, TILE, WEIGHTS_ALIGNED,
        )  # fmt: skip
    if TILE.vector > 1:
        column, exists = tiles.edge_columns(span, TILE)
        sums = _absorb(
            sums, row_ptr + column, problem.start, column,
            exists, weight, gain, problem.squash, SWITCHES, TILE, False,
        )  # fmt: skip
    return across_lanes(sums, gain)


@triton.jit
def _store_slot(
    slot: tl.tensor, size: tl.tensor, sums: Sums, exists: tl.tensor, SWITCHES: tl.constexpr
) -> None:
    tl.store(slot, sums.peak, exists)
    tl.store(slot + 1, sums.total, exists)
    if SWITCHES.smoothing:
        tl.store(slot + 2, sums.spread, exists)
        tl.store(slot + 3, sums.mass, exists)
    if SWITCHES.entropy:
        tl.store(slot + 2, sums.moment, exists)
    if SWITCHES.argmax:
        index = tl.where(sums.first == NO_CLASS, 0, sums.first + 1)
        tl.store(slot + size - 2, sums.best, exists)
        tl.store(slot + size - 1, index.to(tl.float32), exists)


@triton.jit
def _store_fingerprint(destination: tl.tensor, token: Token, exists: tl.tensor) -> None:
    code = tl.where(token.counted, token.target + 1, 0)
    code = tl.where(token.bad_target | token.bad_temperature, NO_CLASS, code)
    squares = tl.zeros(code.shape, tl.int32)
    for byte in tl.static_range(3):
        digit = ((code >> (8 * byte)) & 255) - 128
        squares += digit * digit
        tl.store(destination + byte, digit.to(tl.float32), exists)
    tl.store(destination + 3, squares.to(tl.float32), exists)


@triton.jit
def _store_header(buffer: tl.tensor, problem: Problem) -> None:
    for block in range(0, problem.world * HEADER_FIELDS, 128):
        position = block + tl.arange(0, 128)
        field = position - problem.rank * HEADER_FIELDS
        values = tl.where(field == 0, problem.start, 0) + tl.where(field == 1, problem.width, 0)
        values += tl.where(field == 2, problem.vocab_size, 0)
        tl.store(buffer + position, values.to(tl.float32), position < problem.world * HEADER_FIELDS)


@triton.jit(
    do_not_specialize=[
        "ignore_index",
        "rows",
        "inner",
        "outer_stride",
        "row_stride",
        "stride",
        "length",
    ]
)
def statistics_kernel(
    logits: tl.tensor,  # [rows // inner, inner, width]
    buffer: tl.tensor,
    tokens: Tokens,
    problem: Problem,
    ignore_index: tl.int64,
    rows: tl.int32,
    inner: tl.int32,
    outer_stride: tl.int64,
    row_stride: tl.int64,
    stride: tl.int64,
    length: tl.int32,  # columns per program
    SWITCHES: tl.constexpr,
    TILE: tl.constexpr,
    WEIGHTS_ALIGNED: tl.constexpr,
) -> None:
    problem = with_integers(problem)
    row = tiles.program_rows(TILE)
    exists = row < rows
    part = tl.program_id(1)
    token = load_token(tokens, row, exists, problem, ignore_index)
    row_ptr = tiles.row_pointers(logits, row, inner, outer_stride, row_stride)

    # An ignored row gets an empty span, so it is never read.
    high = tl.where(token.counted, tl.minimum((part + 1) * length, problem.live), 0)
    span = tiles.make_span(row_ptr, tl.zeros_like(high) + part * length, high, TILE)
    sums = _scan(
        row_ptr, stride, span, tokens.weight, token.gain, problem, SWITCHES, TILE, WEIGHTS_ALIGNED
    )

    record, size = record_pointers(buffer, row, problem), record_size(problem)
    own = problem.rank * problem.parts * problem.slot + SLOTS_START
    _store_slot(record + own + part * problem.slot, problem.slot, sums, exists, SWITCHES)
    if part == 0:
        column = token.target - problem.start
        owned = token.counted & ~token.bad_target & (column >= 0) & (column < problem.live)
        x = tiles.load_masked(row_ptr + column.to(tl.int64) * stride, owned)
        tl.store(record, tl.where(owned, squashed(x, problem.squash, SWITCHES), 0.0), exists)
        _store_fingerprint(record + 1, token, exists)
        # Zeroing the slots that no program of this rank fills saves a launch.
        own_end = own + tl.num_programs(1) * problem.slot
        for block in range(SLOTS_START, size, 128):
            position = block + tl.arange(0, 128)[None, :]
            vacant = (position < own) | ((position >= own_end) & (position < size))
            tl.store(record + position, 0.0, exists & vacant)
        if tl.program_id(0) == 0:
            _store_header(buffer, problem)


def statistics(logits: Tensor, tokens: Tokens, plan: Plan) -> Tensor:
    outer, inner, _ = logits.shape
    rows, strides, size = outer * inner, logits.stride(), logits.element_size()
    buffer = logits.new_empty(plan.buffer_size(rows), dtype=torch.float32)
    tile = tile_for(plan.width, size, strides[2] == 1)
    length, spans = split(plan.live, tile, plan.parts)
    weight = smoothing_weight(tokens, plan)
    switches = row_switches(plan, size, plan.options.entropy, plan.options.argmax)
    launch(
        statistics_kernel, (max(1, -(-rows // tile.rows)), spans), logits,
        logits, buffer, *shared_arguments(tokens, plan, weight, buffer),
        rows, max(inner, 1), *strides, length,
        switches, tile, weights_line_up(logits, weight, plan, tile),
        **compile_options(tile, switches, weight),
    )  # fmt: skip
    return buffer

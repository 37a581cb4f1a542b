"""One read of the shard and one write of its gradient, rounded once.

    grad = (exp(z - max z) * (on_exp + on_power * power) - on_class * w - on_target * onehot) * v'

Each element is read and written by the same thread, so the gradient may overwrite the logits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardloss._plan import Plan, Tokens, Upstream

from . import tiles
from .formulas import LOG2_E, SAVED_FIELDS, Token, load_token, squashed, with_integers
from .launch import (
    INTERPRETED,
    VECTOR_BYTES,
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

_WANTED_PROGRAMS = 16384  # some 30 waves on an H100, which keeps the last, partial one short
_MIN_STEPS = 2  # per program, to pay for loading the row's coefficients
TRUNCATES_BFLOAT16 = tl.constexpr(INTERPRETED)
SMALLEST_POWER = tl.constexpr(-200.0)  # exp2 of it is 0 in float32


class Strided(NamedTuple):
    pointer: Any
    stride: Any


class StridedUpstream(NamedTuple):
    value: Strided
    logsumexp: Strided
    entropy: Strided
    totals: Strided


class Coefficients(NamedTuple):
    peak: tl.tensor
    rate: tl.tensor
    on_exp: tl.tensor
    on_power: tl.tensor
    on_class: tl.tensor
    on_target: tl.tensor
    target: tl.tensor


@triton.jit
def _load_upstream(grad: Strided, row: tl.tensor, counted: tl.tensor) -> tl.tensor:
    stride = tl.cast(grad.stride, tl.int64)
    return tl.load(
        grad.pointer + row.to(tl.int64) * stride, counted & (stride + tl.zeros_like(row) >= 0), 0.0
    )


@triton.jit
def _coefficients(
    saved: tl.tensor,
    upstream: StridedUpstream,
    row: tl.tensor,
    token: Token,
    problem: Problem,
    SWITCHES: tl.constexpr,
) -> Coefficients:
    counted = token.counted
    saved += row.to(tl.int64) * SAVED_FIELDS
    total = tl.load(saved + 1, counted, 1.0)
    chain = token.gain * problem.squash if SWITCHES.softcap else token.gain
    of_value = _load_upstream(upstream.value, row, counted) * chain
    if upstream.totals.stride >= 0:
        of_value = tl.div_rn(of_value, tl.zeros_like(total) + tl.load(upstream.totals.pointer + 1))
    on_softmax = of_value * tl.load(saved + 2, counted, 0.0)
    on_softmax += _load_upstream(upstream.logsumexp, row, counted) * chain
    of_entropy = _load_upstream(upstream.entropy, row, counted) * chain
    if SWITCHES.entropy:
        on_softmax -= of_entropy * (tl.load(saved + 4, counted, 0.0) - tl.log(total))
    return Coefficients(
        peak=tl.load(saved, counted, 0.0),
        rate=token.gain * LOG2_E,
        on_exp=tl.div_rn(on_softmax, total),
        on_power=tl.div_rn(of_entropy, total * -LOG2_E),
        on_class=of_value * problem.share,
        on_target=of_value * tl.load(saved + 3, counted, 0.0),
        target=token.target,
    )


@triton.jit
def _store_rounded(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    if TRUNCATES_BFLOAT16 and pointers.dtype.element_ty == tl.bfloat16:
        # Round to nearest even by hand, as a GPU does by itself.
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(pointers, x.to(pointers.dtype.element_ty), mask)


@triton.jit
def _write_step(
    source: tl.tensor,
    destination: tl.tensor,
    first: tl.tensor,  # the classes are `first + offsets`
    offsets: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    row: Coefficients,
    squash: tl.tensor,
    SWITCHES: tl.constexpr,
    WEIGHTS_ALIGNED: tl.constexpr,
) -> None:
    """A step without a mask must not hold the target."""
    v = squashed(tiles.load_masked(source, mask), squash, SWITCHES)
    power = (v - row.peak) * row.rate
    factor = row.on_exp
    if SWITCHES.entropy:
        if not SWITCHES.softcap:
            power = tl.maximum(power, SMALLEST_POWER)  # 0 * -inf would be NaN
        factor += row.on_power * power
    grad = tl.exp2(power) * factor
    if SWITCHES.smoothing:
        grad -= row.on_class * tiles.class_weights(weight, first, offsets, mask, WEIGHTS_ALIGNED)
    if mask is not None:
        grad = tl.where(offsets == row.target - first, grad - row.on_target, grad)
    if SWITCHES.softcap:
        grad *= 1.0 - v * v
    _store_rounded(destination, grad, mask)


@triton.jit
def _write_span(
    source: Strided,
    destination: Strided,
    span: tiles.Span,
    weight: tl.tensor,
    row: Coefficients,
    problem: Problem,
    SWITCHES: tl.constexpr,
    TILE: tl.constexpr,
    WEIGHTS_ALIGNED: tl.constexpr,
) -> None:
    first = problem.start + span.body
    steps, aside, masked_steps = 0, 0, 1
    if TILE.rows == 1:
        # The target's step joins the last, masked one, so that the main loop need not look for it.
        steps = span.length // TILE.columns
        offset = row.target - first
        aside = tl.where(offset < 0, steps, tl.minimum(offset // TILE.columns, steps))
        masked_steps = (aside < steps).to(tl.int32) + (span.length > steps * TILE.columns)
        for turn in range(steps - (aside < steps).to(tl.int32)):
            offsets = tiles.step_offsets(turn + (aside <= turn).to(tl.int32), TILE)
            _write_step(
                tiles.step_pointers(source.pointer, source.stride, span, offsets, TILE),
                tiles.step_pointers(destination.pointer, destination.stride, span, offsets, TILE),
                first, offsets, None, weight, row, problem.squash, SWITCHES, WEIGHTS_ALIGNED,
            )  # fmt: skip
    for turn in range(masked_steps):
        offsets = tiles.step_offsets(aside + turn * (steps - aside), TILE)
        _write_step(
            tiles.step_pointers(source.pointer, source.stride, span, offsets, TILE),
            tiles.step_pointers(destination.pointer, destination.stride, span, offsets, TILE),
            first, offsets, offsets < span.length,
            weight, row, problem.squash, SWITCHES, WEIGHTS_ALIGNED,
        )  # fmt: skip
    if TILE.vector > 1:
        column, exists = tiles.edge_columns(span, TILE)
        _write_step(
            source.pointer + column, destination.pointer + column, problem.start, column, exists,
            weight, row, problem.squash, SWITCHES, False,
        )  # fmt: skip


@triton.jit
def _zero_span(destination: Strided, span: tiles.Span, TILE: tl.constexpr) -> None:
    for step in range(tl.cdiv(span.length, TILE.columns) if TILE.rows == 1 else 1):
        offsets = tiles.step_offsets(step, TILE)
        pointers = tiles.step_pointers(destination.pointer, destination.stride, span, offsets, TILE)
        tl.store(pointers, 0.0, offsets < span.length)
    if TILE.vector > 1:
        column, exists = tiles.edge_columns(span, TILE)
        tl.store(destination.pointer + column, 0.0, exists)


@triton.jit(
    do_not_specialize=[
        *("ignore_index", "rows", "inner", "outer_stride", "row_stride", "stride"),
        *("out_outer_stride", "out_row_stride", "out_stride", "length", "clear_ignored"),
    ]
)
def gradient_kernel(
    logits: tl.tensor,  # [rows // inner, inner, width]
    out: tl.tensor,  # the same shape
    saved: tl.tensor,  # [rows, SAVED_FIELDS]
    upstream: StridedUpstream,
    tokens: Tokens,
    problem: Problem,
    ignore_index: tl.int64,
    rows: tl.int32,
    inner: tl.int32,
    outer_stride: tl.int64,
    row_stride: tl.int64,
    stride: tl.int64,
    out_outer_stride: tl.int64,
    out_row_stride: tl.int64,
    out_stride: tl.int64,
    length: tl.int32,  # columns per program
    clear_ignored: tl.int32,
    SWITCHES: tl.constexpr,
    TILE: tl.constexpr,
    WEIGHTS_ALIGNED: tl.constexpr,
) -> None:
    problem = with_integers(problem)
    row = tiles.program_rows(TILE)
    exists = row < rows
    token = load_token(tokens, row, exists, problem, ignore_index)
    nearest = tl.minimum(row, rows - 1)  # only rows that exist are known to line up
    source = tiles.row_pointers(logits, nearest, inner, outer_stride, row_stride)
    destination = tiles.row_pointers(out, nearest, inner, out_outer_stride, out_row_stride)

    # The program's columns are computed up to `live`, and zero from there on.
    low = tl.zeros_like(row) + tl.program_id(1) * length
    written = token.counted | (exists & (clear_ignored != 0))
    high = tl.where(written, tl.minimum(low + length, problem.width), low)
    live = tl.where(token.counted, tl.minimum(tl.maximum(problem.live, low), high), low)
    _write_span(
        Strided(source, stride), Strided(destination, out_stride),
        tiles.make_span(destination, low, live, TILE), tokens.weight,
        _coefficients(saved, upstream, row, token, problem, SWITCHES), problem,
        SWITCHES, TILE, WEIGHTS_ALIGNED,
    )  # fmt: skip
    if tiles.most(high - live) > 0:
        zeros = tiles.make_span(destination, live, high, TILE)
        _zero_span(Strided(destination, out_stride), zeros, TILE)


def _rows_line_up(logits: Tensor, out: Tensor) -> bool:
    """Whether each row of both is contiguous and starts equally far from a 16-byte boundary."""
    (outer, inner, _), ours, theirs = logits.shape, logits.stride(), out.stride()
    drift = (ours[0] - theirs[0]) * (outer > 1) | (ours[1] - theirs[1]) * (inner > 1)
    drift = drift * logits.element_size() | logits.data_ptr() - out.data_ptr()
    return ours[2] == theirs[2] == 1 and drift % VECTOR_BYTES == 0


def _strided(grad: Tensor | None, stand_in: Tensor) -> Strided:
    """The stride is a float, as in `Problem`, and -1 marks an absent gradient."""
    if grad is None:
        return Strided(stand_in, -1.0)
    stride = grad.stride(0) if grad.dim() else 0
    return Strided(grad, float(stride)) if stride <= 2**24 else Strided(grad.contiguous(), 1.0)


def gradient(
    logits: Tensor,
    out: Tensor,
    tokens: Tokens,
    plan: Plan,
    saved: Tensor,
    upstream: Upstream,
    clear_ignored: bool = True,
) -> None:
    outer, inner, width = logits.shape
    rows, size = outer * inner, logits.element_size()
    if rows == 0 or width == 0:
        return
    tile = tile_for(width, size, _rows_line_up(logits, out))
    most = min(-(-_WANTED_PROGRAMS // rows), -(-width // (_MIN_STEPS * tile.columns)))
    length, spans = split(width, tile, most)
    weight = smoothing_weight(tokens, plan)
    switches = row_switches(plan, size, upstream.entropy is not None, False)
    launch(
        gradient_kernel, (-(-rows // tile.rows), spans), logits,
        logits, out, saved, StridedUpstream._make([_strided(grad, saved) for grad in upstream]),
        *shared_arguments(tokens, plan, weight, saved),
        rows, inner, *logits.stride(), *out.stride(), length, int(clear_ignored),
        switches, tile, weights_line_up(logits, weight, plan, tile),
        **compile_options(tile, switches, weight),
    )  # fmt: skip

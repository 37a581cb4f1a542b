"""Arithmetic that more than one kernel needs."""

from typing import NamedTuple

import triton
import triton.language as tl

from shardloss import _plan

from .launch import Problem

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)
INFINITY = tl.constexpr(float("inf"))
NO_CLASS = tl.constexpr(_plan.INVALID_CODE)
HEADER_FIELDS = tl.constexpr(_plan.HEADER_FIELDS)
SLOTS_START = tl.constexpr(_plan.SLOTS_START)
SAVED_FIELDS = tl.constexpr(_plan.SAVED_FIELDS)
TOTALS_FIELDS = tl.constexpr(_plan.TOTALS_FIELDS)


class Sums(NamedTuple):
    """A slot's fields (see `shardloss._plan`), over the columns seen so far."""

    peak: tl.tensor
    total: tl.tensor
    spread: tl.tensor
    mass: tl.tensor
    moment: tl.tensor
    best: tl.tensor
    first: tl.tensor


class Token(NamedTuple):
    target: tl.tensor
    counted: tl.tensor
    bad_target: tl.tensor
    bad_temperature: tl.tensor
    gain: tl.tensor


@triton.jit
def with_integers(floats: Problem) -> Problem:
    return Problem(
        tl.cast(floats.rank, tl.int32),
        tl.cast(floats.world, tl.int32),
        tl.cast(floats.vocab_size, tl.int32),
        tl.cast(floats.classes, tl.int32),
        tl.cast(floats.start, tl.int32),
        tl.cast(floats.width, tl.int32),
        tl.cast(floats.live, tl.int32),
        tl.cast(floats.parts, tl.int32),
        tl.cast(floats.slot, tl.int32),
        floats.has_temperature != 0,
        floats.gain,
        floats.squash,
        floats.smoothing,
        floats.share,
        floats.z_loss,
    )


@triton.jit
def record_size(problem: Problem) -> tl.tensor:
    return problem.world * problem.parts * problem.slot + SLOTS_START


@triton.jit
def record_pointers(buffer: tl.tensor, row: tl.tensor, problem: Problem) -> tl.tensor:
    return buffer + problem.world * HEADER_FIELDS + row.to(tl.int64) * record_size(problem)


@triton.jit
def load_token(
    tokens: _plan.Tokens, row: tl.tensor, exists: tl.tensor, problem: Problem, ignore: tl.tensor
) -> Token:
    target = tl.load(tokens.target + row, mask=exists, other=0)
    counted = exists & (target != ignore)
    bad_target = counted & ((target < 0) | (target >= problem.classes))
    gain = tl.zeros(row.shape, tl.float32) + problem.gain
    bad_temperature = tl.zeros(row.shape, tl.int1)
    if problem.has_temperature:
        temperature = tl.load(tokens.temperature + row, mask=counted, other=1.0)
        bad_temperature = ~((temperature > 0) & (temperature < INFINITY))
        gain = tl.div_rn(gain, temperature)
    return Token(target.to(tl.int32), counted, bad_target, bad_temperature, gain)


@triton.jit
def _reciprocal(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX:
        # One instruction; a division adds range checks that 1 <= x does not need.
        result = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    else:
        result = 1.0 / x
    return result


@triton.jit
def squashed(x: tl.tensor, squash: tl.tensor, SWITCHES: tl.constexpr) -> tl.tensor:
    """`tanh(squash * x)` under a soft cap, else `x`."""
    v = x
    if SWITCHES.softcap:
        v = 1.0 - 2.0 * _reciprocal(1.0 + tl.exp2(x * (squash * 2 * LOG2_E)), SWITCHES.ptx)
        if SWITCHES.exact_tanh:
            # Near 0 that difference cancels. There the Pade approximant y * P / Q is exact in
            # float32; it is written as y minus a correction, which keeps y's own digits.
            y = x * squash
            s = y * y
            numerator = s * (315.0 + 14.0 * s)
            denominator = 945.0 + s * (420.0 + 15.0 * s)
            v = tl.where(s < 0.64, y - y * numerator * _reciprocal(denominator, SWITCHES.ptx), v)
    return v


@triton.jit
def empty_sums(ROWS: tl.constexpr, LANES: tl.constexpr) -> Sums:
    zero = tl.zeros((ROWS, LANES), tl.float32)
    # A finite first peak keeps `v - peak` from being NaN where v is -inf.
    peak = tl.full((ROWS, LANES), LOWEST, tl.float32)
    first = tl.full((ROWS, LANES), NO_CLASS, tl.int32)
    return Sums(peak, zero, zero, zero, zero, zero - INFINITY, first)


@triton.jit
def rebased(sums: Sums, peak: tl.tensor, gain: tl.tensor) -> Sums:
    """The same sums, measured from a peak that is at least their own."""
    drop = tl.maximum(sums.peak - peak, LOWEST)
    keep = tl.exp2(drop * (gain * LOG2_E))
    total = sums.total * keep
    spread = sums.spread + sums.mass * drop
    moment = sums.moment * keep + total * drop
    return Sums(peak, total, spread, sums.mass, moment, sums.best, sums.first)


@triton.jit
def added(a: Sums, b: Sums) -> Sums:
    """Joins sums that are measured from the same peak."""
    b_wins = (b.best > a.best) | ((b.best == a.best) & (b.first < a.first))
    return Sums(
        a.peak,
        a.total + b.total,
        a.spread + b.spread,
        a.mass + b.mass,
        a.moment + b.moment,
        tl.where(b_wins, b.best, a.best),
        tl.where(b_wins, b.first, a.first),
    )


@triton.jit
def across_lanes(sums: Sums, gain: tl.tensor) -> Sums:
    """From each thread's sums to each row's."""
    axis: tl.constexpr = 1 if sums.peak.shape[0] > 1 else None
    many: tl.constexpr = axis is not None
    sums = rebased(sums, tl.max(sums.peak, axis, keep_dims=many), gain)
    best = tl.max(sums.best, axis, keep_dims=many)
    return Sums(
        sums.peak,
        tl.sum(sums.total, axis, keep_dims=many),
        tl.sum(sums.spread, axis, keep_dims=many),
        tl.sum(sums.mass, axis, keep_dims=many),
        tl.sum(sums.moment, axis, keep_dims=many),
        best,
        tl.min(tl.where(sums.best == best, sums.first, NO_CLASS), axis, keep_dims=many),
    )

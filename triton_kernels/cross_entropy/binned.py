"""The invariant sum of exponentials; `shardloss._backends.reference.bins` explains it."""

from typing import NamedTuple

import triton
import triton.language as tl

from shardloss._buffer import fields

from ..formulas import LOG2_E, Sums, Token
from ..lanes import per_element
from ..launch import INTERPRETED

BITS = tl.constexpr(fields.BIN_BITS)
BASE = tl.constexpr(2**fields.BIN_BITS)
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds to an integer, left in the low bits
DEEPEST = tl.constexpr(-100.0)  # as a power of two: far below the last bin
LARGEST_IN_FLOAT32 = tl.constexpr(2.0**21)  # of the powers
LARGEST_ALIGNED = tl.constexpr(2.0**40)


class Bins(NamedTuple):
    high: tl.tensor
    middle: tl.tensor
    low: tl.tensor


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.fma(a, b, c)


@triton.jit
def _fma_by_hand(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return (a.to(tl.float64) * tl.cast(b, tl.float64) + tl.cast(c, tl.float64)).to(tl.float32)


# The interpreter would round the product.
fused = _fma_by_hand if INTERPRETED else _fma


@triton.jit
def empty(ROWS: tl.constexpr, LANES: tl.constexpr) -> Bins:
    zero = tl.zeros((ROWS, LANES), tl.int64)
    return Bins(zero, zero, zero)


@triton.jit
def added(a: Bins, b: Bins) -> Bins:
    return Bins(a.high + b.high, a.middle + b.middle, a.low + b.low)


@triton.jit
def _lowered(bins: Bins, drop: tl.tensor) -> Bins:
    """The same, under an anchor that is higher by `drop`."""
    same, one, two = drop == 0, drop == BITS, drop == 2 * BITS
    return Bins(
        tl.where(same, bins.high, 0),
        tl.where(same, bins.middle, tl.where(one, bins.high, 0)),
        tl.where(same, bins.low, tl.where(one, bins.middle, tl.where(two, bins.high, 0))),
    )


@triton.jit
def _digit(x: tl.tensor, power: tl.tensor, PLACE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`x * power` rounded to a whole number of that place's units, and what is left.

    `power` is a power of two, so the product is exact, fused or not.
    """
    rounder = tl.full((), ROUNDER / BASE**PLACE, tl.float32)
    shifted = tl.fma(x, power, rounder)
    digit = shifted.to(tl.int32, bitcast=True) - rounder.to(tl.int32, bitcast=True)
    return digit, tl.fma(x, power, rounder - shifted)


@triton.jit
def _digits(x: tl.tensor, power: tl.tensor) -> Bins:
    high, rest = _digit(x, power, 0)
    middle, rest = _digit(rest, 1.0, 1)
    low, _ = _digit(rest, 1.0, 2)
    return Bins(high, middle, low)


@triton.jit
def _two_to(shifted: tl.tensor, origin: tl.tensor) -> tl.tensor:
    """2 to the power `shifted - origin`, for whole numbers to which `ROUNDER` has been added."""
    exponent = shifted.to(tl.int32, bitcast=True) + (127 - origin.to(tl.int32, bitcast=True))
    return (exponent << 23).to(tl.float32, bitcast=True)


# A main loop works in float32, and each thread keeps bins of its own.


@triton.jit
def is_too_large(sums: Sums, scale: tl.tensor) -> tl.tensor:
    return (tl.abs(sums.max_logit * (scale * LOG2_E)) >= LARGEST_IN_FLOAT32) & (sums.sum_exp != 0)


@triton.jit
def _anchor(max_logit: tl.tensor, rate: tl.tensor) -> tl.tensor:
    whole = fused(max_logit, rate, ROUNDER) - ROUNDER
    whole = tl.minimum(tl.maximum(whole, -LARGEST_IN_FLOAT32 - 1024), LARGEST_IN_FLOAT32 + 1024)
    # floor((whole + 1) / BITS), as the nearest integer to the middle of its range
    return ((whole + (1 - BITS // 2)) * (1 / BITS) + ROUNDER - ROUNDER) * BITS


@triton.jit
def _lane_sum(digits: tl.tensor) -> tl.tensor:
    if digits.shape[2] == 1:  # rows that share a program have one lane, with many digits
        digits = digits.to(tl.int64)
    return tl.sum(tl.sum(digits, 3), 1).to(tl.int64)


@triton.jit
def absorb(
    bins: Bins, v: tl.tensor, old_max: tl.tensor, max_logit: tl.tensor, scale: tl.tensor
) -> Bins:
    """With a step's values, which raise each lane's maximum from `old_max` to `max_logit`."""
    rate = scale * LOG2_E
    anchor = _anchor(max_logit, rate)
    origin = per_element(anchor + ROUNDER)
    shifted = tl.maximum(fused(v, per_element(rate), ROUNDER), origin + DEEPEST)
    fraction = fused(v, per_element(rate), tl.full((), ROUNDER, tl.float32) - shifted)
    high, middle, low = _digits(tl.exp2(fraction), _two_to(shifted, origin))
    more = Bins(_lane_sum(high), _lane_sum(middle), _lane_sum(low))
    return added(_lowered(bins, anchor - _anchor(old_max, rate)), more)


@triton.jit
def _row_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True) if x.shape[0] > 1 else tl.sum(x)


@triton.jit
def of_rows(bins: Bins) -> Bins:
    """From `[rows, lanes]` under one anchor."""
    return Bins(_row_sum(bins.high), _row_sum(bins.middle), _row_sum(bins.low))


@triton.jit
def across_lanes(bins: Bins, maxima: tl.tensor, max_logit: tl.tensor, scale: tl.tensor) -> Bins:
    rate = scale * LOG2_E
    return of_rows(_lowered(bins, _anchor(max_logit, rate) - _anchor(maxima, rate)))


# Everything else works in float64, which gives the same terms for logits of any size.


@triton.jit
def _split(v: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    power = v.to(tl.float64) * (scale * LOG2_E).to(tl.float64)
    whole = tl.where(tl.abs(power) < 2.0**51, power + ROUNDER * 2**29 - ROUNDER * 2**29, power)
    return whole, (power - whole).to(tl.float32)


@triton.jit
def _any_anchor(max_logit: tl.tensor, scale: tl.tensor) -> tl.tensor:
    whole, _ = _split(max_logit, scale)
    return tl.where(tl.abs(whole) < LARGEST_ALIGNED, tl.floor((whole + 1) / BITS) * BITS, whole)


@triton.jit
def _any_term(v: tl.tensor, max_logit: tl.tensor, scale: tl.tensor) -> tl.tensor:
    whole, fraction = _split(v, scale)
    exponent = (whole - _any_anchor(max_logit, scale)).to(tl.float32)
    term = tl.exp2(fraction) * _two_to(exponent + ROUNDER, tl.full((), ROUNDER, tl.float32))
    return tl.where(exponent < DEEPEST, 0.0, term)


@triton.jit
def of_any_logits(v: tl.tensor, max_logit: tl.tensor, scale: tl.tensor) -> Bins:
    return _digits(_any_term(v, max_logit, scale), 1.0)


@triton.jit
def store(stored: tl.tensor, bins: Bins, exists: tl.tensor) -> None:
    for place in tl.static_range(3):
        tl.store(stored + 2 * place, (bins[place] >> BITS).to(tl.float32), exists)
        tl.store(stored + 2 * place + 1, (bins[place] & BASE - 1).to(tl.float32), exists)


@triton.jit
def _load(stored: tl.tensor, mask: tl.tensor) -> tl.tensor:
    high, low = tl.load(stored, mask, 0.0), tl.load(stored + 1, mask, 0.0)
    return high.to(tl.int64) * BASE + low.to(tl.int64)


@triton.jit
def merged(sums: Sums, slots: tl.tensor, count: tl.tensor, token: Token, V: tl.constexpr) -> Sums:
    """A row's sums over its slots, with `sum_exp` from their bins unless it is NaN."""
    bins = empty(V.rows, V.columns)
    anchor = _any_anchor(sums.max_logit, token.scale)
    for block in range(0, count, V.columns):
        index = block + tl.arange(0, V.columns)[None, :]
        slot = slots + index * V.fields.slot.size
        mask = token.counted & (index < count)
        at = slot + V.fields.slot.bins
        own_max = tl.load(slot + V.fields.slot.max_logit, mask, 0.0)
        more = Bins(_load(at, mask), _load(at + 2, mask), _load(at + 4, mask))
        bins = added(bins, _lowered(more, anchor - _any_anchor(own_max, token.scale)))
    high, middle, low = of_rows(bins)
    total = high.to(tl.float64) + (middle.to(tl.float64) + low.to(tl.float64) / BASE) / BASE
    exact = total / _any_term(sums.max_logit, sums.max_logit, token.scale).to(tl.float64)
    max_logit, sum_exp, sum_logits, sum_weights, moment, best, first = sums
    sum_exp = tl.where(sum_exp == sum_exp, exact.to(tl.float32), sum_exp)
    return Sums(max_logit, sum_exp, sum_logits, sum_weights, moment, best, first)

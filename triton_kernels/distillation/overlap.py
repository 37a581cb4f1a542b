"""The total variation and the acceptance, which both follow from a row's `Overlap`.

The acceptance needs the digits of an overlap that float32 cannot hold. So its `below` and `common`
are measured from their largest term, and leave the second read as float64.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from shardloss._buffer import fields

from .. import tiles
from ..formulas import INFINITY, LN_2, LOG2_E, LOWEST, log1p, zeros
from ..lanes import by_lane, lane_max, lane_sum, masked, per_element, row_max, row_sum
from ..tiles import EDGE, PARTIAL, WHOLE, ColumnStep, Span
from . import pairs
from .pairs import Normalisers, Pair, Softmax

LOWEST_EXPONENT = tl.constexpr(fields.LOWEST_OVERLAP_EXPONENT)
UNSCALED_EXPONENT = tl.constexpr(fields.UNSCALED_OVERLAP_EXPONENT)


class Overlap(NamedTuple):
    """The sums that `shardloss._backends.reference.pairs` describes."""

    below: tl.tensor
    above: tl.tensor
    distance: tl.tensor
    common: tl.tensor


class Slopes(NamedTuple):
    """The gradient over Q, where Q is above P, below it, or equal; see `PairSaved`."""

    above: tl.tensor
    below: tl.tensor  # like the next, in units of 2 ** -exponent
    equal: tl.tensor
    exponent: tl.tensor


@triton.jit
def _powers(gap: tl.tensor, teacher_gap: tl.tensor, shift: tl.tensor, pair: Pair) -> tl.tuple:
    """Return log2 of Q and of P, both over the student's share."""
    of_q = gap * (pair.soft.scale * LOG2_E)
    return of_q, tl.fma(teacher_gap, pair.soft.teacher_scale * LOG2_E, shift * -LOG2_E)


@triton.jit
def _is_below(q: tl.tensor, p: tl.tensor) -> tl.tensor:
    """A tie counts half on each side."""
    return tl.where(q < p, 1.0, tl.where(q > p, 0.0, 0.5))


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    """In float64, for a whole number. It is 0 for -1023."""
    return ((exponent.to(tl.int64) + 1023) << 52).to(tl.float64, bitcast=True)


@triton.jit
def _wide_exp2(power: tl.tensor) -> tl.tensor:
    """With float32's digits and float64's range."""
    whole = tl.floor(tl.where(power > -1023.0, power, -1023.0))
    return tl.exp2(power - whole).to(tl.float64) * _power_of_two(whole)


@triton.jit
def _absorb(
    state: tl.tuple,
    pair: Pair,
    row: Normalisers,
    step: ColumnStep,
    KIND: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    sums, top = state
    v, u = pairs.load_pair(pair, step, KIND, V)
    others = step.exists & ~tiles.is_column(step, pair.target_column)
    gap = masked(v - row.max_logit, others, -INFINITY, KIND)
    teacher_gap = masked(u - row.teacher_max, others, -INFINITY, KIND)
    q = by_lane(pairs.exp_of(gap, pair.soft.scale) * row.share, V)
    p = by_lane(pairs.exp_of(teacher_gap, pair.soft.teacher_scale) * row.teacher_share, V)
    if V.acceptance:
        of_q, of_p = _powers(gap, teacher_gap, row.shift, pair)
        is_below = by_lane(_is_below(of_q, of_p), V)
        power = by_lane(tl.minimum(of_q, of_p), V)
        higher = tl.maximum(top, lane_max(power))
        keep = tl.exp2(top - higher)
        sums = Overlap(sums.below * keep, sums.above, sums.distance, sums.common * keep)
        top = higher
        smaller = tl.exp2(power - per_element(top))
    else:
        is_below = _is_below(q, p)
        smaller = tl.minimum(q, p)
    sums = Overlap(
        sums.below + lane_sum(smaller * is_below),
        sums.above + lane_sum(tl.fma(-q, is_below, q)),
        tl.fma(lane_sum(tl.abs(q - p)), 0.5, sums.distance),
        sums.common + lane_sum(smaller),
    )
    return sums, top


@triton.jit
def scan(pair: Pair, row: Normalisers, span: Span, V: tl.constexpr) -> Overlap:
    """Return each row's sums over the span, without the target."""
    zero = zeros(V.tile.rows, V.tile.lanes, tl.float32)
    state = Overlap(zero, zero, zero, zero), zero + LOWEST
    route = tiles.make_route(span, pair.target_column, V)
    if V.tile.rows == 1:
        for turn in range(route.whole):
            state = _absorb(state, pair, row, tiles.whole_step(span, route, turn, V), WHOLE, V)
    for turn in range(route.partial):
        state = _absorb(state, pair, row, tiles.partial_step(span, route, turn, V), PARTIAL, V)
    if V.tile.vector > 1:
        state = _absorb(state, pair, row, tiles.edge_step(span, V), EDGE, V)

    sums, top = state
    if V.acceptance:
        keep = tl.exp2(top - row_max(top))
        unit = _wide_exp2(row_max(top))
        below = (row_sum(sums.below * keep) * row.share).to(tl.float64) * unit
        common = (row_sum(sums.common * keep) * row.share).to(tl.float64) * unit
    else:
        below = row_sum(sums.below)
        common = row_sum(sums.common)
    return Overlap(below, row_sum(sums.above), row_sum(sums.distance), common)


@triton.jit
def total_variation(q: Softmax, p: Softmax, others: Overlap) -> tl.tuple:
    """Return it, what `PairSaved` keeps of it, and its derivative in the target's z."""
    lead = pairs.lead_at_target(q, p)
    is_below = _is_below(lead, 0.0)
    q_own = tl.div_rn(q.own, q.sum_exp)
    distance = others.distance + 0.5 * tl.abs(lead)
    whole = distance + (others.common + tl.minimum(q_own, tl.div_rn(p.own, p.sum_exp)))
    below = tl.div_rn(others.below + q_own * is_below, whole)
    above = tl.div_rn(others.above + q_own * (1.0 - is_below), whole)
    at_target = q_own * tl.div_rn((1.0 - is_below) * others.below - is_below * others.above, whole)
    return tl.div_rn(distance, whole), below, above, at_target


@triton.jit
def acceptance(q: Softmax, p: Softmax, others: Overlap, shift: tl.tensor, pair: Pair) -> tl.tuple:
    """Return the same for minus the log of the overlap, and then the saved `exponent`."""
    lead = pairs.lead_at_target(q, p)
    of_q, of_p = _powers(q.gap, p.gap, shift, pair)
    is_below = tl.where(tl.maximum(of_q, of_p) > -64.0, _is_below(lead, 0.0), _is_below(of_q, of_p))
    share = tl.div_rn(tl.zeros_like(lead) + 1.0, q.sum_exp)
    q_own = _wide_exp2(of_q) * share
    common = others.common + _wide_exp2(tl.minimum(of_q, of_p)) * share
    distance = others.distance.to(tl.float32) + 0.5 * tl.abs(lead)
    is_number = distance == distance
    common = tl.where(is_number, common, distance)  # a minimum drops a NaN

    bits = (common.to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1023
    is_empty = (bits < LOWEST_EXPONENT) & is_number
    exponent = tl.where(is_empty, 0, tl.minimum(bits - UNSCALED_EXPONENT, 0))
    scaled = (common * _power_of_two(-exponent)).to(tl.float32)
    value = log1p(tl.div_rn(distance, scaled)) - exponent.to(tl.float32) * LN_2

    is_flat = is_empty | (distance == 0)
    below = ((others.below + q_own * is_below) / common).to(tl.float32)
    above = tl.div_rn((others.above + q_own * (1.0 - is_below)).to(tl.float32), scaled)
    at_target = q_own * ((1.0 - is_below) * others.below - is_below * others.above) / common
    return (
        tl.where(is_empty, INFINITY, value),
        tl.where(is_flat, 0.0, below),
        tl.where(is_flat, 0.0, above),
        tl.where(is_flat, 0.0, at_target.to(tl.float32)),
        exponent.to(tl.float32),
    )


@triton.jit
def slopes_of(below: tl.tensor, above: tl.tensor, exponent: tl.tensor) -> Slopes:
    return Slopes(below, -above, (below * tl.exp2(exponent) - above) * 0.5, exponent)


@triton.jit
def gradient(
    gap: tl.tensor,
    teacher_gap: tl.tensor,
    row: Normalisers,
    slopes: Slopes,
    pair: Pair,
    V: tl.constexpr,
) -> tl.tensor:
    """Each class falls on the side on which the second read has counted it."""
    if V.acceptance:
        q, p = _powers(gap, teacher_gap, row.shift, pair)
        size = tl.exp2(tl.where(q > p, q, q - slopes.exponent)) * row.share
    else:
        q = pairs.exp_of(gap, pair.soft.scale) * row.share
        p = pairs.exp_of(teacher_gap, pair.soft.teacher_scale) * row.teacher_share
        size = q
    return size * tl.where(q > p, slopes.above, tl.where(q < p, slopes.below, slopes.equal))

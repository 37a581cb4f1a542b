"""What the divergences' kernels share. Q is the student, P the teacher and M their mixture.

`shardloss._backends.reference.pairs` has the same formulas in plain PyTorch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from shardloss._contract import fields
from shardloss._contract.plan import Soft

from .. import tiles
from ..arguments import KernelParams, Strided
from ..formulas import LOG2_E, LOWEST, Token, softcapped
from ..tiles import Step

FARTHEST = tl.constexpr(fields.FARTHEST)
CROSS_SCALE = tl.constexpr(fields.CROSS_SCALE)


class Pair(NamedTuple):
    """A student's row and a teacher's."""

    student: Strided
    teacher: Strided
    target_column: tl.tensor
    tanh_scale: tl.tensor
    hard_scale: tl.tensor
    soft: Soft
    relative: tl.tensor  # the teacher's scale over the student's, times CROSS_SCALE


class PairSums(NamedTuple):
    """A slot's fields, over the columns seen so far."""

    max_logit: tl.tensor
    sum_exp: tl.tensor
    soft_sum_exp: tl.tensor
    teacher_max: tl.tensor
    teacher_sum_exp: tl.tensor
    cross: tl.tensor


class Normalisers(NamedTuple):
    max_logit: tl.tensor
    teacher_max: tl.tensor
    share: tl.tensor
    teacher_share: tl.tensor
    shift: tl.tensor


@triton.jit
def make_pair(
    student: Strided, teacher: Strided, token: Token, config: KernelParams, soft: Soft
) -> Pair:
    column, relative = token.target - config.start, tl.div_rn(soft.teacher_scale, soft.scale)
    return Pair(
        student, teacher, column, config.tanh_scale, config.scale, soft, relative * CROSS_SCALE
    )


@triton.jit
def load_pair(pair: Pair, step: Step, KIND: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    x = tiles.load(tiles.pointers(pair.student, step, KIND, V), step, KIND)
    y = tiles.load(tiles.pointers(pair.teacher, step, KIND, V), step, KIND)
    v = softcapped(x, pair.tanh_scale, V.softcap, V)
    return v, softcapped(y, pair.soft.teacher_tanh_scale, V.teacher_softcap, V)


@triton.jit
def exp_of(gap: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.exp2(gap * (scale * LOG2_E))


@triton.jit
def apart(gap: tl.tensor, teacher_gap: tl.tensor, pair: Pair) -> tl.tensor:
    """A term of a slot's `cross`."""
    return gap * CROSS_SCALE - pair.relative * teacher_gap


@triton.jit
def log_ratio(gap: tl.tensor, teacher_gap: tl.tensor, shift: tl.tensor, pair: Pair) -> tl.tensor:
    """log(Q / P), kept finite. Where that changes it, Q or P is 0."""
    finite = apart(tl.maximum(gap, FARTHEST), tl.maximum(teacher_gap, LOWEST), pair)
    return tl.minimum(finite * (pair.soft.scale * (1 / CROSS_SCALE)) + shift, -LOWEST)


@triton.jit
def empty_sums(ROWS: tl.constexpr, LANES: tl.constexpr) -> PairSums:
    zero, max_logit = (
        tl.zeros((ROWS, LANES), tl.float32),
        tl.full((ROWS, LANES), LOWEST, tl.float32),
    )
    return PairSums(max_logit, zero, zero, max_logit, zero, zero)


@triton.jit
def rebased(
    sums: PairSums, max_logit: tl.tensor, teacher_max: tl.tensor, pair: Pair, V: tl.constexpr
) -> PairSums:
    """The same sums, measured from maxima that are at least their own."""
    drop = tl.maximum(sums.max_logit - max_logit, LOWEST)
    teacher_drop = tl.maximum(sums.teacher_max - teacher_max, LOWEST)
    keep, teacher_keep = (
        exp_of(drop, pair.soft.scale),
        exp_of(teacher_drop, pair.soft.teacher_scale),
    )
    soft_sum_exp, teacher_sum_exp = sums.soft_sum_exp * keep, sums.teacher_sum_exp * teacher_keep
    sum_exp = sums.sum_exp * exp_of(drop, pair.hard_scale) if V.second_scale else soft_sum_exp
    under = soft_sum_exp if V.reverse else teacher_sum_exp
    cross = sums.cross * (keep if V.reverse else teacher_keep)
    cross = tl.where(under > 0, cross + under * apart(drop, teacher_drop, pair), 0.0)
    return PairSums(max_logit, sum_exp, soft_sum_exp, teacher_max, teacher_sum_exp, cross)


@triton.jit
def joined(a: PairSums, b: PairSums) -> PairSums:
    """Sums that are measured from the same maxima."""
    return PairSums(
        a.max_logit,
        a.sum_exp + b.sum_exp,
        a.soft_sum_exp + b.soft_sum_exp,
        a.teacher_max,
        a.teacher_sum_exp + b.teacher_sum_exp,
        a.cross + b.cross,
    )


@triton.jit
def load_normalisers(saved: tl.tensor, token: Token, V: tl.constexpr) -> Normalisers:
    return Normalisers(
        tl.load(saved + V.fields.pair_saved.max_logit, token.counted, 0.0),
        tl.load(saved + V.fields.pair_saved.teacher_max, token.counted, 0.0),
        tl.load(saved + V.fields.pair_saved.share, token.counted, 0.0),
        tl.load(saved + V.fields.pair_saved.teacher_share, token.counted, 0.0),
        tl.load(saved + V.fields.pair_saved.shift, token.counted, 0.0),
    )


@triton.jit
def normalised(v: tl.tensor, u: tl.tensor, pair: Pair, row: Normalisers) -> tl.tuple:
    """Q, P and log(Q / P)."""
    gap, teacher_gap = v - row.max_logit, u - row.teacher_max
    q = exp_of(gap, pair.soft.scale) * row.share
    p = exp_of(teacher_gap, pair.soft.teacher_scale) * row.teacher_share
    return q, p, log_ratio(gap, teacher_gap, row.shift, pair)


@triton.jit
def over_mixture(ratio: tl.tensor, soft: Soft) -> tl.tuple:
    """From log(Q / P) to log(Q / M) and log(P / M)."""
    smaller = tl.exp2(tl.abs(ratio) * -LOG2_E)  # of Q and P, over the larger
    of_smaller = tl.where(ratio >= 0, soft.beta, soft.one_minus_beta)
    of_larger = tl.where(ratio >= 0, soft.one_minus_beta, soft.beta)
    # The first form is exact for equal rows, and the second keeps a small mixture's digits.
    mixture = tl.where(
        smaller > 0.5,
        tl.fma(of_smaller, smaller - 1.0, 1.0),
        tl.fma(of_smaller, smaller, of_larger),
    )
    from_larger = tl.log(tl.maximum(mixture, 1e-30))
    return tl.minimum(ratio, 0.0) - from_larger, tl.minimum(-ratio, 0.0) - from_larger


@triton.jit
def half_sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 0.5, tl.where(x < 0, -0.5, 0.0))


@triton.jit
def class_terms(
    q: tl.tensor, p: tl.tensor, ratio: tl.tensor, soft: Soft, V: tl.constexpr
) -> tl.tuple:
    """Return the divergence's slope in Q, but for a constant, and the terms of its other sum."""
    if V.variation:
        slope, other = half_sign(q - p), 0.5 * tl.abs(q - p)
    else:
        slope, of_p = over_mixture(ratio, soft)
        other = p * of_p
    return slope, other

"""What the divergences' kernels share. Q is the student, P the teacher and M their mixture.

`shardloss._backends.reference.pairs` has the same formulas in plain PyTorch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from shardloss._buffer import fields
from shardloss._buffer.plan import Soft

from .. import tiles
from ..arguments import KernelParams, Strided
from ..formulas import (
    LOG2_E,
    LOWEST,
    SMALLEST_POWER,
    Token,
    log2_near_one,
    log2_of_small,
    softcapped,
)
from ..lanes import in_each_thread
from ..tiles import ColumnStep

FARTHEST = tl.constexpr(fields.FARTHEST)
CROSS_SCALE = tl.constexpr(fields.CROSS_SCALE)
SMALLEST_MIXTURE = tl.constexpr(1e-30)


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


class Softmax(NamedTuple):
    gap: tl.tensor  # of the target
    own: tl.tensor  # the target's term of the sum
    rest: tl.tensor  # the others'
    sum_exp: tl.tensor


class Mixture(NamedTuple):
    """Where M lies between the larger and the smaller of Q and P. All is finite, and in bits."""

    q_is_larger: tl.tensor
    of_larger: tl.tensor  # log2(larger / M), which is exactly 0 for equal rows
    drop: tl.tensor  # log2(smaller / larger)


@triton.jit
def make_pair(
    student: Strided, teacher: Strided, token: Token, config: KernelParams, soft: Soft
) -> Pair:
    column = token.target - config.start
    relative = tl.div_rn(soft.teacher_scale, soft.scale)
    return Pair(
        student, teacher, column, config.tanh_scale, config.scale, soft, relative * CROSS_SCALE
    )


@triton.jit
def load_pair(pair: Pair, step: ColumnStep, KIND: tl.constexpr, V: tl.constexpr) -> tl.tuple:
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
    zero = tl.zeros((ROWS, LANES), tl.float32)
    max_logit = tl.full((ROWS, LANES), LOWEST, tl.float32)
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
    soft_sum_exp = sums.soft_sum_exp * keep
    teacher_sum_exp = sums.teacher_sum_exp * teacher_keep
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
def mixture_of(
    gap: tl.tensor, teacher_gap: tl.tensor, shift: tl.tensor, pair: Pair, V: tl.constexpr
) -> Mixture:
    beta, rest = in_each_thread(pair.soft.beta, gap, V), pair.soft.one_minus_beta
    rate = in_each_thread(pair.soft.scale * LOG2_E, gap, V)
    difference = tl.fma(teacher_gap, pair.relative * (-1 / CROSS_SCALE), gap)
    ratio = tl.fma(difference, rate, shift * LOG2_E)  # log2(Q / P)
    # Where both rows mask a class, it is NaN, which Triton 3.6's interpreter keeps in a maximum.
    drop = tl.abs(ratio) * -1.0
    drop = tl.where(drop > SMALLEST_POWER, drop, SMALLEST_POWER)
    smaller = tl.exp2(drop)  # of Q and P, over the larger
    weight = tl.where(ratio >= 0, beta, rest)  # of the smaller, in the mixture
    shrink = tl.fma(weight, smaller, weight * -1.0)  # M over the larger, less 1
    # M is under half of the larger only if the smaller has the greater weight.
    lesser_weight = tl.maximum(tl.minimum(beta, rest), SMALLEST_MIXTURE)
    far = log2_of_small(tl.fma(smaller, tl.maximum(beta, rest), lesser_weight))
    of_larger = tl.where(shrink < -0.5, far, log2_near_one(shrink)) * -1.0
    return Mixture(ratio >= 0, of_larger, drop)


@triton.jit
def lead_at_target(q: Softmax, p: Softmax) -> tl.tensor:
    """Return Q - P at the target. Near 1, the other classes have its digits."""
    q_own, q_rest = tl.div_rn(q.own, q.sum_exp), tl.div_rn(q.rest, q.sum_exp)
    p_own, p_rest = tl.div_rn(p.own, p.sum_exp), tl.div_rn(p.rest, p.sum_exp)
    return tl.where(tl.minimum(q_own, p_own) > 0.5, p_rest - q_rest, q_own - p_own)

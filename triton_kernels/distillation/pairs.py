"""What the divergences' kernels share. Q is the student, P the teacher and M their mixture.

`shardloss._backends.reference_pairs` has the same formulas in plain PyTorch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from shardloss._contract import fields
from shardloss._contract.plan import Soft

from .. import tiles
from ..arguments import Numbers, Strided
from ..formulas import LOG2_E, LOWEST, Token, squashed
from ..tiles import Step

FARTHEST = tl.constexpr(fields.FARTHEST)


class Pair(NamedTuple):
    """A student's row and a teacher's."""

    student: Strided
    teacher: Strided
    target_column: tl.tensor
    squash: tl.tensor
    hard_gain: tl.tensor
    soft: Soft
    relative: tl.tensor  # the teacher's gain over the student's


class PairSums(NamedTuple):
    """A slot's fields, over the columns seen so far."""

    peak: tl.tensor
    total: tl.tensor
    soft_total: tl.tensor
    teacher_peak: tl.tensor
    teacher_total: tl.tensor
    cross: tl.tensor


class Normalisers(NamedTuple):
    peak: tl.tensor
    teacher_peak: tl.tensor
    share: tl.tensor
    teacher_share: tl.tensor
    shift: tl.tensor


@triton.jit
def make_pair(
    student: Strided, teacher: Strided, token: Token, numbers: Numbers, soft: Soft
) -> Pair:
    column, relative = token.target - numbers.start, tl.div_rn(soft.teacher_gain, soft.gain)
    return Pair(student, teacher, column, numbers.squash, numbers.gain, soft, relative)


@triton.jit
def load_pair(pair: Pair, step: Step, KIND: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    x = tiles.load(tiles.pointers(pair.student, step, KIND, V), step, KIND)
    y = tiles.load(tiles.pointers(pair.teacher, step, KIND, V), step, KIND)
    v = squashed(x, pair.squash, V.softcap, V)
    return v, squashed(y, pair.soft.teacher_squash, V.teacher_softcap, V)


@triton.jit
def exp_of(gap: tl.tensor, gain: tl.tensor) -> tl.tensor:
    return tl.exp2(gap * (gain * LOG2_E))


@triton.jit
def empty_sums(ROWS: tl.constexpr, LANES: tl.constexpr) -> PairSums:
    zero, peak = tl.zeros((ROWS, LANES), tl.float32), tl.full((ROWS, LANES), LOWEST, tl.float32)
    return PairSums(peak, zero, zero, peak, zero, zero)


@triton.jit
def rebased(
    sums: PairSums, peak: tl.tensor, teacher_peak: tl.tensor, pair: Pair, V: tl.constexpr
) -> PairSums:
    """The same sums, measured from peaks that are at least their own."""
    drop = tl.maximum(sums.peak - peak, LOWEST)
    teacher_drop = tl.maximum(sums.teacher_peak - teacher_peak, LOWEST)
    keep, teacher_keep = exp_of(drop, pair.soft.gain), exp_of(teacher_drop, pair.soft.teacher_gain)
    soft_total, teacher_total = sums.soft_total * keep, sums.teacher_total * teacher_keep
    total = sums.total * exp_of(drop, pair.hard_gain) if V.second_gain else soft_total
    under = soft_total if V.reverse else teacher_total
    cross = sums.cross * (keep if V.reverse else teacher_keep)
    cross = tl.where(under > 0, cross + under * (drop - pair.relative * teacher_drop), 0.0)
    return PairSums(peak, total, soft_total, teacher_peak, teacher_total, cross)


@triton.jit
def joined(a: PairSums, b: PairSums) -> PairSums:
    """Sums that are measured from the same peaks."""
    return PairSums(
        a.peak,
        a.total + b.total,
        a.soft_total + b.soft_total,
        a.teacher_peak,
        a.teacher_total + b.teacher_total,
        a.cross + b.cross,
    )


@triton.jit
def load_normalisers(saved: tl.tensor, token: Token, V: tl.constexpr) -> Normalisers:
    return Normalisers(
        tl.load(saved + V.fields.pair_saved.peak, token.counted, 0.0),
        tl.load(saved + V.fields.pair_saved.teacher_peak, token.counted, 0.0),
        tl.load(saved + V.fields.pair_saved.share, token.counted, 0.0),
        tl.load(saved + V.fields.pair_saved.teacher_share, token.counted, 0.0),
        tl.load(saved + V.fields.pair_saved.shift, token.counted, 0.0),
    )


@triton.jit
def normalised(v: tl.tensor, u: tl.tensor, pair: Pair, row: Normalisers) -> tl.tuple:
    """Q, P and log(Q / P), which is finite."""
    gap, teacher_gap = v - row.peak, u - row.teacher_peak
    q = exp_of(gap, pair.soft.gain) * row.share
    p = exp_of(teacher_gap, pair.soft.teacher_gain) * row.teacher_share
    apart = tl.maximum(gap, FARTHEST) - pair.relative * tl.maximum(teacher_gap, FARTHEST)
    return q, p, pair.soft.gain * apart + row.shift


@triton.jit
def over_mixture(ratio: tl.tensor, beta: tl.tensor) -> tl.tuple:
    """From log(Q / P) to log(Q / M) and log(P / M)."""
    shrink = tl.exp2(tl.abs(ratio) * -LOG2_E) - 1.0
    from_larger = tl.log(tl.maximum(1.0 + tl.where(ratio >= 0, beta, 1.0 - beta) * shrink, 1e-30))
    return tl.minimum(ratio, 0.0) - from_larger, tl.minimum(-ratio, 0.0) - from_larger

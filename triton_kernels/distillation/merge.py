"""From the summed buffer to each row's divergence, in a fixed order."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardloss._contract.fields import PAIR_TOTALS
from shardloss._contract.plan import Merged, Soft, Tokens, new_distilled

from .. import totals
from ..arguments import Batch, Numbers, Prepared, Strided, batch_of, strided
from ..formulas import LOWEST, Token, block_of_rows, load_token, log1p, record_of, store_counted
from ..lanes import row_max, row_sum
from ..launch import Launcher
from ..tuning import merge_tile
from . import pairs
from .launchers import variant_of
from .pairs import FARTHEST, Pair, PairSums, exp_of


class Tensors(NamedTuple):
    """The cross-entropy's `Merged`, and this one's, with stand-ins for what is absent."""

    hard_value: Any
    hard_saved: Any
    loss: Any
    divergence: Any
    cross_entropy: Any
    saved: Any
    totals: Any
    subtotals: Any  # [programs, PAIR_TOTALS.size]
    with_cross_entropy: int
    reduces: int
    mean: int


class Softmax(NamedTuple):
    gap: tl.tensor  # of the target
    own: tl.tensor  # the target's term of the total
    rest: tl.tensor  # the others'
    total: tl.tensor


@triton.jit
def _load_slots(slot: tl.tensor, mask: tl.tensor, V: tl.constexpr) -> PairSums:
    total = tl.load(slot + V.fields.slot.soft_total, mask, 0.0)
    teacher_total = tl.load(slot + V.fields.slot.teacher_total, mask, 0.0)
    peak = tl.where(total == 0, LOWEST, tl.load(slot + V.fields.slot.peak, mask, 0.0))
    teacher_peak = tl.load(slot + V.fields.slot.teacher_peak, mask, 0.0)
    teacher_peak = tl.where(teacher_total == 0, LOWEST, teacher_peak)
    cross = tl.load(slot + V.fields.slot.cross, mask, 0.0)
    return PairSums(peak, total, total, teacher_peak, teacher_total, cross)


@triton.jit
def _merge_slots(
    slots: tl.tensor, count: tl.tensor, pair: Pair, token: Token, V: tl.constexpr
) -> PairSums:
    sums = pairs.empty_sums(V.rows, V.columns)
    for block in range(0, count, V.columns):
        slot = block + tl.arange(0, V.columns)[None, :]
        more = _load_slots(slots + slot * V.fields.slot.size, token.counted & (slot < count), V)
        peak = tl.maximum(sums.peak, more.peak)
        teacher_peak = tl.maximum(sums.teacher_peak, more.teacher_peak)
        sums = pairs.joined(
            pairs.rebased(sums, peak, teacher_peak, pair, V),
            pairs.rebased(more, peak, teacher_peak, pair, V),
        )
    return sums


@triton.jit
def _softmax(gap: tl.tensor, rest: tl.tensor, gain: tl.tensor) -> Softmax:
    own = exp_of(gap, gain)
    return Softmax(gap, own, rest, own + rest)


@triton.jit
def _expm1(x: tl.tensor) -> tl.tensor:
    """For x up to 0. Dividing by the logarithm of what came out cancels its rounding."""
    whole = tl.exp(x)
    near = tl.where(whole == 1.0, x, (whole - 1.0) * tl.div_rn(x, tl.log(whole)))
    return tl.where(x < -1.0, whole - 1.0, near)


@triton.jit
def _kl(
    q: Softmax, p: Softmax, cross: tl.tensor, shift: tl.tensor, pair: Pair, V: tl.constexpr
) -> tl.tuple:
    """The divergence, the mean of log(Q / P) under Q or P, and the target's derivative."""
    under = q if V.reverse else p
    others = tl.div_rn(pair.soft.gain * cross + under.rest * shift, under.total)
    ratio = tl.where(under.own > 0, pair.soft.gain * (q.gap - pair.relative * p.gap) + shift, 0.0)
    mean = others + tl.div_rn(under.own, under.total) * ratio
    q_own, q_rest = tl.div_rn(q.own, q.total), tl.div_rn(q.rest, q.total)
    if V.reverse:
        divergence, at_target = mean, q_own * (q_rest * ratio - others)
    else:
        p_own, p_rest = tl.div_rn(p.own, p.total), tl.div_rn(p.rest, p.total)
        both_sure = tl.minimum(q_own, p_own) > 0.5
        divergence, at_target = 0.0 - mean, tl.where(both_sure, p_rest - q_rest, q_own - p_own)
    return divergence, mean, at_target


@triton.jit
def _jsd(q: Softmax, p: Softmax, others: tl.tuple, shift: tl.tensor, pair: Pair) -> tl.tuple:
    beta, apart = pair.soft.beta, tl.maximum(q.gap, FARTHEST)
    ratio = pair.soft.gain * (apart - pair.relative * tl.maximum(p.gap, FARTHEST)) + shift
    from_larger = log1p(tl.where(ratio >= 0, beta, 1.0 - beta) * _expm1(-tl.abs(ratio)))
    of_q, of_p = tl.minimum(ratio, 0.0) - from_larger, tl.minimum(-ratio, 0.0) - from_larger
    q_own, q_rest = tl.div_rn(q.own, q.total), tl.div_rn(q.rest, q.total)
    mean = others[0] + q_own * of_q
    divergence = beta * (others[1] + tl.div_rn(p.own, p.total) * of_p) + (1.0 - beta) * mean
    return divergence, mean, (1.0 - beta) * q_own * (q_rest * of_q - others[0])


@triton.jit
def _reduce(buffer: tl.tensor, at: Tensors, terms: tl.tuple, token: Token, V: tl.constexpr) -> None:
    loss, divergence, cross_entropy = terms
    own = at.subtotals + tl.program_id(0) * V.fields.pair_totals.size
    tl.store(own + V.fields.pair_totals.loss, tl.sum(tl.where(token.counted, loss, 0.0)))
    tl.store(own + V.fields.pair_totals.weight, tl.sum(token.counted.to(tl.float32)))
    tl.store(own + V.fields.pair_totals.faults, tl.load(buffer + V.fields.faults))
    tl.store(
        own + V.fields.pair_totals.divergence, tl.sum(tl.where(token.counted, divergence, 0.0))
    )
    tl.store(own + V.fields.pair_totals.cross_entropy, tl.sum(cross_entropy))
    if totals.is_last(buffer, V):
        summed = totals.add_up(at.subtotals, at.totals, V.fields.pair_totals.size)
        tl.store(at.loss, totals.reduced(summed, V.fields.pair_totals.loss, at.mean, V))
        tl.store(at.divergence, totals.reduced(summed, V.fields.pair_totals.divergence, at.mean, V))
        if at.with_cross_entropy != 0:
            hard = totals.reduced(summed, V.fields.pair_totals.cross_entropy, at.mean, V)
            tl.store(at.cross_entropy, hard)


@triton.jit
def pair_merge_kernel(
    buffer: tl.tensor,
    mixture: Strided,
    at: Tensors,
    batch: Batch,
    numbers: Numbers,
    soft: Soft,
    V: tl.constexpr,
) -> None:
    row = block_of_rows(V)
    token, record = load_token(batch, row, numbers), record_of(buffer, row, numbers)
    row, rows = row.to(tl.int64), tl.cast(batch.rows, tl.int64)
    pair = pairs.make_pair(mixture, mixture, token, numbers, soft)  # no row is read
    sums = _merge_slots(
        record + V.fields.record.slots, numbers.world * numbers.parts, pair, token, V
    )
    picked = tl.load(record + V.fields.record.picked, token.exists, 0.0)
    teacher_picked = tl.load(record + numbers.tail, token.exists, 0.0)
    peak = tl.maximum(row_max(sums.peak), picked)
    teacher_peak = tl.maximum(row_max(sums.teacher_peak), teacher_picked)
    sums = pairs.rebased(sums, peak, teacher_peak, pair, V)
    q = _softmax(picked - peak, row_sum(sums.soft_total), soft.gain)
    p = _softmax(teacher_picked - teacher_peak, row_sum(sums.teacher_total), soft.teacher_gain)
    excess = (p.own - q.own) + (p.rest - q.rest)
    shift = log1p(tl.div_rn(tl.abs(excess), tl.minimum(q.total, p.total)))
    shift = tl.where(excess < 0, -shift, shift)
    if V.mixture:
        given = token.counted & (tl.zeros_like(row) + mixture.stride >= 0)
        of_q = tl.load(mixture.pointer + row, given, 0.0)
        others = of_q, tl.load(mixture.pointer + rows + row, given, 0.0)
        divergence, mean, at_target = _jsd(q, p, others, shift, pair)
    else:
        divergence, mean, at_target = _kl(q, p, row_sum(sums.cross), shift, pair, V)

    divergence = tl.where(divergence < 0, 0.0, divergence)
    cross_entropy = tl.load(at.hard_value + row, token.counted, 0.0)
    hard = at.hard_saved + row * V.fields.saved.size
    loss, at_target = soft.soft_weight * divergence, soft.soft_weight * soft.gain * at_target
    if V.hard:
        loss += soft.hard_weight * cross_entropy
        of_hard = tl.load(hard + V.fields.saved.at_target, token.counted, 0.0)
        at_target += soft.hard_weight * numbers.gain * of_hard
    one = tl.zeros_like(loss) + 1.0
    saved = at.saved + row * V.fields.pair_saved.size
    hard_total = tl.load(hard + V.fields.saved.total, token.counted, 1.0)
    store_counted(saved + V.fields.pair_saved.peak, peak, token)
    store_counted(saved + V.fields.pair_saved.teacher_peak, teacher_peak, token)
    store_counted(saved + V.fields.pair_saved.share, tl.div_rn(one, q.total), token)
    store_counted(saved + V.fields.pair_saved.teacher_share, tl.div_rn(one, p.total), token)
    store_counted(saved + V.fields.pair_saved.hard_share, tl.div_rn(one, hard_total), token)
    store_counted(saved + V.fields.pair_saved.shift, shift, token)
    store_counted(saved + V.fields.pair_saved.mean, mean, token)
    store_counted(saved + V.fields.pair_saved.at_target, at_target, token)
    if at.reduces != 0:
        _reduce(buffer, at, (loss, divergence, cross_entropy), token, V)
    else:
        store_counted(at.loss + row, loss, token)
        store_counted(at.divergence + row, divergence, token)
        if at.with_cross_entropy != 0:
            store_counted(at.cross_entropy + row, cross_entropy, token)


def _launcher(call: Prepared) -> Launcher:
    rows, slots = merge_tile(call.plan.world, call.plan.parts)
    # A slot has twice the fields of the cross-entropy's, so the tile is half as large.
    rows, slots = (rows, slots // 2) if rows > slots else (rows // 2, slots)
    variant = variant_of(call.plan)._replace(rows=rows, columns=slots)
    return call.launcher(pair_merge_kernel, variant, registers=128, enable_fp_fusion=False)


def pair_merge(
    call: Prepared,
    buffer: Tensor,
    tokens: Tokens,
    hard: Merged,
    mixture: Tensor | None,
    reduction: str,
) -> Merged:
    batch, launch = batch_of(tokens, buffer), call.once(_launcher)
    grid = launch.grid(batch.rows)
    merged = new_distilled(buffer, tokens.target, reduction, call.plan.options.cross_entropy)
    tensors = Tensors(
        hard_value=hard.value,
        hard_saved=hard.saved,
        loss=merged.value,
        divergence=merged.divergence,
        cross_entropy=buffer if merged.cross_entropy is None else merged.cross_entropy,
        saved=merged.saved,
        totals=buffer if merged.totals is None else merged.totals,
        subtotals=buffer if merged.totals is None else buffer.new_empty(grid[0], PAIR_TOTALS.size),
        with_cross_entropy=+(merged.cross_entropy is not None),
        reduces=+(reduction != "none"),
        mean=+(reduction == "mean"),
    )
    others = strided(mixture, buffer)
    launch.run(grid, buffer, others, tensors, batch, call.numbers, call.plan.soft)
    return merged

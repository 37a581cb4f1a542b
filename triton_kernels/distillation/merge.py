"""From the summed buffer to each row's divergence, in a fixed order."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer.fields import PAIR_TOTALS
from shardloss._buffer.plan import Soft
from shardloss._buffer.tensors import Outputs, Targets, new_distilled

from .. import totals
from ..arguments import Batch, KernelParams, Prepared, Strided, batch_of, strided
from ..formulas import LOWEST, Token, block_of_rows, load_token, log1p, record_of, store_counted
from ..lanes import row_max, row_sum
from ..launch import Launcher
from ..tuning import merge_tile
from . import overlap, pairs
from .launchers import sums_dtype, variant_of
from .pairs import CROSS_SCALE, SMALLEST_MIXTURE, Pair, PairSums, Softmax, exp_of


class PairTensors(NamedTuple):
    """The cross-entropy's outputs, and this one's, with stand-ins for what is absent."""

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


@triton.jit
def _load_slots(slot: tl.tensor, mask: tl.tensor, V: tl.constexpr) -> PairSums:
    sum_exp = tl.load(slot + V.fields.slot.soft_sum_exp, mask, 0.0)
    teacher_sum_exp = tl.load(slot + V.fields.slot.teacher_sum_exp, mask, 0.0)
    max_logit = tl.where(sum_exp == 0, LOWEST, tl.load(slot + V.fields.slot.max_logit, mask, 0.0))
    teacher_max = tl.load(slot + V.fields.slot.teacher_max, mask, 0.0)
    teacher_max = tl.where(teacher_sum_exp == 0, LOWEST, teacher_max)
    cross = tl.load(slot + V.fields.slot.cross, mask, 0.0)
    return PairSums(max_logit, sum_exp, sum_exp, teacher_max, teacher_sum_exp, cross)


@triton.jit
def _merge_slots(
    slots: tl.tensor, count: tl.tensor, pair: Pair, token: Token, V: tl.constexpr
) -> PairSums:
    sums = pairs.empty_sums(V.rows, V.columns)
    for block in range(0, count, V.columns):
        slot = block + tl.arange(0, V.columns)[None, :]
        more = _load_slots(slots + slot * V.fields.slot.size, token.counted & (slot < count), V)
        max_logit = tl.maximum(sums.max_logit, more.max_logit)
        teacher_max = tl.maximum(sums.teacher_max, more.teacher_max)
        sums = pairs.joined(
            pairs.rebased(sums, max_logit, teacher_max, pair, V),
            pairs.rebased(more, max_logit, teacher_max, pair, V),
        )
    return sums


@triton.jit
def _softmax(gap: tl.tensor, rest: tl.tensor, scale: tl.tensor) -> Softmax:
    own = exp_of(gap, scale)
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
    scale = pair.soft.scale * (1 / CROSS_SCALE)
    others = tl.div_rn(cross, under.sum_exp) * scale + tl.div_rn(under.rest * shift, under.sum_exp)
    ratio = tl.where(under.own > 0, pairs.apart(q.gap, p.gap, pair) * scale + shift, 0.0)
    mean = others + tl.div_rn(under.own, under.sum_exp) * ratio
    q_own, q_rest = tl.div_rn(q.own, q.sum_exp), tl.div_rn(q.rest, q.sum_exp)
    if V.reverse:
        divergence = mean
        at_target = q_own * (q_rest * ratio - others)
    else:
        divergence = 0.0 - mean
        at_target = pairs.lead_at_target(q, p)
    return divergence, mean, at_target


@triton.jit
def _jsd(q: Softmax, p: Softmax, others: tl.tuple, shift: tl.tensor, pair: Pair) -> tl.tuple:
    beta, rest = pair.soft.beta, pair.soft.one_minus_beta
    ratio = pairs.log_ratio(q.gap, p.gap, shift, pair)
    of_smaller, of_larger = tl.where(ratio >= 0, beta, rest), tl.where(ratio >= 0, rest, beta)
    shrink = of_smaller * _expm1(-tl.abs(ratio))
    mixture = tl.maximum(tl.fma(of_smaller, tl.exp(-tl.abs(ratio)), of_larger), SMALLEST_MIXTURE)
    # The first form is exact for equal rows, and the second keeps a small mixture's digits.
    from_larger = tl.where(shrink > -0.5, log1p(shrink), tl.log(mixture))
    of_q, of_p = tl.minimum(ratio, 0.0) - from_larger, tl.minimum(-ratio, 0.0) - from_larger
    q_own, q_rest = tl.div_rn(q.own, q.sum_exp), tl.div_rn(q.rest, q.sum_exp)
    mean = others[0] + q_own * of_q
    divergence = beta * (others[1] + tl.div_rn(p.own, p.sum_exp) * of_p) + rest * mean
    return divergence, mean, rest * q_own * (q_rest * of_q - others[0])


@triton.jit
def _reduce(
    buffer: tl.tensor, at: PairTensors, terms: tl.tuple, token: Token, V: tl.constexpr
) -> None:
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
    second_read: Strided,
    at: PairTensors,
    batch: Batch,
    config: KernelParams,
    soft: Soft,
    V: tl.constexpr,
) -> None:
    row = block_of_rows(V)
    token = load_token(batch, row, config)
    record = record_of(buffer, row, config)
    row = row.to(tl.int64)
    rows = tl.cast(batch.rows, tl.int64)
    pair = pairs.make_pair(second_read, second_read, token, config, soft)  # no row is read
    sums = _merge_slots(record + V.fields.record.slots, config.world * config.parts, pair, token, V)
    picked = tl.load(record + V.fields.record.picked, token.exists, 0.0)
    teacher_picked = tl.load(record + config.tail, token.exists, 0.0)
    max_logit = tl.maximum(row_max(sums.max_logit), picked)
    teacher_max = tl.maximum(row_max(sums.teacher_max), teacher_picked)
    sums = pairs.rebased(sums, max_logit, teacher_max, pair, V)
    q = _softmax(picked - max_logit, row_sum(sums.soft_sum_exp), soft.scale)
    p = _softmax(teacher_picked - teacher_max, row_sum(sums.teacher_sum_exp), soft.teacher_scale)
    excess = (p.own - q.own) + (p.rest - q.rest)
    shift = log1p(tl.div_rn(tl.abs(excess), tl.minimum(q.sum_exp, p.sum_exp)))
    shift = tl.where(excess < 0, -shift, shift)
    above = tl.zeros_like(shift)
    exponent = tl.zeros_like(shift)
    if V.reads_twice:
        given = token.counted & (tl.zeros_like(row) + second_read.stride >= 0)
        first = second_read.pointer + row
        others = tl.load(first, given, 0.0), tl.load(first + rows, given, 0.0)
        if V.overlap:
            distance = tl.load(first + 2 * rows, given, 0.0)
            common = tl.load(first + 3 * rows, given, 0.0)
            summed = overlap.Overlap(others[0], others[1], distance, common)
            if V.acceptance:
                found = overlap.acceptance(q, p, summed, shift, pair)
                divergence, mean, above, at_target, exponent = found
            else:
                divergence, mean, above, at_target = overlap.total_variation(q, p, summed)
        else:
            divergence, mean, at_target = _jsd(q, p, others, shift, pair)
    else:
        divergence, mean, at_target = _kl(q, p, row_sum(sums.cross), shift, pair, V)

    divergence = tl.where(divergence < 0, 0.0, divergence)
    cross_entropy = tl.load(at.hard_value + row, token.counted, 0.0)
    hard = at.hard_saved + row * V.fields.saved.size
    loss = soft.soft_weight * divergence
    at_target = soft.soft_weight * soft.scale * at_target
    if V.hard:
        loss += soft.hard_weight * cross_entropy
        of_hard = tl.load(hard + V.fields.saved.at_target, token.counted, 0.0)
        at_target += soft.hard_weight * config.scale * of_hard
    one = tl.zeros_like(loss) + 1.0
    saved = at.saved + row * V.fields.pair_saved.size
    hard_sum_exp = tl.load(hard + V.fields.saved.sum_exp, token.counted, 1.0)
    store_counted(saved + V.fields.pair_saved.max_logit, max_logit, token)
    store_counted(saved + V.fields.pair_saved.teacher_max, teacher_max, token)
    store_counted(saved + V.fields.pair_saved.share, tl.div_rn(one, q.sum_exp), token)
    store_counted(saved + V.fields.pair_saved.teacher_share, tl.div_rn(one, p.sum_exp), token)
    store_counted(saved + V.fields.pair_saved.hard_share, tl.div_rn(one, hard_sum_exp), token)
    store_counted(saved + V.fields.pair_saved.shift, shift, token)
    store_counted(saved + V.fields.pair_saved.mean, mean, token)
    store_counted(saved + V.fields.pair_saved.above, above, token)
    store_counted(saved + V.fields.pair_saved.exponent, exponent, token)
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
    targets: Targets,
    hard: Outputs,
    sums: Tensor | None,
    reduction: str,
) -> Outputs:
    batch = batch_of(targets, buffer)
    launch = call.once(_launcher)
    grid = launch.grid(batch.rows)
    outputs = new_distilled(buffer, targets.target, reduction, call.plan.options.cross_entropy)
    cross_entropy = outputs.results.cross_entropy
    tensors = PairTensors(
        hard_value=hard.results.value,
        hard_saved=hard.saved,
        loss=outputs.results.value,
        divergence=outputs.results.divergence,
        cross_entropy=buffer if cross_entropy is None else cross_entropy,
        saved=outputs.saved,
        totals=buffer if outputs.totals is None else outputs.totals,
        subtotals=buffer if outputs.totals is None else buffer.new_empty(grid[0], PAIR_TOTALS.size),
        with_cross_entropy=+(cross_entropy is not None),
        reduces=+(reduction != "none"),
        mean=+(reduction == "mean"),
    )
    others = strided(sums, buffer.new_empty(1, dtype=sums_dtype(call.plan)))
    launch.run(grid, buffer, others, tensors, batch, call.params, call.plan.soft)
    return outputs

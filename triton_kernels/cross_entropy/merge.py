"""From the summed buffer to the results, in a fixed order, so all ranks get the same bits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer.fields import TOTALS
from shardloss._buffer.tensors import Outputs, Reporting, Targets, new_outputs, new_tuple

from .. import checks, totals
from ..arguments import Batch, FaultReport, KernelParams, Prepared, Variant, batch_of
from ..formulas import (
    INFINITY,
    LOG2_E,
    LOWEST,
    NO_CLASS,
    Sums,
    Token,
    added,
    block_of_rows,
    empty_sums,
    load_token,
    log1p,
    rebased,
    record_of,
    store_counted,
    target_weight,
)
from ..lanes import across_lanes
from ..launch import Launcher
from ..tuning import INVARIANT_MERGE_TILE, merge_tile
from . import binned


class Destinations(NamedTuple):
    """`Outputs`, with stand-ins for what is absent, and what is asked for."""

    value: Any
    logsumexp: Any
    entropy: Any
    argmax: Any
    saved: Any
    totals: Any
    subtotals: Any  # [programs, TOTALS.size]
    token_stats: int
    reduces: int
    mean: int


@triton.jit
def _load_slots(slot: tl.tensor, mask: tl.tensor, V: tl.constexpr) -> Sums:
    _, _, sum_logits, sum_weights, moment, best, first = empty_sums(V.rows, V.columns)
    sum_exp = tl.load(slot + V.fields.slot.sum_exp, mask, 0.0)
    max_logit = tl.where(sum_exp == 0, LOWEST, tl.load(slot + V.fields.slot.max_logit, mask, 0.0))
    if V.smoothing:
        sum_logits = tl.load(slot + V.fields.slot.sum_logits, mask, 0.0)
        sum_weights = tl.load(slot + V.fields.slot.sum_weights, mask, 0.0)
    if V.entropy:
        moment = tl.load(slot + V.fields.slot.moment, mask, 0.0)
    if V.argmax:
        winner = tl.load(slot + V.fields.slot.winner, mask, 0.0).to(tl.int32)
        best = tl.where(winner == 0, -INFINITY, tl.load(slot + V.fields.slot.best, mask, 0.0))
        first = tl.where(winner == 0, NO_CLASS, winner - 1)
    return Sums(max_logit, sum_exp, sum_logits, sum_weights, moment, best, first)


@triton.jit
def _merge_slots(slots: tl.tensor, count: tl.tensor, token: Token, V: tl.constexpr) -> Sums:
    sums = empty_sums(V.rows, V.columns)
    for block in range(0, count, V.columns):
        slot = block + tl.arange(0, V.columns)[None, :]
        more = _load_slots(slots + slot * V.fields.slot.size, token.counted & (slot < count), V)
        max_logit = tl.maximum(sums.max_logit, more.max_logit)
        sums = added(rebased(sums, max_logit, token.scale), rebased(more, max_logit, token.scale))
    sums = across_lanes(sums, token.scale)
    if V.invariant:
        sums = binned.merged(sums, slots, count, token, V)
    return sums


# Triton drops device_assert unless `debug` is set.
@triton.jit(debug=True)
def merge_kernel(
    buffer: tl.tensor,
    out: Destinations,
    batch: Batch,
    config: KernelParams,
    report: FaultReport,
    V: tl.constexpr,
) -> None:
    row = block_of_rows(V)
    token = load_token(batch, row, config)
    record = record_of(buffer, row, config)
    faults = checks.judge(buffer, row, batch, config, report, V)

    sums = _merge_slots(record + V.fields.record.slots, config.world * config.parts, token, V)
    picked = tl.load(record + V.fields.record.picked, token.exists, 0.0)
    sums = rebased(sums, tl.maximum(sums.max_logit, picked), token.scale)
    gap = picked - sums.max_logit
    own = tl.exp2(gap * (token.scale * LOG2_E))
    sum_exp = own + sums.sum_exp
    log_sum = tl.where(gap == 0, log1p(sums.sum_exp), tl.log(sum_exp))
    logsumexp = token.scale * sums.max_logit + log_sum
    weight = target_weight(batch, token)
    on_target = weight * (1.0 - config.smoothing)
    on_all = tl.zeros_like(sum_exp)
    if out.token_stats != 0:
        on_target = -weight  # a log-probability is the loss of a class that weighs -1
        store_counted(out.logsumexp + row, logsumexp, token)
    value = on_target * (log_sum - token.scale * gap)
    if V.smoothing:
        sum_weights = sums.sum_weights + weight
        sum_logits = sums.sum_logits + weight * gap
        value += config.share * (sum_weights * log_sum - token.scale * sum_logits)
        on_all += config.share * sum_weights
    if config.z_loss != 0:
        value += config.z_loss * logsumexp * logsumexp
        on_all += 2.0 * config.z_loss * logsumexp
    excess = tl.zeros_like(value)
    if V.entropy:
        excess = -token.scale * tl.div_rn(sums.moment + own * tl.maximum(gap, LOWEST), sum_exp)
        store_counted(out.entropy + row, log_sum + excess, token)
    if V.argmax:
        first = tl.where(sums.first == NO_CLASS, 0, sums.first)  # only a row of NaN has none
        tl.store(out.argmax + row, tl.where(token.counted, first, -1).to(tl.int64), token.exists)

    saved = out.saved + row.to(tl.int64) * V.fields.saved.size
    store_counted(saved + V.fields.saved.max_logit, sums.max_logit, token)
    store_counted(saved + V.fields.saved.sum_exp, sum_exp, token)
    store_counted(saved + V.fields.saved.on_softmax, on_target + on_all, token)
    at_target = tl.div_rn(on_all * own - on_target * sums.sum_exp, sum_exp)
    store_counted(saved + V.fields.saved.at_target, at_target, token)
    store_counted(saved + V.fields.saved.excess, excess, token)
    if out.reduces == 0:
        store_counted(out.value + row, value, token)
    else:
        subtotals = out.subtotals + tl.program_id(0) * V.fields.totals.size
        tl.store(subtotals + V.fields.totals.loss, tl.sum(tl.where(token.counted, value, 0.0)))
        tl.store(subtotals + V.fields.totals.weight, tl.sum(weight))
        tl.store(subtotals + V.fields.totals.faults, faults.to(tl.float32))
        if totals.is_last(buffer, V):
            summed = totals.add_up(out.subtotals, out.totals, V.fields.totals.size)
            tl.store(out.value, totals.reduced(summed, V.fields.totals.loss, out.mean, V))


def _launcher(call: Prepared) -> Launcher:
    plan = call.plan
    options = call.plan.options
    rows, slots = INVARIANT_MERGE_TILE if options.invariant else merge_tile(plan.world, plan.parts)
    variant = Variant(
        plan.fields,
        smoothing=options.label_smoothing > 0,
        entropy=options.entropy,
        argmax=options.argmax,
        invariant=options.invariant,
        rows=rows,
        columns=slots,
        prints=call.prints,
    )
    # Left to itself, ptxas spills to stay at 128 registers. These few programs gain nothing by it.
    return call.launcher(merge_kernel, variant, registers=168, sanitize_overflow=False)


def merge(call: Prepared, buffer: Tensor, targets: Targets, reporting: Reporting) -> Outputs:
    options = call.plan.options
    batch = batch_of(targets, buffer)
    launch = call.once(_launcher)
    grid = -(-batch.rows // launch.variant.rows) or 1, 1, 1
    outputs = new_outputs(buffer, targets.target, options)
    (value, logsumexp, entropy, argmax, *_), saved, summed = outputs
    fields = (
        value,
        buffer if logsumexp is None else logsumexp,
        buffer if entropy is None else entropy,
        targets.target if argmax is None else argmax,
        saved,
        buffer if summed is None else summed,
        buffer if summed is None else buffer.new_empty(grid[0] * TOTALS.size),
        +(logsumexp is not None),
        +(summed is not None),
        +(options.reduction == "mean"),
    )
    out = new_tuple(Destinations, fields)
    launch.run(grid, buffer, out, batch, call.params, call.report(reporting))
    return outputs

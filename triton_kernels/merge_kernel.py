"""From the summed buffer to the results, in a fixed order, so all ranks get the same bits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardloss._contract.fields import TOTALS
from shardloss._contract.plan import Merged, Tokens, new_merged

from . import checks
from .arguments import Batch, Numbers, Prepared, batch_of, make
from .formulas import (
    INFINITY,
    LOG2_E,
    LOWEST,
    NO_CLASS,
    Sums,
    Token,
    added,
    empty_sums,
    load_token,
    log1p,
    rebased,
    record_of,
    store_counted,
    target_weight,
)
from .lanes import across_lanes
from .launch import launcher

_ROWS = 64
ROWS = tl.constexpr(_ROWS)
SLOTS = tl.constexpr(16)


class Outputs(NamedTuple):
    """`Merged`, with stand-ins for what is absent, and what is asked for."""

    value: Any
    logsumexp: Any
    entropy: Any
    argmax: Any
    saved: Any
    totals: Any
    subtotals: Any  # [programs, TOTALS.size]
    token_stats: int
    per_token: int
    mean: int
    with_totals: int


@triton.jit
def _load_slots(slot: tl.tensor, mask: tl.tensor, V: tl.constexpr) -> Sums:
    _, _, spread, mass, moment, best, first = empty_sums(ROWS, SLOTS)
    total = tl.load(slot + V.fields.slot.total, mask, 0.0)
    peak = tl.where(total == 0, LOWEST, tl.load(slot + V.fields.slot.peak, mask, 0.0))
    if V.smoothing:
        spread = tl.load(slot + V.fields.slot.spread, mask, 0.0)
        mass = tl.load(slot + V.fields.slot.mass, mask, 0.0)
    if V.entropy:
        moment = tl.load(slot + V.fields.slot.moment, mask, 0.0)
    if V.argmax:
        winner = tl.load(slot + V.fields.slot.winner, mask, 0.0).to(tl.int32)
        best = tl.where(winner == 0, -INFINITY, tl.load(slot + V.fields.slot.best, mask, 0.0))
        first = tl.where(winner == 0, NO_CLASS, winner - 1)
    return Sums(peak, total, spread, mass, moment, best, first)


@triton.jit
def _merge_slots(slots: tl.tensor, count: tl.tensor, token: Token, V: tl.constexpr) -> Sums:
    sums = empty_sums(ROWS, SLOTS)
    for block in range(0, count, SLOTS):
        slot = block + tl.arange(0, SLOTS)[None, :]
        more = _load_slots(slots + slot * V.fields.slot.size, token.counted & (slot < count), V)
        peak = tl.maximum(sums.peak, more.peak)
        sums = added(rebased(sums, peak, token.gain), rebased(more, peak, token.gain))
    return across_lanes(sums, token.gain)


@triton.jit
def _add_up(out: Outputs, ticket: tl.tensor, V: tl.constexpr) -> None:
    """The last program to finish adds all subtotals. Atomic sums would vary from run to run."""
    count = tl.num_programs(0)
    tl.debug_barrier()  # the subtotals are stored before the ticket is drawn
    drawn = tl.atomic_add(ticket.to(tl.pointer_type(tl.int32)), 1, sem="acq_rel", scope="gpu")
    if drawn == count - 1:
        field = tl.arange(0, 4)
        lanes = tl.zeros((128, 4), tl.float32)
        for block in range(0, count, 128):
            program = block + tl.arange(0, 128)[:, None]
            mask = (program < count) & (field[None, :] < V.fields.totals.size)
            subtotals = out.subtotals + program * V.fields.totals.size + field[None, :]
            lanes += tl.load(subtotals, mask, 0.0, volatile=True)
        totals = tl.sum(lanes, 0)
        tl.store(out.totals + field, totals, field < V.fields.totals.size)
        loss = tl.sum(tl.where(field == V.fields.totals.loss, totals, 0.0))
        if out.mean != 0:
            loss = tl.div_rn(loss, tl.sum(tl.where(field == V.fields.totals.weight, totals, 0.0)))
        if out.per_token == 0:
            tl.store(out.value, loss)


# Triton drops device_assert unless `debug` is set.
@triton.jit(debug=True)
def merge_kernel(
    buffer: tl.tensor, out: Outputs, batch: Batch, numbers: Numbers, V: tl.constexpr
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, record = load_token(batch, row, numbers), record_of(buffer, row, numbers)
    faults = checks.judge(buffer, record, token, numbers.world, V)

    sums = _merge_slots(record + V.fields.record.slots, numbers.world * numbers.parts, token, V)
    picked = tl.load(record + V.fields.record.picked, token.exists, 0.0)
    sums = rebased(sums, tl.maximum(sums.peak, picked), token.gain)
    gap = picked - sums.peak
    own = tl.exp2(gap * (token.gain * LOG2_E))
    total = own + sums.total
    log_total = tl.where(gap == 0, log1p(sums.total), tl.log(total))
    logsumexp = token.gain * sums.peak + log_total
    weight = target_weight(batch, token)
    on_target, on_all = weight * (1.0 - numbers.smoothing), tl.zeros_like(total)
    if out.token_stats != 0:
        on_target = -weight  # a log-probability is the loss of a class that weighs -1
        store_counted(out.logsumexp + row, logsumexp, token)
    value = on_target * (log_total - token.gain * gap)
    if V.smoothing:
        mass, spread = sums.mass + weight, sums.spread + weight * gap
        value += numbers.share * (mass * log_total - token.gain * spread)
        on_all += numbers.share * mass
    if numbers.z_loss != 0:
        value += numbers.z_loss * logsumexp * logsumexp
        on_all += 2.0 * numbers.z_loss * logsumexp
    excess = tl.zeros_like(value)
    if V.entropy:
        excess = -token.gain * tl.div_rn(sums.moment + own * tl.maximum(gap, LOWEST), total)
        store_counted(out.entropy + row, log_total + excess, token)
    if V.argmax:
        first = tl.where(sums.first == NO_CLASS, 0, sums.first)  # only a row of NaN has none
        tl.store(out.argmax + row, tl.where(token.counted, first, -1).to(tl.int64), token.exists)

    saved = out.saved + row.to(tl.int64) * V.fields.saved.size
    store_counted(saved + V.fields.saved.peak, sums.peak, token)
    store_counted(saved + V.fields.saved.total, total, token)
    store_counted(saved + V.fields.saved.on_softmax, on_target + on_all, token)
    at_target = tl.div_rn(on_all * own - on_target * sums.total, total)
    store_counted(saved + V.fields.saved.at_target, at_target, token)
    store_counted(saved + V.fields.saved.excess, excess, token)
    if out.per_token != 0:
        store_counted(out.value + row, value, token)
    if out.with_totals != 0:
        subtotals = out.subtotals + tl.program_id(0) * V.fields.totals.size
        tl.store(subtotals + V.fields.totals.loss, tl.sum(tl.where(token.counted, value, 0.0)))
        tl.store(subtotals + V.fields.totals.weight, tl.sum(weight))
        tl.store(subtotals + V.fields.totals.faults, faults.to(tl.float32))
        _add_up(out, buffer + V.fields.ticket, V)


def merge(call: Prepared, buffer: Tensor, tokens: Tokens) -> Merged:
    options, batch = call.plan.options, batch_of(tokens, buffer)
    programs = -(-batch.rows // _ROWS) or 1
    with_totals = options.reduction != "none" or not call.asserts
    merged = new_merged(buffer, tokens.target, options, with_totals)
    fields = (
        merged.value,
        buffer if merged.logsumexp is None else merged.logsumexp,
        buffer if merged.entropy is None else merged.entropy,
        tokens.target if merged.argmax is None else merged.argmax,
        merged.saved,
        merged.totals if with_totals else buffer,
        buffer.new_empty(programs * TOTALS.size) if with_totals else buffer,
        +options.token_stats,
        +(options.reduction == "none"),
        +(options.reduction == "mean"),
        +with_totals,
    )
    if call.merge_launcher is None:
        variant = call.variant._replace(reverse=False, mixture=False, hard=False)
        call.merge_launcher = launcher(
            merge_kernel, variant, buffer.dtype, call.device, sanitize_overflow=False
        )
    call.merge_launcher.run((programs, 1, 1), buffer, make(Outputs, fields), batch, call.numbers)
    return merged

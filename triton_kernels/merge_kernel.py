"""From the summed buffer to the results, in a fixed order, so all ranks get the same bits."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss import _faults, _plan
from shardloss._options import TOKEN_STATS
from shardloss._plan import Merged, Plan, Tokens

from .formulas import (
    HEADER_FIELDS,
    INFINITY,
    LOWEST,
    NO_CLASS,
    SAVED_FIELDS,
    SLOTS_START,
    TOTALS_FIELDS,
    Sums,
    across_lanes,
    added,
    empty_sums,
    load_token,
    rebased,
    record_pointers,
    with_integers,
)
from .launch import INTERPRETED, Problem, Switches, launch, shared_arguments

_ROWS = 64
ROWS = tl.constexpr(_ROWS)
SLOTS = tl.constexpr(16)
RANKS = tl.constexpr(_plan.MAX_WORLD_SIZE)
BAD_SHARDS = tl.constexpr(_faults.BAD_SHARDS)
BAD_TARGET = tl.constexpr(_faults.BAD_TARGET)
BAD_TEMPERATURE = tl.constexpr(_faults.BAD_TEMPERATURE)
TARGETS_DIFFER = tl.constexpr(_faults.TARGETS_DIFFER)


class Outputs(NamedTuple):
    value: Tensor | None  # None when only the totals are wanted
    logsumexp: Tensor | None
    entropy: Tensor | None
    argmax: Tensor | None
    saved: Tensor
    subtotals: Tensor | None  # [programs, TOTALS_FIELDS]


@triton.jit
def _load_slots(slot: tl.tensor, size: tl.tensor, mask: tl.tensor, SWITCHES: tl.constexpr) -> Sums:
    _, _, spread, mass, moment, best, first = empty_sums(ROWS, SLOTS)
    total = tl.load(slot + 1, mask, 0.0)
    peak = tl.where(total == 0, LOWEST, tl.load(slot, mask, 0.0))
    if SWITCHES.smoothing:
        spread = tl.load(slot + 2, mask, 0.0)
        mass = tl.load(slot + 3, mask, 0.0)
    if SWITCHES.entropy:
        moment = tl.load(slot + 2, mask, 0.0)
    if SWITCHES.argmax:
        index = tl.load(slot + size - 1, mask, 0.0).to(tl.int32)
        best = tl.where(index == 0, -INFINITY, tl.load(slot + size - 2, mask, 0.0))
        first = tl.where(index == 0, NO_CLASS, index - 1)
    return Sums(peak, total, spread, mass, moment, best, first)


@triton.jit
def _merge_slots(
    slots: tl.tensor, problem: Problem, counted: tl.tensor, gain: tl.tensor, SWITCHES: tl.constexpr
) -> Sums:
    sums, count = empty_sums(ROWS, SLOTS), problem.world * problem.parts
    for block in range(0, count, SLOTS):
        slot = block + tl.arange(0, SLOTS)[None, :]
        more = _load_slots(
            slots + slot * problem.slot, problem.slot, counted & (slot < count), SWITCHES
        )
        peak = tl.maximum(sums.peak, more.peak)
        sums = added(rebased(sums, peak, gain), rebased(more, peak, gain))
    return across_lanes(sums, gain)


@triton.jit
def _targets_differ(fingerprint: tl.tensor, exists: tl.tensor, world: tl.tensor) -> tl.tensor:
    variance = tl.load(fingerprint + 3, exists, 0.0).to(tl.int64) * world
    for byte in tl.static_range(3):
        digits = tl.load(fingerprint + byte, exists, 0.0).to(tl.int64)
        variance -= digits * digits
    return variance != 0


@triton.jit
def _bad_shards(header: tl.tensor, world: tl.tensor) -> tl.tensor:
    rank = tl.arange(0, RANKS)
    exists = rank < world
    start = tl.load(header + rank * HEADER_FIELDS, exists, 0.0).to(tl.int64)
    width = tl.load(header + rank * HEADER_FIELDS + 1, exists, 0.0).to(tl.int64)
    vocab_size = tl.load(header + rank * HEADER_FIELDS + 2, exists, 0.0).to(tl.int64)
    shared = tl.zeros_like(width)
    for other in range(world):
        low = tl.load(header + other * HEADER_FIELDS).to(tl.int64)
        high = low + tl.load(header + other * HEADER_FIELDS + 1).to(tl.int64)
        shared += tl.maximum(tl.minimum(start + width, high) - tl.maximum(start, low), 0)
    # Each shard meets itself in `width` classes, and must meet no other.
    bad = exists & ((shared != width) | (vocab_size != tl.sum(width)))
    return tl.max(bad.to(tl.int32))


@triton.jit
def _store_counted(
    pointers: tl.tensor, x: tl.tensor, counted: tl.tensor, exists: tl.tensor
) -> None:
    tl.store(pointers, tl.where(counted, x, 0.0), exists)


# Triton drops device_assert unless `debug` is set.
@triton.jit(debug=True, do_not_specialize=["ignore_index", "rows"])
def merge_kernel(
    buffer: tl.tensor,
    out: Outputs,
    tokens: Tokens,
    problem: Problem,
    ignore_index: tl.int64,
    rows: tl.int32,
    SWITCHES: tl.constexpr,
) -> None:
    problem = with_integers(problem)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    exists = row < rows
    token = load_token(tokens, row, exists, problem, ignore_index)
    counted, gain = token.counted, token.gain
    record = record_pointers(buffer, row, problem)

    # Every program checks the shards: wrong ones would otherwise be blamed on the targets.
    bad_shards = _bad_shards(buffer, problem.world)
    differ = _targets_differ(record + 1, exists, problem.world)
    tl.device_assert(bad_shards == 0, BAD_SHARDS)
    tl.device_assert(~token.bad_target, BAD_TARGET)
    tl.device_assert(~token.bad_temperature, BAD_TEMPERATURE)
    tl.device_assert(~differ, TARGETS_DIFFER)

    sums = _merge_slots(record + SLOTS_START, problem, counted, gain, SWITCHES)
    log_total = tl.log(sums.total)
    logsumexp = gain * sums.peak + log_total
    weight = counted.to(tl.float32)
    if tokens.weight is not None:
        weight = tl.load(tokens.weight + token.target, counted & ~token.bad_target, 0.0)
    # A log-probability is the loss of a class that weighs -1.
    on_target = -weight if SWITCHES.token_stats else weight * (1.0 - problem.smoothing)
    on_softmax = on_target
    value = on_target * (log_total + gain * (sums.peak - tl.load(record, exists, 0.0)))
    if SWITCHES.smoothing:
        value += problem.share * (sums.mass * log_total - gain * sums.spread)
        on_softmax += problem.share * sums.mass
    if SWITCHES.z_loss:
        value += problem.z_loss * logsumexp * logsumexp
        on_softmax += 2.0 * problem.z_loss * logsumexp
    entropy = tl.zeros_like(value)
    if SWITCHES.entropy:
        entropy = log_total - gain * tl.div_rn(sums.moment, sums.total)
        _store_counted(out.entropy + row, entropy, counted, exists)

    if out.value is not None:
        _store_counted(out.value + row, value, counted, exists)
    if SWITCHES.token_stats:
        _store_counted(out.logsumexp + row, logsumexp, counted, exists)
    if SWITCHES.argmax:
        # Only a row of NaN has no first class.
        first = tl.where(sums.first == NO_CLASS, 0, sums.first)
        tl.store(out.argmax + row, tl.where(counted, first, -1).to(tl.int64), exists)
    fields = (sums.peak, sums.total, on_softmax, on_target, entropy)
    for field in tl.static_range(SAVED_FIELDS):
        saved = out.saved + row.to(tl.int64) * SAVED_FIELDS + field
        _store_counted(saved, fields[field], counted, exists)
    if out.subtotals is not None:
        faults = tl.sum((token.bad_target | token.bad_temperature | differ).to(tl.int32))
        subtotals = out.subtotals + tl.program_id(0) * TOTALS_FIELDS
        tl.store(subtotals, tl.sum(tl.where(counted, value, 0.0)))
        tl.store(subtotals + 1, tl.sum(weight))
        tl.store(subtotals + 2, (faults + bad_shards).to(tl.float32))


@triton.jit(do_not_specialize=["count"])
def total_kernel(
    subtotals: tl.tensor,  # [count, TOTALS_FIELDS]
    totals: tl.tensor,
    result: tl.tensor,
    count: tl.int32,
    MEAN: tl.constexpr,
) -> None:
    """One program adds the subtotals: atomics would make the bits vary from run to run."""
    field = tl.arange(0, 4)
    lanes = tl.zeros((512, 4), tl.float32)
    for block in range(0, count, 512):
        entry = block + tl.arange(0, 512)[:, None]
        mask = (entry < count) & (field[None, :] < TOTALS_FIELDS)
        lanes += tl.load(subtotals + entry * TOTALS_FIELDS + field[None, :], mask, 0.0)
    sums = tl.sum(lanes, 0)
    tl.store(totals + field, sums, field < TOTALS_FIELDS)
    if result is not None:
        loss = tl.sum(tl.where(field == 0, sums, 0.0))
        if MEAN:
            loss = tl.div_rn(loss, tl.sum(tl.where(field == 1, sums, 0.0)))
        tl.store(result, loss)


@lru_cache(maxsize=512)
def _switches(plan: Plan) -> Switches:
    options = plan.options
    return Switches(
        smoothing=options.label_smoothing > 0,
        entropy=options.entropy,
        argmax=options.argmax,
        z_loss=options.z_loss > 0,
        token_stats=options.output == TOKEN_STATS,
    )


def merge(buffer: Tensor, tokens: Tokens, plan: Plan) -> Merged:
    rows = tokens.target.shape[0]
    programs = max(1, -(-rows // _ROWS))
    switches = _switches(plan)
    reduces = plan.options.reduces
    # The interpreter has no device-side assert: the host reads the fault count instead.
    wants_totals = reduces or INTERPRETED
    value = buffer.new_empty(() if reduces else rows)
    out = Outputs(
        value=None if reduces else value,
        logsumexp=buffer.new_empty(rows) if switches.token_stats else None,
        entropy=buffer.new_empty(rows) if switches.entropy else None,
        argmax=buffer.new_empty(rows, dtype=torch.int64) if switches.argmax else None,
        saved=buffer.new_empty((rows, _plan.SAVED_FIELDS)),
        subtotals=buffer.new_empty((programs, _plan.TOTALS_FIELDS)) if wants_totals else None,
    )
    launch(
        merge_kernel, (programs,), buffer,
        buffer, out, *shared_arguments(tokens, plan, tokens.weight, buffer), rows, switches,
        sanitize_overflow=False,
    )  # fmt: skip
    totals = None
    if wants_totals:
        totals = buffer.new_empty(_plan.TOTALS_FIELDS)
        launch(
            total_kernel, (1,), buffer,
            out.subtotals, totals, value if reduces else None, programs,
            plan.options.output == "mean",
        )  # fmt: skip
    return Merged(value, out.logsumexp, out.entropy, out.argmax, out.saved, totals)

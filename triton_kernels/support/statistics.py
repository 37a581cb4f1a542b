"""Each row's sums over this rank's part of its set, and the checks of the sets."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer.tensors import Pattern, Reporting, Support, Targets
from shardloss._checks import faults

from .. import checks
from ..arguments import Batch, FaultReport, KernelParams, NotesPointer, Prepared, Variant, batch_of
from ..cross_entropy import binned
from ..cross_entropy.binned import Bins
from ..cross_entropy.statistics import store_slot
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
    rebased,
    record_of,
    softcapped,
    zeros,
)
from ..lanes import across_lanes
from ..launch import Launcher
from ..reports import report_token
from ..several_ids.ids import IdStep, hashed, is_bad
from .pattern import Entries, Sets, entries_of, sets_of

BAD_OFFSETS = tl.constexpr(faults.BAD_OFFSETS.text)
BAD_ID = tl.constexpr(faults.BAD_SUPPORT.text)
EMPTY = tl.constexpr(faults.EMPTY_SUPPORT.text)
SETS_DIFFER = tl.constexpr(faults.SUPPORTS_DIFFER.text)
LONG_STEP = tl.constexpr(512)  # entries of a set that has more, so that one set delays no batch


@triton.jit
def _tail_of(record: tl.tensor, config: KernelParams, V: tl.constexpr) -> tl.tensor:
    return record + (config.record_size - V.fields.support_tail.size)


@triton.jit
def _store_tail(
    tail: tl.tensor,
    sets: Sets,
    row: tl.tensor,
    token: Token,
    rows: tl.tensor,
    config: KernelParams,
    COLUMNS: tl.constexpr,
    V: tl.constexpr,
) -> None:
    first = tl.load(sets.offsets + row, token.exists, 0)
    last = tl.load(sets.offsets + row + 1, token.exists, 0)
    bad_ends = ((row == 0) & (first != 0)) | ((row + 1 == rows) & (last != sets.size))
    bad_offsets = bad_ends | (first < 0) | (first > last) | (last > sets.size)
    count = tl.where(token.counted & ~bad_offsets, last - first, 0)
    hashes = zeros(V.rows, COLUMNS, tl.uint32)
    found = zeros(V.rows, COLUMNS, tl.int32)
    for block in range(0, tl.max(count), COLUMNS):
        place = block + tl.arange(0, COLUMNS)[None, :]
        id = tl.load(sets.ids + first + place, place < count, 0)
        counted = (place < count) & (id != config.ignore_index)
        step = IdStep(tl.zeros_like(place), counted, counted, id)  # a set has no order
        hashes += hashed(step, config)
        found = tl.maximum(found, tl.where(is_bad(step, config), 2, counted.to(tl.int32)))
    digest = tl.sum(hashes, 1, keep_dims=True) & NO_CLASS
    worst = tl.max(found, 1, keep_dims=True)
    checks.store_fingerprint(tail, digest.to(tl.int32), token.exists)
    empty = token.counted & (worst == 0)
    tl.store(tail + V.fields.support_tail.bad_offsets, bad_offsets.to(tl.float32), token.exists)
    tl.store(tail + V.fields.support_tail.bad_id, (worst == 2).to(tl.float32), token.exists)
    tl.store(tail + V.fields.support_tail.empty, empty.to(tl.float32), token.exists)


@triton.jit
def _load_step(
    entries: Entries,
    values: tl.tensor,
    entry: tl.tensor,
    end: tl.tensor,
    token: Token,
    config: KernelParams,
    V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The columns, `x`, the target's `v` among zeros, and the others' `v` among -inf."""
    column = tl.load(entries.columns + entry, entry < end, NO_CLASS)
    present = column != NO_CLASS
    is_target = column == token.target - config.start
    x = tl.load(values + entry, present, -INFINITY)
    v = softcapped(x, config.tanh_scale, V.softcap, V)
    return column, x, tl.where(is_target, v, 0.0), tl.where(present & ~is_target, v, -INFINITY)


@triton.jit
def _write_records(
    entries: Entries,
    values: tl.tensor,
    sets: Sets,
    buffer: tl.tensor,
    batch: Batch,
    config: KernelParams,
    COLUMNS: tl.constexpr,
    V: tl.constexpr,
) -> None:
    row = block_of_rows(V)
    token = load_token(batch, row, config)
    record = record_of(buffer, row, config)
    start = tl.load(entries.starts + row, token.counted, 0)
    end = tl.load(entries.starts + row + 1, token.counted, 0)
    lanes = start + tl.arange(0, COLUMNS)[None, :]
    longest = tl.max(end - start)
    sums = empty_sums(V.rows, COLUMNS)
    picked = zeros(V.rows, COLUMNS, tl.float32)
    for block in range(0, longest, COLUMNS):
        column, x, own, v = _load_step(entries, values, lanes + block, end, token, config, V)
        max_logit = tl.maximum(sums.max_logit, v)
        gap = v - max_logit
        exp = tl.exp2(gap * (token.scale * LOG2_E))
        moment = exp * tl.maximum(gap, LOWEST)  # 0 * -inf would be NaN
        more = Sums(max_logit, exp, sums.sum_logits, sums.sum_weights, moment, x, column)
        sums = added(rebased(sums, max_logit, token.scale), more)
        picked = picked + own
    sums = across_lanes(sums, token.scale)
    bins = Bins(0, 0, 0)
    if V.invariant:
        bins = binned.empty(V.rows, COLUMNS)
        for block in range(0, longest, COLUMNS):
            column, x, own, v = _load_step(entries, values, lanes + block, end, token, config, V)
            bins = binned.added(bins, binned.of_any_logits(v, sums.max_logit, token.scale))
        bins = binned.of_rows(bins)

    store_slot(record + checks.own_slot(config, 0, V), sums, bins, config.start, token.exists, V)
    tl.store(record + V.fields.record.picked, tl.sum(picked, 1, keep_dims=True), token.exists)
    checks.open_record(record, batch, token, config, V)
    _store_tail(_tail_of(record, config, V), sets, row, token, batch.rows, config, COLUMNS, V)


@triton.jit
def support_statistics_kernel(
    entries: Entries,
    values: tl.tensor,
    sets: Sets,
    buffer: tl.tensor,
    batch: Batch,
    config: KernelParams,
    entry: tl.tuple,
    notes: NotesPointer,
    V: tl.constexpr,
) -> None:
    row = block_of_rows(V)
    starts = entries.starts + row
    exists = row < batch.rows
    if tl.max(tl.load(starts + 1, exists, 0) - tl.load(starts, exists, 0)) > LONG_STEP:
        _write_records(entries, values, sets, buffer, batch, config, LONG_STEP, V)
    else:
        _write_records(entries, values, sets, buffer, batch, config, V.columns, V)
    if tl.program_id(0) == 0:
        checks.store_header(buffer, entry, notes, config, V)


# Triton drops device_assert unless `debug` is set.
@triton.jit(debug=True)
def check_support_kernel(
    buffer: tl.tensor, batch: Batch, config: KernelParams, report: FaultReport, V: tl.constexpr
) -> None:
    row = block_of_rows(V)
    tail = _tail_of(record_of(buffer, row, config), config, V)
    exists = row < batch.rows
    bad_offsets = tl.load(tail + V.fields.support_tail.bad_offsets, exists, 0.0) != 0
    bad_id = tl.load(tail + V.fields.support_tail.bad_id, exists, 0.0) != 0
    empty = tl.load(tail + V.fields.support_tail.empty, exists, 0.0) != 0
    differ = checks.fingerprints_differ(tail, exists, config.world)
    if tl.max((bad_offsets | bad_id | empty | differ).to(tl.int32)) != 0:
        target = tl.load(batch.target + row, exists, 0)
        report_token(bad_offsets, row, target, BAD_OFFSETS, buffer, report, V)
        report_token(bad_id, row, target, BAD_ID, buffer, report, V)
        report_token(empty, row, target, EMPTY, buffer, report, V)
        report_token(differ, row, target, SETS_DIFFER, buffer, report, V)


def _statistics_launcher(call: Prepared) -> Launcher:
    options = call.plan.options
    entropy = options.entropy
    argmax = options.argmax
    variant = Variant(call.plan.fields, entropy=entropy, argmax=argmax, rows=4, columns=64)
    variant = variant._replace(invariant=options.invariant, **call.own_tanh())
    return call.launcher(support_statistics_kernel, variant, sanitize_overflow=False, num_warps=8)


def _check_launcher(call: Prepared) -> Launcher:
    variant = Variant(call.plan.fields, rows=256, prints=call.prints)
    return call.launcher(check_support_kernel, variant, sanitize_overflow=False)


def support_statistics(
    call: Prepared, pattern: Pattern, values: Tensor, support: Support, targets: Targets
) -> Tensor:
    launch = call.once(_statistics_launcher)
    rows = targets.target.numel()
    buffer = values.new_empty(call.plan.buffer_size(rows), dtype=torch.float32)
    rest = buffer, batch_of(targets, buffer), call.params, call.plan.entry, call.notes(buffer)
    launch.run(launch.grid(rows), entries_of(pattern), values, sets_of(support), *rest)
    return buffer


def check_support(call: Prepared, buffer: Tensor, targets: Targets, reporting: Reporting) -> None:
    launch = call.once(_check_launcher)
    batch = batch_of(targets, buffer)
    launch.run(launch.grid(batch.rows), buffer, batch, call.params, call.report(reporting))

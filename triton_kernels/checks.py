"""Writing and judging the checks that ride in the buffer; see `shardloss._checks`."""

import triton
import triton.language as tl

from shardloss._buffer import fields, plan
from shardloss._checks import faults

from .arguments import Batch, FaultReport, KernelParams, NotesPointer
from .formulas import INFINITY, NO_CLASS, Token, load_token, record_of, target_weight
from .ledger import compare_notes, send_notes
from .reports import fail_if, is_first_to_report, report_token

RANKS = tl.constexpr(plan.MAX_WORLD_SIZE)
FIXED_FIELDS = tl.constexpr(fields.ENTRY.notes)  # of an entry
FACT_LANES = tl.constexpr(triton.next_power_of_2(len(faults.DISAGREEMENTS)))
REFUSED_FIT = tl.constexpr(plan.REFUSED_FIT)
ROUNDING = tl.constexpr(faults.ROUNDING)
FACTOR_SPREAD = tl.constexpr(faults.FACTOR_SPREAD)
SMALLEST_FACTOR = tl.constexpr(faults.SMALLEST_FACTOR)
_HEADER_FAULTS = (
    faults.MISFIT,
    faults.BAD_SHARDS,
    *faults.DISAGREEMENTS,
    faults.OTHER_CALLS,
    faults.OTHER_UPSTREAM,
)
HEADER_FAULTS = tl.constexpr(tuple(fault.text for fault in _HEADER_FAULTS))
NO_FAULT = tl.constexpr(len(_HEADER_FAULTS))
BAD_TARGET = tl.constexpr(faults.BAD_TARGET.text)
BAD_TEMPERATURE = tl.constexpr(faults.BAD_TEMPERATURE.text)
TARGETS_DIFFER = tl.constexpr(faults.TARGETS_DIFFER.text)
FACTORS_DIFFER = tl.constexpr(faults.FACTORS_DIFFER.text)


@triton.jit
def store_header(
    buffer: tl.tensor, entry: tl.tuple, notes: NotesPointer, config: KernelParams, V: tl.constexpr
) -> None:
    """This rank's entry, and zeros in the ticket and the other entries."""
    own = V.fields.header + config.rank * V.fields.entry.size
    for block in range(0, config.records, 128):
        position = block + tl.arange(0, 128)
        is_own = (position >= own) & (position < own + V.fields.entry.size)
        tl.store(buffer + position, 0.0, (position < config.records) & ~is_own)
    # Inside that loop, each of these comparisons would hold registers, and spill them.
    tl.static_assert(FIXED_FIELDS <= 64)
    field = tl.arange(0, 64)
    values = tl.zeros(field.shape, tl.float32)
    for index in tl.static_range(FIXED_FIELDS):
        values = tl.where(field == index, entry[index], values)
    tl.store(buffer + own + field, values, field < FIXED_FIELDS)
    send_notes(notes, buffer + own + V.fields.entry.notes, V)


@triton.jit
def store_fingerprint(fingerprint: tl.tensor, code: tl.tensor, exists: tl.tensor) -> None:
    squares = tl.zeros(code.shape, tl.int32)
    for byte in tl.static_range(3):
        digit = ((code >> (8 * byte)) & 255) - 128
        squares += digit * digit
        tl.store(fingerprint + byte, digit.to(tl.float32), exists)
    tl.store(fingerprint + 3, squares.to(tl.float32), exists)


@triton.jit
def fingerprints_differ(summed: tl.tensor, exists: tl.tensor, world: tl.tensor) -> tl.tensor:
    variance = tl.load(summed + 3, exists, 0.0).to(tl.int64) * world
    for byte in tl.static_range(3):
        digits = tl.load(summed + byte, exists, 0.0).to(tl.int64)
        variance -= digits * digits
    return variance != 0


@triton.jit
def store_token(record: tl.tensor, batch: Batch, token: Token, V: tl.constexpr) -> None:
    invalid = token.bad_target | token.bad_temperature
    code = tl.where(invalid, NO_CLASS, token.target + 1)
    store_fingerprint(record + V.fields.record.digits, code, token.exists)
    factor = tl.log2(tl.maximum(tl.abs(token.scale * target_weight(batch, token)), SMALLEST_FACTOR))
    factor = tl.where(token.counted & ~invalid, factor, 0.0)
    tl.store(record + V.fields.record.factor, factor, token.exists)
    tl.store(record + V.fields.record.factor_squared, factor * factor, token.exists)


@triton.jit
def own_slot(config: KernelParams, part: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return V.fields.record.slots + (config.rank * config.parts + part) * V.fields.slot.size


@triton.jit
def open_record(
    record: tl.tensor,
    batch: Batch,
    token: Token,
    config: KernelParams,
    V: tl.constexpr,
) -> None:
    """The checks, and zeros in the slots that no program of this rank has."""
    store_token(record, batch, token, V)
    low, high = own_slot(config, 0, V), own_slot(config, tl.num_programs(1), V)
    end = tl.where(token.exists, config.tail, 0)
    for block in range(V.fields.record.slots, config.tail, 128):
        position = block + tl.arange(0, 128)[None, :]
        tl.store(record + position, 0.0, ((position < low) | (position >= high)) & (position < end))


@triton.jit
def _header_fault(header: tl.tensor, world: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The place in `HEADER_FAULTS` of the first that applies."""
    rank = tl.arange(0, RANKS)
    entries = header + rank * V.fields.entry.size
    exists = rank < world
    start = tl.load(entries + V.fields.entry.start, exists, 0.0).to(tl.int64)
    width = tl.load(entries + V.fields.entry.width, exists, 0.0).to(tl.int64)
    vocab_size = tl.load(entries + V.fields.entry.vocab_size, exists, 0.0).to(tl.int64)
    shared = tl.zeros_like(width)
    cause = tl.full((RANKS,), NO_FAULT, tl.int32)
    for other in range(world):
        entry = header + other * V.fields.entry.size
        low = tl.load(entry + V.fields.entry.start).to(tl.int64)
        high = low + tl.load(entry + V.fields.entry.width).to(tl.int64)
        shared += tl.maximum(tl.minimum(start + width, high) - tl.maximum(start, low), 0)
        for section in range(V.fields.entry.notes, V.fields.entry.size, V.fields.notes.size):
            if tl.load(entry + section + V.fields.notes.passes) > 0:
                calls, upstream = compare_notes(entries + section, exists, entry + section, V)
                cause = tl.where(upstream, tl.minimum(cause, NO_FAULT - 1), cause)
                cause = tl.where(calls, NO_FAULT - 2, cause)
    # Each shard meets itself in `width` classes, and must meet no other.
    cause = tl.where(exists & ((shared != width) | (vocab_size != tl.sum(width))), 1, cause)
    cause = tl.where(vocab_size == REFUSED_FIT, 0, cause)

    # All facts at once, as `[ranks, facts]`: one reduction serves them.
    fact = tl.arange(0, FACT_LANES)
    field = V.fields.entry.facts + fact
    most = tl.full((8, FACT_LANES), -INFINITY, tl.float32)
    least = tl.full((8, FACT_LANES), INFINITY, tl.float32)
    for block in range(0, world, 8):
        some = block + tl.arange(0, 8)[:, None]
        mask = (some < world) & (field[None, :] < V.fields.entry.notes)
        values = tl.load(header + some * V.fields.entry.size + field[None, :], mask, 0.0)
        most = tl.where(mask & (values > most), values, most)
        least = tl.where(mask & (values >= 0) & (values < least), values, least)  # not ANY
    highest = tl.max(most, 0)
    slack = tl.where(field < V.fields.entry.rounded, 0.0, highest * ROUNDING)
    differs = highest - tl.min(least, 0) > slack
    return tl.minimum(tl.min(cause), tl.min(tl.where(differs, 2 + fact, NO_FAULT)))


@triton.jit
def judge(
    buffer: tl.tensor,
    row: tl.tensor,
    batch: Batch,
    config: KernelParams,
    report: FaultReport,
    V: tl.constexpr,
) -> tl.tensor:
    """Reports any fault, and returns whether there is one."""
    token = load_token(batch, row, config)
    record = record_of(buffer, row, config)
    world = config.world
    targets_differ = fingerprints_differ(record + V.fields.record.digits, token.exists, world)
    mean = tl.load(record + V.fields.record.factor, token.exists, 0.0) / world
    square = tl.load(record + V.fields.record.factor_squared, token.exists, 0.0) / world
    factors_differ = square - mean * mean > square * world * ROUNDING + FACTOR_SPREAD**2
    any_fault = token.bad_target | token.bad_temperature | targets_differ | factors_differ
    found = tl.max(any_fault.to(tl.int32))
    # The header comes first: a fault there would otherwise be blamed on the tokens.
    if (found != 0) | (tl.program_id(0) == 0):
        cause = _header_fault(buffer + V.fields.header, world, V)
        found |= (cause != NO_FAULT).to(tl.int32)
        if cause != NO_FAULT:  # noqa: SIM102
            if is_first_to_report(buffer, V):
                for index in tl.static_range(NO_FAULT):
                    # Triton 3.6 takes no bare string as an argument.
                    fail_if(cause == index, tl.constexpr(HEADER_FAULTS[index]))
    if found != 0:
        target = tl.load(batch.target + row, token.exists, 0)
        temperature = tl.load(batch.temperature + row, token.bad_temperature, 1.0)
        factor = token.scale * target_weight(batch, token)
        report_token(token.bad_target, row, target, BAD_TARGET, buffer, report, V)
        report_token(token.bad_temperature, row, temperature, BAD_TEMPERATURE, buffer, report, V)
        report_token(targets_differ, row, target, TARGETS_DIFFER, buffer, report, V)
        report_token(factors_differ, row, factor, FACTORS_DIFFER, buffer, report, V)
    return found

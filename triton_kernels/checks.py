"""Writing and judging the checks that ride in the buffer; see `shardloss._contract.faults`."""

import triton
import triton.language as tl

from shardloss._contract import faults, fields, plan

from .arguments import Batch, Numbers
from .formulas import INFINITY, NO_CLASS, Token, target_weight

RANKS = tl.constexpr(plan.MAX_WORLD_SIZE)
ENTRY_SIZE = tl.constexpr(fields.ENTRY.size)
AGREED = tl.constexpr(len(fields.Agreed._fields))
REFUSED_HEAD = tl.constexpr(plan.REFUSED_HEAD)
REFUSED_TEACHER = tl.constexpr(plan.REFUSED_TEACHER)
ROUNDING = tl.constexpr(faults.ROUNDING)
FACTOR_SPREAD = tl.constexpr(faults.FACTOR_SPREAD)
SMALLEST_FACTOR = tl.constexpr(faults.SMALLEST_FACTOR)
DISAGREEMENTS = tl.constexpr(faults.DISAGREEMENTS)
BAD_HEAD = tl.constexpr(faults.BAD_HEAD)
BAD_TEACHER = tl.constexpr(faults.BAD_TEACHER)
BAD_SHARDS = tl.constexpr(faults.BAD_SHARDS)
BAD_TARGET = tl.constexpr(faults.BAD_TARGET)
BAD_TEMPERATURE = tl.constexpr(faults.BAD_TEMPERATURE)
TARGETS_DIFFER = tl.constexpr(faults.TARGETS_DIFFER)
FACTORS_DIFFER = tl.constexpr(faults.FACTORS_DIFFER)


@triton.jit
def store_header(buffer: tl.tensor, entry: tl.tuple, numbers: Numbers, V: tl.constexpr) -> None:
    """This rank's entry, and zeros in the ticket and the other entries."""
    for block in range(0, numbers.records, 128):
        position = block + tl.arange(0, 128)
        field = position - V.fields.header - numbers.rank * V.fields.entry.size
        values = tl.zeros(position.shape, tl.float32)
        for index in tl.static_range(ENTRY_SIZE):
            values = tl.where(field == index, entry[index], values)
        tl.store(buffer + position, values, position < numbers.records)


@triton.jit
def store_token(record: tl.tensor, batch: Batch, token: Token, V: tl.constexpr) -> None:
    invalid = token.bad_target | token.bad_temperature
    code = tl.where(invalid, NO_CLASS, token.target + 1)
    squares = tl.zeros(code.shape, tl.int32)
    for byte in tl.static_range(3):
        digit = ((code >> (8 * byte)) & 255) - 128
        squares += digit * digit
        tl.store(record + V.fields.record.digits + byte, digit.to(tl.float32), token.exists)
    tl.store(record + V.fields.record.digits_squared, squares.to(tl.float32), token.exists)
    factor = tl.log2(tl.maximum(tl.abs(token.gain * target_weight(batch, token)), SMALLEST_FACTOR))
    factor = tl.where(token.counted & ~invalid, factor, 0.0)
    tl.store(record + V.fields.record.factor, factor, token.exists)
    tl.store(record + V.fields.record.factor_squared, factor * factor, token.exists)


@triton.jit
def own_slot(numbers: Numbers, part: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return V.fields.record.slots + (numbers.rank * numbers.parts + part) * V.fields.slot.size


@triton.jit
def open_record(
    record: tl.tensor,
    size: tl.tensor,
    batch: Batch,
    token: Token,
    numbers: Numbers,
    V: tl.constexpr,
) -> None:
    """The checks, and zeros up to `size` where no program of this rank has its slot."""
    store_token(record, batch, token, V)
    low, high = own_slot(numbers, 0, V), own_slot(numbers, tl.num_programs(1), V)
    end = tl.where(token.exists, size, 0)
    for block in range(V.fields.record.slots, size, 128):
        position = block + tl.arange(0, 128)[None, :]
        tl.store(record + position, 0.0, ((position < low) | (position >= high)) & (position < end))


@triton.jit
def _refuse(flags: tl.tensor, TEXT: tl.constexpr) -> tl.tensor:
    found = tl.max(flags.to(tl.int32))
    tl.device_assert(found == 0, TEXT)
    return found


@triton.jit
def _judge_header(header: tl.tensor, world: tl.tensor, V: tl.constexpr) -> tl.tensor:
    rank = tl.arange(0, RANKS)
    entries, exists = header + rank * V.fields.entry.size, rank < world
    start = tl.load(entries + V.fields.entry.start, exists, 0.0).to(tl.int64)
    width = tl.load(entries + V.fields.entry.width, exists, 0.0).to(tl.int64)
    vocab_size = tl.load(entries + V.fields.entry.vocab_size, exists, 0.0).to(tl.int64)
    shared = tl.zeros_like(width)
    for other in range(world):
        entry = header + other * V.fields.entry.size
        low = tl.load(entry + V.fields.entry.start).to(tl.int64)
        high = low + tl.load(entry + V.fields.entry.width).to(tl.int64)
        shared += tl.maximum(tl.minimum(start + width, high) - tl.maximum(start, low), 0)
    found = _refuse(vocab_size == REFUSED_HEAD, BAD_HEAD)
    found += _refuse(vocab_size == REFUSED_TEACHER, BAD_TEACHER)
    # Each shard meets itself in `width` classes, and must meet no other.
    found += _refuse(exists & ((shared != width) | (vocab_size != tl.sum(width))), BAD_SHARDS)

    # All agreed values at once, as `[ranks, fields]`: one reduction serves them.
    field = V.fields.entry.agreed + tl.arange(0, 32)
    tl.static_assert(V.fields.entry.size <= V.fields.entry.agreed + 32)
    most, least = tl.full((8, 32), -INFINITY, tl.float32), tl.full((8, 32), INFINITY, tl.float32)
    for block in range(0, world, 8):
        some = block + tl.arange(0, 8)[:, None]
        mask = (some < world) & (field[None, :] < V.fields.entry.size)
        values = tl.load(header + some * V.fields.entry.size + field[None, :], mask, 0.0)
        most = tl.where(mask & (values > most), values, most)
        least = tl.where(mask & (values < least), values, least)
    highest = tl.max(most, 0)
    slack = tl.where(field < V.fields.entry.rounded, 0.0, highest * ROUNDING)
    differs = highest - tl.min(least, 0) > slack
    for index in tl.static_range(AGREED):
        tl.device_assert(~differs | (field != V.fields.entry.agreed + index), DISAGREEMENTS[index])
    return found + tl.max(differs.to(tl.int32))


@triton.jit
def judge(
    buffer: tl.tensor, record: tl.tensor, token: Token, world: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Asserts that there is no fault. Where asserts do nothing, the count that it returns tells."""
    variance = tl.load(record + V.fields.record.digits_squared, token.exists, 0.0).to(tl.int64)
    variance *= world
    for byte in tl.static_range(3):
        digits = tl.load(record + V.fields.record.digits + byte, token.exists, 0.0).to(tl.int64)
        variance -= digits * digits
    mean = tl.load(record + V.fields.record.factor, token.exists, 0.0) / world
    square = tl.load(record + V.fields.record.factor_squared, token.exists, 0.0) / world
    factors_differ = square - mean * mean > square * world * ROUNDING + FACTOR_SPREAD**2
    any_fault = token.bad_target | token.bad_temperature | (variance != 0) | factors_differ
    found = tl.max(any_fault.to(tl.int32))
    # The header comes first: a fault there would otherwise be blamed on the tokens.
    if (found != 0) | (tl.program_id(0) == 0):
        found += _judge_header(buffer + V.fields.header, world, V)
        _refuse(token.bad_target, BAD_TARGET)
        _refuse(token.bad_temperature, BAD_TEMPERATURE)
        _refuse(variance != 0, TARGETS_DIFFER)
        _refuse(factors_differ, FACTORS_DIFFER)
    return found

"""What a rank writes into the buffer for the checks, in plain PyTorch. The kernels do the same."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardloss._buffer.fields import ENTRY, FINGERPRINT_SIZE, NO_CLASS, RECORD
from shardloss._buffer.plan import Plan
from shardloss._buffer.tensors import Support, Targets
from shardloss._checks.faults import DIGEST_FACTORS, LARGEST_SCALE, SMALLEST_FACTOR
from shardloss._checks.ledger import Ledger


def entries_of(buffer: Tensor, plan: Plan) -> Tensor:
    return buffer[plan.fields.header : plan.records].view(-1, ENTRY.size)


def records_of(buffer: Tensor, plan: Plan) -> Tensor:
    return buffer[plan.records :].view(-1, plan.record_size)


def scales(targets: Targets, plan: Plan, dtype: torch.dtype) -> Tensor:
    scale = torch.full_like(targets.target, plan.scale, dtype=dtype)
    return (scale if targets.temperature is None else scale / targets.temperature).flatten()


def target_weights(targets: Targets, plan: Plan, dtype: torch.dtype) -> Tensor:
    target = targets.target.flatten()
    if targets.weight is None or not plan.classes:
        return torch.ones_like(target, dtype=dtype)
    return targets.weight[target.clamp(0, plan.classes - 1)]


def bad_ids(ids: Tensor, plan: Plan) -> Tensor:
    return (ids != plan.options.ignore_index) & ((ids < 0) | (ids >= plan.classes))


def bad_tokens(targets: Targets, plan: Plan) -> tuple[Tensor, Tensor]:
    """Return which rows have a bad target, and which a bad temperature."""
    target, _, temperature = targets
    usable = counted = target != plan.options.ignore_index
    if temperature is not None:
        usable = (temperature.double() > plan.scale / LARGEST_SCALE) & temperature.isfinite()
    return bad_ids(target, plan).flatten(), (counted & ~usable).flatten()


def running(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0))


def sum_by_token(terms: Tensor, support: Support) -> Tensor:
    """Add up a number for each id of a support, whatever its offsets are."""
    return running(terms)[support.offsets.clamp(0, len(terms))].diff()


def bad_sets(support: Support, counted: Tensor, plan: Plan) -> tuple[Tensor, Tensor, Tensor]:
    """Return which tokens have bad offsets, which a bad id, and which an empty set."""
    ids, offsets = support
    bad_offsets = (offsets.diff() < 0) | (offsets[1:] > len(ids))
    bad_offsets[:1] |= offsets[0] != 0
    bad_offsets[-1:] |= offsets[-1] != len(ids)
    bad_id = sum_by_token(bad_ids(ids, plan), support) > 0
    empty = sum_by_token(ids != plan.options.ignore_index, support) == 0
    return bad_offsets, counted & bad_id, counted & empty


def fingerprint(code: Tensor) -> Tensor:
    """Spell out 24-bit numbers. Their summed bytes have no variance only if all ranks agree."""
    digits = torch.stack([(code >> shift & 255) - 128 for shift in (0, 8, 16)], dim=1)
    return torch.cat([digits, digits.square().sum(1, keepdim=True)], dim=1)


def hashed(code: Tensor, places: Tensor | int, salt: Tensor | int = 0) -> Tensor:
    """Return 32 bits for each number and its place."""
    of_code, of_place, mixing = DIGEST_FACTORS
    mixed = code * of_code + places * of_place + salt & 2**32 - 1
    mixed = (mixed ^ mixed >> 15) * mixing & 2**32 - 1
    return mixed ^ mixed >> 13


def id_codes(ids: Tensor, plan: Plan) -> Tensor:
    code = torch.where(ids == plan.options.ignore_index, 0, ids + 1)
    return code.masked_fill(bad_ids(ids, plan), NO_CLASS)


def digest(code: Tensor) -> Tensor:
    """Return 24 bits that stand for the integers along the last dimension."""
    return hashed(code, torch.arange(code.shape[-1], device=code.device)).sum(-1) & NO_CLASS


def fill(places: Tensor, numbers: tuple[float, ...]) -> None:
    for place, number in zip(places, numbers, strict=False):
        place.fill_(number)  # a copy from the host would wait for the device


def new_buffer(
    targets: Targets, plan: Plan, dtype: torch.dtype, ledger: Ledger | None = None
) -> Tensor:
    """Return zeros, but for this rank's entry and what each record holds for the checks."""
    target = targets.target.flatten()
    buffer = target.new_zeros(plan.buffer_size(target.shape[0]), dtype=dtype)
    entry = entries_of(buffer, plan)[plan.rank]
    fill(entry, plan.entry)
    if ledger is not None:
        ledger.send(entry[ENTRY.notes :])
    counted = target != plan.options.ignore_index
    invalid = torch.logical_or(*bad_tokens(targets, plan))
    code = torch.where(counted, target + 1, 0).masked_fill(invalid, NO_CLASS)
    factor = scales(targets, plan, dtype) * target_weights(targets, plan, dtype)
    factor = torch.where(counted & ~invalid, factor.abs().clamp(min=SMALLEST_FACTOR).log2(), 0)
    rows = records_of(buffer, plan)
    rows[:, RECORD.digits : RECORD.digits + FINGERPRINT_SIZE] = fingerprint(code)
    rows[:, RECORD.factor] = factor
    rows[:, RECORD.factor_squared] = factor.square()
    return buffer

"""Set-up mistakes that only the all-reduce can reveal: how they are found and reported."""

from typing import NoReturn

import torch
from torch import Tensor

from shardloss._plan import HEADER_FIELDS, INVALID_CODE, SLOTS_START, Plan, Tokens

# A device-side assert carries fixed text.
BAD_SHARDS = "shardloss: the shards do not tile the vocabulary; check vocab_size and vocab_start"
BAD_TARGET = "shardloss: a target is out of range and is not ignore_index"
BAD_TEMPERATURE = "shardloss: a temperature is not positive and finite"
TARGETS_DIFFER = "shardloss: the ranks of the group hold different targets"


def bad_targets(tokens: Tokens, plan: Plan) -> Tensor:
    target = tokens.target
    return (target != plan.options.ignore_index) & ((target < 0) | (target >= plan.classes))


def bad_temperatures(tokens: Tokens, plan: Plan) -> Tensor:
    counted = tokens.target != plan.options.ignore_index
    if tokens.temperature is None:
        return torch.zeros_like(counted)
    return counted & ~((tokens.temperature > 0) & tokens.temperature.isfinite())


def fingerprint(tokens: Tokens, plan: Plan) -> Tensor:
    """`[rows, 4]`: the three centred bytes of each row's code, and their summed squares."""
    code = torch.where(tokens.target == plan.options.ignore_index, 0, tokens.target + 1)
    invalid = bad_targets(tokens, plan) | bad_temperatures(tokens, plan)
    code = code.masked_fill(invalid, INVALID_CODE)
    digits = torch.stack([(code >> shift & 255) - 128 for shift in (0, 8, 16)], dim=1)
    return torch.cat([digits, digits.square().sum(1, keepdim=True)], dim=1)


def targets_differ(summed_fingerprint: Tensor, world: int) -> Tensor:
    """Exact, and the same on every rank: the digits have no variance only if all are equal."""
    sums = summed_fingerprint.long()
    return sums[:, :3].square().sum(1) != world * sums[:, 3]


def bad_shards(buffer: Tensor, plan: Plan) -> Tensor:
    start, width, vocab_size = buffer[: plan.header].long().view(-1, HEADER_FIELDS).unbind(1)
    end = start + width
    shared = torch.minimum(end, end[:, None]) - torch.maximum(start, start[:, None])
    # Each shard meets itself in `width` classes, and must meet no other.
    overlap = shared.clamp(min=0).sum() != width.sum()
    return overlap | (vocab_size != width.sum()).any()


def records(buffer: Tensor, plan: Plan) -> Tensor:
    return buffer[plan.header :].view(-1, plan.record)


def new_buffer(tokens: Tokens, plan: Plan, dtype: torch.dtype) -> Tensor:
    """Zeros, but for this rank's header entry and fingerprints."""
    buffer = tokens.target.new_zeros(plan.buffer_size(tokens.target.shape[0]), dtype=dtype)
    for field, number in enumerate((plan.start, plan.width, plan.vocab_size)):
        buffer[HEADER_FIELDS * plan.rank + field].fill_(number)
    records(buffer, plan)[:, 1:SLOTS_START] = fingerprint(tokens, plan)
    return buffer


def count_faults(buffer: Tensor, tokens: Tokens, plan: Plan) -> Tensor:
    """Off the CPU, a fault is also a device-side assert."""
    summed = records(buffer, plan)[:, 1:SLOTS_START]
    checks = (
        (bad_shards(buffer, plan), BAD_SHARDS),
        (bad_targets(tokens, plan), BAD_TARGET),
        (bad_temperatures(tokens, plan), BAD_TEMPERATURE),
        (targets_differ(summed, plan.world), TARGETS_DIFFER),
    )
    if not buffer.is_cpu:
        from shardloss._torch_private import assert_async

        for flags, message in checks:
            assert_async(~flags.any(), message)
    return torch.stack([flags.sum() for flags, _ in checks]).sum().to(buffer.dtype)


def _first(flags: Tensor) -> int:
    return int(flags.nonzero()[0])


def raise_for_tokens(tokens: Tokens, plan: Plan, differ: Tensor, first_row: int = 0) -> NoReturn:
    if (bad := bad_targets(tokens, plan)).any():
        row = _first(bad)
        raise IndexError(
            f"target {int(tokens.target[row])} (token {first_row + row}) is out of range: it must "
            f"be from 0 to {plan.classes - 1}, or ignore_index={plan.options.ignore_index}"
            + (". If the logits are a shard, pass their group" if plan.world == 1 else "")
        )
    if tokens.temperature is not None and (bad := bad_temperatures(tokens, plan)).any():
        row = _first(bad)
        raise ValueError(
            "temperature must be positive and finite, got "
            f"{float(tokens.temperature[row])} for token {first_row + row}"
        )
    row = _first(differ)
    also = "" if tokens.temperature is None else " (or one has a bad temperature)"
    raise ValueError(
        f"the ranks of the group hold different targets{also}: token {first_row + row} has target "
        f"{int(tokens.target[row])} on rank {plan.rank}, but not on all. Give every rank the "
        "same global class indices"
    )


def raise_for_buffer(buffer: Tensor, tokens: Tokens, plan: Plan, first_row: int) -> NoReturn:
    """Names the cause of a fault in the plan, or of one that the merge kernel counted."""
    if plan.problem:
        raise ValueError(plan.problem)
    if bad_shards(buffer, plan):
        shards = "; ".join(
            f"rank {rank} has {width} classes "
            + (f"from {start} of {size}" if size >= 0 else "and refused its arguments")
            for rank, (start, width, size) in enumerate(
                buffer[: plan.header].long().view(-1, HEADER_FIELDS).tolist()
            )
        )
        raise ValueError(
            f"the shards do not tile the vocabulary ({shards}). Pass vocab_size for uneven "
            "shards, and vocab_start too if the split is not torch.chunk's"
        )
    differ = targets_differ(records(buffer, plan)[:, 1:SLOTS_START], plan.world)
    raise_for_tokens(tokens, plan, differ, first_row)

"""The one judge: it finds the faults in what the ranks have sent, and words their errors.

Every verdict but that on a rank's own tokens comes from numbers that all ranks have, so all reach
it. The Triton and C++ kernels find the same faults, and the host then comes here for the cause.
"""

import ctypes
from collections.abc import Iterable, Iterator
from typing import NoReturn

import torch
from torch import Tensor

from shardloss._buffer.fields import ENTRY, FAULTS, FINGERPRINT_SIZE, NOTES, RECORD, SUPPORT_TAIL
from shardloss._buffer.plan import REFUSED_FIT, Plan
from shardloss._buffer.tensors import Targets
from shardloss._checks import facts, faults
from shardloss._checks.buffer import bad_ids, bad_tokens, entries_of, records_of
from shardloss._checks.faults import ROUNDING, Fault
from shardloss._checks.ledger import DIGESTS

Findings = Iterator[tuple[Fault, Tensor]]  # with their flags, causes before their symptoms
_LONGEST_ASSERT = 254


def _differing_facts(header: Tensor) -> Tensor:
    values = header[:, ENTRY.facts : ENTRY.notes]
    most = values.amax(0)
    slack = most * ROUNDING
    slack[: facts.FIRST_ROUNDED].zero_()
    return most - values.masked_fill(values == facts.ANY, torch.inf).amin(0) > slack


def _bad_shards(header: Tensor, world: int) -> Tensor:
    """`header` may hold several replicas of `world` ranks each."""
    start, width, vocab_size = header[:, : ENTRY.facts].long().view(-1, world, 1, 3).unbind(3)
    end = start + width
    shared = torch.minimum(end, end.mT) - torch.maximum(start, start.mT)
    # Each shard meets itself in `width` classes, and must meet no other.
    overlaps = shared.clamp(min=0).sum(2, keepdim=True) != width
    return overlaps | (vocab_size != width.sum(1, keepdim=True))


def _note_findings(notes: Tensor) -> Findings:
    """Compare the notes of every two ranks that have any, as `[ranks, ranks, sections]`."""
    notes = notes.unflatten(1, (-1, NOTES.size))
    passes = notes[..., NOTES.passes]
    have_notes = passes * passes[:, None] > 0
    same_calls = (notes[..., DIGESTS] == notes[:, None, :, DIGESTS]).all(3)
    yield faults.OTHER_CALLS, have_notes & (passes == passes[:, None]) & ~same_calls
    norm = notes[..., NOTES.squares, None].sqrt()  # NaN where it overflowed, which passes
    values = torch.cat([norm, notes[..., NOTES.projections :]], 2)
    size = torch.maximum(values.abs(), norm)
    size = torch.maximum(size, size[:, None])
    differ = (values - values[:, None]).abs() > faults.UPSTREAM_SPREAD * size
    usable = have_notes & same_calls & (size[..., 0] > faults.SMALLEST_NORM)
    yield faults.OTHER_UPSTREAM, usable & differ.any(3)


def _fingerprints_differ(rows: Tensor, at: int, world: int) -> Tensor:
    digits, squares = rows[:, at : at + FINGERPRINT_SIZE].long().split(3, dim=1)
    return digits.square().sum(1) != world * squares[:, 0]


def findings(buffer: Tensor, targets: Targets, plan: Plan) -> Findings:
    """Yield the faults that any kind of call can have."""
    header = entries_of(buffer, plan)
    rows = records_of(buffer, plan)
    yield faults.MISFIT, header[:, ENTRY.vocab_size] == REFUSED_FIT
    yield faults.BAD_SHARDS, _bad_shards(header, plan.world)
    yield from zip(faults.DISAGREEMENTS, _differing_facts(header), strict=True)
    yield from _note_findings(header[:, ENTRY.notes :])
    bad_target, bad_temperature = bad_tokens(targets, plan)
    yield faults.BAD_TARGET, bad_target
    yield faults.BAD_TEMPERATURE, bad_temperature
    yield faults.TARGETS_DIFFER, _fingerprints_differ(rows, RECORD.digits, plan.world)
    mean, square = (rows[:, at] / plan.world for at in (RECORD.factor, RECORD.factor_squared))
    # The slack grows with the roundings in the two sums.
    slack = faults.FACTOR_SPREAD**2 + square * plan.world * ROUNDING
    yield faults.FACTORS_DIFFER, square - mean.square() > slack


def id_findings(buffer: Tensor, ids: Tensor, plan: Plan) -> Findings:
    yield faults.BAD_ID, bad_ids(ids, plan).reshape(-1, ids.shape[-1]).any(1)
    yield faults.IDS_DIFFER, _fingerprints_differ(records_of(buffer, plan), plan.tail, plan.world)


def support_findings(buffer: Tensor, plan: Plan) -> Findings:
    tails = records_of(buffer, plan)[:, plan.support_tail :]
    yield faults.BAD_OFFSETS, tails[:, SUPPORT_TAIL.bad_offsets] != 0
    yield faults.BAD_SUPPORT, tails[:, SUPPORT_TAIL.bad_id] != 0
    yield faults.EMPTY_SUPPORT, tails[:, SUPPORT_TAIL.empty] != 0
    yield faults.SUPPORTS_DIFFER, _fingerprints_differ(tails, 0, plan.world)


def _assert_on_device(condition: Tensor, text: str) -> None:
    """CUDA refuses a longer text even if the condition holds, so the last sentences may go."""
    if len(text) > _LONGEST_ASSERT:
        text = text[:_LONGEST_ASSERT].rsplit(". ", 1)[0]
    torch._assert_async(condition, text)


def count_faults(found: Iterable[tuple[Fault, Tensor]]) -> Tensor:
    """Count the faults that are flagged. Off the CPU, each is also a device-side assert."""
    flags = {fault.text: flagged.any() for fault, flagged in found}
    for text, flag in flags.items():
        if not flag.is_cpu:
            _assert_on_device(~flag, text)
    return torch.stack(list(flags.values())).sum()


def counted(buffer: Tensor) -> bool:
    """Return whether the kernels have counted a fault. It waits for any device."""
    if buffer.is_cpu and buffer.dtype is torch.float32:  # indexing would take ten times as long
        return bool(ctypes.c_float.from_address(buffer.data_ptr() + 4 * FAULTS))
    return bool(buffer[FAULTS].item())


def require(condition: Tensor, text: str, error: type[Exception] = ValueError) -> None:
    """Raise on a CPU. Elsewhere the device asserts, so that the host need not wait for it."""
    if not condition.is_cpu:
        _assert_on_device(condition, f"shardloss: {text}")
    elif not condition:
        raise error(text)


def rank_name(index: int, world: int, count: int) -> str:
    """Name one of `count` ranks, of which each `world` are a replica."""
    return f"rank {index % world}" + f" of replica {index // world}" * (count > world)


def disagreement(header: Tensor, world: int) -> str:
    """Return a sentence on the first fact in which the entries differ, or an empty one."""
    for index in _differing_facts(header).nonzero().flatten().tolist():
        fact = facts.TABLE[index]
        values = header[:, ENTRY.facts + index]
        ends = values.argmax(), values.masked_fill(values == facts.ANY, torch.inf).argmin()
        shown = " and ".join(
            f"{fact.decode(float(values[at]))} on {rank_name(at, world, len(header))}"
            for at in sorted(map(int, ends))
        )
        return faults.DISAGREEMENTS[index].text + f". It is {shown}" * (fact.values != ())
    return ""


def _header_error(fault: Fault, header: Tensor, world: int) -> Exception:
    shards = "; ".join(
        f"{rank_name(index, world, len(header))} has {width} classes "
        + ("and refused its arguments" if size < 0 else f"from {start} of {size}")
        for index, (start, width, size) in enumerate(header[:, : ENTRY.facts].long().tolist())
    )
    values = {"shards": shards, "disagreement": disagreement(header, world)}
    return fault.error(fault.on_host.format(text=fault.text, **values))


def judge_entries(header: Tensor, world: int) -> None:
    """Raise unless the entries, which lie on the host and have no notes, fit together."""
    if _bad_shards(header, world).any():
        raise _header_error(faults.BAD_SHARDS, header, world)
    if text := disagreement(header, world):
        raise ValueError(text)


def token_error(
    fault: Fault, plan: Plan, token: object, target: int, temperature: float | None
) -> Exception:
    message = fault.on_host.format(
        text=fault.text,
        token=token,
        target=target,
        temperature=temperature,
        rank=plan.rank,
        last_class=plan.classes - 1,
        ignore_index=plan.options.ignore_index,
        coldest=plan.scale / faults.LARGEST_SCALE,
        if_alone=". If the logits are a shard, pass their group" * (plan.world == 1),
        if_tempered=" (or one has a bad temperature)" * (temperature is not None),
    )
    return fault.error(message)


def raise_fault(
    message: Tensor,
    plan: Plan,
    targets: Targets,
    ids: Tensor | None = None,
    first_token: int = 0,
    positions: Tensor | None = None,
) -> NoReturn:
    """Raise this rank's refusal, or the first fault in a summed `message` that has one.

    Its rows start at `first_token`, and `positions` maps those to the caller's tokens.
    """
    if plan.refusal:
        raise ValueError(plan.refusal)
    buffer = message[: plan.buffer_size(targets.target.numel())]
    found = list(findings(buffer, targets, plan))
    if ids is not None:
        found += id_findings(buffer, ids, plan)
    if plan.options.has_support:
        found += support_findings(buffer, plan)
    for fault, flags in found:
        if not flags.any():
            continue
        if "{token}" not in fault.on_host:
            raise _header_error(fault, entries_of(buffer, plan), plan.world)
        row = int(flags.nonzero()[0])
        token = first_token + row if positions is None else int(positions[first_token + row])
        target, _, temperature = targets
        target = target.flatten()[row]
        if fault is faults.BAD_ID and ids is not None:
            target = ids[bad_ids(ids, plan)][0]
        got = None if temperature is None else float(temperature.flatten()[row])
        raise token_error(fault, plan, token, int(target), got)
    # The samples lie past the buffer, and kernels round the factors in their own way.
    fault = faults.INPUTS_DIFFER if len(message) > len(buffer) else faults.FACTORS_DIFFER
    raise ValueError(fault.text)

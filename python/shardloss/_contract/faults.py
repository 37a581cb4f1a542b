"""Mistakes that only the all-reduce can reveal: how they are found and reported.

Every verdict but that on a rank's own tokens comes from summed numbers, so all ranks reach it.
"""

import ctypes
import re
from collections.abc import Iterator
from itertools import chain
from typing import NoReturn

import torch
from torch import Tensor

from shardloss._contract import ledger
from shardloss._contract.fields import (
    AGREED_NAMES,
    ANY,
    ENTRY,
    FAULTS,
    FINGERPRINT_SIZE,
    NO_CLASS,
    NOTES,
    RECORD,
)
from shardloss._contract.options import as_keywords
from shardloss._contract.plan import REFUSED_HEAD, REFUSED_SHARD, REFUSED_TEACHER, Plan
from shardloss._contract.tensors import Targets

Findings = Iterator[tuple[str, Tensor]]

ROUNDING = 2.0**-21  # between numbers that ranks worked out in different ways
FACTOR_SPREAD = 0.01  # in log2: passes a temperature or class weight that was rounded to bfloat16
SMALLEST_FACTOR = 2.0**-100
LARGEST_SCALE = 2.0**123  # over a token's temperature; the kernels' factors must not overflow
# The mean over a sample of hidden states of each element's variance between the ranks, relative to
# its square plus the typical one. Two ranks pass until they differ by about a tenth.
SAMPLE_VARIANCE = 2.0**-8
DIGEST_FACTORS = (0x2545F491, 0x61C88647, 0x5BD1E995)  # odd, and with no pattern in their bits

_OWN_TOKENS = ". If each rank of a head has its own batch, as under FSDP, pass data_parallel"
_SKIPPED = "the tokens that they skip: they hold different targets, or skip_ignored" + _OWN_TOKENS
_SUBJECTS = {
    "head_tokens": "the number of tokens, and so the head's chunks" + _OWN_TOKENS,
    "skipped_low": _SKIPPED,
    "skipped_high": _SKIPPED,
    "objective": "the head's function or reduction, which scales the input's summed gradient",
    "checkpoint": "whether the head runs under activation checkpointing",
    "divergence": "divergence or beta, which must be 0 on all, 1 on all, or between on all",
    "chunk": "the head's chunks: check chunk_size and vocab_size",
    "parts": "the number of tokens",
    "extra_sums": "label_smoothing, entropy, argmax or invariant",
    "classes": "valid_vocab_size",
    "input_grad": "whether and when the head's input gets a summed gradient (requires_grad, "
    "no_grad, reduce_input_grad, z_loss in float16)",
    "input_dtype": "the head's dtype",
    "logits_dtype": "logits_dtype",
    "hidden_size": "the head's hidden size",
    "tanh_scale": "logit_scale or softcap",
    "scale": "logit_scale, softcap, temperature or hard_weight",
    "scale_per_token": "logit_scale or softcap",
    "label_smoothing": "label_smoothing",
    "z_loss": "z_loss",
    "ids": "the number of ids per token",
    "k": "k",
    "soft_scale": "temperature, logit_scale or softcap",
    "teacher_scale": "teacher_logit_scale or teacher_softcap",
    "teacher_tanh_scale": "teacher_logit_scale or teacher_softcap",
    "beta": "beta",
    "soft_weight": "soft_weight",
    "hard_weight": "hard_weight",
}
# A device-side assert carries fixed text.
DISAGREEMENTS = tuple(f"shardloss: the ranks differ in {_SUBJECTS[n]}" for n in AGREED_NAMES)
BAD_SHARDS = "shardloss: the shards do not tile the vocabulary; check vocab_size and vocab_start"
BAD_HEAD = "shardloss: a rank's linear_weight or linear_bias, or the teacher's, does not fit"
BAD_TEACHER = "shardloss: on a rank, the teacher's shard does not line up with the student's"
BAD_TARGET = "shardloss: a target is out of range and is not ignore_index"
BAD_TEMPERATURE = "shardloss: a temperature is not positive and finite, or too small for float32"
TARGETS_DIFFER = "shardloss: the ranks of the group hold different targets" + _OWN_TOKENS
BAD_ID = "shardloss: one of a token's targets is out of range and is not ignore_index"
IDS_DIFFER = "shardloss: the ranks of the group hold different targets, past a token's first id"
FACTORS_DIFFER = "shardloss: the ranks differ in a token's temperature or class weight"
INPUTS_DIFFER = (
    "shardloss: the ranks of the group hold different hidden states in the head's input or "
    "teacher_input, or ignore different tokens. Tensor-parallel ranks need the same batch, and the "
    "same seed for dropout" + _OWN_TOKENS
)


def entries(buffer: Tensor, plan: Plan) -> Tensor:
    return buffer[plan.fields.header : plan.records].view(-1, ENTRY.size)


def records(buffer: Tensor, plan: Plan) -> Tensor:
    return buffer[plan.records :].view(-1, plan.record_size)


def scales(targets: Targets, plan: Plan, dtype: torch.dtype) -> Tensor:
    scale = torch.full_like(targets.target, plan.scale, dtype=dtype)
    return (scale if targets.temperature is None else scale / targets.temperature).flatten()


def target_weights(targets: Targets, plan: Plan, dtype: torch.dtype) -> Tensor:
    target = targets.target.flatten()
    if targets.weight is None or not plan.classes:
        return torch.ones_like(target, dtype=dtype)
    return targets.weight[target.clamp(0, plan.classes - 1)]


def bad_tokens(targets: Targets, plan: Plan) -> tuple[Tensor, Tensor]:
    """Which rows have a bad target, and which a bad temperature."""
    target, _, temperature = targets
    counted = target != plan.options.ignore_index
    usable = counted
    if temperature is not None:
        usable = (temperature.double() > plan.scale / LARGEST_SCALE) & temperature.isfinite()
    outside = (target < 0) | (target >= plan.classes)
    return (counted & outside).flatten(), (counted & ~usable).flatten()


def fingerprint(code: Tensor) -> Tensor:
    """Of 24-bit numbers. The ranks' summed bytes have no variance only if all wrote the same."""
    digits = torch.stack([(code >> shift & 255) - 128 for shift in (0, 8, 16)], dim=1)
    return torch.cat([digits, digits.square().sum(1, keepdim=True)], dim=1)


def fingerprints_differ(rows: Tensor, at: int, world: int) -> Tensor:
    digits, squares = rows[:, at : at + FINGERPRINT_SIZE].long().split(3, dim=1)
    return digits.square().sum(1) != world * squares[:, 0]


def bad_ids(ids: Tensor, plan: Plan) -> Tensor:
    return (ids != plan.options.ignore_index) & ((ids < 0) | (ids >= plan.classes))


def hashed(ids: Tensor, places: Tensor | int, plan: Plan) -> Tensor:
    """32 bits for each id and its place."""
    code = torch.where(ids == plan.options.ignore_index, 0, ids + 1)
    code = code.masked_fill(bad_ids(ids, plan), NO_CLASS)
    (of_id, of_place, mixing), word = DIGEST_FACTORS, 2**32 - 1
    mixed = code * of_id + places * of_place & word
    mixed = (mixed ^ mixed >> 15) * mixing & word
    return mixed ^ mixed >> 13


def digest(ids: Tensor, plan: Plan) -> Tensor:
    """24 bits for each row of `[rows, K]`."""
    return hashed(ids, torch.arange(ids.shape[1], device=ids.device), plan).sum(1) & NO_CLASS


def new_buffer(
    targets: Targets, plan: Plan, dtype: torch.dtype, own: ledger.Ledger | None = None
) -> Tensor:
    """Zeros, but for this rank's entry and what each record holds for the checks."""
    target = targets.target.flatten()
    buffer = target.new_zeros(plan.buffer_size(target.shape[0]), dtype=dtype)
    entry = entries(buffer, plan)[plan.rank]
    for place, number in zip(entry[: ENTRY.notes], plan.entry, strict=True):
        place.fill_(number)  # a copy from the host would wait for the device
    if own is not None:
        notes, is_finite = (
            entry[ENTRY.notes :].copy_(own.take()),
            own.notes[NOTES.squares].isfinite(),
        )
        notes[NOTES.squares :].masked_fill_(~is_finite, -1)
        own.notes.zero_()
    counted = target != plan.options.ignore_index
    invalid = torch.logical_or(*bad_tokens(targets, plan))
    code = torch.where(counted, target + 1, 0).masked_fill(invalid, NO_CLASS)
    factor = scales(targets, plan, dtype) * target_weights(targets, plan, dtype)
    factor = torch.where(counted & ~invalid, factor.abs().clamp(min=SMALLEST_FACTOR).log2(), 0)
    rows = records(buffer, plan)
    rows[:, RECORD.digits : RECORD.digits + FINGERPRINT_SIZE] = fingerprint(code)
    rows[:, RECORD.factor] = factor
    rows[:, RECORD.factor_squared] = factor.square()
    return buffer


def findings(buffer: Tensor, targets: Targets, plan: Plan) -> Findings:
    """Each fault's text and flags, causes before their symptoms."""
    header, rows = entries(buffer, plan), records(buffer, plan)
    start, width = header[:, ENTRY.start].long(), header[:, ENTRY.width].long()
    yield BAD_HEAD, header[:, ENTRY.vocab_size] == REFUSED_HEAD
    yield BAD_TEACHER, header[:, ENTRY.vocab_size] == REFUSED_TEACHER
    end = start + width
    shared = torch.minimum(end, end[:, None]) - torch.maximum(start, start[:, None])
    # Each shard meets itself in `width` classes, and must meet no other.
    overlaps = shared.clamp(min=0).sum(1) != width
    yield BAD_SHARDS, overlaps | (header[:, ENTRY.vocab_size].long() != width.sum())

    values = header[:, ENTRY.agreed : ENTRY.notes]
    most, least = values.amax(0), values.masked_fill(values == ANY, torch.inf).amin(0)
    slack = most * ROUNDING
    slack[: ENTRY.rounded - ENTRY.agreed].zero_()
    yield from zip(DISAGREEMENTS, most - least > slack, strict=True)
    yield from ledger.findings(header[:, ENTRY.notes :])

    yield from zip((BAD_TARGET, BAD_TEMPERATURE), bad_tokens(targets, plan), strict=True)
    yield TARGETS_DIFFER, fingerprints_differ(rows, RECORD.digits, plan.world)
    mean, square = (rows[:, at] / plan.world for at in (RECORD.factor, RECORD.factor_squared))
    # The slack grows with the roundings in the two sums.
    slack = FACTOR_SPREAD**2 + square * plan.world * ROUNDING
    yield FACTORS_DIFFER, square - mean.square() > slack


def id_findings(buffer: Tensor, ids: Tensor, plan: Plan) -> Findings:
    yield BAD_ID, bad_ids(ids, plan).reshape(-1, ids.shape[-1]).any(1)
    yield IDS_DIFFER, fingerprints_differ(records(buffer, plan), plan.tail, plan.world)


def count_faults(found: Findings) -> Tensor:
    """Off the CPU, a fault is also a device-side assert."""
    flags = [(text, each.any()) for text, each in found]
    for text, flag in flags:
        if not flag.is_cpu:
            torch._assert_async(~flag, text)
    return torch.stack([flag for _, flag in flags]).sum()


def counted(buffer: Tensor) -> bool:
    """Return whether the kernels have counted a fault. It waits for any device."""
    if buffer.is_cpu and buffer.dtype is torch.float32:  # indexing would take ten times as long
        return bool(ctypes.c_float.from_address(buffer.data_ptr() + 4 * FAULTS))
    return bool(buffer[FAULTS].item())


def token_name(row: int, first_token: int, positions: Tensor | None) -> str:
    """The rows start at `first_token`, and `positions` maps those to the caller's tokens."""
    return str(first_token + row if positions is None else int(positions[first_token + row]))


def raise_fault(
    buffer: Tensor,
    targets: Targets,
    ids: Tensor | None,
    plan: Plan,
    first_token: int,
    positions: Tensor | None,
) -> NoReturn:
    """Names the cause of a refusal, or of a fault that the merge counted."""
    if plan.refusal:
        raise ValueError(plan.refusal)
    size = plan.buffer_size(targets.target.numel())
    of_ids = () if ids is None else id_findings(buffer[:size], ids, plan)
    found = (
        each for each in chain(findings(buffer[:size], targets, plan), of_ids) if each[1].any()
    )
    # The samples lie past the buffer, and kernels round the factors in their own way.
    text, flags = next(found, (INPUTS_DIFFER if len(buffer) > size else FACTORS_DIFFER, None))
    header = entries(buffer, plan)
    if text == BAD_SHARDS:
        shards = "; ".join(
            f"rank {rank} has {width} classes "
            + ("and refused its arguments" if size == REFUSED_SHARD else f"from {start} of {size}")
            for rank, (start, width, size) in enumerate(header[:, : ENTRY.agreed].long().tolist())
        )
        raise ValueError(
            f"the shards do not tile the vocabulary ({shards}). Pass vocab_size for uneven "
            "shards, and vocab_start too if the split is not torch.chunk's"
        )
    if text in DISAGREEMENTS:
        named = set(re.findall(r"\w+", text)) - {"reduction", "ids", "data_parallel"}
        own = [f"{n}={value}" for n, value in as_keywords(plan.options).items() if n in named]
        given = f" Rank {plan.rank} has {', '.join(own)}." if own else ""
        advice = "" if text.endswith(_OWN_TOKENS) else " Make the same call on every rank"
        raise ValueError(f"{text}.{given}{advice}")
    if text in (BAD_HEAD, BAD_TEACHER, ledger.OTHER_CALLS, ledger.OTHER_UPSTREAM) or flags is None:
        raise ValueError(text)
    row = int(flags.nonzero()[0])
    token, target = token_name(row, first_token, positions), int(targets.target.flatten()[row])
    if text == BAD_ID and ids is not None:
        target = int(ids[bad_ids(ids, plan)][0])
    if text in (BAD_TARGET, BAD_ID):
        raise IndexError(
            f"target {target} (token {token}) is out of range: it must be from 0 to "
            f"{plan.classes - 1}, or ignore_index={plan.options.ignore_index}"
            + (". If the logits are a shard, pass their group" if plan.world == 1 else "")
        )
    if text == BAD_TEMPERATURE and targets.temperature is not None:
        got = float(targets.temperature.flatten()[row])
        raise ValueError(
            f"temperature must be positive and finite, and above {plan.scale / LARGEST_SCALE:.1e}, "
            f"got {got} for token {token}"
        )
    if text in (FACTORS_DIFFER, IDS_DIFFER):
        raise ValueError(f"{text}, first at token {token}. Give every rank the same values")
    also = "" if targets.temperature is None else " (or one has a bad temperature)"
    raise ValueError(
        f"the ranks of the group hold different targets{also}: token {token} has target {target} "
        f"on rank {plan.rank}, but not on all. Give every rank the same global class indices"
        + _OWN_TOKENS
    )


def require(condition: Tensor, text: str, error: type[Exception] = ValueError) -> None:
    """Raises on a CPU. Elsewhere the device asserts, so that the host need not wait for it."""
    if not condition.is_cpu:
        torch._assert_async(condition, f"shardloss: {text}")
    elif not condition:
        raise error(text)

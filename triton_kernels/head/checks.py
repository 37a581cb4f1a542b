"""What ranks compare in a head's first all-reduce, beyond what they do for any loss."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer import fields
from shardloss._checks import faults

from ..arguments import KernelParams, Prepared, Variant
from ..formulas import INFINITY
from ..launch import Int64
from ..reports import fail_if, is_first_to_report

SAMPLES = tl.constexpr(fields.SAMPLES)
SAMPLE_STEP = tl.constexpr(fields.SAMPLE_STEP)
FACTS = tl.constexpr(fields.ENTRY.notes - fields.ENTRY.facts)
SAMPLE_VARIANCE = tl.constexpr(faults.SAMPLE_VARIANCE)
INPUTS_DIFFER = tl.constexpr(faults.INPUTS_DIFFER.text)


class States(NamedTuple):
    """`[tokens, hidden]`. A hidden size of 0 marks absent states."""

    pointer: Tensor
    hidden: Int64
    row_stride: Int64
    stride: Int64


class Message(NamedTuple):
    pointer: Tensor
    samples: Int64  # where they start


class SampledTokens(NamedTuple):
    target: Tensor
    size: Int64


@triton.jit
def _sampled_tokens(tokens: SampledTokens, ignore_index: tl.tensor) -> tl.tensor:
    """The first counted token of each stripe of the batch, or else the first of all."""
    lane = tl.arange(0, SAMPLES).to(tl.int64)
    count = tokens.size
    first = lane * count // SAMPLES
    end = tl.minimum(tl.maximum((lane + 1) * count // SAMPLES, first + 1), count)
    found = tl.zeros_like(first) + count
    for offset in range(0, count // SAMPLES + 1, 16):
        token = first[:, None] + offset + tl.arange(0, 16)[None, :]
        wanted = (token < end[:, None]) & (found[:, None] == count)
        counted = wanted & (tl.load(tokens.target + token, wanted, 0) != ignore_index)
        found = tl.minimum(found, tl.min(tl.where(counted, token, count), 1))
    return tl.where(found < count, found, tl.min(found))


@triton.jit
def _store_sample(sample: tl.tensor, states: States, token: tl.tensor, count: tl.tensor) -> None:
    lane = tl.arange(0, SAMPLES)
    channel = (lane * SAMPLE_STEP % 65536).to(tl.int64) * states.hidden >> 16
    source = states.pointer + token * states.row_stride + channel * states.stride
    values = tl.load(source, (token < count) & (channel < states.hidden), 0.0).to(tl.float32)
    tl.store(sample + lane, values, channel < states.hidden)
    tl.store(sample + SAMPLES + lane, values * values, channel < states.hidden)


@triton.jit
def write_head_checks_kernel(
    message: Message,
    facts: tl.tuple,
    student: States,
    teacher: States,
    tokens: SampledTokens,
    config: KernelParams,
    V: tl.constexpr,
) -> None:
    entry = message.pointer + V.fields.header + config.rank * V.fields.entry.size
    for index in tl.static_range(FACTS):
        tl.store(entry + V.fields.entry.facts + index, facts[index])
    token = _sampled_tokens(tokens, config.ignore_index)
    samples = message.pointer + message.samples
    _store_sample(samples, student, token, tokens.size)
    _store_sample(samples + 2 * SAMPLES, teacher, token, tokens.size)


@triton.jit
def _differ(sample: tl.tensor, world: tl.tensor) -> tl.tensor:
    lane = tl.arange(0, SAMPLES)
    mean = tl.load(sample + lane) / world
    square = tl.load(sample + SAMPLES + lane) / world
    usable = (square > 0) & (square < INFINITY)
    count = tl.sum(usable.to(tl.int32))
    square = tl.where(usable, square, INFINITY)
    at_most = tl.sum((square[None, :] <= square[:, None]).to(tl.int32), 1)
    median = tl.min(tl.where(2 * at_most >= count, square, INFINITY))
    variance = tl.where(usable, (square - mean * mean) / (square + median + 1e-30), 0.0)
    return tl.sum(variance) > count * SAMPLE_VARIANCE


# Triton drops device_assert unless `debug` is set.
@triton.jit(debug=True)
def compare_inputs_kernel(message: Message, config: KernelParams, V: tl.constexpr) -> None:
    samples = message.pointer + message.samples
    differ = _differ(samples, config.world) | _differ(samples + 2 * SAMPLES, config.world)
    if differ:  # noqa: SIM102
        if is_first_to_report(message.pointer, V):
            fail_if(config.world > 1, INPUTS_DIFFER)


def _message(message: Tensor) -> Message:
    return Message(message, message.shape[0] - 4 * fields.SAMPLES)


def write_head_checks(
    call: Prepared,
    message: Tensor,
    facts: tuple[float, ...],
    inputs: Sequence[Tensor],
    target: Tensor,
) -> None:
    states = [States(each, each.shape[1], *each.stride()) for each in inputs]
    student, teacher, *_ = *states, *[States(message, 0, 0, 0)] * 2
    variant = Variant(call.plan.fields, dtypes=f"{student.pointer.dtype} {teacher.pointer.dtype}")
    tokens = SampledTokens(target, target.numel())
    launch = call.launcher(write_head_checks_kernel, variant)
    launch.run((1, 1, 1), _message(message), facts, student, teacher, tokens, call.params)


def compare_inputs(call: Prepared, message: Tensor) -> None:
    options = {"sanitize_overflow": False, "enable_fp_fusion": False}
    launch = call.launcher(compare_inputs_kernel, Variant(call.plan.fields), **options)
    launch.run((1, 1, 1), _message(message), call.params)

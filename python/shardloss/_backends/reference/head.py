"""A head's small kernels. Its first message is the buffer, padded with zeros."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardloss._backends.reference.blocks import step_for
from shardloss._backends.reference.rows import RowKernels
from shardloss._buffer.fields import ENTRY, FAULTS, SAMPLE_STEP, SAMPLES
from shardloss._checks import faults, judge
from shardloss._checks.buffer import entries_of, fill


def _samples(message: Tensor) -> Tensor:
    """Return the samples of the input and of a teacher's: elements, and their squares."""
    return message[-4 * SAMPLES :].view(2, 2, SAMPLES)


def _sampled_tokens(counted: Tensor) -> Tensor:
    """Return the first counted token of each stripe of the batch, or else the first of all."""
    count = len(counted)
    running = counted.cumsum(0)
    edges = torch.arange(SAMPLES + 1, device=counted.device) * count // SAMPLES
    first = edges[:-1]
    end = torch.maximum(edges[1:], first + 1)
    found = torch.searchsorted(running, running[first] - counted[first].long() + 1)
    return torch.where(found < end, found, found.min()).clamp(max=count - 1)


def write_head_checks(
    kernels: RowKernels,
    message: Tensor,
    facts: tuple[float, ...],
    inputs: Sequence[Tensor],
    target: Tensor,
) -> None:
    """Write the encoded facts, and samples of any `inputs`, which are `[tokens, hidden]`."""
    fill(entries_of(message, kernels.plan)[kernels.plan.rank, ENTRY.facts :], facts)
    if not (inputs and target.numel()):
        return
    counted = kernels._counted(target.flatten())
    tokens = _sampled_tokens(counted)
    places = torch.arange(SAMPLES, device=target.device) * SAMPLE_STEP % 2**16
    for (values, squares), input in zip(_samples(message), inputs, strict=False):
        if input.numel():
            values.copy_(input[tokens, places * input.shape[1] >> 16])
            torch.square(values.masked_fill_(~counted[tokens], 0), out=squares)


def compare_inputs(kernels: RowKernels, message: Tensor) -> None:
    """Count a fault if the summed samples show different states. NaN and overflow pass."""
    mean, square = (_samples(message) / kernels.plan.world).unbind(1)
    usable = (square > 0) & square.isfinite()
    typical = square.masked_fill(~usable, torch.nan).nanmedian(1, keepdim=True).values
    variance = (square - mean.square()) / (square + typical + 1e-30)
    differ = variance.where(usable, 0).sum(1) > usable.sum(1) * faults.SAMPLE_VARIANCE
    message[FAULTS] += judge.count_faults([(faults.INPUTS_DIFFER, differ)])


def round_sum(
    kernels: RowKernels, out: Tensor, pieces: Sequence[Tensor], factor: Tensor | None
) -> None:
    """Set `out = cat(pieces, 1) * factor`, rounded once. A 0 stays 0 whatever the factor.

    `factor` is a scalar, or has a number for each row. The first piece lies in the contiguous
    `out`'s own rows, and a lone piece is `out`.
    """
    if len(pieces) == 1 and out.is_cpu and (factor is None or factor.dim() == 0):
        number = 1 if factor is None else factor.item()
        if math.isfinite(number):
            if number != 1:
                out.mul_(number)
            return
    step = step_for(*out.shape)
    for first in range(0, len(out), step):
        rows = slice(first, first + step)
        sums = torch.cat([piece[rows] for piece in pieces], 1)
        sums = sums.to(torch.promote_types(out.dtype, torch.float32))
        if factor is not None:
            of_rows = factor[rows, None] if factor.dim() else factor
            sums = sums.mul(of_rows).masked_fill_(sums == 0, 0)
        out[rows] = sums

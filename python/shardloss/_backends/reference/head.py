"""The head's small kernels in plain PyTorch. On a CPU they are fast enough."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardloss._backends.reference.rows import Rows
from shardloss._buffer.fields import ENTRY, FAULTS, SAMPLE_STEP, SAMPLES
from shardloss._checks import faults, judge
from shardloss._checks.buffer import entries_of, fill


def _samples(message: Tensor) -> Tensor:
    """Of the input and of a teacher's: the elements, and their squares."""
    return message[-4 * SAMPLES :].view(2, 2, SAMPLES)


def _sampled_tokens(counted: Tensor) -> Tensor:
    """The first counted token of each stripe of the batch, or else the first of all."""
    count, running = len(counted), counted.cumsum(0)
    edges = torch.arange(SAMPLES + 1, device=counted.device) * count // SAMPLES
    first, end = edges[:-1], torch.maximum(edges[1:], edges[:-1] + 1)
    found = torch.searchsorted(running, running[first] - counted[first].long() + 1)
    return torch.where(found < end, found, found.min()).clamp(max=count - 1)


class HeadKernels(Rows):
    def write_head_checks(
        self, message: Tensor, facts: tuple[float, ...], inputs: Sequence[Tensor], target: Tensor
    ) -> None:
        fill(entries_of(message, self.plan)[self.plan.rank, ENTRY.facts :], facts)
        if not (inputs and target.numel()):
            return
        counted = target.flatten() != self.plan.options.ignore_index
        tokens = _sampled_tokens(counted)
        places = torch.arange(SAMPLES, device=target.device) * SAMPLE_STEP % 2**16
        for (values, squares), input in zip(_samples(message), inputs, strict=False):
            if input.numel():
                values.copy_(input[tokens, places * input.shape[1] >> 16])
                torch.square(values.masked_fill_(~counted[tokens], 0), out=squares)

    def compare_inputs(self, message: Tensor) -> None:
        mean, square = (_samples(message) / self.plan.world).unbind(1)
        usable = (square > 0) & square.isfinite()
        typical = square.masked_fill(~usable, torch.nan).nanmedian(1, keepdim=True).values
        variance = (square - mean.square()) / (square + typical + 1e-30)
        differ = torch.where(usable, variance, 0).sum(1) > usable.sum(1) * faults.SAMPLE_VARIANCE
        message[FAULTS] += judge.count_faults([(faults.INPUTS_DIFFER, differ)])

    def round_sum(self, out: Tensor, pieces: Sequence[Tensor], factor: Tensor | None) -> None:
        if len(pieces) == 1 and out.is_cpu and (factor is None or factor.dim() == 0):
            number = 1 if factor is None else factor.item()
            if math.isfinite(number):
                if number != 1:
                    out.mul_(number)
                return
        step = -(-len(out) // 64) or 1  # which bounds the temporaries
        for first in range(0, len(out), step):
            rows = slice(first, first + step)
            block = torch.cat([piece[rows] for piece in pieces], 1)
            block = block.to(torch.promote_types(out.dtype, torch.float32))
            if factor is not None:
                of_rows = factor[rows, None] if factor.dim() else factor
                block = block.mul(of_rows).masked_fill_(block == 0, 0)
            out[rows] = block

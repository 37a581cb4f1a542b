"""A head's small kernels. Its first message is the buffer, padded with zeros.

`shardloss._head.fp8` has the method of those for FP8.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardloss._backends.reference.blocks import step_for
from shardloss._backends.reference.rows import RowKernels
from shardloss._buffer.fields import ENTRY, FAULTS, NO_CLASS, SAMPLE_STEP, SAMPLES
from shardloss._buffer.tensors import (
    E5M2_SHRINKING,
    EXACT_ENTRIES,
    NEGLIGIBLE_ENTRY,
    SplitGradient,
    Targets,
    Upstream,
)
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


def _rounded(tail: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tail in e5m2, and each row's scale. A bias in a row would add up over its classes.

    The scale is the least at which the row fits, and its median is 1.5 times a power of two.
    Entries that are nearly all alike then round up as often as down, or not at all.
    """
    largest = tail.abs().amax(1, keepdim=True)
    typical = tail.nanmedian(1, keepdim=True).values.abs()
    least = (largest / torch.finfo(torch.float8_e5m2).max).clamp(min=torch.finfo(tail.dtype).tiny)
    mantissa = (typical / 1.5).frexp().mantissa.clamp(min=0.5)
    scales = mantissa * (least / mantissa).log2().ceil().exp2()
    gains = torch.where(largest > 2 * typical, E5M2_SHRINKING, 1.0)
    return (tail / scales * gains).to(torch.float8_e5m2), scales[:, 0]


class HeadKernels(RowKernels):
    def write_head_checks(
        self,
        message: Tensor,
        facts: tuple[float, ...],
        inputs: Sequence[Tensor],
        target: Tensor,
    ) -> None:
        """Write the encoded facts, and samples of any `inputs`, which are `[tokens, hidden]`."""
        fill(entries_of(message, self.plan)[self.plan.rank, ENTRY.facts :], facts)
        if not (inputs and target.numel()):
            return
        counted = self._counted(target.flatten())
        tokens = _sampled_tokens(counted)
        places = torch.arange(SAMPLES, device=target.device) * SAMPLE_STEP % 2**16
        for (values, squares), input in zip(_samples(message), inputs, strict=False):
            if input.numel():
                values.copy_(input[tokens, places * input.shape[1] >> 16])
                torch.square(values.masked_fill_(~counted[tokens], 0), out=squares)

    def compare_inputs(self, message: Tensor) -> None:
        """Count a fault if the summed samples show different states. NaN and overflow pass."""
        mean, square = (_samples(message) / self.plan.world).unbind(1)
        usable = (square > 0) & square.isfinite()
        typical = square.masked_fill(~usable, torch.nan).nanmedian(1, keepdim=True).values
        variance = (square - mean.square()) / (square + typical + 1e-30)
        differ = variance.where(usable, 0).sum(1) > usable.sum(1) * faults.SAMPLE_VARIANCE
        message[FAULTS] += judge.count_faults([(faults.INPUTS_DIFFER, differ)])

    def round_sum(self, out: Tensor, pieces: Sequence[Tensor], factor: Tensor | None) -> None:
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

    def split_gradient(
        self,
        logits: Tensor,
        out: SplitGradient,
        targets: Targets,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        """Write the gradient of the valid logits. Their rows are aligned, and padded to 8."""
        rows, width = logits.shape
        grad = logits.new_empty(logits.shape, dtype=torch.float32)
        RowKernels.gradient(self, logits, grad, targets, saved, upstream)
        sizes, columns = grad.abs().topk(min(EXACT_ENTRIES, width))
        is_small = sizes <= sizes[:, :1] * NEGLIGIBLE_ENTRY
        largest = grad.gather(1, columns)
        out.columns.fill_(NO_CLASS)[:, :width] = columns.masked_fill(is_small, NO_CLASS)
        out.exact.zero_()[:, :width] = largest.masked_fill(is_small, 0)
        grad.scatter_(1, columns, largest.masked_fill(~is_small, 0))
        tail, out.scales[:] = _rounded(grad)
        out.sums[:] = grad.sum(1) / out.scales
        for layout in (out.by_token, None if out.by_class is None else out.by_class.t()):
            if layout is not None:
                layout[out.lead :].zero_()[:rows, :width] = tail

    def cast_transposed(self, out: Tensor, matrix: Tensor, centre: Tensor, factors: Tensor) -> None:
        """Set `out` to `((matrix - centre) * factors[:, None]).T`, padded with zeros."""
        rows, columns = matrix.shape
        out.zero_()[:columns, :rows] = (matrix - centre).t() * factors

    def multiply_fp8(
        self, out: Tensor, a: Tensor, b: Tensor, scales: tuple[Tensor, Tensor]
    ) -> None:
        """Multiply row-major `a` by column-major `b`, whose sizes are multiples of 16."""
        out.copy_(a.float().mm(b.float()).mul_(scales[0] * scales[1]))

"""The operands of a head's FP8 matmuls. `shardloss._head.fp8` has the method."""

import torch
from torch import Tensor

from shardloss._backends.reference.rows import RowKernels
from shardloss._buffer.fields import NO_CLASS
from shardloss._buffer.tensors import (
    E5M2_SHRINKING,
    EXACT_ENTRIES,
    NEGLIGIBLE_ENTRY,
    SplitGradient,
    Targets,
    Upstream,
)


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


def split_gradient(
    kernels: RowKernels,
    logits: Tensor,
    out: SplitGradient,
    targets: Targets,
    saved: Tensor,
    upstream: Upstream,
) -> None:
    """Write the gradient of the valid logits, whose rows are aligned and padded to 8 elements."""
    rows, width = logits.shape
    grad = logits.new_empty(logits.shape, dtype=torch.float32)
    RowKernels.gradient(kernels, logits, grad, targets, saved, upstream)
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


def cast_transposed(
    kernels: RowKernels, out: Tensor, matrix: Tensor, centre: Tensor, factors: Tensor
) -> None:
    """Set `out` to the transpose of `(matrix - centre) * factors[:, None]`, padded with zeros."""
    rows, columns = matrix.shape
    out.zero_()[:columns, :rows] = (matrix - centre).t() * factors


def multiply_fp8(
    kernels: RowKernels, out: Tensor, a: Tensor, b: Tensor, scales: tuple[Tensor, Tensor]
) -> None:
    """Multiply row-major `a` by column-major `b`, whose sizes are multiples of 16."""
    out.copy_(a.float().mm(b.float()).mul_(scales[0] * scales[1]))

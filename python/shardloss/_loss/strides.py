"""Logits of any shape and strides as the kernels' two or three dimensions, without a copy."""

from collections.abc import Sequence

import torch
from torch import Tensor

_VECTOR_BYTES = 16


def as_rows(logits: Tensor) -> Tensor | None:
    """None if the leading dimensions need more than two strides."""
    if 2 <= logits.dim() <= 3:
        return logits
    *leading, width = logits.shape
    runs = [(1, 0), (1, 0)]  # size and stride of dimensions that merge
    for size, stride in zip(leading, logits.stride(), strict=False):
        if runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size != 1:
            runs.append((size, stride))
    sizes = [size for size, _ in runs]
    return logits.view(*sizes[-2:], width) if all(n == 1 for n in sizes[:-2]) else None


def viewed(tensor: Tensor, shape: Sequence[int]) -> Tensor | None:
    try:
        return tensor.view(shape)
    except RuntimeError:
        return None


def overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def new_gradient(logits: Tensor, rows: Tensor | None) -> Tensor:
    """Rows start as far from a 16-byte boundary as the logits' do, so both move in vectors."""
    vector = _VECTOR_BYTES // logits.element_size()
    offset = int(logits.storage_offset()) % vector
    plain = offset == 0 and logits.is_contiguous()
    if plain or rows is None or rows.stride(-1) != 1 or rows.numel() == 0:
        return torch.empty_like(logits)
    rows = rows if rows.dim() == 3 else rows[None]
    outer, inner, width = rows.shape
    outer_stride, row_stride, _ = rows.stride()
    size = rows.numel()
    if torch.empty_like(rows, device="meta").stride() != rows.stride():
        row_stride = width + (row_stride - width) % vector
        outer_stride = inner * row_stride + (outer_stride - inner * row_stride) % vector
        size = outer * outer_stride
    storage = logits.new_empty(offset + size)
    return storage.as_strided(rows.shape, (outer_stride, row_stride, 1), offset).view(logits.shape)

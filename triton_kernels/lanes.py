"""Sums that each thread keeps for itself, so that a main loop needs no shuffle or barrier."""

import triton
import triton.language as tl

from .tiles import WHOLE


@triton.jit
def by_lane(x: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """`[rows, columns]` as `[rows, repeats, lanes, vector]`, the way that threads hold it."""
    repeats: tl.constexpr = max(1, x.shape[1] // (V.tile.lanes * V.tile.vector))
    return tl.reshape(x, x.shape[0], repeats, V.tile.lanes, x.shape[1] // (repeats * V.tile.lanes))


@triton.jit
def lane_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 3), 1)


@triton.jit
def lane_max(x: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(x, 3), 1)


@triton.jit
def per_element(x: tl.tensor) -> tl.tensor:
    if len(x.shape) > 0:
        x = x[:, None, :, None]
    return x


@triton.jit
def masked(x: tl.tensor, exists: tl.tensor, other: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    if KIND != WHOLE:
        x = tl.where(exists, x, other)
    return x


@triton.jit
def row_sum(x: tl.tensor) -> tl.tensor:
    """Over the lanes of `[rows, lanes]`."""
    return tl.sum(x, 1, keep_dims=True) if x.shape[0] > 1 else tl.sum(x)


@triton.jit
def row_max(x: tl.tensor) -> tl.tensor:
    return tl.max(x, 1, keep_dims=True) if x.shape[0] > 1 else tl.max(x)

"""Sums that each thread keeps for itself, so that a main loop needs no shuffle or barrier.

A product is rounded before threads add it up. Fused into the sum, it would leave each thread with
other last bits, and the result would depend on which of them stores last.
"""

import triton
import triton.language as tl

from .formulas import NO_CLASS, Sums, rebased
from .launch import INTERPRETED
from .tiles import WHOLE


@triton.jit
def by_lane(x: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """`[rows, columns]` as `[rows, repeats, lanes, vector]`, the way that threads hold it."""
    repeats: tl.constexpr = max(1, x.shape[1] // (V.tile.lanes * V.tile.vector))
    return tl.reshape(x, x.shape[0], repeats, V.tile.lanes, x.shape[1] // (repeats * V.tile.lanes))


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    """For terms that threads add up together: adding 0 rounds a product.

    Otherwise each thread would fuse its own product, unrounded, into its copy of the sum, and
    which copy is stored would depend on the threads' order.
    """
    return x + 0.0


@triton.jit
def lane_sum(x: tl.tensor) -> tl.tensor:
    if x.shape[2] == 1:  # rows that share a program have one lane, spread over threads
        x = _rounded(x)
    return tl.sum(tl.sum(x, 3), 1)


@triton.jit
def lane_max(x: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(x, 3), 1)


@triton.jit
def _max_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _lane_max_or_nan(x: tl.tensor) -> tl.tensor:
    return tl.reduce(tl.reduce(x, 3, _max_or_nan), 1, _max_or_nan)


@triton.jit
def _lane_max_or_nan_by_hand(x: tl.tensor) -> tl.tensor:
    return lane_max(x) + lane_sum(tl.where(x == x, 0.0, x))


# The interpreter would make a Python call for each element.
lane_max_or_nan = _lane_max_or_nan_by_hand if INTERPRETED else _lane_max_or_nan


@triton.jit
def per_element(x: tl.tensor) -> tl.tensor:
    if len(x.shape) > 0:
        x = x[:, None, :, None]
    return x


@triton.jit
def in_each_thread(x: tl.tensor, like: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A row's finite value, tied to the thread's number so that it stays in the thread's registers.

    ptxas keeps a scalar in a uniform register, and an instruction takes only one of those. It would
    copy a second one anew for every element. The exact tanh leaves no register to spare for that.
    """
    if V.tile.rows == 1 and not V.exact_tanh:
        thread = tl.arange(0, like.shape[1])[None, :] // V.tile.vector % 32
        x = tl.fma(thread.to(tl.float32), x - x, x)
    return x


@triton.jit
def masked(x: tl.tensor, exists: tl.tensor, other: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    if KIND != WHOLE:
        x = tl.where(exists, x, other)
    return x


@triton.jit
def row_sum(x: tl.tensor) -> tl.tensor:
    """Over the lanes of `[rows, lanes]`."""
    x = _rounded(x)
    return tl.sum(x, 1, keep_dims=True) if x.shape[0] > 1 else tl.sum(x)


@triton.jit
def row_max(x: tl.tensor) -> tl.tensor:
    return tl.max(x, 1, keep_dims=True) if x.shape[0] > 1 else tl.max(x)


@triton.jit
def _row_min(x: tl.tensor) -> tl.tensor:
    return tl.min(x, 1, keep_dims=True) if x.shape[0] > 1 else tl.min(x)


@triton.jit
def across_lanes(sums: Sums, scale: tl.tensor) -> Sums:
    """From each thread's sums to each row's."""
    sums, best = rebased(sums, row_max(sums.max_logit), scale), row_max(sums.best)
    return Sums(
        sums.max_logit,
        row_sum(sums.sum_exp),
        row_sum(sums.sum_logits),
        row_sum(sums.sum_weights),
        row_sum(sums.moment),
        best,
        _row_min(tl.where(sums.best == best, sums.first, NO_CLASS)),
    )

"""The gradient kernel writes the row as if only the log-sum-exp of each further id mattered.

`split_upstream` prepares that, and `scatter_ids` then writes those ids' columns anew.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer.fields import SAVED
from shardloss._buffer.tensors import Targets, Upstream

from .. import tiles
from ..arguments import (
    Batch,
    KernelParams,
    Prepared,
    Rows,
    Strided,
    UpstreamPointers,
    batch_of,
    rows_of,
    strided,
)
from ..cross_entropy.gradient import coefficients
from ..formulas import SMALLEST_POWER, Token, block_of_rows, load_token, load_upstream, zeros
from ..launch import Int64, Launcher
from .ids import Ids, copy_saved, ids_of, ids_variant, is_here, load_ids, saved_of


class IdGradient(NamedTuple):
    """Of the log-probabilities, `[rows, K]`."""

    pointer: Any
    row_stride: Int64
    stride: Int64


class Split(NamedTuple):
    row_saved: Any
    on_target: Any
    on_all: Any


class Further(NamedTuple):
    """Some ids of a row. The column is -1 for the target, and for an id that is not here."""

    place: tl.tensor
    column: tl.tensor
    grad: tl.tensor


@triton.jit
def _load_grad(grad: IdGradient, row: tl.tensor, place: tl.tensor, mask: tl.tensor) -> tl.tensor:
    offsets = row.to(tl.int64) * grad.row_stride + place.to(tl.int64) * grad.stride
    return tl.load(grad.pointer + offsets, mask, 0.0)


@triton.jit
def split_upstream_kernel(
    ids: Ids,
    saved: tl.tensor,
    grad: IdGradient,
    of_logsumexp: Strided,
    out: Split,
    batch: Batch,
    config: KernelParams,
    V: tl.constexpr,
) -> None:
    row = block_of_rows(V)
    token = load_token(batch, row, config)
    on_target = zeros(V.rows, V.columns, tl.float32)
    further = zeros(V.rows, V.columns, tl.float32)
    for block in range(0, ids.per_row, V.columns):
        step = load_ids(ids, row, block + tl.arange(0, V.columns)[None, :], token.counted, config)
        each = _load_grad(grad, row, step.place, step.counted)
        on_target += tl.where(step.id == token.target, each, 0.0)
        further += tl.where(step.id == token.target, 0.0, each)
    on_all = load_upstream(of_logsumexp, row, token) - tl.sum(further, 1, keep_dims=True)
    tl.store(out.on_target + row, tl.sum(on_target, 1, keep_dims=True), token.exists)
    tl.store(out.on_all + row, on_all, token.exists)
    row_saved = out.row_saved + row.to(tl.int64) * V.fields.saved.size
    copy_saved(row_saved, saved_of(saved, row, ids, V), token.exists)


@triton.jit
def _load_further(
    ids: Ids,
    order: tl.tensor,
    grad: IdGradient,
    turn: tl.tensor,
    token: Token,
    config: KernelParams,
    V: tl.constexpr,
) -> Further:
    """Return the ids whose turn it is."""
    row = tl.program_id(0)
    place = turn
    if V.sorted_ids:
        of_row = order + row.to(tl.int64) * ids.per_row
        place = tl.load(of_row + turn, turn < ids.per_row, ids.per_row).to(tl.int32)
    step = load_ids(ids, row, place, token.counted, config)
    wanted = is_here(step, config) & (step.id != token.target)
    column = tl.where(wanted, step.id, config.start - 1).to(tl.int32) - config.start
    return Further(place, column, _load_grad(grad, row, place, wanted))


@triton.jit
def _repeats(own: Further) -> tl.tuple:
    """Return each id's summed gradient over its equals, and whether it is the last of them."""
    same = own.column[:, None] == own.column[None, :]
    later = same & (own.place[None, :] > own.place[:, None])
    return tl.sum(tl.where(same, own.grad[None, :], 0.0), 1), tl.sum(later.to(tl.int32), 1) == 0


@triton.jit
def scatter_ids_kernel(
    out: Rows,
    ids: Ids,
    order: tl.tensor,  # of each row's stable sort, so that repeats span only neighbouring steps
    entries: tl.tensor,  # where each id's gradient goes, if that is not its column
    saved: tl.tensor,
    grad: IdGradient,
    rest: UpstreamPointers,
    batch: Batch,
    config: KernelParams,
    V: tl.constexpr,
) -> None:
    """A program per row. Of repeated ids the last writes, so there is no atomic sum."""
    row = tl.program_id(0)
    token = load_token(batch, row, config)
    destination = tiles.row_at(out, row)
    saved = saved_of(saved, row, ids, V)
    of_row = coefficients(saved, rest, row, token, config, V)
    carried_column, carried = -1, 0.0
    for block in range(0, ids.per_row, V.columns):
        own = _load_further(ids, order, grad, block + tl.arange(0, V.columns), token, config, V)
        if tl.max(own.column) >= 0:
            summed, is_last = _repeats(own)
            writes = (own.column >= 0) & is_last
            if V.sorted_ids:
                summed += tl.where(own.column == carried_column, carried, 0.0)
                following = _load_further(ids, order, grad, block + V.columns, token, config, V)
                goes_on = writes & (own.column == following.column)
                carried_column, carried = following.column, tl.sum(tl.where(goes_on, summed, 0.0))
                writes = writes & ~goes_on
            v = tl.load(saved + V.fields.saved.size + own.place, writes, 0.0)
            power = tl.maximum((v - of_row.max_logit) * of_row.rate, SMALLEST_POWER)
            result = tl.exp2(power) * (of_row.on_exp + of_row.on_power * power)
            if V.softcap:
                result = (result + summed * token.scale * config.tanh_scale) * (1.0 - v * v)
            else:
                result += summed * token.scale
            column = own.column.to(tl.int64)
            if V.sparse:
                column = tl.load(entries + row.to(tl.int64) * ids.per_row + own.place, writes, 0)
            pointers = destination.pointer + column * destination.stride
            tl.store(pointers, tiles.narrowed(result, out.pointer.dtype.element_ty), writes)


def _split_launcher(call: Prepared) -> Launcher:
    return call.launcher(split_upstream_kernel, ids_variant(call))


def _scatter_launcher(call: Prepared, entropy: bool, out: torch.dtype, sparse: bool) -> Launcher:
    plan = call.plan
    variant = ids_variant(call)
    variant = variant._replace(
        rows=1,
        entropy=entropy,
        softcap=plan.tanh_scale > 0,
        dtypes=str(out),
        sparse=sparse,
        sorted_ids=plan.options.ids > variant.columns,
    )
    return call.launcher(scatter_ids_kernel, variant, num_warps=1)


def split_upstream(
    call: Prepared, ids: Tensor, targets: Targets, saved: Tensor, upstream: Upstream
) -> tuple[Tensor, Upstream]:
    launch = call.once(_split_launcher)
    batch = batch_of(targets, saved)
    grad = upstream.value
    assert grad is not None
    rows = batch.rows
    out = Split(saved.new_empty(rows, SAVED.size), saved.new_empty(rows), saved.new_empty(rows))
    grads = IdGradient(grad, *grad.stride()), strided(upstream.logsumexp, saved)
    launch.run(launch.grid(rows), ids_of(ids), saved, *grads, out, batch, call.params)
    return out.row_saved, Upstream(out.on_target, out.on_all, upstream.entropy)


def scatter_ids(
    call: Prepared,
    out: Tensor,
    ids: Tensor,
    targets: Targets,
    saved: Tensor,
    grad: Tensor,
    rest: Upstream,
    entries: Tensor | None = None,
) -> None:
    batch = batch_of(targets, saved)
    if batch.rows == 0 or call.plan.valid_width == 0:
        return
    launch = call.once(_scatter_launcher, rest.entropy is not None, out.dtype, entries is not None)
    order = ids.argsort(dim=-1, stable=True) if launch.variant.sorted_ids else ids
    grads = (
        IdGradient(grad, *grad.stride()),
        UpstreamPointers(*(strided(each, saved) for each in rest)),
    )
    places = ids_of(ids), order, ids if entries is None else entries
    launch.run((batch.rows, 1, 1), rows_of(out), *places, saved, *grads, batch, call.params)

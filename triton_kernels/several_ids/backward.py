"""The gradient kernel writes the row as if only the log-sum-exp of each further id mattered.

`split_upstream` prepares that, and `scatter_ids` then writes those ids' columns anew.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardloss._contract.fields import SAVED
from shardloss._contract.tensors import Targets, Upstream

from .. import tiles
from ..arguments import Batch, KernelParams, Prepared, Rows, Strided, batch_of, rows_of, strided
from ..cross_entropy.gradient import SMALLEST_POWER, Gradients, coefficients
from ..formulas import Token, block_of_rows, load_token, load_upstream
from ..launch import Int64, Launcher
from .ids import Ids, copy_saved, ids_of, ids_variant, is_here, load_ids, saved_of, zeros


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
    grad: IdGradient,
    block: tl.tensor,
    token: Token,
    config: KernelParams,
    V: tl.constexpr,
) -> Further:
    row = tl.program_id(0)
    step = load_ids(ids, row, block + tl.arange(0, V.columns), token.counted, config)
    wanted = is_here(step, config) & (step.id != token.target)
    column = tl.where(wanted, step.id, config.start - 1).to(tl.int32) - config.start
    return Further(step.place, column, _load_grad(grad, row, step.place, wanted))


@triton.jit
def _repeats(own: Further, other: Further) -> tl.tuple:
    """For each of `own`, the summed gradient of its equals in `other`, and how many come before."""
    same = own.column[:, None] == other.column[None, :]
    earlier = same & (other.place[None, :] < own.place[:, None])
    return tl.sum(tl.where(same, other.grad[None, :], 0.0), 1), tl.sum(earlier.to(tl.int32), 1)


@triton.jit
def scatter_ids_kernel(
    out: Rows,
    ids: Ids,
    saved: tl.tensor,
    grad: IdGradient,
    rest: Gradients,
    batch: Batch,
    config: KernelParams,
    V: tl.constexpr,
) -> None:
    """A program per row. Of repeated ids the first writes, so there is no atomic sum."""
    row = tl.program_id(0)
    token, destination = load_token(batch, row, config), tiles.row_at(out, row)
    saved = saved_of(saved, row, ids, V)
    of_row = coefficients(saved, rest, row, token, config, V)
    for block in range(0, ids.per_row, V.columns):
        own = _load_further(ids, grad, block, token, config, V)
        if tl.max(own.column) >= 0:
            summed, earlier = _repeats(own, own)
            for other in range(0, ids.per_row, V.columns):
                if other != block:
                    more = _repeats(own, _load_further(ids, grad, other, token, config, V))
                    summed, earlier = summed + more[0], earlier + more[1]
            writes = (own.column >= 0) & (earlier == 0)
            v = tl.load(saved + V.fields.saved.size + own.place, writes, 0.0)
            power = tl.maximum((v - of_row.max_logit) * of_row.rate, SMALLEST_POWER)
            result = tl.exp2(power) * (of_row.on_exp + of_row.on_power * power)
            if V.softcap:
                result = (result + summed * token.scale * config.tanh_scale) * (1.0 - v * v)
            else:
                result += summed * token.scale
            pointers = destination.pointer + own.column.to(tl.int64) * destination.stride
            tl.store(pointers, tiles.narrowed(result, out.pointer.dtype.element_ty), writes)


def _split_launcher(call: Prepared) -> Launcher:
    return call.launcher(split_upstream_kernel, ids_variant(call))


def _scatter_launcher(call: Prepared, entropy: bool) -> Launcher:
    variant = ids_variant(call)._replace(rows=1, entropy=entropy, softcap=call.plan.tanh_scale > 0)
    return call.launcher(scatter_ids_kernel, variant, num_warps=variant.columns // 16)


def split_upstream(
    call: Prepared, ids: Tensor, targets: Targets, saved: Tensor, upstream: Upstream
) -> tuple[Tensor, Upstream]:
    launch, batch, grad = call.once(_split_launcher), batch_of(targets, saved), upstream.value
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
) -> None:
    batch = batch_of(targets, saved)
    if batch.rows == 0 or call.plan.valid_width == 0:
        return
    launch = call.once(_scatter_launcher, rest.entropy is not None)
    grads = IdGradient(grad, *grad.stride()), Gradients(*(strided(each, saved) for each in rest))
    launch.run((batch.rows, 1, 1), rows_of(out), ids_of(ids), saved, *grads, batch, call.params)

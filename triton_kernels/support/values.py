"""Kernels that treat each entry alone: reading its logit, its gradient, and writing that."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer.tensors import Pattern, Targets, Upstream

from .. import tiles
from ..arguments import Batch, KernelParams, Prepared, Rows, UpstreamPointers, batch_of, rows_of
from ..cross_entropy.gradient import coefficients, derivative, gradients_of
from ..formulas import NO_CLASS, load_token
from .pattern import Entries, entries_of, entry_launcher, program_entries


@triton.jit
def load_entries(entries: Entries, entry: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row, the column, and whether the entry is present."""
    column = tl.load(entries.columns + entry, entry < entries.size, NO_CLASS)
    return tl.load(entries.rows + entry, column != NO_CLASS, 0), column, column != NO_CLASS


@triton.jit
def _places(logits: Rows, entries: Entries, entry: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    row, column, present = load_entries(entries, entry)
    return tiles.row_at(logits, row).pointer + column.to(tl.int64) * logits.stride, present


@triton.jit
def gather_values_kernel(
    entries: Entries, values: tl.tensor, logits: Rows, V: tl.constexpr
) -> None:
    entry = program_entries(V)
    source, present = _places(logits, entries, entry)
    tl.store(values + entry, tl.load(source, present, 0.0).to(tl.float32), present)


@triton.jit
def scatter_values_kernel(entries: Entries, values: tl.tensor, out: Rows, V: tl.constexpr) -> None:
    entry = program_entries(V)
    destination, present = _places(out, entries, entry)
    grad = tiles.narrowed(tl.load(values + entry, present, 0.0), out.pointer.dtype.element_ty)
    tl.store(destination, grad, present)


@triton.jit
def support_gradient_kernel(
    entries: Entries,
    values: tl.tensor,
    saved: tl.tensor,
    upstream: UpstreamPointers,
    batch: Batch,
    config: KernelParams,
    V: tl.constexpr,
) -> None:
    entry = program_entries(V)
    row, column, present = load_entries(entries, entry)
    saved += row.to(tl.int64) * V.fields.saved.size
    of_row = coefficients(saved, upstream, row, load_token(batch, row, config), config, V)
    x = tl.load(values + entry, present, 0.0)
    grad = derivative(x, of_row, column == of_row.target_column, x, tiles.PARTIAL, V)
    tl.store(values + entry, tl.where(present, grad, 0.0), entry < entries.size)


def gather_values(call: Prepared, pattern: Pattern, logits: Tensor) -> Tensor:
    values = torch.empty_like(pattern.columns, dtype=torch.float32)
    launch = call.once(entry_launcher, gather_values_kernel)
    launch.run(launch.grid(len(values)), entries_of(pattern), values, rows_of(logits))
    return values


def scatter_values(call: Prepared, pattern: Pattern, values: Tensor, out: Tensor) -> None:
    launch = call.once(entry_launcher, scatter_values_kernel)
    launch.run(launch.grid(len(values)), entries_of(pattern), values, rows_of(out))


def support_gradient(
    call: Prepared,
    pattern: Pattern,
    values: Tensor,
    targets: Targets,
    saved: Tensor,
    upstream: Upstream,
) -> None:
    launch = call.once(entry_launcher, support_gradient_kernel, upstream.entropy is not None)
    rest = gradients_of(upstream, saved), batch_of(targets, saved), call.params
    launch.run(launch.grid(len(values)), entries_of(pattern), values, saved, *rest)

"""The logits' gradient as a few exact entries and an FP8 tail, in two reads of the logits.

`pick_exact_kernel` finds each row's limit. The target and the logits above the limit give the
exact entries, and `write_tail_kernel` writes all others. Both compare logits, not gradients, so
however a compiler rounds, no entry is counted twice or lost.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer import tensors
from shardloss._buffer.fields import Fields
from shardloss._buffer.tensors import SplitGradient, Targets, Upstream

from .. import tiles
from ..arguments import Batch, KernelParams, Prepared, UpstreamPointers, batch_of, gradients_of
from ..cross_entropy.gradient import Coefficients, coefficients, derivative
from ..formulas import INFINITY, LOWEST, NO_CLASS, load_token, softcapped, zeros
from ..launch import INTERPRETED, Int64, Launcher
from ..support.products import Matrix, matrix_of, pointers_of
from ..tiles import PARTIAL, WHOLE

EXACT = tl.constexpr(tensors.EXACT_ENTRIES)
NEGLIGIBLE = tl.constexpr(tensors.NEGLIGIBLE_ENTRY)
SHRINKING = tl.constexpr(tensors.E5M2_SHRINKING)
LARGEST_E5M2 = tl.constexpr(torch.finfo(torch.float8_e5m2).max)
SMALLEST_NORMAL = tl.constexpr(torch.finfo(torch.float32).tiny)
LOADS = tl.constexpr(4)  # that a thread has under way
NUMBERS = tl.constexpr(7)  # that the first kernel leaves of each row, for the second
SPAN = tl.constexpr(1024)  # columns of a program that writes the tail, to pay for loading those
MULTIPLE = tl.constexpr(tensors.FP8_MULTIPLE)
IS_COMPILED = tl.constexpr(not INTERPRETED)
_FROM_BFLOAT16 = tl.constexpr("and.b32 $1, $2, 0xffff0000; shl.b32 $0, $2, 16;")
_FROM_FLOAT16 = tl.constexpr(
    "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
)
_TO_E5M2 = tl.constexpr(
    "{ .reg .b16 low, high; cvt.rn.satfinite.e5m2x2.f32 low, $2, $1; "
    "cvt.rn.satfinite.e5m2x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"
)


class SplitVariant(NamedTuple):
    fields: Fields
    smoothing: bool
    class_weights: bool
    softcap: bool
    exact_tanh: bool
    rows: int
    columns: int
    by_token: bool = False  # the layouts of the tail that are wanted
    by_class: bool = False
    has_lead: bool = False
    vector: int = 8
    entropy: bool = False


class ExactEntries(NamedTuple):
    """A `SplitGradient`'s numbers for each row."""

    columns: Any
    exact: Any
    scales: Any


class Tails(NamedTuple):
    """A `SplitGradient`'s two layouts. Both start `lead` tokens before the logits do."""

    by_token: Any
    by_class: Any
    sums: Any  # [rows, programs that share a row]
    classes: Int64
    tokens: Int64
    lead: int


class SplitSource(NamedTuple):
    logits: Matrix
    row: tl.tensor
    width: tl.tensor  # 0 for an ignored token
    target: tl.tensor  # its column
    weight: tl.tensor  # of the shard's first class


class Scan(NamedTuple):
    """Of the logits beside the target's, for each place in a step."""

    best: tl.tensor
    column: tl.tensor  # of the best
    second: tl.tensor
    total: tl.tensor
    heaviest: tl.tensor  # class weight


@triton.jit
def _class_weights(
    weight: tl.tensor, column: tl.tensor, valid: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    return tl.load(weight + column, valid, 0.0) if V.class_weights else 1.0


@triton.jit
def _absorb(
    scan: Scan, source: SplitSource, block: tl.tensor, KIND: tl.constexpr, V: tl.constexpr
) -> Scan:
    """A whole step lies within the row, and does not hold the target."""
    best, best_column, second, total, heaviest = scan
    for part in tl.static_range(LOADS):
        column = block + part * V.columns + tl.arange(0, V.columns)[None, :]
        pointers, within = pointers_of(source.logits, source.row, column, V)
        if KIND == WHOLE:
            x = tl.load(pointers).to(tl.float32)
            total += x
        else:
            x = tl.load(pointers, within, 0.0).to(tl.float32)
            is_other = (column < source.width) & (column != source.target)
            total += tl.where(is_other, x, 0.0)
            x = tl.where(is_other, x, -INFINITY)
        second = tl.maximum(second, tl.minimum(x, best))
        best_column = tl.where(x > best, column, best_column)
        best = tl.maximum(best, x)
        weights = _class_weights(source.weight, column, column < source.width, V)
        heaviest = tl.maximum(heaviest, tl.abs(weights)) if V.class_weights else heaviest
    return Scan(best, best_column, second, total, heaviest)


@triton.jit
def _scan(source: SplitSource, V: tl.constexpr) -> Scan:
    zero = zeros(1, V.columns, tl.float32)
    scan = Scan(zero - INFINITY, zero.to(tl.int32), zero - INFINITY, zero, zero)
    for block in range(0, source.width, LOADS * V.columns):
        end = block + LOADS * V.columns
        if (end <= source.width) & ((source.target < block) | (source.target >= end)):
            scan = _absorb(scan, source, block, WHOLE, V)
        else:
            scan = _absorb(scan, source, block, PARTIAL, V)
    return scan


@triton.jit
def _of_softmax(v: tl.tensor, row: Coefficients) -> tl.tensor:
    """An entry of the gradient, without the smoothing and a cap's slope."""
    return tl.exp2((v - row.max_logit) * row.rate) * row.on_exp


@triton.jit
def _limit(scan: Scan, row: Coefficients, V: tl.constexpr) -> tl.tensor:
    """Lowers it from logit to logit, while those above it fit and are worth an entry."""
    limit = tl.max(scan.best)
    floor = tl.max(scan.second)  # of which no column is known
    for _ in range(EXACT - 1):
        lower = tl.maximum(tl.max(tl.where(scan.best < limit, scan.best, -INFINITY)), floor)
        fits = tl.sum((scan.best > lower).to(tl.int32)) < EXACT
        entry = _of_softmax(softcapped(limit, row.tanh_scale, V.softcap, V), row)
        limit = tl.where(fits & (tl.abs(entry) > tl.abs(row.at_target) * NEGLIGIBLE), lower, limit)
    return limit


@triton.jit
def _scale(largest: tl.tensor, typical: tl.tensor) -> tl.tensor:
    """The least scale at which `largest` fits, and `typical` is 1.5 times a power of two."""
    least = tl.where(
        largest < SMALLEST_NORMAL * LARGEST_E5M2, SMALLEST_NORMAL, largest / LARGEST_E5M2
    )
    exponent = least.to(tl.int32, bitcast=True) & 0x7F800000
    mantissa = (typical / 1.5).to(tl.int32, bitcast=True) & 0x7FFFFF
    scale = (exponent | mantissa).to(tl.float32, bitcast=True)
    return tl.where(scale < least, 2 * scale, scale)


@triton.jit
def pick_exact_kernel(
    logits: Matrix,
    out: ExactEntries,
    numbers: tl.tensor,
    saved: tl.tensor,
    upstream: UpstreamPointers,
    batch: Batch,
    config: KernelParams,
    V: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    token = load_token(batch, row, config)
    of_row = coefficients(
        saved + row.to(tl.int64) * V.fields.saved.size, upstream, row, token, config, V
    )
    target = of_row.target_column
    width = tl.where(token.counted, config.valid_width, 0)
    source = SplitSource(logits, row, width, target, batch.weight + config.start)
    scan = _scan(source, V)
    limit = _limit(scan, of_row, V)

    # The target has the first entry.
    columns = out.columns + row * EXACT
    exact = out.exact + row * EXACT
    is_owned = (target >= 0) & (target < width)
    x = tl.load(logits.pointer + row * logits.row_stride + target, is_owned, 0.0).to(tl.float32)
    weight = _class_weights(source.weight, target, is_owned, V)
    tl.store(columns, tl.where(is_owned, target, NO_CLASS))
    tl.store(exact, tl.where(is_owned, derivative(x, of_row, True, weight, PARTIAL, V), 0.0))
    is_exact = scan.best > limit
    slot = tl.cumsum(is_exact.to(tl.int32), 1)
    weights = _class_weights(source.weight, scan.column, is_exact, V)
    tl.store(columns + slot, scan.column, is_exact)
    tl.store(exact + slot, derivative(scan.best, of_row, False, weights, WHOLE, V), is_exact)
    spare = tl.arange(0, EXACT)
    is_spare = spare > tl.max(slot)
    tl.store(columns + spare, NO_CLASS, is_spare)
    tl.store(exact + spare, 0.0, is_spare)

    # Measured from the limit and divided by the scale, no term of the tail can overflow.
    base = tl.maximum(softcapped(limit, config.tanh_scale, V.softcap, V), LOWEST)
    at_base = tl.where(token.counted, _of_softmax(base, of_row), 0.0)
    heaviest = tl.max(scan.heaviest) if V.class_weights else 1.0
    mean = tl.sum(scan.total) / tl.maximum(width - is_owned.to(tl.int32), 1)
    typical = derivative(mean, of_row, False, 1.0, WHOLE, V)
    largest = tl.abs(at_base) + tl.abs(of_row.on_class) * heaviest
    scale = _scale(largest, typical)
    gain = tl.where(largest > 2 * tl.abs(typical), SHRINKING, 1.0)
    tl.store(out.scales + row, scale)
    numbers += row * NUMBERS
    tl.store(numbers, limit)
    tl.store(numbers + 1, base)
    tl.store(numbers + 2, of_row.rate)
    tl.store(numbers + 3, tl.div_rn(at_base, scale) * gain)
    tl.store(numbers + 4, tl.div_rn(of_row.on_class, scale) * gain)
    tl.store(numbers + 5, target.to(tl.float32))
    tl.store(numbers + 6, gain)


@triton.jit
def _widened(x: tl.tensor) -> tl.tensor:
    """Triton 3.6 would transpose the logits ahead of a plain conversion, and compute all twice."""
    if IS_COMPILED and x.dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise(_FROM_BFLOAT16, "=r,=r,r", [x], tl.float32, True, 2)
    elif IS_COMPILED and x.dtype == tl.float16:
        x = tl.inline_asm_elementwise(_FROM_FLOAT16, "=r,=r,r", [x], tl.float32, True, 2)
    return x.to(tl.float32)


@triton.jit
def _to_e5m2(x: tl.tensor) -> tl.tensor:
    """Four at once. From pairs that go into both layouts, ptxas 12.8 stores stale registers."""
    if IS_COMPILED:
        x = tl.inline_asm_elementwise(_TO_E5M2, "=r,r,r,r,r", [x], tl.float8e5, True, 4)
    else:
        x = tiles.narrowed(x, tl.float8e5)
    return x


@triton.jit
def write_tail_kernel(
    logits: Matrix,
    out: Tails,
    numbers: tl.tensor,
    batch: Batch,
    config: KernelParams,
    V: tl.constexpr,
) -> None:
    token = tl.program_id(1) * V.rows + tl.arange(0, V.rows)
    row = (token - out.lead)[:, None]
    exists = (row >= 0) & (row < batch.rows)
    numbers += row * NUMBERS
    limit = tl.load(numbers, exists, -INFINITY)
    base = tl.load(numbers + 1, exists, 0.0)
    rate = tl.load(numbers + 2, exists, 1.0)
    on_exp = tl.load(numbers + 3, exists, 0.0)
    on_class = tl.load(numbers + 4, exists, 0.0)
    target = tl.load(numbers + 5, exists, 0.0).to(tl.int32)
    of_row = Coefficients(base, rate, on_exp, 0.0, on_class, 0.0, 0.0, target, config.tanh_scale)

    sums = zeros(V.rows, 1, tl.float32)
    first = tl.program_id(0) * SPAN
    padded = tl.cdiv(config.valid_width, MULTIPLE) * MULTIPLE
    for block in range(first, tl.minimum(first + SPAN, padded), V.columns):
        column = block + tl.arange(0, V.columns)
        source, within = pointers_of(logits, tl.where(exists, row, 0), column[None, :], V)
        x = _widened(tl.load(source, within))
        is_valid = (column < config.valid_width)[None, :]
        weights = _class_weights(batch.weight + config.start, column[None, :], is_valid, V)
        in_tail = is_valid & (x <= limit) & (column[None, :] != target)
        tail = tl.where(in_tail, derivative(x, of_row, False, weights, WHOLE, V), 0.0)
        sums += tl.sum(tail, 1, keep_dims=True)
        tail = _to_e5m2(tail)
        if V.by_token:
            starts = out.by_token + token * out.classes
            tl.store(tl.multiple_of(starts[:, None] + column[None, :], [1, 16]), tail)
        if V.by_class:
            starts = out.by_class + column * out.tokens
            places = tl.multiple_of(starts[:, None] + token[None, :], [1, 16])
            if V.has_lead and tl.program_id(1) == 0:  # where the previous chunk ends
                tl.store(places, tl.trans(tail), (token >= out.lead)[None, :])
            else:
                tl.store(places, tl.trans(tail))
    sums = tl.div_rn(sums, tl.load(numbers + 6, exists, 1.0))
    tl.store(out.sums + row * tl.num_programs(0) + tl.program_id(0), sums, exists)


def _launchers(
    call: Prepared, has_weights: bool, by_token: bool, by_class: bool, has_lead: bool
) -> tuple[Launcher, Launcher]:
    smoothing = call.plan.options.label_smoothing > 0
    switches = call.plan.fields, smoothing, smoothing and has_weights
    of_rows = SplitVariant(*switches, **call.own_tanh(), rows=1, columns=1024)
    of_tiles = of_rows._replace(
        rows=MULTIPLE.value, columns=64, by_token=by_token, by_class=by_class, has_lead=has_lead
    )
    return (
        call.launcher(pick_exact_kernel, of_rows, num_warps=4),
        call.launcher(write_tail_kernel, of_tiles, registers=128, num_warps=8),
    )


def split_gradient(
    call: Prepared,
    logits: Tensor,
    out: SplitGradient,
    targets: Targets,
    saved: Tensor,
    upstream: Upstream,
) -> None:
    rows, width = logits.shape
    padded = width + -width % 8
    source = matrix_of(logits.as_strided((rows, padded), logits.stride()))
    layouts = out.by_token is not None, out.by_class is not None, out.lead > 0
    pick_exact, write_tail = call.once(_launchers, targets.weight is not None, *layouts)
    batch = batch_of(targets, saved)
    numbers = saved.new_empty((rows, NUMBERS.value))
    entries = ExactEntries(out.columns, out.exact, out.scales)
    grads = gradients_of(upstream, saved)
    pick_exact.run((rows, 1, 1), source, entries, numbers, saved, grads, batch, call.params)

    by_token, by_class = (
        numbers if tail is None else tail for tail in (out.by_token, out.by_class)
    )
    grid = -(-width // SPAN.value), -(-(out.lead + rows) // write_tail.variant.rows), 1
    sums = saved.new_empty((rows, grid[0]))
    tails = Tails(by_token, by_class, sums, by_token.stride(0), by_class.stride(0), out.lead)
    write_tail.run(grid, source, tails, numbers, batch, call.params)
    torch.sum(sums, 1, out=out.sums)

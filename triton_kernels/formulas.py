"""Arithmetic that more than one kernel needs."""

from typing import NamedTuple

import triton
import triton.language as tl

from shardloss._buffer import fields
from shardloss._checks import faults

from .arguments import Batch, KernelParams, Strided
from .launch import INTERPRETED

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
LOWEST = tl.constexpr(-3.4028234663852886e38)
SMALLEST_POWER = tl.constexpr(-200.0)  # exp2 of it is 0 in float32
INFINITY = tl.constexpr(float("inf"))
NO_CLASS = tl.constexpr(fields.NO_CLASS)
LARGEST_SCALE = tl.constexpr(faults.LARGEST_SCALE)


class Sums(NamedTuple):
    """A slot's fields (see `shardloss._buffer.fields`), over the columns seen so far."""

    max_logit: tl.tensor
    sum_exp: tl.tensor
    sum_logits: tl.tensor
    sum_weights: tl.tensor
    moment: tl.tensor
    best: tl.tensor
    first: tl.tensor


class Token(NamedTuple):
    target: tl.tensor  # -1 if it is ignored or out of range
    exists: tl.tensor
    counted: tl.tensor
    bad_target: tl.tensor
    bad_temperature: tl.tensor
    scale: tl.tensor


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Triton 3.6 takes no tuple of the variant's own numbers as a shape."""
    return tl.zeros((ROWS, COLUMNS), DTYPE)


@triton.jit
def block_of_rows(V: tl.constexpr) -> tl.tensor:
    """This program's, as `[V.rows, 1]`."""
    return tl.program_id(0) * V.rows + tl.arange(0, V.rows)[:, None]


@triton.jit
def record_of(buffer: tl.tensor, row: tl.tensor, config: KernelParams) -> tl.tensor:
    return buffer + config.records + row.to(tl.int64) * config.record_size


@triton.jit
def load_token(batch: Batch, row: tl.tensor, config: KernelParams) -> Token:
    exists = row < batch.rows
    target = tl.load(batch.target + row, exists, 0)
    counted = exists & (target != config.ignore_index)
    bad_target = counted & ((target < 0) | (target >= config.classes))
    scale = tl.zeros(row.shape, tl.float32) + config.scale
    bad_temperature = tl.zeros(row.shape, tl.int1)
    if batch.has_temperature != 0:
        temperature = tl.load(batch.temperature + row, counted, 1.0)
        scale = tl.div_rn(scale, temperature)
        bad_temperature = ~((temperature > 0) & (temperature < INFINITY) & (scale < LARGEST_SCALE))
    target = tl.where(counted & ~bad_target, target, -1).to(tl.int32)
    return Token(target, exists, counted, bad_target, bad_temperature, scale)


@triton.jit
def store_counted(pointers: tl.tensor, x: tl.tensor, token: Token) -> None:
    tl.store(pointers, tl.where(token.counted, x, 0.0), token.exists)


@triton.jit
def target_weight(batch: Batch, token: Token) -> tl.tensor:
    weight = token.counted.to(tl.float32)
    if batch.has_weight != 0:
        weight = tl.load(batch.weight + token.target, token.target >= 0, 0.0)
    return weight


@triton.jit
def load_upstream(grad: Strided, row: tl.tensor, token: Token) -> tl.tensor:
    values = tl.zeros(row.shape, tl.float32)
    if grad.stride >= 0:
        values = tl.load(grad.pointer + row.to(tl.int64) * grad.stride, token.counted, 0.0)
    return values


@triton.jit
def averaged(grad: tl.tensor, totals: Strided, V: tl.constexpr) -> tl.tensor:
    """Over the summed weight, if the loss is a mean."""
    if totals.stride >= 0:
        weight = tl.load(totals.pointer + V.fields.totals.weight)
        grad = tl.div_rn(grad, tl.zeros_like(grad) + weight)
    return grad


@triton.jit
def _tanh(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`tanh(scale * x)` to 1.3e-7, with one special-function instruction.

    With `e = exp(-2|y|)` and `w = e - e * e`, `tanh|y| = 1 - (e + w) * 2 / (2 + w)`. As `w` stays
    within [0, 1/4], a short minimax polynomial replaces the division. Neighbours could share a
    reciprocal instead, but a logit's value would then depend on where a kernel finds it. For
    the same reason, the fused multiply-adds are spelt out.
    """
    e = tl.exp2(tl.abs(x) * (scale * -2 * LOG2_E))
    w = tl.fma(e * -1.0, e, e)  # Triton 3.6 makes `-e` a subtraction
    ratio = tl.fma(w, tl.fma(w, 0.04678818, -0.12192236), 0.24975473)
    ratio = tl.fma(w, tl.fma(w, ratio, -0.49999386), 1.0)
    size = tl.fma((e + w) * -1.0, ratio, 1.0).to(tl.uint32, bitcast=True)
    return (size ^ (x.to(tl.uint32, bitcast=True) >> 31 << 31)).to(tl.float32, bitcast=True)


@triton.jit
def softcapped(
    x: tl.tensor, tanh_scale: tl.tensor, CAPPED: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """`tanh(tanh_scale * x)` under a soft cap, else `x`."""
    v = x
    if CAPPED:
        v = _tanh(x, tanh_scale)
        if V.exact_tanh:
            # Near 0 that difference cancels. There a minimax correction keeps y's own digits.
            y = x * tanh_scale
            s = y * y
            tail = tl.fma(s, tl.fma(s, 0.0015847558, -0.007409557), 0.02130299)
            tail = tl.fma(s, tl.fma(s, tl.fma(s, tail, -0.05385233), 0.13332221), -0.33333299)
            v = tl.where(s < 0.64, tl.fma(y * s, tail, y), v)
    return v


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """Dividing by what was really added to 1 cancels that sum's rounding."""
    whole = 1.0 + x
    return tl.where(whole == 1.0, x, tl.log(whole) * tl.div_rn(x, whole - 1.0))


@triton.jit
def _log2_in_hardware(x: tl.tensor) -> tl.tensor:
    if tl.target_info.is_cuda():  # where `tl.log2` is a polynomial of some 20 instructions
        power = tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    else:
        power = tl.log2(x)
    return power


@triton.jit
def _log2(x: tl.tensor) -> tl.tensor:
    return tl.log2(x)


# Only for x up to 0.5, where its error of 2^-22 is relative. Near 1, that error is absolute.
log2_of_small = _log2 if INTERPRETED else _log2_in_hardware


@triton.jit
def log2_near_one(x: tl.tensor) -> tl.tensor:
    """`log2(1 + x)` for x from -0.5 to 0, by a minimax polynomial with a relative error of 3e-8."""
    tail = tl.fma(x, tl.fma(x, tl.fma(x, 2.0086675, 2.297931), 1.6855143), 0.23445523)
    tail = tl.fma(x, tl.fma(x, tl.fma(x, tail, 0.37355405), -0.35255584), 0.48125437)
    return x * tl.fma(x, tl.fma(x, tail, -0.72134304), LOG2_E)


@triton.jit
def log_softmax(v: tl.tensor, saved: tl.tensor, token: Token, V: tl.constexpr) -> tl.tensor:
    """Of some classes of each row. `saved` points at what the merge saved of the row."""
    max_logit = tl.load(saved + V.fields.saved.max_logit, token.counted, 0.0)
    sum_exp = tl.load(saved + V.fields.saved.sum_exp, token.counted, 1.0)
    logprob = token.scale * (v - max_logit) - tl.log(sum_exp)
    return tl.where(logprob > 0, 0.0, logprob)  # a minimum would hide NaN


@triton.jit
def empty_sums(ROWS: tl.constexpr, LANES: tl.constexpr) -> Sums:
    zero = tl.zeros((ROWS, LANES), tl.float32)
    # A finite first maximum keeps `v - max` from being NaN where v is -inf.
    max_logit = tl.full((ROWS, LANES), LOWEST, tl.float32)
    first = tl.full((ROWS, LANES), NO_CLASS, tl.int32)
    return Sums(max_logit, zero, zero, zero, zero, zero - INFINITY, first)


@triton.jit
def rebased(sums: Sums, max_logit: tl.tensor, scale: tl.tensor) -> Sums:
    """The same sums, measured from a maximum that is at least their own."""
    drop = tl.maximum(sums.max_logit - max_logit, LOWEST)
    keep = tl.exp2(drop * (scale * LOG2_E))
    sum_exp = sums.sum_exp * keep
    sum_logits = sums.sum_logits + sums.sum_weights * drop
    moment = sums.moment * keep + sum_exp * drop
    return Sums(max_logit, sum_exp, sum_logits, sums.sum_weights, moment, sums.best, sums.first)


@triton.jit
def added(a: Sums, b: Sums) -> Sums:
    """Joins sums that are measured from the same maximum."""
    b_wins = (b.best > a.best) | ((b.best == a.best) & (b.first < a.first))
    return Sums(
        a.max_logit,
        a.sum_exp + b.sum_exp,
        a.sum_logits + b.sum_logits,
        a.sum_weights + b.sum_weights,
        a.moment + b.moment,
        tl.where(b_wins, b.best, a.best),
        tl.where(b_wins, b.first, a.first),
    )

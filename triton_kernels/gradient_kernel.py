"""One read of the shard and one write of its gradient, rounded once.

    grad = (exp(z - max z) * (on_exp + on_power * power) - on_class * w) * v'

The target has an `on_exp` of its own, and `at_target` is added inside the brackets.
Each element is read and written by the same thread, so the gradient may overwrite the logits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardloss._contract.plan import Tokens, Upstream

from . import tiles
from .arguments import (
    VECTOR_BYTES,
    Batch,
    Numbers,
    Prepared,
    Rows,
    Strided,
    batch_of,
    make,
    rows_of,
    split,
)
from .formulas import LOG2_E, Token, load_token, squashed
from .tiles import EDGE, PARTIAL, WHOLE, Span, Step

_WANTED_PROGRAMS = 16384  # some 30 waves on an H100, which keeps the last, partial one short
_MIN_STEPS = 2  # per program, to pay for loading the row's coefficients
SMALLEST_POWER = tl.constexpr(-200.0)  # exp2 of it is 0 in float32


class Gradients(NamedTuple):
    """`Upstream`. A stride of -1 marks what is absent."""

    value: Strided
    logsumexp: Strided
    entropy: Strided
    totals: Strided


class Coefficients(NamedTuple):
    peak: tl.tensor
    rate: tl.tensor
    on_exp: tl.tensor
    on_power: tl.tensor
    on_class: tl.tensor
    target_on_exp: tl.tensor
    at_target: tl.tensor
    target_column: tl.tensor
    squash: tl.tensor


class Work(NamedTuple):
    source: Strided
    destination: Strided
    weight: tl.tensor
    row: Coefficients


@triton.jit
def _load_upstream(grad: Strided, row: tl.tensor, token: Token) -> tl.tensor:
    values = tl.zeros(row.shape, tl.float32)
    if grad.stride >= 0:
        values = tl.load(grad.pointer + row.to(tl.int64) * grad.stride, token.counted, 0.0)
    return values


@triton.jit
def _coefficients(
    saved: tl.tensor,
    upstream: Gradients,
    row: tl.tensor,
    token: Token,
    numbers: Numbers,
    V: tl.constexpr,
) -> Coefficients:
    saved += row.to(tl.int64) * V.fields.saved.size
    total = tl.load(saved + V.fields.saved.total, token.counted, 1.0)
    chain = token.gain * numbers.squash if V.softcap else token.gain
    of_value = _load_upstream(upstream.value, row, token) * chain
    if upstream.totals.stride >= 0:
        weight = tl.load(upstream.totals.pointer + V.fields.totals.weight)
        of_value = tl.div_rn(of_value, tl.zeros_like(total) + weight)
    on_softmax = of_value * tl.load(saved + V.fields.saved.on_softmax, token.counted, 0.0)
    on_all = _load_upstream(upstream.logsumexp, row, token) * chain
    of_entropy = _load_upstream(upstream.entropy, row, token) * chain
    if V.entropy:
        on_all -= of_entropy * tl.load(saved + V.fields.saved.excess, token.counted, 0.0)
    return Coefficients(
        peak=tl.load(saved + V.fields.saved.peak, token.counted, 0.0),
        rate=token.gain * LOG2_E,
        on_exp=tl.div_rn(on_softmax + on_all, total),
        on_power=tl.div_rn(of_entropy, total * -LOG2_E),
        on_class=of_value * numbers.share,
        target_on_exp=tl.div_rn(on_all, total),
        at_target=of_value * tl.load(saved + V.fields.saved.at_target, token.counted, 0.0),
        target_column=token.target - numbers.start,
        squash=numbers.squash,
    )


@triton.jit
def _write_step(work: Work, step: Step, KIND: tl.constexpr, V: tl.constexpr) -> None:
    """A whole step must not hold the target."""
    row = work.row
    v = squashed(tiles.load(tiles.pointers(work.source, step, KIND, V), step, KIND), row.squash, V)
    power = (v - row.peak) * row.rate
    factor, is_target = row.on_exp, tiles.is_column(step, row.target_column)
    if KIND != WHOLE:
        factor = tl.where(is_target, row.target_on_exp, factor)
    if V.entropy:
        if not V.softcap:
            power = tl.maximum(power, SMALLEST_POWER)  # 0 * -inf would be NaN
        factor += row.on_power * power
    grad = tl.exp2(power) * factor
    if V.smoothing:
        grad -= row.on_class * tiles.class_weights(work.weight, step, KIND, V)
    if KIND != WHOLE:
        grad = tl.where(is_target, grad + row.at_target, grad)
    if V.softcap:
        grad *= 1.0 - v * v
    tiles.store(tiles.pointers(work.destination, step, KIND, V), grad, step, KIND)


@triton.jit
def _write_span(work: Work, span: Span, V: tl.constexpr) -> None:
    route = tiles.make_route(span, work.row.target_column, V)
    if V.tile.rows == 1:
        for turn in range(route.whole):
            _write_step(work, tiles.whole_step(span, route, turn, V), WHOLE, V)
    for turn in range(route.partial):
        _write_step(work, tiles.partial_step(span, route, turn, V), PARTIAL, V)
    if V.tile.vector > 1:
        _write_step(work, tiles.edge_step(span, V), EDGE, V)


@triton.jit
def _zero_span(destination: Strided, span: Span, V: tl.constexpr) -> None:
    for index in range(tl.cdiv(span.length, V.tile.columns) if V.tile.rows == 1 else 1):
        step = tiles.body_step(span, index, V)
        tl.store(tiles.pointers(destination, step, PARTIAL, V), 0.0, step.exists)
    if V.tile.vector > 1:
        edge = tiles.edge_step(span, V)
        tl.store(tiles.pointers(destination, edge, EDGE, V), 0.0, edge.exists)


@triton.jit
def gradient_kernel(
    logits: Rows,
    out: Rows,
    saved: tl.tensor,
    upstream: Gradients,
    batch: Batch,
    numbers: Numbers,
    length: tl.tensor,  # columns per program
    V: tl.constexpr,
) -> None:
    row = tiles.program_rows(V)
    token = load_token(batch, row, numbers)
    nearest = tl.minimum(row, batch.rows - 1)  # only rows that exist are known to line up
    destination = tiles.row_at(out, nearest)
    coefficients = _coefficients(saved, upstream, row, token, numbers, V)
    work = Work(
        tiles.row_at(logits, nearest), destination, batch.weight + numbers.start, coefficients
    )

    # The program's columns are computed up to `live`, and zero from there on.
    low = tl.zeros_like(row) + tl.program_id(1) * length
    high = tl.where(token.exists, tl.minimum(low + length, numbers.width), low)
    live = tl.where(token.counted, tl.minimum(tl.maximum(numbers.live, low), high), low)
    _write_span(work, tiles.make_span(destination, low, live, V), V)
    if tiles.most(high - live) > 0:
        _zero_span(destination, tiles.make_span(destination, live, high, V), V)


def _line_up(a: Rows, b: Rows, rows: int, size: int) -> bool:
    """Whether each row of both is contiguous and starts equally far from a 16-byte boundary."""
    drift = a.pointer.data_ptr() - b.pointer.data_ptr()
    if a[1:] != b[1:]:
        drift |= (a.outer_stride - b.outer_stride) * size * (rows > a.inner)
        drift |= (a.row_stride - b.row_stride) * size * (rows > 1 and a.inner > 1)
    return bool(a.stride == b.stride == 1 and drift % VECTOR_BYTES == 0)


def gradient(
    call: Prepared, logits: Tensor, out: Tensor, tokens: Tokens, saved: Tensor, upstream: Upstream
) -> None:
    batch, width = batch_of(tokens, saved), call.plan.width
    if batch.rows == 0 or width == 0:
        return
    source, destination = rows_of(logits), rows_of(out)
    contiguous = _line_up(source, destination, batch.rows, call.dtype.itemsize)
    launch, tile = call.row_launcher(
        gradient_kernel, source, contiguous, tokens.weight, upstream.entropy is not None
    )
    most = min(-(-_WANTED_PROGRAMS // batch.rows), -(-width // (_MIN_STEPS * tile.columns)))
    length, spans = split(width, tile, most)
    grads = [make(Strided, (saved, -1))] * len(upstream)
    for index, grad in enumerate(upstream):
        if grad is not None:
            grads[index] = make(Strided, (grad, (*grad.stride(), 0)[0]))
    grid = -(-batch.rows // tile.rows), spans, 1
    launch.run(
        grid, source, destination, saved, make(Gradients, grads), batch, call.numbers, length
    )

"""One read of the shard and one write of its gradient, rounded once.

    grad = (exp(z - max z) * (on_exp + on_power * power) - on_class * w) * v'

The target has an `on_exp` of its own, and `at_target` is added inside the brackets.
Each element is read and written by the same thread, so the gradient may overwrite the logits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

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
    gradients_of,
    line_up,
    rows_of,
)
from ..formulas import (
    LOG2_E,
    SMALLEST_POWER,
    Token,
    averaged,
    load_token,
    load_upstream,
    softcapped,
)
from ..launch import Launcher
from ..tiles import EDGE, PARTIAL, WHOLE, ColumnStep, Span
from ..tuning import Tile, split_gradient
from .launchers import NO_WEIGHTS, Weights, class_weights, row_launcher, row_variant


class Coefficients(NamedTuple):
    max_logit: tl.tensor
    rate: tl.tensor
    on_exp: tl.tensor
    on_power: tl.tensor
    on_class: tl.tensor
    target_on_exp: tl.tensor
    at_target: tl.tensor
    target_column: tl.tensor
    tanh_scale: tl.tensor


class Work(NamedTuple):
    source: Strided
    destination: Strided
    weight: tl.tensor
    row: Coefficients


@triton.jit
def coefficients(
    saved: tl.tensor,
    upstream: UpstreamPointers,
    row: tl.tensor,
    token: Token,
    config: KernelParams,
    V: tl.constexpr,
) -> Coefficients:
    """`saved` points at the row's."""
    sum_exp = tl.load(saved + V.fields.saved.sum_exp, token.counted, 1.0)
    chain = token.scale * config.tanh_scale if V.softcap else token.scale
    of_value = averaged(load_upstream(upstream.value, row, token) * chain, upstream.totals, V)
    on_softmax = of_value * tl.load(saved + V.fields.saved.on_softmax, token.counted, 0.0)
    on_all = load_upstream(upstream.logsumexp, row, token) * chain
    of_entropy = load_upstream(upstream.entropy, row, token) * chain
    if V.entropy:
        on_all -= of_entropy * tl.load(saved + V.fields.saved.excess, token.counted, 0.0)
    return Coefficients(
        max_logit=tl.load(saved + V.fields.saved.max_logit, token.counted, 0.0),
        rate=token.scale * LOG2_E,
        on_exp=tl.div_rn(on_softmax + on_all, sum_exp),
        on_power=tl.div_rn(of_entropy, sum_exp * -LOG2_E),
        on_class=of_value * config.share,
        target_on_exp=tl.div_rn(on_all, sum_exp),
        at_target=of_value * tl.load(saved + V.fields.saved.at_target, token.counted, 0.0),
        target_column=token.target - config.start,
        tanh_scale=config.tanh_scale,
    )


@triton.jit
def derivative(
    x: tl.tensor,
    row: Coefficients,
    is_target: tl.tensor,
    weights: tl.tensor,
    KIND: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """A whole step must not hold the target."""
    v = softcapped(x, row.tanh_scale, V.softcap, V)
    power = (v - row.max_logit) * row.rate
    factor = row.on_exp
    if KIND != WHOLE:
        factor = tl.where(is_target, row.target_on_exp, factor)
    if V.entropy:
        if not V.softcap:
            power = tl.maximum(power, SMALLEST_POWER)  # 0 * -inf would be NaN
        factor += row.on_power * power
    grad = tl.exp2(power) * factor
    if V.smoothing:
        grad -= row.on_class * weights
    if KIND != WHOLE:
        grad = tl.where(is_target, grad + row.at_target, grad)
    if V.softcap:
        grad *= 1.0 - v * v
    return grad


@triton.jit
def _write_step(work: Work, step: ColumnStep, KIND: tl.constexpr, V: tl.constexpr) -> None:
    x = tiles.load(tiles.pointers(work.source, step, KIND, V), step, KIND)
    weights = tiles.class_weights(work.weight, step, KIND, V)
    grad = derivative(x, work.row, tiles.is_column(step, work.row.target_column), weights, KIND, V)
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
def gradient_kernel(
    logits: Rows,
    out: Rows,
    saved: tl.tensor,
    upstream: UpstreamPointers,
    batch: Batch,
    config: KernelParams,
    length: tl.tensor,  # columns per program
    V: tl.constexpr,
) -> None:
    row = tiles.program_rows(V)
    token = load_token(batch, row, config)
    nearest = tl.minimum(row, batch.rows - 1)  # only rows that exist are known to line up
    destination = tiles.row_at(out, nearest)
    saved += row.to(tl.int64) * V.fields.saved.size
    of_row = coefficients(saved, upstream, row, token, config, V)
    source = tiles.row_beside(logits, out, nearest, V)
    work = Work(source, destination, batch.weight + config.start, of_row)

    _write_span(work, tiles.gradient_span(destination, token, config, length, V), V)


def _launcher(
    call: Prepared, lined_up: bool, weights: Weights, entropy: bool, out: torch.dtype
) -> tuple[Launcher, Tile]:
    variant = row_variant(call, weights)._replace(entropy=entropy, dtypes=str(out))
    return row_launcher(call, gradient_kernel, variant, lined_up, out.itemsize)


def gradient(
    call: Prepared,
    logits: Tensor,
    out: Tensor,
    targets: Targets,
    saved: Tensor,
    upstream: Upstream,
) -> None:
    batch = batch_of(targets, saved)
    width = call.plan.width
    if batch.rows == 0 or width == 0:
        return
    source, destination = rows_of(logits), rows_of(out)
    lined_up = line_up(destination, source, batch.rows)
    weights = NO_WEIGHTS if targets.weight is None else class_weights(call, source, targets.weight)
    launch, tile = call.once(_launcher, lined_up, weights, upstream.entropy is not None, out.dtype)
    length, spans = split_gradient(width, batch.rows, tile)
    grads = gradients_of(upstream, saved)
    grid = (-(-batch.rows // tile.rows), spans, 1)
    launch.run(grid, source, destination, saved, grads, batch, call.params, length)

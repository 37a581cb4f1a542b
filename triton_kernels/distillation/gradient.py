"""One read of both shards and one write of the student's gradient, which may replace its logits.

    forward KL: Q - P                  reverse KL: Q * (log(Q / P) - mean)
    JSD: Q * (log(Q / M) - mean)       total variation, acceptance: Q * a slope for its side of P

The merge has worked the target's out already.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer.plan import Soft
from shardloss._buffer.tensors import Targets, Upstream

from .. import tiles
from ..arguments import (
    Batch,
    KernelParams,
    Prepared,
    Rows,
    Strided,
    batch_of,
    line_up,
    rows_of,
    strided,
)
from ..formulas import LN_2, averaged, load_token, load_upstream
from ..tiles import EDGE, PARTIAL, WHOLE, ColumnStep
from ..tuning import split_gradient
from . import overlap, pairs
from .launchers import pair_launcher
from .pairs import Normalisers, Pair, exp_of


class PairWork(NamedTuple):
    pair: Pair
    destination: Strided
    row: Normalisers
    mean: tl.tensor
    slopes: overlap.Slopes
    on_soft: tl.tensor
    on_hard: tl.tensor
    at_target: tl.tensor


@triton.jit
def _write_step(work: PairWork, step: ColumnStep, KIND: tl.constexpr, V: tl.constexpr) -> None:
    pair = work.pair
    row = work.row
    v, u = pairs.load_pair(pair, step, KIND, V)
    gap, teacher_gap = v - row.max_logit, u - row.teacher_max
    q = exp_of(gap, pair.soft.scale) * row.share
    p = exp_of(teacher_gap, pair.soft.teacher_scale) * row.teacher_share
    if V.overlap:
        grad = overlap.gradient(gap, teacher_gap, row, work.slopes, pair, V)
    elif V.reads_twice:
        q_is_larger, of_larger, drop = pairs.mixture_of(gap, teacher_gap, row.shift, pair, V)
        of_q = tl.where(q_is_larger, of_larger, of_larger + drop)
        grad = q * tl.fma(of_q, LN_2, work.mean * -1.0)
    elif V.reverse:
        grad = q * (pairs.log_ratio(gap, teacher_gap, row.shift, pair) - work.mean)
    else:
        grad = q - p
    grad *= work.on_soft
    if V.hard:
        scale = pair.hard_scale if V.second_scale else pair.soft.scale  # then it is Q's exponential
        grad = tl.fma(work.on_hard, exp_of(gap, scale), grad)
    if KIND != WHOLE:
        grad = tl.where(tiles.is_column(step, pair.target_column), work.at_target, grad)
    if V.softcap:
        grad *= tl.fma(-v, v, 1.0)
    tiles.store(tiles.pointers(work.destination, step, KIND, V), grad, step, KIND)


@triton.jit
def pair_gradient_kernel(
    logits: Rows,
    teacher: Rows,
    out: Rows,
    saved: tl.tensor,
    upstream: Strided,
    totals: Strided,
    batch: Batch,
    config: KernelParams,
    soft: Soft,
    length: tl.tensor,  # columns per program
    V: tl.constexpr,
) -> None:
    row = tiles.program_rows(V)
    token = load_token(batch, row, config)
    nearest = tl.minimum(row, batch.rows - 1)  # only rows that exist are known to line up
    student = tiles.row_at(logits, nearest)
    theirs = tiles.row_beside(teacher, logits, nearest, V)
    of_loss = averaged(load_upstream(upstream, row, token), totals, V)
    if V.softcap:
        of_loss *= config.tanh_scale
    kept = saved + row.to(tl.int64) * V.fields.pair_saved.size
    hard_share = tl.load(kept + V.fields.pair_saved.hard_share, token.counted, 0.0)
    mean = tl.load(kept + V.fields.pair_saved.mean, token.counted, 0.0)
    above = tl.load(kept + V.fields.pair_saved.above, token.counted, 0.0)
    exponent = tl.load(kept + V.fields.pair_saved.exponent, token.counted, 0.0)
    work = PairWork(
        pair=pairs.make_pair(student, theirs, token, config, soft),
        destination=tiles.row_beside(out, logits, nearest, V),
        row=pairs.load_normalisers(kept, token, V),
        mean=mean,
        slopes=overlap.slopes_of(mean, above, exponent),
        on_soft=of_loss
        * soft.soft_weight
        * soft.scale
        * (soft.one_minus_beta if V.reads_twice else 1.0),
        on_hard=of_loss * soft.hard_weight * config.scale * hard_share,
        at_target=of_loss * tl.load(kept + V.fields.pair_saved.at_target, token.counted, 0.0),
    )

    span = tiles.gradient_span(work.destination, token, config, length, V)
    route = tiles.make_route(span, work.pair.target_column, V)
    if V.tile.rows == 1:
        for turn in range(route.whole):
            _write_step(work, tiles.whole_step(span, route, turn, V), WHOLE, V)
    for turn in range(route.partial):
        _write_step(work, tiles.partial_step(span, route, turn, V), PARTIAL, V)
    if V.tile.vector > 1:
        _write_step(work, tiles.edge_step(span, V), EDGE, V)


def pair_gradient(
    call: Prepared,
    logits: Tensor,
    teacher: Tensor,
    out: Tensor,
    targets: Targets,
    saved: Tensor,
    upstream: Upstream,
) -> None:
    plan = call.plan
    batch = batch_of(targets, saved)
    if batch.rows == 0 or plan.width == 0:
        return
    *sources, destination = tensors = rows_of(logits), rows_of(teacher), rows_of(out)
    lined_up = all(line_up(destination, source, batch.rows) for source in sources)
    launch, tile = call.once(
        pair_launcher, pair_gradient_kernel, teacher.dtype, lined_up, out.dtype
    )
    length, spans = split_gradient(plan.width, batch.rows, tile)
    grads = strided(upstream.value, saved), strided(upstream.totals, saved)
    grid = -(-batch.rows // tile.rows), spans, 1
    launch.run(grid, *tensors, saved, *grads, batch, call.params, plan.soft, length)

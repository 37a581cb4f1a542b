"""The second read of every divergence but a KL, once both normalisers are known."""

import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer.plan import Soft
from shardloss._buffer.tensors import Targets

from .. import tiles
from ..arguments import Batch, KernelParams, Prepared, Rows, batch_of, line_up, rows_of
from ..formulas import LN_2, load_token, zeros
from ..lanes import by_lane, lane_sum, masked, row_sum
from ..tiles import EDGE, PARTIAL, WHOLE, ColumnStep, Span
from ..tuning import split
from . import overlap, pairs
from .launchers import pair_launcher, sums_dtype
from .pairs import Normalisers, Pair, exp_of


@triton.jit
def _absorb(
    sums: tl.tuple,
    pair: Pair,
    row: Normalisers,
    step: ColumnStep,
    KIND: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """Add the JSD's Q * log2(Q / M) and P * log2(P / M), not yet normalised."""
    v, u = pairs.load_pair(pair, step, KIND, V)
    gap, teacher_gap = v - row.max_logit, u - row.teacher_max
    others = step.exists & ~tiles.is_column(step, pair.target_column)
    q = masked(exp_of(gap, pair.soft.scale), others, 0.0, KIND)
    p = masked(exp_of(teacher_gap, pair.soft.teacher_scale), others, 0.0, KIND)
    of_q, of_p = sums
    q_is_larger, of_larger, drop = pairs.mixture_of(gap, teacher_gap, row.shift, pair, V)
    of_q = tl.fma(q, of_larger, of_q)
    of_p = tl.fma(p, of_larger, of_p)
    of_q = tl.where(q_is_larger, of_q, tl.fma(q, drop, of_q))
    of_p = tl.where(q_is_larger, tl.fma(p, drop, of_p), of_p)
    return of_q, of_p


@triton.jit
def _scan(pair: Pair, row: Normalisers, span: Span, V: tl.constexpr) -> tl.tuple:
    """Return each lane's sums. Until then each column has its own, so a term is one instruction."""
    low, high, body, length = span
    edges = 1
    if V.tile.rows == 1 and V.tile.vector > 1:
        # A last step that is nearly empty costs more than its elements do as part of the edge.
        spare = length % V.tile.columns
        length -= tl.where(spare <= 3 * V.tile.edge, spare, 0)
        length = length // V.tile.vector * V.tile.vector  # or Triton 3.6 loads single elements
        edges = tl.cdiv(high - low - length, V.tile.edge)
    span = Span(low, high, body, length)
    route = tiles.make_route(span, pair.target_column, V)
    zero = zeros(V.tile.rows, V.tile.columns, tl.float32)
    sums = zero, zero
    if V.tile.rows == 1:
        for turn in range(route.whole):
            sums = _absorb(sums, pair, row, tiles.whole_step(span, route, turn, V), WHOLE, V)
    for turn in range(route.partial):
        sums = _absorb(sums, pair, row, tiles.partial_step(span, route, turn, V), PARTIAL, V)
    of_q, of_p = lane_sum(by_lane(sums[0], V)), lane_sum(by_lane(sums[1], V))
    if V.tile.vector > 1:
        edge_zero = zeros(V.tile.rows, V.tile.edge, tl.float32)
        edge_sums = edge_zero, edge_zero
        for turn in range(edges):
            step = tiles.edge_step(Span(low + turn * V.tile.edge, high, body, length), V)
            edge_sums = _absorb(edge_sums, pair, row, step, EDGE, V)
        of_q += lane_sum(by_lane(edge_sums[0], V))
        of_p += lane_sum(by_lane(edge_sums[1], V))
    return of_q, of_p


@triton.jit
def pair_sums_kernel(
    logits: Rows,
    teacher: Rows,
    saved: tl.tensor,
    out: tl.tensor,  # [programs per row, sums, rows]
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
    pair = pairs.make_pair(student, theirs, token, config, soft)
    both = pairs.load_normalisers(saved + row.to(tl.int64) * V.fields.pair_saved.size, token, V)

    span = tiles.statistics_span(student, token, config, length, V)
    if V.overlap:
        sums = overlap.scan(pair, both, span, V)
    else:
        of_q, of_p = _scan(pair, both, span, V)
        sums = row_sum(of_q * (both.share * LN_2)), row_sum(of_p * (both.teacher_share * LN_2))
    out += tl.program_id(1).to(tl.int64) * len(sums) * batch.rows + row
    for index in tl.static_range(len(sums)):
        tl.store(out + tl.cast(batch.rows, tl.int64) * index, sums[index], token.exists)


def pair_sums(
    call: Prepared, logits: Tensor, teacher: Tensor, targets: Targets, saved: Tensor
) -> Tensor:
    plan = call.plan
    batch = batch_of(targets, saved)
    both = (rows_of(logits), rows_of(teacher))
    launch, tile = call.once(
        pair_launcher, pair_sums_kernel, teacher.dtype, line_up(*both, batch.rows)
    )
    length, spans = split(plan.valid_width, tile, plan.parts)
    out = saved.new_empty(spans, 4 if plan.sums_overlap else 2, batch.rows, dtype=sums_dtype(plan))
    grid = -(-batch.rows // tile.rows) or 1, spans, 1
    launch.run(grid, *both, saved, out, batch, call.params, plan.soft, length)
    return out.sum(0) if spans > 1 else out.squeeze(0)

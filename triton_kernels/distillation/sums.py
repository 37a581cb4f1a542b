"""The second read of the JSD and the total variation, once both normalisers are known."""

import triton
import triton.language as tl
from torch import Tensor

from shardloss._contract.plan import Soft
from shardloss._contract.tensors import Targets

from .. import tiles
from ..arguments import Batch, KernelParams, Prepared, Rows, batch_of, line_up, rows_of
from ..formulas import load_token
from ..lanes import by_lane, lane_sum, masked, row_sum
from ..tiles import EDGE, PARTIAL, WHOLE, Step
from ..tuning import split
from . import pairs
from .launchers import pair_launcher
from .pairs import Normalisers, Pair


@triton.jit
def _absorb(
    sums: tl.tuple, pair: Pair, row: Normalisers, step: Step, KIND: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    v, u = pairs.load_pair(pair, step, KIND, V)
    q, p, ratio = pairs.normalised(v, u, pair, row)
    slope, other = pairs.class_terms(q, p, ratio, pair.soft, V)
    others = step.exists & ~tiles.is_column(step, pair.target_column)
    return (
        sums[0] + lane_sum(by_lane(masked(q * slope, others, 0.0, KIND), V)),
        sums[1] + lane_sum(by_lane(masked(other, others, 0.0, KIND), V)),
    )


@triton.jit
def pair_sums_kernel(
    logits: Rows,
    teacher: Rows,
    saved: tl.tensor,
    out: tl.tensor,  # [programs per row, 2, rows]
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
    pair = pairs.make_pair(student, tiles.row_at(teacher, nearest), token, config, soft)
    both = pairs.load_normalisers(saved + row.to(tl.int64) * V.fields.pair_saved.size, token, V)

    span = tiles.statistics_span(student, token, config, length, V)
    route = tiles.make_route(span, pair.target_column, V)
    zero = pairs.empty_sums(V.tile.rows, V.tile.lanes).sum_exp
    sums = zero, zero
    if V.tile.rows == 1:
        for turn in range(route.whole):
            sums = _absorb(sums, pair, both, tiles.whole_step(span, route, turn, V), WHOLE, V)
    for turn in range(route.partial):
        sums = _absorb(sums, pair, both, tiles.partial_step(span, route, turn, V), PARTIAL, V)
    if V.tile.vector > 1:
        sums = _absorb(sums, pair, both, tiles.edge_step(span, V), EDGE, V)
    out += tl.program_id(1).to(tl.int64) * 2 * batch.rows
    tl.store(out + row, row_sum(sums[0]), token.exists)
    tl.store(out + batch.rows + row, row_sum(sums[1]), token.exists)


def pair_sums(
    call: Prepared, logits: Tensor, teacher: Tensor, targets: Targets, saved: Tensor
) -> Tensor:
    plan, batch, both = call.plan, batch_of(targets, saved), (rows_of(logits), rows_of(teacher))
    launch, tile = call.once(
        pair_launcher, pair_sums_kernel, teacher.dtype, line_up(*both, batch.rows)
    )
    length, spans = split(plan.valid_width, tile, plan.parts)
    out = saved.new_empty(spans, 2, batch.rows)
    grid = -(-batch.rows // tile.rows) or 1, spans, 1
    launch.run(grid, *both, saved, out, batch, call.params, plan.soft, length)
    return out.sum(0) if spans > 1 else out.squeeze(0)

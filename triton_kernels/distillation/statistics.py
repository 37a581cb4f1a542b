"""One read of the student's and the teacher's shards: both softmaxes, and either KL's sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss._contract.plan import Soft, Tokens

from .. import checks, tiles
from ..arguments import Batch, Numbers, Prepared, Rows, batch_of, line_up, rows_of
from ..formulas import INFINITY, load_token, record_of
from ..lanes import by_lane, lane_max, lane_sum, masked, per_element, row_max, row_sum
from ..tiles import EDGE, PARTIAL, WHOLE, Span, Step
from ..tuning import split
from . import pairs
from .launchers import pair_launcher
from .pairs import Pair, PairSums, exp_of


@triton.jit
def _absorb(
    sums: PairSums, pair: Pair, step: Step, KIND: tl.constexpr, V: tl.constexpr
) -> PairSums:
    v, u = pairs.load_pair(pair, step, KIND, V)
    others = by_lane(step.exists & ~tiles.is_column(step, pair.target_column), V)
    v = masked(by_lane(v, V), others, -INFINITY, KIND)
    u = masked(by_lane(u, V), others, -INFINITY, KIND)
    peak = tl.maximum(sums.peak, lane_max(v))
    teacher_peak = tl.maximum(sums.teacher_peak, lane_max(u))
    gap, teacher_gap = v - per_element(peak), u - per_element(teacher_peak)
    q, p = exp_of(gap, pair.soft.gain), exp_of(teacher_gap, pair.soft.teacher_gain)
    total, cross = lane_sum(exp_of(gap, pair.hard_gain) if V.second_gain else q), sums.cross
    if not V.mixture:
        under = q if V.reverse else p
        cross = lane_sum(tl.where(under > 0, under * (gap - pair.relative * teacher_gap), 0.0))
    more = PairSums(peak, total, lane_sum(q), teacher_peak, lane_sum(p), cross)
    return pairs.joined(pairs.rebased(sums, peak, teacher_peak, pair, V), more)


@triton.jit
def _scan(pair: Pair, span: Span, V: tl.constexpr) -> PairSums:
    sums = pairs.empty_sums(V.tile.rows, V.tile.lanes)
    route = tiles.make_route(span, pair.target_column, V)
    if V.tile.rows == 1:
        for turn in range(route.whole):
            sums = _absorb(sums, pair, tiles.whole_step(span, route, turn, V), WHOLE, V)
    for turn in range(route.partial):
        sums = _absorb(sums, pair, tiles.partial_step(span, route, turn, V), PARTIAL, V)
    if V.tile.vector > 1:
        sums = _absorb(sums, pair, tiles.edge_step(span, V), EDGE, V)
    return pairs.rebased(sums, row_max(sums.peak), row_max(sums.teacher_peak), pair, V)


@triton.jit
def pair_statistics_kernel(
    logits: Rows,
    teacher: Rows,
    buffer: tl.tensor,
    batch: Batch,
    numbers: Numbers,
    soft: Soft,
    entry: tl.tuple,
    length: tl.tensor,  # columns per program
    V: tl.constexpr,
) -> None:
    row, part = tiles.program_rows(V), tl.program_id(1)
    token = load_token(batch, row, numbers)
    nearest = tl.minimum(row, batch.rows - 1)  # only rows that exist are known to line up
    student, theirs = tiles.row_at(logits, nearest), tiles.row_at(teacher, nearest)
    pair = pairs.make_pair(student, theirs, token, numbers, soft)
    sums = _scan(pair, tiles.statistics_span(student, token, numbers, length, V), V)

    record = record_of(buffer, row, numbers)
    slot = record + checks.own_slot(numbers, part, V)
    tl.store(slot + V.fields.slot.peak, sums.peak, token.exists)
    tl.store(slot + V.fields.slot.total, row_sum(sums.total), token.exists)
    tl.store(slot + V.fields.slot.soft_total, row_sum(sums.soft_total), token.exists)
    tl.store(slot + V.fields.slot.teacher_peak, sums.teacher_peak, token.exists)
    tl.store(slot + V.fields.slot.teacher_total, row_sum(sums.teacher_total), token.exists)
    tl.store(slot + V.fields.slot.cross, row_sum(sums.cross), token.exists)
    if part == 0:
        column = pair.target_column
        picked = tiles.pick(student, column, numbers.squash, numbers, V.softcap, V)
        tl.store(record + V.fields.record.picked, picked, token.exists)
        picked = tiles.pick(theirs, column, soft.teacher_squash, numbers, V.teacher_softcap, V)
        tl.store(record + numbers.tail, picked, token.exists)
        checks.open_record(record, batch, token, numbers, V)
        if tl.program_id(0) == 0:
            checks.store_header(buffer, entry, numbers, V)


def pair_statistics(call: Prepared, logits: Tensor, teacher: Tensor, tokens: Tokens) -> Tensor:
    plan, rows = call.plan, tokens.target.numel()
    buffer = logits.new_empty(plan.buffer_size(rows), dtype=torch.float32)
    both = rows_of(logits), rows_of(teacher)
    launch, tile = call.once(
        pair_launcher, pair_statistics_kernel, teacher.dtype, line_up(*both, rows)
    )
    length, spans = split(plan.live, tile, plan.parts)
    grid, batch = (-(-rows // tile.rows) or 1, spans, 1), batch_of(tokens, buffer)
    launch.run(grid, *both, buffer, batch, call.numbers, plan.soft, plan.entry, length)
    return buffer

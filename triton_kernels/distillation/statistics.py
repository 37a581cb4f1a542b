"""One read of the student's and the teacher's shards: both softmaxes, and either KL's sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer.plan import Soft
from shardloss._buffer.tensors import Targets

from .. import checks, tiles
from ..arguments import (
    Batch,
    KernelParams,
    NotesPointer,
    Prepared,
    Rows,
    batch_of,
    line_up,
    rows_of,
)
from ..formulas import INFINITY, load_token, record_of
from ..lanes import by_lane, lane_max, lane_sum, masked, per_element, row_max, row_sum
from ..tiles import EDGE, PARTIAL, WHOLE, ColumnStep, Span
from ..tuning import split
from . import pairs
from .launchers import pair_launcher
from .pairs import Pair, PairSums, exp_of


@triton.jit
def _absorb(
    sums: PairSums, pair: Pair, step: ColumnStep, KIND: tl.constexpr, V: tl.constexpr
) -> PairSums:
    v, u = pairs.load_pair(pair, step, KIND, V)
    others = by_lane(step.exists & ~tiles.is_column(step, pair.target_column), V)
    v = masked(by_lane(v, V), others, -INFINITY, KIND)
    u = masked(by_lane(u, V), others, -INFINITY, KIND)
    max_logit = tl.maximum(sums.max_logit, lane_max(v))
    teacher_max = tl.maximum(sums.teacher_max, lane_max(u))
    gap, teacher_gap = v - per_element(max_logit), u - per_element(teacher_max)
    q, p = exp_of(gap, pair.soft.scale), exp_of(teacher_gap, pair.soft.teacher_scale)
    sum_exp = lane_sum(exp_of(gap, pair.hard_scale) if V.second_scale else q)
    cross = sums.cross
    if not V.reads_twice:
        under = q if V.reverse else p
        cross = lane_sum(tl.where(under > 0, under * pairs.apart(gap, teacher_gap, pair), 0.0))
    more = PairSums(max_logit, sum_exp, lane_sum(q), teacher_max, lane_sum(p), cross)
    return pairs.joined(pairs.rebased(sums, max_logit, teacher_max, pair, V), more)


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
    return pairs.rebased(sums, row_max(sums.max_logit), row_max(sums.teacher_max), pair, V)


@triton.jit
def pair_statistics_kernel(
    logits: Rows,
    teacher: Rows,
    buffer: tl.tensor,
    batch: Batch,
    config: KernelParams,
    soft: Soft,
    entry: tl.tuple,
    notes: NotesPointer,
    length: tl.tensor,  # columns per program
    V: tl.constexpr,
) -> None:
    row = tiles.program_rows(V)
    part = tl.program_id(1)
    token = load_token(batch, row, config)
    nearest = tl.minimum(row, batch.rows - 1)  # only rows that exist are known to line up
    student = tiles.row_at(logits, nearest)
    theirs = tiles.row_beside(teacher, logits, nearest, V)
    pair = pairs.make_pair(student, theirs, token, config, soft)
    sums = _scan(pair, tiles.statistics_span(student, token, config, length, V), V)

    record = record_of(buffer, row, config)
    slot = record + checks.own_slot(config, part, V)
    tl.store(slot + V.fields.slot.max_logit, sums.max_logit, token.exists)
    tl.store(slot + V.fields.slot.sum_exp, row_sum(sums.sum_exp), token.exists)
    tl.store(slot + V.fields.slot.soft_sum_exp, row_sum(sums.soft_sum_exp), token.exists)
    tl.store(slot + V.fields.slot.teacher_max, sums.teacher_max, token.exists)
    tl.store(slot + V.fields.slot.teacher_sum_exp, row_sum(sums.teacher_sum_exp), token.exists)
    tl.store(slot + V.fields.slot.cross, row_sum(sums.cross), token.exists)
    if part == 0:
        column = pair.target_column
        picked = tiles.pick(student, column, config.tanh_scale, config, V.softcap, V)
        tl.store(record + V.fields.record.picked, picked, token.exists)
        picked = tiles.pick(theirs, column, soft.teacher_tanh_scale, config, V.teacher_softcap, V)
        tl.store(record + config.tail, picked, token.exists)
        checks.open_record(record, batch, token, config, V)
        if tl.program_id(0) == 0:
            checks.store_header(buffer, entry, notes, config, V)


def pair_statistics(call: Prepared, logits: Tensor, teacher: Tensor, targets: Targets) -> Tensor:
    plan = call.plan
    rows = targets.target.numel()
    buffer = logits.new_empty(plan.buffer_size(rows), dtype=torch.float32)
    both = rows_of(logits), rows_of(teacher)
    launch, tile = call.once(
        pair_launcher, pair_statistics_kernel, teacher.dtype, line_up(*both, rows)
    )
    length, spans = split(plan.valid_width, tile, plan.parts)
    grid = (-(-rows // tile.rows) or 1, spans, 1)
    batch = batch_of(targets, buffer)
    launch.run(
        grid, *both, buffer, batch, call.params, plan.soft, plan.entry, call.notes(buffer), length
    )
    return buffer

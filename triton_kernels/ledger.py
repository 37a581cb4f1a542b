"""Writing, sending and judging the notes of backward passes; see `shardloss._contract.ledger`."""

import triton
import triton.language as tl
from torch import Tensor

from shardloss._contract import faults, fields, ledger, plan
from shardloss._contract.tensors import Targets, Upstream

from .arguments import (
    Batch,
    Gradients,
    KernelParams,
    Notes,
    Prepared,
    Strided,
    Variant,
    batch_of,
    gradients_of,
)
from .formulas import INFINITY, averaged, load_token, load_upstream
from .launch import Launcher

RANKS = tl.constexpr(plan.MAX_WORLD_SIZE)
PROJECTIONS = tl.constexpr(fields.PROJECTIONS)
CALLS_MASK, TURN_FACTOR = tl.constexpr(ledger.CALLS_MASK), tl.constexpr(ledger.TURN_FACTOR)
SPREAD, SMALLEST_NORM = tl.constexpr(ledger.SPREAD), tl.constexpr(ledger.SMALLEST_NORM)
OF_ID, OF_PLACE, MIXING = map(tl.constexpr, faults.DIGEST_FACTORS)
STEP = tl.constexpr(256)  # rows


@triton.jit
def _terms(grad: tl.tensor, mixed: tl.tensor, RESULT: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Return what the rows' gradients of one result add to each note, as `[rows, 8]`."""
    field = tl.arange(0, 8)[None, :]
    bit = tl.maximum(field - V.fields.notes.projections, 0) + (16 + RESULT * PROJECTIONS)
    signed = tl.where((mixed >> bit.to(tl.uint32)) & 1 != 0, -grad, grad)
    return tl.where(field == V.fields.notes.squares, grad * grad, signed)


@triton.jit
def add_note(
    notes: Notes,
    saved: Strided,
    upstream: Gradients,
    batch: Batch,
    config: KernelParams,
    V: tl.constexpr,
) -> None:
    """One program walks all rows, a few bytes each."""
    sums, calls = tl.zeros((STEP, 8), tl.float32), tl.zeros((STEP, 1), tl.uint32)
    for block in range(0, batch.rows, STEP):
        row = block + tl.arange(0, STEP)[:, None]
        token = load_token(batch, row, config)
        top = tl.load(saved.pointer + row.to(tl.int64) * saved.stride, token.counted, 0.0)
        top = tl.where(top == 0, 0.0, top).to(tl.uint32, bitcast=True)
        mixed = token.target.to(tl.uint32) * OF_ID + row.to(tl.uint32) * OF_PLACE + top * MIXING
        mixed += (tl.zeros_like(row) + notes.turn).to(tl.uint32) * TURN_FACTOR
        mixed = (mixed ^ mixed >> 15) * MIXING
        mixed = tl.where(token.counted, mixed ^ mixed >> 13, 0)
        scale = tl.where(token.counted, averaged(token.scale, upstream.totals, V), 0.0)
        calls += mixed
        sums += _terms(load_upstream(upstream.value, row, token) * scale, mixed, 0, V)
        sums += _terms(load_upstream(upstream.logsumexp, row, token) * scale, mixed, 1, V)
        sums += _terms(load_upstream(upstream.entropy, row, token) * scale, mixed, 2, V)
    field = tl.arange(0, 8)
    before = tl.load(notes.pointer + field, field < V.fields.notes.size, 0.0)
    after = before + tl.where(field == V.fields.notes.passes, 1.0, tl.sum(sums, 0))
    is_digest = field == V.fields.notes.calls
    digest = (tl.where(is_digest, before, 0.0).to(tl.uint32) + tl.sum(calls)) & CALLS_MASK
    tl.debug_barrier()  # every thread has read them
    after = tl.where(is_digest, digest.to(tl.float32), after)
    tl.store(notes.pointer + field, after, field < V.fields.notes.size)


@triton.jit
def note_upstream_kernel(
    notes: Notes,
    saved: Strided,
    upstream: Gradients,
    batch: Batch,
    config: KernelParams,
    V: tl.constexpr,
) -> None:
    add_note(notes, saved, upstream, batch, config, V)


@triton.jit
def send_notes(notes: Notes, place: tl.tensor, V: tl.constexpr) -> None:
    """Move them to their `place` in this rank's entry."""
    field = tl.arange(0, 8)
    present = field < tl.where(notes.turn >= 0, V.fields.notes.size, 0)
    values = tl.load(notes.pointer + field, present, 0.0)
    squares = tl.load(notes.pointer + V.fields.notes.squares, notes.turn >= 0, 0.0)
    usable = tl.where(squares < INFINITY, V.fields.notes.size, V.fields.notes.squares)
    values = tl.where(field < usable, values, -1.0)
    tl.debug_barrier()  # every thread has read them
    tl.store(place + field, values, field < V.fields.notes.size)
    tl.store(notes.pointer + field, 0.0, present)


@triton.jit
def _range(place: tl.tensor, among: tl.tensor) -> tl.tuple:
    return tl.min(tl.load(place, among, INFINITY)), tl.max(tl.load(place, among, -INFINITY))


@triton.jit
def judge_notes(header: tl.tensor, world: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Return whether the ranks' calls differ, and whether their upstream gradients do."""
    rank = tl.arange(0, RANKS)
    notes = header + rank * V.fields.entry.size + V.fields.entry.notes
    passes = tl.load(notes + V.fields.notes.passes, rank < world, -1.0)
    among = passes == tl.max(passes)
    least_calls, most_calls = _range(notes + V.fields.notes.calls, among)
    least_squares, most_squares = _range(notes + V.fields.notes.squares, among)
    norm = tl.sqrt(tl.maximum(most_squares, 0.0))
    differ = norm - tl.sqrt(tl.maximum(least_squares, 0.0)) > SPREAD * norm
    for index in tl.static_range(PROJECTIONS):
        least, most = _range(notes + V.fields.notes.projections + index, among)
        differ |= most - least > SPREAD * tl.maximum(norm, tl.maximum(most, -least))
    return least_calls != most_calls, differ & (least_squares >= 0) & (norm > SMALLEST_NORM)


def _launcher(call: Prepared) -> Launcher:
    return call.launcher(
        note_upstream_kernel, Variant(call.plan.fields), num_warps=8, sanitize_overflow=False
    )


def note_upstream(call: Prepared, targets: Targets, saved: Tensor, upstream: Upstream) -> None:
    assert call.ledger is not None
    notes, batch = Notes(call.ledger.notes, call.ledger.turn()), batch_of(targets, saved)
    given = Strided(saved, saved.stride(0)), gradients_of(upstream, saved)
    call.once(_launcher).run((1, 1, 1), notes, *given, batch, call.params)

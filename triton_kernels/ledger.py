"""Writing, sending and judging the notes of backward passes; see `shardloss._checks.ledger`."""

import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer import fields
from shardloss._buffer.tensors import Targets, Upstream, new_tuple
from shardloss._checks import faults, ledger

from .arguments import (
    Batch,
    KernelParams,
    NotesPointer,
    Prepared,
    Strided,
    UpstreamPointers,
    Variant,
    batch_of,
    gradients_of,
)
from .formulas import INFINITY, averaged, block_of_rows, load_token, load_upstream
from .launch import Launcher

PROJECTIONS = tl.constexpr(fields.PROJECTIONS)
CALLS_MASK = tl.constexpr(ledger.CALLS_MASK)
TURN_FACTOR = tl.constexpr(ledger.TURN_FACTOR)
CALLS_SHIFT = tl.constexpr(ledger.CALLS_SHIFT)
SPREAD = tl.constexpr(faults.UPSTREAM_SPREAD)
SMALLEST_NORM = tl.constexpr(faults.SMALLEST_NORM)
OF_ID, OF_PLACE, MIXING = map(tl.constexpr, faults.DIGEST_FACTORS)
SIZE = tl.constexpr(fields.SECTIONS * fields.NOTES.size)  # of a ledger
ROWS = 256  # of a program


@triton.jit
def _is_digest(field: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return (field >= V.fields.notes.calls) & (field < V.fields.notes.squares)


@triton.jit
def _terms(grad: tl.tensor, mixed: tl.tensor, RESULT: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Return what the rows' gradients of one result add to each note, as `[rows, 8]`."""
    field = tl.arange(0, 8)[None, :]
    bit = tl.maximum(field - V.fields.notes.projections, 0) + (16 + RESULT * PROJECTIONS)
    grad = tl.where(grad == grad, grad, INFINITY)  # a NaN's sign would depend on the sum's order
    signed = tl.where((mixed >> bit.to(tl.uint32)) & 1 != 0, -grad, grad)
    return tl.where(field == V.fields.notes.squares, grad * grad, signed)


@triton.jit
def note_upstream_kernel(
    notes: NotesPointer,
    saved: Strided,
    upstream: UpstreamPointers,
    batch: Batch,
    config: KernelParams,
    V: tl.constexpr,
) -> None:
    """Each program adds its own rows. The order of those sums matters far less than `SPREAD`."""
    row = block_of_rows(V)
    token = load_token(batch, row, config)
    top = tl.load(saved.pointer + row.to(tl.int64) * saved.stride, token.counted, 0.0)
    top = tl.where(top == 0, 0.0, top).to(tl.uint32, bitcast=True)
    mixed = token.target.to(tl.uint32) * OF_ID + row.to(tl.uint32) * OF_PLACE + top * MIXING
    mixed += (tl.zeros_like(row) + notes.number).to(tl.uint32) * TURN_FACTOR
    mixed = (mixed ^ mixed >> 15) * MIXING
    mixed = tl.where(token.counted, mixed ^ mixed >> 13, 0)
    scale = tl.where(token.counted, averaged(token.scale, upstream.totals, V), 0.0)
    terms = _terms(load_upstream(upstream.value, row, token) * scale, mixed, 0, V)
    terms += _terms(load_upstream(upstream.logsumexp, row, token) * scale, mixed, 1, V)
    terms += _terms(load_upstream(upstream.entropy, row, token) * scale, mixed, 2, V)

    field = tl.arange(0, 8)
    is_first = (tl.program_id(0) == 0).to(tl.float32)
    sums = tl.where(field == V.fields.notes.passes, is_first, tl.sum(terms, 0))
    tl.atomic_add(notes.pointer + field, sums, ~_is_digest(field, V), sem="relaxed")
    digests = (notes.pointer + V.fields.notes.calls).to(tl.pointer_type(tl.uint32))
    tl.atomic_add(digests, tl.sum(mixed), sem="relaxed")
    tl.atomic_add(digests + 1, tl.sum(mixed >> CALLS_SHIFT), sem="relaxed")


@triton.jit
def send_notes(notes: NotesPointer, place: tl.tensor, V: tl.constexpr) -> None:
    """Move them to their `place` in this rank's entry."""
    tl.static_assert(SIZE <= 32)
    lane = tl.arange(0, 32)
    field = lane % V.fields.notes.size
    present = lane < tl.where(notes.number >= 0, SIZE, 0)
    values = tl.load(notes.pointer + lane, present, 0.0)
    digests = values.to(tl.int32, bitcast=True) & CALLS_MASK
    values = tl.where(_is_digest(field, V), digests.to(tl.float32), values)
    values += tl.where((field == V.fields.notes.passes) & (values > 0), notes.number, 0)
    squares = tl.load(notes.pointer + lane - field + V.fields.notes.squares, present, 0.0)
    values = tl.where((field < V.fields.notes.squares) | (squares < INFINITY), values, -1.0)
    tl.debug_barrier()  # every thread has read them
    tl.store(place + lane, values, lane < SIZE)
    tl.store(notes.pointer + lane, 0.0, present)


@triton.jit
def _pair(notes: tl.tensor, exists: tl.tensor, other: tl.tensor, field: tl.constexpr) -> tl.tuple:
    return tl.load(notes + field, exists, 0.0), tl.where(exists, tl.load(other + field), 0.0)


@triton.jit
def compare_notes(
    notes: tl.tensor, exists: tl.tensor, other: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """Return which ranks differ from an `other` that has notes: in calls, and in gradients."""
    passes, other_passes = _pair(notes, exists, other, V.fields.notes.passes)
    same_calls = passes > 0
    for index in tl.static_range(2):
        digest, other_digest = _pair(notes, exists, other, V.fields.notes.calls + index)
        same_calls &= digest == other_digest
    squares, other_squares = _pair(notes, exists, other, V.fields.notes.squares)
    least = tl.minimum(squares, other_squares)
    norm = tl.sqrt(tl.maximum(squares, other_squares))
    differ = norm - tl.sqrt(least) > SPREAD * norm
    for index in tl.static_range(PROJECTIONS):
        a, b = _pair(notes, exists, other, V.fields.notes.projections + index)
        differ |= tl.abs(a - b) > SPREAD * tl.maximum(norm, tl.maximum(tl.abs(a), tl.abs(b)))
    usable = same_calls & (least >= 0) & (norm > SMALLEST_NORM)
    return exists & (passes == other_passes) & ~same_calls, usable & differ


def _launcher(call: Prepared) -> Launcher:
    variant = Variant(call.plan.fields, rows=ROWS)
    # With fused multiply-adds, the threads of a sum of squares would round differently.
    options = {"sanitize_overflow": False, "enable_fp_fusion": False}
    return call.launcher(note_upstream_kernel, variant, **options)


def note_upstream(
    call: Prepared, targets: Targets, saved: Tensor, upstream: Upstream, section: int
) -> None:
    assert call.ledger is not None
    notes = new_tuple(NotesPointer, (call.ledger.sections[section], call.ledger.turn()))
    batch = batch_of(targets, saved)
    given = new_tuple(Strided, (saved, saved.stride(0))), gradients_of(upstream, saved)
    launch = call.once(_launcher)
    launch.run(launch.grid(batch.rows), notes, *given, batch, call.params)

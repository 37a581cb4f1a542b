"""Sums over all rows in a fixed order. Atomic sums would vary from run to run.

Each program stores its subtotals, and the last one to finish adds them up.
"""

import triton
import triton.language as tl

MOST = tl.constexpr(8)  # totals


@triton.jit
def is_last(buffer: tl.tensor, V: tl.constexpr) -> tl.tensor:
    tl.debug_barrier()  # the subtotals are stored before the ticket is drawn
    ticket = (buffer + V.fields.ticket).to(tl.pointer_type(tl.int32))
    return tl.atomic_add(ticket, 1, sem="acq_rel", scope="gpu") == tl.num_programs(0) - 1


@triton.jit
def add_up(subtotals: tl.tensor, totals: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """From `[programs, SIZE]`. It stores the totals, and returns them for `reduced`."""
    count = tl.num_programs(0)
    field = tl.arange(0, MOST)
    lanes = tl.zeros((64, MOST), tl.float32)
    for block in range(0, count, 64):
        program = block + tl.arange(0, 64)[:, None]
        mask = (program < count) & (field[None, :] < SIZE)
        lanes += tl.load(subtotals + program * SIZE + field[None, :], mask, 0.0, volatile=True)
    summed = tl.sum(lanes, 0)
    tl.store(totals + field, summed, field < SIZE)
    return summed


@triton.jit
def reduced(summed: tl.tensor, FIELD: tl.constexpr, mean: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """One of the totals, over the summed weight if it is to be a mean."""
    field = tl.arange(0, MOST)
    weight = tl.where(
        mean != 0, tl.sum(tl.where(field == V.fields.totals.weight, summed, 0.0)), 1.0
    )
    return tl.div_rn(tl.sum(tl.where(field == FIELD, summed, 0.0)), weight)

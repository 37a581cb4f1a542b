"""Launch shapes. They follow by rule from the plan and from one table; nothing is autotuned."""

from functools import lru_cache
from typing import NamedTuple

VECTOR_BYTES = 16
LONGEST_SHARED_ROW = 1024
WIDE_ROW = 32768  # shorter rows get at most 4 warps
INVARIANT_MERGE_TILE = 16, 16  # it sets the order of the sum over tokens, so it must not vary
_LINE_BYTES = 128
# Every warp repeats a row's prologue and reductions, some 400 instructions. This pays for them.
_COLUMNS_PER_WARP = 2560
_WANTED_PROGRAMS = 16384  # some 30 waves on an H100, which keeps the last, partial one short
_MIN_STEPS = 2  # per program of a gradient, to pay for loading the row's coefficients


class Tuning(NamedTuple):
    """Of a kernel whose programs each walk one row."""

    elements: int  # per thread and step
    warps: int
    # At 64, half of a multiprocessor's warps are resident. Without a limit, ptxas would spill a few
    # registers of a heavy kernel to fit one more program. A light one needs fewer anyway.
    registers: int | None


# `bench/tune.py` times the alternatives on a card, and prints this table with its picks.
# Medium: a soft cap, or any of float32, smoothing, the entropy and top-k. Heavy: a cap with one of
# those, smoothing in float32, the exact tanh, argmax or class weights; with a teacher, a cap or a
# cross-entropy at another temperature.
TUNINGS = {
    "statistics": Tuning(32, 8, None),
    "statistics, medium": Tuning(32, 8, 64),
    "statistics, heavy": Tuning(16, 8, 64),
    "statistics, invariant": Tuning(32, 4, 64),
    "statistics, invariant, medium": Tuning(16, 4, 64),
    "statistics, invariant, heavy": Tuning(8, 8, 64),
    "gradient": Tuning(32, 8, None),
    "gradient, medium": Tuning(32, 8, 64),
    "gradient, heavy": Tuning(16, 8, 64),
    "pair_statistics": Tuning(16, 8, 64),
    "pair_statistics, heavy": Tuning(8, 8, 64),
    "pair_sums": Tuning(8, 8, 64),
    "pair_sums, heavy": Tuning(8, 8, 64),
    "pair_gradient": Tuning(16, 8, 64),
    "pair_gradient, heavy": Tuning(16, 8, 64),
}


class Tile(NamedTuple):
    """What a program loads in one step: `[rows, columns]`."""

    rows: int
    columns: int
    lanes: int  # threads that keep running sums of a row; 1 if the row takes a single step
    vector: int  # elements per access: 1 unless the classes are contiguous
    align: int  # the body of a row starts at a multiple of this many elements
    edge: int  # columns of the step that covers what lies before and after the body
    warps: int


def tile_for(
    width: int,
    element_size: int,
    contiguous: bool,
    tensors: int,
    tuning: Tuning,
    fewest_warps: int = 1,
) -> Tile:
    """Rows that fit in one step share a program; wider rows get one or more each.

    `tensors` counts the values that a thread holds for each column.
    """
    vector = VECTOR_BYTES // element_size if contiguous else 1
    narrow = 128 // tensors if contiguous else 32
    if width <= narrow:
        # A thread keeps coefficients for each of its rows, and short vectors give it more rows.
        return Tile(16 if vector == 4 else 32, narrow, 1, vector, vector, edge=16, warps=4)
    if not contiguous:
        return Tile(1, 128 * 8, 128, 1, 1, edge=128, warps=4)
    if width <= LONGEST_SHARED_ROW // tensors:
        return Tile(4, LONGEST_SHARED_ROW // tensors, 1, vector, vector, edge=32, warps=4)
    warps = tuning.warps
    if width < WIDE_ROW:
        paid_for = 2 ** max((width // _COLUMNS_PER_WARP).bit_length() - 1, 0)
        warps = min(warps, 4, max(paid_for, fewest_warps))
    lanes = 32 * warps
    align = min(_LINE_BYTES // element_size, lanes // 2)  # both edges must fit in one step
    return Tile(1, lanes * tuning.elements, lanes, vector, align, edge=lanes, warps=warps)


def registers_for(tile: Tile, tuning: Tuning) -> int | None:
    """Left to itself, ptxas gives a program of few warps so many that few programs are resident."""
    if tile.rows > 1:
        return None
    return tuning.registers or (64 if tile.warps < 4 else None)


def split(columns: int, tile: Tile, most: int) -> tuple[int, int]:
    """Cuts a row into at most `most` spans of whole steps. Returns their length and number."""
    steps = -(-columns // tile.columns) or 1
    steps_per_span = -(-steps // most)
    return steps_per_span * tile.columns, -(-steps // steps_per_span)


@lru_cache(maxsize=256)
def split_gradient(width: int, rows: int, tile: Tile) -> tuple[int, int]:
    most = min(-(-_WANTED_PROGRAMS // rows), -(-width // (_MIN_STEPS * tile.columns)))
    return split(width, tile, most)


def merge_tile(world: int, parts: int) -> tuple[int, int]:
    """A merge program's rows and slots per step. Few rows have many slots, taken in one step."""
    return (4, 256) if parts > 1 and world * parts > 64 else (64, 16)

"""What the kernels are given, and their launch shapes, which follow by rule from the plan."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime import driver

from shardloss._contract.fields import Fields
from shardloss._contract.options import MAX_VOCAB_SIZE
from shardloss._contract.plan import Plan, Tokens, row_strides

from .launch import INTERPRETED, Int64, Launcher, launcher

make = tuple.__new__  # builds a named tuple without running Python: a step needs a dozen

VECTOR_BYTES = 16
_LINE_BYTES = 128
_ELEMENTS_PER_THREAD = 32
_LONGEST_SHARED_ROW = 1024
# The short tanh is off by about 1e-7 whatever its argument, and the cap multiplies that.
_LARGEST_CAP_FOR_SHORT_TANH = 64.0


class Tile(NamedTuple):
    """What a program loads in one step: `[rows, columns]`."""

    rows: int
    columns: int
    lanes: int  # threads that keep running sums of a row; 1 if the row takes a single step
    vector: int  # elements per access: 1 unless the classes are contiguous
    align: int  # the body of a row starts at a multiple of this many elements
    edge: int  # columns of the step that covers what lies before and after the body
    warps: int


class Variant(NamedTuple):
    """All that is fixed at compile time. What is off leaves no instruction behind."""

    fields: Fields
    smoothing: bool
    entropy: bool
    argmax: bool
    tile: Tile | None = None
    softcap: bool = False
    exact_tanh: bool = False
    class_weights: bool = False  # of every class, which only smoothing needs
    weights_aligned: bool = False


class Numbers(NamedTuple):
    """The plan at run time."""

    rank: int
    world: int
    classes: int
    start: int
    width: int
    live: int
    parts: int
    records: int
    record_size: int
    ignore_index: Int64
    gain: float
    squash: float
    smoothing: float
    share: float  # of the smoothing, per class
    z_loss: float


class Batch(NamedTuple):
    """`Tokens`. Some other float32 tensor stands in for an absent one."""

    target: Any
    weight: Any
    temperature: Any
    has_weight: int
    has_temperature: int
    rows: int


class Rows(NamedTuple):
    """`[rows // inner, inner, width]`."""

    pointer: Any
    inner: int
    outer_stride: Int64
    row_stride: Int64
    stride: Int64


class Strided(NamedTuple):
    pointer: Any
    stride: Int64


def batch_of(tokens: Tokens, stand_in: Tensor) -> Batch:
    target, weight, temperature = tokens
    if weight is None and temperature is None:
        return make(Batch, (target, stand_in, stand_in, 0, 0, target.numel()))
    return Batch(
        target=target,
        weight=stand_in if weight is None else weight,
        temperature=stand_in if temperature is None else temperature,
        has_weight=int(weight is not None),
        has_temperature=int(temperature is not None),
        rows=target.numel(),
    )


def rows_of(logits: Tensor) -> Rows:
    return make(Rows, (logits, *row_strides(logits)))


def tile_for(width: int, element_size: int, contiguous: bool) -> Tile:
    """Rows that fit in one step share a program; wider rows get one or more each."""
    vector = VECTOR_BYTES // element_size if contiguous else 1
    per_thread = _ELEMENTS_PER_THREAD if contiguous else 8
    if width <= 4 * per_thread:
        return Tile(32, 4 * per_thread, 1, vector, vector, edge=16, warps=4)
    if width <= _LONGEST_SHARED_ROW and contiguous:
        return Tile(4, _LONGEST_SHARED_ROW, 1, vector, vector, edge=32, warps=4)
    lanes = 256 if width >= 32768 and contiguous else 128
    align = _LINE_BYTES // element_size if contiguous else 1
    return Tile(1, lanes * per_thread, lanes, vector, align, edge=lanes, warps=lanes // 32)


def split(columns: int, tile: Tile, most: int) -> tuple[int, int]:
    """Cuts a row into at most `most` spans of whole steps. Returns their length and number."""
    steps = -(-columns // tile.columns) or 1
    steps_per_span = -(-steps // most)
    return steps_per_span * tile.columns, -(-steps // steps_per_span)


class Prepared:
    """A plan, with its launch arguments and launchers ready."""

    asserts = not INTERPRETED

    def __init__(self, plan: Plan, dtype: torch.dtype, device: torch.device) -> None:
        self.plan, self.dtype, self.device = plan, dtype, device
        options = plan.options
        self.numbers = Numbers(
            rank=plan.rank,
            world=plan.world,
            classes=plan.classes,
            start=plan.start,
            width=min(plan.width, MAX_VOCAB_SIZE),  # a wider shard is refused
            live=plan.live,
            parts=plan.parts,
            records=plan.records,
            record_size=plan.record_size,
            ignore_index=options.ignore_index,
            gain=plan.gain,
            squash=plan.squash,
            smoothing=options.label_smoothing,
            share=options.label_smoothing / max(plan.classes, 1),
            z_loss=options.z_loss,
        )
        self.variant = Variant(
            plan.fields, options.label_smoothing > 0, options.entropy, options.argmax
        )
        self.merge_launcher: Launcher | None = None
        self._row_launchers: dict[tuple[int | bool, ...], tuple[Launcher, Tile]] = {}

    def row_launcher(
        self, kernel: Any, logits: Rows, contiguous: bool, weight: Tensor | None, entropy: bool
    ) -> tuple[Launcher, Tile]:
        """For a kernel that walks the rows of `logits`."""
        weighted = aligned = False
        if weight is not None and self.variant.smoothing:
            # Whether every row's body starts on a 16-byte boundary of the class weights too.
            first = logits.pointer.data_ptr() // self.dtype.itemsize
            offsets = first | weight.data_ptr() // 4 + self.plan.start
            weighted, aligned = True, (offsets | logits.outer_stride | logits.row_stride) % 4 == 0
        key = id(kernel), contiguous, weighted, aligned, entropy
        if (found := self._row_launchers.get(key)) is None:
            found = self._row_launchers[key] = self._new_row_launcher(kernel, *key[1:])
        return found

    def _new_row_launcher(
        self, kernel: Any, contiguous: bool, weighted: bool, aligned: bool, entropy: bool
    ) -> tuple[Launcher, Tile]:
        plan, size = self.plan, self.dtype.itemsize
        tile = tile_for(plan.width, size, contiguous)
        # Only long rows of 16-bit logits are short of instructions per byte.
        long_rows = size == 2 and plan.width > _LONGEST_SHARED_ROW
        short_tanh = long_rows and plan.gain <= _LARGEST_CAP_FOR_SHORT_TANH
        variant = self.variant._replace(
            entropy=entropy,
            tile=tile,
            softcap=plan.squash > 0,
            exact_tanh=plan.squash > 0 and not short_tanh,
            class_weights=weighted,
            weights_aligned=aligned and tile.vector > 1 and tile.rows == 1,
        )
        options = {"num_warps": tile.warps}
        if tile.rows == 1 and (variant.softcap or weighted) and self._limits_registers():
            # Left alone, ptxas spills a few registers of these heavier kernels to fit one more
            # program on a multiprocessor. Given a limit, it uses what the limit allows.
            options["maxnreg"] = 128
        return launcher(kernel, variant, self.dtype, self.device, **options), tile

    @staticmethod
    def _limits_registers() -> bool:
        return not INTERPRETED and driver.active.get_current_target().backend == "cuda"

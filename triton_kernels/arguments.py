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
_WANTED_PROGRAMS = 16384  # some 30 waves on an H100, which keeps the last, partial one short
_MIN_STEPS = 2  # per program of a gradient, to pay for loading the row's coefficients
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
    maxima: bool = False
    teacher_dtype: str = ""
    teacher_softcap: bool = False
    reverse: bool = False  # the reverse KL
    mixture: bool = False  # the JSD; with neither, the forward KL
    hard: bool = False  # a cross-entropy beside the divergence
    second_gain: bool = False  # at another temperature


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


def line_up(a: Rows, b: Rows, rows: int) -> bool:
    """Whether all rows are contiguous, and where `a`'s vectors are aligned, `b`'s are too."""
    size = b.pointer.element_size()
    drift = a.pointer.data_ptr() // a.pointer.element_size() - b.pointer.data_ptr() // size
    if a[1:] != b[1:]:
        if a.inner != b.inner and rows > min(a.inner, b.inner):
            return False
        drift |= (a.outer_stride - b.outer_stride) * (rows > a.inner)
        drift |= (a.row_stride - b.row_stride) * (rows > 1 and a.inner > 1)
    return bool(a.stride == b.stride == 1 and drift * size % VECTOR_BYTES == 0)


def strided(grad: Tensor | None, stand_in: Tensor) -> Strided:
    """An upstream gradient. A stride of -1 marks an absent one."""
    return make(Strided, (stand_in, -1) if grad is None else (grad, (*grad.stride(), 0)[0]))


def tile_for(width: int, element_size: int, contiguous: bool, tensors: int = 1) -> Tile:
    """Rows that fit in one step share a program; wider rows get one or more each."""
    vector = VECTOR_BYTES // element_size if contiguous else 1
    per_thread = _ELEMENTS_PER_THREAD // tensors if contiguous else 8
    if width <= 4 * per_thread:
        # A thread keeps coefficients for each of its rows, and short vectors give it more rows.
        rows = 16 if vector == 4 else 32
        return Tile(rows, 4 * per_thread, 1, vector, vector, edge=16, warps=4)
    if width <= _LONGEST_SHARED_ROW // tensors and contiguous:
        return Tile(4, _LONGEST_SHARED_ROW // tensors, 1, vector, vector, edge=32, warps=4)
    lanes = 256 if width >= 32768 and contiguous else 128
    align = _LINE_BYTES // element_size if contiguous else 1
    return Tile(1, lanes * per_thread, lanes, vector, align, edge=lanes, warps=lanes // 32)


def split(columns: int, tile: Tile, most: int) -> tuple[int, int]:
    """Cuts a row into at most `most` spans of whole steps. Returns their length and number."""
    steps = -(-columns // tile.columns) or 1
    steps_per_span = -(-steps // most)
    return steps_per_span * tile.columns, -(-steps // steps_per_span)


def split_gradient(width: int, rows: int, tile: Tile) -> tuple[int, int]:
    most = min(-(-_WANTED_PROGRAMS // rows), -(-width // (_MIN_STEPS * tile.columns)))
    return split(width, tile, most)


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
            plan.fields,
            smoothing=options.label_smoothing > 0,
            entropy=options.entropy,
            argmax=options.argmax,
            reverse=plan.soft.beta == 1,
            mixture=0 < plan.soft.beta < 1,
            hard=plan.soft.hard_weight > 0,
        )
        self.merge_launcher: Launcher | None = None
        self.pair_merge_launcher: Launcher | None = None
        self._row_launchers: dict[tuple[object, ...], tuple[Launcher, Tile]] = {}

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

    def pair_launcher(
        self, kernel: Any, teacher: torch.dtype, lined_up: bool
    ) -> tuple[Launcher, Tile]:
        """For a kernel that walks a student's and a teacher's rows side by side."""
        if (found := self._row_launchers.get(key := (id(kernel), teacher, lined_up))) is None:
            plan, sizes = self.plan, (self.dtype.itemsize, teacher.itemsize)
            capped = plan.squash > 0 or plan.soft.teacher_squash > 0
            gain = max(plan.gain, plan.soft.gain, plan.soft.teacher_gain)
            variant = self.variant._replace(
                tile=(tile := tile_for(plan.width, min(sizes), lined_up, tensors=2)),
                softcap=plan.squash > 0,
                exact_tanh=capped and not self._takes_short_tanh(max(sizes), gain),
                teacher_dtype=str(teacher),
                teacher_softcap=plan.soft.teacher_squash > 0,
                second_gain=plan.gain != plan.soft.gain,
            )
            # Unfused, equal rows get equal sums, and so a divergence and a gradient of exactly 0.
            options = self._options(tile, heavy=True) | {"enable_fp_fusion": False}
            found = launcher(kernel, variant, self.dtype, self.device, **options), tile
            self._row_launchers[key] = found
        return found

    def _new_row_launcher(
        self, kernel: Any, contiguous: bool, weighted: bool, aligned: bool, entropy: bool
    ) -> tuple[Launcher, Tile]:
        plan, size = self.plan, self.dtype.itemsize
        # With a column or a class weight beside each element, there are registers for half as many.
        tile = tile_for(plan.width, size, contiguous, 1 + (plan.options.argmax or weighted))
        if plan.blocks:  # which must start at the row's first column
            tile = tile._replace(align=tile.vector)
        variant = self.variant._replace(
            entropy=entropy,
            tile=tile,
            softcap=plan.squash > 0,
            exact_tanh=plan.squash > 0 and not self._takes_short_tanh(size, plan.gain),
            class_weights=weighted,
            weights_aligned=aligned and tile.vector > 1 and tile.rows == 1,
            maxima=plan.blocks > 0,
        )
        # bfloat16's entropy spills nothing, and would only take more registers under a limit.
        heavy = variant.softcap or weighted or (entropy and self.dtype != torch.bfloat16)
        options = self._options(tile, heavy)
        return launcher(kernel, variant, self.dtype, self.device, **options), tile

    def _takes_short_tanh(self, element_size: int, gain: float) -> bool:
        # Only long rows of 16-bit logits are short of instructions per byte.
        long_rows = element_size == 2 and self.plan.width > _LONGEST_SHARED_ROW
        return long_rows and gain <= _LARGEST_CAP_FOR_SHORT_TANH

    def _options(self, tile: Tile, heavy: bool) -> dict[str, int]:
        return {"num_warps": tile.warps} | (
            self.register_limit() if heavy and tile.rows == 1 else {}
        )

    def register_limit(self) -> dict[str, int]:
        """Left alone, ptxas spills a few registers of a heavy kernel to fit one more program on a
        multiprocessor. Given a limit, it uses what the limit allows."""
        return {"maxnreg": 128} if self._limits_registers() else {}

    @staticmethod
    def _limits_registers() -> bool:
        return not INTERPRETED and driver.active.get_current_target().backend == "cuda"

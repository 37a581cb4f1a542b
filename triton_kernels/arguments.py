"""What the kernels are given."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardloss._backends import reference
from shardloss._buffer.fields import Fields
from shardloss._buffer.options import MAX_VOCAB_SIZE
from shardloss._buffer.plan import Plan
from shardloss._buffer.tensors import MAX_ROWS, Reporting, Targets, Upstream, new_tuple

from . import launch
from .launch import INTERPRETED, Int64, Launcher
from .tuning import LONGEST_SHARED_ROW, VECTOR_BYTES, Tile

# The short tanh is off by about 1e-7 whatever its argument, and the cap multiplies that.
_LARGEST_CAP_FOR_SHORT_TANH = 64.0


class Variant(NamedTuple):
    """All that is fixed at compile time. What is off leaves no instruction behind."""

    fields: Fields
    smoothing: bool = False
    entropy: bool = False
    argmax: bool = False
    tile: Tile | None = None  # of a kernel that walks whole rows
    rows: int = 0  # per program, and `columns` per step, in any other kernel
    columns: int = 0
    prints: bool = False  # a fault's token and value
    softcap: bool = False
    exact_tanh: bool = False
    class_weights: bool = False  # of every class, which only smoothing needs
    weights_aligned: bool = False
    block: int = 0  # columns that share a maximum, on the way to the most probable classes
    dtypes: str = ""  # of tensors other than the logits
    teacher_softcap: bool = False
    reverse: bool = False  # the reverse KL
    reads_twice: bool = False  # any divergence but a KL; with neither, it is the forward KL
    overlap: bool = False  # the total variation or the acceptance
    acceptance: bool = False
    hard: bool = False  # a cross-entropy beside the divergence
    second_scale: bool = False  # at another temperature
    invariant: bool = False
    sorted_ids: bool = False  # a row has more of them than one step takes
    sparse: bool = False  # the ids' logits are entries of a pattern


class KernelParams(NamedTuple):
    """The plan at run time. Kernels call it `config`, for Triton's binder reserves `params`."""

    rank: int
    world: int
    classes: int
    start: int
    width: int
    valid_width: int
    parts: int
    records: int
    tail: int
    record_size: int
    ignore_index: Int64
    scale: float
    tanh_scale: float
    smoothing: float
    share: float  # of the smoothing, per class
    z_loss: float


class Batch(NamedTuple):
    """`Targets`. Some other float32 tensor stands in for an absent one."""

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


class UpstreamPointers(NamedTuple):
    """`Upstream`."""

    value: Strided
    logsumexp: Strided
    entropy: Strided
    totals: Strided


class NotesPointer(NamedTuple):
    """A `Ledger`. Any other float32 tensor, with the number -1, stands in for an absent one."""

    pointer: Any
    number: int  # a pass's turn, or the scope with which the notes are sent


class FaultReport(NamedTuple):
    """`Reporting`."""

    first_token: int
    deferred: int


def batch_of(targets: Targets, stand_in: Tensor) -> Batch:
    target, weight, temperature = targets
    if weight is None and temperature is None:
        return new_tuple(Batch, (target, stand_in, stand_in, 0, 0, target.numel()))
    return Batch(
        target=target,
        weight=stand_in if weight is None else weight,
        temperature=stand_in if temperature is None else temperature,
        has_weight=int(weight is not None),
        has_temperature=int(temperature is not None),
        rows=target.numel(),
    )


def rows_of(logits: Tensor) -> Rows:
    strides = logits.stride()
    if len(strides) == 2:
        return new_tuple(Rows, (logits, MAX_ROWS, 0, *strides))
    return new_tuple(Rows, (logits, logits.shape[1] or 1, *strides))


def line_up(a: Rows, b: Rows, rows: int) -> bool:
    """Whether all rows are contiguous, and where `a`'s vectors are aligned, `b`'s are too."""
    first, second = a.pointer.data_ptr(), b.pointer.data_ptr()
    if a[1:] == b[1:] and (first | second) % (2 * VECTOR_BYTES) == 0:
        return bool(a.stride == 1)
    size = b.pointer.element_size()
    drift = first // a.pointer.element_size() - second // size
    if a[1:] != b[1:]:
        if a.inner != b.inner and rows > min(a.inner, b.inner):
            return False
        drift |= (a.outer_stride - b.outer_stride) * (rows > a.inner)
        drift |= (a.row_stride - b.row_stride) * (rows > 1 and a.inner > 1)
    return bool(a.stride == b.stride == 1 and drift * size % VECTOR_BYTES == 0)


def strided(grad: Tensor | None, stand_in: Tensor) -> Strided:
    """An upstream gradient. A stride of -1 marks an absent one."""
    return Strided(stand_in, -1) if grad is None else Strided(grad, (*grad.stride(), 0)[0])


def gradients_of(upstream: Upstream, stand_in: Tensor) -> UpstreamPointers:
    fields = [new_tuple(Strided, (stand_in, -1))] * len(upstream)
    for index, grad in enumerate(upstream):
        if grad is not None:
            fields[index] = new_tuple(Strided, (grad, grad.stride(0) if grad.dim() else 0))
    return new_tuple(UpstreamPointers, tuple(fields))


class Prepared(reference.Kernels):
    """A plan, with its launch arguments and launchers ready."""

    asserts = not INTERPRETED

    def __init__(self, plan: Plan, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(plan, dtype, device)
        options = plan.options
        self.params = KernelParams(
            rank=plan.rank,
            world=plan.world,
            classes=plan.classes,
            start=plan.start,
            width=min(plan.width, MAX_VOCAB_SIZE),  # a wider shard is refused
            valid_width=plan.valid_width,
            parts=plan.parts,
            records=plan.records,
            tail=plan.tail,
            record_size=plan.record_size,
            ignore_index=options.ignore_index,
            scale=plan.scale,
            tanh_scale=plan.tanh_scale,
            smoothing=options.label_smoothing,
            share=options.label_smoothing / max(plan.classes, 1),
            z_loss=options.z_loss,
        )
        self.is_nvidia = launch.is_nvidia()
        # Only there can one thread print, and only from a GPU is there anywhere to print to.
        self.prints = self.is_nvidia and device.type != "cpu"
        # `once(build, *arguments)` is the remembered result of `build(self, *arguments)`.
        self.once: Callable[..., Any] = cache(lambda build, *arguments: build(self, *arguments))

    def launcher(
        self, kernel: Any, variant: Any, registers: int | None = None, **options: int
    ) -> Launcher:
        if registers is not None and self.is_nvidia:
            options["maxnreg"] = registers
        if self.plan.options.invariant:  # what a compiler fuses may differ from place to place
            options["enable_fp_fusion"] = False
        return launch.launcher(kernel, variant, self.dtype, self.device, **options)

    def notes(self, stand_in: Tensor) -> NotesPointer:
        """Return the notes for a statistics kernel to send."""
        ledger = self.ledger
        return new_tuple(
            NotesPointer, (stand_in, -1) if ledger is None else (ledger.notes, ledger.scope)
        )

    def report(self, reporting: Reporting) -> FaultReport:
        """Where nothing is printed, a deferred fault would lose its cause."""
        return new_tuple(
            FaultReport, (reporting.first_token, +(reporting.deferred and self.is_nvidia))
        )

    def tanh_switches(self, element_size: int, scale: float, capped: bool) -> dict[str, Any]:
        # Only long rows of 16-bit logits are short of instructions per byte.
        long_rows = element_size == 2 and self.plan.width > LONGEST_SHARED_ROW
        short = long_rows and scale <= _LARGEST_CAP_FOR_SHORT_TANH
        # Invariance forbids depending on the width, a support reads few logits, and the gradients
        # of several ids can cancel until the tanh's error is most of what is left.
        if self.plan.options.invariant or self.plan.options.has_support or self.plan.options.ids:
            short = False
        return {"softcap": self.plan.tanh_scale > 0, "exact_tanh": capped and not short}

    def own_tanh(self) -> dict[str, Any]:
        """The switches for a call without a teacher."""
        return self.tanh_switches(self.dtype.itemsize, self.plan.scale, self.plan.tanh_scale > 0)

"""The variant of the statistics or the gradient kernel that a call needs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import Prepared, Rows, Variant
from ..launch import Launcher
from ..tuning import TUNINGS, Tile, Tuning, registers_for, tile_for


class Weights(NamedTuple):
    read: bool  # those of every class, which only smoothing needs
    aligned: bool  # every row's body starts on a 16-byte boundary of them


NO_WEIGHTS = Weights(False, False)


def class_weights(call: Prepared, logits: Rows, weight: Tensor) -> Weights:
    if not call.plan.options.label_smoothing:
        return NO_WEIGHTS
    first = logits.pointer.data_ptr() // call.dtype.itemsize
    offsets = first | weight.data_ptr() // 4 + call.plan.start
    return Weights(True, (offsets | logits.outer_stride | logits.row_stride) % 4 == 0)


def row_variant(call: Prepared, weights: Weights) -> Variant:
    """Return the switches that both kernels share."""
    return Variant(
        call.plan.fields,
        smoothing=call.plan.options.label_smoothing > 0,
        class_weights=weights.read,
        weights_aligned=weights.aligned,
        **call.own_tanh(),
    )


def _load_class(variant: Variant, dtype: torch.dtype) -> str:
    """Return how much work the variant adds to the plain kernel, as `TUNINGS` names it."""
    extra = variant.smoothing or variant.entropy or variant.block or dtype.itemsize == 4
    if variant.argmax or variant.class_weights or (variant.smoothing and dtype.itemsize == 4):
        return ", heavy"
    if variant.exact_tanh or (variant.softcap and extra):
        return ", heavy"
    return ", medium" if variant.softcap or extra else ""


def _tuning(kernel: Any, variant: Variant, dtype: torch.dtype) -> Tuning:
    name = kernel.__name__.removesuffix("_kernel")
    if variant.invariant:
        return TUNINGS[f"{name}, invariant{_load_class(variant, dtype)}"]
    tuning = TUNINGS[name + _load_class(variant, dtype)]
    has_every_result = variant.exact_tanh and variant.entropy and variant.argmax
    reads_weights_singly = variant.class_weights and not variant.weights_aligned
    if has_every_result or (reads_weights_singly and dtype.itemsize == 4):
        return tuning._replace(elements=tuning.elements // 2)  # or it would spill registers
    return tuning


def _values_per_column(variant: Variant) -> int:
    """Count the registers that a column takes: its logit, and any index or class weight."""
    if variant.argmax and variant.invariant:
        return 4  # with the bins, it would spill at 2
    return 2 if variant.argmax or variant.class_weights else 1


def row_launcher(
    call: Prepared, kernel: Any, variant: Variant, in_vectors: bool, element_size: int
) -> tuple[Launcher, Tile]:
    """Pick the variant's tile. `element_size` is that of the kernel's narrowest tensor."""
    tuning = _tuning(kernel, variant, call.dtype)
    tile = tile_for(call.plan.width, element_size, in_vectors, _values_per_column(variant), tuning)
    if variant.block:  # which must start at the row's first column
        tile = tile._replace(align=tile.vector)
    weights_aligned = variant.weights_aligned and tile.vector > 1 and tile.rows == 1
    variant = variant._replace(tile=tile, weights_aligned=weights_aligned)
    return call.launcher(kernel, variant, registers_for(tile, tuning), num_warps=tile.warps), tile

"""The variant of the statistics or the gradient kernel that a call needs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import Prepared, Rows, Variant
from ..launch import Launcher
from ..tuning import TUNINGS, Tile, registers_for, tile_for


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


def row_launcher(
    call: Prepared,
    kernel: Any,
    contiguous: bool,
    weights: Weights,
    entropy: bool,
    argmax: bool = False,
    block: int = 0,
    invariant: bool = False,
    out: torch.dtype | None = None,
) -> tuple[Launcher, Tile]:
    plan, (weighted, aligned) = call.plan, weights
    smoothing, capped = plan.options.label_smoothing > 0, plan.tanh_scale > 0
    # With a column or a class weight beside each element, there are registers for half as many.
    tensors = 1 + (argmax or weighted)
    name = kernel.__name__.removesuffix("_kernel")
    extra = smoothing or entropy or block or call.dtype.itemsize == 4
    if invariant:
        name += ", invariant" + (", heavy" if capped or argmax else ", medium" if extra else "")
    elif tensors > 1 or (capped and extra):
        name += ", heavy"
    elif capped or extra:
        name += ", medium"
    tuning = TUNINGS[name]
    # These two would spill registers.
    if invariant and argmax:
        tensors *= 2
    elif capped and entropy and argmax and call.dtype.itemsize == 4:
        tuning = tuning._replace(elements=tuning.elements // 2)
    element_size = (out or call.dtype).itemsize
    tile = tile_for(plan.width, element_size, contiguous, tensors, tuning)
    if block:  # which must start at the row's first column
        tile = tile._replace(align=tile.vector)
    variant = Variant(
        plan.fields,
        smoothing=smoothing,
        entropy=entropy,
        argmax=argmax,
        tile=tile,
        class_weights=weighted,
        weights_aligned=aligned and tile.vector > 1 and tile.rows == 1,
        block=block,
        dtypes=str(out),
        invariant=invariant,
        **call.own_tanh(),
    )
    registers = registers_for(tile, tuning)
    return call.launcher(kernel, variant, registers, num_warps=tile.warps), tile

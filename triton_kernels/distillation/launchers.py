"""The variant of a divergence's kernel that a call needs."""

from typing import Any

import torch

from shardloss._buffer.plan import ACCEPTANCE, JSD, REVERSE_KL, Plan

from ..arguments import Prepared, Variant
from ..launch import Launcher
from ..tuning import TUNINGS, Tile, registers_for, tile_for


def variant_of(plan: Plan) -> Variant:
    return Variant(
        plan.fields,
        reverse=plan.divergence == REVERSE_KL,
        reads_twice=plan.reads_twice,
        overlap=plan.sums_overlap,
        acceptance=plan.divergence == ACCEPTANCE,
        hard=plan.soft.hard_weight > 0,
    )


def sums_dtype(plan: Plan) -> torch.dtype:
    """Return the dtype of the second read's sums."""
    return torch.float64 if plan.divergence == ACCEPTANCE else torch.float32


def pair_launcher(
    call: Prepared,
    kernel: Any,
    teacher: torch.dtype,
    lined_up: bool,
    out: torch.dtype | None = None,
) -> tuple[Launcher, Tile]:
    """For a kernel that walks a student's and a teacher's rows side by side."""
    plan = call.plan
    sizes = call.dtype.itemsize, teacher.itemsize
    capped = plan.tanh_scale > 0 or plan.soft.teacher_tanh_scale > 0
    scale = max(plan.scale, plan.soft.scale, plan.soft.teacher_scale)
    variant = variant_of(plan)._replace(
        dtypes=f"{teacher} {out}",
        teacher_softcap=plan.soft.teacher_tanh_scale > 0,
        second_scale=plan.scale != plan.soft.scale,
        **call.tanh_switches(max(sizes), scale, capped),
    )
    is_heavy = capped or variant.second_scale
    tuning = TUNINGS[kernel.__name__.removesuffix("_kernel") + ", heavy" * is_heavy]
    if plan.divergence == JSD and variant.exact_tanh:  # with more, it would spill registers
        tuning = tuning._replace(elements=min(tuning.elements, 8))
    all_sizes = {*sizes, (out or call.dtype).itemsize}
    # Among tensors of two sizes, one thread may overwrite what another has read. Only several warps
    # pass such values through a barrier.
    fewest_warps = 4 if len(all_sizes) > 1 else 1
    tile = tile_for(plan.width, min(all_sizes), lined_up, 2, tuning, fewest_warps)
    variant = variant._replace(tile=tile)
    registers = registers_for(tile, tuning)
    # Unfused, equal rows get equal sums, and so a divergence and a gradient of exactly 0.
    options = {"num_warps": tile.warps, "enable_fp_fusion": False}
    return call.launcher(kernel, variant, registers, **options), tile

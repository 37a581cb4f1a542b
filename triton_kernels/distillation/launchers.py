"""The variant of a divergence's kernel that a call needs."""

from typing import Any

import torch

from shardloss._buffer.plan import ACCEPTANCE, REVERSE_KL, Plan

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
    plan, sizes = call.plan, (call.dtype.itemsize, teacher.itemsize)
    capped = plan.tanh_scale > 0 or plan.soft.teacher_tanh_scale > 0
    scale, second_scale = (
        max(plan.scale, plan.soft.scale, plan.soft.teacher_scale),
        plan.scale != plan.soft.scale,
    )
    tuning = TUNINGS[kernel.__name__.removesuffix("_kernel") + ", heavy" * (capped or second_scale)]
    all_sizes = {*sizes, (out or call.dtype).itemsize}
    # Among tensors of two sizes, one thread may overwrite what another has read. Only several warps
    # pass such values through a barrier.
    fewest_warps = 4 if len(all_sizes) > 1 else 1
    tile = tile_for(plan.width, min(all_sizes), lined_up, 2, tuning, fewest_warps)
    variant = variant_of(plan)._replace(
        tile=tile,
        dtypes=f"{teacher} {out}",
        teacher_softcap=plan.soft.teacher_tanh_scale > 0,
        second_scale=second_scale,
        **call.tanh_switches(max(sizes), scale, capped),
    )
    registers = registers_for(tile, tuning)
    # Unfused, equal rows get equal sums, and so a divergence and a gradient of exactly 0.
    options = {"num_warps": tile.warps, "enable_fp_fusion": False}
    return call.launcher(kernel, variant, registers, **options), tile

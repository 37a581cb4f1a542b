"""The variant of a divergence's kernel that a call needs."""

from typing import Any

import torch

from shardloss._contract.plan import Plan

from ..arguments import Prepared, Variant
from ..launch import Launcher
from ..tuning import TUNINGS, Tile, tile_for


def variant_of(plan: Plan) -> Variant:
    soft = plan.soft
    return Variant(
        plan.fields, reverse=soft.beta == 1, mixture=0 < soft.beta < 1, hard=soft.hard_weight > 0
    )


def pair_launcher(
    call: Prepared, kernel: Any, teacher: torch.dtype, lined_up: bool
) -> tuple[Launcher, Tile]:
    """For a kernel that walks a student's and a teacher's rows side by side."""
    plan, sizes = call.plan, (call.dtype.itemsize, teacher.itemsize)
    capped = plan.squash > 0 or plan.soft.teacher_squash > 0
    gain, second_gain = (
        max(plan.gain, plan.soft.gain, plan.soft.teacher_gain),
        plan.gain != plan.soft.gain,
    )
    tuning = TUNINGS[kernel.__name__.removesuffix("_kernel") + ", heavy" * (capped or second_gain)]
    tile = tile_for(plan.width, min(sizes), lined_up, 2, tuning)
    variant = variant_of(plan)._replace(
        tile=tile,
        teacher_dtype=str(teacher),
        teacher_softcap=plan.soft.teacher_squash > 0,
        second_gain=second_gain,
        **call.tanh_switches(max(sizes), gain, capped),
    )
    registers = tuning.registers if tile.rows == 1 else None
    # Unfused, equal rows get equal sums, and so a divergence and a gradient of exactly 0.
    options = {"num_warps": tile.warps, "enable_fp_fusion": False}
    return call.launcher(kernel, variant, registers, **options), tile

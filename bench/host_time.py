"""Times the host's side of forward plus backward, for shardloss and its peers in one run.

    python bench/host_time.py                              # on a GPU
    tests/emulator/ptxrun/run python bench/host_time.py    # without one

The kernels have next to nothing to do, and a fake process group stands in for the other ranks. So
what is left is Python, the launches and the calls of collectives. Unlike in `bench`, no step
reduces a loss or makes an upstream gradient, which would add the same time to all.
"""

import gc
import json
import os
import pkgutil
import statistics
import sys
import timeit
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any
from unittest import mock

from checkout import parser_for

import torch
from torch import Tensor

import shardloss
from compared import one_of
from marks import verdict
from shardloss._bench.contenders import peers
from shardloss._bench.inputs import Step
from shardloss._bench.run import add_output_arguments
from shardloss._bench.tables import Row, table
from shardloss._self_check.machine import package_versions
from shardloss.triton_kernels.cross_entropy import merge

ROWS = 16
WIDTH = 16032
ROUNDS = 200
STEPS = 20  # in a turn
OURS = "shardloss"
MEAN = "shardloss, mean"
FLASH = "flash-attn"
LIGER = "liger vocab-parallel"


class _Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        return logits.new_empty(target.shape, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.empty_like(ctx.saved_tensors[0]), None


def _steps(group: Any, device: str) -> dict[str, Step]:
    """Return a step of each contender that is installed."""

    def step_of(loss: Any, *shape: int) -> Step:
        logits = torch.randn(*shape, WIDTH, dtype=torch.bfloat16, device=device).requires_grad_()
        target = torch.randint(WIDTH, shape, device=device)
        upstream = torch.full_like(loss(logits, target), 0.5)
        return lambda: torch.autograd.grad(loss(logits, target), logits, upstream)

    ours = partial(shardloss.cross_entropy, group=group)
    steps = {OURS: step_of(partial(ours, reduction="none"), ROWS), MEAN: step_of(ours, ROWS)}
    with suppress(ModuleNotFoundError):
        flash = peers.flash_attn_loss()
        steps[FLASH] = step_of(lambda *inputs: flash(*inputs, process_group=group)[0], ROWS)
    with suppress(ModuleNotFoundError):
        liger = pkgutil.resolve_name(peers.LIGER_SHARDED)()
        steps[LIGER] = step_of(lambda *inputs: liger(*inputs, group), ROWS, 1)
    return steps | {"an empty autograd function": step_of(_Empty.apply, ROWS)}


def _microseconds(step: Step, device: str) -> float:
    step()
    torch.get_device_module(device).synchronize()
    return 1e6 * timeit.timeit(step, gc.enable, number=STEPS) / STEPS


def measure(ranks: int, device: str, rounds: int) -> Row:
    """Contenders take turns, so that a drift in the machine's speed hits them alike."""
    with one_of(ranks, device=device) as mesh:
        steps = _steps(mesh.get_group() if ranks > 1 else None, device)
        turns = [[_microseconds(step, device) for step in steps.values()] for _ in range(rounds)]
    return dict(zip(steps, map(statistics.median, zip(*turns, strict=True)), strict=True))


def verdicts(alone: Row, sharded: Row) -> list[str]:
    best = min((sharded[peer] for peer in (FLASH, LIGER) if peer in sharded), default=torch.nan)
    return [
        verdict("1 rank: time over flash-attn's", alone[OURS] / alone.get(FLASH, torch.nan), 1.2),
        verdict("8 ranks: time over the best peer's", sharded[OURS] / best, 0.66),
        verdict("1 rank: a mean over no reduction", alone[MEAN] / alone[OURS], 1.15),
        verdict("8 ranks: a mean over no reduction", sharded[MEAN] / sharded[OURS], 1.15),
    ]


def main() -> None:
    parser = parser_for(__doc__)
    add_output_arguments(parser)
    args = parser.parse_args()
    os.environ["SHARDLOSS_BACKEND"] = "triton"
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with ExitStack() as stack:
        # A fake group sums nothing, so the kernel's asserts would find the other ranks absent.
        stack.enter_context(mock.patch.object(merge.merge_kernel, "debug", False))
        if ptxrun := sys.modules.get("ptxrun"):
            stack.enter_context(ptxrun.launches_only())
        elif device == "cpu":
            parser.error("it needs a GPU, or tests/emulator/ptxrun/run")
        if device == "cpu":  # flash-attn selects its tensors' GPU
            stack.enter_context(mock.patch("torch.cuda.device", nullcontext))
        alone, sharded = (measure(ranks, device, 1 if args.small else ROUNDS) for ranks in (1, 8))
    where = torch.cuda.get_device_name() if device == "cuda" else "ptxrun"
    rows = [{"name": name, "alone": alone[name], "sharded": sharded[name]} for name in alone]
    columns = {"Contender": "{name}", "µs on 1 rank": "{alone:.0f}", "µs on 8": "{sharded:.0f}"}
    marks = verdicts(alone, sharded)
    print(f"{where}, {package_versions()}", table(rows, columns), *marks, sep="\n")
    args.out.mkdir(parents=True, exist_ok=True)
    results = {"device": where, "1 rank": alone, "8 ranks": sharded, "marks": marks}
    (args.out / "host.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()

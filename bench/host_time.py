"""Times the host's side of forward plus backward, for shardloss and its peers in one run.

    python bench/host_time.py                              # on a GPU
    tests/emulator/ptxrun/run python bench/host_time.py    # without one

The kernels have next to nothing to do, and a fake process group stands in for the other ranks. So
what is left is Python, the launches and the calls of collectives.
"""

import gc
import json
import os
import statistics
import sys
import timeit
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any
from unittest import mock

from checkout import parser_for

import torch
from torch import Tensor

from compared import one_of
from marks import HOST_CASES, verdicts
from shardloss._bench.arguments import add_out, add_small
from shardloss._bench.contenders import CONTENDERS
from shardloss._bench.contenders.registry import contender
from shardloss._bench.inputs import UPSTREAM, Case, Inputs, TimedStep
from shardloss._bench.tables import Row, table
from shardloss._self_check.machine import package_versions
from shardloss.triton_kernels.cross_entropy import merge

ROUNDS = 50
STEPS = 20  # in a turn
COLUMNS = {"Ranks": "{ranks:d}", "Contender": "{contender}", "µs": "{microseconds:.0f}"}


class _BareInputs(Inputs):
    """No step reduces a loss or makes an upstream gradient, which would add the same to all."""

    def need(self, *needs: str) -> None:
        """ptxrun runs the peers' kernels without a GPU."""

    def step(self, function: Callable[..., Tensor], *arguments: Any, **options: Any) -> TimedStep:
        loss = partial(function, *arguments, **options)
        upstream = torch.full_like(loss(), UPSTREAM)
        return lambda: torch.autograd.grad(loss(), self.shard, upstream)


class _Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        return logits.new_empty(target.shape, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.empty_like(ctx.saved_tensors[0]), None


@contender("an empty autograd function", loss=None)
def _empty(inputs: Inputs) -> TimedStep:
    return inputs.step(_Empty.apply, inputs.shard, inputs.target)


def _microseconds(step: TimedStep, device: str) -> float:
    step()
    torch.get_device_module(device).synchronize()
    return 1e6 * timeit.timeit(step, gc.enable, number=STEPS) / STEPS


def measure(case: Case, ranks: int, device: str, rounds: int) -> list[Row]:
    """Contenders take turns, so that a drift in the machine's speed hits them alike."""
    steps = {}
    with one_of(ranks, device=device) as mesh:
        inputs = _BareInputs(case, mesh)
        for name in case.contenders:
            with suppress(ModuleNotFoundError):
                steps[name] = CONTENDERS[name].make_step(inputs)
        turns = [[_microseconds(step, device) for step in steps.values()] for _ in range(rounds)]
    medians = map(statistics.median, zip(*turns, strict=True))
    return [
        {"case": case.name, "ranks": ranks, "contender": name, "microseconds": median}
        for name, median in zip(steps, medians, strict=True)
    ]


def main() -> None:
    parser = parser_for(__doc__)
    add_out(parser)
    add_small(parser)
    args = parser.parse_args()
    os.environ["SHARDLOSS_BACKEND"] = "triton"
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows = []
    with ExitStack() as stack:
        # A fake group sums nothing, so the kernel's asserts would find the other ranks absent.
        stack.enter_context(mock.patch.object(merge.merge_kernel, "debug", False))
        if ptxrun := sys.modules.get("ptxrun"):
            stack.enter_context(ptxrun.launches_only())
        elif device == "cpu":
            parser.error("it needs a GPU, or tests/emulator/ptxrun/run")
        if device == "cpu":  # flash-attn selects its tensors' GPU
            stack.enter_context(mock.patch("torch.cuda.device", nullcontext))
        for ranks, case in HOST_CASES.items():
            rows += measure(case, ranks, device, 1 if args.small else ROUNDS)
    where = torch.cuda.get_device_name() if device == "cuda" else "ptxrun"
    results = {"suite": "host", "changes": [], "device": where, "rows": rows}
    print(f"{where}, {package_versions()}", table(rows, COLUMNS), *verdicts(results), sep="\n")
    (args.out / "host.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()

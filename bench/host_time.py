"""Times the host's side of forward plus backward, for shardloss and its peers in one run.

    python bench/host_time.py                              # on a GPU
    tests/emulator/ptxrun/run python bench/host_time.py    # without one

The kernels have next to nothing to do, and a fake process group stands in for the other ranks. So
what is left is Python, the launches and the calls of collectives.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import checkout  # noqa: F401

import torch
import torch.distributed as dist
import triton
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardloss
from marks import verdict
from shardloss._bench import peers
from shardloss.triton_kernels.cross_entropy import merge

ROWS, WIDTH = 16, 16032
ROUNDS = 200  # of 20 steps each
OURS, MEAN, FLASH, LIGER = "shardloss", "shardloss, mean", "flash-attn", "liger vocab-parallel"
Loss = Callable[[Tensor, Tensor], Tensor]


class _Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        return logits.new_empty(target.shape, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.empty_like(ctx.saved_tensors[0]), None


def _flash(group: Any) -> Loss:
    loss = peers.flash_attn_loss().cross_entropy_loss
    return lambda x, t: loss(x, t, process_group=group)[0]


def _liger(group: Any) -> Loss:
    from liger_kernel.transformers import vocab_parallel_cross_entropy

    loss = vocab_parallel_cross_entropy.LigerVocabParallelCrossEntropy()
    return lambda x, t: loss(x, t, group)


CONTENDERS: dict[str, Callable[[Any], Loss]] = {
    OURS: lambda group: lambda x, t: shardloss.cross_entropy(x, t, group=group, reduction="none"),
    MEAN: lambda group: lambda x, t: shardloss.cross_entropy(x, t, group=group),
    FLASH: _flash,
    LIGER: _liger,
    "an empty autograd function": lambda group: _Empty.apply,
}


def _step(name: str, group: Any, device: str) -> Callable[[], object]:
    loss, shape = CONTENDERS[name](group), (ROWS, 1) if name == LIGER else (ROWS,)
    logits = torch.randn(*shape, WIDTH, dtype=torch.bfloat16, device=device, requires_grad=True)
    target = torch.randint(WIDTH, shape, device=device)
    upstream = torch.full_like(loss(logits, target), 0.5)
    return lambda: torch.autograd.grad(loss(logits, target), logits, upstream)


def _microseconds(step: Callable[[], object], device: str, repeats: int) -> float:
    step()
    if device == "cuda":
        torch.cuda.synchronize()
    begun = time.perf_counter()
    for _ in range(repeats):
        step()
    return 1e6 * (time.perf_counter() - begun) / repeats


def measure(world: int, device: str, rounds: int) -> dict[str, float]:
    """Contenders take turns, so that a drift in the machine's speed hits them alike."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    steps = {}
    for name in CONTENDERS:
        try:
            steps[name] = _step(name, dist.group.WORLD if world > 1 else None, device)
        except ModuleNotFoundError as error:
            print(f"{name}: skipped, {error.name} is not installed")
    turns = [{n: _microseconds(s, device, 20) for n, s in steps.items()} for _ in range(rounds)]
    dist.destroy_process_group()
    return {name: statistics.median(turn[name] for turn in turns) for name in steps}


def verdicts(alone: dict[str, float], sharded: dict[str, float]) -> list[str]:
    missing = float("nan")
    best = min((sharded[peer] for peer in (FLASH, LIGER) if peer in sharded), default=missing)
    targets = [
        ("1 rank: time over flash-attn's", alone[OURS] / alone.get(FLASH, missing), "<=", 0.9),
        ("8 ranks: time over the best peer's", sharded[OURS] / best, "<=", 0.5),
        ("1 rank: a mean over no reduction", alone[MEAN] / alone[OURS], "<=", 1.15),
        ("8 ranks: a mean over no reduction", sharded[MEAN] / sharded[OURS], "<=", 1.15),
    ]
    return [verdict(*target) for target in targets]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    parser.add_argument("--small", action="store_true", help="one turn, to test this command")
    args = parser.parse_args()
    os.environ["SHARDLOSS_BACKEND"] = "triton"
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and "ptxrun" not in sys.modules:
        parser.error("it needs a GPU, or tests/emulator/ptxrun/run")
    with ExitStack() as stack:
        # A fake group sums nothing, so the kernel's asserts would find the other ranks absent.
        stack.enter_context(mock.patch.object(merge.merge_kernel, "debug", False))
        if "ptxrun" in sys.modules:
            stack.enter_context(sys.modules["ptxrun"].launches_only())
        if device == "cpu":
            # flash-attn selects its tensors' GPU.
            stack.enter_context(mock.patch.object(torch.cuda, "device", nullcontext))
        alone, sharded = (measure(world, device, 1 if args.small else ROUNDS) for world in (1, 8))
    where = torch.cuda.get_device_name() if device == "cuda" else "ptxrun"
    print(f"{where}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"{'µs':30}{'1 rank':>10}{'8 ranks':>10}")
    for name in alone:
        print(f"{name:30}{alone[name]:10.0f}{sharded[name]:10.0f}")
    print("\n".join(judged := verdicts(alone, sharded)))
    args.out.mkdir(parents=True, exist_ok=True)
    results = {"device": where, "1 rank": alone, "8 ranks": sharded, "marks": judged}
    (args.out / "host.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()

"""Times each wide-row kernel at every register limit, warp count and tile, and prints the best.

    python bench/tune.py            # on a GPU; prints the table of triton_kernels/tuning.py
    python bench/tune.py --small    # tests this command, also under the emulator

Every processor core compiles at first, and then the kernels have the card to themselves.
"""

import argparse
import itertools
import json
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import checkout  # noqa: F401

import torch
import triton
from torch import Tensor

from shardloss import triton_kernels
from shardloss._buffer.options import Options, make_options
from shardloss._buffer.plan import make_plan
from shardloss._buffer.tensors import AT_ONCE, Targets, Upstream
from shardloss.triton_kernels.tuning import TUNINGS, WIDE_ROW, Tuning

CANDIDATES = [
    Tuning(*each) for each in itertools.product((8, 16, 32, 64), (4, 8, 16), (None, 48, 64, 128))
]
NOISE = 0.01  # a candidate must win by more than this to replace the present entry
SUM_TOLERANCE = 2**-14  # of a float32 sum; at 128256 classes, what 8 of them add
_ALONE = {
    "": Options(),
    "medium": make_options(softcap=30.0),
    "heavy": make_options(softcap=30.0, label_smoothing=0.1),
    "invariant": make_options(invariant=True),
    "invariant, medium": make_options(kind="token_stats", invariant=True, entropy=True),
    "invariant, heavy": make_options(invariant=True, softcap=30.0),
}
Step = Callable[[], Tensor]


class Workload:
    """A call that uses one entry of the table, with the inputs that its kernel needs."""

    def __init__(self, entry: str, rows: int, width: int, device: str) -> None:
        self.entry, (self.kernel, _, load) = entry, entry.partition(", ")
        paired = self.kernel not in ("statistics", "gradient")
        options = _ALONE[load]
        if paired:
            options = make_options(
                kind="distillation",
                beta=0.5 * (self.kernel == "pair_sums"),
                softcap=30.0 if load else None,
            )
        self.plan = make_plan(options, width, parts=1)
        torch.manual_seed(0)
        self.both = torch.randn(2, rows, width, dtype=torch.bfloat16, device=device).unbind()
        self.out = torch.empty_like(self.both[0])
        self.tokens = Targets(torch.randint(width, (rows,), device=device))
        self.upstream = Upstream(torch.ones(rows, device=device))
        kernels = self._kernels()
        buffer = self._step(kernels, "pair_statistics" if paired else "statistics")
        hard = kernels.merge(buffer, self.tokens, AT_ONCE)
        self.saved = hard.saved
        if paired:
            self.saved = kernels.pair_merge(buffer, self.tokens, hard, None, "none").saved

    def _kernels(self) -> triton_kernels.Kernels:
        return triton_kernels.Kernels(self.plan, self.out.dtype, self.out.device)

    def _step(self, kernels: triton_kernels.Kernels, name: str) -> Tensor:
        logits, teacher = self.both
        match name:
            case "statistics":
                return kernels.statistics(logits, self.tokens)
            case "pair_statistics":
                return kernels.pair_statistics(logits, teacher, self.tokens)
            case "pair_sums":
                return kernels.pair_sums(logits, teacher, self.tokens, self.saved)
            case "gradient":
                kernels.gradient(logits, self.out, self.tokens, self.saved, self.upstream)
            case "pair_gradient":
                kernels.pair_gradient(
                    logits, teacher, self.out, self.tokens, self.saved, self.upstream
                )
        return self.out

    def compiled(self, tuning: Tuning) -> Step:
        kernels = self._kernels()
        with mock.patch.dict(TUNINGS, {self.entry: tuning}):
            self._step(kernels, self.kernel)
        return lambda: self._step(kernels, self.kernel)


def _compile(entry: str, tunings: list[Tuning], width: int) -> None:
    """Into Triton's cache on the disk."""
    workload = Workload(entry, 2, width, "cuda")
    for tuning in tunings:
        workload.compiled(tuning)


def _milliseconds(step: Step, device: str, repeats: int) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    begun = time.perf_counter()
    for _ in range(repeats):
        step()
    wait()
    return 1e3 * (time.perf_counter() - begun) / repeats


def assert_same_result(workload: Workload, found: Tensor, expected: Tensor) -> None:
    """Allows for another order of the sums, at each number's own scale."""
    if "gradient" in workload.kernel:  # one 16-bit place; most elements are tiny
        place = torch.finfo(expected.dtype).eps
        slack = place * expected.abs().median().item()
        return torch.testing.assert_close(found, expected, rtol=place, atol=slack)
    if workload.kernel == "pair_sums":
        found, expected = found.t(), expected.t()
    else:
        first, size = workload.plan.records, workload.plan.record_size
        torch.testing.assert_close(found[:first], expected[:first], rtol=0, atol=0)
        found, expected = (each[first:].view(-1, size) for each in (found, expected))
    # A row's terms may cancel, and the fields differ in scale by many orders of magnitude.
    scales = expected.abs().amax(0).clamp(min=torch.finfo(expected.dtype).tiny)
    torch.testing.assert_close(found / scales, expected / scales, rtol=0, atol=SUM_TOLERANCE)


def sweep(workload: Workload, candidates: list[Tuning], repeats: int) -> dict[Tuning, float]:
    """The candidates take turns, and each keeps its best time. All must give the same result."""
    present, device = TUNINGS[workload.entry], workload.out.device.type
    steps = {tuning: workload.compiled(tuning) for tuning in (present, *candidates)}
    expected = steps[present]().clone()
    for step in steps.values():
        workload.out.fill_(torch.nan)
        assert_same_result(workload, step(), expected)
    turns = [{t: _milliseconds(s, device, repeats) for t, s in steps.items()} for _ in range(3)]
    return {tuning: min(turn[tuning] for turn in turns) for tuning in steps}


def pick(times: dict[Tuning, float], present: Tuning) -> Tuning:
    best = min(times, key=times.__getitem__)
    return best if times[best] < times[present] * (1 - NOISE) else present


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--vocab", type=int, default=128256, help="classes of one shard")
    parser.add_argument("--only", nargs="+", choices=TUNINGS, default=list(TUNINGS))
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    parser.add_argument("--small", action="store_true", help="two rows and one other candidate")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no GPU was found; try --small under tests/emulator/cudarun/run")
    if args.vocab < WIDE_ROW or args.tokens < 1:
        parser.error(f"it needs a token, and a --vocab of at least {WIDE_ROW}")
    candidates, rows = (CANDIDATES[:1], 2) if args.small else (CANDIDATES, args.tokens)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        quarters = [some for first in range(4) if (some := candidates[first::4])]
        jobs = itertools.product(args.only, quarters)
        for job in [pool.submit(_compile, name, some, args.vocab) for name, some in jobs]:
            job.result()

    where = torch.cuda.get_device_name()
    title = (
        f"{where}, torch {torch.__version__}, Triton {triton.__version__}, {rows} x {args.vocab}"
    )
    print(f"# {title}\nTUNINGS = {{")
    results: dict[str, Any] = {"title": title}
    args.out.mkdir(parents=True, exist_ok=True)
    for entry in args.only:
        times = sweep(
            Workload(entry, rows, args.vocab, "cuda"), candidates, 1 if args.small else 10
        )
        best, present = pick(times, TUNINGS[entry]), TUNINGS[entry]
        figures = f"{times[best]:.3f} ms, {times[best] / times[present]:.2f} of the present entry's"
        print(f'    "{entry}": Tuning{tuple(best)},  # {figures}', flush=True)
        results[entry] = [tuning._asdict() | {"ms": ms} for tuning, ms in times.items()]
        (args.out / "tune.json").write_text(json.dumps(results, indent=1) + "\n")
    print("}")


if __name__ == "__main__":
    main()

"""Times each wide-row kernel at every register limit, warp count and tile, and prints the best.

    python bench/tune.py            # on a GPU; prints the table of triton_kernels/tuning.py
    python bench/tune.py --small    # tests this command, also under the emulator

Every processor core compiles at first, and then the kernels have the GPU to themselves.
"""

import itertools
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from checkout import parser_for

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

from shardloss._bench.arguments import SIZES, add_out, add_small, integer_from
from shardloss._self_check.machine import package_versions
from shardloss.triton_kernels.tuning import TUNINGS, WIDE_ROW, Tuning
from workloads import SETUPS, KernelRun

_SETTINGS = itertools.product((8, 16, 32, 64), (4, 8, 16), (None, 48, 64, 128))
CANDIDATES = list(map(Tuning._make, _SETTINGS))
NOISE = 0.01  # a candidate must win by more than this to replace the present entry
SUM_TOLERANCE = 2**-14  # of a float32 sum; at 128256 classes, what 8 of them add
# A variant for each load that an entry of the table names after its kernel.
_LOADS = {
    "": "plain",
    "medium": "soft cap",
    "heavy": "all loss options",
    "invariant": "invariant",
    "invariant, medium": "invariant, entropy",
    "invariant, heavy": "invariant, soft cap",
}


class TunedKernel(KernelRun):
    """A run that uses one entry of the table."""

    def __init__(self, name: str, rows: int, width: int, device: str) -> None:
        self.name = name
        self.kernel, _, load = name.partition(", ")
        setup = _LOADS[load]
        if self.kernel.startswith("pair"):
            divergence = "JSD" if self.kernel == "pair_sums" else "forward KL"
            setup = f"{divergence} with both soft caps" if load else divergence
        torch.manual_seed(0)
        with torch.device(device):
            super().__init__(SETUPS[setup]._replace(width=width, rows=rows, world=1, parts=1))

    def compiled(self, tuning: Tuning) -> Callable[[], Tensor]:
        """Return a function that launches the kernel with this tuning, and gives its result."""
        kernels = self.make_kernels()
        launch = getattr(kernels, self.kernel)
        with (
            mock.patch.dict(TUNINGS, {self.name: tuning}),
            mock.patch.object(kernels, self.kernel, wraps=launch) as spy,
        ):
            self.launch(kernels)
        arguments = spy.call_args.args
        return lambda: self.out if (result := launch(*arguments)) is None else result


def _compile(name: str, width: int, tuning: Tuning) -> None:
    """Fill Triton's cache on the disk."""
    TunedKernel(name, 2, width, "cuda").compiled(tuning)


def assert_same_result(entry: TunedKernel, found: Tensor, expected: Tensor) -> None:
    """Allow for another order of the sums, at each number's own scale."""
    limits = torch.finfo(expected.dtype)
    if "gradient" in entry.kernel:  # one 16-bit place; most elements are tiny
        slack = limits.eps * expected.abs().median().item()
        return torch.testing.assert_close(found, expected, rtol=limits.eps, atol=slack)
    if entry.kernel == "pair_sums":
        found, expected = found.T, expected.T
    else:
        first = entry.plan.records
        assert torch.equal(found[:first], expected[:first]), "the headers differ"
        found, expected = (x[first:].view(-1, entry.plan.record_size) for x in (found, expected))
    # A row's terms may cancel, and the fields differ in scale by many orders of magnitude.
    scales = expected.abs().amax(0).clamp(min=limits.tiny)
    torch.testing.assert_close(found / scales, expected / scales, rtol=0, atol=SUM_TOLERANCE)


def sweep(entry: TunedKernel, candidates: list[Tuning], repeats: int) -> dict[Tuning, float]:
    """Return each candidate's best milliseconds over three turns. All must give the same result."""
    present = TUNINGS[entry.name]
    steps = {tuning: entry.compiled(tuning) for tuning in (present, *candidates)}
    expected = steps[present]().clone()
    for step in steps.values():
        entry.out.fill_(torch.nan)
        assert_same_result(entry, step(), expected)
    times = dict.fromkeys(steps, torch.inf)
    for tuning, step in list(steps.items()) * 3:
        seconds = Timer("step()", globals={"step": step}).timeit(repeats).mean
        times[tuning] = min(times[tuning], 1e3 * seconds)
    return times


def main() -> None:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("--tokens", type=SIZES["tokens"], default=4096)
    add("--vocab", type=integer_from(WIDE_ROW), default=128256, help="the width of one shard")
    add("--only", nargs="+", choices=TUNINGS, default=TUNINGS)
    add_out(parser)
    add_small(parser)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no GPU was found; try --small under tests/emulator/cudarun/run")
    candidates = CANDIDATES[:1] if args.small else CANDIDATES
    rows = 2 if args.small else args.tokens
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = itertools.product(args.only, [args.vocab], candidates)
        for future in [pool.submit(_compile, *job) for job in jobs]:
            future.result()

    title = f"{torch.cuda.get_device_name()}, {rows} x {args.vocab}, {package_versions()}"
    print(f"# {title}\nTUNINGS = {{")
    results: dict[str, object] = {"title": title}
    for name in args.only:
        times = sweep(
            TunedKernel(name, rows, args.vocab, "cuda"), candidates, 1 if args.small else 10
        )
        present = TUNINGS[name]
        best = min(times, key=times.__getitem__)
        if times[best] >= times[present] * (1 - NOISE):
            best = present
        figures = f"{times[best]:.3f} ms, {times[best] / times[present]:.2f} of the present entry's"
        print(f'    "{name}": Tuning{tuple(best)},  # {figures}', flush=True)
        results[name] = [dict(tuning._asdict(), ms=ms) for tuning, ms in times.items()]
        (args.out / "tune.json").write_text(json.dumps(results, indent=1))
    print("}")


if __name__ == "__main__":
    main()

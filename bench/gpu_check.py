"""Everything that needs a GPU, in one command that installs nothing and ends within 10 minutes.

    python bench/gpu_check.py              # tests, then benchmarks, judged by bench/marks.py
    python bench/gpu_check.py --breadth    # the slow tests in their place
    python bench/gpu_check.py --small      # tests this command, also under the emulator

Each part is a process with a time limit of its own, so one that fails or hangs does not stop the
rest. The folder gets summary.json and log.txt as parts end, each benchmark's tables and plot, and
all of those together as gpu-check.zip.
"""

import argparse
import json
import os
import sys
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from checkout import ROOT

import torch

import marks
import processes
from shardloss._commands.bench.results import file_stem

TOTAL_SECONDS = 570
MOST_KERNEL_PARTS = 12  # each takes memory on the card
POOL = 4  # ranks that a part of the distributed tests starts


class Part(NamedTuple):
    name: str
    arguments: list[str]  # Python's
    stem: str | None = None  # of the files that it writes


class Stage(NamedTuple):
    """Parts that start together. Tests mostly compile, so they share the cards."""

    weight: float  # its claim on the time that is left, beside those of the later stages
    parts: list[Part]


def _torchrun(ranks: int) -> list[str]:
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return ["-m", "torch.distributed.run", *flags] if ranks > 1 else []


def _tests(folder: str, count: int, marker: str, *flags: str) -> list[Part]:
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", marker, *flags]
    shares = [f"{index}/{count}" for index in range(1, count + 1)]
    return [Part(f"{folder} {s}", [*pytest, f"tests/{folder}", f"--part={s}"]) for s in shares]


def _check(ranks: int) -> Part:
    name = f"check on {ranks} ranks" if ranks > 1 else "check"
    return Part(name, [*_torchrun(ranks), "-m", "shardloss", "check"])


def _bench(suite: str, ranks: int, out: Path, small: bool = False) -> Part:
    stem = file_stem(suite, ranks, ["small"] * small)
    command = ["-m", "shardloss", "bench", suite, f"--out={out}", *["--small"] * small]
    return Part(stem, [*_torchrun(ranks), *command], stem)


def _host_time(out: Path, *flags: str) -> Part:
    return Part("host", ["bench/host_time.py", f"--out={out}", *flags], "host")


def _kernel_parts(cores: int) -> int:
    return max(1, min(cores - 1, MOST_KERNEL_PARTS))


def full_stages(cards: int, cores: int, out: Path) -> list[Stage]:
    """What matters most comes first: the core kernels' tests, and later the loss's times."""
    marker, rank_parts = "gpu and not slow", max(1, cores // POOL - 1)
    tests = [
        Stage(12, [*_tests("kernels", _kernel_parts(cores), marker), _check(1)]),
        Stage(12, [*_tests("distributed", rank_parts, marker), _check(max(cards, 2))]),
    ]
    benchmarks = [(6, _bench("loss", 1, out)), (4, _bench("head", 1, out))]
    if cards > 1:
        benchmarks += [(4, _bench(suite, cards, out)) for suite in ("loss", "head", "fsdp")]
    benchmarks += [(2, _bench("options", 1, out)), (2, _host_time(out))]
    benchmarks += [(3, _bench(suite, 1, out)) for suite in ("distil", "sampler", "sweep")]
    benchmarks += [(4, _bench("compiled", 1, out))]
    return tests + [Stage(weight, [part]) for weight, part in benchmarks]


def breadth_stages(cores: int) -> list[Stage]:
    counts = {"kernels": _kernel_parts(cores), "distributed": max(1, cores // POOL)}
    return [Stage(1, _tests(folder, count, "gpu and slow")) for folder, count in counts.items()]


def small_stages(cards: int, out: Path) -> list[Stage]:
    """One part of each kind. The tests are only collected, which fails if there are none."""
    listed = "gpu and not slow", "--collect-only"
    parts = [*_tests("kernels", 1, *listed), *_tests("distributed", 1, *listed)]
    parts += [_bench("options", min(cards, 2), out, small=True), _host_time(out, "--rounds=1")]
    return [Stage(1, [part]) for part in parts]


class Check:
    def __init__(self, out: Path) -> None:
        self.out, self.lock = out, threading.Lock()
        self.summary: dict[str, Any] = {}
        self.stems = {"summary", "log"}
        paths = [*filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT / "python")]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "SHARDLOSS_BACKEND": "triton",
        }
        out.mkdir(parents=True, exist_ok=True)
        (out / "log.txt").write_text("")

    def _archive(self) -> None:
        """After every part, so that a run that is cut short leaves one too."""
        with zipfile.ZipFile(self.out / "gpu-check.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(self.out.iterdir()):
                if path.stem in self.stems:
                    archive.write(path, path.name)

    def _verdicts(self, part: Part) -> list[str]:
        path = self.out / f"{part.stem}.json"
        try:
            return (
                json.loads(path.read_text())["marks"] if part.stem == "host" else marks.judge(path)
            )
        except (FileNotFoundError, json.JSONDecodeError):  # it was ended before, or as, it wrote
            return []

    def _record(self, part: Part, status: str, output: str, seconds: float) -> None:
        last, verdicts = (
            output.strip().rpartition("\n")[2],
            self._verdicts(part) if part.stem else [],
        )
        entry = {"status": status, "seconds": round(seconds), "last": last, "marks": verdicts}
        self.summary[part.name] = entry
        (self.out / "summary.json").write_text(json.dumps(self.summary, indent=1) + "\n")
        with (self.out / "log.txt").open("a") as log:
            log.write(f"===== {part.name}: {status}\n{output}\n")
        self._archive()
        shown = output if part.stem else last if status == "passed" else output[-3000:]
        print(f"===== {part.name}: {status}\n{shown}", flush=True)

    def run_part(self, part: Part, seconds: float) -> None:
        begun, command = time.monotonic(), [sys.executable, *part.arguments]
        if part.stem:
            self.stems.add(part.stem)
            for path in self.out.glob(f"{part.stem}.*"):  # an earlier run's must not be judged
                path.unlink()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            code = processes.run(command, seconds, ROOT, self.environment, log)
            log.seek(0)
            status = "timed out" if code is None else "failed" if code else "passed"
            with self.lock:
                self._record(part, status, log.read(), time.monotonic() - begun)

    def run(self, stages: list[Stage], seconds: float) -> None:
        """A stage that hangs takes its own share alone, and one that ends early leaves the rest."""
        end = time.monotonic() + seconds
        for index, (weight, parts) in enumerate(stages):
            limit = (end - time.monotonic()) * weight / sum(each.weight for each in stages[index:])
            with ThreadPoolExecutor(len(parts)) as pool:
                for future in [pool.submit(self.run_part, part, limit) for part in parts]:
                    future.result()

    def report(self) -> int:
        """Prints the verdicts, and returns the exit status. A missed mark is no failure."""
        for name, part in self.summary.items():
            if part["marks"]:
                print(f"===== marks of {name}", *part["marks"], sep="\n")
        failed = [name for name, part in self.summary.items() if part["status"] != "passed"]
        print(f"failed: {', '.join(failed)}" if failed else "no part failed")
        return int(bool(failed))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--breadth", action="store_true", help="the slow tests, and nothing else")
    form.add_argument("--small", action="store_true", help="one small part of each kind")
    args = parser.parse_args()
    if not (cards := torch.cuda.device_count()):
        parser.error("no GPU was found; try --small under tests/emulator/cudarun/run")

    out, cores = args.out.resolve(), len(os.sched_getaffinity(0))
    if args.small:
        stages = small_stages(cards, out)
    else:
        stages = breadth_stages(cores) if args.breadth else full_stages(cards, cores, out)
    check = Check(out)
    check.run(stages, TOTAL_SECONDS)
    return check.report()


if __name__ == "__main__":
    sys.exit(main())

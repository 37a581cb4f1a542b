"""Everything that needs a GPU, in commands that install nothing and end within 10 minutes each.

    python bench/gpu_check.py --stages tests
    python bench/gpu_check.py --stages benchmarks    # judged by bench/marks.py

Each part is a process with a time limit of its own, so one that fails or hangs does not stop the
rest. `gpu_report.py` keeps the results in a few files, which are current whenever the run ends.
"""

import argparse
import os
import resource
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from checkout import ROOT

import torch

import processes
from gpu_report import Report

RANKS_PER_WORKER = 4  # of the distributed tests
MOST_WORKERS = 12  # each takes memory on the GPU
PUBLISH_SECONDS = 2
# Within a group, what matters most comes first.
GROUPS = {
    "tests": ["heads", "kernels", "distributed"],
    "benchmarks": ["table", "loss", "sharded", "head", "options", "host"],
    "more-benchmarks": ["distil", "sampler", "compiled", "sweep"],
    "breadth": ["slow-kernels", "slow-distributed"],
}


class Stage(NamedTuple):
    """Parts that start together. Tests mostly compile, so they share the GPUs."""

    weight: float  # its claim on the time that is left, beside those of the later stages
    parts: dict[str, list[str]]  # Python's arguments, by the part's name


def _shardloss(ranks: int, *arguments: str) -> list[str]:
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    torchrun = ["-m", "torch.distributed.run", *flags] if ranks > 1 else []
    return [*torchrun, "-m", "shardloss", *arguments]


def all_stages(gpus: int, cores: int, report: Report, small: bool) -> dict[str, Stage]:
    def tests(path: str, marker: str, workers: int) -> list[str]:
        """With `-v`, the log names the test that was running when the time ran out."""
        options = ["-v", "--tb=short", "-p", "no:cacheprovider", f"--failures={report.failures}"]
        return ["-m", "pytest", *options, f"-n={workers}", "--dist=worksteal", "-m", marker, path]

    flags = [f"--out={report.scratch}", *["--small"] * small]
    workers = min(cores, MOST_WORKERS)
    # Two jobs' NCCL collectives on the same GPU can block each other.
    pools = 1 if gpus > 1 else max(1, workers // RANKS_PER_WORKER)
    stages = {
        "heads": Stage(
            3,
            {
                "heads": tests("tests/test_real_shapes.py", "gpu", min(2, pools)),  # 20 GB each
                "check": _shardloss(1, "check"),
            },
        ),
        "kernels": Stage(
            3,
            {
                "kernels": tests("tests/kernels", "gpu and not slow", workers),
                "check-sharded": _shardloss(max(gpus, 2), "check"),
            },
        ),
        "table": Stage(12, {"table": ["bench/table.py", *flags]}),
        "host": Stage(1, {"host": ["bench/host_time.py", *flags]}),
        "sharded": Stage(0, {}),
    }
    if gpus > 1:
        command = _shardloss(gpus, "bench", "loss", "head", "fsdp", *flags)
        stages["sharded"] = Stage(10, {"sharded": command})
    for name, marker, weight, count in [
        ("distributed", "gpu and not slow", 6, pools),
        ("slow-kernels", "gpu and slow", 1, workers),
        ("slow-distributed", "gpu and slow", 1, pools),
    ]:
        folder = f"tests/{name.removeprefix('slow-')}"
        stages[name] = Stage(weight, {name: tests(folder, marker, count)})
    suites = {
        "loss": 6,
        "head": 4,
        "options": 1,
        "distil": 3,
        "sampler": 2,
        "compiled": 4,
        "sweep": 6,
    }
    for suite, weight in suites.items():
        stages[suite] = Stage(weight, {suite: _shardloss(1, "bench", suite, *flags)})
    return stages


class Check:
    def __init__(self, report: Report) -> None:
        self.report, self.stopped = report, threading.Event()
        paths = [*filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT / "python")]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "SHARDLOSS_BACKEND": "triton",
        }

    def _run_part(self, name: str, arguments: list[str], seconds: float) -> None:
        begun, command = time.monotonic(), [sys.executable, *arguments]

        def is_over() -> bool:
            return self.stopped.is_set() or time.monotonic() > begun + seconds

        with self.report.start(name).open("w") as log:
            code = processes.run(command, is_over, ROOT, self.environment, log)
        status = "timed out" if code is None else "failed" if code else "passed"
        self.report.finish(name, status, time.monotonic() - begun)

    def run(self, stages: list[Stage], seconds: float) -> None:
        """A stage that hangs takes its own share alone, and one that ends early leaves the rest."""
        end, stages = time.monotonic() + seconds, [stage for stage in stages if stage.parts]
        self.report.expect(name for stage in stages for name in stage.parts)
        try:
            with ThreadPoolExecutor(max((len(s.parts) for s in stages), default=1)) as pool:
                try:
                    for index, (weight, parts) in enumerate(stages):
                        share = weight / sum(stage.weight for stage in stages[index:])
                        limit = share * (end - time.monotonic())
                        running = [pool.submit(self._run_part, *p, limit) for p in parts.items()]
                        while wait(running, PUBLISH_SECONDS).not_done:
                            self.report.publish()
                        for part in running:
                            part.result()
                finally:
                    self.stopped.set()
        finally:
            self.report.publish()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    groups = "; ".join(f"{group} ({', '.join(names)})" for group, names in GROUPS.items())
    choices = [*GROUPS, *(name for names in GROUPS.values() for name in names)]
    add = parser.add_argument
    add("--stages", nargs="+", default=["tests"], choices=choices, metavar="NAME", help=groups)
    add("--seconds", type=float, default=540, help="for all of them together; default: 540")
    add("--small", action="store_true", help="tiny shapes in the benchmarks, for a rehearsal")
    add("--out", type=Path, default=Path("results/gpu-check"), help="default: results/gpu-check")
    args = parser.parse_args()
    if not (gpus := torch.cuda.device_count()):
        parser.error("no GPU was found. .ci/rehearse runs this in the emulator")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it ends its parts
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a part that hangs is aborted
    names = dict.fromkeys(name for given in args.stages for name in GROUPS.get(given, [given]))
    with tempfile.TemporaryDirectory() as scratch:
        report = Report(args.out.resolve(), Path(scratch))
        stages = all_stages(gpus, len(os.sched_getaffinity(0)), report, args.small)
        Check(report).run([stages[name] for name in names], args.seconds)
        print(report.summary())
    return int(any(part["status"] != "passed" for part in report.parts.values()))


if __name__ == "__main__":
    sys.exit(main())

"""Everything that needs a GPU, in commands that install nothing and end within 10 minutes each.

    python bench/gpu_check.py --stages tests
    python bench/gpu_check.py --stages benchmarks    # judged by bench/marks.py

Each part is a process with a time limit of its own, so one that fails or hangs does not stop the
rest. `gpu_report.py` keeps the results in a few files, which are current whenever the run ends.
"""

import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

from checkout import ROOT, parser_for

import torch

from gpu_report import Report
from shardloss._bench.arguments import add_out, add_small

RANKS_PER_WORKER = 4  # of the distributed tests
MOST_WORKERS = 12  # each takes memory on the GPU
POLL_SECONDS = 1
# Each group's stages, of which the most important comes first. A stage's number is its claim on
# the time that is left, beside those of the later stages.
GROUPS = {
    "tests": {"heads": 3, "kernels": 3, "distributed": 6},
    "benchmarks": {"table": 12, "loss": 6, "sharded": 10, "head": 4, "options": 2, "host": 2},
    "more-benchmarks": {"distil": 3, "sampler": 2, "compiled": 4, "sweep": 6},
    "breadth": {"slow-kernels": 1, "slow-distributed": 1},
}
CLAIMS = {stage: claim for group in GROUPS.values() for stage, claim in group.items()}
# Python's arguments for each part of a stage. They start together, since tests mostly compile.
Parts = dict[str, list[str]]


def _shardloss(ranks: int, *arguments: str) -> list[str]:
    torchrun = (
        f"-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node={ranks}"
    )
    return [*(torchrun.split() if ranks > 1 else []), "-m", "shardloss", *arguments]


def parts_of(stage: str, gpus: int, cores: int, report: Report, small: bool) -> Parts:
    def tests(path: str, marker: str, workers: int) -> list[str]:
        """With `-v`, the log names the test that was running when the time ran out."""
        options = f"-m pytest -v --tb=short -p no:cacheprovider -n={workers} --dist=worksteal"
        return [*options.split(), f"--failures={report.failures}", "-m", marker, path]

    flags = [f"--out={report.scratch}", *["--small"] * small]
    workers = min(cores, MOST_WORKERS)
    # Two jobs' NCCL collectives on the same GPU can block each other.
    pools = 1 if gpus > 1 else max(1, workers // RANKS_PER_WORKER)
    match stage:
        case "heads":  # 20 GB a worker
            heads = tests("tests/test_real_shapes.py", "gpu", min(2, pools))
            return {stage: heads, "check": _shardloss(1, "check")}
        case "kernels":
            kernels = tests("tests/kernels", "gpu and not slow", workers)
            return {stage: kernels, "check-sharded": _shardloss(max(gpus, 2), "check")}
        case "slow-kernels":
            return {stage: tests("tests/kernels", "gpu and slow", workers)}
        case "distributed":
            return {stage: tests("tests/distributed", "gpu and not slow", pools)}
        case "slow-distributed":
            return {stage: tests("tests/distributed", "gpu and slow", pools)}
        case "table":
            return {stage: ["bench/table.py", *flags]}
        case "host":
            return {stage: ["bench/host_time.py", *flags]}
        case "sharded":
            command = _shardloss(gpus, "bench", "loss", "head", "fsdp", *flags)
            return {stage: command} if gpus > 1 else {}
    return {stage: _shardloss(1, "bench", stage, *flags)}


class Part:
    """A process and its descendants, for Linux.

    torchrun gives each rank a session of its own, which no signal to a process group reaches. So
    the descendants are known by a variable of a random name, which they inherit.
    """

    def __init__(self, arguments: list[str], log: Path) -> None:
        self.mark = f"GPU_CHECK_{uuid.uuid4().hex}"
        paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "python")])
        environment = os.environ | {
            self.mark: "1",
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",  # so that an abort prints where each process was
            "SHARDLOSS_BACKEND": "triton",
        }
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=file, stderr=file
            )

    def _send(self, number: int) -> None:
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):  # it has ended, or is another user's
                if self.mark.encode() in path.read_bytes():
                    os.kill(int(path.parent.name), number)

    def end(self) -> str:
        """End whatever still runs, and return the part's status."""
        code = self.process.poll()
        if code is None:
            self._send(signal.SIGABRT)
            time.sleep(POLL_SECONDS)
        self._send(signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        return "timed out" if code is None else "failed" if code else "passed"


def _run_stage(parts: Parts, seconds: float, report: Report) -> None:
    begun = time.monotonic()
    running = {name: Part(arguments, report.start(name)) for name, arguments in parts.items()}
    try:
        while running:
            time.sleep(POLL_SECONDS)
            elapsed = time.monotonic() - begun
            for name, part in list(running.items()):
                if part.process.poll() is not None or elapsed > seconds:
                    report.finish(name, running.pop(name).end(), elapsed)
            report.publish()
    finally:
        for part in running.values():
            part.end()
        report.publish()


def run(stages: list[tuple[float, Parts]], seconds: float, report: Report) -> None:
    """A stage that hangs takes only its claim's share, and one that ends early leaves the rest."""
    end = time.monotonic() + seconds
    claimed = sum(claim for claim, parts in stages if parts)
    report.expect(name for _, parts in stages for name in parts)
    for claim, parts in stages:
        if parts:
            _run_stage(parts, claim / claimed * (end - time.monotonic()), report)
            claimed -= claim


def main() -> int:
    parser = parser_for(__doc__)
    add = parser.add_argument
    groups = "; ".join(f"{group} ({', '.join(stages)})" for group, stages in GROUPS.items())
    choices = [*GROUPS, *CLAIMS]
    add("--stages", nargs="+", default=["tests"], choices=choices, metavar="NAME", help=groups)
    add("--seconds", type=float, default=540, help="for all of them together; default: 540")
    add_out(parser, "results/gpu-check")
    add_small(parser)
    args = parser.parse_args()
    if not (gpus := torch.cuda.device_count()):
        parser.error("no GPU was found. .ci/rehearse runs this in the emulator")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it ends its parts
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a part that hangs is aborted
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        report = Report(args.out.resolve(), Path(scratch))
        stages = {
            stage: (CLAIMS[stage], parts_of(stage, gpus, cores, report, args.small))
            for name in args.stages
            for stage in GROUPS.get(name, [name])
        }
        run(list(stages.values()), args.seconds, report)
        print(report.summary())
    return any(part["status"] != "passed" for part in report.parts.values())


if __name__ == "__main__":
    sys.exit(main())

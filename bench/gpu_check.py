"""Everything that needs a GPU, in one command that installs nothing and ends within 8 minutes.

    python bench/gpu_check.py            # on a machine with one GPU
    python bench/gpu_check.py --small    # anywhere: tests this command at tiny sizes

Each part is a process of its own, so one that fails or hangs does not stop the rest. The folder
gets summary.json and log.txt as parts end, and each benchmark's JSON and plot.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import cases
from checkout import ROOT

TOTAL_SECONDS = 470
TEST_SECONDS = 200
# Shares of the time that is left when each benchmark starts.
BENCHMARKS = {"options": 0.2, "head": 0.3, "loss": 1.0}
KERNEL_TEST_PARTS = 6


def test_parts(small: bool) -> dict[str, list[str]]:
    def pytest(*arguments: str, keyword: str = "") -> list[str]:
        return [
            "-m",
            "pytest",
            "-q",
            "-rfEs",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            "-k",
            keyword,
            *arguments,
        ]

    parts = {
        "NCCL, graph capture and asserts": pytest("tests/test_gpu.py", keyword="not past_2"),
        "past 2^31 elements": pytest("tests/test_gpu.py", keyword="past_2"),
    }
    if small:
        parts["kernels"] = pytest("tests/test_kernels.py", keyword="triton and confident")
        parts["gloo ranks"] = pytest("tests/test_sharded.py", keyword="triton and masked_column")
        return parts
    parts["gloo ranks on one card"] = pytest("tests/test_sharded.py", keyword="triton and 2ranks")
    parts["DTensors"] = pytest("tests/test_dtensor.py", keyword="triton and 2ranks")
    parts["fused head"] = pytest(
        "tests/test_head.py", "tests/test_autograd.py", keyword="triton and not ranks"
    )
    for index in range(KERNEL_TEST_PARTS):
        part = f"--part={index + 1}/{KERNEL_TEST_PARTS}"
        parts[f"kernels {part[7:]}"] = pytest("tests/test_kernels.py", part, keyword="triton")
    return parts


class Check:
    def __init__(self, out: Path) -> None:
        self.out, self.lock = out, threading.Lock()
        self.summary: dict[str, Any] = {}
        paths = [str(ROOT / "python"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
        }
        out.mkdir(parents=True, exist_ok=True)
        (out / "log.txt").write_text("")

    def run(self, name: str, arguments: list[str], deadline: float) -> None:
        begun = time.monotonic()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=self.environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                status = "failed" if process.wait(max(0, deadline - begun)) else "passed"
            except subprocess.TimeoutExpired:
                status = "timed out"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # the part and the ranks it started
                process.wait()
            log.seek(0)
            output = log.read()
        with self.lock, (self.out / "log.txt").open("a") as log_file:
            last = output.strip().rpartition("\n")[2]
            self.summary[name] = {
                "status": status,
                "seconds": round(time.monotonic() - begun),
                "last": last,
            }
            (self.out / "summary.json").write_text(json.dumps(self.summary, indent=1) + "\n")
            log_file.write(f"===== {name}: {status}\n{output}\n")
            shown = output if name in BENCHMARKS else last if status == "passed" else output[-3000:]
            print(f"===== {name}: {status}\n{shown}", flush=True)


def main() -> int:
    end = time.monotonic() + TOTAL_SECONDS
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    parser.add_argument("--small", action="store_true", help="tiny sizes, with or without a GPU")
    args = parser.parse_args()

    import torch

    if not (args.small or torch.cuda.is_available()):
        parser.error("no GPU was found; --small tests this command without one")
    check = Check(args.out.resolve())
    check.environment["SHARDLOSS_BACKEND"] = "triton"
    if not torch.cuda.is_available():
        check.environment["TRITON_INTERPRET"] = "1"

    # Tests spend their time compiling kernels, so they share the card. Benchmarks have it alone.
    deadline = time.monotonic() + TEST_SECONDS
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parts = test_parts(args.small).items()
        for future in [
            pool.submit(check.run, name, arguments, deadline) for name, arguments in parts
        ]:
            future.result()
    for suite, share in BENCHMARKS.items():
        arguments = ["bench/benchmark.py", suite, "--out", str(check.out)]
        if args.small:
            arguments += ["--small", "--without", cases.COMPILED]
        now = time.monotonic()
        check.run(suite, arguments, now + share * (end - now))
    failed = [name for name, part in check.summary.items() if part["status"] != "passed"]
    print(f"failed: {', '.join(failed)}" if failed else "every part passed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

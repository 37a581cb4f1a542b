"""Everything that needs a GPU, in one command that installs nothing and ends within 10 minutes.

    python bench/gpu_check.py            # on a machine with a GPU; two run one part more
    python bench/gpu_check.py --small    # anywhere: tests this command at tiny sizes

Each part is a process of its own, so one that fails or hangs does not stop the rest. The folder
gets summary.json and log.txt as parts end, each benchmark's tables and plot, and all of those
together as gpu-check.zip.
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
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from checkout import ROOT

TOTAL_SECONDS = 570
TEST_SECONDS = 200
# Shares of the time that is left when each benchmark starts. The main verdicts come first.
BENCHMARKS = {
    "loss": 0.25,
    "options": 0.1,
    "host": 0.15,
    "head": 0.25,
    "distil": 0.3,
    "sampler": 0.3,
    "sweep": 0.6,
    "compiled": 1.0,
}
KERNEL_TEST_PARTS = 6
TWO_CARDS = "NCCL between two cards"


def _pytest(files: str, keyword: str, *flags: str) -> list[str]:
    paths = [f"tests/{name}.py" for name in files.split()]
    quiet = ["-q", "--tb=short", "-p", "no:cacheprovider"]
    return ["-m", "pytest", *quiet, "-k", keyword, *flags, *paths]


def test_parts(small: bool) -> dict[str, list[str]]:
    parts = {
        "graph capture and asserts": _pytest("kernels/test_gpu", "not past_2"),
        "past 2^31 elements": _pytest("kernels/test_gpu", "past_2 and not cpu-"),
        TWO_CARDS: _pytest("distributed/test_two_cards", ""),
    }
    if small:
        parts["kernels"] = _pytest("kernels/test_kernels", "triton and confident")
        parts["gloo ranks"] = _pytest("distributed/test_sharded", "triton and masked_column")
        return parts
    heads = "distributed/test_head distributed/test_token_loss"
    two_ranks = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    parts |= {
        "check": ["-m", "shardloss", "check"],
        "check on two ranks": [*two_ranks.split(), "-m", "shardloss", "check"],
        "launches": _pytest("kernels/test_launch kernels/test_autograd", "launch or triton"),
        "fallbacks": _pytest("kernels/test_fallbacks", "triton or gpu"),
        "repeated calls": _pytest("kernels/test_repeatable", "triton"),
        "gloo ranks on one card": _pytest("distributed/test_sharded", "triton and 2ranks"),
        "ids and top-k on ranks": _pytest("distributed/test_top_k", "triton and 2ranks"),
        "a head's checks": _pytest("distributed/test_disagreement", "triton and 2ranks"),
        "data_parallel": _pytest("distributed/test_data_parallel", "triton"),
        "float32 logits": _pytest("distributed/test_float32_logits", "triton"),
        "support": _pytest("distributed/test_support", "triton and not 3ranks and not 4ranks"),
        "invariant": _pytest("distributed/test_invariant", "triton and not 3ranks and not 4ranks"),
        "a head's sums": _pytest("kernels/test_products", ""),
        "DTensors": _pytest("distributed/test_dtensor", "triton and 2ranks"),
    }
    distil = "kernels/test_divergences kernels/test_several_classes kernels/test_confident"
    for index in (1, 2, 3):
        parts[f"distillation {index}/3"] = _pytest(distil, "triton", f"--part={index}/3")
        parts[f"fused head {index}/3"] = _pytest(heads, "triton and not ranks", f"--part={index}/3")
    for index in range(KERNEL_TEST_PARTS):
        part = f"{index + 1}/{KERNEL_TEST_PARTS}"
        parts[f"kernels {part}"] = _pytest("kernels/test_kernels", "triton", f"--part={part}")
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

    def _archive(self) -> None:
        """After every part, so that a run that is cut short leaves one too."""
        names = {"summary", "log", *self.summary}
        with zipfile.ZipFile(self.out / "gpu-check.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(self.out.iterdir()):
                if path.stem in names:
                    archive.write(path, path.name)

    def record(self, name: str, status: str, output: str, seconds: float = 0) -> None:
        with self.lock:
            last = output.strip().rpartition("\n")[2]
            self.summary[name] = {"status": status, "seconds": round(seconds), "last": last}
            (self.out / "summary.json").write_text(json.dumps(self.summary, indent=1) + "\n")
            with (self.out / "log.txt").open("a") as log_file:
                log_file.write(f"===== {name}: {status}\n{output}\n")
            self._archive()
            shown = output if name in BENCHMARKS else last if status == "passed" else output[-3000:]
            print(f"===== {name}: {status}\n{shown}", flush=True)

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
            self.record(name, status, log.read(), time.monotonic() - begun)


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

    parts = test_parts(args.small)
    if torch.cuda.device_count() == 1:
        del parts[TWO_CARDS]
        check.record(TWO_CARDS, "skipped", "there is one card")
    # Tests spend their time compiling kernels, so they share the card. Benchmarks have it alone.
    deadline = time.monotonic() + TEST_SECONDS
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for future in [pool.submit(check.run, *part, deadline) for part in parts.items()]:
            future.result()
    for suite, share in BENCHMARKS.items():
        if args.small and suite in ("host", "compiled"):
            check.record(suite, "skipped", "it has no small form")
            continue
        script = ["bench/host_time.py"] if suite == "host" else ["bench/benchmark.py", suite]
        arguments, now = (
            [*script, "--out", str(check.out), *["--small"] * args.small],
            time.monotonic(),
        )
        check.run(suite, arguments, now + share * (end - now))
    failed = [n for n, part in check.summary.items() if part["status"] not in ("passed", "skipped")]
    print(f"failed: {', '.join(failed)}" if failed else "no part failed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

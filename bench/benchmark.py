"""Times forward plus backward, and peak memory, for shardloss and its peers in one run.

    python bench/benchmark.py loss                                     # one GPU
    torchrun --standalone --nproc-per-node 8 bench/benchmark.py loss   # several
    torchrun --standalone --nproc-per-node 2 bench/benchmark.py cpu

Writes <suite>.json and <suite>.png as it goes.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import statistics
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import checkout  # noqa: F401

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import cases
import plots
import report
import shardloss
from contenders import CONTENDERS
from head_contenders import chunk_length
from inputs import Inputs, Skipped, Step
from memory import peak_bytes
from shardloss import _backends

_PACKAGES = (
    "torch",
    "triton",
    "liger-kernel",
    "flash-attn",
    "quack-kernels",
    "transformer-engine",
    "trl",
)
_L2_BYTES = 256 << 20  # more than any GPU's cache


def start(device: str) -> DeviceMesh:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    backend = "nccl" if device == "cuda" else "gloo"
    if (
        os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE")
        and sys.platform == "linux"
    ):
        os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    # Or a rank may load another's compiled loss_parallel from the disk, and compute nonsense.
    torch.compiler.config.cache_key_tag = f"rank {dist.get_rank()}"
    return init_device_mesh(device, (dist.get_world_size(),))


def describe_machine(device: str) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "shardloss": shardloss.__version__}
    for name in _PACKAGES:
        if found := list(importlib.metadata.distributions(name=name)):
            versions[name] = found[0].version
    if device == "cuda":
        name = torch.cuda.get_device_name()
        versions["cuda"] = str(torch.version.cuda)
    else:
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
        name = f"{(models or [platform.machine()])[0]}, {torch.backends.cpu.get_cpu_capability()}"
    backend: Any = _backends.choose(os.environ.get("SHARDLOSS_BACKEND"), device, torch.float32)
    return {
        "device": name,
        "ranks": dist.get_world_size(),
        "cores": os.cpu_count(),
        "backend": backend.__name__,
        "versions": versions,
    }


def _slowest(values: list[float], device: str) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def times_ms(step: Step, inputs: Inputs, repeats: int) -> list[float]:
    device, times = inputs.mesh.device_type, []
    if device == "cuda":
        # No sync between repeats: as in training, the host may run ahead of the device.
        cache = torch.empty(_L2_BYTES, dtype=torch.uint8, device=device)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for begin, end in events:
            inputs.restore()
            cache.zero_()
            begin.record()
            step()
            end.record()
        torch.cuda.synchronize()
        times = [begin.elapsed_time(end) for begin, end in events]
    else:
        for _ in range(repeats):
            inputs.restore()
            dist.barrier()
            begun = time.perf_counter()
            step()
            times.append(1e3 * (time.perf_counter() - begun))
    return _slowest(times, device)


def _captured(step: Step) -> Step:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()
    return graph.replay


class Trial:
    """One contender on one case. Its row of results grows more exact with each round."""

    def __init__(self, contender: str, inputs: Inputs) -> None:
        self.contender, self.inputs = contender, inputs
        self.row: report.Row = {"case": inputs.case.name, "contender": contender}
        self.step: Step | None = None
        self.times: list[float] = []

    def _prepare(self) -> Step:
        inputs = self.inputs
        if inputs.case.graph:
            inputs.need_gpu()
        step = CONTENDERS[self.contender](inputs)
        if inputs.case.timed:
            inputs.restore()
            step()  # the first step also compiles
        inputs.restore()
        with peak_bytes(inputs.mesh.device_type) as peak:
            loss = step()
        if isinstance(loss, torch.Tensor):
            self.row["loss"] = float(loss.detach())
        del loss
        self.row |= {"peak_bytes": peak.bytes, **_memory_in_shards(peak.bytes, inputs)}
        return _captured(step) if inputs.case.graph else step

    def _time(self, seconds: float) -> None:
        self.step = self.step or self._prepare()
        if not self.inputs.case.timed:
            return
        first = times_ms(self.step, self.inputs, 1)
        repeats = min(500, int(1e3 * seconds / first[0]))
        # A turn's first step meets memory that went cold during the others' turns. It counts
        # only if it is too long for that to matter.
        self.times += (
            first if first[0] > 2500 else times_ms(self.step, self.inputs, max(repeats, 1))
        )
        times = sorted(self.times)
        self.row |= {
            "ms": statistics.median(times),
            "ms_p20": times[len(times) // 5],
            "ms_p80": times[len(times) * 4 // 5],
            "repeats": len(times),
        }

    def run_round(self, seconds: float) -> None:
        if "skipped" in self.row or "error" in self.row:
            return
        try:
            self._time(seconds)
        except ModuleNotFoundError as error:
            self.row["skipped"] = f"{error.name} is not installed"
        except Skipped as reason:
            self.row["skipped"] = str(reason)
        except Exception as error:  # one contender's failure must not cost the others their figures
            traceback.print_exc()
            self.row["error"] = f"{type(error).__name__}: {error}".partition("\n")[0][:200]


def _memory_in_shards(peak: int, inputs: Inputs) -> dict[str, float]:
    shard = inputs.shard
    if not inputs.case.hidden:
        return {"shards": peak / shard.nbytes}
    # What the peak holds beyond a float32 weight gradient and the input's gradient.
    extra = peak - 4 * shard.numel() - inputs.hidden.nbytes
    return {"chunks": extra / (chunk_length(inputs) * inputs.width * shard.element_size())}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("suite", choices=cases.SUITES)
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    parser.add_argument("--small", action="store_true", help="tiny shapes, to test this script")
    parser.add_argument(
        "--without", action="append", default=[], choices=CONTENDERS, metavar="NAME"
    )
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() and not args.suite.startswith("cpu") else "cpu"
    if device == "cpu" and not (args.small or args.suite.startswith("cpu")):
        parser.error(f"the suite {args.suite} needs a GPU, or --small")

    mesh = start(device)
    machine, leads = describe_machine(device), dist.get_rank() == 0
    # Contenders take turns, so that a drift in the machine's speed hits them alike.
    rounds, seconds = (1, 0) if args.small else (3, 0.05) if device == "cuda" else (5, 0.6)
    title = f"{machine['device']}, {machine['ranks']} rank(s), torch {torch.__version__}"
    if leads:
        args.out.mkdir(parents=True, exist_ok=True)
        print(title, flush=True)
    rows: list[report.Row] = []

    def save() -> None:
        # Tiny shapes say nothing about the targets.
        verdicts = [] if args.small else report.verdicts(args.suite, rows)
        results = {**machine, "small": args.small, "rows": rows, "targets": verdicts}
        (args.out / f"{args.suite}.json").write_text(json.dumps(results, indent=1) + "\n")

    for batch in cases.batches(args.suite):
        trials = []
        for case in batch:
            inputs = Inputs(case.shrunk() if args.small else case, mesh)
            trials += [Trial(name, inputs) for name in case.contenders if name not in args.without]
        rows += [trial.row for trial in trials]
        for trial in trials * rounds:
            torch.set_num_threads(trial.inputs.case.threads)
            trial.run_round(seconds)
            if leads:
                save()
        if leads:
            print("\n".join(report.line(trial.row) for trial in trials), flush=True)
            if importlib.util.find_spec("matplotlib"):
                plots.plot(args.suite, rows, title, args.out / f"{args.suite}.png")
    if leads and not args.small:
        print("\n".join(report.verdicts(args.suite, rows)))
    dist.destroy_process_group()
    return int(any("error" in row and "shardloss" in row["contender"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())

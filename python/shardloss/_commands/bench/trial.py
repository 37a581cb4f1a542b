"""Timing one contender on one case, and finding its peak memory."""

import statistics
import time
import traceback
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardloss._commands import machine
from shardloss._commands.bench import cases
from shardloss._commands.bench.contenders import CONTENDERS
from shardloss._commands.bench.head_contenders import chunk_length
from shardloss._commands.bench.inputs import Inputs, Skipped, Step
from shardloss._commands.bench.memory import outside_allocator, peak_bytes, wait_for_autograd
from shardloss._commands.bench.tables import Row
from shardloss._commands.bench.traffic import Traffic


class Pace(NamedTuple):
    """Contenders take turns, so that a drift in the machine's speed hits them alike."""

    rounds: int
    seconds: float  # of a turn
    flushed_bytes: int = 0  # written before each step, to empty a GPU's cache


def times_ms(step: Step, inputs: Inputs, repeats: int, flushed_bytes: int) -> list[float]:
    device, times = inputs.mesh.device_type, []
    if device == "cuda":
        # No sync between repeats: as in training, the host may run ahead of the device.
        cache = torch.empty(flushed_bytes, dtype=torch.uint8, device=device)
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
    return machine.largest(times, device)


def _captured(step: Step) -> Step:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()
    # The graph has only the addresses of the step's tensors, so the step must stay alive with it.
    return lambda step=step: graph.replay()  # type: ignore[misc]


class Trial:
    """One contender on one case. Its row of results grows more exact with each round."""

    def __init__(self, contender: str, inputs: Inputs) -> None:
        self.contender, self.inputs = contender, inputs
        case = inputs.case
        self.row: Row = {"case": case.name, "contender": contender, **case.shape()}
        self.row["ranks"] = inputs.mesh.size()
        self.step: Step | None = None
        self.times: list[float] = []

    def _prepare(self) -> Step:
        inputs = self.inputs
        if inputs.case.graph:
            inputs.need_gpu()
            if not machine.has_own_gpu():
                raise Skipped("a graph cannot hold gloo's collectives")
        outside = outside_allocator() if machine.has_own_gpu() else None
        step = CONTENDERS[self.contender](inputs)
        if inputs.case.timed:
            inputs.restore()
            step()  # the first step also compiles
        inputs.restore()
        wait_for_autograd(inputs.mesh.device_type)
        with peak_bytes(inputs.mesh.device_type) as peak:
            loss = step()
        if isinstance(loss, torch.Tensor):
            self.row["loss"] = float(loss.detach())
        del loss
        self.row |= {"peak_bytes": peak.bytes, **_memory_in_shards(peak.bytes, inputs)}
        if outside is not None:
            (growth,) = machine.largest([outside_allocator() - outside], "cuda")
            self.row["outside_bytes"] = int(growth)
        if inputs.case.own_tokens:
            with Traffic(dist.get_world_size()) as traffic:
                step()
            self.row["sent_bytes"] = traffic.bytes
        return _captured(step) if inputs.case.graph else step

    def _time(self, pace: Pace) -> None:
        self.step = self.step or self._prepare()
        if not self.inputs.case.timed:
            return
        first = times_ms(self.step, self.inputs, 1, pace.flushed_bytes)
        repeats = max(1, min(500, int(1e3 * pace.seconds / first[0])))
        # A turn's first step meets memory that went cold during the others' turns. It counts
        # only if it is too long for that to matter.
        is_long = first[0] > 2500
        self.times += (
            first if is_long else times_ms(self.step, self.inputs, repeats, pace.flushed_bytes)
        )
        times = sorted(self.times)
        self.row |= {
            "ms": statistics.median(times),
            "ms_p20": times[len(times) // 5],
            "ms_p80": times[len(times) * 4 // 5],
            "repeats": len(times),
        }
        if shards := cases.least_traffic(self.inputs.case, self.contender):
            self.row["gb_per_s"] = shards * self.inputs.shard.nbytes / self.row["ms"] / 1e6

    def run_round(self, pace: Pace) -> None:
        if "skipped" in self.row or "error" in self.row:
            return
        try:
            self._time(pace)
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

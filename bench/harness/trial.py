"""Timing one contender on one case, and finding its peak memory and its error."""

import statistics
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardloss._bench import cases
from shardloss._bench.accuracy import gradient_error
from shardloss._bench.contenders import CONTENDERS
from shardloss._bench.head_contenders import chunk_length
from shardloss._bench.inputs import Contender, Inputs, Outcome, Skipped, Step
from shardloss._bench.memory import outside_allocator, peak_bytes, wait_for_autograd
from shardloss._bench.tables import Row
from shardloss._bench.traffic import Traffic
from shardloss._self_check import machine


class Pace(NamedTuple):
    """Contenders take turns, so that a drift in the machine's speed hits them alike."""

    rounds: int
    seconds: float  # of a turn
    flushed_bytes: int = 0  # written before each step, to empty a GPU's cache
    # A GPU lowers its clock under sustained load, so a turn first runs as long again, uncounted.
    warms_up: bool = False


PACES = {"cpu": Pace(5, 0.6), "cuda": Pace(3, 0.25, flushed_bytes=256 << 20, warms_up=True)}
ONCE = Pace(1, 0)


def _gpu_state() -> dict[str, float]:
    try:
        return {"mhz": torch.cuda.clock_rate(), "watts": torch.cuda.power_draw() / 1000}
    except Exception:  # they need nvidia-ml-py, and a driver that answers it
        return {}


def _on_gpu(step: Step, inputs: Inputs, repeats: int, pace: Pace) -> tuple[list[float], Row]:
    """No sync between repeats: as in training, the host may run ahead of the device."""
    cache = torch.empty(pace.flushed_bytes, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for begin, end in events:
        inputs.restore()
        cache.zero_()
        begin.record()
        step()
        end.record()
    events[-1][0].synchronize()
    state = _gpu_state()  # during the last step, since an idle GPU's clock recovers at once
    torch.cuda.synchronize()
    return [begin.elapsed_time(end) for begin, end in events], state


def _on_cpu(step: Step, inputs: Inputs, repeats: int, pace: Pace) -> tuple[list[float], Row]:
    times = []
    for _ in range(repeats):
        inputs.restore()
        dist.barrier()
        begun = time.perf_counter()
        step()
        times.append(1e3 * (time.perf_counter() - begun))
    return times, {}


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

    def __init__(self, contender: str, inputs: Inputs, make_step: Contender | None = None) -> None:
        self.contender, self.inputs = contender, inputs
        self.make_step = make_step or CONTENDERS[contender]
        case = inputs.case
        self.row: Row = {"case": case.name, "contender": contender, **case.shape()}
        self.row["ranks"] = inputs.mesh.size()
        self.step: Step | None = None
        self.times: list[float] = []

    def _prepare(self) -> Step:
        inputs = self.inputs
        if inputs.case.graph:
            inputs.need_gpu()
            if dist.get_backend() == "gloo":
                raise Skipped("a graph cannot hold gloo's collectives")
        outside = outside_allocator() if machine.has_own_gpu() else None
        step = self.make_step(inputs)
        if inputs.case.timed:
            inputs.restore()
            step()  # the first step also compiles
        inputs.restore()
        wait_for_autograd(inputs.mesh.device_type)
        with peak_bytes(inputs.mesh.device_type) as peak:
            outcome = step()
        if isinstance(outcome, Outcome):
            self._note(outcome)
        del outcome
        self.row |= {"peak_bytes": peak.bytes, **_memory_in_shards(peak.bytes, inputs)}
        if outside is not None:
            (growth,) = machine.largest([outside_allocator() - outside], "cuda")
            self.row["outside_bytes"] = int(growth)
        if inputs.case.own_tokens:
            with Traffic(dist.get_world_size()) as traffic:
                step()
            self.row["sent_bytes"] = traffic.bytes
        return _captured(step) if inputs.case.graph else step

    def _note(self, outcome: Outcome) -> None:
        self.row["loss"] = float(outcome.loss.detach())
        # A fake group sums nothing, so its ranks' gradients are wrong.
        is_real = dist.get_backend() != "fake" or dist.get_world_size() == 1
        if (loss := cases.loss_of(self.contender)) and is_real and not self.inputs.case.own_tokens:
            self.row["gradient_error"] = gradient_error(outcome.grads, self.inputs, loss)

    def _times_ms(self, step: Step, repeats: int, pace: Pace) -> list[float]:
        device = self.inputs.mesh.device_type
        times, state = (_on_gpu if device == "cuda" else _on_cpu)(step, self.inputs, repeats, pace)
        self.row |= state
        return machine.largest(times, device)

    def _time(self, pace: Pace) -> None:
        self.step = self.step or self._prepare()
        if not self.inputs.case.timed:
            return
        first = self._times_ms(self.step, 1, pace)
        repeats = max(1, min(500, int(1e3 * pace.seconds / first[0])))
        # A turn's first step meets memory that went cold during the others' turns. It counts
        # only if it is too long for that to matter.
        if first[0] > 2500:
            self.times += first
        else:
            self.times += self._times_ms(self.step, repeats * (1 + pace.warms_up), pace)[-repeats:]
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
        with noting_failure(self.row):
            self._time(pace)


@contextmanager
def noting_failure(row: Row) -> Iterator[None]:
    """One contender's failure must not cost the others their figures."""
    try:
        yield
    except ModuleNotFoundError as error:
        row["skipped"] = f"{error.name} is not installed"
    except Skipped as reason:
        row["skipped"] = str(reason)
    except Exception as error:
        row["error"] = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        row["traceback"] = traceback.format_exc()
        if is_our_failure(row):
            traceback.print_exc()


def is_our_failure(row: Row) -> bool:
    return "error" in row and "shardloss" in row["contender"]


def _memory_in_shards(peak: int, inputs: Inputs) -> dict[str, float]:
    shard = inputs.shard
    if not inputs.case.hidden:
        return {"shards": peak / shard.nbytes}
    # What the peak holds beyond a float32 weight gradient and the input's gradient.
    extra = peak - 4 * shard.numel() - inputs.hidden.nbytes
    return {"chunks": extra / (chunk_length(inputs) * inputs.width * shard.element_size())}

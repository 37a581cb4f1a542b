"""Timing one contender on one case, and finding its peak memory and its error."""

import statistics
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardloss._bench import memory
from shardloss._bench.accuracy import gradient_error
from shardloss._bench.contenders import CONTENDERS, is_ours
from shardloss._bench.inputs import Case, Inputs, Outcome, Skipped, TimedStep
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


def _captured(step: TimedStep) -> TimedStep:
    """Return a step that replays this one as a CUDA graph."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()
    # The graph has only the addresses of the step's tensors, so the step must stay alive with it.
    return lambda step=step: graph.replay()  # type: ignore[misc]


class Trial:
    """One contender on one case. Its row of results grows more exact with each round."""

    step: TimedStep

    def __init__(self, name: str, inputs: Inputs) -> None:
        case = inputs.case
        self.contender = CONTENDERS[name]
        self.inputs = inputs
        self.times: list[float] = []
        self.row: Row = {
            "case": case.name,
            "call": case.call,
            "contender": name,
            "tokens": case.tokens,
            "vocab": case.vocab,
            "hidden": case.hidden,
            "dtype": case.dtype_name,
            "ranks": inputs.mesh.size(),
        }

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """Write a failure into the row, so that it does not cost the others their figures."""
        try:
            yield
        except ModuleNotFoundError as error:
            self.row["skipped"] = f"{error.name} is not installed"
        except Skipped as reason:
            self.row["skipped"] = str(reason)
        except Exception as error:
            self.row["error"] = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            self.row["traceback"] = traceback.format_exc()
            if is_our_failure(self.row):
                traceback.print_exc()

    def first_steps(self) -> object:
        """Make the step, and note its peak memory. Return what it returned."""
        inputs = self.inputs
        self.step = self.contender.make_step(inputs)
        if inputs.case.timed:
            inputs.restore()
            self.step()  # the first step also compiles, and fills caches
        inputs.restore()
        memory.wait_for_autograd(inputs.device)
        with memory.peak_bytes(inputs.device) as peak:
            outcome = self.step()
        self.row["peak_bytes"] = peak.bytes
        return outcome

    def _note(self, outcome: object) -> None:
        if isinstance(outcome, Outcome):
            self.row["loss"] = outcome.loss.item()
            # A fake group sums nothing, so its ranks' gradients are wrong.
            is_real = dist.get_backend() != "fake" or dist.get_world_size() == 1
            if (loss := self.contender.loss) and is_real and not self.inputs.case.own_tokens:
                self.row["gradient_error"] = gradient_error(outcome.grads, self.inputs, loss)

    def _prepare(self) -> None:
        case = self.inputs.case
        if case.graph:
            self.inputs.need("a GPU", "collectives other than gloo's")
        outside = memory.outside_allocator() if machine.has_own_gpu() else None
        self._note(self.first_steps())
        if outside is not None:
            (growth,) = machine.largest([memory.outside_allocator() - outside], "cuda")
            self.row["outside_bytes"] = int(growth)
        if case.own_tokens:
            with Traffic() as traffic:
                self.step()
            self.row["sent_bytes"] = traffic.bytes
        if case.graph:
            self.step = _captured(self.step)

    def _time_on_gpu(self, repeats: int, pace: Pace) -> list[float]:
        """There is no sync between repeats: as in training, the host may run ahead."""
        cache = torch.empty(pace.flushed_bytes, dtype=torch.uint8, device="cuda")
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for begin, end in events:
            self.inputs.restore()
            cache.zero_()
            begin.record()
            self.step()
            end.record()
        begin.synchronize()  # an idle GPU's clock recovers at once, so read it in the last step
        with suppress(Exception):  # this needs nvidia-ml-py, and a driver that answers it
            self.row.update(mhz=torch.cuda.clock_rate(), watts=torch.cuda.power_draw() / 1000)
        torch.cuda.synchronize()
        return [begin.elapsed_time(end) for begin, end in events]

    def _time_on_cpu(self) -> float:
        self.inputs.restore()
        dist.barrier()
        begun = time.perf_counter()
        self.step()
        return 1e3 * (time.perf_counter() - begun)

    def _milliseconds(self, repeats: int, pace: Pace) -> list[float]:
        """Return each repeat's time on the slowest rank."""
        if self.inputs.device == "cuda":
            return machine.largest(self._time_on_gpu(repeats, pace), "cuda")
        return machine.largest([self._time_on_cpu() for _ in range(repeats)], "cpu")

    def _time(self, pace: Pace) -> None:
        (first,) = self._milliseconds(1, pace)
        # A turn's first step meets memory that went cold during the others' turns. It counts
        # only if it is too long for that to matter.
        if first > 2500:
            self.times.append(first)
        else:
            repeats = max(1, min(500, int(1e3 * pace.seconds / first)))
            self.times += self._milliseconds(repeats * (1 + pace.warms_up), pace)[-repeats:]
        times = sorted(self.times)
        count = len(times)
        ms = statistics.median(times)
        self.row.update(
            ms=ms, ms_p20=times[count // 5], ms_p80=times[count * 4 // 5], repeats=count
        )
        if not self.inputs.case.hidden:  # a head is bound by its matmuls instead
            # Neither pass of a loss reads an ignored row.
            unread = self.inputs.case.ignored and self.contender.loss is not None
            moved = (self.contender.passes - unread) * self.inputs.shard.nbytes
            self.row["gb_per_s"] = moved / ms / 1e6

    def take_turn(self, pace: Pace) -> None:
        if "skipped" in self.row or "error" in self.row:
            return
        torch.set_num_threads(self.inputs.case.threads)
        with self.noting_failure():
            if "peak_bytes" not in self.row:
                self._prepare()
            if self.inputs.case.timed:
                self._time(pace)


def trials_of(cases: list[Case], mesh: DeviceMesh) -> list[Trial]:
    """Return a trial for each contender of each case."""
    torch.compiler.reset()  # or after a few shapes it would stop compiling
    inputs = {case: Inputs(case, mesh) for case in cases}
    return [Trial(name, inputs[case]) for case in cases for name in case.contenders]


def is_our_failure(row: Row) -> bool:
    return "error" in row and is_ours(row["contender"])

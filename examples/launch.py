"""What the examples share: starting the ranks, real text, and measuring a training run."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.profiler import ProfilerActivity, profile
from tqdm import tqdm


def start(use_gpus: bool = True) -> DeviceMesh:
    """NCCL if every rank has a GPU of its own, else gloo on CPUs."""
    if "RANK" not in os.environ:
        sys.exit(f"run it with torchrun: torchrun --standalone --nproc-per-node 2 {sys.argv[0]}")
    local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    on_gpus = use_gpus and torch.cuda.device_count() >= local_ranks
    backend = "nccl" if on_gpus else "gloo"
    if local_ranks == int(os.environ["WORLD_SIZE"]) and sys.platform == "linux":
        os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend)
    return init_device_mesh("cuda" if on_gpus else "cpu", (dist.get_world_size(),))


def stop() -> None:
    dist.destroy_process_group()
    time.sleep(0.5)  # a gloo thread that frees its last tensor while Python exits would abort it


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def windows(tokens: Tensor, steps: int, batch: int, length: int) -> Tensor:
    """`[steps, batch, length]` pieces of the text, the same on every rank."""
    if len(tokens) <= length:
        sys.exit(f"the text has {len(tokens)} tokens; it needs more than {length}")
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(len(tokens) - length, (steps, batch, 1), generator=generator)
    return tokens[starts + torch.arange(length)]


@dataclass
class Run:
    name: str
    losses: list[float]
    step_ms: float
    peak_mib: float  # of tensors, on top of the weights and the optimizer's state


def _peak_bytes(step: Callable[[], object], device: str) -> int:
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() - before
    # The CPU allocator keeps no statistics, but it reports to the profiler.
    os.environ.setdefault("KINETO_LOG_LEVEL", "99")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as record:
        step()
    events = sorted(record.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    return int(changes.cumsum(0).max())


def train(
    name: str,
    loss_and_backward: Callable[[Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    batches: Tensor,
) -> Run:
    losses, times = [], []
    progress = tqdm(batches, desc=name, disable=dist.get_rank() != 0)
    for ids in progress:
        begun = time.perf_counter()
        loss = loss_and_backward(ids)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # waits for the device
        times.append(1e3 * (time.perf_counter() - begun))
        progress.set_postfix(loss=f"{losses[-1]:.4f}")
    peak = _peak_bytes(lambda: loss_and_backward(batches[0]), batches.device.type)
    return Run(name, losses, statistics.median(times), peak / 2**20)


def compare(ours: Run, theirs: Run) -> float:
    """Prints both runs, and returns the largest difference between their losses."""
    say(f"\n{'':26}{'first loss':>12}{'last loss':>12}{'step ms':>10}{'peak MiB':>10}")
    for run in (ours, theirs):
        losses = f"{run.losses[0]:12.4f}{run.losses[-1]:12.4f}"
        say(f"{run.name:26}{losses}{run.step_ms:10.1f}{run.peak_mib:10.1f}")
    difference = max(abs(a - b) for a, b in zip(ours.losses, theirs.losses, strict=True))
    say(f"largest difference in loss over {len(ours.losses)} steps: {difference:.1e}")
    return difference

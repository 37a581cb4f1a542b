"""Peak memory of PyTorch's allocator over a block of code, and a GPU's memory outside it."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

os.environ.setdefault("KINETO_LOG_LEVEL", "99")  # or each profile announces itself
_PRODUCTS = ("aten::mm", "aten::addmm")


@dataclass
class Peak:
    bytes: int = 0
    held: int = 0  # at the end


@contextmanager
def peak_bytes(device: str = "cpu", scratch: bool = True) -> Iterator[Peak]:
    """The most that was allocated at once, beyond what was allocated before.

    Without `scratch`, it leaves out what a CPU's BLAS takes and returns within one product.
    """
    peak = Peak()
    gc.collect()
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated() - before
        peak.held = torch.cuda.memory_allocated() - before
        return
    # The CPU allocator keeps no statistics, but it reports to the profiler.
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        yield peak
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    product_ends = 0
    for event in events:
        if event.start_ns() > product_ends:
            peak.bytes = max(peak.bytes, peak.held)
        if event.name() == "[memory]":
            peak.held += event.nbytes()
        elif event.name() in _PRODUCTS and not scratch:
            product_ends = max(product_ends, event.end_ns())
    peak.bytes = max(peak.bytes, peak.held)


@contextmanager
def old_objects_frozen() -> Iterator[None]:
    """Spares `peak_bytes` the walk over all of PyTorch's objects each time it collects garbage."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def wait_for_autograd(device: str) -> None:
    """Call it between a backward pass and `peak_bytes`.

    A GPU's autograd thread may hold a pass's gradients for a moment after the pass has returned.
    They would count as allocated before the block. The thread drops them before it takes new work.
    """
    with torch.enable_grad():
        nothing = torch.empty(0, device=device, requires_grad=True)
        torch.autograd.grad(nothing.view(0), nothing, nothing.detach())


def outside_allocator() -> int:
    """The current GPU's bytes that PyTorch does not manage, such as NCCL's buffers and kernels."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()

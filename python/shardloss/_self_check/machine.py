"""Starting the ranks, and saying what they run on."""

import gc
import importlib.metadata
import os
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

import shardloss
from shardloss._backends import resolve
from shardloss._torch_private import group_named

_PACKAGES = "triton liger-kernel cut-cross-entropy flash-attn quack-kernels transformer-engine trl"


class UsageError(Exception):
    """A mistake in a command's arguments or environment. It is raised on all ranks."""


@contextmanager
def ranks_on(device: str) -> Iterator[DeviceMesh]:
    """Join torchrun's ranks, or a group of one."""
    local_ranks = int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    if gpus:
        torch.cuda.set_device(int(os.getenv("LOCAL_RANK", "0")) % gpus)
    backend = "nccl" if local_ranks <= gpus else "gloo"  # NCCL refuses ranks that share a GPU
    if local_ranks == int(os.getenv("WORLD_SIZE", "1")) and sys.platform == "linux":
        os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield DeviceMesh.from_group(dist.group.WORLD, device)  # type: ignore[arg-type,unused-ignore]
    except UsageError:  # after any other error, ending the group could wait for the other ranks
        end_ranks()
        raise
    end_ranks()


def has_own_gpu() -> bool:
    return bool(dist.get_backend() == "nccl")


def end_ranks() -> None:
    gc.collect()  # NCCL would wait for ever for a dead graph that still holds a collective
    dist.destroy_process_group()
    # DTensor's caches keep the group, so gloo's threads run on. One that frees its last tensor
    # while Python exits aborts the process, and PyTorch has no call that waits for them.
    time.sleep(0.5)


def say(text: str, end: str = "\n") -> None:
    if dist.get_rank() == 0:
        print(text, end=end, flush=True)


def largest(values: list[float], device: str) -> list[float]:
    """Return each value's maximum over the ranks."""
    tensor = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


class Machine(NamedTuple):
    device: str
    ranks: int
    process_group: str
    cores: int | None
    backend: str
    versions: dict[str, str]

    def lines(self) -> list[str]:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return [
            f"Versions: {versions}",
            f"Device: {self.device}",
            f"Process group: {self.ranks} {self.process_group} rank{'s' * (self.ranks > 1)}",
            f"Back end: {self.backend}",
        ]


def package_versions() -> dict[str, str]:
    versions = {
        "shardloss": shardloss.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for name in _PACKAGES.split():
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.backends.cpu.get_cpu_capability()}"


def _backend(device: str) -> str:
    found = resolve(os.getenv("SHARDLOSS_BACKEND"), device, torch.float32)
    if isinstance(found, str):
        return f"reference, a SLOW FALLBACK, because {found}"
    return f"{found.name}, {found.describe()}"


def _of_all_ranks(text: str) -> str:
    """Join the ranks' texts that are not empty. One node may lack what the others have."""
    texts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(texts, text)
    if len(set(texts)) == 1:
        return text
    ranks = {text: [rank for rank, other in enumerate(texts) if other == text] for text in texts}
    return "; ".join(f"{text} (ranks {where})" for text, where in ranks.items() if text)


def describe(device: str) -> Machine:
    """Describe the ranks, or raise `UsageError` if one's SHARDLOSS_BACKEND cannot run."""
    backend = refusal = ""
    try:
        backend = _backend(device)
    except (ValueError, RuntimeError) as error:
        refusal = str(error)
    if refusals := _of_all_ranks(refusal):
        raise UsageError(refusals)
    versions = package_versions()
    if device == "cuda":
        hip = torch.version.hip
        versions["rocm" if hip else "cuda"] = str(hip or torch.version.cuda)
    if has_own_gpu():
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return Machine(
        device=_of_all_ranks(device_name(device)),
        ranks=dist.get_world_size(),
        process_group=str(dist.get_backend()),
        cores=os.cpu_count(),
        backend=_of_all_ranks(backend),
        versions=versions,
    )


def _all_gather(input: Tensor, ranks: int, group: str | ProcessGroup) -> Tensor:
    gathered = input.new_empty((ranks * len(input), *input.shape[1:]))
    group = group_named(group) if isinstance(group, str) else group
    dist.all_gather_into_tensor(gathered, input.contiguous(), group=group)
    return gathered


@cache
def stage_gathers_on_the_host() -> torch.library.Library:
    """For ranks that share a GPU. DTensor's own all-gather would hand gloo a device pointer."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor", _all_gather, "CUDA")
    return library

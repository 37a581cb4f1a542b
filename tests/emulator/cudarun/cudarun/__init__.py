"""PyTorch's CUDA build on a machine without a GPU. See tests/emulator/README.md."""

import ctypes
import hashlib
import importlib.util
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import ptxrun

HERE = Path(__file__).parent
# These keep their CUDA kernels, which only allocate, make views or copy bytes.
NATIVE = [
    "empty",
    "empty_strided",
    "resize_",
    "set_",
    "is_set_to",
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "record_stream",
    "_local_scalar_dense",
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_nested_view_from_buffer",
]
# These have one kernel for all devices, which would launch a CUDA one.
COMPOSITE = ["aten::copy_", "aten::convolution", "aten::convolution_backward"]
_replays: list[Any] = []


class Counts(NamedTuple):
    launches: int  # of ATen's and Triton's kernels
    bytes: int  # of their tensor arguments and results, each counted once a launch
    flops: int  # of matrix products
    syncs: int  # times that the host waited for the device
    collectives: int
    sent: int  # bytes, as in a ring
    nanoseconds: int  # an estimate: the launches one after another, each at an H100's roofline

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(*(a - b for a, b in zip(self, other, strict=True)))


def _build(name: str, sources: list[str], *flags: str) -> Path:
    site = Path(importlib.machinery.PathFinder.find_spec("torch").origin).parent.parent
    text = "".join(
        path.read_text()
        for path in (
            *(HERE / each for each in sources),
            HERE / "streams.h",
            site / "torch/version.py",
        )
    )
    library = Path(
        os.environ.get("CUDARUN_CACHE", Path.home() / ".cache/cudarun"),
        hashlib.sha256(text.encode()).hexdigest()[:24],
        name,
    )
    with ptxrun.in_turn(library.parent):
        if not library.exists():
            folders = [
                "torch/include",
                "nvidia/cu13/include",
                "nvidia/nccl/include",
                "triton/backends/nvidia/include",
            ]
            command = [
                "g++",
                "-std=c++20",
                "-shared",
                "-fPIC",
                "-w",
                *(f"-I{site / each}" for each in folders),
                f"-L{site}/torch/lib",
            ]
            subprocess.run(
                [
                    *command,
                    *(HERE / each for each in sources),
                    *flags,
                    "-o",
                    library.with_name("draft"),
                ],
                check=True,
            )
            library.with_name("draft").replace(library)
    return library


@cache
def runtime() -> ctypes.CDLL:
    """Loaded before torch, its functions take the place of libcudart's and libnccl's."""
    if os.path.exists("/dev/nvidiactl"):
        raise RuntimeError("there is a real GPU: run without cudarun")
    ptxrun._machine()
    library = _build("runtime.so", ["runtime.cpp", "nccl.cpp", "gloo.cpp"], "-O2")
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def counts() -> Counts:
    """Totals since the process started."""
    return Counts(*(ctypes.c_uint64 * len(Counts._fields)).in_dll(runtime(), "cudarun_counts"))


@contextmanager
def dry() -> Iterator[None]:
    """Skips Triton's kernels and operations on over 1 MiB of floats, so real shapes are cheap."""
    flag = ctypes.c_int.in_dll(runtime(), "cudarun_dry")
    skips = ctypes.c_int.in_dll(ptxrun._machine(), "launches_only")
    flag.value = skips.value = 1
    try:
        yield
    finally:
        flag.value = skips.value = 0


@cache
def install_operators() -> Any:
    import torch
    import torch.cuda.nccl

    operators = ctypes.CDLL(
        str(_build("operators.so", ["operators.cpp"], "-O1", "-lc10", "-lc10_cuda", "-ltorch_cpu"))
    )
    for name in torch._C._dispatch_get_all_op_names():
        space, _, rest = name.partition("::")
        has_kernel = space in ("aten", "fsdp") and torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "CUDA"
        )
        if name in COMPOSITE or (has_kernel and rest.partition(".")[0] not in NATIVE):
            operators.cudarun_replace(space.encode(), rest.encode())
    for switch in (
        torch._C._set_sdp_use_flash,
        torch._C._set_sdp_use_mem_efficient,
        torch._C._set_sdp_use_cudnn,
        torch._C._set_cudnn_enabled,
    ):
        switch(False)

    # One process's devices have no NCCL here, so nn.DataParallel copies and adds, as in a build
    # without it.
    torch.cuda.nccl.is_available = lambda tensors: False
    torch._C._broadcast = lambda tensor, devices: [tensor.to(device) for device in devices]
    torch._C._broadcast_coalesced = lambda tensors, devices, size: [
        [each.to(device) for each in tensors] for device in devices
    ]

    def rms_norm_backward(*arguments: Any) -> Any:
        from torch._decomp.decompositions import _fused_rms_norm_backward

        return _fused_rms_norm_backward(*arguments)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_fused_rms_norm_backward", rms_norm_backward, "CPU")
    return library


def _tensors(arguments: Any) -> Iterator[Any]:
    for each in arguments:
        if isinstance(each, tuple):
            yield from _tensors(each)
        elif hasattr(each, "data_ptr"):
            yield getattr(each, "base", each)


def _addresses(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_addresses, value))
    return value.data_ptr() if hasattr(value, "data_ptr") else value


def install_triton() -> None:
    from triton.backends.nvidia.driver import CudaLauncher

    ptxrun.run_kernels_here()
    checked, library = CudaLauncher.__call__, runtime()

    def launch(launcher: Any, *arguments: Any) -> Any:
        stream, device, size = ctypes.c_void_p(arguments[3]), ctypes.c_int(), 0
        library.cudaGetDevice(ctypes.byref(device))
        for tensor in _tensors(arguments):
            if tensor.numel() and tensor.get_device() != device.value and not tensor.is_pinned():
                raise ValueError(
                    "Pointer argument cannot be accessed from Triton: "
                    f"it is on {tensor.device}, not cuda:{device.value}"
                )
            size += tensor.nbytes
        library.cudarun_count_launch(ctypes.c_double(size), ctypes.c_double(0), 0)
        library.cudarun_reach(stream)
        if library.cudarun_capturing(stream):
            raw = _addresses(arguments)  # a graph keeps no tensor alive
            _replays.append(ctypes.CFUNCTYPE(None)(lambda: checked(launcher, *raw) and None))
            library.cudarun_record(_replays[-1])
        return checked(launcher, *arguments)

    launch.unchecked = checked.unchecked
    CudaLauncher.__call__ = launch

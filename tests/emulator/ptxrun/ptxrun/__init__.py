"""Runs Triton's compiled PTX on the CPU, behind Triton's real CUDA launcher."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ptxrun.translate import Translator

HERE = Path(__file__).parent
_lock = threading.RLock()


class Counts(NamedTuple):
    launches: int
    blocks: int
    loaded: int  # bytes that threads ask for, whether or not a cache would hold them
    stored: int


def _folder_for(text: str) -> Path:
    cache = os.environ.get("PTXRUN_CACHE", Path.home() / ".cache/ptxrun")
    return Path(cache, hashlib.sha256(text.encode()).hexdigest()[:24])


@contextmanager
def in_turn(folder: Path) -> Iterator[None]:
    """Ranks need the same things at once. So one builds each, and the others find it cached."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _build(source: str, name: str, *flags: str) -> Path:
    library = _folder_for(source + (HERE / "machine.h").read_text()) / name
    with in_turn(library.parent):
        if not library.exists():
            draft = library.with_name("draft")
            command = ["gcc", "-shared", "-fPIC", "-w", "-fwrapv", "-ffp-contract=off"]
            command += ["-fno-strict-aliasing", f"-I{HERE}", "-xc", "-", *flags, "-lm", "-o", draft]
            subprocess.run(command, input=source, text=True, check=True)
            draft.replace(library)
    return library


@cache
def _machine() -> ctypes.CDLL:
    path = _build(
        (HERE / "machine.c").read_text(), "libcuda.so.1", "-O2", "-Wl,-soname,libcuda.so.1"
    )
    os.environ["TRITON_LIBCUDA_PATH"] = str(path.parent)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def counts() -> Counts:
    """Totals since the process started."""
    return Counts(*(ctypes.c_uint64 * 4).in_dll(_machine(), "counts"))


@contextmanager
def launches_only() -> Iterator[None]:
    """Launches return at once and compute nothing, which leaves the host's time."""
    from triton.backends.nvidia.driver import CudaLauncher

    flag, checked = ctypes.c_int.in_dll(_machine(), "launches_only"), CudaLauncher.__call__
    flag.value, CudaLauncher.__call__ = 1, getattr(checked, "unchecked", checked)
    try:
        yield
    finally:
        flag.value, CudaLauncher.__call__ = 0, checked


def _spans(arguments: Any) -> Iterator[tuple[int, int]]:
    for each in arguments:
        if isinstance(each, tuple):
            yield from _spans(each)
        elif hasattr(each, "data_ptr") and (each := getattr(each, "base", each)).numel():
            reach = 1 + sum(
                (size - 1) * stride for size, stride in zip(each.shape, each.stride(), strict=True)
            )
            yield each.data_ptr(), each.data_ptr() + reach * each.element_size()


def _joined(spans: Iterator[tuple[int, int]]) -> list[list[int]]:
    joined: list[list[int]] = []
    for low, high in sorted(spans):
        if joined and low < joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], high)
        else:
            joined.append([low, high])
    return joined


def run_kernels_here() -> None:
    from triton.backends.nvidia.driver import CudaLauncher
    from triton.compiler import CompiledKernel
    from triton.runtime.jit import JITFunction

    machine, kernels = _machine(), []
    for memory in ("shared", "global"):
        is_allowed = os.environ.get(f"PTXRUN_{memory.upper()}_RACES") == "allow"
        ctypes.c_int.in_dll(machine, f"allow_{memory}_races").value = is_allowed
    load, launch = CompiledKernel._init_handles, CudaLauncher.__call__

    compile = JITFunction._do_compile

    def compile_in_turn(function: Any, key: Any, *arguments: Any) -> Any:
        with in_turn(_folder_for(f"{function.__name__} {key}")):
            return compile(function, key, *arguments)

    def load_translated(kernel: Any) -> None:
        if kernel.module is None:
            with _lock:
                kernels.append(
                    ctypes.CDLL(str(_build(Translator(kernel.asm["ptx"]).source(), "kernel.so")))
                )
                address = ctypes.addressof(ctypes.c_char.in_dll(kernels[-1], "kernel"))
                ctypes.c_void_p.in_dll(machine, "next_kernel").value = address
                load(kernel)

    def launch_checked(launcher: Any, *arguments: Any) -> Any:
        with _lock:
            for span in _joined(_spans(arguments)):
                machine.add_region(*map(ctypes.c_uint64, span))
            try:
                return launch(launcher, *arguments)
            finally:
                machine.clear_regions()

    launch_checked.unchecked, JITFunction._do_compile = launch, compile_in_turn
    CompiledKernel._init_handles, CudaLauncher.__call__ = load_translated, launch_checked


def install() -> None:
    """Makes Triton's active driver an NVIDIA card whose memory is the CPU's."""
    import torch
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    if torch.cuda.is_available():
        raise RuntimeError("there is a real GPU: run without ptxrun")
    run_kernels_here()
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.set_current_device = lambda device: None
    driver.get_current_stream = lambda device=None: 0
    driver.get_device_capability = lambda device=None: divmod(
        int(os.environ.get("PTXRUN_SM", 90)), 10
    )
    driver.get_active_torch_device = lambda: torch.device("cpu")
    triton.runtime.driver.set_active(driver)

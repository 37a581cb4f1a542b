"""Launching a kernel without Triton's dispatch, which costs more than a small shard's kernels.

Triton picks a compiled kernel by its arguments' alignments and values. Here each kernel is
compiled once for stand-ins that promise nothing, so only its variant, the logits' dtype and the
device can call for another. The kernels find each row's alignment for themselves.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeAlias

import torch
import triton
from torch import Tensor
from triton.runtime import driver

INTERPRETED = bool(triton.knobs.runtime.interpret)
# The shortcut calls what Triton's dispatch ends in, as these releases do.
_IS_KNOWN = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))
Int64: TypeAlias = Annotated[int, "int64"]  # in a named tuple; any other int is an int32
Grid: TypeAlias = tuple[int, int, int]


def obstacle(device: str) -> str | None:
    """Why these kernels cannot take tensors on such a device, or None if they can."""
    if device == "cpu":
        refusal = "the triton back end does not take cpu tensors without TRITON_INTERPRET=1"
    else:
        refusal = f"the triton back end does not take {device} tensors"
    if INTERPRETED:
        return None if device in ("cpu", "cuda") else refusal
    try:
        return None if driver.active.get_active_torch_device().type == device else refusal
    except Exception as error:  # its driver builds a C module, which can fail in many ways
        cause = f"Triton's driver did not start ({type(error).__name__}: {error})"
        return f"{refusal}, and {cause}" if device == "cpu" else cause


def describe() -> str:
    if INTERPRETED:
        return "interpreted"
    target = driver.active.get_current_target()
    return f"compiled for {'sm_' * is_nvidia()}{target.arch}"


def is_nvidia() -> bool:
    return not INTERPRETED and driver.active.get_current_target().backend == "cuda"


class _AnyPointer:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def data_ptr(self) -> int:
        return self.dtype.itemsize

    def ptr_range(self) -> int:
        return 2**62  # AMD's back end would narrow the offsets into a small tensor


def _stand_in(value: Any, hint: object = None) -> Any:
    if isinstance(value, Tensor):
        return _AnyPointer(value.dtype)
    if isinstance(value, tuple):
        hints = getattr(type(value), "__annotations__", None)
        return type(value)(*map(_stand_in, value, hints.values())) if hints else value
    return (2**32 + 3 if hint == Int64 else 3) if isinstance(value, int) else value


def _promises_nothing(compiled: Any) -> bool:
    """Whether this release of Triton took the stand-ins as they were meant."""
    source: Any = getattr(compiled, "src", None)
    if not (hasattr(source, "attrs") and hasattr(source, "constants")):
        return False
    last = len(source.signature) - 1  # the variant
    return not any(source.attrs.values()) and all(at[0] == last for at in source.constants)


class Launcher:
    """One variant of a kernel, for one dtype of logits and one device."""

    def __init__(self, kernel: Any, variant: Any, device: torch.device, **options: int) -> None:
        self.kernel = kernel
        self.variant = variant
        self.index = device.index
        # The short formulas count on fused multiply-adds, for their speed and their last digit.
        self.options = {"enable_fp_fusion": True, **options}
        self.run: Callable[..., None] = self._interpret if INTERPRETED else self._compile

    def grid(self, rows: int) -> Grid:
        """For a kernel whose programs take `variant.rows` rows each."""
        return -(-rows // self.variant.rows) or 1, 1, 1

    def compiled_for(self, arguments: tuple[Any, ...]) -> Any:
        stand_ins = map(_stand_in, arguments)
        return self.kernel.warmup(*stand_ins, self.variant, grid=(1,), **self.options)

    def _on_own_device(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.index is None else torch.accelerator.device_index(self.index)

    def _compile(self, grid: Grid, *arguments: Any) -> None:
        with self._on_own_device():
            compiled = self.compiled_for(arguments) if _IS_KNOWN else None
            if _promises_nothing(compiled):
                self.run = self._shortcut(compiled)
            else:
                self.run = self._dispatch
        self.run(grid, *arguments)

    def _shortcut(self, compiled: Any) -> Callable[..., None]:
        launch = compiled.run  # which loads it onto the current device
        # No launch metadata and no hooks: whoever adds a hook gets Triton's own launch.
        fixed = compiled.function, compiled.packed_metadata, None, None, None
        current = driver.active.get_current_device
        stream = driver.active.get_current_stream
        if current is torch.cuda.current_device:  # less its Python, since CUDA has started
            current = vars(torch._C)["_cuda_getDevice"]
        index = current()
        variant = self.variant
        hooks = triton.knobs.runtime

        def run(grid: Grid, *arguments: Any) -> None:
            hooked = getattr(hooks.launch_enter_hook, "calls", True)
            if hooked or getattr(hooks.launch_exit_hook, "calls", True) or current() != index:
                with self._on_own_device():
                    compiled[grid](*arguments, variant)
            else:
                launch(*grid, stream(index), *fixed, *arguments, variant)

        return run

    def _dispatch(self, grid: Grid, *arguments: Any) -> None:
        with self._on_own_device():
            self.kernel[grid](*arguments, self.variant, **self.options)

    def _interpret(self, grid: Grid, *arguments: Any) -> None:
        import numpy

        # Masked lanes compute with infinities, which NumPy would warn of.
        with numpy.errstate(all="ignore"):
            self._dispatch(grid, *arguments)


@cache
def launcher(
    kernel: Any, variant: NamedTuple, dtypes: Hashable, device: torch.device, **options: int
) -> Launcher:
    """A kernel is compiled for its tensors' `dtypes`, so they are part of the key."""
    return Launcher(kernel, variant, device, **options)

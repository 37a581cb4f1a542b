"""The back ends, and how this machine can run each."""

import importlib.util
import os
import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch

try:
    from shardloss._backends.cpu import compiled as kernels
except ImportError:  # test_packaging fails on this; the GPU check runs without a build
    kernels = None

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
EMULATED = GPU and "CUDARUN" in os.environ
CARD = GPU and not EMULATED
TRITON = importlib.util.find_spec("triton") is not None
INTERPRETER = TRITON and os.environ.get("TRITON_INTERPRET") == "1"
COMPILED = TRITON and not INTERPRETER  # without a GPU, that is ptxrun on CPU tensors
INSTRUCTION_SETS = kernels.instruction_sets() if kernels else []


def case(name, skip=None):
    """A back end as a test's parameter, which is skipped with a reason where it is missing."""
    backend, _, instruction_set = name.partition("-")
    if backend == "triton" and not TRITON:
        skip = "Triton is not installed"
    elif backend == "cpu" and not kernels:
        skip = "the C++ kernels are not built"
    elif instruction_set and instruction_set not in INSTRUCTION_SETS:
        skip = f"this processor lacks {instruction_set}"
    return pytest.param(name, marks=[pytest.mark.skip(reason=skip)] if skip else [])


# Inductor's cases cost many seconds each.
each_compiler = pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)


def select(name):
    """Returns the device for the back end's tensors. None restores the default choice."""
    backend, _, instruction_set = (name or "").partition("-")
    os.environ["SHARDLOSS_BACKEND"] = backend
    if kernels:
        kernels.select(instruction_set or INSTRUCTION_SETS[0])
    if backend == "triton" and INTERPRETER:
        import interpreter

        interpreter.check_alignment_hints()
        interpreter.skip_repeated_work()
    return "cuda" if backend == "triton" and GPU else "cpu"


def without_arithmetic():
    """For real shapes: the emulator then only allocates and counts. Elsewhere nothing changes."""
    return importlib.import_module("cudarun").dry() if EMULATED else nullcontext()


@contextmanager
def counted_waits():
    """Yields a list that gets an entry for each time that the host waits for a GPU."""
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [each for each in caught if "called a synchronizing" in str(each.message)]


def interpreted():
    return current() == "triton" and INTERPRETER


def current():
    return os.environ.get("SHARDLOSS_BACKEND")

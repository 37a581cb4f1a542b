"""The back ends that this machine can test."""

import importlib.util
import os

import torch

try:
    from shardloss._backends.cpu import kernels
except ImportError:  # test_packaging fails on this; the GPU check runs without a build
    kernels = None

GPU = torch.cuda.is_available()
INSTRUCTION_SETS = kernels.instruction_sets() if kernels else []
_TRITON = ["triton"] if importlib.util.find_spec("triton") else []
NAMES = [*_TRITON, *(["cpu"] if kernels else []), "reference"]
ON_CPU = [name for name in NAMES if name != "triton" or not GPU]
WITH_INSTRUCTION_SETS = [*_TRITON, *(f"cpu-{name}" for name in INSTRUCTION_SETS), "reference"]


def select(name):
    """Returns the device for the back end's tensors. None restores the default choice."""
    backend, _, instruction_set = (name or "").partition("-")
    os.environ["SHARDLOSS_BACKEND"] = backend
    if kernels:
        kernels.select(instruction_set or INSTRUCTION_SETS[0])
    if backend == "triton" and not GPU:
        import interpreter

        interpreter.check_alignment_hints()
        interpreter.skip_repeated_work()
    return "cuda" if backend == "triton" and GPU else "cpu"


def interpreted():
    return current() == "triton" and not GPU


def current():
    return os.environ.get("SHARDLOSS_BACKEND")

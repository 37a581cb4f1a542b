"""What a call asks for, checked once and carried as one frozen object."""

import math
import numbers
from typing import Any, NamedTuple, cast

import torch

REDUCTIONS = ("none", "sum", "mean")
TOKEN_STATS = "token_stats"

# Scales reach the kernels as float32, multiplied by one another.
SMALLEST_SCALE = 1e-12
LARGEST_SCALE = 1e12


class Options(NamedTuple):
    output: str  # one of REDUCTIONS, or TOKEN_STATS
    ignore_index: int = -100
    valid_vocab_size: int = 0  # 0: no padding
    entropy: bool = False
    argmax: bool = False
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    logit_scale: float = 1.0
    softcap: float = 0.0  # 0: no cap
    temperature: float = 1.0

    @property
    def reduces(self) -> bool:
        return self.output in ("sum", "mean")


def integer(name: str, value: Any) -> int:
    if isinstance(value, torch.SymInt):
        return cast(int, value)  # `int` would tie a compiled graph to this value
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    return int(value)


def positive_integer(name: str, value: Any) -> int:
    number = integer(name, value)
    if number < 1:
        raise ValueError(f"{name} must be at least 1, got {number}")
    return number


def _real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    return float(value)


def _scale(name: str, value: Any) -> float:
    number = _real(name, value)
    if not SMALLEST_SCALE <= number <= LARGEST_SCALE:
        raise ValueError(f"{name} must be positive, from 1e-12 to 1e12, got {number}")
    return number


def make_options(
    output: str,
    ignore_index: int,
    *,
    valid_vocab_size: int | None = None,
    entropy: bool = False,
    argmax: bool = False,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
) -> Options:
    ignore_index = integer("ignore_index", ignore_index)
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit in int64, got {ignore_index}")
    label_smoothing = _real("label_smoothing", label_smoothing)
    if not 0.0 <= label_smoothing <= 1.0:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")
    z_loss = _real("z_loss", z_loss)
    if not 0.0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, got {z_loss}")
    return Options(
        output,
        ignore_index,
        0 if valid_vocab_size is None else positive_integer("valid_vocab_size", valid_vocab_size),
        bool(entropy),
        bool(argmax),
        label_smoothing,
        z_loss,
        _scale("logit_scale", logit_scale),
        0.0 if softcap is None else _scale("softcap", softcap),
        _scale("temperature", temperature),
    )


def checked_reduction(reduction: str) -> str:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    return reduction

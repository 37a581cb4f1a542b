"""Chooses the kernels that serve a tensor.

A back end is a module with a subclass of the reference's `Kernels`, the functions `describe` and
`first_ids`, and unless it serves every device, `obstacle`.
"""

import importlib
import warnings
from functools import cache
from types import ModuleType

import torch

from shardloss._backends.reference import Kernels

__all__ = ["Kernels", "choose", "resolve"]

_MODULES = {
    "triton": "shardloss.triton_kernels",
    "cpu": "shardloss._backends.cpu",
    "reference": "shardloss._backends.reference",
}
_DEFAULTS = {"cuda": "triton", "cpu": "cpu"}
_REMEDIES = {"triton": "install Triton", "cpu": "reinstall shardloss with a C++17 compiler on PATH"}


def _obstacle(name: str, device: str, dtype: torch.dtype) -> str | None:
    """Return why the back end cannot serve such logits, or None if it can."""
    if name == "reference":
        return None
    if dtype == torch.float64:
        return "only the reference back end serves float64"
    try:
        module = importlib.import_module(_MODULES[name])
    except ImportError as error:
        return f"the {name} back end did not load ({error}); {_REMEDIES[name]}"
    obstacle: str | None = module.obstacle(device)
    return obstacle


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"shardloss is using its slow reference back end: {reason}. "
        "Set SHARDLOSS_BACKEND=reference to accept that",
        RuntimeWarning,
        stacklevel=2,
    )


@cache
def resolve(named: str | None, device: str, dtype: torch.dtype) -> tuple[str, str | None]:
    """Return the back end's name, and why if it is a fallback. `named` is SHARDLOSS_BACKEND."""
    name = named or ("reference" if dtype == torch.float64 else _DEFAULTS.get(device))
    if named and named not in _MODULES:
        raise ValueError(f"SHARDLOSS_BACKEND must be triton, cpu or reference, got {named!r}")
    name = "reference" if device == "meta" else name  # it only finds the shapes
    obstacle = _obstacle(name, device, dtype) if name else f"it has no kernels for {device}"
    if obstacle and named:
        raise RuntimeError(f"SHARDLOSS_BACKEND={named} cannot run: {obstacle}")
    return name if name and not obstacle else "reference", obstacle


@cache
def choose(named: str | None, device: str, dtype: torch.dtype) -> ModuleType:
    name, obstacle = resolve(named, device, dtype)
    if obstacle:
        _warn_once(obstacle)
    return importlib.import_module(_MODULES[name])

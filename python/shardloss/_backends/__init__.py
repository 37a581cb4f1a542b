"""Chooses the back end that serves a tensor. Each is a subclass of the reference's `Kernels`."""

import importlib
import logging
import warnings
from functools import cache

import torch

from shardloss._backends.reference import Kernels

_MODULES = {"triton": "shardloss.triton_kernels", "cpu": "shardloss._backends.cpu"}
_DEFAULTS = {"cuda": "triton", "cpu": "cpu"}
_REMEDIES = {"triton": "install Triton", "cpu": "reinstall shardloss with a C++17 compiler on PATH"}


@cache
def warn_once(message: str) -> None:
    """Report a fallback that costs speed. It is logged too, since trainers may filter warnings."""
    logging.getLogger("shardloss").warning(message)
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _load(name: str | None, device: str, dtype: torch.dtype) -> type[Kernels] | str:
    """Return the back end, or why it cannot serve such logits."""
    if name == "reference" or device == "meta":  # where it only finds the shapes
        return Kernels
    if name is None:
        return f"it has no kernels for {device}"
    if dtype == torch.float64:
        return "only the reference back end serves float64"
    try:
        backend: type[Kernels] = importlib.import_module(_MODULES[name]).Kernels
    except ImportError as error:
        return f"the {name} back end did not load ({error}); {_REMEDIES[name]}"
    return backend.obstacle(device) or backend


@cache
def resolve(named: str | None, device: str, dtype: torch.dtype) -> type[Kernels] | str:
    """Return the back end, or why the reference must stand in. `named` is SHARDLOSS_BACKEND."""
    if named and named not in (*_MODULES, "reference"):
        raise ValueError(f"SHARDLOSS_BACKEND must be triton, cpu or reference, got {named!r}")
    name = named or ("reference" if dtype == torch.float64 else _DEFAULTS.get(device))
    if isinstance(found := _load(name, device, dtype), str) and named:
        raise RuntimeError(f"SHARDLOSS_BACKEND={named} cannot run: {found}")
    return found


def choose(named: str | None, device: str, dtype: torch.dtype) -> type[Kernels]:
    if not isinstance(found := resolve(named, device, dtype), str):
        return found
    warn_once(
        f"shardloss is using its slow reference back end: {found}. "
        "Set SHARDLOSS_BACKEND=reference to accept that"
    )
    return Kernels

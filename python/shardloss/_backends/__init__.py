"""Chooses the kernels that serve a tensor."""

import importlib
import os
import warnings
from functools import cache
from typing import Protocol, cast

import torch
from torch import Tensor

from shardloss._plan import Merged, Plan, Tokens, Upstream

_MODULES = {
    "triton": "shardloss.triton_kernels",
    "cpu": "shardloss._backends.cpu",
    "reference": "shardloss._backends.reference",
}
_DEFAULTS = {"cuda": "triton", "cpu": "cpu"}
_REMEDIES = {
    "triton": "install Triton",
    "cpu": "reinstall shardloss with a C++17 compiler on PATH",
}


class Backend(Protocol):
    """`logits` and `out` are `[outer, inner, classes]` with any strides; see `_plan`."""

    def statistics(self, logits: Tensor, tokens: Tokens, plan: Plan) -> Tensor:
        """Returns this rank's share of the buffer."""

    def merge(self, buffer: Tensor, tokens: Tokens, plan: Plan) -> Merged:
        """Reads the summed buffer. Faults are counted on a CPU, and asserted elsewhere."""

    def gradient(
        self,
        logits: Tensor,
        out: Tensor,
        tokens: Tokens,
        plan: Plan,
        saved: Tensor,
        upstream: Upstream,
        clear_ignored: bool = True,
    ) -> None:
        """Fills `out`, which may be `logits`. `clear_ignored=False`: its ignored rows are zero."""


def choose(logits: Tensor) -> Backend:
    return _choose(os.environ.get("SHARDLOSS_BACKEND", ""), logits.device.type, logits.dtype)


def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(_MODULES[name]))


def _obstacle(name: str, device: str, dtype: torch.dtype) -> str | None:
    """Why the back end cannot serve such logits, or None if it can."""
    if name == "reference":
        return None
    if dtype == torch.float64:
        return "only the reference back end serves float64"
    try:
        module = importlib.import_module(_MODULES[name])
    except ImportError as error:
        return f"the {name} back end did not load ({error}); {_REMEDIES[name]}"
    if device in module.DEVICES:
        return None
    hint = " without TRITON_INTERPRET=1" if (name, device) == ("triton", "cpu") else ""
    return f"the {name} back end does not take {device} tensors{hint}"


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"shardloss is using its slow reference back end: {reason}. "
        "Set SHARDLOSS_BACKEND=reference to accept that",
        RuntimeWarning,
        stacklevel=2,
    )


@cache
def _choose(named: str, device: str, dtype: torch.dtype) -> Backend:
    if named:
        if named not in _MODULES:
            raise ValueError(f"SHARDLOSS_BACKEND must be triton, cpu or reference, got {named!r}")
        if obstacle := _obstacle(named, device, dtype):
            raise RuntimeError(f"SHARDLOSS_BACKEND={named} cannot run: {obstacle}")
        return _load(named)
    if dtype == torch.float64:
        return _load("reference")
    name = _DEFAULTS.get(device)
    obstacle = _obstacle(name, device, dtype) if name else f"it has no kernels for {device}"
    if name and not obstacle:
        return _load(name)
    _warn_once(obstacle)
    return _load("reference")

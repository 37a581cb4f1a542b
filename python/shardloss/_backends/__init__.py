"""Chooses the kernels that serve a tensor."""

import importlib
import warnings
from functools import cache
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from shardloss._contract.plan import Merged, Plan, Tokens, Upstream

_MODULES = {
    "triton": "shardloss.triton_kernels",
    "cpu": "shardloss._backends.cpu",
    "reference": "shardloss._backends.reference",
}
_DEFAULTS = {"cuda": "triton", "cpu": "cpu", "meta": "reference"}
_REMEDIES = {"triton": "install Triton", "cpu": "reinstall shardloss with a C++17 compiler on PATH"}


class Kernels(Protocol):
    """A back end's `Kernels(plan, dtype, device)`, with all that does not change between calls.

    `logits` and `out` are `[rows, width]` or `[outer, inner, width]`, with any strides.
    """

    plan: Plan
    asserts: bool  # on the device; otherwise the host must read the count of faults

    def statistics(self, logits: Tensor, tokens: Tokens) -> Tensor:
        """Returns this rank's share of the buffer, followed by the maxima of `plan.blocks`."""

    def merge(self, buffer: Tensor, tokens: Tokens) -> Merged:
        """Reads the summed buffer, once."""

    def gradient(
        self, logits: Tensor, out: Tensor, tokens: Tokens, saved: Tensor, upstream: Upstream
    ) -> None:
        """Fills `out`, which may be `logits`."""

    # The rest is for a teacher, whose logits have the student's rows and at least its live columns.

    def pair_statistics(self, logits: Tensor, teacher: Tensor, tokens: Tokens) -> Tensor:
        """Returns this rank's share of the buffer. `merge` finds the cross-entropy in it."""

    def pair_merge(
        self, buffer: Tensor, tokens: Tokens, hard: Merged, mixture: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns each row's terms, `[PAIR_TOTALS.size, rows]`, and `[rows, PAIR_SAVED.size]`.

        For a JSD it runs twice: first for the normalisers alone, then with the summed `mixture`.
        """

    def mixture(self, logits: Tensor, teacher: Tensor, tokens: Tokens, saved: Tensor) -> Tensor:
        """This rank's share of KL(Q, M) and KL(P, M), less the target's terms: `[2, rows]`."""

    def pair_gradient(
        self,
        logits: Tensor,
        teacher: Tensor,
        out: Tensor,
        tokens: Tokens,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        """Fills `out`, which may be `logits`."""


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
    if module.serves(device):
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
def choose(named: str | None, device: str, dtype: torch.dtype) -> ModuleType:
    """`named` is the value of SHARDLOSS_BACKEND."""
    name = named or ("reference" if dtype == torch.float64 else _DEFAULTS.get(device))
    if named and named not in _MODULES:
        raise ValueError(f"SHARDLOSS_BACKEND must be triton, cpu or reference, got {named!r}")
    obstacle = _obstacle(name, device, dtype) if name else f"it has no kernels for {device}"
    if obstacle and named:
        raise RuntimeError(f"SHARDLOSS_BACKEND={named} cannot run: {obstacle}")
    if obstacle:
        _warn_once(obstacle)
    return importlib.import_module(_MODULES[name if name and not obstacle else "reference"])

"""Chooses the kernels that serve a tensor."""

import importlib
import warnings
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from shardloss._buffer.plan import Plan
from shardloss._buffer.tensors import (
    Outputs,
    Pattern,
    Reporting,
    SparseRows,
    Support,
    Targets,
    Upstream,
)
from shardloss._checks.ledger import Ledger

_MODULES = {
    "triton": "shardloss.triton_kernels",
    "cpu": "shardloss._backends.cpu",
    "reference": "shardloss._backends.reference",
}
_DEFAULTS = {"cuda": "triton", "cpu": "cpu"}
_REMEDIES = {"triton": "install Triton", "cpu": "reinstall shardloss with a C++17 compiler on PATH"}


class Kernels(Protocol):
    """A back end's `Kernels(plan, dtype, device)`, with all that does not change between calls.

    `logits` and `out` are `[rows, width]` or `[outer, inner, width]`, with any strides. `out` has
    the logits' dtype, or 16 bits beside float32 logits.
    Beside this class, a back end has the functions `describe` and `first_ids`, and unless it
    serves every device, `obstacle`.
    """

    name: str  # as SHARDLOSS_BACKEND has it
    plan: Plan
    dtype: torch.dtype  # that of the logits, or in the reference at least float32
    asserts: bool  # on the device; otherwise the host must read the buffer's count of faults
    ledger: Ledger | None  # of a group; each kind's statistics move its notes into the buffer

    def statistics(self, logits: Tensor, targets: Targets) -> Tensor:
        """Returns this rank's share of the buffer, followed by any maxima that `select` wants."""

    def merge(self, buffer: Tensor, targets: Targets, reporting: Reporting) -> Outputs:
        """Reads the summed buffer, once."""

    def gradient(
        self,
        logits: Tensor,
        out: Tensor,
        targets: Targets,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        """Fill `out`, which may be `logits`."""

    def note_upstream(
        self, targets: Targets, saved: Tensor, upstream: Upstream, section: int
    ) -> None:
        """Add a pass to a `section` of the ledger. All ranks have `saved`'s first column."""

    # For several ids per token, contiguous `[..., K]`. The target is the first that is not ignored.

    def gather_ids(self, logits: Tensor, ids: Tensor, targets: Targets, buffer: Tensor) -> None:
        """Fills the records' tails."""

    def merge_ids(
        self,
        buffer: Tensor,
        ids: Tensor,
        targets: Targets,
        outputs: Outputs,
        reporting: Reporting,
    ) -> tuple[Tensor, Tensor]:
        """Checks the ids, and returns what `new_id_results` describes."""

    def split_upstream(
        self, ids: Tensor, targets: Targets, saved: Tensor, upstream: Upstream
    ) -> tuple[Tensor, Upstream]:
        """What `gradient` needs to be right in every column but those of the further ids.

        Each of those ids' log-probabilities is its logit less the log-sum-exp. `saved` is from
        `merge_ids`, and `upstream.value` is `[rows, K]` with any strides.
        """

    def scatter_ids(
        self,
        out: Tensor,
        ids: Tensor,
        targets: Targets,
        saved: Tensor,
        grad: Tensor,
        rest: Upstream,
    ) -> None:
        """Writes those columns anew, so that they too are rounded once.

        `grad` is the gradient of the log-probabilities, and `rest` is from `split_upstream`.
        """

    # For a support. `values` has a float for each entry of the pattern; absent ones hold anything.

    def pattern_of(self, support: Support, targets: Targets, ids: Tensor | None = None) -> Pattern:
        """Of the counted tokens. Even for bad ids or offsets, it stays within the shard."""

    def gather_sparse_ids(
        self, pattern: Pattern, values: Tensor, ids: Tensor, targets: Targets, buffer: Tensor
    ) -> None:
        """`gather_ids`, from a pattern that was made with those ids."""

    def scatter_sparse_ids(
        self,
        pattern: Pattern,
        values: Tensor,
        ids: Tensor,
        targets: Targets,
        saved: Tensor,
        grad: Tensor,
        rest: Upstream,
    ) -> None:
        """`scatter_ids`, into the values that `support_gradient` has left."""

    def gather_values(self, pattern: Pattern, logits: Tensor) -> Tensor: ...

    def project_values(
        self, pattern: Pattern, input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """The weight is rounded to the input's dtype, and the result to that of the logits."""

    def support_statistics(
        self, pattern: Pattern, values: Tensor, support: Support, targets: Targets
    ) -> Tensor:
        """Returns this rank's share of the buffer, which `merge` takes like any other."""

    def check_support(self, buffer: Tensor, targets: Targets, reporting: Reporting) -> None:
        """Counts the faults in the summed buffer's tails."""

    def support_gradient(
        self, pattern: Pattern, values: Tensor, targets: Targets, saved: Tensor, upstream: Upstream
    ) -> None:
        """The values become their gradient, and absent ones 0."""

    def scatter_values(self, pattern: Pattern, values: Tensor, out: Tensor) -> None: ...

    def multiply_sparse(
        self, out: Tensor, a: SparseRows, b: Tensor, operand: torch.dtype, accumulate: bool
    ) -> None:
        """`out = a @ b.to(operand)`, or `+=`, in a fixed order and rounded once."""

    # For the k most probable classes.

    def select(self, logits: Tensor, targets: Targets, maxima: Tensor) -> Tensor:
        """This shard's k largest logits and their ids, as `[rows, k, 2]` in the results' order.

        NaN counts as the largest. A narrower shard ends with pairs of -inf and `NO_CLASS`.
        """

    def merge_top(
        self, candidates: Tensor, targets: Targets, saved: Tensor
    ) -> tuple[Tensor, Tensor]:
        """From `[world * rows, k, 2]`, the log-probabilities and the ids."""

    # For a head. Its first message is the buffer, padded with zeros.

    def write_head_checks(
        self, message: Tensor, facts: tuple[float, ...], inputs: Sequence[Tensor], target: Tensor
    ) -> None:
        """Write the encoded facts, and samples of any `inputs`, which are `[tokens, hidden]`."""

    def compare_inputs(self, message: Tensor) -> None:
        """Counts a fault if the summed samples show different states. NaN and overflow pass."""

    def round_sum(self, out: Tensor, pieces: Sequence[Tensor], factor: Tensor | None) -> None:
        """`out = cat(pieces, 1) * factor`, rounded once. A 0 stays 0 whatever the factor.

        `factor` is a scalar, or has a number for each row. The first piece lies in the contiguous
        `out`'s own rows, and a lone piece is `out`.
        """

    # For a teacher, whose logits have the student's rows and at least its valid columns.

    def pair_statistics(self, logits: Tensor, teacher: Tensor, targets: Targets) -> Tensor:
        """Returns this rank's share of the buffer. `merge` finds the cross-entropy in it."""

    def pair_merge(
        self,
        buffer: Tensor,
        targets: Targets,
        hard: Outputs,
        sums: Tensor | None,
        reduction: str,
    ) -> Outputs:
        """If the plan reads twice, this runs for the normalisers alone, then with the `sums`."""

    def pair_sums(self, logits: Tensor, teacher: Tensor, targets: Targets, saved: Tensor) -> Tensor:
        """Return `[2, rows]` sums over this rank's classes but the target.

        The first is of Q times the divergence's slope. The second is of P log(P / M) in the JSD,
        and of abs(P - Q) / 2 in the total variation.
        """

    def pair_gradient(
        self,
        logits: Tensor,
        teacher: Tensor,
        out: Tensor,
        targets: Targets,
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
    """The back end's name, and the reason if it is a fallback. `named` is SHARDLOSS_BACKEND."""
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

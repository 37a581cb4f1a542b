"""A call as the passes take it, with plain tensors and a group, and its ready kernels."""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss._backends import Kernels, choose
from shardloss._buffer.options import Options
from shardloss._buffer.plan import make_plan, parts_for
from shardloss._buffer.tensors import Pattern, Reporting, Support, Targets, new_tuple
from shardloss._checks.facts import is_exact, read_environment
from shardloss._checks.history import history_of
from shardloss._checks.ledger import Ledger

CALL_TENSORS = 7  # as `Call.tensors` lists them


class Call(NamedTuple):
    options: Options
    targets: Targets
    group: ProcessGroup | None = None  # holds the other classes
    batch_groups: tuple[ProcessGroup, ...] = ()  # hold other tokens of the same mean
    # The caller's tensors that wrap some of these, but count their changes apart.
    wrappers: Sequence[Tensor] = ()
    ids: Tensor | None = None  # [..., K]; the target is then the first that is not ignored
    teacher: Tensor | None = None  # its logits
    support: Support | None = None
    pattern: Pattern | None = None  # of the support, if the logits are only its entries
    scheduled_values: Tensor | None = None  # of the options that `options.scheduled` names
    first_token: int = 0  # if these tokens are a chunk
    positions: Tensor | None = None  # of all chunks' tokens among the caller's, if those differ

    def world(self) -> int:
        return 1 if self.group is None else self.group.size()

    def reporting(self) -> Reporting:
        """Ranks with other tokens of a mean learn of a fault only when they sum its totals."""
        deferred = bool(self.batch_groups) and self.options.reduction == "mean"
        return new_tuple(Reporting, (self.first_token, deferred))

    def tensors(self) -> tuple[Tensor | None, ...]:
        return *self.targets, self.ids, self.teacher, *(self.support or (None, None))

    def with_tensors(self, tensors: Sequence[Any]) -> "Call":
        """Undo `tensors`."""
        *targets, ids, teacher, kept, offsets = tensors
        support = None if kept is None else Support(kept, offsets)
        given = self.options, new_tuple(Targets, tuple(targets)), *self[2:5], ids, teacher, support
        return new_tuple(Call, (*given, *self[len(given) :]))

    def without_tokens(self) -> "Call":
        return Call(self.options, Targets(self.targets.target.new_empty(0)), self.group)


@lru_cache(maxsize=1024)
def _prepared(
    backend: bytes | None,
    dtype: torch.dtype,
    device: torch.device,
    columns: tuple[int, int] | None,
    ledger: Ledger | None,
    *for_plan: Any,
) -> Kernels:
    """Keyed by numbers and a ledger, so that it keeps no process group alive."""
    plan = make_plan(*for_plan)
    if columns is not None:
        first, end = columns
        plan = plan._replace(start=plan.start + first, width=end - first, valid_width=end - first)
    kernels = choose(backend.decode() if backend else None, device.type, dtype)(plan, dtype, device)
    kernels.ledger = ledger
    return kernels


def kernels_for(
    call: Call,
    dtype: torch.dtype,
    width: int,
    teacher_width: int | None = None,
    misfit: str | None = None,
    columns: tuple[int, int] | None = None,
) -> Kernels:
    """Return the kernels for a shard of `width` logits, or for a range of its valid `columns`."""
    target, weight, temperature = call.targets
    rank = 0
    ledger = None
    exact = False
    world = 1 if call.group is None else call.group.size()
    if call.group is not None and world > 1:
        rank = call.group.rank()
        exact = is_exact()
        ledger = None if exact else history_of(call.group).ledger(target.device)
    return _prepared(
        read_environment(b"SHARDLOSS_BACKEND"),
        dtype,
        target.device,
        columns,
        ledger,
        call.options,
        width,
        parts_for(target.numel()),
        rank,
        world,
        None if weight is None else weight.shape[0],
        temperature is not None,
        teacher_width,
        misfit,
        exact,
    )


def header_kernels(
    call: Call, dtype: torch.dtype, width: int, misfit: str | None = None
) -> Kernels:
    """Return kernels that describe a shard of `width` classes, and read none of it."""
    return kernels_for(call.without_tokens(), dtype, width, misfit=misfit, columns=(0, 0))


def backend_for(like: Tensor) -> type[Kernels]:
    return choose(os.getenv("SHARDLOSS_BACKEND"), like.device.type, like.dtype)

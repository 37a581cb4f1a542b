"""A call as the engine takes it, and its ready kernels."""

import os
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss import _backends
from shardloss._backends import Kernels
from shardloss._contract.options import Options
from shardloss._contract.plan import make_plan, parts_for
from shardloss._contract.tensors import AT_ONCE, Reporting, Support, Targets

# `os.getenv` takes four Python calls to read this dictionary.
_named_backend = partial(vars(os.environ)["_data"].get, os.environ.encodekey("SHARDLOSS_BACKEND"))


class Scheduled(NamedTuple):
    """In a compiled graph, the options that may change from step to step."""

    names: tuple[str, ...]
    values: Tensor


class Call(NamedTuple):
    options: Options
    targets: Targets
    group: ProcessGroup | None = None  # holds the other classes
    batch_groups: tuple[ProcessGroup, ...] = ()  # hold other tokens of the same mean
    ids: Tensor | None = None  # [..., K]; the target is then the first that is not ignored
    teacher: Tensor | None = None  # its logits
    scheduled: Scheduled | None = None
    support: Support | None = None
    first_token: int = 0  # if these tokens are a chunk
    positions: Tensor | None = None  # of all chunks' tokens among the caller's, if those differ

    def world(self) -> int:
        return 1 if self.group is None else self.group.size()

    def reporting(self) -> Reporting:
        """Ranks with other tokens of a mean learn of a fault in `global_totals`."""
        deferred = bool(self.batch_groups) and self.options.reduction == "mean"
        return Reporting(self.first_token, deferred) if deferred or self.first_token else AT_ONCE


@lru_cache(maxsize=1024)
def _prepared(
    backend: str | bytes | None,
    dtype: torch.dtype,
    device: torch.device,
    columns: tuple[int, int] | None,
    *for_plan: Any,
) -> Kernels:
    """Keyed by numbers alone, so that it keeps no process group alive."""
    plan = make_plan(*for_plan)
    if columns is not None:
        first, width = plan.start + columns[0], columns[1] - columns[0]
        plan = plan._replace(start=first, width=width, valid_width=width)
    named = None if backend is None else os.fsdecode(backend)
    kernels: Kernels = _backends.choose(named, device.type, dtype).Kernels(plan, dtype, device)
    return kernels


def kernels_for(
    call: Call,
    dtype: torch.dtype,
    width: int,
    teacher_width: int | None = None,
    head_refusal: str | None = None,
    columns: tuple[int, int] | None = None,
) -> Kernels:
    """For a shard of `width` logits, or for a range of its valid `columns`."""
    (target, weight, temperature), group = call.targets, call.group
    return _prepared(
        _named_backend(),
        dtype,
        target.device,
        columns,
        call.options,
        width,
        parts_for(target.numel()),
        0 if group is None else group.rank(),
        1 if group is None else group.size(),
        None if weight is None else weight.shape[0],
        temperature is not None,
        teacher_width,
        head_refusal,
    )


def backend_for(like: Tensor) -> ModuleType:
    return _backends.choose(os.getenv("SHARDLOSS_BACKEND"), like.device.type, like.dtype)

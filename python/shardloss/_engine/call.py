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
from shardloss._contract.ledger import Ledger
from shardloss._contract.options import Options
from shardloss._contract.plan import make_plan, parts_for
from shardloss._contract.tensors import AT_ONCE, Reporting, Support, Targets
from shardloss._engine.history import history_of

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
    ledger: Ledger | None,
    *for_plan: Any,
) -> Kernels:
    """Keyed by numbers and a ledger, so that it keeps no process group alive."""
    plan = make_plan(*for_plan)
    if columns is not None:
        first, width = plan.start + columns[0], columns[1] - columns[0]
        plan = plan._replace(start=first, width=width, valid_width=width)
    named = None if backend is None else os.fsdecode(backend)
    kernels: Kernels = _backends.choose(named, device.type, dtype).Kernels(plan, dtype, device)
    kernels.ledger = ledger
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
    device, rank, world, ledger = target.device, 0, 1, None
    if group is not None and (world := group.size()) > 1:
        rank, ledger = group.rank(), history_of(group).ledger(device)
    return _prepared(
        _named_backend(),
        dtype,
        device,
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
        head_refusal,
    )


def compare_sizes(call: Call, message: Tensor, is_head: bool = False) -> None:
    """Precede a call's first all-reduce. In a group's first calls, it waits for the other hosts."""
    group, options = call.group, call.options
    if group is None or not (history := history_of(group)).calls_to_compare or message.is_meta:
        return
    if options.head.data_parallel is None:  # otherwise they have compared their calls already
        facts = {
            "data_parallel": "not given",
            "the number of tokens": call.targets.target.numel(),
            "the kind of call": options.kind + " on a head" * is_head,
            "the number of ids per token": options.stats.ids,
            "entropy": options.stats.entropy,
            "argmax": options.stats.argmax,
            "invariant": options.invariant,
            "label_smoothing": options.loss.label_smoothing,
            "chunk_size": options.head.chunk_size,
            "the results' dtype": str(message.dtype),
        }
        history.compare_sizes(group, message.nbytes, facts)


def backend_for(like: Tensor) -> ModuleType:
    return _backends.choose(os.getenv("SHARDLOSS_BACKEND"), like.device.type, like.dtype)

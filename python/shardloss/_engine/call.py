"""A call as the engine takes it, its ready kernels, and its collectives."""

import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss import _backends
from shardloss._backends import Kernels
from shardloss._contract import faults
from shardloss._contract.fields import TOTALS
from shardloss._contract.options import Options
from shardloss._contract.plan import HeadFacts, Merged, Plan, Tokens, make_plan, parts_for

_NO_HEAD = HeadFacts()


class Call(NamedTuple):
    options: Options
    tokens: Tokens
    group: ProcessGroup | None = None  # holds the other classes
    batch_groups: tuple[ProcessGroup, ...] = ()  # hold other tokens of the same mean
    scheduled: Tensor | None = None  # while traced, the numbers that may change; see `ops`


@lru_cache(maxsize=1024)
def _prepared(
    backend: str | None,
    dtype: torch.dtype,
    device: torch.device,
    columns: tuple[int, int] | None,
    *for_plan: Any,
) -> Kernels:
    """Keyed by numbers alone, so that it keeps no process group alive."""
    plan = make_plan(*for_plan)
    if columns is not None:
        low, high = columns
        plan = plan._replace(start=plan.start + low, width=high - low, live=high - low)
    kernels: Kernels = _backends.choose(backend, device.type, dtype).Kernels(plan, dtype, device)
    return kernels


def kernels_for(
    call: Call,
    like: Tensor,
    width: int,
    head: HeadFacts = _NO_HEAD,
    columns: tuple[int, int] | None = None,
) -> Kernels:
    """For a shard with the dtype and device of `like`, or for the gradient of some `columns`."""
    options, (target, weight, temperature), group, _, _ = call
    return _prepared(
        os.environ.get("SHARDLOSS_BACKEND"),
        like.dtype,
        like.device,
        columns,
        options,
        width,
        parts_for(target.numel()),
        0 if group is None else group.rank(),
        1 if group is None else group.size(),
        None if weight is None else weight.shape[0],
        temperature is not None,
        head,
    )


def sum_over_batch(totals: Tensor, call: Call) -> None:
    for group in call.batch_groups:
        dist.all_reduce(totals, group=group)


def release_batch(like: Tensor, call: Call) -> None:
    """Before raising: ranks with other tokens of the mean are waiting for our totals."""
    totals = like.new_zeros(TOTALS.size)
    totals[TOTALS.faults].fill_(1)
    sum_over_batch(totals, call)


def fail(buffer: Tensor, plan: Plan, call: Call, position: Callable[[int], int] = int) -> NoReturn:
    release_batch(buffer, call)
    faults.raise_fault(buffer, call.tokens, plan, position)


def checked_merge(
    kernels: Kernels, buffer: Tensor, call: Call, position: Callable[[int], int] = int
) -> Merged:
    """Merges the summed buffer, or raises what every rank of the group can see in it."""
    if not kernels.plan.refusal:
        merged = kernels.merge(buffer, call.tokens)
        if kernels.asserts or merged.totals is None or not merged.totals.tolist()[TOTALS.faults]:
            return merged
    fail(buffer, kernels.plan, call, position)


def global_mean(totals: Tensor, call: Call) -> Tensor:
    """Adds the other parts of the batch into `totals`, and returns the mean."""
    if call.batch_groups:
        sum_over_batch(totals, call)
        text = "ranks that hold another part of the batch made a mistake; their error names it"
        faults.require(totals[TOTALS.faults] == 0, text)
    return totals[TOTALS.loss] / totals[TOTALS.weight]

"""A call as the engine takes it, its ready kernels, and its collectives."""

import os
from collections.abc import Callable
from functools import lru_cache, wraps
from types import ModuleType
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_leaves

from shardloss import _backends, _torch_private
from shardloss._backends import Kernels
from shardloss._contract import faults
from shardloss._contract.fields import PAIR_TOTALS, TOTALS
from shardloss._contract.options import Options
from shardloss._contract.plan import (
    AT_ONCE,
    HeadFacts,
    Merged,
    Plan,
    Reporting,
    Tokens,
    make_plan,
    parts_for,
)

_NO_HEAD = HeadFacts()
Pass = TypeVar("Pass", bound=Callable[..., Any])


class Others(NamedTuple):
    """Inputs without a gradient that only some kinds of call have."""

    ids: Tensor | None = None  # [..., K]; the target is then the first that is not ignored
    teacher: Tensor | None = None  # its logits, or its hidden states beside its head
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None

    def teacher_width(self) -> int | None:
        if self.teacher_weight is not None:
            return self.teacher_weight.shape[0]
        return None if self.teacher is None else self.teacher.shape[-1]


NO_OTHERS = Others()


class Call(NamedTuple):
    options: Options
    tokens: Tokens
    group: ProcessGroup | None = None  # holds the other classes
    batch_groups: tuple[ProcessGroup, ...] = ()  # hold other tokens of the same mean
    scheduled: Tensor | None = None  # while traced, the numbers that may change; see `ops`
    others: Others = NO_OTHERS
    first_token: int = 0  # if these tokens are a chunk

    def reporting(self) -> Reporting:
        """Ranks with other tokens of a mean learn of a fault in `global_mean`."""
        deferred = bool(self.batch_groups) and self.options.reduction == "mean"
        return Reporting(self.first_token, deferred) if deferred or self.first_token else AT_ONCE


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


def backend_for(like: Tensor) -> ModuleType:
    return _backends.choose(os.environ.get("SHARDLOSS_BACKEND"), like.device.type, like.dtype)


def profiled(step: str) -> Callable[[Pass], Pass]:
    """Names a pass, and the back end that serves it, in a profiler's trace."""

    def decorate(run: Any) -> Any:
        @wraps(run)
        def named(call: Call, *arguments: Any) -> Any:
            if not _torch_private.is_profiling():
                return run(call, *arguments)
            like = next(each for each in tree_leaves(arguments) if isinstance(each, Tensor))
            name = f"shardloss::{step}[{backend_for(like).Kernels.name}]"
            with _torch_private.profiler_range(name):
                return run(call, *arguments)

        return named

    return decorate


def kernels_for(
    call: Call,
    like: Tensor,
    width: int,
    head: HeadFacts = _NO_HEAD,
    columns: tuple[int, int] | None = None,
) -> Kernels:
    """For a shard with the dtype and device of `like`, or for the gradient of some `columns`."""
    options, (target, weight, temperature), group, _, _, others, _ = call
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
        None if others is NO_OTHERS else others.teacher_width(),
    )


def sum_over_batch(totals: Tensor, call: Call) -> None:
    for group in call.batch_groups:
        dist.all_reduce(totals, group=group)


def release_batch(like: Tensor, call: Call) -> None:
    """Before raising: ranks with other tokens of the mean are waiting for our totals."""
    totals = like.new_zeros((TOTALS if call.options.beta is None else PAIR_TOTALS).size)
    totals[TOTALS.faults].fill_(1)
    sum_over_batch(totals, call)


def fail(buffer: Tensor, plan: Plan, call: Call, position: Callable[[int], int] = int) -> NoReturn:
    release_batch(buffer, call)
    faults.raise_fault(buffer, call.tokens, call.others.ids, plan, position)


def global_mean(totals: Tensor, call: Call) -> Tensor:
    """Adds the other parts of the batch into `totals`, and returns the mean."""
    if call.batch_groups:
        sum_over_batch(totals, call)
        text = "the ranks that hold this or another part of the batch made a mistake, and name it"
        faults.require(totals[TOTALS.faults] == 0, text)
    return totals[TOTALS.loss] / totals[TOTALS.weight]


def reduced(merged: Merged, call: Call) -> Merged:
    """With the mean or the sums that follow from its totals, if the call asks for one."""
    totals, mean = merged.totals, call.options.reduction == "mean"
    if totals is None or call.options.reduction == "none":
        return merged
    merged = merged._replace(
        value=global_mean(totals, call) if mean else totals[TOTALS.loss].clone()
    )
    if call.options.beta is None:
        return merged
    divergence, cross_entropy = (
        totals[at] / totals[TOTALS.weight] if mean else totals[at].clone()
        for at in (PAIR_TOTALS.divergence, PAIR_TOTALS.cross_entropy)
    )
    hard = cross_entropy if call.options.cross_entropy else None
    return merged._replace(divergence=divergence, cross_entropy=hard)

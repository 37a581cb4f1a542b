"""A call as the engine takes it, and its ready kernels."""

import os
from collections.abc import Sequence
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss import _backends
from shardloss._backends import Kernels
from shardloss._checks import judge
from shardloss._checks.buffer import entries_of
from shardloss._checks.facts import Facts, encode, is_exact
from shardloss._checks.history import history_of
from shardloss._checks.ledger import Ledger
from shardloss._contract.fields import ENTRY, SAMPLES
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
    misfit: str | None = None,
    columns: tuple[int, int] | None = None,
) -> Kernels:
    """For a shard of `width` logits, or for a range of its valid `columns`."""
    (target, weight, temperature), group = call.targets, call.group
    device, rank, world, ledger, exact = target.device, 0, 1, None, False
    if group is not None and (world := group.size()) > 1:
        rank, exact = group.rank(), is_exact()
        ledger = None if exact else history_of(group).ledger(device)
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
        misfit,
        exact,
    )


def open_call(
    call: Call, kernels: Kernels, size: int, trains: bool, facts: Facts | None = None
) -> None:
    """Precede the statistics of a call on several ranks, whose first message has `size` numbers.

    `trains` says whether it may have a backward pass on this rank.
    """
    group, target = call.group, call.targets.target
    assert group is not None
    history = history_of(group)
    history.open_call(target.device, kernels.ledger, trains, kernels.plan.facts.exact)
    # With `data_parallel`, the ranks have compared their calls already.
    if history.calls_to_compare and call.options.head.data_parallel is None:
        facts = facts or kernels.plan.facts._replace(tokens=target.numel())
        dtype = "float64" if kernels.dtype is torch.float64 else "float32"
        history.compare_sizes(group, target.device, f"{size} x {dtype}", facts)


def infers(call: Call) -> bool:
    """Return whether the ranks compare this call's hidden states and upstream gradients."""
    return call.group is not None and history_of(call.group).infers


def without_tokens(call: Call) -> Call:
    return call._replace(targets=Targets(call.targets.target.new_empty(0)))


def header_kernels(
    call: Call, dtype: torch.dtype, width: int, misfit: str | None = None
) -> Kernels:
    """Return kernels that describe a shard of `width` classes, and read none of it."""
    return kernels_for(without_tokens(call), dtype, width, misfit=misfit, columns=(0, 0))


def compare_calls(
    call: Call,
    kernels: Kernels,
    facts: Facts,
    *,
    size: int = 0,
    trains: bool = False,
    inputs: Sequence[Tensor] = (),
    token_digest: Tensor | None = None,
) -> None:
    """Run a loss's checks for a call that has none, in an all-reduce of just a header and samples.

    `kernels` are from `header_kernels`. Any `inputs` are `[tokens, hidden]`.
    """
    plan, target, no_rows = kernels.plan, call.targets.target, without_tokens(call).targets
    size = size or plan.records + 4 * SAMPLES
    open_call(call, kernels, size, trains, facts)
    header = kernels.statistics(target.new_empty((0, 0), dtype=kernels.dtype), no_rows)
    message = F.pad(header, (0, size - len(header)))
    kernels.write_head_checks(message, encode(facts), inputs, target)
    if token_digest is not None:
        place = ENTRY.facts + Facts._fields.index("token_digest")
        entries_of(message, plan)[plan.rank, place].copy_(token_digest)
    dist.all_reduce(message, group=call.group)
    if not plan.refusal:
        kernels.merge(message[: len(header)], no_rows, AT_ONCE)
        if inputs and infers(call):
            kernels.compare_inputs(message)
    if plan.refusal or (not kernels.asserts and judge.counted(message)):
        judge.raise_fault(message, plan, no_rows)


def backend_for(like: Tensor) -> ModuleType:
    return _backends.choose(os.getenv("SHARDLOSS_BACKEND"), like.device.type, like.dtype)

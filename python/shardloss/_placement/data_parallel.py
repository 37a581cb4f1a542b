"""Which ranks share a `data_parallel` weight, and whether it is the shard that they need."""

import gc
import weakref
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from shardloss._checks.agreement import Agreement
from shardloss._engine.head.data_parallel import DataRanks
from shardloss._placement.plain import PLAIN, Group, Placed, is_dtensor, process_group

# Weights that no DDP copies. A weak reference to the tensor itself would break `swap_tensors`.
_no_ddp = weakref.WeakSet[torch.UntypedStorage]()
_seen: list[list[weakref.ref[ProcessGroup]]] = []  # the groups of this process's calls


@cache
def _watch_for_ddp() -> None:
    """Forget the verdicts whenever a DDP wraps a module, which may be after a first call."""

    def forget(module: torch.nn.Module, *_: object) -> None:
        if isinstance(module, DistributedDataParallel):
            _no_ddp.clear()

    register_module_module_registration_hook(forget)


def _refuse_ddp(name: str, weight: Tensor, group: ProcessGroup) -> None:
    """A parameter does not show its DDP, so this searches all objects, once."""
    if not isinstance(weight, torch.nn.Parameter) or weight.untyped_storage() in _no_ddp:
        return
    _watch_for_ddp()
    own, active = set(dist.get_process_group_ranks(group)), vars(DistributedDataParallel)
    for each in (active["_active_ddp_module"], *gc.get_objects()):
        if (
            issubclass(type(each), DistributedDataParallel)
            and any(weight is held for held in getattr(each, "_module_parameters", ()))
            and len(own.intersection(dist.get_process_group_ranks(each.process_group))) > 1
        ):
            raise ValueError(
                f"DistributedDataParallel holds {name}, so it overwrites every rank's rows with "
                "rank 0's and averages their gradients. Wrap only the rest of the model"
            )
    _no_ddp.add(weight.untyped_storage())


def data_ranks(
    name: str, weight: Tensor, group: Group, mode: str
) -> tuple[Placed, DataRanks | None]:
    """Return how the weight is sharded, and None for the ranks if this one is alone."""
    if is_dtensor(weight):
        from shardloss._placement.fsdp import FsdpSharding  # importing DTensor takes a second

        sharding = FsdpSharding(weight, mode)  # type: ignore[arg-type]
        return sharding, sharding.ranks
    if (ranks := process_group(group)) is not None:
        _refuse_ddp(name, weight, ranks)
        return PLAIN, DataRanks(ranks, ranks, None, 1 / ranks.size() if mode == "mean" else 1.0)
    if dist.is_initialized() and dist.get_world_size() > 1 and not weight.is_meta:
        raise ValueError(
            f"data_parallel needs a sharded weight, but {name} is no DTensor and there is no "
            "group. If FSDP has left it gathered, pass reshard_after_forward=True to fully_shard. "
            "For a whole weight, leave data_parallel out"
        )
    return PLAIN, None


def _groups(tensors: list[Any], group: Any) -> list[ProcessGroup]:
    for each in filter(is_dtensor, tensors):
        from shardloss._placement.fsdp import groups_of

        return groups_of(each)
    if isinstance(group, DeviceMesh) and group.ndim == 1:
        return [group.get_group()]
    return [group] if isinstance(group, ProcessGroup) else []


def agreement_for(parameters: list[Any], others: list[Any], group: object) -> Agreement:
    """Return the call's agreement, from arguments that are still unchecked.

    Where they do not show the ranks, it takes those of all earlier calls, if these were the same.
    """
    parameters = [x for each in parameters for x in (each if isinstance(each, tuple) else [each])]
    tensors = [each for each in (*parameters, *others) if isinstance(each, Tensor)]
    groups = _groups(parameters, group)
    known = [[each() for each in references] for references in _seen]
    _seen[:] = [references for references, alive in zip(_seen, known, strict=True) if all(alive)]
    if groups and groups not in known:
        _seen.append([weakref.ref(each) for each in groups])
    elif not groups and len(_seen) == 1:
        groups = [alive for each in _seen[0] if (alive := each())]
    device = tensors[0].device if tensors and groups else torch.device("meta")
    return Agreement(groups, device)

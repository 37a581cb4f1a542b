"""Which ranks share a `data_parallel` weight, and whether it is the shard that they need."""

import gc
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from shardloss import _torch_private
from shardloss._buffer.options import Options
from shardloss._checks.agreement import Agreement
from shardloss._dtensor.plain import Group, Layout, is_dtensor
from shardloss._head.data_parallel import DataRanks

# Weights that no DDP copies. A weak reference to the tensor itself would break `swap_tensors`.
_no_ddp = weakref.WeakSet[torch.UntypedStorage]()
# The groups of this process's calls, each with those that replicate it.
_seen = weakref.WeakKeyDictionary[ProcessGroup, list[ProcessGroup]]()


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
    ranks = set(dist.get_process_group_ranks(group))
    for ddp in (vars(DistributedDataParallel)["_active_ddp_module"], *gc.get_objects()):
        if (
            issubclass(type(ddp), DistributedDataParallel)
            and any(weight is held for held in getattr(ddp, "_module_parameters", ()))
            and len(ranks.intersection(dist.get_process_group_ranks(ddp.process_group))) > 1
        ):
            raise ValueError(
                f"DistributedDataParallel holds {name}, so it overwrites every rank's rows with "
                "rank 0's and averages their gradients. Wrap only the rest of the model"
            )
    _no_ddp.add(weight.untyped_storage())


def data_layout(
    name: str, weight: Tensor, options: Options, group: Group, agreement: Agreement
) -> Layout:
    """Return how the weight is sharded. The layout has no `ranks` if this one is alone."""
    if is_dtensor(weight):
        from shardloss._dtensor.fsdp import FsdpWeight  # importing DTensor takes a second

        return FsdpWeight(weight, options, group, agreement)  # type: ignore[arg-type]
    layout = Layout(options, group)
    if (ranks := layout.group) is not None:
        _refuse_ddp(name, weight, ranks)
        scale = 1 / ranks.size() if options.data_parallel == "mean" else 1.0
        layout.ranks = DataRanks(agreement, ranks, None, scale)
    elif dist.is_initialized() and dist.get_world_size() > 1 and not weight.is_meta:
        raise ValueError(
            f"data_parallel needs a sharded weight, but {name} is no DTensor and there is no "
            "group. If FSDP has left it gathered, pass reshard_after_forward=True to fully_shard. "
            "For a whole weight, leave data_parallel out"
        )
    return layout


def _groups(tensors: list[Tensor], group: object) -> list[ProcessGroup]:
    for tensor in filter(is_dtensor, tensors):
        from shardloss._dtensor.fsdp import groups_of

        return groups_of(tensor)  # type: ignore[arg-type]
    if isinstance(group, DeviceMesh) and group.ndim == 1:
        return [group.get_group()]
    return [group] if isinstance(group, ProcessGroup) else []


def _agreeing(
    function: Callable[[Agreement], Any], parameters: object, others: list[object], group: object
) -> Any:
    """If the arguments name no group, it uses the only group that this process has used."""
    held = [leaf for leaf in tree_leaves(parameters) if isinstance(leaf, Tensor)]
    groups = _groups(held, group)
    if groups:
        _seen[groups[0]] = groups[1:]
    elif len(_seen) == 1:
        ((first, replicas),) = _seen.items()
        groups = [first, *replicas]
    tensors = [tensor for tensor in (*held, *others) if isinstance(tensor, Tensor)]
    device = tensors[0].device if tensors and groups else torch.device("meta")
    with _torch_private.outside_selective_checkpoint(), Agreement(groups, device) as agreement:
        return function(agreement)


def agreeing(*arguments: Any) -> Any:
    """Call a function with the agreement that follows from its arguments, before they are checked.

    Whatever raises in it, the other ranks get an error too. No graph can hold it, since the host
    waits for the ranks' counts. Even if this frame runs eagerly, Dynamo may be waiting to compile
    the next. As a decorator, `disable` would import Dynamo with us.
    """
    return torch.compiler.disable(_agreeing)(*arguments)

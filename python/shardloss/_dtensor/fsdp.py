"""Heads beside FSDP2: `data_parallel` on a weight as FSDP2 leaves it, and DTensor inputs."""

import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from shardloss import _torch_private
from shardloss._buffer.options import Options
from shardloss._buffer.plan import chunk_span
from shardloss._checks.agreement import Agreement
from shardloss._dtensor.guard import admitted
from shardloss._dtensor.placement import WeightOnMesh, axes_sharding
from shardloss._dtensor.plain import Group, is_dtensor
from shardloss._head.data_parallel import DataRanks
from shardloss._loss.autograd import linear_map, nodes_behind
from shardloss._loss.call import Call

# Each parameter's shard behind the nodes of `_summed_over`, for as long as some graph uses it.
_in_use = weakref.WeakValueDictionary[Hashable, Tensor]()


def _behind_nodes(shard: Tensor, replicas: Sequence[ProcessGroup]) -> Any:
    *others, last = replicas
    works: list[Any] = []

    def start(grad: Tensor) -> Tensor:
        grad = grad.contiguous()
        for group in others:
            dist.all_reduce(grad, group=group)
        works.append(dist.all_reduce(grad, group=last, async_op=True))
        return grad

    def wait(grad: Tensor) -> Tensor:
        while works:
            works.pop().wait()
        return grad

    waiting = linear_map(shard, wait)
    _torch_private.set_priority(waiting.grad_fn, None)
    return linear_map(waiting, start)


def _summed_over(replicas: Sequence[ProcessGroup], parameter: Tensor, shard: Tensor) -> Tensor:
    """Return `parameter`'s local `shard`, with a gradient that is summed over HSDP's replicas.

    FSDP never sees this gradient, so two autograd nodes add it up. The first starts an all-reduce
    once every use of the parameter has contributed. The second waits for it, after all other nodes.
    """
    if not (torch.is_grad_enabled() and shard.requires_grad):
        return shard
    # A graph keeps a leaf alive, but any other tensor's address may be reused before it ends.
    key = parameter.grad_fn or _torch_private.identity(parameter), parameter.output_nr
    if (shared := _in_use.get(key)) is None or not shared.is_set_to(shard):
        shared = _in_use[key] = _behind_nodes(shard, replicas)
    use: Any = shared.view_as(shared)
    use.grad_fn.metadata["shardloss"] = shared  # keeps it alive
    # Replicas must start their collectives in one order, whichever of them kept an older graph.
    _torch_private.set_priority(shared.grad_fn, use.grad_fn)
    return use  # type: ignore[no-any-return]


def _group(mesh: DeviceMesh, axes: list[int]) -> ProcessGroup:
    if len(axes) == 1:
        return mesh.get_group(axes[0])
    if math.prod(map(mesh.size, axes)) == dist.get_world_size():
        return cast(ProcessGroup, dist.group.WORLD)
    names = cast(tuple[str, ...], mesh.mesh_dim_names)  # FSDP needs them under tensor parallelism
    # The first call makes the group, and the root mesh keeps it.
    return mesh[tuple(names[i] for i in axes)]._flatten().get_group()


def groups_of(parameter: DTensor) -> list[ProcessGroup]:
    """Return the group that shards a parameter, and then those that replicate it."""
    mesh = parameter.device_mesh
    placements = parameter.placements
    axes = [i for i, p in enumerate(placements) if not p.is_replicate()] or [0]
    others = [i for i in range(mesh.ndim) if i not in axes and mesh.size(i) > 1]
    return [_group(mesh, axes), *map(mesh.get_group, others)]


def _averaged_parameters(ranks: set[int]) -> set[int]:
    """Return the ids of the gathered parameters whose gradients FSDP averages over these ranks."""
    found = set()
    for reference in list(_module_state_mapping.values()):
        state = reference()
        # Newer releases of torch give a unit several groups of parameters.
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, groups or [getattr(state, "_fsdp_param_group", None)]):
            mesh = group.mesh_info.mesh
            averages = group.gradient_divide_factor in (None, mesh.size())
            if averages and len(ranks.intersection(mesh.mesh.flatten().tolist())) > 1:
                trained = (x for x in group.fsdp_params if x.sharded_param.requires_grad)
                found |= {id(x._unsharded_param) for x in trained if hasattr(x, "_unsharded_param")}
    return found


def refuse_averaged_body(input: Tensor) -> None:
    """Refuse tokens that are sharded over the ranks of an FSDP unit that has produced them.

    The loss is then over all ranks' tokens, so each rank's gradient is a share that must be added.
    """
    if torch.compiler.is_compiling() or not isinstance(input, DTensor):
        return
    if input.grad_fn is None or not torch.is_grad_enabled():
        return
    mesh = input.device_mesh
    averaged: set[int] = set()
    for axis, placement in enumerate(input.placements):
        if getattr(placement, "dim", input.dim()) < input.dim() - 1:
            averaged |= _averaged_parameters({*dist.get_process_group_ranks(mesh.get_group(axis))})
    leaves = (getattr(node, "variable", None) for node in nodes_behind(input.grad_fn))
    if averaged and not averaged.isdisjoint(map(id, leaves)):
        raise ValueError(
            "input is a DTensor whose tokens are sharded over the ranks of the FSDP unit that "
            "produced it. FSDP would average their shares of one loss, and the gradients would "
            "be too small by the number of ranks. Pass input.to_local() with "
            "data_parallel='mean', or call set_gradient_divide_factor(1.0) on the FSDP units"
        )


class FsdpWeight(WeightOnMesh):
    """Under tensor parallelism, FSDP cuts each tensor-parallel shard again, as a strided shard."""

    def __init__(
        self, weight: DTensor, options: Options, group: Group, agreement: Agreement
    ) -> None:
        mesh = weight.device_mesh
        self.placements = placements = weight.placements
        axes = axes_sharding(weight, 0)
        strided = [i for i in axes if type(placements[i]) is not Shard]
        data = strided or axes[:1]
        tensor = [i for i in axes if i not in data and (strided or mesh.size(i) == 1)]
        others = (p for i, p in enumerate(placements) if i not in data + tensor)
        if not axes or not all(placement.is_replicate() for placement in others):
            raise ValueError(
                "with data_parallel, linear_weight must be sharded on its rows as fully_shard does "
                f"it, and otherwise replicated, got placements {placements}"
            )
        super().__init__(options, group, mesh, axes[0] if len(axes) == 1 else None, len(weight))
        if self.class_axis is None:
            rows = range(len(weight))
            for axis in (*tensor, *data):
                span = chunk_span(len(rows), mesh.get_local_rank(axis), mesh.size(axis))
                rows = range(rows.start + span.start, rows.start + span.stop)
            self.options = self.options._replace(vocab_start=rows.start)
        batches = mesh.size() // math.prod(map(mesh.size, tensor))
        self.group, *self.replicas = agreement.groups
        self.ranks = DataRanks(
            agreement,
            tokens=_group(mesh, data),
            tensor=_group(mesh, tensor) if tensor else None,
            scale=1 / batches if options.data_parallel == "mean" else 1.0,
        )

    def with_teacher(self, call: Call, classes: int) -> Call:
        if self.class_axis is None and classes != self.vocab_size:
            raise ValueError(
                f"teacher_weight has {classes} rows and linear_weight {self.vocab_size}. Where "
                "several mesh dimensions shard them, pad both alike"
            )
        return super().with_teacher(call, classes)

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        if is_dtensor(tensor):
            raise TypeError(
                f"with data_parallel, {name} must be a plain tensor of this rank's own, got a "
                "DTensor. Pass its to_local(), or leave data_parallel out"
            )
        return tensor

    def per_class(self, name: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            of_grad = tuple(Partial() if p.is_replicate() else p for p in self.placements)
            return self.local(name, tensor, self.placements, of_grad)
        shard = self.local(name, admitted(tensor), self.placements)
        return _summed_over(self.replicas, tensor, shard) if self.replicas else shard

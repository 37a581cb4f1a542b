"""An output head and an embedding whose weights may be DTensors sharded by vocabulary."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import shardloss
from shardloss._dtensor.guard import guard
from shardloss.integrations._operands import plain
from shardloss.integrations._patch import Patch


def local_rows(whole: Tensor, mesh: DeviceMesh) -> DTensor:
    """Shard a tensor that every rank has. Each keeps its rows, and nothing is sent."""
    placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0)]
    return distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None).clone()  # type: ignore[return-value]


def _with_moved_mesh(tensor: Tensor) -> Tensor:
    """Put a DTensor's mesh on its shard's device, since `Module.to` moves only the shard."""
    if not isinstance(tensor, DTensor) or tensor.is_cpu or tensor.is_meta:
        return tensor
    mesh = tensor.device_mesh
    if mesh.device_type != "cpu" or mesh.ndim > 1:
        return tensor
    mesh = DeviceMesh.from_group(
        mesh.get_group(), tensor.device.type, mesh_dim_names=mesh.mesh_dim_names
    )
    return DTensor.from_local(
        tensor.to_local(), mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )


class ShardedRows(nn.Module):
    """Moves, loads whole state dicts and pickles as the unsharded module does."""

    data_parallel: str | None = None  # as in the head's functions, if the ranks' tokens differ
    unpickled = False

    def shards(self) -> dict[str, Any]:
        return {name: held for name, held in self._parameters.items() if isinstance(held, DTensor)}

    def guard_parameters(self) -> None:
        if self.data_parallel:
            for shard in self.shards().values():
                guard(shard)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        super()._apply(lambda tensor: _with_moved_mesh(fn(tensor)), recurse)
        self.guard_parameters()
        return self

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name, shard in self.shards().items():
            given = state.get(prefix + name)
            if given is None or isinstance(given, DTensor) or given.shape != shard.shape:
                continue
            if shard.device_mesh.ndim == 1 or self.data_parallel:  # or FSDP has cut it again
                state[prefix + name] = local_rows(given, shard.device_mesh)
        super()._load_from_state_dict(state, prefix, *args)
        self.guard_parameters()

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced = super().__reduce_ex__(protocol)
        if "_is_mixed" in vars(type(self)):  # pickle cannot find such a class by its name
            return _new_mixed, type(self).__bases__, *reduced[2:]
        return reduced

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.unpickled = True
        self.guard_parameters()


class ShardedHead(ShardedRows, nn.Linear):
    """Gives whole logits on every rank: from its shard alone, each would generate other tokens."""

    def forward(self, input: Tensor) -> Tensor:
        # The weight is whole while the model generates.
        mode = self.data_parallel if self.shards() else None
        return shardloss.linear(plain(input), self.weight, self.bias, data_parallel=mode)


class ShardedEmbedding(ShardedRows, nn.Embedding):
    """Looks ids up in the weight of the head to which it is tied."""

    param_dtype: torch.dtype | None = None  # what FSDP would cast the weight to, if it had it
    known_rows: dict[int, Tensor] | None = None  # those that one rank may ask for alone

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.param_dtype in (None, self.weight.dtype):
            return super().__call__(*args, **kwargs)
        # A subclass rounds its scale to the weight's dtype.
        stand_in = torch.empty(0, dtype=self.param_dtype, device=self.weight.device)
        with Patch().set(self, "weight", stand_in):
            return super().__call__(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.shards().get("weight")
        if weight is None:
            return super().forward(input)
        if self.known_rows and input.dim() == 0 and (id := int(input)) in self.known_rows:
            return self.known_rows[id]
        return shardloss.embedding(
            input, weight, padding_idx=self.padding_idx, data_parallel=self.data_parallel
        ).to(self.weight.dtype)


@functools.cache
def _mixed(kind: type, base: type) -> type:
    if issubclass(base, kind):
        return base
    return type(kind.__name__, (kind, base), {"_is_mixed": True})


def _new_mixed(kind: type, base: type) -> object:
    return object.__new__(_mixed(kind, base))


def mix_in(module: Any, base: type) -> None:
    """Put `base` under the module's own class, whose `forward` may scale the result."""
    if not isinstance(module, base):
        module.__class__ = _mixed(module.__class__, base)

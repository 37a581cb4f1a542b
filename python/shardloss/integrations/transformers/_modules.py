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
from shardloss.integrations._patch import Patch


def local_rows(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    """Every rank has loaded the same values, so each keeps its rows and nothing is sent."""
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    return distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None).clone()


def plain(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    whole = tensor.full_tensor()
    # Models change these in place, which autograd forbids for the view that DTensor returns.
    return whole.clone() if whole.requires_grad else whole


def plain_results(results: Any) -> list[Tensor]:
    """Return the tensors in what one of shardloss's functions has returned."""
    results = [results] if isinstance(results, Tensor) else results
    return [plain(each) for each in results if each is not None]


def _on_own_mesh(tensor: Tensor) -> Tensor:
    """`Module.to` moves a DTensor's shard, but not its mesh."""
    if not isinstance(tensor, DTensor) or tensor.device_mesh.ndim > 1:
        return tensor
    mesh, device = tensor.device_mesh, tensor.device.type
    if mesh.device_type != "cpu" or device in ("cpu", "meta"):
        return tensor
    mesh = DeviceMesh.from_group(mesh.get_group(), device, mesh_dim_names=mesh.mesh_dim_names)
    return DTensor.from_local(
        tensor.to_local(), mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )


class _ShardedRows(nn.Module):
    """Moves, loads whole state dicts and pickles as the unsharded module does."""

    unpickled = False
    data_parallel: str | None = None  # as in the head's functions, if the ranks' tokens differ
    _mixed: tuple[type, type] | None = None

    def guard_parameters(self) -> None:
        for each in self._parameters.values():
            if self.data_parallel and isinstance(each, DTensor):
                guard(each)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(lambda tensor: _on_own_mesh(fn(tensor)), recurse)
        self.guard_parameters()
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, own in self._parameters.items():
            if not isinstance(own, DTensor):
                continue
            if own.device_mesh.ndim > 1 and not self.data_parallel:  # FSDP has cut it again
                continue
            given: Any = state.get(prefix + name)
            whole = isinstance(given, Tensor) and not isinstance(given, DTensor)
            if whole and given.shape == own.shape:
                state[prefix + name] = local_rows(given, own.device_mesh)
        super()._load_from_state_dict(state, prefix, *args)
        self.guard_parameters()

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced = super().__reduce_ex__(protocol)
        if vars(type(self)).get("_mixed") is None:
            return reduced
        return _new_mixed, self._mixed, *reduced[2:]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.unpickled = True
        self.guard_parameters()


class ShardedHead(_ShardedRows, nn.Linear):
    """Gives whole logits on every rank: from its shard alone, each would generate other tokens."""

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(self.weight, DTensor):  # as while it generates
            bias = self.bias if self.bias is None else self.bias.to(input.dtype)
            return nn.functional.linear(input, self.weight.to(input.dtype), bias)
        if self.data_parallel:
            return shardloss.linear(input, self.weight, self.bias, data_parallel=self.data_parallel)
        mesh = self.weight.device_mesh
        if not isinstance(input, DTensor):
            input = DTensor.from_local(input, mesh, [Replicate()] * mesh.ndim, run_check=False)
        return plain(super().forward(input))


class ShardedEmbedding(_ShardedRows, nn.Embedding):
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
        weight, dtype = self._parameters.get("weight"), self.weight.dtype
        if not isinstance(weight, DTensor):
            return super().forward(input)
        if self.known_rows and input.dim() == 0 and (id := int(input)) in self.known_rows:
            return self.known_rows[id].to(dtype)
        return shardloss.embedding(
            input, weight, padding_idx=self.padding_idx, data_parallel=self.data_parallel
        ).to(dtype)


@functools.cache
def _mixed(kind: type, base: type) -> type:
    if issubclass(base, kind):
        return base
    return type(kind.__name__, (kind, base), {"_mixed": (kind, base)})


def _new_mixed(kind: type, base: type) -> object:
    return object.__new__(_mixed(kind, base))


def mix_in(module: Any, base: type) -> None:
    """Puts `base` under the module's own class, whose `forward` may scale the result."""
    if not isinstance(module, base):
        module.__class__ = _mixed(module.__class__, base)

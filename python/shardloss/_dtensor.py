"""DTensor placements: which mesh dimension holds the classes, and where results go."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardloss import _torch_private
from shardloss._frame import Frame
from shardloss._sharding import Sharding

_REPLICATE, _PARTIAL = Replicate(), Partial()


def _sharded_dim(placement: Placement, ndim: int) -> int | None:
    # Strided shards, which flattening a sharded batch gives, have a `dim` but are no `Shard`.
    dim = getattr(placement, "dim", None)
    return None if dim is None else dim % ndim


def axes_sharding(placements: Sequence[Placement], ndim: int, dim: int) -> list[int]:
    """The mesh dimensions over which dimension `dim` of a tensor is split."""
    return [i for i, p in enumerate(placements) if ndim and _sharded_dim(p, ndim) == dim % ndim]


def _class_axis(name: str, placements: Sequence[Placement], ndim: int, dim: int) -> int | None:
    found = axes_sharding(placements, ndim, dim)
    if len(found) > 1 or (found and not isinstance(placements[found[0]], Shard)):
        raise ValueError(
            f"{name} must have its classes (dimension {dim}) in a plain Shard on one mesh "
            f"dimension, got placements {placements}"
        )
    return found[0] if found else None


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for i in range(len(shape) - 1, 0, -1):
        strides[i - 1] = strides[i] * shape[i]
    return tuple(strides)


def _is_eager_without_grad(local: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or torch.is_grad_enabled()) and type(local) is Tensor


def localize(
    name: str,
    tensor: Tensor,
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    grad_placements: tuple[Placement, ...] | None = None,
) -> Tensor:
    """This rank's part of `tensor` under `placements`. A plain tensor counts as replicated."""
    if not isinstance(tensor, DTensor):
        if all(p.is_replicate() for p in placements + (grad_placements or ())):
            return tensor
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    elif tensor.device_mesh is not mesh and tensor.device_mesh != mesh:
        raise ValueError(f"{name} is on the mesh {tensor.device_mesh}, but must be on {mesh}")
    if tensor.placements != placements:
        tensor = tensor.redistribute(mesh, placements)
    return tensor.to_local(grad_placements=grad_placements)


class MeshFrame(Frame):
    """Tokens laid out over a mesh, with the classes on mesh dimension `class_axis`, if any."""

    def __init__(
        self,
        mesh: DeviceMesh,
        class_axis: int | None,
        vocab_size: int,
        token_shape: tuple[int, ...],
        token_placements: tuple[Placement, ...],
        output: str,
    ) -> None:
        self.mesh, self.token_shape, self.token_placements = mesh, token_shape, token_placements
        self.replicated: tuple[Placement, ...] = (_REPLICATE,) * len(token_placements)
        self.summed = tuple(p if p.is_replicate() else _PARTIAL for p in token_placements)
        self.reduced_placements = self.summed if output == "sum" else self.replicated
        group = None if class_axis is None else mesh.get_group(class_axis)
        batch_groups = tuple(
            mesh.get_group(axis)
            for axis, placement in enumerate(token_placements)
            if output == "mean" and not placement.is_replicate()
        )
        super().__init__(Sharding(group, vocab_size, None, batch_groups))

    def per_token(self, name: str, tensor: Tensor) -> Tensor:
        return localize(name, tensor, self.mesh, self.token_placements)

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        return localize(name, tensor, self.mesh, self.replicated)

    def result(self, local: Tensor, reduced: bool) -> Tensor:
        if self.result_dtype is not None:
            local = local.to(dtype=self.result_dtype)
        if reduced:
            return self._wrap(local, self.reduced_placements, (), ())
        shape = self.token_shape
        return self._wrap(local, self.token_placements, shape, _contiguous_strides(shape))

    def _wrap(
        self, local: Tensor, placements: tuple[Placement, ...], shape: Any, stride: tuple[int, ...]
    ) -> Tensor:
        if _is_eager_without_grad(local):
            return _torch_private.dtensor_of(local, self.mesh, placements, shape, stride)
        return DTensor.from_local(
            local, self.mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride
        )

    def upstream(self, grad: Tensor, reduced: bool) -> Tensor:
        return self.whole("gradient", grad) if reduced else self.per_token("gradient", grad)


class LogitsFrame(MeshFrame):
    def __init__(
        self,
        mesh: DeviceMesh,
        placements: tuple[Placement, ...],
        shape: torch.Size,
        class_dim: int,
        output: str,
    ) -> None:
        ndim = len(shape)
        self.class_dim = class_dim = class_dim % ndim
        self.class_axis = _class_axis("logits", placements, ndim, class_dim)
        self.placements, self.shape = placements, shape
        token_placements: list[Placement] = []
        for placement in placements:
            dim = _sharded_dim(placement, ndim)
            if dim is None and not placement.is_replicate():
                raise ValueError(
                    f"logits must be sharded or replicated on every mesh dimension, got placements "
                    f"{placements}. Redistribute them first"
                )
            if dim is None or dim == class_dim:
                token_placements.append(_REPLICATE)
            else:
                token_placements.append(
                    placement if dim < class_dim else _moved(placement, dim - 1)
                )
        super().__init__(
            mesh,
            self.class_axis,
            shape[class_dim],
            (*shape[:class_dim], *shape[class_dim + 1 :]),
            tuple(token_placements),
            output,
        )

    def local(self, logits: Tensor) -> Tensor:
        local = localize("the tensor", logits, self.mesh, self.placements)
        return local if self.class_dim == local.dim() - 1 else local.movedim(self.class_dim, -1)

    def peek(self, logits: Tensor) -> Tensor:
        return _torch_private.local_of(logits)

    def like_logits(self, local: Tensor, stride: tuple[int, ...] | None) -> Tensor:
        if self.class_dim != local.dim() - 1:
            local = local.movedim(-1, self.class_dim)
        if stride is None or local.is_contiguous():
            local, stride = local.contiguous(), _contiguous_strides(self.shape)
        return self._wrap(local, self.placements, self.shape, stride)

    def class_weights(self, weight: Tensor) -> Tensor:
        """The entries of `weight` for this rank's classes."""
        placements = [
            Shard(0) if i == self.class_axis else p for i, p in enumerate(self.replicated)
        ]
        return localize("weight", weight, self.mesh, tuple(placements))


@lru_cache(maxsize=128)
def _cached_frame(mesh_identity: int, *arguments: Any) -> LogitsFrame:
    """The identity tells apart equal meshes, which may belong to different process groups."""
    return LogitsFrame(*arguments)


def logits_frame(logits: Any, class_dim: int, output: str) -> LogitsFrame:
    arguments = logits.device_mesh, logits.placements, logits.shape, class_dim, output
    if torch.compiler.is_compiling() or type(_torch_private.local_of(logits)) is not Tensor:
        return LogitsFrame(*arguments)
    frame = LogitsFrame.__new__(LogitsFrame)  # a copy, because the context adjusts it
    vars(frame).update(vars(_cached_frame(id(arguments[0]), *arguments)))
    return frame


def _moved(placement: Placement, dim: int) -> Placement:
    if isinstance(placement, Shard):
        return Shard(dim)
    return type(placement)(dim, split_factor=cast(Any, placement).split_factor)  # type: ignore[call-arg]


class HeadFrame(MeshFrame):
    """A linear head whose weight has the classes in its rows."""

    def __init__(self, input: Tensor, weight: Tensor, output: str, reduce_input_grad: bool) -> None:
        mesh = cast(DTensor, weight if isinstance(weight, DTensor) else input).device_mesh
        axis = None
        if isinstance(weight, DTensor):
            axis = _class_axis("linear_weight", weight.placements, 2, 0)
        self.class_axis = axis
        given = input.placements if isinstance(input, DTensor) else (Replicate(),) * mesh.ndim
        # Tokens stay where they are, except along the classes' mesh dimension: there they meet.
        token_placements = tuple(
            Replicate()
            if i == axis or _sharded_dim(p, input.dim()) in (None, input.dim() - 1)
            else p
            for i, p in enumerate(given)
        )
        super().__init__(
            mesh, axis, weight.shape[0], tuple(input.shape[:-1]), token_placements, output
        )
        # A gathered input's gradient stays partial here; autograd then reduce-scatters it.
        gathered = axis is not None and _sharded_dim(given[axis], input.dim()) is not None
        self.reduce_input_grad = not gathered and (
            reduce_input_grad or not isinstance(input, DTensor)
        )

    def _on_class_axis(
        self, placements: tuple[Placement, ...], placement: Placement
    ) -> tuple[Placement, ...]:
        return tuple(placement if i == self.class_axis else p for i, p in enumerate(placements))

    def local_input(self, input: Tensor) -> Tensor:
        grad = Replicate() if self.reduce_input_grad else Partial()
        grad_placements = self._on_class_axis(self.token_placements, grad)
        return localize("input", input, self.mesh, self.token_placements, grad_placements)

    def local_parameter(self, name: str, parameter: Tensor) -> Tensor:
        placements = self._on_class_axis(self.replicated, Shard(0))
        return localize(
            name, parameter, self.mesh, placements, self._on_class_axis(self.summed, Shard(0))
        )

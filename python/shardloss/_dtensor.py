"""DTensor placements: which mesh dimension holds the classes, and where results go."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardloss._frame import Frame
from shardloss._sharding import make_sharding


def _sharded_dim(placement: Placement, ndim: int) -> int | None:
    # Strided shards, which flattening a sharded batch gives, have a `dim` but are no `Shard`.
    dim = getattr(placement, "dim", None)
    return None if dim is None else dim % ndim


def mesh_dims_sharding(tensor: Tensor, dim: int) -> list[int]:
    """The mesh dimensions over which dimension `dim` of a DTensor is split."""
    ndim = tensor.dim()
    placements = cast(DTensor, tensor).placements
    return [i for i, p in enumerate(placements) if ndim and _sharded_dim(p, ndim) == dim % ndim]


def class_mesh_dim(name: str, tensor: Tensor, dim: int) -> int | None:
    found = mesh_dims_sharding(tensor, dim)
    placements = cast(DTensor, tensor).placements
    if len(found) > 1 or (found and type(placements[found[0]]) is not Shard):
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


def localize(
    name: str,
    tensor: Tensor,
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    grad_placements: tuple[Placement, ...] | None = None,
) -> Tensor:
    """This rank's part of `tensor` under `placements`. A plain tensor counts as replicated."""
    if not isinstance(tensor, DTensor):
        if all(p.is_replicate() for p in (*placements, *(grad_placements or ()))):
            return tensor
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    elif tensor.device_mesh != mesh:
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
        self.batch_axes = [i for i, p in enumerate(token_placements) if not p.is_replicate()]
        self.replicated: tuple[Placement, ...] = (Replicate(),) * mesh.ndim
        self.summed = tuple(p if p.is_replicate() else Partial() for p in token_placements)
        self.reduced_placements = self.summed if output == "sum" else self.replicated
        group = None if class_axis is None else mesh.get_group(class_axis)
        sharding = make_sharding(group, vocab_size, None)
        if output == "mean" and self.batch_axes:
            groups = tuple(mesh.get_group(axis) for axis in self.batch_axes)
            sharding = type(sharding)(sharding.group, sharding.vocab_size, None, groups)
        super().__init__(sharding)

    def per_token(self, name: str, tensor: Tensor) -> Tensor:
        return localize(name, tensor, self.mesh, self.token_placements)

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        return localize(name, tensor, self.mesh, self.replicated)

    def result(self, local: Tensor, reduced: bool) -> Tensor:
        if self.result_dtype is not None:
            local = local.to(self.result_dtype)
        if reduced or not self.token_shape:
            return DTensor.from_local(local, self.mesh, self.reduced_placements, run_check=False)
        return DTensor.from_local(
            local,
            self.mesh,
            self.token_placements,
            run_check=False,
            shape=cast(Any, self.token_shape),
            stride=_contiguous_strides(self.token_shape),
        )

    def upstream(self, grad: Tensor, reduced: bool) -> Tensor:
        return self.whole("gradient", grad) if reduced else self.per_token("gradient", grad)


class LogitsFrame(MeshFrame):
    def __init__(self, logits: Tensor, class_dim: int, output: str) -> None:
        ndim, shape, placements = logits.dim(), logits.shape, cast(DTensor, logits).placements
        self.class_dim = class_dim = class_dim % ndim
        self.class_axis = class_mesh_dim("logits", logits, class_dim)
        self.placements = placements
        token_placements: list[Placement] = []
        for placement in placements:
            dim = _sharded_dim(placement, ndim)
            if dim is None and not placement.is_replicate():
                raise ValueError(
                    f"logits must be sharded or replicated on every mesh dimension, got placements "
                    f"{placements}. Redistribute them first"
                )
            if dim is None or dim == class_dim:
                token_placements.append(Replicate())
            else:
                token_placements.append(
                    placement if dim < class_dim else _moved(placement, dim - 1)
                )
        super().__init__(
            cast(DTensor, logits).device_mesh,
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
        with torch.no_grad():
            return cast(DTensor, logits).to_local()

    def like_logits(self, local: Tensor, logits: Tensor) -> Tensor:
        if self.class_dim != local.dim() - 1:
            local = local.movedim(-1, self.class_dim)
        stride = _contiguous_strides(logits.shape) if local.is_contiguous() else logits.stride()
        return DTensor.from_local(
            local, self.mesh, self.placements, run_check=False, shape=logits.shape, stride=stride
        )

    def class_weights(self, weight: Tensor) -> Tensor:
        """The entries of `weight` for this rank's classes."""
        placements = [
            Shard(0) if i == self.class_axis else p for i, p in enumerate(self.replicated)
        ]
        return localize("weight", weight, self.mesh, tuple(placements))


def _moved(placement: Placement, dim: int) -> Placement:
    if type(placement) is Shard:
        return Shard(dim)
    return type(placement)(dim, split_factor=cast(Any, placement).split_factor)  # type: ignore[call-arg]


class HeadFrame(MeshFrame):
    """A linear head whose weight has the classes in its rows."""

    def __init__(self, input: Tensor, weight: Tensor, output: str, reduce_input_grad: bool) -> None:
        mesh = cast(DTensor, weight if isinstance(weight, DTensor) else input).device_mesh
        axis = class_mesh_dim("linear_weight", weight, 0) if isinstance(weight, DTensor) else None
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

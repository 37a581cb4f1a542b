"""DTensor placements: which mesh dimension holds the classes, and where results go.

A layout is made for one call. None is cached, for it holds the mesh.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardloss._buffer.options import Options
from shardloss._buffer.tensors import Results
from shardloss._dtensor.plain import Group, Layout
from shardloss._loss import ops
from shardloss._loss.call import Call

Placements = tuple[Placement, ...]
_REPLICATE = Replicate()
_PARTIAL = Partial()
_UNDER_FSDP = (
    ". FSDP leaves a tensor-parallel weight so outside the forward pass of its own unit. Call "
    "shardloss inside that forward pass, or pass data_parallel to leave the weight sharded"
)


def _sharded_dim(placement: Placement, ndim: int) -> int | None:
    # Strided shards, which flattening a sharded batch gives, have a `dim` but are no `Shard`.
    dim = getattr(placement, "dim", None)
    return None if dim is None else dim % ndim


def axes_sharding(tensor: DTensor, dim: int) -> list[int]:
    """Return the mesh dimensions over which dimension `dim` of a tensor is split."""
    ndim = tensor.dim()
    placements = tensor.placements
    return [i for i, p in enumerate(placements) if ndim and _sharded_dim(p, ndim) == dim % ndim]


def _class_axis(name: str, tensor: DTensor, dim: int) -> int | None:
    found = axes_sharding(tensor, dim)
    if len(found) > 1 or (found and not isinstance(tensor.placements[found[0]], Shard)):
        raise ValueError(
            f"{name} must have its classes (dimension {dim}) in a plain Shard on one mesh "
            f"dimension, got placements {tensor.placements}"
            + _UNDER_FSDP
            * (name == "linear_weight")
        )
    return found[0] if found else None


def _from_local(
    local: Tensor,
    mesh: DeviceMesh,
    placements: Placements,
    shape: Sequence[int],
    order: Sequence[int] = (),
) -> DTensor:
    """Return a DTensor whose dimensions lie in this `order`, or else in the local tensor's."""
    order = order or (range(len(shape)) if local.is_contiguous() else local.dim_order())
    strides = [1] * len(shape)
    step = 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * shape[dim]
    return DTensor.from_local(
        local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=tuple(strides)
    )


class _LocalShard(torch.autograd.Function):
    """`to_local`, whose gradient lies like the tensor on every rank.

    Otherwise autograd would copy a leaf's gradient, and torch 2.11 gathers uneven shards for that.
    """

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> Tensor:
        ctx.is_view = True
        ctx.order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
        ctx.like = tensor.device_mesh, tensor.placements, tensor.shape, ctx.order
        return tensor.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> DTensor:
        strides = [grad.stride(dim) for dim in ctx.order if grad.shape[dim] > 1]
        if strides != sorted(strides, reverse=True):
            like = torch.empty_permuted(grad.shape, ctx.order, dtype=grad.dtype, device=grad.device)
            grad = like.copy_(grad)
        return _from_local(grad, *ctx.like)


class WeightOnMesh(Layout):
    """A DTensor with `vocab_size` classes on mesh dimension `class_axis`, beside plain tokens."""

    def __init__(
        self,
        options: Options,
        group: Group,
        mesh: DeviceMesh,
        class_axis: int | None,
        vocab_size: int,
    ) -> None:
        if group is not None or (options.vocab_size, options.teacher_vocab_size) != (None, None):
            raise ValueError(
                "a DTensor carries its own group and sizes: leave out group, vocab_size, "
                "vocab_start and teacher_vocab_size"
            )
        group = None if class_axis is None else mesh.get_group(class_axis)
        super().__init__(options._replace(vocab_size=vocab_size), group)
        self.mesh = mesh
        self.class_axis = class_axis
        self.vocab_size = vocab_size
        self.replicated: Placements = (_REPLICATE,) * mesh.ndim
        self.summed: Placements = self.replicated  # the placements of a sum over the tokens

    def with_teacher(self, call: Call, classes: int) -> Call:
        world = call.world()
        if world == 1 or -classes // world == -self.vocab_size // world:
            return call
        return call._replace(options=call.options._replace(teacher_vocab_size=classes))

    def on_class_axis(self, placements: Placements, placement: Placement) -> Placements:
        return tuple(placement if i == self.class_axis else p for i, p in enumerate(placements))

    def placed(self, name: str, tensor: Tensor, placements: Placements) -> DTensor:
        """Return `tensor` under these placements. A plain tensor counts as replicated."""
        mesh = self.mesh
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, self.replicated, run_check=False)
        elif tensor.device_mesh is not mesh and tensor.device_mesh != mesh:
            raise ValueError(f"{name} is on the mesh {tensor.device_mesh}, but must be on {mesh}")
        if not torch.compiler.is_dynamo_compiling():
            self.wrappers.append(tensor)
        return tensor if tensor.placements == placements else tensor.redistribute(mesh, placements)

    def local(
        self, name: str, tensor: Tensor, placements: Placements, of_grad: Placements | None = None
    ) -> Tensor:
        is_whole = placements == self.replicated and of_grad in (None, placements)
        if is_whole and not isinstance(tensor, DTensor):
            return tensor
        return self.placed(name, tensor, placements).to_local(grad_placements=of_grad)

    def per_class(self, name: str, tensor: Tensor) -> Tensor:
        rows = self.on_class_axis(self.replicated, Shard(0))
        return self.local(name, tensor, rows, self.on_class_axis(self.summed, Shard(0)))


def of_rows(weight: DTensor, options: Options, group: Group) -> WeightOnMesh:
    """Return the layout of an embedding's or a linear layer's weight under tensor parallelism."""
    axis = _class_axis("weight", weight, 0)
    if not all(p.is_replicate() for i, p in enumerate(weight.placements) if i != axis):
        raise ValueError(
            f"weight must be sharded on its rows and otherwise replicated, got placements "
            f"{weight.placements}"
        )
    return WeightOnMesh(options, group, weight.device_mesh, axis, len(weight))


class TokensOnMesh(WeightOnMesh):
    """Tokens that are laid out over the mesh too, so that the results are DTensors."""

    def place_tokens(self, shape: Sequence[int], placements: Placements) -> None:
        self.token_shape = tuple(shape)
        self.token_placements = placements
        self.summed = tuple([p if p.is_replicate() else _PARTIAL for p in placements])
        split = (i for i, p in enumerate(placements) if not p.is_replicate())
        self.token_axes = [axis for axis in split if self.mesh.size(axis) > 1]
        if self.options.reduction == "mean":
            self.batch_groups = tuple([self.mesh.get_group(axis) for axis in self.token_axes])

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        return self.local(name, tensor, self.replicated)

    def per_token(self, name: str, tensor: Tensor) -> Tensor:
        return self.local(name, tensor, self.token_placements)

    def ragged(self, name: str, tensor: Tensor) -> Tensor:
        if self.token_axes:
            raise ValueError(
                "support_offsets cannot be combined with a DTensor whose tokens are sharded. Pad "
                "the sets to [..., K], or pass this rank's part of each tensor and the group"
            )
        return self.whole(name, tensor)

    def result(self, local: Tensor) -> Tensor:
        local = local.to(self.result_dtype or local.dtype)
        if self.options.reduction == "none":
            shape = *self.token_shape, *local.shape[len(self.token_shape) :]
            return _from_local(local, self.mesh, self.token_placements, shape)
        placements = self.summed if self.options.reduction == "sum" else self.replicated
        return _from_local(local, self.mesh, placements, ())

    def wrap(self, results: Results) -> Results:
        total = results.total
        total = None if total is None else _from_local(total, self.mesh, self.summed, ())
        return results._replace(total=None).map(self.result)._replace(total=total)


class LogitsOnMesh(TokensOnMesh):
    def __init__(self, logits: DTensor, class_dim: int, options: Options, group: Group) -> None:
        self.placements = logits.placements
        self.shape = logits.shape
        self.class_dim = class_dim = class_dim % logits.dim()
        of_tokens = tuple([self._of_tokens(placement) for placement in self.placements])
        axis = _class_axis("logits", logits, class_dim)
        super().__init__(options, group, logits.device_mesh, axis, self.shape[class_dim])
        self.place_tokens((*self.shape[:class_dim], *self.shape[class_dim + 1 :]), of_tokens)

    def _of_tokens(self, placement: Placement) -> Placement:
        dim = _sharded_dim(placement, len(self.shape))
        if dim is None and not placement.is_replicate():
            raise ValueError(
                f"logits must be sharded or replicated on every mesh dimension, got placements "
                f"{self.placements}. Redistribute them first"
            )
        if dim is None or dim == self.class_dim:
            return _REPLICATE
        if dim < self.class_dim:
            return placement
        if isinstance(placement, Shard):
            return Shard(dim - 1)
        return type(placement)(dim - 1, split_factor=cast(Any, placement).split_factor)  # type: ignore[call-arg]

    def activation(self, name: str, tensor: Tensor) -> Tensor:
        tensor = self.placed(name, tensor, self.placements)
        local: Tensor = tensor.to_local() if ops.records_autograd() else _LocalShard.apply(tensor)
        return local if self.class_dim == local.dim() - 1 else local.movedim(self.class_dim, -1)

    def like_logits(self, local: Tensor) -> Tensor:
        """Undo `activation`."""
        return _from_local(
            local.movedim(-1, self.class_dim), self.mesh, self.placements, self.shape
        )


class HeadOnMesh(TokensOnMesh):
    """A linear head whose input, or whose weight, or both are DTensors."""

    def __init__(self, input: Tensor, weight: Tensor, options: Options, group: Group) -> None:
        mesh = cast(DTensor, weight if isinstance(weight, DTensor) else input).device_mesh
        axis = _class_axis("linear_weight", weight, 0) if isinstance(weight, DTensor) else None
        given = input.placements if isinstance(input, DTensor) else (_REPLICATE,) * mesh.ndim
        ndim = input.dim()
        # A gathered input's gradient stays partial here; autograd then reduce-scatters it.
        is_gathered = axis is not None and _sharded_dim(given[axis], ndim) is not None
        reduces = (options.reduce_input_grad or not isinstance(input, DTensor)) and not is_gathered
        options = options._replace(reduce_input_grad=reduces, dtensor_reduces=not reduces)
        super().__init__(options, group, mesh, axis, weight.shape[0])
        # Tokens stay where they are, except along the classes' mesh dimension: there they meet.
        of_tokens = tuple(
            _REPLICATE if i == axis or _sharded_dim(p, ndim) in (None, ndim - 1) else p
            for i, p in enumerate(given)
        )
        self.place_tokens(input.shape[:-1], of_tokens)

    def activation(self, name: str, tensor: Tensor) -> Tensor:
        grad = _REPLICATE if self.options.reduce_input_grad else _PARTIAL
        of_grad = self.on_class_axis(self.token_placements, grad)
        return self.local(name, tensor, self.token_placements, of_grad)

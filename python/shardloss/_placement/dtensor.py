"""DTensor placements: which mesh dimension holds the classes, and where results go.

A sharding is made for one call. None is cached, for it holds the mesh.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardloss import _torch_private
from shardloss._contract.options import Options
from shardloss._contract.tensors import Targets
from shardloss._engine.call import Call
from shardloss._engine.ops import is_traced
from shardloss._placement.plain import Group, Placed

Placements = tuple[Placement, ...]
_REPLICATE, _PARTIAL = Replicate(), Partial()
_UNDER_FSDP = (
    ". FSDP leaves a tensor-parallel weight so outside the forward pass of its own unit. Call "
    "shardloss inside that forward pass, or pass data_parallel to leave the weight sharded"
)
_make_dtensor = _torch_private.dtensor_maker()


class ContextOptions(NamedTuple):
    """How `loss_parallel()` wants its calls served."""

    result_dtype: torch.dtype | None = None
    resume: Callable[[], AbstractContextManager[Any]] | None = None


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
            f"dimension, got placements {placements}" + _UNDER_FSDP * (name == "linear_weight")
        )
    return found[0] if found else None


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for i in range(len(shape) - 1, 0, -1):
        strides[i - 1] = strides[i] * shape[i]
    return tuple(strides)


def _needs_no_node(local: Tensor) -> bool:
    return not (torch.is_grad_enabled() or is_traced(local))


class OnMesh(Placed):
    """DTensors whose classes lie on mesh dimension `class_axis`, if on any."""

    is_local = False

    def __init__(self, mesh: DeviceMesh, class_axis: int | None, vocab_size: int) -> None:
        self.mesh, self.class_axis, self.vocab_size = mesh, class_axis, vocab_size
        self.replicated: Placements = (_REPLICATE,) * mesh.ndim
        self._given: list[Tensor] | None = []  # the caller's DTensors, until autograd saves them

    def _with_size(self, options: Options, group: Group) -> Options:
        sizes = options.vocab_size, options.distillation.teacher_vocab_size
        if group is not None or sizes != (None, None):
            raise ValueError(
                "a DTensor carries its own group and sizes: leave out group, vocab_size, "
                "vocab_start and teacher_vocab_size"
            )
        return options._replace(vocab_size=self.vocab_size)

    def teacher_vocab_size(self, options: Options, classes: int) -> int | None:
        world = 1 if self.class_axis is None else self.mesh.size(self.class_axis)
        return None if world == 1 or -classes // world == -self.vocab_size // world else classes

    def originals(self, saved: Sequence[Tensor | None]) -> Sequence[Tensor]:
        given, self._given = self._given or [], None
        in_use = [_torch_private.local_of(each) for each in saved if each is not None]
        if _torch_private.saved_tensor_hooks_active():
            return ()  # autograd then counts no changes, and the hooks would copy these as well
        return [
            each
            for each in given
            if not any(each is x for x in saved)
            and any(_torch_private.is_alias_of(_torch_private.local_of(each), x) for x in in_use)
        ]

    def _remember(self, tensor: Tensor) -> None:
        if self._given is not None and not torch.compiler.is_dynamo_compiling():
            self._given.append(tensor)

    def _localize(
        self, name: str, tensor: Tensor, placements: Placements, of_grad: Placements | None = None
    ) -> Tensor:
        """This rank's part of `tensor` under `placements`. A plain tensor counts as replicated."""
        mesh = self.mesh
        if not isinstance(tensor, DTensor):
            if placements == self.replicated and of_grad in (None, placements):
                return tensor
            tensor = DTensor.from_local(tensor, mesh, self.replicated, run_check=False)
        elif tensor.device_mesh is not mesh and tensor.device_mesh != mesh:
            raise ValueError(f"{name} is on the mesh {tensor.device_mesh}, but must be on {mesh}")
        self._remember(tensor)
        if tensor.placements != placements:
            tensor = tensor.redistribute(mesh, placements)
        return tensor.to_local(grad_placements=of_grad)


class RowSharding(OnMesh):
    """A weight under tensor parallelism, beside plain tokens that all its ranks share."""

    def __init__(self, weight: DTensor) -> None:
        mesh, self.placements = weight.device_mesh, weight.placements
        axis = _class_axis("weight", self.placements, 2, 0)
        if not all(p.is_replicate() for i, p in enumerate(self.placements) if i != axis):
            raise ValueError(
                f"weight must be sharded on its rows and otherwise replicated, got placements "
                f"{self.placements}"
            )
        super().__init__(mesh, axis, len(weight))

    def call(self, options: Options, targets: Targets, group: Group = None) -> Call:
        own = None if self.class_axis is None else self.mesh.get_group(self.class_axis)
        return Call(self._with_size(options, group), targets, own)

    def local_parameter(self, name: str, parameter: Tensor) -> Tensor:
        return self._localize(name, parameter, self.placements)


class MeshSharding(OnMesh):
    """Tokens that are laid out over the mesh too."""

    def __init__(
        self,
        mesh: DeviceMesh,
        class_axis: int | None,
        vocab_size: int,
        token_shape: tuple[int, ...],
        token_placements: Placements,
        reduction: str,
        context: ContextOptions,
    ) -> None:
        super().__init__(mesh, class_axis, vocab_size)
        self.token_shape, self.token_placements = token_shape, token_placements
        self.reduction, self.result_dtype, self.resume = reduction, *context
        self.summed = tuple([p if p.is_replicate() else _PARTIAL for p in token_placements])

    def call(self, options: Options, targets: Targets, group: Group = None) -> Call:
        options, mesh, axis = self._with_size(options, group), self.mesh, self.class_axis
        batch_groups = [
            mesh.get_group(i)
            for i, placement in enumerate(self.token_placements)
            if self.reduction == "mean" and not placement.is_replicate() and mesh.size(i) > 1
        ]
        group = None if axis is None else mesh.get_group(axis)
        return Call(options, targets, group, tuple(batch_groups))

    def _wrap(self, local: Tensor, placements: Placements, shape: Any, stride: Any) -> Tensor:
        if _needs_no_node(local):
            return _make_dtensor(local, self.mesh, placements, shape, stride)
        return DTensor.from_local(
            local, self.mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride
        )

    def _on_class_axis(self, placements: Placements, placement: Placement) -> Placements:
        return tuple(placement if i == self.class_axis else p for i, p in enumerate(placements))

    def per_token(self, name: str, tensor: Tensor) -> Tensor:
        return self._localize(name, tensor, self.token_placements)

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        return self._localize(name, tensor, self.replicated)

    def ragged(self, name: str, tensor: Tensor) -> Tensor:
        if any(self.mesh.size(i) > 1 for i, p in enumerate(self.summed) if p.is_partial()):
            raise ValueError(
                "support_offsets cannot be combined with a DTensor whose tokens are sharded. Pad "
                "the sets to [..., K], or pass this rank's part of each tensor and the group"
            )
        return self.whole(name, tensor)

    def per_class(self, name: str, tensor: Tensor, of_grad: Placements | None = None) -> Tensor:
        return self._localize(name, tensor, self._on_class_axis(self.replicated, Shard(0)), of_grad)

    def result(self, local: Tensor) -> Tensor:
        if self.result_dtype not in (None, local.dtype):
            local = local.to(dtype=self.result_dtype)
        if self.reduction == "none":
            shape = (*self.token_shape, *local.shape[len(self.token_shape) :])
            return self._wrap(local, self.token_placements, shape, _contiguous_strides(shape))
        if self.reduction == "sum":
            return self.total(local)
        return self._wrap(local, self.replicated, (), ())

    def total(self, local: Tensor) -> Tensor:
        return self._wrap(local, self.summed, (), ())

    def results(self, local: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(each if each is None else self.result(each) for each in local)

    def local_grads(self, grads: Sequence[Tensor | None], like: Tensor) -> Sequence[Tensor | None]:
        place = self.per_token if self.reduction == "none" else self.whole
        return [grad if grad is None else place("gradient", grad).to(like.dtype) for grad in grads]


def _moved(placement: Placement, dim: int) -> Placement:
    if isinstance(placement, Shard):
        return Shard(dim)
    return type(placement)(dim, split_factor=cast(Any, placement).split_factor)  # type: ignore[call-arg]


@lru_cache(maxsize=256)
def _layout(placements: Placements, ndim: int, class_dim: int) -> tuple[int | None, Placements]:
    """Return the mesh dimension that holds logits' classes, and their tokens' placements."""
    of_tokens: list[Placement] = []
    for placement in placements:
        dim = _sharded_dim(placement, ndim)
        if dim is None and not placement.is_replicate():
            raise ValueError(
                f"logits must be sharded or replicated on every mesh dimension, got placements "
                f"{placements}. Redistribute them first"
            )
        if dim is None or dim == class_dim:
            of_tokens.append(_REPLICATE)
        else:
            of_tokens.append(placement if dim < class_dim else _moved(placement, dim - 1))
    return _class_axis("logits", placements, ndim, class_dim), tuple(of_tokens)


class LogitsSharding(MeshSharding):
    def __init__(
        self, logits: DTensor, class_dim: int, reduction: str, context: ContextOptions
    ) -> None:
        self.placements, self.shape = placements, shape = logits.placements, logits.shape
        self.class_dim = class_dim = class_dim % len(shape)
        self.is_last = class_dim == len(shape) - 1
        layout = _layout.__wrapped__ if torch.compiler.is_dynamo_compiling() else _layout
        axis, of_tokens = layout(placements, len(shape), class_dim)
        tokens = (*shape[:class_dim], *shape[class_dim + 1 :])
        mesh = logits.device_mesh
        super().__init__(mesh, axis, shape[class_dim], tokens, of_tokens, reduction, context)

    def local(self, logits: Tensor) -> Tensor:
        local = self._localize("the tensor", logits, self.placements)
        return local if self.is_last else local.movedim(self.class_dim, -1)

    def local_teacher(self, teacher: Tensor) -> Tensor:
        return self._localize("teacher_logits", teacher, self.placements)

    def like_logits(self, local: Tensor, logits: Tensor | None) -> Tensor:
        local = local if self.is_last else local.movedim(-1, self.class_dim)
        if logits is None or local.is_contiguous():
            local, stride = local.contiguous(), _contiguous_strides(self.shape)
        else:
            stride = logits.stride()
        return self._wrap(local, self.placements, self.shape, stride)


class HeadSharding(MeshSharding):
    """A linear head whose weight has the classes in its rows."""

    def __init__(
        self, input: Tensor, weight: Tensor, options: Options, context: ContextOptions
    ) -> None:
        mesh = cast(DTensor, weight if isinstance(weight, DTensor) else input).device_mesh
        axis = None
        if isinstance(weight, DTensor):
            axis = _class_axis("linear_weight", weight.placements, 2, 0)
        given = input.placements if isinstance(input, DTensor) else (_REPLICATE,) * mesh.ndim
        ndim, shape = input.dim(), tuple(input.shape[:-1])
        # Tokens stay where they are, except along the classes' mesh dimension: there they meet.
        of_tokens = tuple(
            _REPLICATE if i == axis or _sharded_dim(p, ndim) in (None, ndim - 1) else p
            for i, p in enumerate(given)
        )
        super().__init__(mesh, axis, weight.shape[0], shape, of_tokens, options.reduction, context)
        # A gathered input's gradient stays partial here; autograd then reduce-scatters it.
        gathered = axis is not None and _sharded_dim(given[axis], ndim) is not None
        wanted = options.head.reduce_input_grad or not isinstance(input, DTensor)
        self.reduce_input_grad = wanted and not gathered

    def call(self, options: Options, targets: Targets, group: Group = None) -> Call:
        own = self.reduce_input_grad
        head = options.head._replace(reduce_input_grad=own, dtensor_reduces=not own)
        return super().call(options._replace(head=head), targets, group)

    def local_input(self, input: Tensor) -> Tensor:
        grad = _REPLICATE if self.reduce_input_grad else _PARTIAL
        of_grad = self._on_class_axis(self.token_placements, grad)
        return self._localize("input", input, self.token_placements, of_grad)

    def local_parameter(self, name: str, parameter: Tensor) -> Tensor:
        return self.per_class(name, parameter, self._on_class_axis(self.summed, Shard(0)))

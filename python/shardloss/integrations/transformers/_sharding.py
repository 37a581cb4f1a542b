"""Shards a model's head, and an embedding that is tied to it, over a group."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardloss.integrations._arguments import Group
from shardloss.integrations.transformers._head import (
    Obstacle,
    is_fsdp_unit,
    linears,
    remove_tensor_parallel_hooks,
)
from shardloss.integrations.transformers._low_rank import ShardedTokens
from shardloss.integrations.transformers._modules import (
    ShardedEmbedding,
    ShardedHead,
    local_rows,
    mix_in,
)

_COMPUTED = (
    "its head's weight is computed, as by a parametrization such as weight_norm, and cannot be "
    "sharded. Remove that, or pass neither a group nor data_parallel"
)


def _replace_parameters(model: nn.Module, head: nn.Module, change: Any) -> None:
    """Replace each of the head's parameters in every module that holds it."""
    changed = {p: nn.Parameter(change(p), p.requires_grad) for p in head.parameters()}
    for module in model.modules():
        for name, held in module._parameters.items():
            if held in changed:
                setattr(module, name, changed[held])


def gather_head(model: nn.Module, head: nn.Module) -> None:
    _replace_parameters(model, head, DTensor.full_tensor)


def _check_classes(classes: int, mesh: DeviceMesh) -> None:
    if -(-classes // mesh.size(-1)) * (mesh.size(-1) - 1) >= classes:
        raise Obstacle(f"{classes} classes would leave a rank with none")


def tied_modules(model: nn.Module, head: Any) -> list[nn.Module]:
    if not {"weight", "bias"} <= set(head._parameters):
        raise Obstacle(_COMPUTED)
    tied = [x for x in model.modules() if x is not head and head.weight in {*x.parameters(False)}]
    for x in tied:
        if not isinstance(x, nn.Embedding) or x.max_norm or x.scale_grad_by_freq or x.sparse:
            raise Obstacle(f"its head is tied to a {type(x).__name__} that cannot be sharded")
    return tied


def shard(model: nn.Module, head: Any, mesh: DeviceMesh, data_parallel: str | None) -> None:
    tied = tied_modules(model, head)
    _check_classes(head.out_features, mesh)
    _replace_parameters(model, head, partial(local_rows, mesh=mesh))
    for module in (head, *tied):
        mix_in(module, ShardedHead if module is head else ShardedEmbedding)
        module.data_parallel = data_parallel
    head.guard_parameters()
    for layer in model.modules():
        if hasattr(layer, "token_indices") and layer._modules.get("base_layer") in (head, *tied):
            ShardedTokens(layer)


@dataclass
class _Resize:
    """`resize_token_embeddings`, on whole weights."""

    model: Any

    def __call__(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        model, step = self.model, pad_to_multiple_of or 1
        head: Any = model.get_output_embeddings()
        classes = -(-(new_num_tokens or len(head.weight)) // step) * step
        stock = type(model).resize_token_embeddings
        resize = partial(stock, model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)
        if classes == len(head.weight):
            return resize()
        mesh, data_parallel = head.weight.device_mesh, getattr(head, "data_parallel", None)
        try:
            check_before_fsdp(model)
            if not isinstance(head, nn.Linear):
                raise Obstacle(f"it is inside a {type(head).__name__}. Resize it before that")
            _check_classes(classes, mesh)
        except Obstacle as error:
            raise ValueError(f"a sharded head cannot be resized: {error}") from None
        gather_head(model, head)
        try:
            return resize()
        finally:
            shard(model, model.get_output_embeddings(), mesh, data_parallel)


@dataclass
class _Save:
    """`save_pretrained`. Gathering here would hang a program that saves on one rank."""

    model: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        save = type(self.model).save_pretrained
        given = inspect.signature(save).bind(self.model, *args, **kwargs).arguments
        adapter_only = getattr(self.model, "_hf_peft_config_loaded", False)
        if given.get("state_dict") is None and not (
            given.get("distributed_checkpoint") or adapter_only
        ):
            raise ValueError(
                "save_pretrained needs the whole head, which use_fused_head has sharded. On every "
                "rank, call torch.distributed.checkpoint.state_dict.get_model_state_dict(model, "
                "options=StateDictOptions(full_state_dict=True)), and pass that as state_dict"
            )
        return save(self.model, *args, **kwargs)


def own_mesh(model: Any) -> DeviceMesh | None:
    """Return the mesh of a head that we sharded over the caller's group."""
    if not isinstance(vars(model).get("resize_token_embeddings"), _Resize):
        return None
    shards = (x for x in model.get_output_embeddings().modules() if isinstance(x, ShardedHead))
    return next((getattr(each.weight, "device_mesh", None) for each in shards), None)


def is_over(mesh: DeviceMesh | None, group: Any) -> bool:
    is_mesh = isinstance(group, DeviceMesh)
    ranks = group.mesh.tolist() if is_mesh else dist.get_process_group_ranks(group)
    return mesh is not None and mesh.mesh.tolist() == ranks


def check_before_fsdp(model: nn.Module) -> None:
    if any(is_fsdp_unit(module) for module in model.modules()):
        raise Obstacle("FSDP holds its parameters already. Do this before FSDP")


def shard_head(model: Any, group: Group) -> None:
    """A head that PyTorch's or transformers' tensor parallelism has sharded keeps its mesh."""
    head = model.get_output_embeddings()
    if remove_tensor_parallel_hooks(head):
        mix_in(head, ShardedHead)
        return
    if group is None:
        return
    is_sharded = isinstance(linears(head)[0].weight, DTensor)
    if not ((model.tp_size or 1) > 1 and is_sharded):
        check_before_fsdp(model)
    if not is_sharded:
        shard_over(model, group, None)


def shard_over(model: Any, group: ProcessGroup | DeviceMesh, data_parallel: str | None) -> None:
    heads: list[Any] = linears(model.get_output_embeddings())
    if not isinstance(group, DeviceMesh):
        # The mesh follows the weight when that moves; see `ShardedHead`.
        device = "cpu" if heads[0].weight.is_meta else heads[0].weight.device.type
        device = "cuda" if dist.get_backend(group) == "nccl" else device
        group = DeviceMesh.from_group(group, device)
    for head in heads:
        shard(model, head, group, data_parallel)
    if not heads[0].weight.is_meta:  # an adapter's matrices, which FSDP is told to ignore too
        model.get_output_embeddings().to(heads[0].weight.device)
    model.resize_token_embeddings, model.save_pretrained = _Resize(model), _Save(model)


def _check_adapter(wrapper: Any) -> None:
    """PEFT came after the sharding. Its tokens' rows are then DTensors, and so may LoRA's be."""
    wrapper = getattr(wrapper, "token_adapter", wrapper)
    layer = getattr(wrapper, "base_layer", None)
    if isinstance(layer, (ShardedHead, ShardedEmbedding)):
        rows = "out_features" if isinstance(layer, ShardedHead) else "in_features"
        classes = len(layer.weight)
        lacks_forward = hasattr(wrapper, "token_indices") and "forward" not in vars(wrapper)
        if lacks_forward or getattr(wrapper, rows, classes) != classes:
            raise ValueError(
                "PEFT has made an adapter for one shard of the head's weight, which use_fused_head "
                "sharded over a group. Call get_peft_model before use_fused_head"
            )


def _check_owners(head: Any) -> None:
    """A pickle holds one rank's rows. After loading one, the ranks compare whose they have."""
    if not (isinstance(head, ShardedHead) and head.unpickled and isinstance(head.weight, DTensor)):
        return
    mesh = head.weight.device_mesh
    if mesh.ndim == 1:
        owners: list[Any] = [None] * dist.get_world_size(mesh.get_group())
        dist.all_gather_object(owners, mesh.get_coordinate(), mesh.get_group())
        shards = [rank for (rank,) in owners]
        if shards != [*range(mesh.size())]:
            raise ValueError(
                f"the ranks hold the head's shards {shards}, of {mesh.size()}: a pickle has one "
                "rank's rows alone. Load each rank's own pickle, or save a whole state dict, as "
                "docs/transformers.md shows"
            )
    head.unpickled = False


def check_shards(model: Any) -> None:
    """For what can befall a sharded head after the switch."""
    head = model.get_output_embeddings()
    for module in head.modules():
        _check_owners(module)
        if isinstance(module, ShardedHead) and hasattr(module, "parametrizations"):
            raise ValueError(f"the fused head cannot run {type(model).__name__}: {_COMPUTED}")
    if isinstance(vars(model).get("resize_token_embeddings"), _Resize):  # we sharded it
        _check_adapter(head)
        _check_adapter(model.get_input_embeddings())

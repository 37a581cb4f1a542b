"""Shards a model's head, and an embedding that is tied to it, and keeps the model working."""

from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardloss.integrations._operands import plain
from shardloss.integrations._patch import Function, Patch, is_a
from shardloss.integrations._status import Status
from shardloss.integrations.transformers._head import (
    TENSOR_PARALLEL_HOOKS,
    Model,
    Obstacle,
    comes_from,
    is_fsdp_unit,
    linears,
    refusal,
)
from shardloss.integrations.transformers._modules import (
    ShardedEmbedding,
    ShardedHead,
    ShardedRows,
    local_rows,
    mix_in,
)
from shardloss.integrations.transformers._peft import ShardedTokens

Group: TypeAlias = dist.ProcessGroup | DeviceMesh | None

MODE = "_shardloss_mode"  # the attribute that holds a model's `data_parallel`
_PLACEHOLDERS = ("image", "video", "audio", "video_start", "video_end")
_COMPUTED = (
    "its head's weight is computed, as by a parametrization such as weight_norm, and cannot be "
    "sharded. Remove that, or pass neither a group nor data_parallel"
)
_NOT_SHARDED = (
    "the model holds its whole head despite data_parallel, because use_fused_head got no mesh, and "
    "accelerate's FSDP2 has not wrapped the model"
)


def _replace_head_parameters(model: Model, change: Function) -> None:
    """Replace each of the head's parameters in every module that holds it."""
    changed = {
        parameter: nn.Parameter(change(parameter), parameter.requires_grad)
        for linear in linears(model.get_output_embeddings())
        for parameter in linear.parameters()
    }
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter in changed:
                setattr(module, name, changed[parameter])


def _holders(model: Model) -> list[Any]:
    """Return the head's `nn.Linear`s and the embeddings tied to them, if all can be sharded."""
    heads = linears(model.get_output_embeddings())
    if not all({"weight", "bias"} <= set(head._parameters) for head in heads):
        raise Obstacle(_COMPUTED)
    weights = {head.weight for head in heads}
    holders = [module for module in model.modules() if weights & {*module.parameters(False)}]
    for tied in set(holders).difference(heads):
        is_embedding = isinstance(tied, nn.Embedding)
        if not is_embedding or tied.max_norm or tied.scale_grad_by_freq or tied.sparse:
            raise Obstacle(f"its head is tied to a {type(tied).__name__} that cannot be sharded")
    return holders


def shard(model: Model, mesh: DeviceMesh) -> None:
    holders = _holders(model)
    _replace_head_parameters(model, partial(local_rows, mesh=mesh))
    for module in holders:
        mix_in(module, ShardedHead if isinstance(module, nn.Linear) else ShardedEmbedding)
        module.data_parallel = vars(model).get(MODE)
        module.guard_parameters()
    for layer in model.modules():
        if hasattr(layer, "token_indices") and layer._modules.get("base_layer") in holders:
            ShardedTokens(layer)


def gather(model: Model) -> None:
    _replace_head_parameters(model, plain)


def _sharded_modules(model: nn.Module) -> list[ShardedRows]:
    return [module for module in model.modules() if isinstance(module, ShardedRows)]


def given_mesh(model: Model) -> DeviceMesh | None:
    """Return the head's mesh, if it was sharded over a group that the caller gave."""
    if not isinstance(vars(model).get("resize_token_embeddings"), _Resize):
        return None
    modules = _sharded_modules(model)
    return getattr(modules[0].weight, "device_mesh", None) if modules else None


@dataclass
class _Resize:
    """The model's `resize_token_embeddings`, on whole weights."""

    model: Model

    def __call__(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        model = self.model
        head = model.get_output_embeddings()
        stock = type(model).resize_token_embeddings
        resize = partial(stock, model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)
        classes = new_num_tokens or len(head.weight)
        if classes + -classes % (pad_to_multiple_of or 1) == len(head.weight):
            return resize()
        if not isinstance(head, nn.Linear) or any(map(is_fsdp_unit, model.modules())):
            raise ValueError("a sharded head must be resized before FSDP or PEFT wraps it")
        mesh = head.weight.device_mesh  # type: ignore[attr-defined]
        gather(model)
        try:
            return resize()
        finally:
            shard(model, mesh)


@dataclass
class _Save:
    """The model's `save_pretrained`. Gathering here would hang a program that saves on one rank."""

    model: Model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_given = kwargs.get("state_dict") is not None or len(args) > 2
        is_adapter = getattr(self.model, "_hf_peft_config_loaded", False)
        if not (is_given or is_adapter or kwargs.get("distributed_checkpoint")):
            raise ValueError(
                "save_pretrained needs the whole head, which use_fused_head has sharded. On every "
                "rank, call torch.distributed.checkpoint.state_dict.get_model_state_dict(model, "
                "options=StateDictOptions(full_state_dict=True)), and pass that as state_dict"
            )
        return type(self.model).save_pretrained(self.model, *args, **kwargs)


def _param_dtype(model: Model) -> Any:
    """Return the dtype to which FSDP's mixed precision would cast the head, if it had it."""
    for module in model.modules():
        if is_a(module, "FSDPModule"):
            return module._get_fsdp_state()._mp_policy.param_dtype


@torch.no_grad()
def _generate(model: Model, generate: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Gather a `data_parallel` head once, so that the ranks need not take the same steps."""
    patch = Patch()
    gathered: dict[Tensor, Any] = {}
    for owner in filter(None, [model, kwargs.get("assistant_model")]):
        _check_shards(owner)
        for module in _sharded_modules(owner) if MODE in vars(owner) else ():
            parameters = dict(module._parameters)
            for name, rows in module.shards().items():
                if rows not in gathered:  # a tied embedding shares them
                    gathered[rows] = plain(rows.to(dtype=_param_dtype(owner)))
                parameters[name] = gathered[rows]
            patch.set(module, "_parameters", parameters)
    if any(is_fsdp_unit(module) for module in model.modules() if module is not model):
        kwargs.setdefault("synced_gpus", True)  # the layers still gather at every step
    with patch:
        return generate(*args, **kwargs)


def _ignore_in_ddp(wrapped: Any) -> None:
    """Name the shards to DDP, also as they will be called if PEFT wraps the model or the layer."""
    names = list(getattr(wrapped, "_ddp_params_and_buffers_to_ignore", []))
    for path, parameter in wrapped.named_parameters(remove_duplicate=False):
        if isinstance(parameter, DTensor):
            layer, _, name = path.rpartition(".")
            for prefix in ("", "base_model.model."):
                names += [prefix + path, f"{prefix}{layer}.base_layer.{name}"]
    wrapped._ddp_params_and_buffers_to_ignore = names


def _as_mesh(group: Group, device: torch.device) -> DeviceMesh | None:
    if group is None or isinstance(group, DeviceMesh):
        return group
    # The mesh follows the weight when that moves; see `ShardedRows`.
    kind = "cpu" if device.type == "meta" else device.type
    return DeviceMesh.from_group(group, "cuda" if dist.get_backend(group) == "nccl" else kind)


def _adopt(head: nn.Module) -> None:
    """Have a head that `parallelize_module` has sharded give whole logits, without its hooks."""
    for hooks in (head._forward_pre_hooks, head._forward_hooks):
        for key, hook in list(hooks.items()):
            if comes_from(hook, TENSOR_PARALLEL_HOOKS):
                del hooks[key]
                mix_in(head, ShardedHead)


def _shard_as_asked(wrapped: nn.Module, model: Model, mesh: Any, mode: str | None) -> None:
    """Shard a whole head. Without a mesh, that waits until accelerate applies FSDP2."""
    _holders(model)  # refuses what cannot be sharded, before anything changes
    if mode:
        if any(is_a(module, "DistributedDataParallel") for module in wrapped.modules()):
            raise Obstacle("DDP holds its parameters already. Do this before DDP")
        vars(model)[MODE] = mode
        if hasattr(model, "generate"):
            model.generate = partial(_generate, model, model.generate)
    if mesh is None:
        return
    shard(model, mesh)
    head = model.get_output_embeddings()
    weight = linears(head)[0].weight
    if not weight.is_meta:  # an adapter's matrices go along, since FSDP is told to ignore them too
        head.to(weight.device)
    model.resize_token_embeddings = _Resize(model)
    model.save_pretrained = _Save(model)
    if mode:
        _ignore_in_ddp(wrapped)


def shard_once(wrapped: nn.Module, model: Model, group: Group, mode: str | None) -> None:
    """Shard the head as asked. A later call may repeat that request, or leave it out."""
    head = model.get_output_embeddings()
    if group is None and mode is None:
        return _adopt(head)
    mesh = _as_mesh(group, model.device)
    earlier = given_mesh(model)
    if earlier or MODE in vars(model):
        is_same = mesh is None or (earlier and mesh.mesh.equal(earlier.mesh))
        if not is_same or mode != vars(model).get(MODE):
            raise Obstacle(
                "an earlier call has sharded its head in another way. Repeat its group and "
                "data_parallel, or leave both out"
            )
        return
    is_sharded = any(isinstance(parameter, DTensor) for parameter in head.parameters())
    has_hook = any(comes_from(hook, TENSOR_PARALLEL_HOOKS) for hook in head._forward_hooks.values())
    is_tensor_parallel = is_sharded and (has_hook or (model.tp_size or 1) > 1)
    if not is_tensor_parallel and any(map(is_fsdp_unit, model.modules())):
        raise Obstacle("FSDP holds its parameters already. Do this before FSDP")
    if not is_sharded:
        return _shard_as_asked(wrapped, model, mesh, mode)
    if mode:
        raise Obstacle("tensor parallelism has sharded its head already. Leave data_parallel out")
    _adopt(head)  # it keeps its mesh


def _check_adapter(wrapper: Any) -> None:
    """Refuse what PEFT has made after the sharding, if that holds a shard's rows."""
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


def _check_owners(mesh: DeviceMesh) -> None:
    """Compare whose rows the ranks have loaded, since a pickle holds one rank's."""
    group = mesh.get_group(mesh.ndim - 1)
    shards: list[Any] = [None] * group.size()
    dist.all_gather_object(shards, mesh.get_coordinate()[-1], group)  # type: ignore[index]
    if shards != [*range(mesh.size(-1))]:
        raise ValueError(
            f"the ranks hold the head's shards {shards}, of {mesh.size(-1)}: a pickle has one "
            "rank's rows alone. Load each rank's own pickle, or save a whole state dict, as "
            "docs/transformers.md shows"
        )


def _check_shards(model: Model) -> None:
    """Refuse what has befallen a sharded head since the switch, and would make it wrong."""
    head = model.get_output_embeddings()
    for linear in _sharded_modules(head):
        if hasattr(linear, "parametrizations"):
            raise refusal(model, _COMPUTED)
        if linear.unpickled and isinstance(linear.weight, DTensor):
            _check_owners(linear.weight.device_mesh)
            linear.unpickled = False
    if given_mesh(model) is not None:
        _check_adapter(head)
        _check_adapter(model.get_input_embeddings())


@torch.compiler.disable
@torch.no_grad()
def _follow_changes(model: Model, status: Status, has_embeddings: bool) -> Patch:
    patch = Patch()
    modules = _sharded_modules(model)
    if not modules and dist.is_initialized() and dist.get_world_size() > 1:
        status.warn(_NOT_SHARDED)
    ids = [getattr(model.config, f"{name}_token_id", None) for name in _PLACEHOLDERS]
    for module in modules:
        module.guard_parameters()
        if isinstance(module, ShardedEmbedding):
            module.param_dtype = _param_dtype(model)
            # Given `inputs_embeds`, a model finds the image token and its like by their embedding,
            # but only on the ranks that have an image. So all ranks look them up beforehand.
            known = [id for id in ids if isinstance(id, int) and 0 <= id < module.num_embeddings]
            if has_embeddings and known:
                asked = torch.tensor(known, device=module.weight.device)
                rows = ShardedEmbedding.forward(module, asked).to(dtype=module.param_dtype)
                patch.set(module, "known_rows", dict(zip(known, rows, strict=True)))
    return patch


def before_forward(model: Model, status: Status, arguments: dict[str, Any]) -> Patch:
    """Follow changes to a sharded model, and return the patch that this forward pass needs."""
    if not torch.compiler.is_compiling():
        _check_shards(model)
    if MODE not in vars(model):
        return Patch()
    return _follow_changes(model, status, arguments.get("inputs_embeds") is not None)

"""`data_parallel`: shards the head, and keeps FSDP's and DDP's hands off it."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shardloss.integrations._arguments import Group
from shardloss.integrations._patch import Function, Patch
from shardloss.integrations._status import Status
from shardloss.integrations.transformers import _sharding
from shardloss.integrations.transformers._head import Obstacle, is_fsdp_unit, linears
from shardloss.integrations.transformers._modules import ShardedEmbedding, ShardedHead, plain

_KEY = "_shardloss_data_parallel"
_NOT_SHARDED = (
    "the model holds its whole head despite data_parallel, because use_fused_head got no mesh, and "
    "accelerate's FSDP2 has not wrapped the model"
)
_PLACEHOLDERS = ("image", "video", "audio", "video_start", "video_end")


@dataclass
class DataParallel:
    """A model's setting."""

    mode: str

    def __bool__(self) -> bool:
        """Pickles of format 3 also hold it as `_is_distributed_loading_by_transformers`."""
        return False


def setting(model: nn.Module) -> DataParallel | None:
    return vars(model).get(_KEY)


def _sharded_modules(model: nn.Module) -> list[Any]:
    kinds = ShardedHead, ShardedEmbedding
    return [each for each in model.modules() if isinstance(each, kinds) and each.data_parallel]


def _param_dtype(model: nn.Module) -> torch.dtype | None:
    """Return the dtype to which FSDP's mixed precision would cast the head, if it had it."""
    units = (each for each in model.modules() if isinstance(each, FSDPModule))
    return next((each._get_fsdp_state()._mp_policy.param_dtype for each in units), None)


@torch.compiler.disable
@torch.no_grad()
def _follow_changes(model: Any, status: Status, has_embeddings: bool) -> Patch:
    patch, modules = Patch(), _sharded_modules(model)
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
                rows = ShardedEmbedding.forward(module, asked)
                patch.set(module, "known_rows", dict(zip(known, rows, strict=True)))
    return patch


def before_forward(model: nn.Module, status: Status, kwargs: dict[str, Any]) -> Patch:
    """Follow changes to the model, and return the patch that this forward pass needs."""
    if setting(model) is None:
        return Patch()
    return _follow_changes(model, status, kwargs.get("inputs_embeds") is not None)


@torch.no_grad()
def _generate(model: nn.Module, generate: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Gather the head once, so that the ranks need not take the same steps."""
    patch, gathered = Patch(), {}
    for owner in filter(None, [model, kwargs.get("assistant_model")]):
        _sharding.check_shards(owner)
        for module in _sharded_modules(owner):
            parameters = dict(module._parameters)
            for name, shard in parameters.items():
                if isinstance(shard, DTensor):
                    if shard not in gathered:  # a tied embedding shares it
                        gathered[shard] = plain(shard.to(dtype=_param_dtype(owner)))
                    parameters[name] = gathered[shard]
            patch.set(module, "_parameters", parameters)
    if any(is_fsdp_unit(each) for each in model.modules() if each is not model):
        kwargs.setdefault("synced_gpus", True)  # the layers still gather at every step
    with patch:
        return generate(*args, **kwargs)


def _ignore_in_ddp(wrapped: Any) -> None:
    """DDP goes by names, and PEFT may yet put its own in front, or wrap the layer."""
    names = [
        f"{prefix}{layer}{wrapper}.{name}"
        for path, parameter in wrapped.named_parameters(remove_duplicate=False)
        if isinstance(parameter, DTensor)
        for layer, _, name in [path.rpartition(".")]
        for prefix in ("", "base_model.model.")
        for wrapper in ("", ".base_layer")
    ]
    others = getattr(wrapped, "_ddp_params_and_buffers_to_ignore", [])
    wrapped._ddp_params_and_buffers_to_ignore = [*others, *names]


def shard_for_own_tokens(wrapped: nn.Module, model: Any, group: Group, mode: str) -> None:
    """Without a group, the head is sharded when accelerate applies FSDP2."""
    head = model.get_output_embeddings()
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in wrapped.modules()):
        raise Obstacle("DDP holds its parameters already. Do this before DDP")
    _sharding.check_before_fsdp(model)
    if any(isinstance(each, DTensor) for each in head.parameters()):
        raise Obstacle("tensor parallelism has sharded its head already. Leave data_parallel out")
    for linear in linears(head):
        _sharding.tied_modules(model, linear)
    if group is not None:
        _sharding.shard_over(model, group, mode)
        _ignore_in_ddp(wrapped)
    vars(model)[_KEY] = DataParallel(mode)
    if hasattr(model, "generate"):
        model.generate = functools.partial(_generate, model, model.generate)


def shard_once(wrapped: nn.Module, model: Any, group: Group, mode: str | None) -> None:
    """Shard the head as asked. A later call may repeat that request, or leave it out."""
    own, mesh = setting(model), _sharding.own_mesh(model)
    if own is None and mesh is None:
        if mode is None:
            return _sharding.shard_head(model, group)
        return shard_for_own_tokens(wrapped, model, group, mode)
    before = None if own is None else own.mode
    if (group is not None or mode is not None) and (
        mode != before or (group is not None and not _sharding.is_over(mesh, group))
    ):
        raise Obstacle(
            "an earlier call has sharded its head in another way. Repeat its group and "
            "data_parallel, or leave both out"
        )

"""`data_parallel`: shards the head, and keeps FSDP's and DDP's hands off it."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shardloss.integrations._arguments import Group
from shardloss.integrations.transformers import _sharding
from shardloss.integrations.transformers._head import Obstacle, linears
from shardloss.integrations.transformers._modules import ShardedEmbedding, ShardedHead

_KEY = "_shardloss_data_parallel"
_NOT_SHARDED = "use_fused_head got no mesh, and accelerate's FSDP2 has not wrapped the model"
_PLACEHOLDERS = ("image", "video", "audio", "video_start", "video_end")


class DataParallel:
    """A model's setting."""

    def __init__(self, model: Any, mode: str, has_group: bool) -> None:
        self.model, self.mode, self.has_group = model, mode, has_group

    def __bool__(self) -> bool:
        """Pickles of format 3 also hold it as `_is_distributed_loading_by_transformers`."""
        return False

    @torch.compiler.disable
    def before_forward(self) -> str:
        """Follow changes to the model, and return any cause for a warning."""
        modules, is_sharded = list(self.model.modules()), False
        unit = next((each for each in modules if isinstance(each, FSDPModule)), None)
        for module in modules:
            if isinstance(module, ShardedEmbedding) and unit is not None:
                module.param_dtype = unit._get_fsdp_state()._mp_policy.param_dtype
            elif isinstance(module, ShardedHead):
                module.guard_parameters()
                is_sharded |= isinstance(module.weight, DTensor)
        is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        return "" if is_alone or is_sharded else _NOT_SHARDED

    @torch.compiler.disable
    @torch.no_grad()
    def placeholder_rows(self) -> list[tuple[Any, str, Any]]:
        """Look up the image token and its like on all ranks, and return changes for `overridden`.

        Given `inputs_embeds`, a model finds its placeholders by their embedding, but only on the
        ranks that have an image.
        """
        ids = [getattr(self.model.config, f"{name}_token_id", None) for name in _PLACEHOLDERS]
        changes: list[tuple[Any, str, Any]] = []
        for module in self.model.get_input_embeddings().modules():
            if isinstance(module, ShardedEmbedding):
                known = [id for id in ids if isinstance(id, int) and 0 <= id < len(module.weight)]
                if known:
                    asked = torch.tensor(known, device=module.weight.device)
                    rows = dict(zip(known, ShardedEmbedding.forward(module, asked), strict=True))
                    changes.append((module, "known_rows", rows))
        return changes


def setting(model: nn.Module) -> DataParallel | None:
    return vars(model).get(_KEY)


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
    vars(model)[_KEY] = DataParallel(model, mode, has_group=group is not None)
    if dist.is_initialized() and dist.get_world_size() > 1 and hasattr(model, "generate"):
        # A rank that has finished must go on calling the head for the others.
        model.generate = functools.partial(type(model).generate, model, synced_gpus=True)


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

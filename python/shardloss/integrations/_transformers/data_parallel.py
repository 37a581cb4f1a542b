"""`data_parallel`: shards the head, and keeps FSDP's, DDP's and accelerate's hands off it."""

import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shardloss.integrations._checks import Group
from shardloss.integrations._transformers import sharding
from shardloss.integrations._transformers.head import Obstacle, linears
from shardloss.integrations._transformers.modules import ShardedEmbedding, ShardedHead

_KEY = "_shardloss_data_parallel"
_NOT_SHARDED = "use_fused_head got no mesh, and accelerate's FSDP2 has not wrapped the model"


def _accelerate_with_fsdp2() -> Any:
    """accelerate's state, if there is an `Accelerator` that will use FSDP2."""
    module = sys.modules.get("accelerate.state")
    if module is None or not module.is_initialized():
        return None
    state = module.AcceleratorState()
    return state if getattr(getattr(state, "fsdp_plugin", None), "fsdp_version", 1) == 2 else None


def _fsdp_mesh(state: Any) -> DeviceMesh:
    if state.device_mesh is None:
        return init_device_mesh(state.device.type, (dist.get_world_size(),))
    mesh: DeviceMesh = state.device_mesh[tuple(state.parallelism_config.fsdp_dim_names)]
    return mesh


class _IgnoredModules:
    """As the plugin's `ignored_modules`, it shards the heads when accelerate asks for those.

    By then accelerate has made the float32 master weights, and has saved any that rank 0 alone has
    loaded.
    """

    def __init__(self, plugin: Any) -> None:
        self.others, self.set_policy = plugin.ignored_modules, plugin.set_auto_wrap_policy
        self.wrapped = nn.Module()
        plugin.ignored_modules, plugin.set_auto_wrap_policy = self, self.begin

    def begin(self, wrapped: nn.Module) -> None:
        """accelerate calls it first with each model that it prepares."""
        self.wrapped = wrapped
        self.set_policy(wrapped)

    def __iter__(self) -> Iterator[nn.Module]:
        if isinstance(self.others, str):
            named = self.wrapped.named_modules()
            yield from (module for name, module in named if re.fullmatch(self.others, name))
        else:
            yield from self.others or ()
        models: list[Any] = [each for each in self.wrapped.modules() if _KEY in vars(each)]
        for model in models:
            for head in linears(model.get_output_embeddings()):
                if not isinstance(head.weight, DTensor):
                    mesh = _fsdp_mesh(_accelerate_with_fsdp2())
                    sharding.shard(model, head, mesh, vars(model)[_KEY].mode)
                yield head


class DataParallel:
    """A model's setting. `Trainer` asks for its truth once it has made its `Accelerator`."""

    def __init__(self, model: Any, mode: str, has_group: bool) -> None:
        self.model, self.mode, self.has_group = model, mode, has_group

    def __bool__(self) -> bool:
        if not self.hand_to_accelerate() and self.has_group:
            raise ValueError(
                "Trainer can keep a data_parallel head sharded only with FSDP2. Pass it fsdp=True "
                "and fsdp_config={'version': 2}, or write the loop yourself"
            )
        return False  # the model does not look after its own parallelism

    def hand_to_accelerate(self) -> bool:
        if (state := _accelerate_with_fsdp2()) is None:
            return False
        if self.has_group:
            if state.fsdp_plugin.cpu_ram_efficient_loading:
                raise ValueError(
                    "with cpu_ram_efficient_loading, only rank 0 has the head's weight. Call "
                    "use_fused_head without a group, and accelerate's mesh will be used"
                )
            for head in linears(self.model.get_output_embeddings()):
                sharding.gather_head(self.model, head)
            del self.model.resize_token_embeddings, self.model.save_pretrained
            self.has_group = False
        if not isinstance(state.fsdp_plugin.ignored_modules, _IgnoredModules):
            _IgnoredModules(state.fsdp_plugin)
        return True

    @torch.compiler.disable
    def before_forward(self) -> str:
        """Returns any cause for a warning."""
        unit = next((each for each in self.model.modules() if isinstance(each, FSDPModule)), None)
        embedding = self.model.get_input_embeddings()
        if unit is not None and isinstance(embedding, ShardedEmbedding):
            embedding.param_dtype = unit._get_fsdp_state()._mp_policy.param_dtype
        heads = self.model.get_output_embeddings().modules()
        weights = (each.weight for each in heads if isinstance(each, ShardedHead))
        is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        return "" if is_alone or any(isinstance(x, DTensor) for x in weights) else _NOT_SHARDED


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
    sharding.check_before_fsdp(model)
    if any(isinstance(each, DTensor) for each in head.parameters()):
        raise Obstacle("tensor parallelism has sharded its head already. Leave data_parallel out")
    for linear in linears(head):
        sharding.tied_modules(model, linear)
    own = DataParallel(model, mode, has_group=group is not None)
    if group is None:
        own.hand_to_accelerate()
    else:
        sharding.shard_over(model, group, mode)
        _ignore_in_ddp(wrapped)
    vars(model)[_KEY] = model._is_distributed_loading_by_transformers = own
    if dist.is_initialized() and dist.get_world_size() > 1 and hasattr(model, "generate"):
        # A rank that has finished must go on calling the head for the others.
        model.generate = functools.partial(type(model).generate, model, synced_gpus=True)

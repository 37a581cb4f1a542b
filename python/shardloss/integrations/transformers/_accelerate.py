"""The patch to accelerate: it shards a `data_parallel` head when FSDP2 wraps the model.

accelerate has no hook there. The patch leaves other models alone, and relies on these lines of
accelerate 1.16:

    Accelerator._prepare_fsdp2:  model = fsdp2_prepare_model(self, model)
    fsdp2_prepare_model:         fsdp2_kwargs["ignored_params"] = get_parameters_from_modules(...)

By the second, it has made the float32 master weights and saved any that rank 0 alone has loaded.
"""

import functools
import importlib
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardloss.integrations._overriding import overridden
from shardloss.integrations.transformers import _sharding
from shardloss.integrations.transformers._data_parallel import setting
from shardloss.integrations.transformers._head import is_fsdp_unit, linears


def _fsdp_mesh(state: Any) -> DeviceMesh:
    if state.device_mesh is None:
        return init_device_mesh(state.device.type, (dist.get_world_size(),))
    mesh: DeviceMesh = state.device_mesh[tuple(state.parallelism_config.fsdp_dim_names)]
    return mesh


def _give_up_group(model: Any, own: Any, plugin: Any) -> None:
    """Gather a head that was sharded over the caller's group. accelerate's mesh replaces that."""
    if plugin.cpu_ram_efficient_loading:
        raise ValueError(
            "with cpu_ram_efficient_loading, only rank 0 has the head's weight. Call "
            "use_fused_head without a group, and accelerate's mesh will be used"
        )
    for head in linears(model.get_output_embeddings()):
        _sharding.gather_head(model, head)
    del model.resize_token_embeddings, model.save_pretrained
    own.has_group = False


def _prepare(stock: Any, accelerator: Any, wrapped: nn.Module) -> Any:
    settings = [own for each in wrapped.modules() if (own := setting(each)) is not None]
    if not settings or is_fsdp_unit(getattr(wrapped, "_orig_mod", wrapped)):
        return stock(accelerator, wrapped)
    utils, plugin = importlib.import_module(stock.__module__), accelerator.state.fsdp_plugin
    parameters_of, heads = utils.get_parameters_from_modules, []
    for own in settings:
        if own.has_group:
            _give_up_group(own.model, own, plugin)

    def with_heads(modules: Any, model: nn.Module, device: Any) -> Any:
        for own in settings:
            for head in linears(own.model.get_output_embeddings()):
                _sharding.shard(own.model, head, _fsdp_mesh(accelerator.state), own.mode)
                heads.append(head)
        return parameters_of(modules, model, device) | parameters_of(heads, model, device)

    ignored = plugin, "ignored_modules", plugin.ignored_modules or []  # None skips the second line
    with overridden([ignored, (utils, "get_parameters_from_modules", with_heads)]):
        prepared = stock(accelerator, wrapped)
    for head in heads:  # with `cpu_offload`, loading leaves them on the host
        head.to(accelerator.device)
    return prepared


def patch() -> None:
    from accelerate import accelerator

    accelerator.fsdp2_prepare_model = functools.partial(_prepare, accelerator.fsdp2_prepare_model)

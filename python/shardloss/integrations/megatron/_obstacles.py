"""The models and settings that the adapter cannot serve, each refused by name."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_OVERRIDDEN = (
    "it has a compute_language_model_loss of its own. Call "
    "shardloss.integrations.megatron.vocab_parallel_cross_entropy in there"
)
_QUANTIZED = "cross_entropy_mxfp8_grad is set, and shardloss quantizes no gradient. Turn it off"
# Settings of the config, so that every pipeline stage refuses them.
_AGAINST_THE_HEAD = {
    "batch_invariant_mode": "the last bits of the head's products depend on the token count",
    "defer_embedding_wgrad_compute": "it stores the gradient of the logits",
    "config_logger_dir": "it logs the logits",
    "mtp_kl_loss_weight": "its distillation reads the logits",
}


def in_batch_invariant_mode() -> bool:
    """For callers without a model. A job that has not imported the module cannot be in it."""
    mode = sys.modules.get("megatron.core.transformer.custom_layers.batch_invariant_kernels")
    return mode is not None and mode.is_batch_invariant_mode_enabled()


def observes_logits() -> bool:
    """As in a step where one of Megatron's `--tensor-metrics` of the logits is due."""
    observation = sys.modules.get("megatron.core.tensor_observation")
    kinds = "output_logits", "mtp_logits"
    return observation is not None and any(map(observation.is_observing_tensor, kinds))


def _refusal(switch: str, model: object, reason: object) -> ValueError:
    return ValueError(f"{switch} cannot handle {type(model).__name__}: {reason}")


def head_refusal(model: object, reason: object) -> ValueError:
    return _refusal("use_fused_head", model, f"{reason}. Use use_fused_loss instead")


def _is_overridden(instance: object, name: str, owner: type) -> bool:
    return getattr(getattr(instance, name), "__func__", None) is not getattr(owner, name)


def language_models(switch: str, model: nn.Module | Sequence[nn.Module]) -> list[Any]:
    """Return the language models in `model`, if the fused loss can serve them all."""
    from megatron.core.models.common.language_module.language_module import LanguageModule

    chunks: Any = model if isinstance(model, (list, tuple)) else [model]
    if not all(isinstance(chunk, nn.Module) for chunk in chunks):
        raise TypeError(f"{switch} needs a model or a list of them, got {type(model).__name__}")
    found = [x for x in nn.ModuleList(chunks).modules() if isinstance(x, LanguageModule)]
    if not found:
        raise ValueError(f"{switch} found no Megatron LanguageModule in {type(model).__name__}")
    for each in found:
        is_new = "_shardloss" not in vars(each)
        if is_new and _is_overridden(each, "compute_language_model_loss", LanguageModule):
            raise _refusal(switch, each, _OVERRIDDEN)
        if getattr(each.config, "cross_entropy_mxfp8_grad", False):
            raise _refusal(switch, each, _QUANTIZED)
    return found


def _layer_obstacle(layer: Any, weight: Any) -> str | None:
    from megatron.core.tensor_parallel import ColumnParallelLinear

    if not isinstance(layer, ColumnParallelLinear) or any(
        _is_overridden(layer, name, ColumnParallelLinear) for name in ("forward", "_forward_impl")
    ):
        return f"its output layer, a {type(layer).__name__}, computes its logits in its own way"
    if hasattr(weight, "__fsdp_param__") or hasattr(layer, "reshard"):
        return "FSDP shards its output layer"
    if layer._forward_hooks:
        return "a hook on its output layer needs the logits"
    if type(weight) not in (nn.Parameter, Tensor):
        return f"its output weight is a {type(weight).__name__}"
    if getattr(layer, "gtp_remat_size", 1) > 1:
        return "generalized tensor parallelism (gtp_remat_size) shards its output weight"
    if getattr(layer, "output_dtype", None) not in (None, weight.dtype, torch.float32):
        return f"logit_dtype is {layer.output_dtype}, and neither float32 nor the weight's dtype"
    return None


def check_head(model: Any) -> None:
    """It runs before each step too: adapters and wrappers may come after the switch."""
    kinds = {kind.__name__ for kind in type(model).__mro__}
    if kinds.isdisjoint({"GPTModel", "HybridModel"}):
        raise head_refusal(model, "it is no GPTModel or HybridModel")
    for name, why in _AGAINST_THE_HEAD.items():
        if getattr(model.config, name, False):
            raise head_refusal(model, f"{name} is set, and {why}")
    if model.post_process:
        layer = model.output_layer
        tied = model.share_embeddings_and_output_weights
        weight = (
            model.shared_embedding_or_output_weight() if tied else getattr(layer, "weight", None)
        )
        if reason := _layer_obstacle(layer, weight):
            raise head_refusal(model, reason)

"""What a switched Megatron model calls in place of its own methods, and what it refuses."""

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import shardloss
from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations._operands import matmul_dtype
from shardloss.integrations._patch import Arguments, Function, Patch, is_a
from shardloss.integrations._status import Status

_BYPASSED = (
    "an output_processor, a metric of the logits, a patch or this release of Megatron-Core goes "
    "around it"
)
_OVERRIDDEN = (
    "it has a compute_language_model_loss of its own. Call "
    "shardloss.integrations.megatron.vocab_parallel_cross_entropy in there"
)
_QUANTIZED = "cross_entropy_mxfp8_grad is set, and shardloss quantizes no gradient. Turn it off"
# Settings of the config, so that every pipeline stage refuses them.
_AGAINST_THE_HEAD = {
    "batch_invariant_mode": "the last bits of the head's matmuls depend on the token count",
    "defer_embedding_wgrad_compute": "it stores the gradient of the logits",
    "config_logger_dir": "it logs the logits",
    "mtp_kl_loss_weight": "its distillation reads the logits",
}


def in_batch_invariant_mode() -> bool:
    """Return whether Megatron is in that mode, without importing the module that would set it."""
    mode = sys.modules.get("megatron.core.transformer.custom_layers.batch_invariant_kernels")
    return mode is not None and mode.is_batch_invariant_mode_enabled()


def _observes_logits() -> bool:
    """Return whether one of Megatron's `--tensor-metrics` of the logits is due in this step."""
    observation = sys.modules.get("megatron.core.tensor_observation")
    kinds = "output_logits", "mtp_logits"
    return observation is not None and any(map(observation.is_observing_tensor, kinds))


def _refusal(switch: str, model: object, reason: object) -> ValueError:
    return ValueError(f"{switch} cannot handle {type(model).__name__}: {reason}")


def _head_refusal(model: object, reason: object) -> ValueError:
    return _refusal("use_fused_head", model, f"{reason}. Use use_fused_loss instead")


def _is_overridden(instance: object, name: str, owner: type) -> bool:
    return getattr(getattr(instance, name), "__func__", None) is not getattr(owner, name)


def language_models(switch: str, model: nn.Module | Sequence[nn.Module]) -> list[Any]:
    """Return the language models in `model`, if the fused loss can serve them all."""
    from megatron.core.models.common.language_module.language_module import LanguageModule

    chunks: Any = model if isinstance(model, (list, tuple)) else [model]
    if not all(isinstance(chunk, nn.Module) for chunk in chunks):
        raise TypeError(f"{switch} needs a model or a list of them, got {type(model).__name__}")
    found = [part for part in nn.ModuleList(chunks).modules() if isinstance(part, LanguageModule)]
    if not found:
        raise ValueError(f"{switch} found no Megatron LanguageModule in {type(model).__name__}")
    for part in found:
        is_new = "_shardloss" not in vars(part)
        if is_new and _is_overridden(part, "compute_language_model_loss", LanguageModule):
            raise _refusal(switch, part, _OVERRIDDEN)
        if getattr(part.config, "cross_entropy_mxfp8_grad", False):
            raise _refusal(switch, part, _QUANTIZED)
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
    """Refuse a head that cannot be fused. Adapters and wrappers may come after the switch."""
    if not is_a(model, "GPTModel", "HybridModel"):
        raise _head_refusal(model, "it is no GPTModel or HybridModel")
    for name, why in _AGAINST_THE_HEAD.items():
        if getattr(model.config, name, False):
            raise _head_refusal(model, f"{name} is set, and {why}")
    if model.post_process:
        layer = model.output_layer
        tied = model.share_embeddings_and_output_weights
        weight = (
            model.shared_embedding_or_output_weight() if tied else getattr(layer, "weight", None)
        )
        if reason := _layer_obstacle(layer, weight):
            raise _head_refusal(model, reason)


def _head_stats(
    layer: Any, logits: DeferredLogits, target: Tensor, **options: Any
) -> shardloss.TokenStats:
    """Stand in for a call of the output layer, and for the loss of its logits."""
    weight = logits.head.weight
    # Megatron's DDP drops a weight's `grad` once a fused matmul has written its `main_grad`.
    weight.zero_out_wgrad = True
    if getattr(getattr(weight, "main_grad", None), "dtype", None) == torch.float32:
        weight.grad_dtype = torch.float32
    is_widened = getattr(layer, "output_dtype", None) == torch.float32
    options |= logits.options() | {"linear_bias": None if layer.skip_bias_add else layer.bias}
    if logits.bias is not None:
        raise Unsupported("it adds a bias to its logits")
    return shardloss.linear_token_stats(
        logits.hidden,
        weight,
        target,
        logits_dtype=torch.float32 if is_widened else matmul_dtype(logits.hidden),
        reduce_input_grad=not (layer.sequence_parallel or layer.disable_grad_reduce),
        group=layer.tp_group,
        **options,
    )


class Switch:
    """One model's fused loss, and its fused head once `has_head` is set. Making it installs it."""

    has_head = False
    chunk_size: int | None = None

    def __init__(self, model: Any) -> None:
        self.model = model
        self.arguments = Arguments(model.forward)
        self.status = Status(f"the fused loss of {type(model).__name__}")
        ending = "_postprocess" if hasattr(model, "_postprocess") else "forward"
        patch = Patch().replace(model, "compute_language_model_loss", self.loss)
        patch.replace(model, ending, self._postprocess).set(model, "_shardloss", self).apply()
        self.installed_loss = model.compute_language_model_loss
        model.register_forward_hook(self.after_forward, with_kwargs=True)

    def after_forward(self, model: Any, args: Any, kwargs: Any, output: Any) -> None:
        if model.post_process and self.arguments.bind(args, kwargs).get("labels") is not None:
            self.status.end_step(_BYPASSED)

    def loss(self, labels: Tensor, logits: Any, return_argmax: bool = False) -> Any:
        """Go from `[b, s]` labels and `[s, b, V / tp]` logits to `[b, s]` losses."""
        # Megatron takes any negative label, such as BERT's -1, and leaves it to the loss mask.
        target = labels.transpose(0, 1).clamp(min=-1)
        options: dict[str, Any] = {"ignore_index": -1, "argmax": return_argmax}
        deferred = isinstance(logits, DeferredLogits)
        if deferred:
            layer = self.model.output_layer
            stats = _head_stats(layer, logits, target, chunk_size=self.chunk_size, **options)
        else:
            gathered = logits.shape[-1] == getattr(self.model, "vocab_size", None)
            group = None if gathered else self.model.pg_collection.tp
            options["invariant"] = getattr(self.model.config, "batch_invariant_mode", False)
            stats = shardloss.token_stats(
                logits, target, group=group, inplace_backward=True, **options
            )
        if deferred or not self.has_head:
            self.status.ran()
        loss = (0 - stats.logprob).transpose(0, 1).contiguous()
        return (loss, stats.argmax) if return_argmax else loss

    def _defer(self, input_: Tensor, weight: Tensor | None = None, **_: Any) -> tuple[Any, None]:
        from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

        layer = self.model.output_layer
        if layer.sequence_parallel:  # its backward pass sums the ranks' gradients, and scatters
            input_ = gather_from_sequence_parallel_region(input_, group=layer.tp_group)
        weight = layer.weight if weight is None else weight
        head = SimpleNamespace(weight=weight, out_features=len(weight))
        return DeferredLogits(head, input_), None

    def _postprocess(self, call: Function, labels: Any = None, output_processor: Any = None) -> Any:
        """Run the method that ends a model, with an output layer that only notes its operands.

        That is a `GPTModel`'s `_postprocess`, which overlapped schedules call directly, and
        otherwise `forward`. Both have `logits, _ = self.output_layer(...)`, and then, if there are
        labels, `self.compute_language_model_loss(labels, logits)`. The layer is still called, so
        that the hooks that gather its weight run.
        """
        model = self.model
        can_fuse = self.has_head and model.compute_language_model_loss is self.installed_loss
        needs_logits = output_processor is not None or _observes_logits()
        if labels is None or not model.post_process or not can_fuse or needs_logits:
            return call()
        check_head(model)
        try:
            with Patch().set(model.output_layer, "forward", self._defer):
                return call()
        except Unsupported as error:
            raise _head_refusal(model, error) from error

"""Finds a model's head and the `nn.Linear`s in it, or says what keeps it from being fused."""

from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor, nn

from shardloss.integrations._deferred import Unsupported
from shardloss.integrations._patch import Function, Patch, is_a
from shardloss.integrations.transformers._modules import ShardedHead

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Model: TypeAlias = "PreTrainedModel"

# The packages whose forward hooks manage memory, and take any tensors for the output.
_HARMLESS_HOOKS = (
    "torch.distributed.fsdp",
    "torch.distributed._composable.replicate",
    "deepspeed.",
    "trl.models.activation_offloading",
)
TENSOR_PARALLEL_HOOKS = "torch.distributed.tensor"
_ORDINARY_WEIGHTS = ("Parameter", "Tensor", "DTensor", "FakeTensor", "NoneType")


class Obstacle(Exception):
    """Why the head cannot be fused or sharded, and the way out."""


def refusal(model: nn.Module, reason: object) -> ValueError:
    way_out = ". Keep its own head and loss" if isinstance(reason, Unsupported) else ""
    return ValueError(f"use_fused_head cannot handle {type(model).__name__}: {reason}{way_out}")


def language_model(wrapped: nn.Module) -> Model:
    """Return the model inside PEFT's, FSDP's, DDP's or a compiler's wrappers."""
    if not isinstance(wrapped, nn.Module):
        raise TypeError(f"use_fused_head needs a model, got {type(wrapped).__name__}")
    models = [module for module in wrapped.modules() if is_a(module, "PreTrainedModel")]
    if not models or not set(models) <= set(models[0].modules()):
        raise refusal(wrapped, "it does not hold exactly one transformers model")
    return models[0]


def head_path(model: Model) -> str:
    head = model.get_output_embeddings()
    for name, module in model.named_modules():
        if module is head:
            return str(name)
    raise Obstacle("its get_output_embeddings gives no language model's head")


def is_fsdp_unit(module: nn.Module) -> bool:
    return is_a(module, "FSDPModule", "FullyShardedDataParallel")


def adapter_layers(head: nn.Module) -> list[Any]:
    """Return PEFT's layers in the head. Each wraps a `base_layer`."""
    return [module for module in head.modules() if is_a(module, "BaseTunerLayer")]


def comes_from(hook: object, *packages: str) -> bool:
    return str(getattr(hook, "__module__", None)).startswith(packages)


def _forward_name(module: nn.Module) -> str:
    """accelerate's offloading wraps a module's `forward`, and keeps the old one by this name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _check_linear(linear: nn.Linear) -> None:
    forward = vars(linear).get(_forward_name(linear), type(linear).forward)
    is_stock = getattr(forward, "__func__", forward) in (nn.Linear.forward, ShardedHead.forward)
    weight = type(linear._parameters.get("weight")).__name__
    # With a `tp_plan`, transformers only adds the conversions that a DTensor weight needs.
    if not is_stock and (getattr(forward, "__name__", None), weight) != ("tp_forward", "DTensor"):
        raise Obstacle(
            f"its head, a {type(linear).__name__}, has a forward of its own. Give it a plain "
            "nn.Linear"
        )
    if weight not in _ORDINARY_WEIGHTS:
        raise Obstacle(f"its head's weight is a {weight}. Leave the head unquantized")


def _check_adapter(layer: Any) -> None:
    # FSDP2 puts a class of its own in front.
    kind = next(kind for kind in type(layer).__mro__ if "FSDP" not in kind.__name__)
    name = f"{kind.__module__}.{kind.__name__}"
    base = layer.get_base_layer()
    if not all(comes_from(hook, *_HARMLESS_HOOKS) for hook in layer._forward_pre_hooks.values()):
        raise Obstacle("PEFT's adapter_names, or a hook, changes its head's call. Use set_adapter")
    if getattr(base, "data_parallel", None) == "sum":
        raise Obstacle("a PEFT adapter on its head needs data_parallel='mean', not 'sum'")
    if name == "peft.tuners.trainable_tokens.layer.TrainableTokensLayer":
        if base.weight.requires_grad:
            raise Obstacle("it trains its whole head anyway. Leave trainable_token_indices out")
        return
    for variant in getattr(layer, "lora_variant", {}).values():
        name = type(variant).__name__
    if name != "peft.tuners.lora.layer.Linear":
        raise Obstacle(
            f"its head has PEFT's {name}, and only plain LoRA can be fused. "
            "Use that, or take the head out of target_modules and train it with modules_to_save"
        )
    for factor in (*layer.lora_A.values(), *layer.lora_B.values()):
        linears(factor)


def linears(head: Any, *allowed_hooks: str) -> list[nn.Linear]:
    """Return the `nn.Linear`s in `head`. A call of it gives one's output, plus any adapters'."""
    allowed_hooks += _HARMLESS_HOOKS
    is_read = not all(comes_from(hook, *allowed_hooks) for hook in head._forward_hooks.values())
    if is_read or head._backward_hooks or head._backward_pre_hooks:
        raise Obstacle("a hook on its head needs the logits. Remove the hook")
    if isinstance(head, nn.Linear):
        _check_linear(head)
        return [head]
    if is_a(head, "FullyShardedDataParallel", "OptimizedModule"):
        inner = head.children()
    elif is_a(head, "ModulesToSaveWrapper"):
        inner = [head.original_module, *head.modules_to_save.children()]
    elif is_a(head, "TrainableTokensWrapper"):
        inner = [head.token_adapter]
    elif is_a(head, "BaseTunerLayer"):
        _check_adapter(head)
        inner = [head.base_layer]
    else:
        raise Obstacle(f"its head is a {type(head).__name__}. Give it a plain nn.Linear")
    return [linear for module in inner for linear in linears(module)]


def check_head(model: Model, path: str, *allowed_hooks: str) -> None:
    """Raise an `Obstacle` unless the model's head is still at `path`, and can be fused."""
    module = model
    for name in path.split("."):
        if module is not model and is_fsdp_unit(module):
            raise Obstacle(
                f"FSDP frees the head's weight when its {type(module).__name__} returns. Leave "
                "that module to the model's own FSDP unit"
            )
        module = getattr(module, name, None)
    if module is not model.get_output_embeddings():
        raise Obstacle(f"its head is no longer at {path}. Leave the modules above it unwrapped")
    linears(module, *allowed_hooks)


def call_with(head: nn.Module, forward: Function, input: Tensor) -> Any:
    """Call the head with its hooks and wrappers, and run `forward(linear, input)` at its core.

    FSDP and offloading act on that call: the weight is whole only during it, and their backward
    hooks hang on what it returns. PEFT's adapters are passed over.
    """
    is_hooked = head._forward_pre_hooks or head._forward_hooks or "_old_forward" in vars(head)
    if isinstance(head, nn.Linear) and not is_hooked:
        return forward(head, input)  # this much compiles as one graph on every torch
    patch = Patch()
    for layer in adapter_layers(head):
        patch.set(layer, _forward_name(layer), layer.base_layer)
    for linear in linears(head):
        patch.set(linear, _forward_name(linear), partial(forward, linear))
    with patch:
        return head(input)

"""Finds the `nn.Linear`s in a model's head, or says what keeps it from being fused."""

from typing import Any

from torch import nn

from shardloss.integrations.transformers._modules import ShardedHead

# Their forward hooks manage memory, and take any tensors for the output.
_PARAMETER_HOOKS = (
    "torch.distributed.fsdp",
    "torch.distributed._composable.replicate",
    "deepspeed.",
    "trl.models.activation_offloading",
)
_TENSOR_PARALLEL_HOOKS = "torch.distributed.tensor"
_ORDINARY_WEIGHTS = ("Parameter", "Tensor", "DTensor", "FakeTensor", "NoneType")


class Obstacle(Exception):
    """Why the head cannot be fused, and the way out."""


def _kinds(module: nn.Module) -> set[str]:
    return {kind.__name__ for kind in type(module).__mro__}


def _origin(function: object) -> str:
    return getattr(function, "__module__", None) or ""


def switched(model: nn.Module) -> Any:
    """Return the `FusedForward` of `model` or of the model that it wraps, or None."""
    found = (vars(module).get("_shardloss_forward") for module in model.modules())
    return next(filter(None, found), None)


def is_fsdp_unit(module: nn.Module) -> bool:
    return not _kinds(module).isdisjoint({"FSDPModule", "FullyShardedDataParallel"})


def remove_tensor_parallel_hooks(head: nn.Module) -> bool:
    """Remove those that `parallelize_module` added, and return whether there were any."""
    found = False
    for table in (head._forward_pre_hooks, head._forward_hooks):
        for key in [key for key in table if _origin(table[key]).startswith(_TENSOR_PARALLEL_HOOKS)]:
            del table[key]
            found = True
    return found


def forward_name(linear: nn.Module) -> str:
    """accelerate's offloading wraps a module's `forward`, and keeps the old one by this name."""
    return "_old_forward" if "_old_forward" in vars(linear) else "forward"


def _check_linear(linear: nn.Module) -> None:
    own = vars(linear).get(forward_name(linear), type(linear).forward)
    stock = getattr(own, "__func__", own) in (nn.Linear.forward, ShardedHead.forward)
    weight = type(linear._parameters.get("weight")).__name__
    # With a `tp_plan`, transformers only adds the conversions that a DTensor weight needs.
    if not stock and (getattr(own, "__name__", None), weight) != ("tp_forward", "DTensor"):
        raise Obstacle(
            f"its head, a {type(linear).__name__}, has a forward of its own. Give it a plain "
            "nn.Linear"
        )
    if weight not in _ORDINARY_WEIGHTS:
        raise Obstacle(f"its head's weight is a {weight}. Leave the head unquantized")


def is_adapter(module: nn.Module) -> bool:
    """A layer of PEFT's that wraps a `base_layer`."""
    return "BaseTunerLayer" in _kinds(module)


def _check_adapter(layer: Any, hooks: tuple[str, ...]) -> None:
    # FSDP2 puts a class of its own in front.
    own = next(each for each in type(layer).__mro__ if "FSDP" not in each.__name__)
    kind, base = f"{own.__module__}.{own.__name__}", layer.get_base_layer()
    if not all(_origin(each).startswith(hooks) for each in layer._forward_pre_hooks.values()):
        raise Obstacle("PEFT's adapter_names, or a hook, changes its head's call. Use set_adapter")
    if getattr(base, "data_parallel", None) == "sum":
        raise Obstacle("a PEFT adapter on its head needs data_parallel='mean', not 'sum'")
    if kind == "peft.tuners.trainable_tokens.layer.TrainableTokensLayer":
        if base.weight.requires_grad:
            raise Obstacle("it trains its whole head anyway. Leave trainable_token_indices out")
    elif kind != "peft.tuners.lora.layer.Linear" or layer.lora_variant:
        variants = [type(each).__name__ for each in getattr(layer, "lora_variant", {}).values()]
        raise Obstacle(
            f"its head has PEFT's {next(iter(variants), kind)}, and only plain LoRA can be fused. "
            "Use that, or take the head out of target_modules and train it with modules_to_save"
        )
    else:
        for factor in (*layer.lora_A.values(), *layer.lora_B.values()):
            linears(factor)


def linears(head: Any, hooks: tuple[str, ...] = _PARAMETER_HOOKS) -> list[nn.Module]:
    """The `nn.Linear`s in `head`, of which a call returns one's output, plus any adapters'."""
    observed = head._backward_hooks or head._backward_pre_hooks
    if observed or not all(
        _origin(each).startswith(hooks) for each in head._forward_hooks.values()
    ):
        raise Obstacle("a hook on its head needs the logits. Remove the hook")
    kinds, inner = _kinds(head), []
    if isinstance(head, nn.Linear):
        _check_linear(head)
        return [head]
    if not kinds.isdisjoint({"FullyShardedDataParallel", "OptimizedModule"}):
        inner = list(head.children())
    elif "ModulesToSaveWrapper" in kinds:
        inner = [head.original_module, *head.modules_to_save.children()]
    elif "TrainableTokensWrapper" in kinds:
        inner = [head.token_adapter]
    elif is_adapter(head):
        _check_adapter(head, hooks)
        inner = [head.base_layer]
    else:
        raise Obstacle(f"its head is a {type(head).__name__}. Give it a plain nn.Linear")
    return [linear for module in inner for linear in linears(module, hooks)]


def check_head(model: Any, path: str, tensor_parallel: bool = False) -> None:
    """`path` names the head. `tensor_parallel` allows the hooks of `parallelize_module`."""
    module = model
    for name in path.split("."):
        if module is not model and is_fsdp_unit(module):
            raise Obstacle(
                f"FSDP frees the head's weight when its {type(module).__name__} returns. Leave "
                "that module to the model's own FSDP unit"
            )
        module = module._modules.get(name)
        if module is None:
            break
    if module is not model.get_output_embeddings():
        raise Obstacle(f"its head is no longer at {path}. Leave the modules above it unwrapped")
    linears(module, (*_PARAMETER_HOOKS, *[_TENSOR_PARALLEL_HOOKS] * tensor_parallel))

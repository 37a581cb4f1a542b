"""Runs a `linear_` function inside the one call that a step makes of the model's head.

FSDP, offloading and PEFT all act on that call: the weight is whole only during it, and their
backward hooks hang on what it returns.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations._overriding import overridden
from shardloss.integrations._sharded_modules import ShardedHead, plain

# Their forward hooks manage parameters, and take any tensors for the output.
_PARAMETER_HOOKS = (
    "torch.distributed.fsdp",
    "torch.distributed._composable.replicate",
    "deepspeed.",
)
_TENSOR_PARALLEL_HOOKS = "torch.distributed.tensor"
_ORDINARY_WEIGHTS = ("Parameter", "Tensor", "DTensor", "FakeTensor", "NoneType")


class Obstacle(Exception):
    """Why the head cannot be fused, and the way out."""


def _kinds(module: nn.Module) -> set[str]:
    return {kind.__name__ for kind in type(module).__mro__}


def _origin(function: object) -> str:
    return getattr(function, "__module__", None) or ""


def is_fsdp_unit(module: nn.Module) -> bool:
    return not _kinds(module).isdisjoint({"FSDPModule", "FullyShardedDataParallel"})


def tensor_parallel_hooks(head: nn.Module) -> list[tuple[dict[int, Any], int]]:
    """Those that `parallelize_module` added, each as its table and its key."""
    tables = (head._forward_pre_hooks, head._forward_hooks)
    return [
        (table, key)
        for table in tables
        for key, hook in table.items()
        if _origin(hook).startswith(_TENSOR_PARALLEL_HOOKS)
    ]


def _forward_name(linear: nn.Module) -> str:
    """accelerate's offloading wraps a module's `forward`, and keeps the old one by this name."""
    return "_old_forward" if "_old_forward" in vars(linear) else "forward"


def _check_linear(linear: nn.Module) -> None:
    own = vars(linear).get(_forward_name(linear), type(linear).forward)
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


def linears(head: nn.Module, hooks: tuple[str, ...] = _PARAMETER_HOOKS) -> list[nn.Module]:
    """The `nn.Linear`s in `head`, of which a call returns one's output untouched."""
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
        inner = [head.get_submodule("original_module")]
        inner += head.get_submodule("modules_to_save").children()
    elif not kinds.isdisjoint({"BaseTunerLayer", "TrainableTokensWrapper"}):
        raise Obstacle(
            "a PEFT adapter changes its head's logits. Take the head out of target_modules, and "
            "train it with modules_to_save instead"
        )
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


def uncast(returned: Tensor, made: Tensor) -> Tensor:
    """Undoes FSDP's `output_dtype`, and still runs what wrappers hung on `returned`."""
    if returned.dtype == made.dtype:
        return returned
    return torch.where(torch.ones_like(made, dtype=torch.bool), made, returned)


def _is_bare(head: nn.Module) -> bool:
    """A call of it would run nothing but its `forward`."""
    hooked = head._forward_pre_hooks or head._forward_hooks or "_old_forward" in vars(head)
    return isinstance(head, nn.Linear) and not hooked


def _autocasts(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _is_recording(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _in_inputs_dtype(linear: Any, input: Tensor) -> AbstractContextManager[Any]:
    """FSDP's mixed precision does not cast a master weight that it ignores."""
    is_master = getattr(linear, "data_parallel", None) and linear.weight.dtype != input.dtype
    if is_master and input.element_size() == 2 and not _autocasts(input):
        return torch.autocast(input.device.type, input.dtype)
    return nullcontext()


class PostponedHead:
    """Takes the head's place for one forward pass. The real call waits for the labels."""

    def __init__(self, module: nn.Module, skip_ignored: bool, **keywords: Any) -> None:
        self.module, self.skip_ignored, self.keywords = module, skip_ignored, keywords
        self.asked = self.scored = 0
        self.autocasts = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __call__(self, hidden: Tensor) -> DeferredLogits:
        self.asked += 1
        # Some models leave autocast for their head alone.
        self.autocasts = _autocasts(hidden)
        return DeferredLogits(self, hidden)

    def score(
        self, function: Callable[..., Any], hidden: Tensor, target: Tensor, options: dict[str, Any]
    ) -> list[Tensor]:
        """The tensors that `function` returns for the head's weight."""
        if _autocasts(hidden) and not self.autocasts:
            with torch.autocast(hidden.device.type, enabled=False):
                return self.score(function, hidden, target, options)
        self.scored += 1
        if self.scored > 1:
            raise Unsupported("it computes two losses from its head")
        made: list[Tensor] = []

        def fused(linear: Any) -> Callable[[Tensor], tuple[Tensor, ...]]:
            def forward(input: Tensor) -> tuple[Tensor, ...]:
                with _in_inputs_dtype(linear, input):
                    results = function(
                        input,
                        linear.weight,
                        target.to(input.device),
                        linear_bias=linear.bias,
                        skip_ignored=self.skip_ignored and not _is_recording(input),
                        data_parallel=getattr(linear, "data_parallel", None),
                        **self.keywords,
                        **{
                            name: value.to(input.device) if isinstance(value, Tensor) else value
                            for name, value in options.items()
                        },
                    )
                results = [results] if isinstance(results, Tensor) else results
                # A hook on a view is lost when a model or a trainer changes the loss in place.
                made.extend([plain(each).clone() for each in results if each is not None])
                return tuple(made)

            return forward

        if _is_bare(self.module):  # this much compiles as one graph on every torch
            return list(fused(self.module)(hidden))
        with overridden([(x, _forward_name(x), fused(x)) for x in linears(self.module)]):
            returned = self.module(hidden)
        if not made:
            raise Unsupported("a wrapper of its head bypassed the head's forward")
        return [uncast(*pair) for pair in zip(returned, made, strict=True)]

"""Runs a `linear_` function inside the one call that a step makes of the model's head.

FSDP, offloading and PEFT all act on that call: the weight is whole only during it, and their
backward hooks hang on what it returns.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations._fsdp import autocasts, in_dtype_of
from shardloss.integrations._patch import Function, Patch
from shardloss.integrations.transformers._head import forward_name, is_adapter, linears
from shardloss.integrations.transformers._low_rank import with_adapters
from shardloss.integrations.transformers._modules import plain_results


def uncast(returned: Tensor, made: Tensor) -> Tensor:
    """Undoes FSDP's `output_dtype`, and still runs what wrappers hung on `returned`."""
    if returned.dtype == made.dtype:
        return returned
    return torch.where(torch.ones_like(made, dtype=torch.bool), made, returned)


def _is_bare(head: nn.Module) -> bool:
    """A call of it would run nothing but its `forward`."""
    hooked = head._forward_pre_hooks or head._forward_hooks or "_old_forward" in vars(head)
    return isinstance(head, nn.Linear) and not hooked


def _is_recording(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _bias(linear: Any, added: Tensor | None) -> Any:
    """Return the head's bias, plus one that the model adds to its logits."""
    if added is None:
        return linear.bias
    if isinstance(linear.bias, DTensor):
        raise Unsupported("it adds a second bias to a sharded head's")
    added = added.to(linear.weight.device, linear.weight.dtype)
    return added if linear.bias is None else linear.bias + added


class PostponedHead:
    """Takes the head's place for one forward pass. The real call waits for the labels."""

    def __init__(self, module: nn.Module, loss: Any, settings: Any) -> None:
        self.module, self.settings = module, settings
        self.cross_entropy = loss.cross_entropy
        self.asked = self.scored = 0
        self.autocasts = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __call__(self, hidden: Tensor) -> DeferredLogits:
        self.asked += 1
        # Some models leave autocast for their head alone.
        self.autocasts = autocasts(hidden)
        return DeferredLogits(self, hidden)

    def score(
        self, function: Function, hidden: Tensor, target: Tensor, options: dict[str, Any]
    ) -> list[Tensor]:
        """The tensors that `function` returns for the head's weight."""
        if autocasts(hidden) and not self.autocasts:
            with torch.autocast(hidden.device.type, enabled=False):
                return self.score(function, hidden, target, options)
        self.scored += 1
        if self.scored > 1:
            raise Unsupported("it computes two losses from its head")
        made: list[Tensor] = []
        added = options.pop("linear_bias", None)
        adapters: list[Any] = [each for each in self.module.modules() if is_adapter(each)]

        def fused(linear: Any, input: Tensor) -> tuple[Tensor, ...]:
            input, weight = with_adapters(adapters, linear, input)
            # FSDP's mixed precision does not cast a master weight that it ignores.
            with in_dtype_of(input):
                results = function(
                    input,
                    weight,
                    target.to(input.device),
                    linear_bias=_bias(linear, added),
                    skip_ignored=self.settings.skip_ignored and not _is_recording(input),
                    data_parallel=getattr(linear, "data_parallel", None),
                    chunk_size=self.settings.chunk_size,
                    logits_dtype=self.settings.logits_dtype,
                    **{
                        name: value.to(input.device) if isinstance(value, Tensor) else value
                        for name, value in options.items()
                    },
                )
            # A hook on a view is lost when a model or a trainer changes the loss in place.
            made.extend([each.clone() for each in plain_results(results)])
            return tuple(made)

        if _is_bare(self.module):  # this much compiles as one graph on every torch
            return list(fused(self.module, hidden))
        patch = Patch()
        for layer in adapters:
            patch.set(layer, forward_name(layer), layer.base_layer)
        for linear in linears(self.module):
            patch.set(linear, forward_name(linear), partial(fused, linear))
        with patch:
            returned = self.module(hidden)
        if not made:
            raise Unsupported("a wrapper of its head bypassed the head's forward")
        return [uncast(*pair) for pair in zip(returned, made, strict=True)]

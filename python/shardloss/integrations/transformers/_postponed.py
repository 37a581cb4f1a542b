"""Runs a `linear_` function inside the one call that a step makes of the model's head."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map

from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations._operands import Tree, autocasts, map_tensors, matched, moved, plain
from shardloss.integrations._patch import Function
from shardloss.integrations.transformers._head import adapter_layers, call_with, linears
from shardloss.integrations.transformers._peft import with_adapters


def uncast(returned: Tree, made: Tree) -> Tree:
    """Undo FSDP's `output_dtype`, and still run what wrappers hung on the `returned` tensors."""

    def restore(cast: Tensor, exact: Tensor | None) -> Tensor:
        if exact is None or cast.dtype == exact.dtype:
            return cast
        return exact.where(torch.ones_like(exact, dtype=torch.bool), cast)

    return tree_map(restore, returned, made)  # type: ignore[no-any-return]


def _is_recording(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _total_bias(bias: Tensor | None, added: Tensor | None) -> Tensor | None:
    """Return the head's bias, plus one that the model adds to its logits."""
    if added is None:
        return bias
    if isinstance(bias, DTensor):
        raise Unsupported("it adds a second bias to a sharded head's")
    return added if bias is None else bias + added


class PostponedHead:
    """Takes the head's place for one forward pass. The real call waits for the labels."""

    is_called = is_scored = False

    def __init__(self, module: nn.Module, cross_entropy: Function, settings: Any) -> None:
        self.module = module
        self.cross_entropy = cross_entropy  # for a model that calls PyTorch's on the logits
        self.settings = settings
        self.out_features = linears(module)[0].out_features  # some of PEFT's wrappers lack it

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __call__(self, hidden: Tensor) -> DeferredLogits:
        self.is_called = True
        self.autocasts = autocasts(hidden)  # some models leave autocast for their head alone
        return DeferredLogits(self, hidden)

    def score(self, function: Function, hidden: Tensor, options: dict[str, Any]) -> Any:
        """Return what the `linear_` function gives for the head's weight, in plain tensors."""
        if autocasts(hidden) and not self.autocasts:
            with torch.autocast(hidden.device.type, enabled=False):
                return self.score(function, hidden, options)
        if self.is_scored:
            raise Unsupported("it computes two losses from its head")
        self.is_scored = True
        made = []
        layers = adapter_layers(self.module)

        def fused(linear: nn.Linear, input: Tensor) -> Any:
            input, weight = with_adapters(layers, linear, input)
            given = moved(options, input.device)
            bias = _total_bias(linear.bias, given.pop("linear_bias"))
            results = function(
                input,
                matched(weight, input),
                linear_bias=matched(bias, input),
                skip_ignored=self.settings.skip_ignored and not _is_recording(input),
                data_parallel=getattr(linear, "data_parallel", None),
                chunk_size=self.settings.chunk_size,
                logits_dtype=self.settings.logits_dtype,
                **given,
            )
            # A hook on a view is lost when a model or a trainer changes the loss in place.
            made.append(map_tensors(torch.clone, plain(results)))
            return made[0]

        returned = call_with(self.module, fused, hidden)
        if not made:
            raise Unsupported("a wrapper of its head bypassed the head's forward")
        return uncast(returned, made[0])

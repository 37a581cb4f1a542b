"""What a switched Megatron model calls in place of its own methods."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import shardloss
from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations._fsdp import matmul_dtype
from shardloss.integrations._patch import Arguments, Function, Patch
from shardloss.integrations._status import Status
from shardloss.integrations.megatron._obstacles import check_head, head_refusal, observes_logits

_BYPASSED = (
    "an output_processor, a metric of the logits, a patch or this release of Megatron-Core goes "
    "around it"
)


def _head_stats(
    layer: Any, weight: Any, hidden: Tensor, target: Tensor, **options: Any
) -> shardloss.TokenStats:
    """Stand in for a call of the output layer, and for the loss of its logits."""
    # Megatron's DDP drops a weight's `grad` once a fused product has written its `main_grad`.
    weight.zero_out_wgrad = True
    if getattr(getattr(weight, "main_grad", None), "dtype", None) == torch.float32:
        weight.grad_dtype = torch.float32
    is_widened = getattr(layer, "output_dtype", None) == torch.float32
    return shardloss.linear_token_stats(
        hidden,
        weight,
        target,
        linear_bias=None if layer.skip_bias_add else layer.bias,
        logits_dtype=torch.float32 if is_widened else matmul_dtype(hidden),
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
            options.update(logits.options(), chunk_size=self.chunk_size)
            layer, weight = self.model.output_layer, logits.head.weight
            stats = _head_stats(layer, weight, logits.hidden, target, **options)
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
        needs_logits = output_processor is not None or observes_logits()
        if labels is None or not model.post_process or not can_fuse or needs_logits:
            return call()
        check_head(model)
        try:
            with Patch().set(model.output_layer, "forward", self._defer):
                return call()
        except Unsupported as error:
            raise head_refusal(model, error) from error

"""What a switched Megatron model calls in place of its own methods."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

import shardloss
from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations._overriding import given, overridden, place_of
from shardloss.integrations.megatron import _obstacles


class _Projection(NamedTuple):
    """A call of the output layer that has not been made."""

    layer: Any
    weight: Tensor
    chunk_size: int | None

    @property
    def out_features(self) -> int:
        return len(self.weight)

    def stats(self, hidden: Tensor, target: Tensor, **options: Any) -> shardloss.TokenStats:
        layer = self.layer
        # Megatron's DDP drops a weight's `grad` once a fused product has written its `main_grad`.
        self.weight.zero_out_wgrad = True  # type: ignore[attr-defined]
        if getattr(getattr(self.weight, "main_grad", None), "dtype", None) == torch.float32:
            self.weight.grad_dtype = torch.float32  # type: ignore[attr-defined]
        is_widened = getattr(layer, "output_dtype", None) == torch.float32
        products, device = hidden.dtype, hidden.device.type
        if torch.is_autocast_enabled(device):
            products = torch.get_autocast_dtype(device)
        return shardloss.linear_token_stats(
            hidden,
            self.weight,
            target,
            linear_bias=None if layer.skip_bias_add else layer.bias,
            chunk_size=self.chunk_size,
            logits_dtype=torch.float32 if is_widened else products,
            reduce_input_grad=not (layer.sequence_parallel or layer.disable_grad_reduce),
            group=layer.tp_group,
            **options,
        )


class FusedLoss:
    """`compute_language_model_loss`, from `[b, s]` labels and `[s, b, V / tp]` logits."""

    def __init__(self, model: Any) -> None:
        self.model, self.labels_at = model, place_of("labels", model.forward)
        self.needs_head = self.ran = self.warned = False

    @classmethod
    def install(cls, model: Any) -> None:
        if "_shardloss_loss" not in vars(model):
            model.compute_language_model_loss = model._shardloss_loss = loss = cls(model)
            model.register_forward_hook(loss.check_that_it_ran, with_kwargs=True)

    def check_that_it_ran(self, model: Any, args: Any, kwargs: Any, output: Any) -> None:
        ran, self.ran = self.ran, False
        labels = given("labels", self.labels_at, args, kwargs)
        if ran or self.warned or not model.post_process or labels is None:
            return
        self.warned = True
        warnings.warn(
            f"shardloss: {type(model).__name__} was given labels, but did not use the fused "
            f"{'head' if self.needs_head else 'loss'}. An output_processor, a metric of the "
            "logits, a patch or this release of Megatron-Core goes around it",
            stacklevel=2,
        )

    def __call__(self, labels: Tensor, logits: Any, return_argmax: bool = False) -> Any:
        # Megatron takes any negative label, such as BERT's -1, and leaves it to the loss mask.
        target = labels.transpose(0, 1).clamp(min=-1)
        options: dict[str, Any] = {"ignore_index": -1, "argmax": return_argmax}
        deferred = isinstance(logits, DeferredLogits)
        if deferred:
            stats = logits.head.stats(logits.hidden, target, **logits.options(), **options)
        else:
            gathered = logits.shape[-1] == getattr(self.model, "vocab_size", None)
            group = None if gathered else self.model.pg_collection.tp
            options["invariant"] = getattr(self.model.config, "batch_invariant_mode", False)
            stats = shardloss.token_stats(
                logits, target, group=group, inplace_backward=True, **options
            )
        self.ran = self.ran or deferred or not self.needs_head
        loss = (0 - stats.logprob).transpose(0, 1).contiguous()
        return (loss, stats.argmax) if return_argmax else loss


class FusedPostprocess:
    """The method that ends a model, in which the output layer only notes its operands.

    That is a `GPTModel`'s `_postprocess`, which overlapped schedules call directly, and otherwise
    `forward`. Both have `logits, _ = self.output_layer(...)`, and then, if there are labels,
    `self.compute_language_model_loss(labels, logits)`.

    The layer is still called, so that the hooks that gather its weight run.
    """

    def __init__(self, model: Any, stock: Any) -> None:
        self.model, self.stock, self.__wrapped__ = model, stock, stock  # for its signature
        self.labels_at = place_of("labels", self.stock)
        self.chunk_size: int | None = None

    @classmethod
    def install(cls, model: Any, chunk_size: int | None) -> None:
        if "_shardloss_head" not in vars(model):
            name = "_postprocess" if hasattr(model, "_postprocess") else "forward"
            model._shardloss_head = cls(model, getattr(model, name))
            setattr(model, name, model._shardloss_head)
        model._shardloss_head.chunk_size = chunk_size
        model._shardloss_loss.needs_head = True

    def _defer(self, input_: Tensor, weight: Tensor | None = None, **_: Any) -> tuple[Any, None]:
        from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

        layer = self.model.output_layer
        if layer.sequence_parallel:  # its backward pass sums the ranks' gradients, and scatters
            input_ = gather_from_sequence_parallel_region(input_, group=layer.tp_group)
        projection = _Projection(layer, layer.weight if weight is None else weight, self.chunk_size)
        return DeferredLogits(projection, input_), None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        ours = model.compute_language_model_loss is model._shardloss_loss
        unlabelled = not model.post_process or given("labels", self.labels_at, args, kwargs) is None
        needs_logits = kwargs.get("output_processor") is not None or _obstacles.observes_logits()
        if unlabelled or not ours or needs_logits:
            return self.stock(*args, **kwargs)
        _obstacles.check_head(model)
        try:
            with overridden([(model.output_layer, "forward", self._defer)]):
                return self.stock(*args, **kwargs)
        except Unsupported as error:
            raise _obstacles.head_refusal(model, error) from error

"""The `forward` of a switched model. It decides at each call whether the head can be fused."""

import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations._overriding import given, overridden, place_of
from shardloss.integrations.transformers import _data_parallel, _trainer
from shardloss.integrations.transformers._head import Obstacle, check_head, switched
from shardloss.integrations.transformers._loss import (
    Batch,
    CausalLMLoss,
    OnWholeLogits,
    Request,
    calls_loss_function,
    shifts_labels,
)
from shardloss.integrations.transformers._postponed import PostponedHead, uncast
from shardloss.integrations.transformers._sharding import check_shards

_NO_LABELS = (
    "it trains without labels, as under Trainer's compute_loss_func. Build your loss on "
    "token_stats(model, labels=...), or pass label_smoothing or z_loss to use_fused_head"
)
_BYPASSED = (
    "another forward has replaced the fused one, as Liger's patch and TRL's trainers do. For "
    "TRL's, call shardloss.integrations.trl.use_fused_head(trainer)"
)
_MIXED = (
    "its code reads the sharded weight of its head or embedding, and does not call the module. "
    "Gemma 4 does so when it is given inputs_embeds. Pass input_ids, or leave the head unsharded"
)


def refusal(model: nn.Module, reason: object) -> ValueError:
    way_out = ". Keep its own head and loss" if isinstance(reason, Unsupported) else ""
    return ValueError(f"use_fused_head cannot handle {type(model).__name__}: {reason}{way_out}")


def language_model(wrapped: nn.Module) -> tuple[Any, str]:
    """The model inside PEFT's, FSDP's, DDP's or a compiler's wrappers, and its head's path."""
    from transformers import PreTrainedModel

    if not isinstance(wrapped, nn.Module):
        raise TypeError(f"use_fused_head needs a model, got {type(wrapped).__name__}")
    models = [each for each in wrapped.modules() if isinstance(each, PreTrainedModel)]
    if not models or not set(models) <= set(models[0].modules()):
        raise refusal(wrapped, "it does not hold exactly one transformers model")
    model: Any = models[0]
    head = model.get_output_embeddings()
    path = next((name for name, module in model.named_modules() if module is head), None)
    if not path:
        raise refusal(model, "its get_output_embeddings gives no language model's head")
    return model, path


@torch.compiler.assume_constant_result  # so that it warns while a graph is traced
def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def obstacle(model: Any, path: str, tensor_parallel: bool = False) -> str:
    """What keeps the head from being fused now, or an empty string."""
    if shifts_labels(model) is None:
        return "its loss_function is no standard one. Build yours on token_stats"
    try:
        check_head(model, path, tensor_parallel)
    except Obstacle as error:
        return str(error)
    return ""


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if isinstance(item, DeferredLogits) else item for item in output)
    return type(output)(**{k: v for k, v in output.items() if not isinstance(v, DeferredLogits)})


class FusedForward:
    """An object, because a bound method would not survive pickling."""

    logits_dtype: torch.dtype | None = None  # pickles of format 2 lack it
    chunk_size: int | None
    skip_ignored: bool
    eval_logits: bool

    def __init__(self, model: nn.Module, path: str) -> None:
        self.model, self.path = model, path
        self.inner = vars(model).get("forward")  # such as accelerate's wrappers
        if self.inner == MethodType(type(model).forward, model):
            self.inner = None
        self.labels_at = place_of("labels", MethodType(type(model).forward, model))
        self.warned: list[str] = []
        self.__name__ = "forward"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _trainer.patch()

    def install(self) -> "FusedForward":
        model = self.model
        model.forward = self
        vars(model)["_shardloss_forward"] = self  # wrappers may hide `forward`
        model.register_forward_pre_hook(self.before, with_kwargs=True)
        model.register_forward_hook(self.after, with_kwargs=True)
        _trainer.patch()
        return self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Trainers and `generate()` read the model's arguments off its signature."""
        return self.inner or MethodType(type(self.model).forward, self.model)

    def _stock(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.inner is None:
            return type(model).forward(model, *args, **kwargs)
        return self.inner(*args, **kwargs)

    def _unfused(self, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the stock forward. A model's own cross-entropy still gets our options."""
        loss = model.loss_function
        is_ours = isinstance(loss, CausalLMLoss)
        differs = is_ours and (isinstance(loss, Request) or loss.label_smoothing or loss.z_loss)
        if not differs or calls_loss_function(model):
            return self._stock(model, args, kwargs)
        with OnWholeLogits(loss, model.get_output_embeddings().out_features):
            return self._stock(model, args, kwargs)

    def _warn_once(self, cause: str, effect: str = "runs without the fused head") -> None:
        if cause not in self.warned:
            self.warned.append(cause)
            _warn(f"shardloss: {type(self.model).__name__} {effect}, because {cause}")

    def before(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """A shallow copy, such as a replica of `nn.DataParallel`, shares this object."""
        if not torch.compiler.is_compiling():
            vars(model)["_shardloss_entered"] = False
        return None if model is self.model else (args, {**kwargs, "shardloss_model": model})

    def after(self, model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if torch.compiler.is_compiling() or kwargs.get("labels") is None:
            return
        if not vars(model).get("_shardloss_entered", True):
            self._warn_once(_BYPASSED)

    def __call__(
        self, *args: Any, shardloss_model: Any = None, shardloss_request: Any = None, **kwargs: Any
    ) -> Any:
        model = self.model if shardloss_model is None else shardloss_model
        model.__dict__["_shardloss_entered"] = True
        if not torch.compiler.is_compiling():
            check_shards(model)
        if (own := _data_parallel.setting(model)) is not None and (cause := own.before_forward()):
            self._warn_once(cause, "holds its whole head despite data_parallel")
        if kwargs.get("inputs_embeds") is None or torch.compiler.is_compiling():
            return self._choose(model, shardloss_request, args, kwargs)
        try:
            with overridden([] if own is None else own.placeholder_rows()):
                return self._choose(model, shardloss_request, args, kwargs)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise refusal(model, _MIXED) from error

    def _choose(self, model: Any, request: Request | None, args: Any, kwargs: Any) -> Any:
        labels = given("labels", self.labels_at, args, kwargs)
        if request is not None:
            request.labels, request.shifts = labels, shifts_labels(model) is not False
            return self._serve(model, request, args, kwargs)
        if kwargs.get("fused_lm_head"):  # TRL's forward, which never calls the head
            return self._stock(model, args, kwargs)
        if labels is not None and (model.training or not self.eval_logits):
            return self._run(model, obstacle(model, self.path), args, kwargs)
        if model.training and torch.is_grad_enabled():
            self._warn_once(_NO_LABELS)
        return (self._stock if labels is None else self._unfused)(model, args, kwargs)

    def _serve(self, model: Any, request: Request, args: Any, kwargs: dict[str, Any]) -> Any:
        cause, loss_function = obstacle(model, self.path), model.loss_function
        model.loss_function = request
        try:
            self._run(model, cause, args, kwargs)
        finally:
            model.loss_function = loss_function
        if not request.results:
            raise refusal(model, Unsupported("it computes no cross-entropy of its logits"))
        return tuple(request.results)  # returned too, for the hooks of FSDP and DDP

    def _run(self, model: Any, cause: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if cause:
            self._warn_once(cause)
            return self._unfused(model, args, kwargs)
        above, _, name = self.path.rpartition(".")
        siblings = model.get_submodule(above)._modules
        keywords = {"chunk_size": self.chunk_size, "logits_dtype": self.logits_dtype}
        loss = model.loss_function
        loss = loss if isinstance(loss, CausalLMLoss) else CausalLMLoss()
        siblings[name] = head = PostponedHead(siblings[name], loss, self.skip_ignored, **keywords)
        try:
            output = self._stock(model, args, kwargs)
        except Unsupported as error:
            raise refusal(model, error) from error
        finally:
            siblings[name] = head.module
        if not head.asked:
            self._warn_once("its forward does not call the module that get_output_embeddings gives")
        elif not head.scored:
            raise refusal(model, Unsupported("it computes no cross-entropy of its head's logits"))
        return _without_logits(output)


def check_switched(model: nn.Module, labels: Tensor) -> None:
    if not switched(model):
        raise ValueError(
            f"{type(model).__name__} has no fused head. Call use_fused_head(model) first"
        )
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a tensor, got {type(labels).__name__}")


def results_of(
    model: nn.Module, function: Callable[[Batch], list[Tensor]], labels: Tensor, inputs: Any
) -> list[Tensor]:
    """Runs a switched model, inside its wrappers, with `function` in place of its loss."""
    request = Request(function)
    returned = model(**inputs, labels=labels, shardloss_request=request)
    if not request.results:
        raise RuntimeError(
            f"the call did not reach the fused head: another forward has replaced that of "
            f"{type(model).__name__}"
        )
    results = [uncast(*pair) for pair in zip(returned, request.results, strict=True)]
    if hasattr(switched(model).model, "hf_device_map"):
        results = [each.to(labels.device) for each in results]
    if results[0].dim() and results[0].shape[-1] > labels.shape[-1]:  # PEFT's learned prompt
        return [each[..., -labels.shape[-1] :] for each in results]
    return results

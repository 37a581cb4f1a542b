"""The `forward` of a switched model. It decides at each call whether the head can be fused."""

import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations._overriding import given, place_of
from shardloss.integrations._transformers import data_parallel
from shardloss.integrations._transformers.head import Obstacle, check_head
from shardloss.integrations._transformers.loss import Batch, Request, has_standard_loss
from shardloss.integrations._transformers.postponed import PostponedHead, uncast
from shardloss.integrations._transformers.sharding import check_shards

_NO_LABELS = (
    "it trains without labels, as under Trainer's compute_loss_func. Build your loss on "
    "token_stats(model, labels=...), or pass label_smoothing or z_loss to use_fused_head"
)
_BYPASSED = (
    "another forward has replaced the fused one, as Liger's patch and TRL's trainers do. For "
    "TRL's, call shardloss.integrations.trl.use_fused_head(trainer)"
)


def refusal(model: nn.Module, reason: object) -> ValueError:
    way_out = ". Keep its own head and loss" if isinstance(reason, Unsupported) else ""
    return ValueError(f"use_fused_head cannot handle {type(model).__name__}: {reason}{way_out}")


def causal_lm(wrapped: nn.Module) -> tuple[Any, str]:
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
    if not path or model.config.is_encoder_decoder:
        raise refusal(model, "it is no causal LM whose output head is a plain nn.Linear")
    return model, path


@torch.compiler.assume_constant_result  # so that it warns while a graph is traced
def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def obstacle(model: Any, path: str, tensor_parallel: bool = False) -> str:
    """What keeps the head from being fused now, or an empty string."""
    if not has_standard_loss(model):
        return "its loss_function is not the standard causal one. Build yours on token_stats"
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

    def __init__(
        self,
        model: nn.Module,
        path: str,
        chunk_size: int | None,
        logits_dtype: torch.dtype | None,
        skip: bool,
        eval_logits: bool,
    ) -> None:
        self.model, self.path, self.logits_dtype = model, path, logits_dtype
        self.chunk_size, self.skip_ignored, self.eval_logits = chunk_size, skip, eval_logits
        self.inner = vars(model).get("forward")  # such as accelerate's wrappers
        if self.inner == MethodType(type(model).forward, model):
            self.inner = None
        self.labels_at = place_of("labels", MethodType(type(model).forward, model))
        self.warned: list[str] = []
        self.__name__ = "forward"

    def install(self) -> None:
        model = self.model
        model.forward = self
        vars(model)["_shardloss_forward"] = self  # wrappers may hide `forward`
        model.register_forward_pre_hook(self.before, with_kwargs=True)
        model.register_forward_hook(self.after, with_kwargs=True)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Trainers and `generate()` read the model's arguments off its signature."""
        return self.inner or MethodType(type(self.model).forward, self.model)

    def _stock(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.inner is None:
            return type(model).forward(model, *args, **kwargs)
        return self.inner(*args, **kwargs)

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
        if (own := data_parallel.setting(model)) is not None and (cause := own.before_forward()):
            self._warn_once(cause, "holds its whole head despite data_parallel")
        labels = given("labels", self.labels_at, args, kwargs)
        if shardloss_request is not None:
            return self._serve(model, shardloss_request, args, kwargs)
        if kwargs.get("fused_lm_head"):  # TRL's forward, which never calls the head
            return self._stock(model, args, kwargs)
        if labels is not None and (model.training or not self.eval_logits):
            return self._run(model, obstacle(model, self.path), args, kwargs)
        if model.training and torch.is_grad_enabled():
            self._warn_once(_NO_LABELS)
        return self._stock(model, args, kwargs)

    def _serve(self, model: Any, request: Request, args: Any, kwargs: dict[str, Any]) -> Any:
        cause, loss_function = obstacle(model, self.path), model.loss_function
        model.loss_function = request
        try:
            self._run(model, cause, args, kwargs)
        finally:
            model.loss_function = loss_function
        if not request.results:
            raise refusal(model, Unsupported("it does not call its loss_function"))
        return tuple(request.results)  # returned too, for the hooks of FSDP and DDP

    def _run(self, model: Any, cause: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if cause:
            self._warn_once(cause)
            return self._stock(model, args, kwargs)
        above, _, name = self.path.rpartition(".")
        siblings = model.get_submodule(above)._modules
        keywords = {"chunk_size": self.chunk_size, "logits_dtype": self.logits_dtype}
        siblings[name] = head = PostponedHead(siblings[name], self.skip_ignored, **keywords)
        try:
            output = self._stock(model, args, kwargs)
        except Unsupported as error:
            raise refusal(model, error) from error
        finally:
            siblings[name] = head.module
        if not head.asked:
            self._warn_once("its forward does not call the module that get_output_embeddings gives")
        elif not head.scored:
            raise refusal(model, Unsupported("it does not pass its head's logits to loss_function"))
        return _without_logits(output)


def switched(model: nn.Module) -> FusedForward | None:
    """That of `model`, or of the model that it wraps."""
    found = (vars(module).get("_shardloss_forward") for module in model.modules())
    return next(filter(None, found), None)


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
    if results[0].dim() and results[0].shape[-1] > labels.shape[-1]:  # PEFT's learned prompt
        return [each[..., -labels.shape[-1] :] for each in results]
    return results

"""The `forward` of a switched model. It decides at each call whether the head can be fused."""

import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations._overriding import given, place_of
from shardloss.integrations._transformers import data_parallel
from shardloss.integrations._transformers.head import Obstacle, PostponedHead, check_head
from shardloss.integrations._transformers.loss import StatsRecorder, StatsRequest, has_standard_loss
from shardloss.integrations._transformers.sharding import check_shards

_NO_LABELS = (
    "it trains without labels. If Trainer's label_smoothing_factor or compute_loss_func takes "
    "them away, drop that, and pass label_smoothing or z_loss to use_fused_head. For a loss of "
    "your own, use token_stats(model, labels=...)"
)
_BYPASSED = (
    "another forward has replaced the fused one, as TRL's trainers and Liger's patch do. "
    "use_fused_head and its options have no effect there"
)


def refusal(model: nn.Module, reason: object) -> ValueError:
    way_out = ". Keep its own head and loss" if isinstance(reason, Unsupported) else ""
    return ValueError(f"use_fused_head cannot handle {type(model).__name__}: {reason}{way_out}")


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
        self, *args: Any, shardloss_model: Any = None, shardloss_stats: Any = None, **kwargs: Any
    ) -> Any:
        model = self.model if shardloss_model is None else shardloss_model
        model.__dict__["_shardloss_entered"] = True
        if not torch.compiler.is_compiling():
            check_shards(model)
        if (own := data_parallel.setting(model)) is not None and (cause := own.before_forward()):
            self._warn_once(cause, "holds its whole head despite data_parallel")
        labels = given("labels", self.labels_at, args, kwargs)
        if shardloss_stats is not None:
            return self._stats(model, shardloss_stats, args, kwargs)
        if labels is not None and (model.training or not self.eval_logits):
            return self._run(model, obstacle(model, self.path), args, kwargs)
        if model.training and torch.is_grad_enabled():
            self._warn_once(_NO_LABELS)
        return self._stock(model, args, kwargs)

    def _stats(self, model: Any, request: StatsRequest, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, loss_function = StatsRecorder(request.options), model.loss_function
        cause = obstacle(model, self.path)
        model.loss_function = recorder
        try:
            self._run(model, cause, args, kwargs)
        finally:
            model.loss_function = loss_function
        if not recorder.results:
            raise refusal(model, Unsupported("it does not call its loss_function"))
        request.made = recorder.results
        return tuple(recorder.results)  # returned too, for the hooks of FSDP and DDP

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

"""The `forward` of a switched model. It decides at each call whether the head can be fused."""

import functools
import inspect
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations._patch import Arguments, Function
from shardloss.integrations._status import Status
from shardloss.integrations.transformers._data_parallel import before_forward
from shardloss.integrations.transformers._head import Obstacle, check_head, switched
from shardloss.integrations.transformers._loss import (
    CausalLMLoss,
    Loss,
    OnWholeLogits,
    Request,
    Scorer,
    calls_loss_function,
    shifts_labels,
)
from shardloss.integrations.transformers._postponed import PostponedHead, uncast
from shardloss.integrations.transformers._sharding import check_shards
from shardloss.integrations.transformers._trainer import patch_trainer

TRL_KEY = "_shardloss_trl"  # of a model that the TRL adapter serves
_NO_LABELS = (
    "it trains without labels, as under Trainer's compute_loss_func. Build your loss on "
    "token_stats(model, labels=...), or pass label_smoothing or z_loss to use_fused_head"
)
_FOR_LIGER = "Pass fused_linear_cross_entropy=False to Liger's patch, or in liger_kernel_config"
_BYPASSED = (
    f"other code computes its loss, as Liger's and TRL's do. {_FOR_LIGER}. For TRL, call "
    "shardloss.integrations.trl.use_fused_head(trainer); its losses take no options of ours"
)
_HEAD_NOT_CALLED = (
    "its forward does not call the module that get_output_embeddings gives, as under Liger. "
    + _FOR_LIGER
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


def obstacle(model: Any, path: str, at_switch: bool = False) -> str:
    """What keeps the head from being fused now, or an empty string."""
    if at_switch and "liger_kernel" in str(inspect.unwrap(model.forward).__module__):
        return f"Liger has replaced its forward. {_FOR_LIGER}"
    if shifts_labels(model) is None:
        return "its loss_function is no standard one. Build yours on token_stats"
    try:
        check_head(model, path, tensor_parallel=at_switch)
    except Obstacle as error:
        return str(error)
    return ""


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if isinstance(item, DeferredLogits) else item for item in output)
    return type(output)(**{k: v for k, v in output.items() if not isinstance(v, DeferredLogits)})


def _unfused(model: Any, call: Function) -> Any:
    """Make the stock call. A model's own cross-entropy still gets our options."""
    loss = model.loss_function
    differs = isinstance(loss, Request) or (isinstance(loss, Loss) and _options(loss))
    if not differs or calls_loss_function(model):
        return call()
    with OnWholeLogits(loss, model.get_output_embeddings().out_features):
        return call()


def _options(loss: object) -> str:
    return " and ".join(name for name in ("label_smoothing", "z_loss") if getattr(loss, name, 0))


@functools.cache
def _unbound(stock: Function) -> Function:
    @functools.wraps(stock)
    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        return model._shardloss_forward(*args, **kwargs)

    return forward


class FusedForward:
    """An object, because a bound method would not survive pickling."""

    __name__ = "forward"
    logits_dtype: torch.dtype | None = None  # pickles of format 2 lack it
    chunk_size: int | None
    skip_ignored: bool
    eval_logits: bool

    def __init__(self, model: Any, path: str) -> None:
        self.model, self.path = model, path
        stock = MethodType(type(model).forward, model)
        self.inner = None if model.forward == stock else model.forward  # accelerate's wrappers, say
        self.arguments = Arguments(stock)
        self.status = Status(f"the fused head of {type(model).__name__}")
        self.is_entered = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy reports for itself."""
        return {k: v for k, v in vars(self).items() if k not in ("arguments", "status")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        FusedForward.__init__(self, state["model"], state["path"])
        vars(self).update(state)
        patch_trainer()

    def install(self) -> "FusedForward":
        model = self.model
        model.forward = model._shardloss_forward = self  # wrappers may hide `forward`
        model.register_forward_pre_hook(self.before, with_kwargs=True)
        # Not on the model, whose hooks PEFT skips. Whatever replaces `forward` calls the body.
        body = getattr(model.base_model, "decoder", model.base_model)
        body.register_forward_hook(self.after, with_kwargs=True)
        patch_trainer()
        return self

    @property
    def __wrapped__(self) -> Function:
        """Trainers and `generate()` read the model's arguments off its signature."""
        return self.inner or MethodType(type(self.model).forward, self.model)

    @property
    def __func__(self) -> Function:
        """accelerate's mixed precision wraps this and binds it, so a deep copy binds it anew.

        A wrapper of the object itself would run the original's weights in every copy.
        """
        return _unbound(type(self.model).forward)

    def __eq__(self, other: object) -> bool:
        """accelerate unwraps until it meets what equals the model's former `forward`."""
        return other is self or other is self.__func__

    __hash__ = object.__hash__

    def _bypassed(self, cause: str) -> None:
        """Report training that goes without our loss, and so without its options."""
        lost = _options(self.model.loss_function)
        if lost or TRL_KEY not in vars(self.model):
            self.status.missed(cause, lost)

    def _expect_loss(self, output: Any, cause: str) -> None:
        """Another forward pass may yet bring the loss, so the backward pass has the verdict."""

        def judge(grad: Tensor) -> None:
            loss = self.model.loss_function
            if not (self.status.has_trained or getattr(loss, "has_trained", False)):
                self._bypassed(cause)

        if not torch.compiler.is_compiling() and output[0].requires_grad:
            output[0].register_hook(judge)

    def before(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """A shallow copy, such as a replica of `nn.DataParallel`, shares this object."""
        return None if model is self.model else (args, {**kwargs, "shardloss_model": model})

    def after(self, body: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        """Notice a training pass through the model's body that has not come through here."""
        was_entered, self.is_entered = self.is_entered, False
        if was_entered or not (body.training and torch.is_grad_enabled()):
            return
        if inspect.unwrap(self.model.forward, stop=self.__eq__) == self:
            self._expect_loss(output, _BYPASSED)
        else:
            self._bypassed(_BYPASSED)

    def __call__(
        self, *args: Any, shardloss_model: Any = None, shardloss_request: Any = None, **kwargs: Any
    ) -> Any:
        model = self.model if shardloss_model is None else shardloss_model
        self.is_entered = True
        if not torch.compiler.is_compiling():
            check_shards(model)
        stock = self.inner or functools.partial(type(model).forward, model)
        call = functools.partial(stock, *args, **kwargs)
        given = self.arguments.bind(args, kwargs)
        patch = before_forward(model, self.status, given)
        if given.get("inputs_embeds") is None or torch.compiler.is_compiling():
            return self._choose(model, shardloss_request, call, given)
        try:
            with patch:
                return self._choose(model, shardloss_request, call, given)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise refusal(model, _MIXED) from error

    def _choose(self, model: Any, request: Request | None, call: Function, given: Any) -> Any:
        labels = given.get("labels")
        if request is not None:
            request.labels, request.shifts = labels, shifts_labels(model) is not False
            return self._serve(model, request, call)
        trains = model.training and torch.is_grad_enabled()
        if given.get("fused_lm_head"):  # TRL's forward, which never calls the head
            if trains:
                self._bypassed(_BYPASSED)
            return call()
        if labels is not None and (model.training or not self.eval_logits):
            return self._run(model, obstacle(model, self.path), call)
        output = call() if labels is None else _unfused(model, call)
        if trains:
            self.status.missed(_NO_LABELS)
            self._expect_loss(output, _NO_LABELS)
        return output

    def _serve(self, model: Any, request: Request, call: Function) -> Any:
        cause, loss_function = obstacle(model, self.path), model.loss_function
        model.loss_function = request
        try:
            self._run(model, cause, call)
        finally:
            model.loss_function = loss_function
        if not request.results:
            raise refusal(model, Unsupported("it computes no cross-entropy of its logits"))
        return tuple(request.results)  # returned too, for the hooks of FSDP and DDP

    def _run(self, model: Any, cause: str, call: Function) -> Any:
        if cause:
            self.status.missed(cause)
            return _unfused(model, call)
        above, _, name = self.path.rpartition(".")
        siblings = model.get_submodule(above)._modules
        loss = model.loss_function
        loss = loss if isinstance(loss, Loss) else CausalLMLoss()
        loss.has_trained = False
        siblings[name] = head = PostponedHead(siblings[name], loss, self)
        try:
            output = call()
        except Unsupported as error:
            raise refusal(model, error) from error
        finally:
            siblings[name] = head.module
        if head.scored:
            self.status.ran()
        elif head.asked:
            raise refusal(model, Unsupported("it computes no cross-entropy of its head's logits"))
        elif loss.has_trained or not torch.is_grad_enabled():
            self.status.missed(_HEAD_NOT_CALLED)
        else:
            self._bypassed(_HEAD_NOT_CALLED)
        return _without_logits(output)


def check_switched(model: nn.Module, labels: Tensor) -> None:
    if not switched(model):
        raise ValueError(
            f"{type(model).__name__} has no fused head. Call use_fused_head(model) first"
        )
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a tensor, got {type(labels).__name__}")


def results_of(model: nn.Module, function: Scorer, labels: Tensor, inputs: Any) -> list[Tensor]:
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

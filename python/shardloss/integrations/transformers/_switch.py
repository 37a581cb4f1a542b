"""The `forward` of a switched model. It decides at each call whether the head can be fused."""

import functools
import inspect
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations._patch import Arguments, Function
from shardloss.integrations._status import Status
from shardloss.integrations.transformers._head import Model, Obstacle, check_head, refusal
from shardloss.integrations.transformers._loss import (
    CausalLMLoss,
    Loss,
    calls_loss_function,
    shifts_labels,
)
from shardloss.integrations.transformers._postponed import PostponedHead
from shardloss.integrations.transformers._requests import RequestedLoss
from shardloss.integrations.transformers._sharding import before_forward
from shardloss.integrations.transformers._trainer import patch_trainer

TRL_KEY = "_shardloss_trl"  # of a model that the TRL adapter serves
FOR_LIGER = "Pass fused_linear_cross_entropy=False to Liger's patch, or in liger_kernel_config"
_NO_LABELS = (
    "it trains without labels, as under Trainer's compute_loss_func. Build your loss on "
    "token_stats(model, labels=...), or pass label_smoothing or z_loss to use_fused_head"
)
_BYPASSED = (
    f"other code computes its loss, as Liger's and TRL's do. {FOR_LIGER}. For TRL, call "
    "shardloss.integrations.trl.use_fused_head(trainer); its losses take no options of ours"
)
_HEAD_NOT_CALLED = (
    "its forward does not call the module that get_output_embeddings gives, as under Liger. "
    + FOR_LIGER
)
_MIXED = (
    "its code reads the sharded weight of its head or embedding, and does not call the module. "
    "Gemma 4 does so when it is given inputs_embeds. Pass input_ids, or leave the head unsharded"
)


def check_fusible(model: Model, path: str, *allowed_hooks: str) -> None:
    if shifts_labels(model.loss_function) is None:
        raise Obstacle("its loss_function is no standard one. Build yours on token_stats")
    check_head(model, path, *allowed_hooks)


def _given_options(loss: object) -> str:
    return " and ".join(name for name in ("label_smoothing", "z_loss") if getattr(loss, name, 0))


class _OnWholeLogits(TorchFunctionMode):
    """Hands a model's own cross-entropy over its vocabulary to its `loss_function`."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.cross_entropy:  # noqa: SIM102
            if args[0].shape[-1] == self.model.get_output_embeddings().out_features:
                func = self.model.loss_function.cross_entropy
        return func(*args, **(kwargs or {}))


def _unfused(model: Model, call: Function) -> Any:
    """Make the stock call. A model's own cross-entropy still gets our options."""
    loss = model.loss_function
    differs = isinstance(loss, RequestedLoss) or (isinstance(loss, Loss) and _given_options(loss))
    if not differs or calls_loss_function(model):
        return call()
    with _OnWholeLogits(model):
        return call()


@functools.cache
def _unbound(stock: Function) -> Function:
    @functools.wraps(stock)
    def forward(model: Model, *args: Any, **kwargs: Any) -> Any:
        return model._shardloss_forward(*args, **kwargs)

    return forward


class FusedForward:
    """A model's `forward`. It is an object, because a bound method would not survive pickling."""

    __name__ = "forward"
    logits_dtype: torch.dtype | None = None
    chunk_size: int | None
    skip_ignored: bool
    eval_logits: bool

    def __init__(self, model: Model, path: str) -> None:
        self.model = model
        self.path = path
        stock = MethodType(type(model).forward, model)
        self.inner = None if model.forward == stock else model.forward  # accelerate's wrappers, say
        self.arguments = Arguments(stock)
        self.status = Status(f"the fused head of {type(model).__name__}")
        self.is_entered = False
        patch_trainer()

    def __setstate__(self, state: dict[str, Any]) -> None:
        FusedForward.__init__(self, state["model"], state["path"])
        vars(self).update(state, status=self.status)  # a copy reports for itself

    def install(self) -> "FusedForward":
        model = self.model
        model.forward = model._shardloss_forward = self  # wrappers may hide `forward`
        model.register_forward_pre_hook(self.before, with_kwargs=True)
        # Not on the model, whose hooks PEFT skips. Whatever replaces `forward` calls the body.
        body = getattr(model.base_model, "decoder", model.base_model)
        body.register_forward_hook(self.after, with_kwargs=True)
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
        lost = _given_options(self.model.loss_function)
        if lost or TRL_KEY not in vars(self.model):
            self.status.missed(cause, lost)

    def _expect_loss(self, output: Any, cause: str) -> None:
        """Report `cause` in the backward pass, unless another forward pass has brought our loss."""

        def judge(grad: Tensor) -> None:
            loss = self.model.loss_function
            if not (self.status.has_trained or getattr(loss, "has_trained", False)):
                self._bypassed(cause)

        if not torch.compiler.is_compiling() and output[0].requires_grad:
            output[0].register_hook(judge)

    def before(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Name a shallow copy, such as a replica of `nn.DataParallel`, which shares this object."""
        return None if model is self.model else (args, {**kwargs, "shardloss_model": model})

    def after(self, body: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        """Notice a training pass through the model's body that has not come through here."""
        if not self.is_entered and body.training and torch.is_grad_enabled():
            if inspect.unwrap(self.model.forward, stop=self.__eq__) == self:
                self._expect_loss(output, _BYPASSED)
            else:
                self._bypassed(_BYPASSED)
        self.is_entered = False

    def __call__(
        self, *args: Any, shardloss_model: Any = None, shardloss_request: Any = None, **kwargs: Any
    ) -> Any:
        model = self.model if shardloss_model is None else shardloss_model
        self.is_entered = True
        stock = self.inner or functools.partial(type(model).forward, model)
        call = functools.partial(stock, *args, **kwargs)
        given = self.arguments.bind(args, kwargs)
        try:
            with before_forward(model, self.status, given):
                if shardloss_request is None:
                    return self._for_loss(model, call, given)
                return self._for_request(model, call, shardloss_request, given["labels"])
        except Unsupported as error:
            raise refusal(model, error) from error
        except RuntimeError as error:
            if given.get("inputs_embeds") is not None and "Tensor and DTensor" in str(error):
                raise refusal(model, _MIXED) from error
            raise

    def _for_loss(self, model: Model, call: Function, given: dict[str, Any]) -> Any:
        trains = model.training and torch.is_grad_enabled()
        if given.get("fused_lm_head"):  # TRL's forward, which never calls the head
            if trains:
                self._bypassed(_BYPASSED)
            return call()
        if given.get("labels") is not None:
            is_fused = model.training or not self.eval_logits
            return self._fused(model, call) if is_fused else _unfused(model, call)
        output = call()
        if trains:
            self.status.missed(_NO_LABELS)
            self._expect_loss(output, _NO_LABELS)
        return output

    def _for_request(
        self, model: Model, call: Function, request: RequestedLoss, labels: Tensor
    ) -> Any:
        loss_function = model.loss_function
        request.labels = labels
        request.shifts = shifts_labels(loss_function) is not False
        model.loss_function = request
        try:
            self._fused(model, call)
        finally:
            model.loss_function = loss_function
        if request.results is None:
            raise Unsupported("it computes no cross-entropy of its logits")
        return request.results  # returned too, for the hooks of FSDP and DDP

    def _fused(self, model: Model, call: Function) -> Any:
        """Make the call with a postponed head. If that cannot be, say why, and build the logits."""
        try:
            check_fusible(model, self.path)
        except Obstacle as cause:
            self.status.missed(str(cause))
            return _unfused(model, call)
        above, _, name = self.path.rpartition(".")
        siblings = model.get_submodule(above)._modules
        loss = model.loss_function if isinstance(model.loss_function, Loss) else CausalLMLoss()
        loss.has_trained = False
        siblings[name] = head = PostponedHead(siblings[name], loss.cross_entropy, self)
        try:
            output = call()
        finally:
            siblings[name] = head.module
        if head.is_scored:
            self.status.ran()
        elif head.is_called:
            raise Unsupported("it computes no cross-entropy of its head's logits")
        elif loss.has_trained or not torch.is_grad_enabled():
            self.status.missed(_HEAD_NOT_CALLED)
        else:
            self._bypassed(_HEAD_NOT_CALLED)
        return tree_map_only(DeferredLogits, lambda logits: None, output)

"""Refuses a gradient of a `data_parallel` head that did not come from shardloss.

FSDP ignores that head, so nobody averages what other code sends to it: a reader that gathers the
weight would train each shard on one rank's batch. Our calls all go through one alias of the
parameter, and a hook on the parameter accepts only what that alias sent.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardloss._loss.autograd import linear_map

_KEY = object()  # of the guard among a tensor's hooks
_OTHER_READER = (
    "code outside shardloss has used the weight or the bias of a head that is sharded with "
    "data_parallel, so its gradient would miss the other ranks' batches. Under a TRL trainer, call "
    "shardloss.integrations.trl.use_fused_head(trainer). Otherwise call the head, or pass its "
    "weight unchanged to one of shardloss's functions, or leave data_parallel out"
)


def _alias(tensor: Tensor) -> Any:
    """Unlike a view, it keeps its node when an optimizer changes the parameter."""
    return linear_map(tensor, lambda grad: grad)


class _Guard:
    __torch_unserializable__ = True  # or pickling warns. A loaded module makes a new one

    def __init__(self, tensor: Tensor) -> None:
        self.tensor_id = tensor._cdata
        self.alias: Callable[[], Any] = lambda: None  # it lives while some graph uses it
        self.sent: Tensor | None = None

    def admit(self, parameter: Any) -> Tensor:
        """Return the parameter, for a use whose gradient is right on all ranks."""
        if not (torch.is_grad_enabled() and parameter.requires_grad):
            return parameter  # type: ignore[no-any-return]
        alias = self.alias()
        if alias is None or not alias._local_tensor.is_set_to(parameter._local_tensor):
            alias = _alias(parameter)
            alias.grad_fn.register_hook(self._note)
            self.alias = weakref.ref(alias)
        use = _alias(alias)
        use.grad_fn.metadata[_KEY] = alias  # keeps it alive
        return use  # type: ignore[no-any-return]

    def _note(self, sent: Any, received: Any) -> None:
        (self.sent,) = sent

    def __call__(self, grad: Tensor) -> None:
        """With a second source, autograd hands over a sum, which is another tensor."""
        sent, self.sent = self.sent, None
        if grad is not sent:
            raise RuntimeError(_OTHER_READER)


def guard(tensor: Any) -> None:
    """Guard a DTensor, frozen or not. Repeat it after `Module.to`, which disconnects hooks."""
    hooks = tensor._backward_hooks or OrderedDict()
    if tensor.is_meta or getattr(hooks.get(_KEY), "tensor_id", None) == tensor._cdata:
        return
    hooks[_KEY] = _Guard(tensor)
    tensor._backward_hooks = hooks
    if tensor.grad_fn is not None:
        tensor.grad_fn._register_hook_dict(tensor)


def admitted(tensor: Tensor) -> Tensor:
    """Return `tensor`, marked for a use whose gradient its guard, if it has one, will accept."""
    hooks: dict[Any, Any] = tensor._backward_hooks or {}
    return hooks[_KEY].admit(tensor) if _KEY in hooks else tensor

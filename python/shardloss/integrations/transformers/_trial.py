"""Runs the model's own `forward` without its layers, to see what it does with its logits.

No weight, device or collective is involved, so the model may be sharded, on the meta device, or
built for kernels that its present device lacks.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations.transformers._postponed import PostponedHead


class _Anything:
    """Any layer, and whatever comes out of it. A layer's own numbers, such as a scale, are real."""

    def __init__(self, layer: nn.Module | None = None) -> None:
        self._layer = layer

    def _again(self, *args: Any, **kwargs: Any) -> "_Anything":
        return _Anything()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        real = getattr(self._layer, name, self)
        if isinstance(real, (int, float, str)) or name == "config":
            return real
        return _Anything(real if isinstance(real, nn.Module) else None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._layer is not None and any(isinstance(each, DeferredLogits) for each in args):
            return self._layer.forward(*args, **kwargs)  # such as a soft cap
        return _Anything()

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> "_Anything":
        return cls()

    __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __truediv__ = _again
    __iter__ = None  # or `__getitem__` would serve a loop for ever


class _TrialHead(PostponedHead):
    def __call__(self, hidden: Any) -> DeferredLogits:
        return super().__call__(torch.zeros((1, 2, 1), device="cpu"))


def _hollow(module: Any, path: list[str], loss: Any) -> Any:
    """A twin of `module` that has only the modules on the way to the head."""
    if not path:
        return _TrialHead(module, loss, False)
    twin = object.__new__(type(module))
    children: dict[str, Any] = {
        name: None if child is None else _Anything(child) for name, child in module._modules.items()
    }
    children[path[0]] = _hollow(module._modules[path[0]], path[1:], loss)
    hookless = {**vars(nn.Module()), "_parameters": module._parameters, "_buffers": module._buffers}
    vars(twin).update({**vars(module), **hookless, "_modules": children})
    vars(twin).pop("forward", None)
    return twin


def try_model(model: nn.Module, path: str) -> None:
    """Raises `Unsupported` on evidence. Any other failure leaves the verdict to the first step."""
    seen: list[Any] = []

    def record(logits: Any, *args: Any, **kwargs: Any) -> Tensor:
        seen.extend([logits] if isinstance(logits, DeferredLogits) else [])
        return torch.zeros((), device="cpu")

    twin = _hollow(model, path.split("."), SimpleNamespace(cross_entropy=record))
    twin.loss_function = record
    ids = torch.zeros((1, 2), dtype=torch.long, device="cpu")
    try:
        twin.forward(input_ids=ids, labels=ids)
    except Unsupported:
        raise
    except Exception:
        return
    if len(seen) != 1:
        raise Unsupported("it does not compute exactly one cross-entropy of its head's logits")

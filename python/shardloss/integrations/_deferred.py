"""Logits that are not computed yet, for a model's own code to scale, cap, reshape and score."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor


class Unsupported(TypeError, AttributeError):
    """The model does something with its logits that the fused head cannot."""


def _dimensions_of(index: Any) -> int:
    """Return how many of a tensor's dimensions one part of an index takes."""
    is_mask = isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)
    return index.dim() if is_mask else int(index is not None)


@dataclass(eq=False)
class DeferredLogits:
    """Stands for `scale * x`, or for `cap * tanh(scale * x)`, where `x = head(hidden) + bias`.

    It takes only the operations that the fused head can apply. Any other raises, so a model that
    does more to its logits cannot get a wrong loss. Those on the tokens go to `hidden`.
    """

    head: Any
    hidden: Tensor
    scale: float = 1.0
    cap: float | None = None
    bias: Tensor | None = None

    def options(self) -> dict[str, Any]:
        """Return the keywords by which a `linear_` function gives these logits."""
        scale = self.scale * (self.cap or 1)
        return {"linear_bias": self.bias, "logit_scale": scale, "softcap": self.cap}

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.hidden.shape[:-1], self.head.out_features])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __mul__(self, factor: object) -> "DeferredLogits":
        if not isinstance(factor, (int, float)) or factor <= 0:
            raise Unsupported(f"it scales its logits by {factor!r}")
        if self.cap is None:
            return replace(self, scale=self.scale * factor)
        return replace(self, cap=self.cap * factor)

    def __truediv__(self, divisor: float) -> "DeferredLogits":
        return self * (1 / divisor)

    def __add__(self, bias: Tensor) -> "DeferredLogits":
        classes = self.head.out_features
        is_bias = isinstance(bias, Tensor) and bias.shape[-1:] == (classes,) == (bias.numel(),)
        if not is_bias or bias.dim() > self.ndim:
            raise Unsupported("it adds more than a bias to its logits")
        if self.cap is not None or self.bias is not None:
            raise Unsupported("it adds to its logits after a cap or a bias")
        bias = bias.flatten() if self.scale == 1 else bias.flatten() / self.scale
        return replace(self, bias=bias)

    def tanh(self) -> "DeferredLogits":
        if self.cap is not None:
            raise Unsupported("it caps its logits twice")
        return replace(self, cap=1.0)

    def reshape(self, *shape: Any) -> "DeferredLogits":
        *tokens, classes = shape[0] if isinstance(shape[0], (tuple, list)) else shape
        keeps_tokens = classes == -1 and torch.Size(tokens).numel() == self.shape[:-1].numel()
        if classes != self.head.out_features and not keeps_tokens:
            raise Unsupported("it reshapes its logits' classes")
        return replace(self, hidden=self.hidden.reshape(*tokens, self.hidden.shape[-1]))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "DeferredLogits":
        if end_dim % self.ndim == self.ndim - 1:
            raise Unsupported("it reshapes its logits' classes")
        return replace(self, hidden=self.hidden.flatten(start_dim, end_dim))

    def __getitem__(self, index: Any) -> "DeferredLogits":
        parts = index if isinstance(index, tuple) else (index,)
        reached = sum(map(_dimensions_of, parts))
        takes_all = isinstance(parts[-1], slice) and parts[-1] == slice(None)
        if not takes_all and (reached >= self.ndim or any(part is ... for part in parts)):
            raise Unsupported("it indexes its logits' classes")
        return replace(self, hidden=self.hidden[index])

    def to(self, *args: Any, **kwargs: Any) -> "DeferredLogits":
        """The kernels work in float32 and take any strides, so conversions change nothing."""
        return self

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device", "ndim", "dim"):
            return getattr(self.hidden, name)
        raise Unsupported(f"it applies {name} to its logits")

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.cross_entropy and isinstance(args[0], cls):
            return args[0].head.cross_entropy(*args, **(kwargs or {}))
        if func is not torch.tanh:
            raise Unsupported(f"it applies {func.__name__} to its logits")
        return args[0].tanh()

    def _refuse(self, *operands: object) -> NoReturn:
        raise Unsupported("it applies a sum, an assignment or a loop to its logits")

    __radd__ = __sub__ = __rsub__ = __setitem__ = __iter__ = _refuse
    __rmul__ = __mul__
    view = reshape
    float = contiguous = to

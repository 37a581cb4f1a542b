"""Logits that are not computed yet, for a model's own code to scale and cap."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor


class Unsupported(TypeError, AttributeError):
    """The model does something with its logits that the fused head cannot."""


def _refusing(operation: str) -> Callable[..., NoReturn]:
    def refuse(*operands: object) -> NoReturn:
        raise Unsupported(f"it applies {operation} to its logits")

    return refuse


class DeferredLogits:
    """Stands for `scale * x`, or for `cap * tanh(scale * x)`, where `x = head(hidden)`.

    It takes only the operations that the fused head can apply. Any other raises, so a model that
    does more to its logits cannot get a wrong loss.
    """

    def __init__(
        self, head: Any, hidden: Tensor, scale: float = 1.0, cap: float | None = None
    ) -> None:
        self.head, self.hidden, self.scale, self.cap = head, hidden, scale, cap
        self.dtype, self.device = hidden.dtype, hidden.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.hidden.shape[:-1], self.head.out_features])

    def options(self) -> dict[str, Any]:
        if self.cap is None:
            return {"logit_scale": self.scale}
        return {"logit_scale": self.scale * self.cap, "softcap": self.cap}

    def __mul__(self, factor: object) -> "DeferredLogits":
        if not isinstance(factor, (int, float)) or factor <= 0:
            raise Unsupported(f"it scales its logits by {factor!r}")
        if self.cap is None:
            return DeferredLogits(self.head, self.hidden, self.scale * factor)
        return DeferredLogits(self.head, self.hidden, self.scale, self.cap * factor)

    def __truediv__(self, divisor: float) -> "DeferredLogits":
        return self * (1 / divisor)

    def tanh(self) -> "DeferredLogits":
        if self.cap is not None:
            raise Unsupported("it caps its logits twice")
        return DeferredLogits(self.head, self.hidden, self.scale, 1.0)

    def to(self, *args: Any, **kwargs: Any) -> "DeferredLogits":
        """The kernels work in float32 and take any strides, so conversions change nothing."""
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise Unsupported(f"it applies {name} to its logits")

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> "DeferredLogits":
        if func is not torch.tanh:
            raise Unsupported(f"it applies {func.__name__} to its logits")
        logits: DeferredLogits = args[0]
        return logits.tanh()

    __rmul__ = __mul__
    __add__ = __radd__ = __sub__ = __rsub__ = _refusing("a sum")
    __getitem__ = __setitem__ = _refusing("indexing")
    float = contiguous = to

"""Logits that are not computed yet, for a model's own code to scale and cap."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class DeferredLogits:
    """Stands for `scale * x`, or for `cap * tanh(scale * x)`, where `x = head(hidden)`.

    It takes only the operations that the fused head can apply. Any other raises, so a model that
    does more to its logits cannot get a wrong loss.
    """

    def __init__(self, hidden: Tensor, scale: float = 1.0, cap: float | None = None) -> None:
        self.hidden, self.scale, self.cap = hidden, scale, cap
        self.dtype, self.device = hidden.dtype, hidden.device

    def options(self) -> dict[str, Any]:
        if self.cap is None:
            return {"logit_scale": self.scale}
        return {"logit_scale": self.scale * self.cap, "softcap": self.cap}

    def __mul__(self, factor: object) -> "DeferredLogits":
        if not isinstance(factor, (int, float)) or factor <= 0:
            raise TypeError(f"the fused head cannot scale its logits by {factor!r}")
        if self.cap is None:
            return DeferredLogits(self.hidden, self.scale * factor)
        return DeferredLogits(self.hidden, self.scale, self.cap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "DeferredLogits":
        return self * (1 / divisor)

    def tanh(self) -> "DeferredLogits":
        if self.cap is not None:
            raise TypeError("the fused head cannot cap its logits twice")
        return DeferredLogits(self.hidden, self.scale, 1.0)

    def to(self, *args: Any, **kwargs: Any) -> "DeferredLogits":
        """The kernels work in float32 and take any strides, so conversions change nothing."""
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> "DeferredLogits":
        if func is not torch.tanh:
            raise TypeError(f"the fused head cannot apply {func.__name__} to its logits")
        logits: DeferredLogits = args[0]
        return logits.tanh()

    float = contiguous = to

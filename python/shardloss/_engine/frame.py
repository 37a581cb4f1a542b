"""What the engine needs to know of the caller's tensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor


class Frame:
    """Maps them to local tensors and back. This one is for tensors that are local already."""

    def __init__(self, resume: Callable[[], AbstractContextManager[Any]] | None = None) -> None:
        # Entered while saved tensors are unpacked, which is when checkpointing recomputes.
        self.resume = resume

    def local(self, logits: Tensor) -> Tensor:
        """This rank's shard, classes last."""
        return logits

    def like_logits(self, local: Tensor, logits: Tensor | None) -> Tensor:
        """Undoes `local`. With `logits`, the result may keep their strides."""
        return local

    def result(self, local: Tensor) -> Tensor:
        return local

    def upstream(self, grad: Tensor) -> Tensor:
        """The local part of a result's gradient."""
        return grad


LOCAL = Frame()

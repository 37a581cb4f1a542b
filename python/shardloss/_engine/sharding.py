"""What autograd functions need to know of the caller's tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor


class Sharding:
    """Maps them to local tensors and back. This one is for tensors that are local already."""

    is_local = True  # then these methods change nothing, and a hurried caller may skip them
    # Entered while saved tensors are unpacked, which is when checkpointing recomputes.
    resume: Callable[[], AbstractContextManager[Any]] | None = None

    def local(self, logits: Tensor) -> Tensor:
        """This rank's shard, classes last."""
        return logits

    def like_logits(self, local: Tensor, logits: Tensor | None) -> Tensor:
        """Undoes `local`. With `logits`, the result may keep their strides."""
        return local

    def results(self, local: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(local)

    def local_grads(self, grads: Sequence[Tensor | None], like: Tensor) -> Sequence[Tensor | None]:
        """Undoes `results` for their gradients, which get the dtype of `like`."""
        return grads

    def originals(self, saved: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """The caller's tensors that share memory with these, but count their changes apart."""
        return ()


LOCAL = Sharding()

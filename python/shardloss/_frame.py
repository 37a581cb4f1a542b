"""How the caller's tensors map to the local ones that the passes take, and back."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from shardloss._sharding import Sharding


class Frame:
    """For plain tensors, which are local already. `_dtensor` extends it."""

    def __init__(self, sharding: Sharding) -> None:
        self.sharding = sharding
        self.result_dtype: torch.dtype | None = None
        # Entered while saved tensors are unpacked, which is when checkpointing recomputes.
        self.resume: Callable[[], AbstractContextManager[None]] = nullcontext

    def local(self, logits: Tensor) -> Tensor:
        """This rank's shard, classes last."""
        return logits

    def peek(self, logits: Tensor) -> Tensor:
        """This rank's shard as it lies in memory, outside autograd."""
        return logits

    def local_input(self, input: Tensor) -> Tensor:
        """The tokens of a head's input that this rank projects."""
        return input

    def local_parameter(self, name: str, parameter: Tensor) -> Tensor:
        """This rank's rows of a head's weight or bias."""
        return self.whole(name, parameter)

    def per_token(self, name: str, tensor: Tensor) -> Tensor:
        """This rank's part of a tensor that has a value per token."""
        return self.whole(name, tensor)

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        if is_dtensor(tensor):
            raise TypeError(
                f"{name} is a DTensor, but the logits, or the head, are plain tensors. Pass all as "
                "DTensors, or none"
            )
        return tensor

    def result(self, local: Tensor, reduced: bool) -> Tensor:
        return local

    def upstream(self, grad: Tensor, reduced: bool) -> Tensor:
        """The local part of a result's gradient."""
        return grad

    def like_logits(self, local: Tensor, stride: tuple[int, ...] | None) -> Tensor:
        """Undoes `local`, for a tensor laid out like logits of these global strides, if given."""
        return local


def is_dtensor(tensor: object) -> bool:
    if type(tensor) is Tensor or not isinstance(tensor, Tensor):
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(tensor, DTensor)

"""Plain tensors: this rank's shard, with its group given beside it."""

from typing import TypeAlias

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from shardloss._buffer.options import Options
from shardloss._buffer.tensors import Results, Targets
from shardloss._head.data_parallel import DataRanks
from shardloss._loss.call import Call

Group: TypeAlias = ProcessGroup | DeviceMesh | None


def process_group(group: Group) -> ProcessGroup | None:
    if group is None or isinstance(group, ProcessGroup):
        return group
    if not isinstance(group, DeviceMesh):
        raise TypeError(
            "group must be a ProcessGroup that holds this rank, a 1-D DeviceMesh or None, got "
            f"{type(group).__name__}"
        )
    if group.ndim != 1:
        raise ValueError(
            f"group must be a 1-D DeviceMesh, got {group.ndim} dimensions. Pass the one that "
            "shards the vocabulary, such as mesh['tp']"
        )
    return group.get_group()


def is_dtensor(tensor: object) -> bool:
    if type(tensor) is Tensor or not isinstance(tensor, Tensor):
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(tensor, DTensor)


def require_plain(name: str, tensor: Tensor) -> Tensor:
    if is_dtensor(tensor):
        raise TypeError(
            f"{name} is a DTensor, but the logits, or the head, are plain tensors. Pass all as "
            "DTensors, or none"
        )
    return tensor


class Layout:
    """How one call's tensors lie on the ranks. Each method returns this rank's part of a tensor.

    Here they are that part already. `placement` extends it to DTensors.
    """

    batch_groups: tuple[ProcessGroup, ...] = ()
    ranks: DataRanks | None = None  # if each has its own tokens
    result_dtype: torch.dtype | None = None  # if a DTensor's is to be another than the kernels'

    def __init__(self, options: Options, group: Group) -> None:
        self.options = options
        self.group = process_group(group)
        self.wrappers: list[Tensor] = []  # the DTensors that have been unwrapped

    def call(self, targets: Targets) -> Call:
        return Call(self.options, targets, self.group, self.batch_groups, self.wrappers)

    def with_teacher(self, call: Call, classes: int) -> Call:
        """Give the call a `teacher_vocab_size`, if the teacher's `classes` must be lined up."""
        return call

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        """Take a tensor that every rank needs whole."""
        return require_plain(name, tensor)

    def per_token(self, name: str, tensor: Tensor) -> Tensor:
        """Take a tensor whose first dimensions are the tokens'."""
        return self.whole(name, tensor)

    def ragged(self, name: str, tensor: Tensor) -> Tensor:
        """Take a tensor that covers all tokens, but has no dimension for them."""
        return self.whole(name, tensor)

    def per_class(self, name: str, tensor: Tensor) -> Tensor:
        """Take a head's weight or bias."""
        return self.whole(name, tensor)

    def activation(self, name: str, tensor: Tensor) -> Tensor:
        """Take logits, which get their classes last, or a head's input."""
        return self.whole(name, tensor)

    def wrap(self, results: Results) -> Results:
        """Return this rank's results as the caller gets them."""
        return results

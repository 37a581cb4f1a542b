"""Plain tensors: this rank's shard, with its group given beside it."""

from typing import TypeAlias

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from shardloss._contract.options import Options
from shardloss._contract.tensors import Targets
from shardloss._engine.call import Call
from shardloss._engine.sharding import Sharding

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


class Placed(Sharding):
    """A sharding that also places a call's other tensors. `dtensor` extends it."""

    def call(self, options: Options, targets: Targets, group: Group) -> Call:
        return Call(options, targets, process_group(group))

    def teacher_vocab_size(self, options: Options, classes: int) -> int | None:
        """If a teacher that has so many `classes` in the caller's tensor needs to be lined up."""
        size = options.distillation.teacher_vocab_size
        if size is not None and options.vocab_start is not None:
            raise ValueError(
                "teacher_vocab_size needs the student's shards to follow torch.chunk too, so it "
                "cannot be combined with vocab_start"
            )
        return size

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        if is_dtensor(tensor):
            raise TypeError(
                f"{name} is a DTensor, but the logits, or the head, are plain tensors. Pass all as "
                "DTensors, or none"
            )
        return tensor

    def per_token(self, name: str, tensor: Tensor) -> Tensor:
        """This rank's part of a tensor that has a value per token."""
        return tensor if type(tensor) is Tensor else self.whole(name, tensor)

    def ragged(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor that covers all tokens, but has no dimension for them."""
        return self.whole(name, tensor)

    def local_teacher(self, teacher: Tensor) -> Tensor:
        """This rank's part of a teacher's logits, which has the student's tokens."""
        return self.whole("teacher_logits", teacher)

    def total(self, local: Tensor) -> Tensor:
        """From a sum over this rank's tokens to one over all."""
        return local

    def local_input(self, input: Tensor) -> Tensor:
        """The tokens of a head's input that this rank projects."""
        return input

    def local_parameter(self, name: str, parameter: Tensor) -> Tensor:
        """This rank's rows of a head's weight or bias."""
        return self.whole(name, parameter)


PLAIN = Placed()

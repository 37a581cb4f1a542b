"""The bytes that one rank's collectives send to the others."""

from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode


def _sent(collective: str, args: Any) -> int:
    """Return the least that a ring would send."""
    ranks = dist.get_world_size()
    match collective:
        case "_allgather_base_":
            return (ranks - 1) * args[1].nbytes
        case "_reduce_scatter_base_":
            return (ranks - 1) * args[0].nbytes
        case "allreduce_":
            return 2 * (ranks - 1) * sum(tensor.nbytes for tensor in args[0]) // ranks
    raise NotImplementedError(f"the bytes of c10d::{collective} are not counted")


class Traffic(TorchDispatchMode):
    only_observes = True
    bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        if op.namespace == "c10d":
            self.bytes += _sent(op.overloadpacket.__name__, args)
        return op(*args, **(kwargs or {}))

"""The bytes that one rank's collectives send to the others."""

from typing import Any

from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode


class Traffic(TorchDispatchMode):
    """Counted from each collective's arguments, as the least that a ring would send."""

    def __init__(self, world: int) -> None:
        super().__init__()
        self.world, self.bytes = world, 0

    def _sent(self, name: str, args: Any) -> int:
        others = self.world - 1
        match name:
            case "_allgather_base_":
                return int(others * args[1].nbytes)
            case "_reduce_scatter_base_":
                return int(others * args[0].nbytes)
            case "allreduce_":
                return int(2 * others * sum(each.nbytes for each in args[0]) // self.world)
        raise NotImplementedError(f"the bytes of c10d::{name} are not counted")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        if op.namespace == "c10d":
            self.bytes += self._sent(op.overloadpacket.__name__, args)
        return op(*args, **(kwargs or {}))

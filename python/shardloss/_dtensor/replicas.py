"""Under HSDP, the sum of a shard's gradient over its replicas.

FSDP never sees this gradient, so two autograd nodes add it up. The first starts an all-reduce once
every use of the parameter has contributed. The second waits for it, after all other nodes.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss import _torch_private
from shardloss._loss.autograd import linear_map

# Each parameter's shard behind those nodes, for as long as some graph uses it.
_in_use = weakref.WeakValueDictionary[Hashable, Tensor]()


def _behind_nodes(shard: Tensor, replicas: Sequence[ProcessGroup]) -> Any:
    *others, last = replicas
    works: list[Any] = []

    def start(grad: Tensor) -> Tensor:
        grad = grad.contiguous()
        for group in others:
            dist.all_reduce(grad, group=group)
        works.append(dist.all_reduce(grad, group=last, async_op=True))
        return grad

    def wait(grad: Tensor) -> Tensor:
        while works:
            works.pop().wait()
        return grad

    waiting = linear_map(shard, wait)
    _torch_private.set_priority(waiting.grad_fn, None)
    return linear_map(waiting, start)


def summed_over(replicas: Sequence[ProcessGroup], parameter: Tensor, shard: Tensor) -> Tensor:
    """Return `parameter`'s local `shard`, with a gradient that is summed over the replicas."""
    if not (torch.is_grad_enabled() and shard.requires_grad):
        return shard
    # A graph keeps a leaf alive, but any other tensor's address may be reused before it ends.
    key = parameter.grad_fn or _torch_private.identity(parameter), parameter.output_nr
    if (shared := _in_use.get(key)) is None or not shared.is_set_to(shard):
        shared = _in_use[key] = _behind_nodes(shard, replicas)
    use: Any = shared.view_as(shared)
    use.grad_fn.metadata["shardloss"] = shared  # keeps it alive
    # Replicas must start their collectives in one order, whichever of them kept an older graph.
    _torch_private.set_priority(shared.grad_fn, use.grad_fn)
    return use  # type: ignore[no-any-return]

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

# Each parameter's shard behind those nodes, for as long as some graph uses it.
_in_use = weakref.WeakValueDictionary[Hashable, Tensor]()


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, works: list[Any]) -> Tensor:
        ctx.works = works
        return shard.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        while ctx.works:
            ctx.works.pop().wait()
        return grad, None


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, works: list[Any], replicas: Sequence[ProcessGroup]
    ) -> Tensor:
        ctx.works = works
        ctx.replicas = replicas
        return shard.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.contiguous()
        *others, last = ctx.replicas
        for group in others:
            dist.all_reduce(grad, group=group)
        ctx.works.append(dist.all_reduce(grad, group=last, async_op=True))
        return grad, None, None


def summed_over(replicas: Sequence[ProcessGroup], parameter: Tensor, shard: Tensor) -> Tensor:
    """Return `parameter`'s local `shard`, with a gradient that is summed over the replicas."""
    if not (torch.is_grad_enabled() and shard.requires_grad):
        return shard
    # A graph keeps a leaf alive, but any other tensor's address may be reused before it ends.
    key = parameter.grad_fn or _torch_private.identity(parameter), parameter.output_nr
    if (shared := _in_use.get(key)) is None or not shared.is_set_to(shard):
        waiting = _Wait.apply(shard, works := list[Any]())
        _torch_private.set_priority(waiting.grad_fn, None)
        shared = _in_use[key] = _Start.apply(waiting, works, replicas)
    use: Any = shared.view_as(shared)
    use.grad_fn.metadata["shardloss"] = shared  # keeps it alive
    # Replicas must start their collectives in one order, whichever of them kept an older graph.
    _torch_private.set_priority(shared.grad_fn, use.grad_fn)
    return use  # type: ignore[no-any-return]

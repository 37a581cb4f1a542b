"""For trainers that read a head's weight without calling the head, so that FSDP leaves it alone."""

import math
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

MOST_RANKS = 256  # that can share a head


def autocasts(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def in_dtype_of(input: Tensor) -> AbstractContextManager[Any]:
    """Have a master weight multiply in a 16-bit input's dtype, unless autocast has chosen one."""
    if input.element_size() == 2 and not autocasts(input):
        return torch.autocast(input.device.type, input.dtype)
    return nullcontext()


def _gathered(shard: DTensor) -> Tensor:
    """Return the whole tensor. Its gradient is the ranks' mean, as under FSDP."""
    mesh = shard.device_mesh
    whole = shard.full_tensor(grad_placements=[Partial()] * mesh.ndim)
    if whole.requires_grad:
        whole.register_hook(lambda grad: grad / mesh.size())
    return whole


def for_own_tokens(hidden: Tensor, weight: Any, bias: Any) -> tuple[Tensor, Any, str | None]:
    """Return the weight, the bias and `data_parallel` for a head that FSDP2 has left sharded."""
    # With `cpu_offload`, the shards lie on the host.
    weight, bias = (each if each is None else each.to(hidden.device) for each in (weight, bias))
    cuts = {axis: p for axis, p in enumerate(weight.placements) if not p.is_replicate()}
    ranks = math.prod(map(weight.device_mesh.size, cuts))
    if ranks <= MOST_RANKS and all(each.dim == 0 for each in cuts.values()):
        return weight, bias, "mean"
    warnings.warn(
        f"shardloss gathers the head's weight at each call. It can keep one sharded only by rows, "
        f"and over at most {MOST_RANKS} ranks. HSDP allows smaller groups",
        stacklevel=1,  # so that it shows once
    )
    return _gathered(weight), bias if bias is None else _gathered(bias), None

"""For trainers that read a head's weight without calling the head, so that FSDP leaves it alone."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

MOST_RANKS = 256  # that can share a head
_MOST_RANKS_FOR_NARROW_SUMS = 8  # more of them add up the input's gradient in float32


def autocasts(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def matmul_dtype(input: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(input.device.type) if autocasts(input) else input.dtype


def in_dtype_of(input: Tensor) -> AbstractContextManager[Any]:
    """Have a master weight multiply in a 16-bit input's dtype, unless autocast has chosen one."""
    if input.element_size() == 2 and not autocasts(input):
        return torch.autocast(input.device.type, input.dtype)
    return nullcontext()


def _gathered(shard: DTensor, dtype: torch.dtype) -> Tensor:
    """Return the whole tensor in `dtype`. Its gradient is the ranks' mean, as under FSDP."""
    mesh = shard.device_mesh
    whole = shard.redistribute(
        placements=[Replicate()] * mesh.ndim, forward_dtype=dtype, backward_dtype=shard.dtype
    ).to_local(grad_placements=[Partial()] * mesh.ndim)
    if whole.requires_grad:
        whole.register_hook(lambda grad: grad / mesh.size())
    return whole


def _is_cheaper_sharded(hidden: Tensor, weight: DTensor, tokens: Tensor | int) -> bool:
    """Return whether the tokens' trips to the shards send fewer bytes than gathering the weight."""
    mesh = weight.device_mesh
    cuts: dict[int, Any] = {i: p for i, p in enumerate(weight.placements) if not p.is_replicate()}
    shards = math.prod(map(mesh.size, cuts))
    if shards > MOST_RANKS or any(cut.dim for cut in cuts.values()):
        return False
    # Under tensor parallelism FSDP's cut is a strided one, and only its ranks differ in tokens.
    ranks = math.prod(mesh.size(i) for i in [i for i in cuts if type(cuts[i]) is not Shard] or cuts)
    total = hidden.new_zeros((), dtype=torch.int64) + tokens
    for group in mesh.get_all_groups():  # so that all ranks choose alike
        dist.all_reduce(total, group=group)
    token_bytes = class_bytes = matmul_dtype(hidden).itemsize
    if torch.is_grad_enabled():
        token_bytes += token_bytes if ranks <= _MOST_RANKS_FOR_NARROW_SUMS else 4
        class_bytes += weight.element_size() * weight.requires_grad
    for_tokens = (ranks - 1) * total.item() / mesh.size() * token_bytes
    return for_tokens <= (1 - 1 / shards) * len(weight) * class_bytes


def for_own_tokens(
    hidden: Tensor, weight: Any, bias: Any, tokens: Tensor | int
) -> tuple[Tensor, Any, str | None]:
    """Return the weight, the bias and `data_parallel` for a head that FSDP2 has left sharded.

    `tokens` counts those that this rank's head will multiply.
    """
    # With `cpu_offload`, the shards lie on the host.
    weight, bias = (each if each is None else each.to(hidden.device) for each in (weight, bias))
    if _is_cheaper_sharded(hidden, weight, tokens):
        return weight, bias, "mean"
    dtype = matmul_dtype(hidden)
    return _gathered(weight, dtype), bias if bias is None else _gathered(bias, dtype), None

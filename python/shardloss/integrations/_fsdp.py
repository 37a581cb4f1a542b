"""For trainers that read a head's weight without calling the head, so that FSDP leaves it alone."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from shardloss.integrations._operands import map_tensors, matmul_dtype, moved

_MOST_RANKS = 256  # that can share a head
_MOST_RANKS_FOR_NARROW_SUMS = 8  # more of them add up the input's gradient in float32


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
    cuts = {dim: cut for dim, cut in enumerate(weight.placements) if not cut.is_replicate()}
    shards = math.prod(map(mesh.size, cuts))
    if shards > _MOST_RANKS or any(cut.dim for cut in cuts.values()):  # type: ignore[attr-defined]
        return False
    # Under tensor parallelism FSDP's cut is a strided one, and only its ranks differ in tokens.
    strided = [dim for dim in cuts if type(cuts[dim]) is not Shard]
    ranks = math.prod(map(mesh.size, strided or cuts))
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
    hidden: Tensor, weight: DTensor, bias: Tensor | None, tokens: Tensor | int
) -> tuple[Tensor, Tensor | None, str | None]:
    """Return the weight, the bias and `data_parallel` for a head that FSDP2 has left sharded.

    `tokens` counts those that this rank's head will multiply.
    """
    parameters = moved((weight, bias), hidden.device)  # `cpu_offload` keeps the shards on the host
    if _is_cheaper_sharded(hidden, weight, tokens):
        return *parameters, "mean"
    return *map_tensors(lambda shard: _gathered(shard, matmul_dtype(hidden)), parameters), None

"""An embedding and whole logits from a weight that stays sharded under `data_parallel`.

Adapters need them beside the head. They open with the head's roll call, so ranks that take
different paths through a model get an error.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from shardloss._engine.head.data_parallel import CALL, all_gather_and_compare, raise_on_all_ranks
from shardloss._placement.fsdp import FsdpSharding


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup
    ) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grad, *ctx.way_back), None, None, None


def _with_scaled_gradient(tensor: Tensor, scale: float) -> Tensor:
    if torch.is_grad_enabled() and tensor.requires_grad and scale != 1:
        tensor.register_hook(lambda grad: grad * scale)
    return tensor


def _requires_grad(*tensors: Tensor | None) -> dict[str, object]:
    flags = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in tensors]
    return {"which tensors require grad": flags}


@torch.compiler.disable
def embedding(
    ids: Tensor, weight: DTensor, padding_idx: int | None, dtype: torch.dtype, data_parallel: str
) -> Tensor:
    """Each distinct id goes to the rank that owns its row, and the row comes back."""
    sharding, classes = FsdpSharding(weight, data_parallel), len(weight)
    group, local = sharding.ranks.tokens, sharding.local_parameter("weight", weight)
    with raise_on_all_ranks(group, weight):
        wanted, places = ids.long().unique(return_inverse=True)
        if ((wanted < 0) | (wanted >= classes)).any():
            raise IndexError(f"input ids must be from 0 to {classes - 1}, got {wanted[[0, -1]]}")
    all_gather_and_compare(
        group, weight.device, {CALL: "the embedding", **_requires_grad(weight)}, []
    )
    per_owner = (wanted // -(-classes // group.size())).bincount(minlength=group.size())
    each = [1] * group.size()
    sent, asked = per_owner.tolist(), _Exchange.apply(per_owner, each, each, group).tolist()
    own_ids = _Exchange.apply(wanted, sent, asked, group) - sharding.start
    padding = -1 if padding_idx is None else padding_idx - sharding.start
    rows = F.embedding(own_ids, local, padding if 0 <= padding < len(local) else None)
    rows = _with_scaled_gradient(rows, sharding.ranks.scale).to(dtype)
    return F.embedding(places, _Exchange.apply(rows, asked, sent, group))


@torch.compiler.disable
def linear(input: Tensor, weight: DTensor, bias: Tensor | None, data_parallel: str) -> Tensor:
    """All classes' logits for this rank's tokens, in the input's dtype or autocast's."""
    sharding, rows = FsdpSharding(weight, data_parallel), input.reshape(-1, input.shape[-1])
    (_, group, _, scale), count = sharding.ranks, len(rows)
    local = [
        _with_scaled_gradient(sharding.local_parameter("a parameter", each), scale).to(input.dtype)
        for each in (weight, bias)
        if each is not None
    ]
    facts = {CALL: "whole logits", **_requires_grad(input, weight, bias), "dtype": input.dtype}
    sizes = all_gather_and_compare(group, weight.device, facts, [count, len(local[0])])
    counts, widths = zip(*sizes, strict=True)
    copies = torch.cat([rows] * len(counts))
    logits = F.linear(_Exchange.apply(copies, [count] * len(counts), list(counts), group), *local)
    sent, received = [n * logits.shape[1] for n in counts], [count * width for width in widths]
    parts = _Exchange.apply(logits.flatten(), sent, received, group).split(received)
    whole = [part.view(*input.shape[:-1], width) for part, width in zip(parts, widths, strict=True)]
    return torch.cat(whole, -1)

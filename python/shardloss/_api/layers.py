"""An embedding and whole logits from a weight that stays sharded under `data_parallel`.

Adapters need them beside the head. They first compare their calls as the head does, so ranks that
take different paths through a model get an error.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from shardloss._engine.exchange import (
    CALL,
    all_gather_and_compare,
    padded_rows,
    start_gather,
    start_scatter,
)
from shardloss._placement.fsdp import FsdpSharding
from shardloss._torch_private import outside_selective_checkpoint

_CHUNK = 1 << 26  # elements of the rows that are on their way at once


class _Gather(torch.autograd.Function):
    """Joins all ranks' rows. Each rank's gradient of them is a part of the whole."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int], group: ProcessGroup) -> Tensor:
        ctx.counts, ctx.group = counts, group
        return start_gather(rows, counts, group).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return start_scatter(grad, ctx.counts, ctx.group).wait().to(grad.dtype), None, None


class _Deliver(torch.autograd.Function):
    """Sends rows to the ranks that asked for them. Each rank gets `length` rows per chunk.

    `places` has, for each chunk, where this rank's rows lie among all ranks'. The other ranks add
    zeros there, so the sum is exact.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, places: list[Tensor], length: int, group: ProcessGroup
    ) -> Tensor:
        counts, arrived = (
            [length] * group.size(),
            rows.new_empty(len(places), length, rows.shape[1]),
        )
        ctx.places, ctx.counts, ctx.group = places, counts, group
        for out, part, place in zip(arrived, rows.split([*map(len, places)]), places, strict=True):
            whole = rows.new_zeros(sum(counts), rows.shape[1]).index_copy_(0, place, part)
            out.copy_(start_scatter(whole, counts, group).wait())
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts = [
            start_gather(chunk, ctx.counts, ctx.group).wait().index_select(0, place)
            for chunk, place in zip(grad, ctx.places, strict=True)
        ]
        return torch.cat(parts), None, None, None


def _with_scaled_gradient(tensor: Tensor, scale: float) -> Tensor:
    if torch.is_grad_enabled() and tensor.requires_grad and scale != 1:
        tensor = tensor.view_as(tensor)  # other calls may share the tensor itself
        tensor.register_hook(lambda grad: grad * scale)
    return tensor


def _requires_grad(*tensors: Tensor | None) -> dict[str, object]:
    flags = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in tensors]
    return {"which tensors require grad": flags}


def _distinct(ids: Tensor, weight: Tensor, group: ProcessGroup) -> tuple[Tensor, Tensor, int]:
    """Return the distinct ids, each id's place among those, and the most that any rank has."""
    ordered, order = ids.flatten().long().sort()
    is_first = ordered != F.pad(ordered, (1, 0), value=-1)[:-1]
    ends = (ordered[0], ordered[-1]) if len(ordered) else (0, 0)
    facts = {CALL: "the embedding", **_requires_grad(weight)}
    found = all_gather_and_compare(group, weight.device, facts, [is_first.sum(), *ends])
    for rank, (_, least, most) in enumerate(found):
        if least < 0 or most >= len(weight):
            raise IndexError(
                f"input ids must be from 0 to {len(weight) - 1}, but those of rank {rank} go from "
                f"{least} to {most}"
            )
    counts = [count for count, _, _ in found]
    distinct = ordered[torch.nonzero_static(is_first, size=counts[group.rank()])[:, 0]]
    places = torch.empty_like(order).scatter_(0, order, is_first.cumsum(0) - 1)
    return distinct, places.view(ids.shape), max(counts)


@torch.compiler.disable
def embedding(
    ids: Tensor, weight: DTensor, padding_idx: int | None, dtype: torch.dtype, data_parallel: str
) -> Tensor:
    """Return `F.embedding`'s result. All ranks see each distinct id, whose owner answers."""
    with outside_selective_checkpoint():
        sharding, hidden = FsdpSharding(weight, data_parallel), weight.shape[1]
        group, local = sharding.ranks.tokens, sharding.local_parameter("weight", weight)
        distinct, places, most = _distinct(ids, weight, group)
        chunks = -(-most * group.size() * hidden // _CHUNK) or 1
        length = -(-most // chunks)
        asked = padded_rows(distinct, chunks * length, -1)
        asked = start_gather(asked, [len(asked)] * group.size(), group).wait() - sharding.start
        asked = asked.view(group.size(), chunks, length).transpose(0, 1).flatten(1)
        is_own = (asked >= 0) & (asked < len(local))
        counts = is_own.sum(1).tolist()
        chunk, place = torch.nonzero_static(is_own, size=sum(counts)).unbind(1)
        padding = -1 if padding_idx is None else padding_idx - sharding.start
        rows = F.embedding(
            asked[chunk, place], local, padding if 0 <= padding < len(local) else None
        )
        rows = _with_scaled_gradient(rows, sharding.ranks.scale).to(dtype)
        arrived = _Deliver.apply(rows, place.split(counts), length, group)
        return F.embedding(places, arrived.flatten(0, 1))


@torch.compiler.disable
def linear(input: Tensor, weight: DTensor, bias: Tensor | None, data_parallel: str) -> Tensor:
    """Return all classes' logits for this rank's tokens, in the input's dtype or autocast's."""
    with outside_selective_checkpoint():
        sharding, rows = FsdpSharding(weight, data_parallel), input.reshape(-1, input.shape[-1])
        (_, group, _, scale), given = sharding.ranks, [x for x in (weight, bias) if x is not None]
        local = [sharding.local_parameter("a parameter", each).to(input.dtype) for each in given]
        facts = {CALL: "whole logits", **_requires_grad(input, weight, bias), "dtype": input.dtype}
        sizes = all_gather_and_compare(group, weight.device, facts, [len(rows), len(local[0])])
        counts, widths = zip(*sizes, strict=True)
        if sum(counts) > weight.shape[1]:  # then the weight is smaller than all ranks' logits
            whole = [_Gather.apply(each, widths, group) for each in local]
            return F.linear(input, *(_with_scaled_gradient(each, scale) for each in whole))
        local = [_with_scaled_gradient(each, scale) for each in local]
        logits = F.linear(_Gather.apply(rows, counts, group), *local)
        own = _Gather.apply(logits.t(), widths, group).split(counts, 1)[group.rank()]
        return own.t().contiguous().view(*input.shape[:-1], len(weight))

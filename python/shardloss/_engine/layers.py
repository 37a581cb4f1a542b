"""An embedding and whole logits, from a weight that stays sharded by rows.

With `data_parallel` the ranks first compare their calls as the head does, so those that take
different paths through a model get an error. Under tensor parallelism they compare their tokens.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss._contract import faults
from shardloss._engine.agreement import CALL, Agreement
from shardloss._engine.exchange import padded_rows, start_gather, start_scatter
from shardloss._engine.head.data_parallel import DataRanks

_CHUNK = 1 << 26  # elements of the rows that are on their way at once
_SAMPLES = 128


class _Gather(torch.autograd.Function):
    """Joins all ranks' rows. Each rank's gradient of them is a part of the whole."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Sequence[int], group: ProcessGroup) -> Tensor:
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


class _Sum(torch.autograd.Function):
    """Adds up the parts of ranks that have the same tokens, and so the same gradient."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: ProcessGroup) -> Tensor:
        dist.all_reduce(total := part.clone(memory_format=torch.contiguous_format), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Share(torch.autograd.Function):
    """Passes on what such ranks have in common. Each has a part of its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.group), None


class _JoinClasses(torch.autograd.Function):
    """Joins such ranks' logits. Each keeps its own columns of the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, widths: Sequence[int], group: ProcessGroup) -> Tensor:
        ctx.columns = sum(widths[: group.rank()]), widths[group.rank()]
        whole = start_gather(logits.movedim(-1, 0), widths, group).wait()
        return whole.movedim(0, -1).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.narrow(-1, *ctx.columns), None, None


def _require_same(name: str, tensor: Tensor, group: ProcessGroup) -> None:
    """Compare the size and a sample: exactly for ids, and to a tenth for hidden states."""
    flat = tensor.detach().flatten()
    sample = padded_rows(flat[:: len(flat) // _SAMPLES | 1][:_SAMPLES].float(), _SAMPLES)
    sample = F.pad(sample.nan_to_num(0, 0, 0), (1, 0), value=len(flat) % 2**24)
    dist.all_reduce(ends := torch.stack([sample, -sample]), dist.ReduceOp.MAX, group)
    spread, slack = ends.sum(0), 0.1 * ends[0, 1:].norm() * tensor.is_floating_point()
    faults.require(
        (spread[0] == 0) & (spread.norm() <= slack),
        f"the ranks of the group hold different {name}. If each has its own batch, pass "
        "data_parallel",
    )


def _own_row(index: int | None, start: int, rows: Tensor) -> int | None:
    return index - start if index is not None and 0 <= index - start < len(rows) else None


def embed(
    ids: Tensor, rows: Tensor, start: int, size: int, padding: int | None, group: ProcessGroup
) -> Tensor:
    """Look up ids that all ranks share. This one has the `rows` from `start`, of `size` in all."""
    _require_same("ids", ids, group)
    faults.require(
        ((ids >= 0) & (ids < size)).all(), f"ids must be from 0 to {size - 1}", IndexError
    )
    foreign = (ids < start) | (ids >= start + len(rows))
    table = rows if len(rows) else F.pad(rows, (0, 0, 0, 1))
    part = F.embedding((ids - start).masked_fill(foreign, 0), table, _own_row(padding, start, rows))
    return _Sum.apply(part.masked_fill(foreign[..., None], 0), group)


def project(
    input: Tensor, head: list[Tensor], widths: Sequence[int], group: ProcessGroup
) -> Tensor:
    """Return whole logits of tokens that all ranks share. `head` is the weight and any bias."""
    _require_same("hidden states", input, group)
    return _JoinClasses.apply(F.linear(_Share.apply(input, group), *head), widths, group)


def _requires_grad(*tensors: Tensor) -> dict[str, object]:
    flags = [torch.is_grad_enabled() and each.requires_grad for each in tensors]
    return {"which tensors require grad": flags}


def _distinct(
    ids: Tensor, rows: Tensor, size: int, ranks: DataRanks, agreement: Agreement
) -> tuple[Tensor, Tensor, int]:
    """Return the distinct ids, each id's place among those, and the most that any rank has."""
    ordered, order = ids.flatten().long().sort()
    is_first = ordered != F.pad(ordered, (1, 0), value=-1)[:-1]
    ends = (ordered[0], ordered[-1]) if len(ordered) else (0, 0)
    facts = {CALL: "the embedding", "its shape": (size, rows.shape[1]), "its dtype": rows.dtype}
    found = agreement.all_gather_and_compare(facts | _requires_grad(rows), [is_first.sum(), *ends])
    for name, (_, least, most) in found.items():
        if least < 0 or most >= size:
            raise IndexError(
                f"ids must be from 0 to {size - 1}, but those of {name} go from {least} to {most}"
            )
    counts = [count for count, _, _ in agreement.of_own_replica(list(found.values()))]
    distinct = ordered[torch.nonzero_static(is_first, size=counts[ranks.classes.rank()])[:, 0]]
    places = torch.empty_like(order).scatter_(0, order, is_first.cumsum(0) - 1)
    return distinct, places.view(ids.shape), max(counts)


def embed_own(
    ids: Tensor,
    rows: Tensor,
    start: int,
    size: int,
    padding: int | None,
    ranks: DataRanks,
    agreement: Agreement,
) -> Tensor:
    """Look up this rank's own ids. All ranks see each distinct id, and its owner sends the row."""
    group, (distinct, places, most) = ranks.tokens, _distinct(ids, rows, size, ranks, agreement)
    if ranks.tensor is not None:
        _require_same("ids", ids, ranks.tensor)
    chunks = -(-most * group.size() * rows.shape[1] // _CHUNK) or 1
    length = -(-most // chunks)
    asked = padded_rows(distinct, chunks * length, -1)
    asked = start_gather(asked, [len(asked)] * group.size(), group).wait() - start
    asked = asked.view(group.size(), chunks, length).transpose(0, 1).flatten(1)
    is_own = (asked >= 0) & (asked < len(rows))
    counts = is_own.sum(1).tolist()
    chunk, place = torch.nonzero_static(is_own, size=sum(counts)).unbind(1)
    found = F.embedding(asked[chunk, place], rows, _own_row(padding, start, rows))
    found = _with_scaled_gradient(found, ranks.scale)
    arrived = _Deliver.apply(found, place.split(counts), length, group).flatten(0, 1)
    if ranks.tensor is not None:
        arrived = _Sum.apply(arrived, ranks.tensor)
    return F.embedding(places, arrived)


def project_own(
    input: Tensor, head: list[Tensor], size: int, ranks: DataRanks, agreement: Agreement
) -> Tensor:
    """Return whole logits of this rank's own tokens."""
    group, tensor, tokens = ranks.tokens, ranks.tensor, input.shape[:-1].numel()
    facts = {CALL: "whole logits", "its shape": (size, input.shape[-1]), "its dtype": input.dtype}
    place = 0 if tensor is None else tensor.rank(), group.rank()
    found = agreement.all_gather_and_compare(
        facts | _requires_grad(input, *head), [*place, tokens, len(head[0])]
    )
    # Tensor parallelism cuts the classes first.
    shards = sorted(agreement.of_own_replica(list(found.values())))
    parts = [shards[first : first + group.size()] for first in range(0, len(shards), group.size())]
    _, _, counts, widths = zip(*parts[place[0]], strict=True)
    if tensor is not None:
        _require_same("hidden states", input, tensor)
        input = _Share.apply(input, tensor)
    if sum(counts) > input.shape[-1]:  # then the weight is smaller than all ranks' logits
        whole = [_Gather.apply(each, widths, group) for each in head]
        logits = F.linear(input, *(_with_scaled_gradient(each, ranks.scale) for each in whole))
    else:
        rows = _Gather.apply(input.reshape(tokens, input.shape[-1]), counts, group)
        logits = F.linear(rows, *(_with_scaled_gradient(each, ranks.scale) for each in head))
        own = _Gather.apply(logits.t(), widths, group).narrow(1, sum(counts[: place[1]]), tokens)
        logits = (
            own.t().clone(memory_format=torch.contiguous_format).view(*input.shape[:-1], len(own))
        )
    if tensor is None:
        return logits
    return _JoinClasses.apply(logits, [sum(each[-1] for each in part) for part in parts], tensor)

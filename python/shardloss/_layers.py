"""An embedding and whole logits, from a weight that stays sharded by rows.

They have the losses' checks. Ranks with the same tokens compare their calls before they join their
parts, and note the result's gradient. With `data_parallel`, both passes open as the head's do.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss import _torch_private
from shardloss._backends import Kernels
from shardloss._buffer.fields import OF_EMBEDDING, OF_LINEAR
from shardloss._buffer.options import Options
from shardloss._buffer.plan import chunk_span
from shardloss._buffer.tensors import Targets, Upstream
from shardloss._checks import judge
from shardloss._checks.agreement import Agreement
from shardloss._checks.buffer import digest
from shardloss._checks.history import history_of
from shardloss._head.batches import DataRanks
from shardloss._head.exchange import padded_rows, start_gather, start_scatter
from shardloss._loss import ops
from shardloss._loss.autograd import OnceDifferentiable, check_backward
from shardloss._loss.call import Call, header_kernels
from shardloss._loss.passes import Opening, compare_calls, infers

_CHUNK = 1 << 26  # elements of the rows that are on their way at once


class Shard(NamedTuple):
    call: Call  # its targets are an embedding's ids, or else zeros for the tokens
    parameters: list[Tensor]  # this rank's rows of the weight, and of any bias
    start: int
    size: int  # of the whole vocabulary
    ranks: DataRanks | None  # if their tokens differ


class _Gather(torch.autograd.Function):
    """Joins all ranks' rows. Each rank's gradient of them is a part of the whole."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Sequence[int], group: ProcessGroup) -> Tensor:
        ctx.counts = counts
        ctx.group = group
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
        counts = [length] * group.size()
        arrived = rows.new_empty(len(places), length, rows.shape[1])
        ctx.places = places
        ctx.counts = counts
        ctx.group = group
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


def _join(
    call: Call,
    part: Tensor,
    input: Tensor | None,
    width: int,
    widths: list[int],
    misfit: str | None,
    switches: list[bool],
) -> list[Tensor]:
    """Compare the calls. Then add up an embedding's parts, or join the logits of an `input`."""
    trains, sums_input_grad, in_checkpoint = switches
    kernels = header_kernels(call, torch.float32, width, misfit)
    ids = call.targets.target
    facts = kernels.plan.facts._replace(
        function="embedding" if input is None else "linear",
        hidden_size=(part if input is None else input).shape[-1],
        dtypes=(part.dtype, part.dtype),
        tokens=ids.numel(),
        checkpoint=in_checkpoint,
        gradients=sums_input_grad,
    )
    if input is None:
        compare_calls(call, kernels, Opening(trains, facts, token_digest=digest(ids.flatten())))
        size = sum(widths)
        in_range = ((ids >= 0) & (ids < size)).all()
        judge.require(in_range, f"ids must be from 0 to {size - 1}", IndexError)
        dist.all_reduce(part := part.clone(memory_format=torch.contiguous_format), group=call.group)
        return [part]
    rows = input.reshape(ids.numel(), input.shape[-1])
    compare_calls(call, kernels, Opening(trains, facts, inputs=[rows]))
    whole = start_gather(part.movedim(-1, 0), widths, call.group).wait()  # type: ignore[arg-type]
    return [whole.movedim(0, -1).clone(memory_format=torch.contiguous_format)]


def _fake_join(
    call: Call, part: Tensor, input: Tensor | None, width: int, widths: list[int], *_: object
) -> list[Tensor]:
    return [part.new_empty(*part.shape[:-1], part.shape[-1] if input is None else sum(widths))]


def _note(kernels: Kernels, grad: Tensor, firsts: Tensor, section: int) -> None:
    """Add the pass to the ledger, with two numbers for each row of the result's gradient."""
    rows = grad.reshape(len(firsts), grad.shape[-1])
    direction = torch.arange(rows.shape[1], dtype=torch.float32, device=rows.device).sin()
    projections = (rows @ direction.to(rows.dtype)).float()
    norms = rows.norm(dim=1, dtype=torch.promote_types(rows.dtype, torch.float32)).float()
    targets = Targets(firsts.new_zeros(len(firsts), dtype=torch.int64))
    kernels.note_upstream(targets, firsts.contiguous(), Upstream(projections, norms), section)


def _split(
    call: Call, grad: Tensor, firsts: Tensor, columns: int, widths: list[int]
) -> list[Tensor]:
    """Return this rank's `columns` of the gradient. Without `widths`, those are all."""
    kernels = header_kernels(call._replace(options=Options()), torch.float32, 1)
    if kernels.ledger is not None and infers(call):
        _note(kernels, grad, firsts, OF_LINEAR if widths else OF_EMBEDDING)
    local = grad.narrow(-1, sum(widths[: kernels.plan.rank]), columns)
    return [local.clone(memory_format=torch.contiguous_format)]


def _sum(call: Call, grad: Tensor) -> list[Tensor]:
    assert call.group is not None
    history_of(call.group).compare_sums(call.group, grad)
    dist.all_reduce(total := grad.clone(memory_format=torch.contiguous_format), group=call.group)
    return [total]


_JOIN = "Tensor part, Tensor? input, SymInt width, SymInt[] widths, str? misfit"
_join_op = ops.Op("layer_join", f"{_JOIN}, bool[] switches", 1, _join, _fake_join)
_split_op = ops.Op(
    "layer_split",
    "Tensor grad, Tensor firsts, SymInt columns, SymInt[] widths",
    1,
    _split,
    lambda call, grad, firsts, columns, widths: [grad.new_empty(*grad.shape[:-1], columns)],
    communicates=False,
)
_sum_op = ops.Op("layer_sum", "Tensor grad", 1, _sum, lambda _, grad: [grad.new_empty(grad.shape)])


class _Join(OnceDifferentiable):
    """Joins the parts of ranks that have the same tokens, and so must have the same gradient."""

    @staticmethod
    def forward(ctx: Any, call: Call, part: Tensor, input: Tensor | None, *rest: Any) -> Tensor:
        whole: Tensor = _join_op.run(call, part, input, *rest)
        ctx.call = call
        ctx.columns = part.shape[-1]
        ctx.widths = [] if input is None else rest[1]
        # All ranks have these bits, which tell this call from others.
        ctx.firsts = whole[..., :1].sum(-1).float().reshape(-1, 1)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_backward()
        return None, _split_op.run(ctx.call, grad, ctx.firsts, ctx.columns, ctx.widths), *[None] * 5


class _Share(OnceDifferentiable):
    """Passes on the input that such ranks have in common. Each has a part of its gradient."""

    @staticmethod
    def forward(ctx: Any, call: Call, input: Tensor) -> Tensor:
        ctx.call = call
        return input.view_as(input)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _sum_op.run(ctx.call, grad)


def _needs_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _in_checkpoint() -> bool:
    return torch.is_grad_enabled() and _torch_private.in_checkpoint()


def _apply_join(call: Call, part: Tensor, input: Tensor | None, *rest: Any) -> Any:
    switches = [_needs_grad(part), _needs_grad(input), _in_checkpoint()]
    return _Join.apply(call, part, input if input is None else input.detach(), *rest, switches)


_joined = ops.Differentiable("layer_joined", _JOIN, _apply_join)
_shared = ops.Differentiable("layer_shared", "Tensor input", _Share.apply)


def _join_shards(shard: Shard, part: Tensor, input: Tensor | None, misfit: str | None) -> Tensor:
    world = shard.call.world()
    widths = [len(chunk_span(shard.size, rank, world)) for rank in range(world)]
    return _joined(shard.call, part, input, len(shard.parameters[0]), widths, misfit)


def _own_row(index: int | None, shard: Shard) -> int | None:
    is_here = index is not None and 0 <= index - shard.start < len(shard.parameters[0])
    return index - shard.start if index is not None and is_here else None


def embed(shard: Shard, padding: int | None, misfit: str | None) -> Tensor:
    """Look up ids that all ranks share. A `misfit` is raised once the others know of it."""
    (rows,) = shard.parameters
    ids = shard.call.targets.target - shard.start
    foreign = (ids < 0) | (ids >= len(rows))
    table = rows if len(rows) else F.pad(rows, (0, 0, 0, 1))
    part = F.embedding(ids.masked_fill(foreign, 0), table, _own_row(padding, shard))
    return _join_shards(shard, part.masked_fill(foreign[..., None], 0), None, misfit)


def project(shard: Shard, input: Tensor, misfit: str | None) -> Tensor:
    """Return whole logits of tokens that all ranks share."""
    part = input if misfit else F.linear(_shared(shard.call, input), *shard.parameters)
    return _join_shards(shard, part, input, misfit)


class _OpensBackward(OnceDifferentiable):
    """Passes on a result whose backward pass opens with the ranks' all-gather."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, agreement: Agreement) -> Tensor:
        ctx.agreement = agreement
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        check_backward()
        ctx.agreement.open_backward()
        return grad, None


def _open(
    shard: Shard, input: Tensor | None, agreement: Agreement, numbers: Sequence[int | Tensor]
) -> list[list[int]]:
    """Compare the calls of ranks with their own tokens, and return all their `numbers`."""
    weight = shard.parameters[0]
    plan = header_kernels(shard.call, torch.float32, len(weight)).plan
    flags = map(_needs_grad, (input, *shard.parameters))
    facts = plan.facts._replace(
        function="embedding" if input is None else "linear",
        hidden_size=weight.shape[1],
        dtypes=(weight.dtype, weight.dtype),
        checkpoint=_in_checkpoint(),
        gradients=sum((1 + flag) * 3**place for place, flag in enumerate(flags)),
    )
    return [[*map(int, row)] for row in agreement.open_forward(plan, facts, numbers)]


def _distinct(shard: Shard, agreement: Agreement) -> tuple[Tensor, Tensor, int]:
    """Return the distinct ids, each id's place among those, and the most that any rank has."""
    ids = shard.call.targets.target
    size = shard.size
    ordered, order = ids.flatten().sort()
    is_first = ordered != F.pad(ordered, (1, 0), value=-1)[:-1]
    ends = (ordered[0], ordered[-1]) if len(ordered) else (0, 0)
    found = _open(shard, None, agreement, [is_first.sum(), *ends])
    for index, (_, least, most) in enumerate(found):
        if least < 0 or most >= size:
            name = agreement.name(index, len(found))
            raise IndexError(
                f"ids must be from 0 to {size - 1}, but those of {name} go from {least} to {most}"
            )
    counts = [count for count, _, _ in agreement.of_own_replica(found)]
    distinct = ordered[
        torch.nonzero_static(is_first, size=counts[agreement.groups[0].rank()])[:, 0]
    ]
    places = torch.empty_like(order).scatter_(0, order, is_first.cumsum(0) - 1)
    return distinct, places.view(ids.shape), max(counts)


def embed_own(shard: Shard, padding: int | None, ranks: DataRanks, agreement: Agreement) -> Tensor:
    """Look up this rank's own ids. All ranks see each distinct id, and its owner sends the row."""
    (rows,) = shard.parameters
    group = ranks.tokens
    distinct, places, most = _distinct(shard, agreement)
    chunks = -(-most * group.size() * rows.shape[1] // _CHUNK) or 1
    length = -(-most // chunks)
    asked = padded_rows(distinct, chunks * length, -1)
    asked = start_gather(asked, [len(asked)] * group.size(), group).wait() - shard.start
    asked = asked.view(group.size(), chunks, length).transpose(0, 1).flatten(1)
    is_own = (asked >= 0) & (asked < len(rows))
    counts = is_own.sum(1).tolist()
    chunk, place = torch.nonzero_static(is_own, size=sum(counts)).unbind(1)
    found = F.embedding(asked[chunk, place], rows, _own_row(padding, shard))
    found = _with_scaled_gradient(found, ranks.scale)
    arrived = _Deliver.apply(found, place.split(counts), length, group).flatten(0, 1)
    if ranks.tensor is not None:
        call = Call(Options(), shard.call.targets, ranks.tensor)
        arrived = _joined(call, arrived, None, 1, [shard.size], None)
    return _OpensBackward.apply(F.embedding(places, arrived), agreement)  # type: ignore[no-any-return]


def project_own(shard: Shard, input: Tensor, ranks: DataRanks, agreement: Agreement) -> Tensor:
    """Return whole logits of this rank's own tokens."""
    group = ranks.tokens
    tensor = ranks.tensor
    head = shard.parameters
    tokens = input.shape[:-1].numel()
    call = Call(Options(), shard.call.targets, tensor)
    place = 0 if tensor is None else tensor.rank(), group.rank()
    found = _open(shard, input, agreement, [*place, tokens, len(head[0])])
    # Tensor parallelism cuts the classes first.
    shards = sorted(agreement.of_own_replica(found))
    parts = [shards[first : first + group.size()] for first in range(0, len(shards), group.size())]
    _, _, counts, widths = zip(*parts[place[0]], strict=True)
    if tensor is not None:
        input = _shared(call, input)
    if sum(counts) > input.shape[-1]:  # then the weight is smaller than all ranks' logits
        head = [_Gather.apply(parameter, widths, group) for parameter in head]
        logits = F.linear(input, *(_with_scaled_gradient(whole, ranks.scale) for whole in head))
    else:
        rows = _Gather.apply(input.reshape(tokens, input.shape[-1]), counts, group)
        head = [_with_scaled_gradient(parameter, ranks.scale) for parameter in head]
        of_all = _Gather.apply(F.linear(rows, *head).t(), widths, group)
        logits = of_all.narrow(1, sum(counts[: place[1]]), tokens).t()
        logits = logits.clone(memory_format=torch.contiguous_format)
        logits = logits.view(*input.shape[:-1], len(of_all))
    if tensor is not None:
        of_parts = [sum(width for *_, width in part) for part in parts]
        logits = _joined(call, logits, input, 1, of_parts, None)
    return _OpensBackward.apply(logits, agreement)  # type: ignore[no-any-return]

"""An embedding and whole logits, from a weight that stays sharded by rows.

They have the losses' checks. Ranks with the same tokens compare their calls before they join their
parts, and note the result's gradient. With `data_parallel`, both passes open as the head's do.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss import _torch_private
from shardloss._buffer.fields import OF_EMBEDDING, OF_LINEAR
from shardloss._buffer.options import Options
from shardloss._buffer.plan import chunk_span
from shardloss._buffer.tensors import Targets, Upstream
from shardloss._checks import judge
from shardloss._checks.agreement import Agreement
from shardloss._checks.buffer import digest
from shardloss._checks.history import history_of
from shardloss._head.data_parallel import DataRanks
from shardloss._head.exchange import Arriving, padded_rows, start_gather, start_scatter
from shardloss._head.products import Head
from shardloss._loss import ops
from shardloss._loss.autograd import linear_map
from shardloss._loss.call import Call, header_kernels
from shardloss._loss.passes import Opening, compare_calls, sum_op, takes_notes

_CHUNK = 1 << 26  # elements of the rows that are on their way at once
Exchange = Callable[[Tensor, Sequence[int], ProcessGroup], Arriving]


class Shard(NamedTuple):
    call: Call  # its targets are an embedding's ids, or else zeros for the tokens
    parameters: list[Tensor]  # this rank's rows of the weight, and of any bias
    ranks: DataRanks | None  # if their tokens differ
    start: int
    size: int  # of the whole vocabulary
    refusal: str | None  # of the number of rows

    def is_joined(self, misfit: str | None) -> bool:
        """Return whether ranks with the same tokens join their parts, and raise a `misfit` then."""
        joins = self.ranks is None and self.call.world() > 1
        if not joins and (misfit or self.refusal):
            raise ValueError(misfit or self.refusal)
        return joins


def _exchanged(
    send: Exchange, back: Exchange, rows: Tensor, counts: Sequence[int], group: ProcessGroup
) -> Any:
    """An all-gather and a reduce-scatter are each other's backward pass."""
    return linear_map(
        rows,
        lambda grad: back(grad, counts, group).wait().to(grad.dtype),
        lambda rows: send(rows, counts, group).wait().to(rows.dtype),
    )


_gathered = partial(_exchanged, start_gather, start_scatter)
_scattered = partial(_exchanged, start_scatter, start_gather)


def _scaled_gradient(tensor: Tensor, ranks: DataRanks) -> Any:
    return tensor if ranks.scale == 1 else linear_map(tensor, lambda grad: grad * ranks.scale)


def _join(
    call: Call,
    part: Tensor,
    input: Tensor | None,
    width: int,
    widths: list[int],
    misfit: str | None,
    switches: list[bool],
) -> Tensor:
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
        return part
    rows = input.reshape(ids.numel(), input.shape[-1])
    compare_calls(call, kernels, Opening(trains, facts, inputs=[rows]))
    whole = start_gather(part.movedim(-1, 0), widths, call.group).wait()  # type: ignore[arg-type]
    return whole.movedim(0, -1).clone(memory_format=torch.contiguous_format)


def _fake_join(
    call: Call, part: Tensor, input: Tensor | None, width: int, widths: list[int], *_: object
) -> Tensor:
    return part.new_empty(*part.shape[:-1], part.shape[-1] if input is None else sum(widths))


def _split(call: Call, grad: Tensor, firsts: Tensor, columns: int, widths: list[int]) -> Tensor:
    """Return this rank's `columns` of the gradient. Without `widths`, those are all."""
    kernels = header_kernels(call._replace(options=Options()), torch.float32, 1)
    if takes_notes(call, kernels):  # it takes two numbers for each row
        rows = grad.reshape(len(firsts), grad.shape[-1])
        direction = torch.arange(rows.shape[1], dtype=torch.float32, device=rows.device).sin()
        projections = (rows @ direction.to(rows.dtype)).float()
        norms = rows.norm(dim=1, dtype=torch.promote_types(rows.dtype, torch.float32)).float()
        targets = Targets(firsts.new_zeros(len(firsts), dtype=torch.int64))
        section = OF_LINEAR if widths else OF_EMBEDDING
        kernels.note_upstream(targets, firsts.contiguous(), Upstream(projections, norms), section)
    local = grad.narrow(-1, sum(widths[: kernels.plan.rank]), columns)
    return local.clone(memory_format=torch.contiguous_format)


_JOIN = "Tensor part, Tensor? input, SymInt width, SymInt[] widths, str? misfit"
_join_op = ops.Op("layer_join", f"{_JOIN}, bool[] switches", _join, _fake_join)
_split_op = ops.Op(
    "layer_split",
    "Tensor grad, Tensor firsts, SymInt columns, SymInt[] widths",
    _split,
    lambda call, grad, firsts, columns, widths: grad.new_empty(*grad.shape[:-1], columns),
    communicates=False,
)


def _needs_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _in_checkpoint() -> bool:
    return torch.is_grad_enabled() and _torch_private.in_checkpoint()


def _apply_join(call: Call, part: Tensor, input: Tensor | None, *rest: Any) -> Any:
    """Join the parts of ranks that have the same tokens, and so must have the same gradient."""
    switches = [_needs_grad(part), _needs_grad(input), _in_checkpoint()]
    columns = part.shape[-1]
    widths = [] if input is None else rest[1]
    whole = linear_map(
        part,
        lambda grad: _split_op.run(call, grad, firsts, columns, widths),
        lambda part: _join_op.run(call, part, input, *rest, switches),
    )
    # All ranks have these bits, which tell this call from others.
    firsts: Tensor = whole.detach()[..., :1].sum(-1).float().reshape(-1, 1)
    return whole


def _sum_input_grad(call: Call, grad: Tensor) -> Any:
    assert call.group is not None
    history_of(call.group).compare_sums(call.group, grad)
    return sum_op.body(call, grad, False)


_sum_op = ops.Op("layer_sum", "Tensor grad", _sum_input_grad, lambda _, x: x.new_empty(x.shape))
_joined = ops.Differentiable("layer_joined", _JOIN, _apply_join)
# It passes on the input that such ranks have in common. Each has a part of its gradient.
_shared = ops.Differentiable(
    "layer_shared",
    "Tensor input",
    lambda call, input: linear_map(input, lambda grad: _sum_op.run(call, grad)),
)


def _join_shards(shard: Shard, part: Tensor, input: Tensor | None, misfit: str | None) -> Tensor:
    world = shard.call.world()
    widths = [len(chunk_span(shard.size, rank, world)) for rank in range(world)]
    return _joined(shard.call, part, input, len(shard.parameters[0]), widths, misfit)


def _own_rows(shard: Shard, ids: Tensor, padding: int | None) -> Tensor:
    """Return the rows of those ids that this shard holds, and zeros for the others."""
    (rows,) = shard.parameters
    ids = ids - shard.start
    foreign = (ids < 0) | (ids >= len(rows))
    table = rows if len(rows) else F.pad(rows, (0, 0, 0, 1))
    found = F.embedding(ids.masked_fill(foreign, 0), table, padding)
    return found.masked_fill(foreign[..., None], 0)


def embed(shard: Shard, padding_idx: int | None) -> Tensor:
    """Look up the call's ids."""
    (rows,) = shard.parameters
    ids = shard.call.targets.target
    size = shard.size
    padding = misfit = None
    if (
        isinstance(padding_idx, int)
        and not isinstance(padding_idx, bool)
        and -size <= padding_idx < size
    ):
        row = padding_idx % size - shard.start
        padding = row if 0 <= row < len(rows) else None
    elif padding_idx is not None:
        misfit = f"padding_idx must be one of the {size} classes, got {padding_idx!r}"
    if shard.is_joined(misfit):
        return _join_shards(shard, _own_rows(shard, ids, padding), None, misfit)
    if shard.ranks is None:
        return F.embedding(ids, rows, padding)
    return _opening_backward(_embed_own(shard, padding, shard.ranks), shard.ranks)


def project(shard: Shard, input: Tensor) -> Tensor:
    """Return all classes' logits, in the input's dtype."""
    shard = shard._replace(parameters=[rows.to(input.dtype) for rows in shard.parameters])
    misfit = Head(input, *shard.parameters).shape_error(("input", "weight", "bias"))
    if shard.is_joined(misfit):
        part = input if misfit else F.linear(_shared(shard.call, input), *shard.parameters)
        return _join_shards(shard, part, input, misfit)
    if shard.ranks is None:
        return F.linear(input, *shard.parameters)
    return _opening_backward(_project_own(shard, input, shard.ranks), shard.ranks)


def _opening_backward(result: Tensor, ranks: DataRanks) -> Any:
    """Return the result, whose backward pass opens with the ranks' all-gather."""

    def open_backward(grad: Tensor) -> Tensor:
        ranks.agreement.open_backward()
        return grad

    return linear_map(result, open_backward)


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


def _embed_own(shard: Shard, padding: int | None, ranks: DataRanks) -> Tensor:
    """Look up this rank's own ids. All ranks see each distinct id, and its owner sends the row."""
    agreement, group, *_ = ranks
    distinct, places = shard.call.targets.target.unique(return_inverse=True)
    ends = (distinct[0], distinct[-1]) if len(distinct) else (0, 0)
    found = _open(shard, None, agreement, [len(distinct), *ends])
    for index, (_, least, most) in enumerate(found):
        if least < 0 or most >= shard.size:
            raise IndexError(
                f"ids must be from 0 to {shard.size - 1}, but those of "
                f"{agreement.name(index, len(found))} go from {least} to {most}"
            )
    longest = max(count for count, _, _ in agreement.of_own_replica(found))
    length = _CHUNK // (group.size() * shard.parameters[0].shape[1] or 1) or 1
    pieces = []
    for asked in padded_rows(distinct, longest, -1).split(length):
        counts = [len(asked)] * group.size()
        rows = _own_rows(shard, start_gather(asked, counts, group).wait(), padding)
        pieces.append(_scattered(rows, counts, group))  # the others add zeros, so the sum is exact
    arrived = _scaled_gradient(torch.cat(pieces), ranks)
    if ranks.tensor is not None:
        call = Call(Options(), shard.call.targets, ranks.tensor)
        arrived = _joined(call, arrived, None, 1, [shard.size], None)
    return F.embedding(places, arrived)


def _project_own(shard: Shard, input: Tensor, ranks: DataRanks) -> Tensor:
    """Return whole logits of this rank's own tokens."""
    group = ranks.tokens
    tensor = ranks.tensor
    head = shard.parameters
    tokens = input.shape[:-1].numel()
    call = Call(Options(), shard.call.targets, tensor)
    place = 0 if tensor is None else tensor.rank(), group.rank()
    found = _open(shard, input, ranks.agreement, [*place, tokens, len(head[0])])
    # Tensor parallelism cuts the classes first.
    shards = sorted(ranks.agreement.of_own_replica(found))
    parts = [shards[first : first + group.size()] for first in range(0, len(shards), group.size())]
    _, _, counts, widths = zip(*parts[place[0]], strict=True)
    if tensor is not None:
        input = _shared(call, input)
    if sum(counts) > input.shape[-1]:  # then the weight is smaller than all ranks' logits
        head = [_scaled_gradient(_gathered(rows, widths, group), ranks) for rows in head]
        logits = F.linear(input, *head)
    else:
        inputs = _gathered(input.reshape(tokens, input.shape[-1]), counts, group)
        head = [_scaled_gradient(rows, ranks) for rows in head]
        of_all = _gathered(F.linear(inputs, *head).t(), widths, group)
        logits = of_all.narrow(1, sum(counts[: place[1]]), tokens).t()
        logits = logits.clone(memory_format=torch.contiguous_format)
        logits = logits.view(*input.shape[:-1], len(of_all))
    if tensor is not None:
        of_parts = [sum(width for *_, width in part) for part in parts]
        logits = _joined(call, logits, input, 1, of_parts, None)
    return logits

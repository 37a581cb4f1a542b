"""`data_parallel`: each rank has its own tokens, and they visit every shard of the head.

A chunk holds a piece of each rank's counted tokens, in the order of the ranks, and no product has
a padded row. A communicator runs in order, so a small gather would wait behind the next chunk's
hidden states. What is small is therefore gathered once, for all chunks.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, compress, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss._backends import warn_once
from shardloss._buffer.plan import Plan
from shardloss._buffer.tensors import Results, Support, Targets, Upstream, to_device
from shardloss._checks import faults, judge
from shardloss._checks.agreement import Agreement
from shardloss._checks.buffer import bad_ids, bad_sets, bad_tokens, digest, running, sum_by_token
from shardloss._checks.facts import Facts
from shardloss._head.exchange import Arriving, start_gather, start_scatter
from shardloss._head.products import GradTile, Projection, Sum
from shardloss._head.step import Request, Step
from shardloss._head.tokens import InputGrad, Tokens, per_token
from shardloss._loss.call import Call, kernels_for


class DataRanks(NamedTuple):
    """The ranks that together hold one whole head."""

    agreement: Agreement  # with them, and with any replicas
    tokens: ProcessGroup  # those of them that have different tokens
    tensor: ProcessGroup | None  # those of them that have this rank's tokens, if others do
    scale: float  # of the parameters' gradients


class _Pieces(NamedTuple):
    """Of one chunk."""

    counts: list[int]  # of each rank's tokens
    local: slice  # this rank's, among its selected tokens
    place: slice  # of those in the chunk


class DataParallelTokens(Tokens):
    def __init__(
        self,
        call: Call,
        dtype: torch.dtype,
        ranks: DataRanks,
        counts: list[int],
        in_sums: Sequence[float],
    ) -> None:
        super().__init__(call, ranks.tensor)
        self.options = call.options
        self.float_dtype = torch.promote_types(dtype, torch.float32)
        self.travel_group = ranks.tokens
        self.agreement = ranks.agreement
        self.counts = counts  # of each batch's counted tokens, in the order of that group
        self.in_sums = in_sums  # each rank's tokens in the parameters' gradients
        self.parameter_scale = ranks.scale
        self.shares_upstream = ranks.tensor is not None
        self._select(counts[ranks.tokens.rank()])
        self.row_count = sum(counts)
        self.padded_count = len(counts) * max(counts)
        self.pieces: dict[int, _Pieces] = {}  # by each chunk's first row
        self.prefetched: dict[int, tuple[Tensor, Arriving]] = {}

    def cut(self, call: Call, chunks: list[slice]) -> None:
        """Divide each chunk among the ranks, and gather all that is small."""
        rank = self.travel_group.rank()
        left = self.counts
        for rows in chunks:
            size = rows.stop - rows.start
            edges = [size * edge // (sum(left) or 1) for edge in accumulate(left, initial=0)]
            counts = [end - first for first, end in pairwise(edges)]
            first = self.selected - left[rank]
            local = slice(first, first + counts[rank])
            self.pieces[rows.start] = _Pieces(counts, local, slice(*edges[rank : rank + 2]))
            left = [rest - count for rest, count in zip(left, counts, strict=True)]
        self.next_chunk = {rows.start: following for rows, following in pairwise(chunks)}
        # Gathered tokens come by rank and then by chunk. Rows go by chunk and then by rank.
        sizes = to_device([pieces.counts for pieces in self.pieces.values()], self.ignored.device)
        piece = torch.repeat_interleave(sizes.T.flatten(), output_size=self.row_count)
        self.order = (piece % len(chunks)).argsort(stable=True)
        self.gathered = [
            x if x is None else self.gather_all(self.of_selected(x)) for x in per_token(call)
        ]
        self.support = None if call.support is None else _GatheredSupport(self, call.support)

    def gather_all(self, local: Tensor) -> Tensor:
        """Return a value for each row, from one for each of this rank's selected tokens."""
        whole = start_gather(local, self.counts, self.travel_group).wait()
        return whole.index_select(0, self.order)

    def local(self, rows: slice) -> slice:
        return self.pieces[rows.start].local

    def gather_call(self, call: Call, rows: slice) -> Call:
        target, temperature, ids = (None if x is None else x[rows] for x in self.gathered)
        return call._replace(
            targets=Targets._make((target, call.targets.weight, temperature)),
            ids=ids,
            support=self.support.gather(rows) if self.support and call.support else None,
            first_token=rows.start,
        )

    def _start_gather(self, local: Tensor, rows: slice) -> Arriving:
        return start_gather(local, self.pieces[rows.start].counts, self.travel_group)

    def inputs(self, input: Tensor, rows: slice, dtype: torch.dtype, masked: bool) -> Tensor:
        """Wait for this chunk's hidden states, and start the next chunk's all-gather."""

        def start(chunk: slice) -> tuple[Tensor, Arriving]:
            return input, self._start_gather(self.take(input, chunk).to(dtype), chunk)

        is_under_way = id(input) in self.prefetched
        _, arriving = self.prefetched.pop(id(input)) if is_under_way else start(rows)
        if rows.start in self.next_chunk:
            self.prefetched[id(input)] = start(self.next_chunk[rows.start])
        return arriving.wait()

    def own_results(self, results: Results, rows: slice) -> Results:
        return results.map(lambda result: result[self.pieces[rows.start].place].clone())

    def gather_upstream(self, upstream: Upstream, rows: slice | None = None) -> Upstream:
        """A result that this rank does not use gets zeros, for another rank may use it."""
        ids = self.options.ids
        widths = [ids or 1, *[1] * ((self.options.kind == "token_stats") + self.options.entropy)]
        local = slice(0, self.selected) if rows is None else self.local(rows)
        shape = local.stop - local.start, sum(widths)
        packed = self.ignored.new_zeros(shape, dtype=self.float_dtype)
        for columns, grad in zip(packed.split(widths, 1), upstream, strict=False):
            if grad is not None:
                grad = self.of_selected(grad) if rows is None and grad.dim() else grad
                columns.copy_(grad[:, None] if grad.dim() == 1 else grad)
        whole = self.gather_all(packed) if rows is None else self._start_gather(packed, rows).wait()
        value, *others = whole.split(widths, 1)
        return Upstream(value if ids else value[:, 0], *(column[:, 0] for column in others))

    def open_backward(self, factor: Tensor | None, flag: bool) -> tuple[Tensor | None, bool]:
        rows = self.agreement.open_backward([0 if factor is None else factor, flag])
        flag = any(is_set for _, is_set in rows)
        factors = [row[0] for row in compress(rows, self.in_sums)]
        if factor is None or not factors:
            return factor, flag
        if len(set(map(repr, factors))) == 1:  # so that NaN equals NaN
            return torch.full_like(factor, factors[0]), flag
        warn_once(
            "shardloss: the ranks multiply their data_parallel losses by different numbers, so the "
            "head forms its weight's gradient twice. Divide by a count that all ranks share, or "
            "pass reduction='none'"
        )
        return None, flag

    def input_grad(self, grad: Tensor, wide: bool) -> InputGrad:
        return _OwnInputGrad(self, grad, wide=False)


class _GatheredSupport:
    """The sets of the counted tokens. Their sizes are gathered once, and their ids by chunks."""

    def __init__(self, tokens: DataParallelTokens, support: Support) -> None:
        ids, offsets = support
        self.group = tokens.travel_group
        counted = (~tokens.ignored).repeat_interleave(offsets.diff(), output_size=len(ids))
        wanted = counted & (ids != tokens.options.ignore_index)
        sizes = tokens.of_selected(sum_by_token(wanted, support))
        self.offsets = running(tokens.gather_all(sizes))
        edges = [list(accumulate(p.counts, initial=first)) for first, p in tokens.pieces.items()]
        counts = self.offsets[to_device(edges, ids.device)].diff().tolist()
        local = [of_ranks[self.group.rank()] for of_ranks in counts]
        ids = ids[torch.nonzero_static(wanted, size=sum(local))[:, 0]]
        chunks = zip(ids.split(local), counts, strict=True)
        self.chunks = dict(zip(tokens.pieces, chunks, strict=True))

    def gather(self, rows: slice) -> Support:
        offsets = self.offsets[rows.start : rows.stop + 1]
        ids = start_gather(*self.chunks[rows.start], self.group).wait()
        return Support(ids, offsets - offsets[0])


class _OwnInputGrad(InputGrad):
    """Each shard has a part of a chunk's gradient, and the tokens' owners get the parts' sum."""

    tokens: DataParallelTokens
    arriving: tuple[Arriving, slice] | None = None

    def add(self, projection: Projection, tile: GradTile) -> None:
        shape = tile.rows.stop - tile.rows.start, self.grad.shape[1]
        part = self.grad.new_empty(shape, dtype=projection.dtype)
        projection.add_input_grad(Sum(part, wide=False), slice(None), tile)
        self.wait()
        pieces = self.tokens.pieces[tile.rows.start]
        summed = start_scatter(part, pieces.counts, self.tokens.travel_group)
        self.arriving = summed, pieces.local

    def wait(self) -> None:
        if self.arriving is not None:
            summed, rows = self.arriving
            self.grad[rows] = summed.wait()
            self.arriving = None
        super().wait()


# Of a rank's own tokens. The first that applies is reported.
_FAULTS = (
    faults.BAD_OFFSETS,
    faults.BAD_TARGET,
    faults.BAD_TEMPERATURE,
    faults.BAD_SUPPORT,
    faults.EMPTY_SUPPORT,
)


class _Announcement(NamedTuple):
    """What a rank tells the others. Each field is a number, a tensor of one, or all ranks'."""

    batch: Any  # its rank among those with different tokens
    counted: Any  # tokens
    digest: Any  # of their places
    fault: Any  # its place in `_FAULTS`, or -1
    faulty_token: Any
    faulty_target: Any
    faulty_temperature: Any
    weight_digest: Any
    needs_input_grad: Any
    trains_parameters: Any
    grads_in_forward: Any


def _facts(request: Request, plan: Plan) -> Facts:
    options = request.call.options
    teacher = request.teacher and (request.teacher.input.shape[-1], request.teacher.weight.dtype)
    return plan.facts._replace(
        teacher=zlib.crc32(repr((teacher, options.teacher_vocab_size)).encode()),
        hidden_size=request.head.input.shape[-1],
        dtypes=(request.dtype, request.dtype),
        chunk=options.chunk_size or 0,
        objective=request.objective.name,
        checkpoint=request.in_checkpoint,
        gradients=any(request.needs_grad),
        temperature=max(plan.facts.temperature, 0.0),  # a tensor takes a collective of its own
    )


def _worst_fault(call: Call, plan: Plan, counted: Tensor) -> tuple[Any, Any, Any, Any]:
    """Return a fault's place in `_FAULTS`, its first token, and that one's target and temperature.

    The kernels would find it too, but could not tell the replicas.
    """
    if not len(counted):
        return -1, 0, 0, 0
    target, _, temperature = call.targets
    ids = (target if call.ids is None else call.ids).reshape(len(counted), -1)
    bad_target, place = bad_ids(ids, plan).max(1)
    if call.support:
        bad_offsets, *in_sets = bad_sets(call.support, counted, plan)
    else:
        bad_offsets = torch.zeros_like(counted)
        in_sets = []
    flags = torch.cat([bad_offsets, bad_target, bad_tokens(call.targets, plan)[1], *in_sets])
    is_faulty, first = flags.max(0, keepdim=True)
    fault = first.where(is_faulty, -1) // len(counted)
    token = first % len(counted)
    # An ignored token may hold NaN, which would trip the process group's NaN check.
    got = 0 if temperature is None else temperature.flatten()[token].where(is_faulty, 0)[0]
    return fault[0], token[0], ids[token, place[token]][0], got


def _weight_digest(weight: Tensor) -> Tensor:
    rows, columns = (max(size // 16, 1) for size in weight.shape)
    return weight.detach()[::rows, ::columns].float().contiguous().view(torch.int32).sum()


def agree(request: Request, ranks: DataRanks) -> Step:
    """Compare the ranks' calls in one all-gather, and raise on all if one of them is wrong."""
    call = request.call
    agreement = ranks.agreement
    weight = request.head.weight
    plan = kernels_for(call, request.dtype, len(weight)).plan
    if refusal := request.refusal() or plan.refusal:
        raise ValueError(refusal)
    needs_input, *of_parameters = request.needs_grad
    counted = call.targets.target.flatten() != call.options.ignore_index
    may_be_copies = call.options.vocab_size is None
    report = _Announcement(
        ranks.tokens.rank(),
        counted.sum(),
        0 if ranks.tensor is None else digest(counted),
        *_worst_fault(call, plan, counted),
        _weight_digest(weight) if may_be_copies else plan.rank,
        needs_input,
        any(of_parameters),
        request.in_forward,
    )
    rows = agreement.open_forward(plan, _facts(request, plan), report)

    for index, report in enumerate(map(_Announcement._make, rows)):
        if report.fault >= 0:
            token = f"{report.faulty_token:.0f} of {agreement.name(index, len(rows))}"
            values = int(report.faulty_target), report.faulty_temperature
            raise judge.token_error(_FAULTS[int(report.fault)], plan, token, *values)
    found = _Announcement._make(zip(*agreement.of_own_replica(rows), strict=True))
    if len(set(found.weight_digest)) == 1 < plan.world:
        raise ValueError(
            "every rank of the group has the same linear_weight, but data_parallel needs each "
            "to have its own rows. Leave data_parallel and group out for a whole weight, as "
            "under DDP. If these really are equal shards, pass vocab_size"
        )
    batches = sorted(set(zip(found.batch, found.counted, found.digest, strict=True)))
    if len(batches) != ranks.tokens.size():
        raise ValueError(
            "tensor-parallel ranks differ in their tokens. With data_parallel they need the "
            "same ones, so gather a sequence that is sharded over them"
        )
    # Every shard has a part in every input's gradient, whichever rank asks for one.
    grads = [any(found.needs_input_grad), *of_parameters]
    request = replace(request, needs_grad=grads, in_forward=all(found.grads_in_forward))
    counts = [int(count) for _, count, _ in batches]
    in_sums = found.counted if any(found.trains_parameters) else ()
    return Step(
        **vars(request), tokens=DataParallelTokens(call, request.dtype, ranks, counts, in_sums)
    )

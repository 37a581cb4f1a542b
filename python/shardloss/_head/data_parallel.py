"""`data_parallel`: each rank has its own tokens, and they visit every shard of the head.

A chunk holds a piece of each rank's counted tokens, in the order of the ranks, and no product has
a padded row. A communicator runs in order, so a small gather would wait behind the next chunk's
hidden states. What is small is therefore gathered once, for all chunks.
"""

import warnings
import zlib
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss._buffer.plan import Plan
from shardloss._buffer.tensors import Results, Support, Targets, Upstream, to_device
from shardloss._checks import faults, judge
from shardloss._checks.agreement import Agreement
from shardloss._checks.buffer import bad_ids, bad_tokens, digest
from shardloss._checks.facts import Facts
from shardloss._head import exchange
from shardloss._head.exchange import Gathering, Scattering
from shardloss._head.products import Projection, Sum
from shardloss._head.step import Needs, Request
from shardloss._head.tokens import InputGrad, Tokens
from shardloss._loss.call import Call, kernels_for
from shardloss._loss.sparse import SparseMatrix

# Of a rank's own tokens. The last that applies is reported.
_FAULTS = (
    faults.EMPTY_SUPPORT,
    faults.BAD_SUPPORT,
    faults.BAD_TEMPERATURE,
    faults.BAD_TARGET,
    faults.BAD_OFFSETS,
)


class DataRanks(NamedTuple):
    classes: ProcessGroup  # together they hold one whole head
    tokens: ProcessGroup  # those of them that have different tokens
    tensor: ProcessGroup | None  # those of them that have this rank's tokens, if others do
    scale: float  # of the parameters' gradients
    replicas: tuple[ProcessGroup, ...] = ()  # each holds copies of this rank's shard


class _Report(NamedTuple):
    """What a rank tells the others at the start of a call."""

    batch: Any  # its rank among those with different tokens
    count: Any  # of its counted tokens
    digest: Any  # of their places
    fault: Any  # its place in `_FAULTS`, or -1
    faulty_token: Any
    faulty_target: Any
    faulty_temperature: Any
    weight_digest: Any
    needs_input_grad: Any
    trains_parameters: Any
    grads_in_forward: Any


class _Pieces(NamedTuple):
    """Of one chunk."""

    counts: list[int]  # of each rank's tokens
    firsts: list[int]  # of those, among that rank's selected tokens
    own: slice  # among this rank's selected tokens
    place: slice  # of those in the chunk


def _facts(request: Request, plan: Plan) -> Facts:
    options = request.call.options
    teacher = request.teacher and (request.teacher.input.shape[-1], request.teacher.weight.dtype)
    return plan.facts._replace(
        teacher=zlib.crc32(repr((teacher, options.teacher_vocab_size)).encode()),
        hidden_size=request.head.input.shape[-1],
        dtypes=(request.dtype, request.dtype),
        chunk=options.chunk_size or 0,
        objective=request.objective.name,
        checkpoint=request.needs.in_checkpoint,
        gradients=any(request.needs.grads),
        temperature=max(plan.facts.temperature, 0.0),  # a tensor takes a collective of its own
    )


@cache
def _warn_of_recomputing() -> None:
    warnings.warn(
        "shardloss: the ranks multiply their data_parallel losses by different numbers, so the "
        "head forms its weight's gradient twice. Divide by a count that all ranks share, or pass "
        "reduction='none'",
        RuntimeWarning,
        stacklevel=2,
    )


def _running(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0))


def _worst_fault(call: Call, plan: Plan, counted: Tensor) -> tuple[Any, Any, Any, Any]:
    """Return a fault's place in `_FAULTS`, its first token, and that one's target and temperature.

    The kernels would find it too, but could not tell the replicas.
    """
    if not len(counted):
        return -1, 0, 0, 0
    target, temperature = call.targets.target.flatten(), call.targets.temperature
    flags = {}
    flags[faults.BAD_TARGET], flags[faults.BAD_TEMPERATURE] = bad_tokens(call.targets, plan)
    if call.ids is not None:
        ids = call.ids.reshape(len(counted), -1)
        flags[faults.BAD_TARGET], place = bad_ids(ids, plan).max(1)
        target = ids.gather(1, place[:, None])[:, 0]
    if call.support is not None:
        ids, offsets = call.support
        edges, kept = offsets.clamp(0, len(ids)), ids != call.options.ignore_index
        flags[faults.EMPTY_SUPPORT] = counted & (_running(kept)[edges].diff() == 0)
        flags[faults.BAD_SUPPORT] = counted & (_running(bad_ids(ids, plan))[edges].diff() > 0)
        bad_ends = (offsets[0] != 0) | (offsets[-1] != len(ids))
        flags[faults.BAD_OFFSETS] = bad_ends | (offsets.diff() < 0)
    codes = torch.full_like(target, -1)
    for code, fault in enumerate(_FAULTS):
        if fault in flags:
            codes.masked_fill_(flags[fault], code)
    worst, token = codes.max(0, keepdim=True)
    # An ignored token may hold NaN, which would trip the process group's NaN check.
    got = 0 if temperature is None else temperature.flatten()[token].where(worst >= 0, 0)[0]
    return worst[0], token[0], target[token][0], got


def _weight_digest(weight: Tensor) -> Tensor:
    rows, columns = (max(size // 16, 1) for size in weight.shape)
    return weight.detach()[::rows, ::columns].float().contiguous().view(torch.int32).sum()


class DataParallelTokens(Tokens):
    def __init__(self, call: Call, ranks: DataRanks, agreement: Agreement) -> None:
        super().__init__(call, ranks.tensor)
        self.ranks, self.options, self.parameter_scale = ranks, call.options, ranks.scale
        self.agreement, self.shares_upstream = agreement, ranks.tensor is not None
        self.pieces: dict[int, _Pieces] = {}
        self.prefetched: dict[int, tuple[Tensor, Gathering]] = {}
        self.support: _GatheredSupport | None = None

    def _report(self, request: Request, plan: Plan) -> _Report:
        needs_input, *of_parameters = request.needs.grads
        may_be_copies = request.call.options.vocab_size is None
        return _Report(
            self.ranks.tokens.rank(),
            (counted := ~self.ignored).sum(),
            0 if self.ranks.tensor is None else digest(self.ignored),
            *_worst_fault(request.call, plan, counted),
            _weight_digest(request.head.weight) if may_be_copies else self.ranks.classes.rank(),
            needs_input,
            any(of_parameters),
            request.needs.in_forward,
        )

    def agree(self, request: Request) -> Needs:
        """Compare the ranks' calls, learn their counts, and return what all of them need."""
        ranks, (_, *of_parameters) = self.ranks, request.needs.grads
        plan = kernels_for(request.call, request.dtype, len(request.head.weight)).plan
        if refusal := request.shape_error() or plan.refusal:
            raise ValueError(refusal)
        own = self._report(request, plan)
        rows = self.agreement.open_forward(plan, _facts(request, plan), own)
        for index, report in enumerate(map(_Report._make, rows)):
            if report.fault >= 0:
                token = f"{report.faulty_token:.0f} of {self.agreement.name(index, len(rows))}"
                values = int(report.faulty_target), report.faulty_temperature
                raise judge.token_error(_FAULTS[int(report.fault)], plan, token, *values)
        found = _Report._make(zip(*self.agreement.of_own_replica(rows), strict=True))
        if len(set(found.weight_digest)) == 1 < ranks.classes.size():
            raise ValueError(
                "every rank of the group has the same linear_weight, but data_parallel needs each "
                "to have its own rows. Leave data_parallel and group out for a whole weight, as "
                "under DDP. If these really are equal shards, pass vocab_size"
            )
        batches = sorted(set(zip(found.batch, found.count, found.digest, strict=True)))
        if len(batches) != ranks.tokens.size():
            raise ValueError(
                "tensor-parallel ranks differ in their tokens. With data_parallel they need the "
                "same ones, so gather a sequence that is sharded over them"
            )
        self.counts, self.all_counts = [int(count) for _, count, _ in batches], found.count
        self._select(self.counts[own.batch])
        self.row_count, self.trains_parameters = sum(self.counts), any(found.trains_parameters)
        self.padded_count = len(self.counts) * max(self.counts)
        self.float_dtype = torch.promote_types(request.dtype, torch.float32)
        # Every shard has a part in every input's gradient, whichever rank asks for one.
        grads = [any(found.needs_input_grad), *of_parameters]
        return request.needs._replace(grads=grads, in_forward=all(found.grads_in_forward))

    def cut(self, call: Call, chunks: list[slice]) -> None:
        """Divide each chunk among the ranks, and gather all that is small."""
        left, rank = self.counts, self.ranks.tokens.rank()
        for rows in chunks:
            size, total = rows.stop - rows.start, sum(left) or 1
            edges = [size * each // total for each in accumulate(left, initial=0)]
            counts = [b - a for a, b in pairwise(edges)]
            firsts = [count - rest for count, rest in zip(self.counts, left, strict=True)]
            own = slice(firsts[rank], firsts[rank] + counts[rank])
            self.pieces[rows.start] = _Pieces(counts, firsts, own, slice(*edges[rank : rank + 2]))
            left = [a - b for a, b in zip(left, counts, strict=True)]
        self.next_chunk = {rows.start: following for rows, following in pairwise(chunks)}
        self.order = self._order()
        self._gather_targets(call)

    def _order(self) -> Tensor:
        """Return each row's place among all ranks' tokens, when those are padded to one length."""
        pieces, longest, device = self.pieces.values(), max(self.counts), self.ignored.device
        counts = list(chain.from_iterable(each.counts for each in pieces))
        sources = [rank * longest + x for each in pieces for rank, x in enumerate(each.firsts)]
        shifts = [a - b for a, b in zip(sources, accumulate(counts, initial=0), strict=False)]
        shift, count = to_device([shifts, counts], device)
        rows = torch.arange(self.row_count, device=device)
        return rows.add_(shift.repeat_interleave(count, output_size=self.row_count))

    def gather_all(self, own: Tensor) -> Tensor:
        """Return a value for each row, from one for each of this rank's selected tokens."""
        padded = exchange.start_gather(own, self.counts, self.ranks.tokens).wait_padded()
        return padded.index_select(0, self.order)

    def _gather_targets(self, call: Call) -> None:
        (target, _, temperature), ids = call.targets, call.ids
        self.all_targets, self.all_ids = self.gather_all(self.of_selected(target.flatten())), None
        if ids is not None:
            self.all_ids = self.gather_all(self.of_selected(ids.reshape(-1, ids.shape[-1])))
        if temperature is not None:
            temperature = self.gather_all(self.of_selected(temperature.flatten()))
        self.all_temperatures = temperature
        if call.support is not None:
            self.support = _GatheredSupport(self, call.support)

    def take(self, tensor: Tensor, rows: slice) -> Tensor:
        return super().take(tensor, self.pieces[rows.start].own)

    def put_back(self, tensor: Tensor, rows: slice, part: Tensor) -> None:
        super().put_back(tensor, self.pieces[rows.start].own, part)

    def gather_call(self, call: Call, rows: slice) -> Call:
        temperature = None if self.all_temperatures is None else self.all_temperatures[rows]
        return call._replace(
            targets=Targets(self.all_targets[rows], call.targets.weight, temperature),
            ids=None if self.all_ids is None else self.all_ids[rows],
            support=None if self.support is None else self.support.gather(rows),
            first_token=rows.start,
        )

    def _start_gather(self, own: Tensor, rows: slice) -> Gathering:
        return exchange.start_gather(own, self.pieces[rows.start].counts, self.ranks.tokens)

    def inputs(self, input: Tensor, rows: slice, dtype: torch.dtype, masked: bool) -> Tensor:
        """Wait for this chunk's hidden states, and start the next chunk's all-gather."""

        def start(chunk: slice) -> tuple[Tensor, Gathering]:
            return input, self._start_gather(self.take(input, chunk).to(dtype), chunk)

        _, arriving = (
            self.prefetched.pop(id(input)) if id(input) in self.prefetched else start(rows)
        )
        if rows.start in self.next_chunk:
            self.prefetched[id(input)] = start(self.next_chunk[rows.start])
        return arriving.wait()

    def own_results(self, results: Results, rows: slice) -> Results:
        return results.map(lambda result: result[self.pieces[rows.start].place].clone())

    def _gather_columns(self, grads: Sequence[Tensor | None], rows: slice | None) -> Upstream:
        """A result that this rank does not use gets zeros, for another rank may use it."""
        ids = self.options.ids
        own = slice(0, self.selected) if rows is None else self.pieces[rows.start].own
        widths = [ids or 1, *[1] * ((self.options.kind == "token_stats") + self.options.entropy)]
        packed = self.ignored.new_zeros((own.stop - own.start, sum(widths)), dtype=self.float_dtype)
        for columns, grad in zip(packed.split(widths, 1), grads, strict=False):
            if grad is not None:
                columns.copy_(grad[:, None] if grad.dim() == 1 else grad)
        whole = self.gather_all(packed) if rows is None else self._start_gather(packed, rows).wait()
        value, *others = whole.split(widths, 1)
        return Upstream(value if ids else value[:, 0], *(each[:, 0] for each in others))

    def gather_chunk_upstream(self, upstream: Upstream, rows: slice) -> Upstream:
        return self._gather_columns(upstream, rows)

    def gather_upstream(self, upstream: Upstream) -> Upstream:
        own = [
            each if each is None or each.dim() == 0 else self.of_selected(each) for each in upstream
        ]
        return self._gather_columns(own, None)

    def of_rows(self, upstream: Upstream, rows: slice) -> Upstream:
        return Upstream._make(None if each is None else each[rows] for each in upstream)

    def shared(self, call: Call, upstream: Upstream) -> tuple[Call, Upstream]:
        call = call._replace(targets=Targets(self.all_targets), ids=self.all_ids)
        return call, self.gather_upstream(upstream)

    def open_backward(self, factor: Tensor | None, flag: bool) -> tuple[Tensor | None, bool]:
        rows = self.agreement.open_backward([0 if factor is None else factor, flag])
        flag = any(is_set for _, is_set in rows)
        if factor is None or not self.trains_parameters or not self.row_count:
            return factor, flag
        factors = [row[0] for row, count in zip(rows, self.all_counts, strict=True) if count]
        if len(set(map(repr, factors))) == 1:  # so that NaN equals NaN
            return torch.full_like(factor, factors[0]), flag
        _warn_of_recomputing()
        return None, flag

    def input_grad(self, grad: Tensor, wide: bool) -> InputGrad:
        return _OwnInputGrad(self, grad, wide=False)


class _GatheredSupport:
    """The sets of the counted tokens. Their sizes are gathered once, and their ids by chunks."""

    def __init__(self, tokens: DataParallelTokens, support: Support) -> None:
        (ids, offsets), self.group = support, tokens.ranks.tokens
        counted = (~tokens.ignored).repeat_interleave(offsets.diff(), output_size=len(ids))
        wanted = counted & (ids != tokens.options.ignore_index)
        sizes = tokens.of_selected(_running(wanted)[offsets].diff())
        self.offsets = _running(tokens.gather_all(sizes))
        pieces, rank = tokens.pieces, self.group.rank()
        edges = [list(accumulate(each.counts, initial=first)) for first, each in pieces.items()]
        counts = self.offsets[to_device(edges, ids.device)].diff().tolist()
        own = [each[rank] for each in counts]
        ids = ids[torch.nonzero_static(wanted, size=sum(own))[:, 0]]
        self.chunks = dict(zip(pieces, zip(ids.split(own), counts, strict=True), strict=True))

    def gather(self, rows: slice) -> Support:
        offsets = self.offsets[rows.start : rows.stop + 1]
        ids = exchange.start_gather(*self.chunks[rows.start], self.group).wait()
        return Support(ids, offsets - offsets[0])


class _OwnInputGrad(InputGrad):
    """Each shard has a part of a chunk's gradient, and the tokens' owners get the parts' sum."""

    tokens: DataParallelTokens
    arriving: tuple[Scattering, slice] | None = None

    def add(
        self, projection: Projection, grad: Tensor | SparseMatrix, rows: slice, classes: slice
    ) -> None:
        shape = rows.stop - rows.start, self.grad.shape[1]
        part = self.grad.new_empty(shape, dtype=projection.dtype)
        projection.add_input_grad(Sum(part, wide=False), grad, slice(None), classes)
        self.wait()
        pieces, group = self.tokens.pieces[rows.start], self.tokens.ranks.tokens
        self.arriving = exchange.start_scatter(part, pieces.counts, group), pieces.own

    def wait(self) -> None:
        if self.arriving is not None:
            (summed, own), self.arriving = self.arriving, None
            self.grad[own] = summed.wait()
        super().wait()

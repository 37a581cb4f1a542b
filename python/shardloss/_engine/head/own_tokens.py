"""`data_parallel`: each rank has its own tokens, and they visit every shard of the head.

A chunk holds a piece of each rank's counted tokens, in the order of the ranks. So all links carry
about the same load, and no product has a padded row.
"""

import warnings
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss._contract.tensors import Targets, Upstream
from shardloss._engine.call import Call
from shardloss._engine.head.exchange import InputGrad, ReplicatedTokens
from shardloss._engine.head.gathering import OwnSupport, start_gather
from shardloss._engine.head.products import Sum
from shardloss._engine.head.projection import Head, Projection
from shardloss._engine.head.request import Request
from shardloss._engine.head.roll_call import CALL, roll_call


class DataRanks(NamedTuple):
    classes: ProcessGroup  # together they hold one whole head
    tokens: ProcessGroup  # those of them that have different tokens
    tensor: ProcessGroup | None  # those of them that have this rank's tokens, if others do
    scale: float  # of the parameters' gradients


class _Pieces(NamedTuple):
    """Of one chunk."""

    counts: list[int]  # of each rank's tokens
    own: slice  # among this rank's selected tokens
    place: slice  # of those in the chunk


def _facts(call: Call, request: Request, heads: list[Head], objective: str) -> dict[str, object]:
    options, (student, *teacher) = call.options, heads
    sizes = options.vocab_size or len(student.weight), options.distillation.teacher_vocab_size
    return {
        CALL: (options.kind, objective),
        "data_parallel": options.head.data_parallel,
        "the hidden size": [each.input.shape[-1] for each in heads],
        "the head's dtype": [request.dtype, *(each.weight.dtype for each in teacher)],
        "vocab_size, which uneven shards need, or teacher_vocab_size": sizes,
        "chunk_size or logits_dtype": (options.head.chunk_size, options.head.logits_dtype),
        "entropy, argmax, the number of ids per token or k": (*options.stats, options.top_k.k),
        "whether they use label_smoothing": options.loss.label_smoothing > 0,
        "whether temperature is a tensor": call.targets.temperature is not None,
        "whether the result requires grad": request.needs_any(),
        "whether the head runs under activation checkpointing": request.in_checkpoint,
    }


@cache
def _warn_of_recomputing() -> None:
    warnings.warn(
        "shardloss: the ranks multiply their data_parallel losses by different numbers, so the "
        "head forms its weight's gradient twice. Divide by a count that all ranks share, or pass "
        "reduction='none'",
        RuntimeWarning,
        stacklevel=2,
    )


class OwnTokens(ReplicatedTokens):
    holds_all = False

    def __init__(
        self, call: Call, request: Request, heads: list[Head], objective: str, ranks: DataRanks
    ) -> None:
        super().__init__(call)
        self.ranks, self.options, self.parameter_scale = ranks, call.options, ranks.scale
        self.group, self.sums_grad = ranks.tensor, ranks.tensor is not None
        self.float_dtype = torch.promote_types(request.dtype, torch.float32)
        trains = request.needs_weight or request.needs_bias
        own = ranks.tokens.rank(), self.selected, self.digest, request.needs_input, trains
        facts = _facts(call, request, heads, objective)
        rows = roll_call(ranks.classes, self.ignored.device, facts, own)
        batches = sorted({(rank, count, digest) for rank, count, digest, _, _ in rows})
        if len(batches) != ranks.tokens.size():
            raise ValueError(
                "tensor-parallel ranks differ in their tokens. With data_parallel they need the "
                "same ones, so gather a sequence that is sharded over them"
            )
        self.counts, self.digest = [count for _, count, _ in batches], 0
        self.row_count = sum(self.counts)
        _, self.all_counts, _, needs_input, trains_parameters = zip(*rows, strict=True)
        # Every shard has a part in every input's gradient, whichever rank asks for one.
        self.request = request._replace(needs_input=any(needs_input))
        self.trains_parameters = any(trains_parameters)
        self.support: OwnSupport | None = None
        if call.support is not None:
            self.support = OwnSupport(call.support, self.ignored, call.options.ignore_index)
        self.pieces: dict[int, _Pieces] = {}
        self.next_chunk: dict[int, slice] = {}
        self.prefetched: dict[int, tuple[Tensor, Tensor, Any]] = {}

    def cut(self, chunks: list[slice]) -> None:
        left, rank = self.counts, self.ranks.tokens.rank()
        for rows in chunks:
            size, total = rows.stop - rows.start, sum(left) or 1
            edges = [size * each // total for each in accumulate(left, initial=0)]
            counts, first = [b - a for a, b in pairwise(edges)], self.selected - left[rank]
            own, place = slice(first, first + counts[rank]), slice(*edges[rank : rank + 2])
            self.pieces[rows.start] = _Pieces(counts, own, place)
            left = [a - b for a, b in zip(left, counts, strict=True)]
        self.next_chunk = {rows.start: following for rows, following in pairwise(chunks)}

    def take(self, tensor: Tensor, rows: slice) -> Tensor:
        return super().take(tensor, self.pieces[rows.start].own)

    def _start_gather(self, own: Tensor, rows: slice) -> tuple[Tensor, Any]:
        return start_gather(own, self.pieces[rows.start].counts, self.ranks.tokens)

    def _gathered(self, own: Tensor, rows: slice) -> Tensor:
        whole, work = self._start_gather(own, rows)
        work.wait()
        return whole

    def call_for(self, call: Call, rows: slice) -> Call:
        own = super().call_for(call, rows)
        target, weight, temperature = own.targets
        token = self.take(torch.arange(len(self.ignored), device=target.device), rows)
        owner = torch.full_like(token, self.ranks.classes.rank())
        columns = [token, owner, target] + ([] if own.ids is None else [own.ids])
        whole = self._gathered(torch.column_stack(columns), rows)
        temperature = None if temperature is None else self._gathered(temperature, rows)
        if self.support is not None:
            counts, tokens, _ = self.pieces[rows.start]
            call = call._replace(support=self.support.gathered(tokens, counts, self.ranks.tokens))
        return call._replace(
            targets=Targets(whole[:, 2].contiguous(), weight, temperature),
            ids=None if own.ids is None else whole[:, 3:].contiguous(),
            positions=whole[:, :2],
        )

    def inputs(self, input: Tensor, rows: slice, dtype: torch.dtype, masked: bool) -> Tensor:
        """The next chunk's start to travel before this one's are multiplied."""

        def start(chunk: slice) -> tuple[Tensor, Tensor, Any]:
            return input, *self._start_gather(self.take(input, chunk).to(dtype), chunk)

        is_under_way = id(input) in self.prefetched
        _, whole, work = self.prefetched.pop(id(input)) if is_under_way else start(rows)
        if rows.start in self.next_chunk:
            self.prefetched[id(input)] = start(self.next_chunk[rows.start])
        work.wait()
        return whole

    def own_results(self, results: Any, rows: slice) -> Any:
        place = self.pieces[rows.start].place
        return results._make(each if each is None else each[place].clone() for each in results)

    def shared(self, upstream: Upstream, rows: slice) -> Upstream:
        """A result that this rank does not use gets zeros, for another rank may use it."""
        (entropy, _, ids), own = self.options.stats, self.pieces[rows.start].own
        widths = [ids or 1, *[1] * (self.options.token_stats + entropy)]
        packed = self.ignored.new_zeros((own.stop - own.start, sum(widths)), dtype=self.float_dtype)
        for columns, grad in zip(packed.split(widths, 1), upstream, strict=False):
            if grad is not None:
                columns.copy_(grad[:, None] if grad.dim() == 1 else grad)
        value, *others = self._gathered(packed, rows).split(widths, 1)
        return Upstream(value if ids else value[:, 0], *(each[:, 0] for each in others))

    def common_factor(self, factor: Tensor) -> Tensor | None:
        if not self.trains_parameters or not self.row_count:
            return factor
        factors = factor.new_empty(len(self.all_counts))
        dist.all_gather_into_tensor(factors, factor.reshape(1), group=self.ranks.classes)
        with_tokens, numbers = [i for i, n in enumerate(self.all_counts) if n], factors.tolist()
        if len({repr(numbers[i]) for i in with_tokens}) == 1:  # so that NaN equals NaN
            return factors[with_tokens[0]]
        _warn_of_recomputing()
        return None

    def input_grad(self, grad: Tensor, wide: bool) -> InputGrad:
        return _OwnInputGrad(self, grad, wide=False)


class _OwnInputGrad(InputGrad):
    """Every shard sends its part of a chunk's gradient to the tokens' owners, who add them up."""

    exchange: OwnTokens
    arriving: tuple[Tensor, slice, Any] | None = None

    def add(self, projection: Projection, grad: Tensor, rows: slice, classes: slice) -> None:
        part = self.grad.new_empty(
            (rows.stop - rows.start, self.grad.shape[1]), dtype=projection.dtype
        )
        projection.add_input_grad(Sum(part, wide=False), grad, slice(None), classes)
        self.wait()
        (counts, own, _), group = self.exchange.pieces[rows.start], self.exchange.ranks.tokens
        received = [own.stop - own.start] * len(counts)
        parts = part.new_empty((len(counts), received[0], part.shape[1]))
        work = dist.all_to_all_single(parts.flatten(0, 1), part, received, counts, group, True)
        self.arriving = parts, own, work

    def wait(self) -> None:
        if self.arriving is not None:
            (parts, own, work), self.arriving = self.arriving, None
            work.wait()
            torch.sum(parts, 0, dtype=self.grad.dtype, out=self.grad[own])
        super().wait()

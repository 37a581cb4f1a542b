"""`data_parallel`: each rank has its own tokens, and they visit every shard of the head.

A chunk holds a piece of each rank's counted tokens, in the order of the ranks. So all links carry
about the same load, and no product has a padded row.
"""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss._contract.tensors import Support, Targets, Upstream
from shardloss._engine.call import Call
from shardloss._engine.head.products import Projection, Sum
from shardloss._engine.head.step import Step
from shardloss._engine.head.tokens import InputGrad, Tokens

# Every kind of call sends as many, so that ranks which make different ones still meet.
_FACTS, _NUMBERS = 12, 6
_REFUSED = -1
CALL = "the function or its reduction"  # the first fact of every kind of call


class DataRanks(NamedTuple):
    classes: ProcessGroup  # together they hold one whole head
    tokens: ProcessGroup  # those of them that have different tokens
    tensor: ProcessGroup | None  # those of them that have this rank's tokens, if others do
    scale: float  # of the parameters' gradients


def _gather_rows(group: ProcessGroup, device: torch.device, row: list[int]) -> list[list[int]]:
    own = torch.tensor(row + [0] * (_FACTS + _NUMBERS - len(row)), device=device)
    rows = own.new_empty(group.size() * len(own))
    dist.all_gather_into_tensor(rows, own, group=group)
    return rows.view(group.size(), -1).tolist()


@contextmanager
def _refusal_reaching(group: ProcessGroup, device: torch.device) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, IndexError):
        _gather_rows(group, device, [_REFUSED])
        raise


def raise_on_all_ranks(group: ProcessGroup | None, like: Tensor) -> AbstractContextManager[None]:
    """Wrap the checks before `all_gather_and_compare`. If one fails, the other ranks raise too."""
    return nullcontext() if group is None else _refusal_reaching(group, like.device)


def all_gather_and_compare(
    group: ProcessGroup, device: torch.device, facts: dict[str, object], numbers: Sequence[int]
) -> list[list[int]]:
    """Return every rank's `numbers`. Raise on all ranks unless they have the same `facts`."""
    digests = [zlib.crc32(repr(value).encode()) for value in facts.values()]
    rows = _gather_rows(group, device, [*digests, *[0] * (_FACTS - len(facts)), *numbers])
    if refused := [rank for rank, row in enumerate(rows) if row[0] == _REFUSED]:
        raise ValueError(f"rank {refused[0]} of the group refused its arguments, and says why")
    for index, (name, value) in enumerate(facts.items()):
        if others := [rank for rank, row in enumerate(rows) if row[index] != digests[index]]:
            raise ValueError(
                f"the ranks differ in {name}: rank {group.rank()} has {value}, and rank "
                f"{others[0]} does not. With data_parallel, only their tokens may differ"
            )
    return [row[_FACTS : _FACTS + len(numbers)] for row in rows]


def start_gather(own: Tensor, counts: list[int], group: ProcessGroup) -> tuple[Tensor, Any]:
    """An all-gather of unequal pieces, which gloo lacks and NCCL makes of broadcasts."""
    whole, copies = own.new_empty((sum(counts), *own.shape[1:])), torch.cat([own] * len(counts))
    sent = [len(own)] * len(counts)
    return whole, dist.all_to_all_single(whole, copies, counts, sent, group, async_op=True)


def _running(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0))


class OwnSupport:
    """The sets of this rank's counted tokens, without their padding. Only those travel."""

    def __init__(self, support: Support, ignored: Tensor, ignore_index: int) -> None:
        ids, offsets = support
        counted = (~ignored).repeat_interleave(offsets.diff(), output_size=len(ids))
        wanted = counted & (ids != ignore_index)
        self.ids, self.sizes = ids[wanted], _running(wanted)[offsets].diff()[~ignored]
        self.offsets = _running(self.sizes).cpu()

    def gathered(self, tokens: slice, counts: list[int], group: ProcessGroup) -> Support:
        """From these of this rank's counted `tokens`, and so many of each rank's."""
        sizes, work = start_gather(self.sizes[tokens], counts, group)
        work.wait()
        offsets, own = _running(sizes), self.offsets[[tokens.start, tokens.stop]].tolist()
        of_ranks = offsets[list(accumulate(counts, initial=0))].diff().tolist()
        ids, work = start_gather(self.ids[slice(*own)], of_ranks, group)
        work.wait()
        return Support(ids, offsets)


class _Pieces(NamedTuple):
    """Of one chunk."""

    counts: list[int]  # of each rank's tokens
    own: slice  # among this rank's selected tokens
    place: slice  # of those in the chunk


def _facts(step: Step) -> dict[str, object]:
    options, heads = step.call.options, [step.head, *([step.teacher] if step.teacher else [])]
    sizes = options.vocab_size or len(step.head.weight), options.distillation.teacher_vocab_size
    return {
        CALL: (options.kind, step.objective.name),
        "data_parallel": options.head.data_parallel,
        "the hidden size": [each.input.shape[-1] for each in heads],
        "the head's dtype": [step.dtype, *(each.weight.dtype for each in heads[1:])],
        "vocab_size, which uneven shards need, or teacher_vocab_size": sizes,
        "chunk_size or logits_dtype": (options.head.chunk_size, options.head.logits_dtype),
        "entropy, argmax, the number of ids per token or k": (*options.stats, options.top_k.k),
        "whether they use label_smoothing": options.loss.label_smoothing > 0,
        "whether temperature is a tensor": step.call.targets.temperature is not None,
        "whether the result requires grad": any(step.needs_grad),
        "whether the head runs under activation checkpointing": step.in_checkpoint,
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


class DataParallelTokens(Tokens):
    def __init__(self, call: Call, ranks: DataRanks) -> None:
        super().__init__(call, True, ranks.tensor)
        self.ranks, self.options, self.parameter_scale = ranks, call.options, ranks.scale
        self.support: OwnSupport | None = None
        if call.support is not None:
            self.support = OwnSupport(call.support, self.ignored, call.options.ignore_index)
        self.pieces: dict[int, _Pieces] = {}
        self.next_chunk: dict[int, slice] = {}
        self.prefetched: dict[int, tuple[Tensor, Tensor, Any]] = {}

    def agree(self, step: Step) -> list[bool]:
        """Compare the ranks' calls and learn their counts. Return which gradients to form."""
        ranks, (needs_input, *of_parameters) = self.ranks, step.needs_grad
        self.float_dtype = torch.promote_types(step.dtype, torch.float32)
        own = ranks.tokens.rank(), self.selected, self.digest, needs_input, any(of_parameters)
        rows = all_gather_and_compare(ranks.classes, self.ignored.device, _facts(step), own)
        batches = sorted({(rank, count, digest) for rank, count, digest, _, _ in rows})
        if len(batches) != ranks.tokens.size():
            raise ValueError(
                "tensor-parallel ranks differ in their tokens. With data_parallel they need the "
                "same ones, so gather a sequence that is sharded over them"
            )
        self.counts, self.digest = [count for _, count, _ in batches], 0
        self.row_count = sum(self.counts)
        _, self.all_counts, _, inputs, parameters = zip(*rows, strict=True)
        self.trains_parameters = any(parameters)
        # Every shard has a part in every input's gradient, whichever rank asks for one.
        return [any(inputs), *of_parameters]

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

    def gather_call(self, call: Call, rows: slice) -> Call:
        own = super().gather_call(call, rows)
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

    def gather_upstream(self, upstream: Upstream, rows: slice) -> Upstream:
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

    tokens: DataParallelTokens
    arriving: tuple[Tensor, slice, Any] | None = None

    def add(self, projection: Projection, grad: Tensor, rows: slice, classes: slice) -> None:
        part = self.grad.new_empty(
            (rows.stop - rows.start, self.grad.shape[1]), dtype=projection.dtype
        )
        projection.add_input_grad(Sum(part, wide=False), grad, slice(None), classes)
        self.wait()
        (counts, own, _), group = self.tokens.pieces[rows.start], self.tokens.ranks.tokens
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

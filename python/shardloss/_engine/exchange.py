"""Collectives between ranks that hold different numbers of tokens.

They pad the pieces and use all-gather and reduce-scatter. NCCL's first all-to-all would open
point-to-point channels to every peer, which take gigabytes outside PyTorch's allocator.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

# Every kind of call sends as many, so that ranks which make different ones still meet.
_FACTS, _NUMBERS = 12, 8
_REFUSED = -1
_MOST_ROUNDED_RANKS = 8  # a ring rounds its sum at every rank, so more add up in float32
CALL = "the function or its reduction"  # the first fact of every kind of call


def refuse_capture(like: Tensor, cause: str, advice: str) -> None:
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{cause} waits for the count of tokens, which a CUDA graph cannot capture. {advice}"
        )


def to_device(numbers: Sequence[Any], device: torch.device) -> Tensor:
    """Return the integers as a tensor, without waiting for the device."""
    on_host = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    return (on_host.pin_memory() if device.type == "cuda" else on_host).to(
        device, non_blocking=True
    )


def _all_gather_numbers(
    group: ProcessGroup, device: torch.device, numbers: Sequence[int | Tensor]
) -> list[list[int]]:
    padding = [0] * (_FACTS + _NUMBERS - len(numbers))
    own = to_device([0 if isinstance(n, Tensor) else n for n in numbers] + padding, device)
    for place, number in enumerate(numbers):
        if isinstance(number, Tensor):
            own[place].copy_(number)
    rows = own.new_empty(group.size() * len(own))
    dist.all_gather_into_tensor(rows, own, group=group)
    return rows.view(group.size(), -1).tolist()


@contextmanager
def _refusal_reaching(group: ProcessGroup, device: torch.device) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, IndexError):
        _all_gather_numbers(group, device, [_REFUSED])
        raise


def raise_on_all_ranks(group: ProcessGroup | None, like: Tensor) -> AbstractContextManager[None]:
    """Wrap the checks before `all_gather_and_compare`. If one fails, the other ranks raise too."""
    return nullcontext() if group is None else _refusal_reaching(group, like.device)


def all_gather_and_compare(
    group: ProcessGroup,
    device: torch.device,
    facts: dict[str, object],
    numbers: Sequence[int | Tensor],
) -> list[list[int]]:
    """Return every rank's `numbers`. Raise on all ranks unless they have the same `facts`.

    The host waits once, so numbers that lie on the device should be passed as tensors.
    """
    digests = [zlib.crc32(repr(value).encode()) for value in facts.values()]
    rows = _all_gather_numbers(group, device, [*digests, *[0] * (_FACTS - len(facts)), *numbers])
    if refused := [rank for rank, row in enumerate(rows) if row[0] == _REFUSED]:
        raise ValueError(f"rank {refused[0]} of the group refused its arguments, and says why")
    for index, (name, value) in enumerate(facts.items()):
        if others := [rank for rank, row in enumerate(rows) if row[index] != digests[index]]:
            raise ValueError(
                f"the ranks differ in {name}: rank {group.rank()} has {value}, and rank "
                f"{others[0]} does not. With data_parallel, only their tokens may differ"
            )
    return [row[_FACTS : _FACTS + len(numbers)] for row in rows]


def padded_rows(tensor: Tensor, rows: int, filler: int = 0) -> Tensor:
    if len(tensor) == rows:
        return tensor.contiguous()
    return F.pad(tensor, (*(0, 0) * (tensor.dim() - 1), 0, rows - len(tensor)), value=filler)


class Gathering(NamedTuple):
    """An all-gather of each rank's rows that is under way."""

    padded: Tensor  # [ranks, longest, ...]
    counts: Sequence[int]
    work: Any

    def wait_padded(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.padded.flatten(0, 1)

    def wait(self) -> Tensor:
        """Return all rows, in the order of the ranks."""
        whole, counts = self.wait_padded(), self.counts
        if all(count == self.padded.shape[1] for count in counts[:-1]):
            return whole[: sum(counts)]
        return torch.cat([rows[:count] for rows, count in zip(self.padded, counts, strict=True)])


def start_gather(own: Tensor, counts: Sequence[int], group: ProcessGroup) -> Gathering:
    padded, work = own.new_empty((len(counts), max(counts), *own.shape[1:])), None
    if padded.numel():
        own = padded_rows(own, max(counts))
        work = dist.all_gather_into_tensor(padded.flatten(0, 1), own, group=group, async_op=True)
    return Gathering(padded, counts, work)


class Scattering(NamedTuple):
    """A reduce-scatter that is under way."""

    own: Tensor
    work: Any

    def wait(self) -> Tensor:
        """Return the sum of all ranks' parts for this rank's rows."""
        if self.work is not None:
            self.work.wait()
        return self.own


def start_scatter(whole: Tensor, counts: Sequence[int], group: ProcessGroup) -> Scattering:
    """`whole` has this rank's part of a sum, for `counts` rows of each rank."""
    longest, work = max(counts), None
    if min(counts) < longest:
        zeros = whole.new_zeros((longest - min(counts), *whole.shape[1:]))
        pieces = whole.split(list(counts))
        whole = torch.cat([x for rows in pieces for x in (rows, zeros[: longest - len(rows)])])
    if len(counts) > _MOST_ROUNDED_RANKS:
        whole = whole.to(torch.promote_types(whole.dtype, torch.float32))
    own = whole.new_empty((longest, *whole.shape[1:]))
    if own.numel():
        work = dist.reduce_scatter_tensor(own, whole.contiguous(), group=group, async_op=True)
    return Scattering(own[: counts[group.rank()]], work)

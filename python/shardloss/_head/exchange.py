"""Collectives between ranks that hold different numbers of tokens.

They pad the pieces and use all-gather and reduce-scatter. NCCL's first all-to-all would open
point-to-point channels to every peer, which take gigabytes outside PyTorch's allocator.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

_MOST_ROUNDED_RANKS = 8  # a ring rounds its sum at every rank, so more add up in float32


def padded_rows(tensor: Tensor, rows: int, filler: int = 0) -> Tensor:
    if len(tensor) == rows:
        return tensor.contiguous()
    return F.pad(tensor, (*(0, 0) * (tensor.dim() - 1), 0, rows - len(tensor)), value=filler)


class Arriving(NamedTuple):
    """A collective that is under way."""

    padded: Tensor  # [pieces, longest, ...]
    counts: Sequence[int]  # of each piece's rows
    work: dist.Work | None

    def wait(self) -> Tensor:
        """Return the rows of all pieces."""
        if self.work is not None:
            self.work.wait()
        counts = self.counts
        if all(count == self.padded.shape[1] for count in counts[:-1]):
            return self.padded.flatten(0, 1)[: sum(counts)]
        return torch.cat([rows[:count] for rows, count in zip(self.padded, counts, strict=True)])


def start_gather(local: Tensor, counts: Sequence[int], group: ProcessGroup) -> Arriving:
    """Each rank has `counts` rows, and gets all, in the order of the ranks."""
    padded = local.new_empty((len(counts), max(counts), *local.shape[1:]))
    work = None
    if padded.numel():
        local = padded_rows(local, max(counts))
        work = dist.all_gather_into_tensor(padded.flatten(0, 1), local, group=group, async_op=True)
    return Arriving(padded, counts, work)


def start_scatter(whole: Tensor, counts: Sequence[int], group: ProcessGroup) -> Arriving:
    """`whole` has this rank's part of a sum, for `counts` rows of each rank, which gets those."""
    longest = max(counts)
    work = None
    if min(counts) < longest:
        zeros = whole.new_zeros((longest - min(counts), *whole.shape[1:]))
        pieces = whole.split(list(counts))
        whole = torch.cat([x for rows in pieces for x in (rows, zeros[: longest - len(rows)])])
    if len(counts) > _MOST_ROUNDED_RANKS:
        whole = whole.to(torch.promote_types(whole.dtype, torch.float32))
    local = whole.new_empty((longest, *whole.shape[1:]))
    if local.numel():
        work = dist.reduce_scatter_tensor(local, whole.contiguous(), group=group, async_op=True)
    return Arriving(local[None], [counts[group.rank()]], work)

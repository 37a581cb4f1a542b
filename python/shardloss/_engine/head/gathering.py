"""Gathering pieces of unequal length from the ranks that own them."""

from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss._contract.tensors import Support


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

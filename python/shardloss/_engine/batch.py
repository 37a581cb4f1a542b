"""A mean whose tokens lie on several groups: its totals, and its faults, must reach them all."""

from typing import NoReturn

import torch.distributed as dist
from torch import Tensor

from shardloss._checks import judge
from shardloss._contract.fields import TOTALS
from shardloss._contract.plan import Plan
from shardloss._engine.call import Call


def _sum_over_batch(totals: Tensor, call: Call) -> None:
    for group in call.batch_groups:
        dist.all_reduce(totals, group=group)


def global_totals(totals: Tensor, call: Call) -> None:
    """Adds the other parts of the batch into `totals`."""
    if call.batch_groups:
        _sum_over_batch(totals, call)
        text = "the ranks that hold this or another part of the batch made a mistake, and name it"
        judge.require(totals[TOTALS.faults] == 0, text)


def fail(buffer: Tensor, plan: Plan, call: Call, totals_size: int = TOTALS.size) -> NoReturn:
    """Raises what the summed buffer shows. The other groups first get the totals they await."""
    totals = buffer.new_zeros(totals_size)
    totals[TOTALS.faults].fill_(1)
    _sum_over_batch(totals, call)
    judge.raise_fault(buffer, plan, call.targets, call.ids, call.first_token, call.positions)

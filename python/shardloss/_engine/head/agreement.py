"""What ranks compare in a head's first all-reduce, beyond what they do for any loss."""

import torch
from torch import Tensor

from shardloss._contract import faults
from shardloss._contract.plan import Plan
from shardloss._engine.call import Call, release_batch
from shardloss._engine.head.chunks import LONGEST

_SAMPLE = 64
# Of the sample's mean square. Two ranks pass until they differ by an eighth of its norm.
_LARGEST_VARIANCE = 2.0**-8
_GOLDEN_RATIO = 0.6180339887


def with_sample(buffer: Tensor, plan: Plan, call: Call, input: Tensor, ignored: Tensor) -> Tensor:
    """The first chunk's buffer, padded, and then elements of the counted tokens' hidden states.

    Its size depends neither on the shard nor on the targets, so ranks that differ in those still
    meet in this all-reduce, and learn of it.
    """
    rows = max(min(ignored.shape[0], call.options.chunk_size or LONGEST), 1024)
    record_size = plan.fields.record.slots + plan.world * plan.fields.slot.size
    message = buffer.new_zeros(plan.records + rows * record_size + _SAMPLE + 1)
    message[: buffer.shape[0]] = buffer
    if input.numel():
        counted, turn = (~ignored).cumsum(0), torch.arange(_SAMPLE, device=input.device)
        tokens = torch.searchsorted(counted, turn * counted[-1] // _SAMPLE + 1)
        tokens.clamp_(max=input.shape[0] - 1)
        columns = (turn * _GOLDEN_RATIO % 1 * input.shape[1]).long()
        sample = input[tokens, columns].to(buffer.dtype).masked_fill_(ignored[tokens], 0)
        message[-_SAMPLE - 1 : -1] = sample
        message[-1] = sample.square().sum()
    return message


def judge_sample(message: Tensor, call: Call, world: int) -> None:
    """From sums alone, so that all ranks reach one verdict. NaN and overflow pass."""
    mean, square = message[-_SAMPLE - 1 : -1] / world, message[-1] / world
    differ = square - mean.square().sum() > square * _LARGEST_VARIANCE + 1e-30
    if differ.is_cpu and differ:
        release_batch(message, call)
    faults.require(
        ~differ,
        "the ranks of the group hold different hidden states in the head's input. Give them the "
        "same batch, and the same seed for dropout",
    )

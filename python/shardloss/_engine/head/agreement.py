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


def _sample(input: Tensor, ignored: Tensor, dtype: torch.dtype) -> Tensor:
    """Elements of the counted tokens' hidden states, and then the sum of their squares."""
    counted, turn = (~ignored).cumsum(0), torch.arange(_SAMPLE, device=input.device)
    tokens = torch.searchsorted(counted, turn * counted[-1] // _SAMPLE + 1)
    tokens.clamp_(max=input.shape[0] - 1)
    columns = (turn * _GOLDEN_RATIO % 1 * input.shape[1]).long()
    sample = input[tokens, columns].to(dtype).masked_fill_(ignored[tokens], 0)
    return torch.cat([sample, sample.square().sum(0, keepdim=True)])


def _samples(message: Tensor) -> Tensor:
    return message[-2 * (_SAMPLE + 1) :].view(2, _SAMPLE + 1)


def with_samples(
    buffer: Tensor, plan: Plan, call: Call, inputs: list[Tensor], ignored: Tensor
) -> Tensor:
    """The first chunk's buffer, padded, and then samples of the input and of a teacher's.

    Its size depends neither on the shard nor on the targets, so ranks that differ in those still
    meet in this all-reduce, and learn of it.
    """
    rows = max(min(ignored.shape[0], call.options.chunk_size or LONGEST), 1024)
    record_size = plan.record_size - plan.world * (plan.parts - 1) * plan.fields.slot.size
    message = buffer.new_zeros(plan.records + rows * record_size + 2 * (_SAMPLE + 1))
    message[: buffer.shape[0]] = buffer
    for place, input in zip(_samples(message), inputs, strict=False):
        if input.numel():
            place.copy_(_sample(input, ignored, buffer.dtype))
    return message


def judge_samples(message: Tensor, call: Call, world: int) -> None:
    """From sums alone, so that all ranks reach one verdict. NaN and overflow pass."""
    mean, square = (_samples(message) / world).split([_SAMPLE, 1], 1)
    differ = (
        square - mean.square().sum(1, keepdim=True) > square * _LARGEST_VARIANCE + 1e-30
    ).any()
    if differ.is_cpu and differ:
        release_batch(message, call)
    which = "input" if call.options.beta is None else "input or teacher_input"
    faults.require(
        ~differ,
        f"the ranks of the group hold different hidden states in the head's {which}. Give them the "
        "same batch, and the same seed for dropout",
    )

"""What ranks compare in a head's first all-reduce, beyond what they do for any loss."""

import torch
from torch import Tensor

from shardloss._contract.fields import ANY, SAMPLES, HeadAgreed
from shardloss._contract.plan import Plan
from shardloss._engine.call import Call
from shardloss._engine.head.schedule import LONGEST
from shardloss._engine.head.setup import Setup

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_OBJECTIVES = ("none", "sum", "mean", "token_stats", "loss_fn")


def message_size(call: Call, plan: Plan) -> int:
    """It ignores the shard and the targets, so that ranks which differ in those still meet."""
    tokens, chunk_size = call.targets.target.numel(), call.options.head.chunk_size
    if call.support is not None:  # its one chunk may have any length
        chunk_size = tokens
    record_size = plan.record_size - plan.world * (plan.parts - 1) * plan.fields.slot.size
    return plan.records + max(min(tokens, chunk_size or LONGEST), 1024) * record_size + 4 * SAMPLES


def _agreed(step: Setup, tokens: int, objective: str) -> HeadAgreed:
    request, input, exchange = step.request, step.student.input, step.exchange
    when = 0  # the input's gradient is summed: never, in either pass, or by DTensor
    if request.needs_input and exchange.sums_grad:
        when = 1 if step.schedule.sums_in_forward else 2
    elif request.needs_input and step.call.options.head.dtensor_reduces:
        when = 3
    return HeadAgreed(
        hidden_size=input.shape[1] % 2**24,
        input_dtype=4 * _DTYPES.index(request.dtype) + _DTYPES.index(input.dtype) if when else ANY,
        logits_dtype=step.call.options.head.logits_dtype is not None,
        head_tokens=tokens % 2**24,
        skipped_low=exchange.digest % 2**24,
        skipped_high=exchange.digest >> 24,
        chunk=step.schedule.chunks[0].stop % 2**24,
        objective=_OBJECTIVES.index(objective) if request.needs_input else ANY,
        checkpoint=request.in_checkpoint,
        input_grad=when,
    )


def first_message(
    step: Setup, call: Call, inputs: list[Tensor], buffer: Tensor, objective: str
) -> Tensor:
    """The first chunk's buffer, with this step's schedule in its header and samples at its end.

    `call` and `inputs` are the chunk's. A rank that holds all tokens compares those instead.
    """
    if step.exchange.holds_all:
        call, inputs = step.call, [each.input for each in step.projections()]
    kernels, target = step.shard_kernels, call.targets.target
    message = torch.nn.functional.pad(buffer, (0, message_size(call, kernels.plan) - len(buffer)))
    kernels.write_head_checks(message, _agreed(step, target.numel(), objective), inputs, target)
    return message

"""From a caller's tensors to the engine: checks them, and picks their frame."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from shardloss._api import checks
from shardloss._contract.options import Options
from shardloss._contract.plan import Tokens
from shardloss._engine.call import Call
from shardloss._engine.head.loss import head_loss
from shardloss._engine.head.operands import Head
from shardloss._engine.head.token_loss import TokenLoss, head_token_loss
from shardloss._engine.logits_loss import logits_loss
from shardloss._placement.plain import PLAIN, Group, Placed, is_dtensor

if TYPE_CHECKING:
    from shardloss._placement.dtensor import Manner

_MannerFor: TypeAlias = "Callable[[torch.dtype], Manner] | None"


def on_logits(logits: Any, given: Tokens, options: Options, group: Group) -> Sequence[Tensor]:
    checks.check_rows("logits", logits)
    frame: Placed = PLAIN
    if is_dtensor(logits):
        from shardloss._placement import dtensor  # importing DTensor takes a second

        frame = dtensor.LogitsFrame(logits, -1, options.reduction, dtensor.Manner())
    tokens = checks.local_tokens(frame, logits, logits.shape[:-1], given)
    return logits_loss(frame.call(options, tokens, group), logits, frame)


def _local_head(
    head: Head, given: Tokens, options: Options, group: Group, manner_for: _MannerFor = None
) -> tuple[Call, Head, torch.dtype, Placed]:
    input, weight, bias = head
    dtype = checks.check_head(input, weight, bias)
    frame: Placed = PLAIN
    if is_dtensor(input) or is_dtensor(weight):
        from shardloss._placement import dtensor

        manner = dtensor.Manner() if manner_for is None else manner_for(dtype)
        frame = dtensor.HeadFrame(input, weight, options, manner)
    call = frame.call(options, checks.local_tokens(frame, input, input.shape[:-1], given), group)
    local = Head(
        frame.local_input(input),
        frame.local_parameter("linear_weight", weight),
        None if bias is None else frame.local_parameter("linear_bias", bias),
    )
    return call, local, dtype, frame


def on_head(
    head: Head, given: Tokens, options: Options, group: Group, manner_for: _MannerFor = None
) -> Sequence[Tensor]:
    return head_loss(*_local_head(head, given, options, group, manner_for))


def on_head_with_loss(
    head: Head, given: Tokens, options: Options, group: Group, loss: TokenLoss
) -> tuple[Tensor, Sequence[Tensor]]:
    call, local, dtype, frame = _local_head(head, given, options, group)
    per_token = checks.local_per_token(frame, given.target, loss.per_token)
    total, *results = head_token_loss(call, local, dtype, TokenLoss(loss.function, per_token))
    return frame.total(total), [frame.result(each) for each in results]

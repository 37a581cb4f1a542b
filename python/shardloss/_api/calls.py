"""From a caller's tensors to the engine: checks them, and picks their frame."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from shardloss._api import checks
from shardloss._contract.options import Options
from shardloss._contract.plan import Tokens
from shardloss._engine.call import Call, Others
from shardloss._engine.head.loss import head_loss
from shardloss._engine.head.operands import Head
from shardloss._engine.head.token_loss import TokenLoss, head_token_loss
from shardloss._engine.kinds.several_ids import first_ids
from shardloss._engine.logits_loss import logits_loss
from shardloss._placement.plain import PLAIN, Group, Placed, is_dtensor

if TYPE_CHECKING:
    from shardloss._placement.dtensor import Manner

_MannerFor: TypeAlias = "Callable[[torch.dtype], Manner] | None"


def _call(frame: Placed, like: Tensor, given: Tokens, options: Options, group: Group) -> Call:
    """A target of None counts every token."""
    shape, target = like.shape[:-1], given.target
    if target is None and (options.k or options.beta is not None):
        checks.check_token_count(math.prod(shape))
        target = torch.zeros(shape, dtype=torch.int64, device=like.device)
        given, options = given._replace(target=target), options._replace(ignore_index=-100)
    elif options.token_stats and checks.has_several_ids(target, like):
        checks.check_token_count(math.prod(shape))
        ids = frame.per_token("target", target).long().contiguous()
        tokens = checks.beside_target(
            frame, like, shape, given._replace(target=first_ids(ids, options.ignore_index, like))
        )
        call = frame.call(options._replace(ids=ids.shape[-1]), tokens, group)
        return call._replace(others=Others(ids=ids))
    return frame.call(options, checks.local_tokens(frame, like, shape, given), group)


def _served(dtype: torch.dtype, student: torch.dtype) -> torch.dtype:
    """Only the reference back end reads float64, and the student's dtype chooses the back end."""
    return torch.float32 if dtype == torch.float64 and student != dtype else dtype


def on_logits(
    logits: Any, given: Tokens, options: Options, group: Group, teacher: Any = None
) -> Sequence[Tensor]:
    checks.check_rows("logits", logits)
    frame: Placed = PLAIN
    if is_dtensor(logits):
        from shardloss._placement import dtensor  # importing DTensor takes a second

        frame = dtensor.LogitsFrame(logits, -1, options.reduction, dtensor.Manner())
    call = _call(frame, logits, given, options, group)
    if options.beta is not None:
        checks.check_teacher("teacher_logits", teacher, logits)
        local = frame.local_teacher(teacher.detach()).to(_served(teacher.dtype, logits.dtype))
        call = call._replace(others=Others(teacher=local))
    return logits_loss(call, logits.detach() if options.k else logits, frame)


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
    call = _call(frame, input, given, options, group)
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


def on_two_heads(
    head: Head, teacher: Head, given: Tokens, options: Options, group: Group
) -> Sequence[Tensor]:
    call, local, dtype, frame = _local_head(head, given, options, group)
    own = _served(checks.check_head(*teacher, "teacher_input teacher_weight teacher_bias"), dtype)
    input, weight, bias = teacher
    checks.check_teacher("teacher_input", input, head.input)
    others = Others(
        teacher=frame.per_token("teacher_input", input.detach()).to(own),
        teacher_weight=frame.local_parameter("teacher_weight", weight.detach()).to(own),
        teacher_bias=None if bias is None else frame.local_parameter("teacher_bias", bias.detach()),
    )
    return head_loss(call._replace(others=others), local, dtype, frame)


def on_head_with_loss(
    head: Head, given: Tokens, options: Options, group: Group, loss: TokenLoss
) -> tuple[Tensor, Sequence[Tensor]]:
    call, local, dtype, frame = _local_head(head, given, options, group)
    per_token = checks.local_per_token(frame, head.input, loss.per_token)
    total, *results = head_token_loss(call, local, dtype, TokenLoss(loss.function, per_token))
    return frame.total(total), [frame.result(each) for each in results]

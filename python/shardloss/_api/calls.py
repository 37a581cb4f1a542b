"""From a caller's tensors to the engine: checks them, and takes this rank's part."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from shardloss._api import checks
from shardloss._backends.reference_ids import first_ids as traceable_first_ids
from shardloss._contract.options import Options
from shardloss._contract.tensors import Targets
from shardloss._engine.alignment import align_teacher
from shardloss._engine.call import Call, backend_for
from shardloss._engine.head.loss import head_loss, head_token_loss
from shardloss._engine.head.objectives import TokenLoss
from shardloss._engine.head.projection import Head
from shardloss._engine.logits_loss import logits_loss
from shardloss._engine.ops import is_traced
from shardloss._placement.plain import PLAIN, Group, Placed, is_dtensor

if TYPE_CHECKING:
    from shardloss._placement.dtensor import ContextOptions

_ContextFor: TypeAlias = "Callable[[torch.dtype], ContextOptions] | None"


def _with_several_ids(
    sharding: Placed, like: Tensor, given: Targets, options: Options, group: Group
) -> Call:
    checks.check_token_count(math.prod(like.shape[:-1]))
    ids = sharding.per_token("target", given.target).long().contiguous()
    first_ids = traceable_first_ids if is_traced(ids) else backend_for(like).first_ids
    given = given._replace(target=first_ids(ids, options.ignore_index))
    targets = checks.beside_target(sharding, like, like.shape[:-1], given)
    options = options._replace(kind="several_ids", stats=options.stats._replace(ids=ids.shape[-1]))
    return sharding.call(options, targets, group)._replace(ids=ids)


def _call(sharding: Placed, like: Tensor, given: Targets, options: Options, group: Group) -> Call:
    """For logits or hidden states `like`. Where the target is optional, None counts every token."""
    shape = like.shape[:-1]
    if given.target is None and options.kind in ("top_k", "distillation"):
        checks.check_token_count(math.prod(shape))
        target = torch.zeros(shape, dtype=torch.int64, device=like.device)
        given, options = given._replace(target=target), options._replace(ignore_index=-100)
    elif options.kind == "token_stats" and checks.has_several_ids(given.target, like):
        return _with_several_ids(sharding, like, given, options, group)
    return sharding.call(options, checks.local_targets(sharding, like, shape, given), group)


def _served(dtype: torch.dtype, student: torch.dtype) -> torch.dtype:
    """Only the reference back end reads float64, and the student's dtype chooses the back end."""
    return torch.float32 if dtype == torch.float64 and student != dtype else dtype


def _aligned(
    call: Call, size: int | None, tensor: Tensor, bias: Tensor | None, *student: Any
) -> Any:
    """A teacher's tensors with the student's classes. They have those if `size` is None."""
    if size is None:
        return tensor, bias
    own = call.options.distillation._replace(teacher_vocab_size=size)
    return align_teacher(
        call._replace(options=call.options._replace(distillation=own)), tensor, bias, *student
    )


def _logits_sharding(logits: Any, options: Options) -> Placed:
    checks.check_rows("logits", logits)
    if not is_dtensor(logits):
        return PLAIN
    from shardloss._placement import dtensor  # importing DTensor takes a second

    return dtensor.LogitsSharding(logits, -1, options.reduction, dtensor.ContextOptions())


def on_logits(logits: Tensor, given: Targets, options: Options, group: Group) -> Sequence[Any]:
    """This and the others return the fields of their kind's results."""
    sharding = _logits_sharding(logits, options)
    return logits_loss(_call(sharding, logits, given, options, group), logits, sharding)


def on_two_logits(
    logits: Tensor, teacher: Tensor, given: Targets, options: Options, group: Group
) -> Sequence[Any]:
    sharding = _logits_sharding(logits, options)
    call = _call(sharding, logits, given, options, group)
    checks.check_teacher("teacher_logits", teacher, logits)
    with torch.no_grad():
        local = sharding.local_teacher(teacher).detach().to(_served(teacher.dtype, logits.dtype))
        size, width = (
            sharding.teacher_vocab_size(options, teacher.shape[-1]),
            sharding.local(logits).shape[-1],
        )
        local, _ = _aligned(call, size, local, None, -1, width, logits.dtype)
    return logits_loss(call._replace(teacher=local), logits, sharding)


def _local_head(
    head: Head, given: Targets, options: Options, group: Group, context_for: _ContextFor = None
) -> tuple[Call, torch.dtype, Head, Placed]:
    input, weight, bias = head
    dtype = checks.check_head(input, weight, bias)
    sharding: Placed = PLAIN
    if is_dtensor(input) or is_dtensor(weight):
        from shardloss._placement import dtensor

        context = dtensor.ContextOptions() if context_for is None else context_for(dtype)
        sharding = dtensor.HeadSharding(input, weight, options, context)
    call = _call(sharding, input, given, options, group)
    local = Head(
        sharding.local_input(input),
        sharding.local_parameter("linear_weight", weight),
        None if bias is None else sharding.local_parameter("linear_bias", bias),
    )
    return call, dtype, local, sharding


def on_head(
    head: Head, given: Targets, options: Options, group: Group, context_for: _ContextFor = None
) -> Sequence[Any]:
    call, dtype, local, sharding = _local_head(head, given, options, group, context_for)
    return sharding.results(head_loss(call, dtype, local, None, sharding))


def on_two_heads(
    head: Head, teacher: Head, given: Targets, options: Options, group: Group
) -> Sequence[Any]:
    call, dtype, local, sharding = _local_head(head, given, options, group)
    own = _served(checks.check_head(*teacher, "teacher_input teacher_weight teacher_bias"), dtype)
    input, weight, bias = teacher
    checks.check_teacher("teacher_input", input, head.input)
    size = sharding.teacher_vocab_size(options, weight.shape[0])
    with torch.no_grad():
        input = sharding.per_token("teacher_input", input).detach()
        weight = sharding.local_parameter("teacher_weight", weight).detach().to(own)
        bias = None if bias is None else sharding.local_parameter("teacher_bias", bias).detach()
        weight, bias = _aligned(call, size, weight, bias, 0, local.weight.shape[0], dtype)
    return sharding.results(head_loss(call, dtype, local, Head(input, weight, bias), sharding))


def on_head_with_loss(
    head: Head, given: Targets, options: Options, group: Group, loss: TokenLoss
) -> tuple[Tensor, Sequence[Any]]:
    call, dtype, local, sharding = _local_head(head, given, options, group)
    loss = loss._replace(per_token=checks.local_per_token(sharding, head.input, loss.per_token))
    total, *stats = head_token_loss(call, dtype, local, loss, sharding)
    return sharding.total(total), sharding.results(stats)

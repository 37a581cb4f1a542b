"""From a caller's head to the engine: checks its tensors, and takes this rank's part."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from shardloss._api import calls, checks
from shardloss._api.given_head import GivenHead
from shardloss._api.support import Sets, check_offsets
from shardloss._contract.options import Options
from shardloss._contract.tensors import Targets
from shardloss._engine.call import Call
from shardloss._engine.head.loss import HeadCall, head_loss, own_tokens_loss
from shardloss._engine.head.objectives import TokenLoss
from shardloss._engine.head.own_tokens import DataRanks
from shardloss._engine.head.projection import Head
from shardloss._engine.head.roll_call import refusing_together
from shardloss._placement.plain import PLAIN, Group, Placed, is_dtensor, process_group

if TYPE_CHECKING:
    from shardloss._placement.dtensor import ContextOptions


class Arguments(NamedTuple):
    """As the caller gave them."""

    head: GivenHead
    given: Targets
    options: Options
    group: Group
    teacher: GivenHead | None = None
    loss: TokenLoss | None = None
    sets: Sets | None = None


def _local_teacher(
    teacher: GivenHead, student: Tensor, dtype: torch.dtype, sharding: Placed
) -> Head:
    own = teacher.check()
    checks.check_teacher("teacher_input", teacher.input, student)
    with torch.no_grad():
        input, weight, bias = teacher.local(
            sharding, sharding.per_token("teacher_input", teacher.input)
        )
        weight = weight.detach().to(calls.served_dtype(own, dtype))
        return Head(input.detach(), weight, None if bias is None else bias.detach())


def _localized(
    arguments: Arguments, dtype: torch.dtype, sharding: Placed
) -> tuple[HeadCall, int | None]:
    """With the teacher's number of classes, if its shard has yet to be lined up."""
    head, given, options, group, teacher, loss, sets = arguments
    input, size, of_teacher = head.input, None, None
    call = calls.make_call(sharding, input, given, options, group, sets)
    local = head.local(sharding, sharding.local_input(input))
    if teacher is not None:
        of_teacher = _local_teacher(teacher, input, dtype, sharding)
        size = sharding.teacher_vocab_size(options, teacher.dense().shape[0])
    if loss is not None:
        loss = loss._replace(per_token=checks.local_per_token(sharding, input, loss.per_token))
    return HeadCall(call, dtype, local, of_teacher, loss, sharding), size


def _aligned_teacher(local: HeadCall, size: int | None, call: Call) -> Head | None:
    if local.teacher is None:
        return None
    (input, weight, bias), width = local.teacher, local.head.weight.shape[0]
    with torch.no_grad():
        return Head(input, *calls.aligned(call, size, weight, bias, 0, width, local.dtype))


def _on_replicated_tokens(
    arguments: Arguments, context_for: "Callable[[torch.dtype], ContextOptions] | None" = None
) -> Sequence[Any]:
    input, weight, dtype = arguments.head.input, arguments.head.dense(), arguments.head.check()
    sharding: Placed = PLAIN
    if is_dtensor(input) or is_dtensor(weight):
        from shardloss._placement import dtensor

        context = dtensor.ContextOptions() if context_for is None else context_for(dtype)
        sharding = dtensor.HeadSharding(input, weight, arguments.options, context)
    local, size = _localized(arguments, dtype, sharding)
    results = head_loss(local._replace(teacher=_aligned_teacher(local, size, local.call)))
    if arguments.loss is None:
        return sharding.results(results)
    return sharding.total(results[0]), *sharding.results(results[1:])


def _on_own_tokens(arguments: Arguments, data_parallel: str) -> Sequence[Any]:
    weight: Any = arguments.head.dense()
    checks.check_floats("linear_weight", weight)
    if is_dtensor(weight):
        from shardloss._placement.fsdp import FsdpSharding

        sharding: Any = FsdpSharding(weight, data_parallel)
        ranks = sharding.ranks
    elif (group := process_group(arguments.group)) is not None:
        scale = 1 / group.size() if data_parallel == "mean" else 1.0
        sharding, ranks = PLAIN, DataRanks(group, group, None, scale)
    else:  # this rank has the whole head
        of_head = arguments.options.head._replace(data_parallel=None)
        return on_head(arguments._replace(options=arguments.options._replace(head=of_head)))
    with refusing_together(ranks.classes, weight.device):
        sharding.whole("input", arguments.head.input)
        local, size = _localized(arguments, arguments.head.check(), sharding)
        if local.call.support is not None:
            check_offsets(local.call.support)
    without_tokens = local.call._replace(targets=Targets(local.call.targets.target.new_empty(0)))
    return own_tokens_loss(local, ranks, lambda: _aligned_teacher(local, size, without_tokens))


def on_head(
    arguments: Arguments, context_for: "Callable[[torch.dtype], ContextOptions] | None" = None
) -> Sequence[Any]:
    """The fields of the kind's results. With a `loss`, its sum comes before them."""
    data_parallel = arguments.options.head.data_parallel
    if data_parallel is not None:  # the host waits for the ranks' counts
        if torch.compiler.is_exporting():
            raise NotImplementedError("shardloss cannot export a head with data_parallel")
        # Even if this frame runs eagerly, Dynamo may be waiting to compile the next.
        return torch.compiler.disable(_on_own_tokens)(arguments, data_parallel)
    compiling = torch.compiler.is_dynamo_compiling()
    if arguments.loss is not None and compiling and not torch.compiler.is_exporting():
        # In a graph it would have to recompute the logits.
        return torch.compiler.disable(_on_replicated_tokens)(arguments)
    return _on_replicated_tokens(arguments, context_for)

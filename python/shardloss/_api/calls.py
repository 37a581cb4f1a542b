"""From a caller's tensors to the engine: checks them, and takes this rank's part."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss._api import checks
from shardloss._api.support import Sets, local_support
from shardloss._backends.reference_ids import first_ids as traceable_first_ids
from shardloss._contract.options import Options
from shardloss._contract.tensors import Targets
from shardloss._engine.alignment import align_teacher
from shardloss._engine.call import Call, backend_for
from shardloss._engine.logits_loss import logits_loss
from shardloss._engine.ops import is_traced
from shardloss._placement.plain import PLAIN, Group, Placed, is_dtensor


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


def _with_support(
    sharding: Placed, like: Tensor, given: Targets, options: Options, group: Group, sets: Sets
) -> Call:
    if checks.has_several_ids(given.target, like):
        raise ValueError(
            "support cannot be combined with a target of several ids per token, got a target of "
            f"shape {tuple(given.target.shape)}"
        )
    call = make_call(sharding, like, given, options._replace(kind="support"), group)
    return call._replace(support=local_support(sharding, like, sets))


def make_call(
    sharding: Placed,
    like: Tensor,
    given: Targets,
    options: Options,
    group: Group,
    sets: Sets | None = None,
) -> Call:
    """For logits or hidden states `like`. Where the target is optional, None counts every token."""
    if sets is not None:
        return _with_support(sharding, like, given, options, group, sets)
    shape = like.shape[:-1]
    if given.target is None and options.kind in ("top_k", "distillation"):
        checks.check_token_count(math.prod(shape))
        target = torch.zeros(shape, dtype=torch.int64, device=like.device)
        given, options = given._replace(target=target), options._replace(ignore_index=-100)
    elif options.kind == "token_stats" and checks.has_several_ids(given.target, like):
        return _with_several_ids(sharding, like, given, options, group)
    return sharding.call(options, checks.local_targets(sharding, like, shape, given), group)


def served_dtype(dtype: torch.dtype, student: torch.dtype) -> torch.dtype:
    """Only the reference back end reads float64, and the student's dtype chooses the back end."""
    return torch.float32 if dtype == torch.float64 and student != dtype else dtype


def aligned(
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
    if options.invariant and logits.dtype == torch.float64:
        raise TypeError("invariant=True takes float32, bfloat16 or float16 logits, got float64")
    if not is_dtensor(logits):
        return PLAIN
    from shardloss._placement import dtensor  # importing DTensor takes a second

    return dtensor.LogitsSharding(logits, -1, options.reduction, dtensor.ContextOptions())


def on_logits(
    logits: Tensor, given: Targets, options: Options, group: Group, sets: Sets | None = None
) -> Sequence[Any]:
    """This and the others return the fields of their kind's results."""
    sharding = _logits_sharding(logits, options)
    return logits_loss(make_call(sharding, logits, given, options, group, sets), logits, sharding)


def on_two_logits(
    logits: Tensor, teacher: Tensor, given: Targets, options: Options, group: Group
) -> Sequence[Any]:
    sharding = _logits_sharding(logits, options)
    call = make_call(sharding, logits, given, options, group)
    checks.check_teacher("teacher_logits", teacher, logits)
    with torch.no_grad():
        local = (
            sharding.local_teacher(teacher).detach().to(served_dtype(teacher.dtype, logits.dtype))
        )
        size = sharding.teacher_vocab_size(options, teacher.shape[-1])
        width = sharding.local(logits).shape[-1]
        local, _ = aligned(call, size, local, None, -1, width, logits.dtype)
    return logits_loss(call._replace(teacher=local), logits, sharding)

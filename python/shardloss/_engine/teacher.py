"""Lines a teacher's shard up with the student's, where their vocabularies are padded differently.

Only the classes that lie on another rank travel.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._contract import faults
from shardloss._contract.fields import ENTRY
from shardloss._contract.plan import REFUSED_TEACHER, Plan
from shardloss._engine import ops
from shardloss._engine.call import Call, kernels_for
from shardloss._engine.head.schedule import first_message_size


def _span(size: int, rank: int, world: int) -> range:
    """As `torch.chunk` cuts it."""
    chunk = -(-size // world)
    return range(min(rank * chunk, size), min((rank + 1) * chunk, size))


def _refusal(plan: Plan, size: int, teacher_size: int, widths: list[int]) -> str | None:
    expected = len(_span(teacher_size, plan.rank, plan.world))
    if any(width != expected for width in widths):
        return (
            f"teacher_vocab_size={teacher_size} over {plan.world} rank(s) gives rank {plan.rank} "
            f"{expected} classes, but its teacher has {' and '.join(map(str, widths))}"
        )
    if (
        size != teacher_size
        and (plan.options.valid_vocab_size or size + teacher_size) > teacher_size
    ):
        return (
            f"the student has {size} classes and the teacher {teacher_size}. They may differ only "
            "in padding: pass a valid_vocab_size that both reach"
        )
    return None


def _agree(
    call: Call, plan: Plan, message: Tensor, facts: tuple[object, ...], refusal: str | None
) -> None:
    """The message is as large as the loss's own, so it also meets a rank that aligns nothing."""
    if plan.world > 1:
        own, digest = faults.entries(message, plan)[plan.rank], zlib.crc32(repr(facts).encode())
        own[ENTRY.vocab_size].fill_(REFUSED_TEACHER)
        own[ENTRY.start].fill_(digest % 2**16)
        own[ENTRY.width].fill_(-1 if refusal else digest >> 16)
        dist.all_reduce(message, group=call.group)
    if refusal:
        raise ValueError(refusal)
    entries = faults.entries(message, plan)
    faults.require(
        (entries == entries[plan.rank]).all(),
        "the ranks differ in teacher_vocab_size, vocab_size, valid_vocab_size or the teacher's "
        "shapes and dtypes, or a rank's shard does not fit them",
    )


def _exchange(
    call: Call, plan: Plan, teacher: Tensor, dim: int, size: int, teacher_size: int
) -> Tensor:
    wanted = [_span(size, rank, plan.world) for rank in range(plan.world)]
    held = [_span(teacher_size, rank, plan.world) for rank in range(plan.world)]
    aligned = teacher.new_zeros(
        [plan.width if d == dim % teacher.dim() else n for d, n in enumerate(teacher.shape)]
    )

    def common(tensor: Tensor, own: range, other: range) -> Tensor:
        first, end = max(own.start, other.start), min(own.stop, other.stop, plan.classes)
        return tensor.narrow(dim, min(first - own.start, len(own)), max(end - first, 0))

    sources = [common(teacher, held[plan.rank], span) for span in wanted]
    places = [common(aligned, wanted[plan.rank], span) for span in held]
    places.pop(plan.rank).copy_(sources.pop(plan.rank))
    if plan.world > 1:
        sent, received = ([each.numel() for each in parts] for parts in (sources, places))
        arrived, leaving = (
            teacher.new_empty(sum(received)),
            torch.cat([x.flatten() for x in sources]),
        )
        into, out_of = ([*n[: plan.rank], 0, *n[plan.rank :]] for n in (received, sent))
        dist.all_to_all_single(arrived, leaving, into, out_of, group=call.group)
        for place, part in zip(places, arrived.split(received), strict=True):
            place.copy_(part.view(place.shape))
    return aligned


def _align(call: Call, dim: int, width: int, dtype: torch.dtype, *given: Any) -> list[Any]:
    plan, tokens = kernels_for(call, dtype, width).plan, call.targets.target.numel()
    teacher_size = call.options.distillation.teacher_vocab_size
    assert teacher_size is not None
    size, tensors = (
        call.options.vocab_size or plan.world * width,
        [x for x in given if x is not None],
    )
    length = plan.buffer_size(tokens) if dim else first_message_size(tokens, plan)
    message = tensors[0].new_zeros(length, dtype=torch.promote_types(dtype, torch.float32))
    others = [(x.dtype, tuple(x.movedim(dim, 0).shape[1:])) for x in tensors]
    refusal = plan.refusal or _refusal(plan, size, teacher_size, [x.shape[dim] for x in tensors])
    _agree(call, plan, message, (size, teacher_size, plan.classes, others), refusal)
    return [x if x is None else _exchange(call, plan, x, dim, size, teacher_size) for x in given]


def _fake(call: Call, dim: int, width: int, dtype: torch.dtype, *given: Any) -> list[Any]:
    def resized(tensor: Tensor) -> Tensor:
        return tensor.new_empty((*tensor.shape[:-1], width) if dim else (width, *tensor.shape[1:]))

    return [each if each is None else resized(each) for each in given]


_align_op = ops.Op(
    "align_teacher",
    "int dim, SymInt width, ScalarType dtype, Tensor tensor, Tensor? bias, Tensor? low_rank",
    3,
    _align,
    _fake,
)


def aligned(
    call: Call, size: int, tensors: Sequence[Any], dim: int, width: int, dtype: torch.dtype
) -> Sequence[Any]:
    """Return a teacher's tensors with the student's classes. They are cut from `size` classes.

    They are its logits with `dim=-1`, or its head's parameters with `dim=0`. `width` and `dtype`
    are the student's.
    """
    own = call.options.distillation._replace(teacher_vocab_size=size)
    call = call._replace(options=call.options._replace(distillation=own))
    found: Sequence[Any] = _align_op(call, dim, width, dtype, *(*tensors, None, None)[:3])
    return found[: len(tensors)]

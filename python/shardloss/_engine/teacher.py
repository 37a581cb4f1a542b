"""Lines a teacher's shard up with the student's, where their vocabularies are padded differently.

Only the classes that lie on another rank travel.
"""

import zlib
from collections.abc import Sequence
from itertools import permutations
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._contract.plan import Plan, chunk_span
from shardloss._engine import ops
from shardloss._engine.call import Call, compare_calls, header_kernels, kernels_for
from shardloss._engine.head.schedule import first_message_size


def _common(*spans: range) -> range:
    return range(max(each.start for each in spans), min(each.stop for each in spans))


def _resized(tensor: Tensor, dim: int, width: int) -> tuple[int, ...]:
    return (*tensor.shape[:-1], width) if dim else (width, *tensor.shape[1:])


def _refusal(plan: Plan, size: int, teacher_size: int, widths: list[int]) -> str | None:
    expected = len(chunk_span(teacher_size, plan.rank, plan.world))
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


def _exchange(
    call: Call, plan: Plan, teacher: Tensor, dim: int, size: int, teacher_size: int
) -> Tensor:
    wanted = [chunk_span(size, rank, plan.world) for rank in range(plan.world)]
    held = [chunk_span(teacher_size, rank, plan.world) for rank in range(plan.world)]
    aligned, own, valid = (
        teacher.new_zeros(_resized(teacher, dim, plan.width)),
        plan.rank,
        range(plan.classes),
    )
    teacher, places = teacher.movedim(dim, 0), aligned.movedim(dim, 0)

    def part(tensor: Tensor, span: range, classes: range) -> Tensor:
        first = min(classes.start - span.start, len(span))
        return tensor[first : first + len(classes)]

    stays = _common(held[own], wanted[own], valid)
    part(places, wanted[own], stays).copy_(part(teacher, held[own], stays))
    moves = [
        (source, destination, classes)
        for source, destination in permutations(range(plan.world), 2)
        if (classes := _common(held[source], wanted[destination], valid))
    ]
    if not moves:
        return aligned
    # An all-reduce with zeros is exact, and opens no point-to-point channel.
    sizes = [len(classes) for _, _, classes in moves]
    moved = teacher.new_zeros((sum(sizes), *teacher.shape[1:]))
    for (source, _, classes), rows in zip(moves, moved.split(sizes), strict=True):
        if source == own:
            rows.copy_(part(teacher, held[own], classes))
    dist.all_reduce(moved, group=call.group)
    for (_, destination, classes), rows in zip(moves, moved.split(sizes), strict=True):
        if destination == own:
            part(places, wanted[own], classes).copy_(rows)
    return aligned


def _align(call: Call, dim: int, width: int, dtype: torch.dtype, *given: Any) -> list[Any]:
    plan, tokens = kernels_for(call, dtype, width).plan, call.targets.target.numel()
    teacher_size = call.options.distillation.teacher_vocab_size
    assert teacher_size is not None
    size, tensors = (
        call.options.vocab_size or plan.world * width,
        [x for x in given if x is not None],
    )
    refusal = _refusal(plan, size, teacher_size, [x.shape[dim] for x in tensors])
    if plan.world > 1:
        shapes = [(x.dtype, tuple(x.movedim(dim, 0).shape[1:])) for x in tensors]
        digest = zlib.crc32(repr((size, teacher_size, shapes)).encode())
        # The message is as large as the loss's own, so it also meets a rank that aligns nothing.
        length = plan.buffer_size(tokens) if dim else first_message_size(tokens, plan)
        kernels = header_kernels(call, dtype, width, None if plan.refusal else refusal)
        facts = kernels.plan.facts._replace(teacher=digest, tokens=tokens)
        compare_calls(call, kernels, facts, size=length)
    elif plan.refusal or refusal:
        raise ValueError(plan.refusal or refusal)
    return [x if x is None else _exchange(call, plan, x, dim, size, teacher_size) for x in given]


def _fake(call: Call, dim: int, width: int, dtype: torch.dtype, *given: Any) -> list[Any]:
    return [each if each is None else each.new_empty(_resized(each, dim, width)) for each in given]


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

"""Lines a teacher's shard up with the student's, where their vocabularies are padded differently.

Only the classes that lie on another rank travel.
"""

import zlib

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._buffer.plan import Plan, chunk_span
from shardloss._loss import ops
from shardloss._loss.call import Call, header_kernels, kernels_for
from shardloss._loss.passes import Opening, compare_calls


def _copy_common(out: Tensor, wanted: range, rows: Tensor, held: range) -> None:
    """Copy the classes that both tensors have."""
    first = max(wanted.start, held.start)
    if (count := min(wanted.stop, held.stop) - first) > 0:
        out.narrow(0, first - wanted.start, count).copy_(rows.narrow(0, first - held.start, count))


def _resized(tensor: Tensor, dim: int, width: int) -> tuple[int, ...]:
    return (*tensor.shape[:-1], width) if dim else (width, *tensor.shape[1:])


def _refusal(plan: Plan, size: int, teacher_size: int, widths: list[int]) -> str | None:
    expected = len(chunk_span(teacher_size, plan.rank, plan.world))
    if any(width != expected for width in widths):
        return (
            f"teacher_vocab_size={teacher_size} over {plan.world} rank(s) gives rank {plan.rank} "
            f"{expected} classes, but its teacher has {' and '.join(map(str, widths))}"
        )
    valid = plan.options.valid_vocab_size
    if size != teacher_size and (valid is None or valid > teacher_size):
        return (
            f"the student has {size} classes and the teacher {teacher_size}. They may differ only "
            "in padding: pass a valid_vocab_size that both reach"
        )
    return None


def _exchange(
    call: Call, plan: Plan, teacher: Tensor, dim: int, size: int, teacher_size: int
) -> Tensor:
    wanted = range(plan.start, plan.start + plan.valid_width)
    held = chunk_span(teacher_size, plan.rank, plan.world)
    aligned = teacher.new_zeros(_resized(teacher, dim, plan.width))
    out = aligned.movedim(dim, 0)
    rows = teacher.movedim(dim, 0)
    _copy_common(out, wanted, rows, held)
    # A class travels if it lies between a rank's first classes in the two splits.
    narrow, wide = sorted(-(-classes // plan.world) for classes in (size, teacher_size))
    moves = [
        range(max(rank * narrow, (rank - 1) * wide), min(rank * wide, plan.classes))
        for rank in range(1, plan.world)
    ]
    if any(moves):  # an all-reduce with zeros is exact, and opens no point-to-point channel
        moved = rows.new_zeros((sum(map(len, moves)), *rows.shape[1:]))
        pieces = list(zip(moved.split(list(map(len, moves))), moves, strict=True))
        for piece in pieces:
            _copy_common(*piece, rows, held)
        dist.all_reduce(moved, group=call.group)
        for piece in pieces:
            _copy_common(out, wanted, *piece)
    return aligned


def _align(
    call: Call, dim: int, width: int, dtype: torch.dtype, *given: Tensor | None
) -> tuple[Tensor | None, ...]:
    plan = kernels_for(call, dtype, width).plan
    size = call.options.vocab_size or plan.world * width
    teacher_size = call.options.teacher_vocab_size
    assert teacher_size is not None
    tensors = [tensor for tensor in given if tensor is not None]
    refusal = _refusal(plan, size, teacher_size, [tensor.shape[dim] for tensor in tensors])
    if plan.world > 1:
        tokens = call.targets.target.numel()
        shapes = [(x.dtype, tuple(x.movedim(dim, 0).shape[1:])) for x in tensors]
        digest = zlib.crc32(repr((size, teacher_size, shapes)).encode())
        # The message is as large as the loss's own, so it also meets a rank that aligns nothing.
        length = plan.buffer_size(tokens) if dim else plan.first_message_size(tokens)
        kernels = header_kernels(call, dtype, width, None if plan.refusal else refusal)
        facts = kernels.plan.facts._replace(teacher=digest, tokens=tokens)
        compare_calls(call, kernels, Opening(False, facts, length))
    elif plan.refusal or refusal:
        raise ValueError(plan.refusal or refusal)
    return tuple(
        x if x is None else _exchange(call, plan, x, dim, size, teacher_size) for x in given
    )


def _fake(
    call: Call, dim: int, width: int, dtype: torch.dtype, *given: Tensor | None
) -> tuple[Tensor | None, ...]:
    return tuple(x if x is None else x.new_empty(_resized(x, dim, width)) for x in given)


# It returns a teacher's tensors with the student's classes: its logits with `dim=-1`, or its head's
# parameters with `dim=0`. `width` and `dtype` are the student's.
aligned = ops.Op(
    "align_teacher",
    "int dim, SymInt width, ScalarType dtype, Tensor tensor, Tensor? bias, Tensor? low_rank",
    _align,
    _fake,
    3,
)

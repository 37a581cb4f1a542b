"""A head's gradients from logits that are recomputed, or were kept.

Each row's log-sum-exp is known by now, so this pass can go by blocks of classes. One product then
finishes each block of the weight's gradient, which needs no float32 copy.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._contract.plan import Upstream
from shardloss._engine.call import Call, kernels_for, profiled
from shardloss._engine.head import chunks
from shardloss._engine.head.operands import (
    Gradients,
    Head,
    InputGradient,
    Needs,
    ParameterGradients,
    clear_padding,
    new_gradients,
    new_logits,
    teacher_of,
    with_teacher_logits,
)
from shardloss._engine.head.products import Sum
from shardloss._engine.head.selection import Selection
from shardloss._engine.kinds import kind_of


class Kept(NamedTuple):
    """What an eager forward pass leaves for this one."""

    selection: Selection
    # Of the selected tokens: none, or their logits, which become their gradient, and a teacher's.
    logits: list[Tensor]


@profiled("head_backward")
def backward(
    call: Call,
    head: Head,
    dtype: torch.dtype,
    needs: Needs,
    saved: Tensor,
    upstream: Upstream,
    kept: Kept | None = None,
    gradient_dtype: torch.dtype | None = None,
) -> Gradients:
    """`saved` and `upstream` have a row for every token."""
    (selection, kept_logits), teacher = kept or Kept(Selection(call), []), teacher_of(call)
    flat = head.for_products(selection.ignored.shape[0], dtype)
    (width, hidden), count, recomputes = flat.weight.shape, selection.count, not kept_logits
    live = kernels_for(call, flat.weight, width).plan.live
    blocks = [slice(0, live)]
    if recomputes:
        blocks = chunks.choose(call, hidden, width, dtype).blocks(count, live, hidden)
    chosen, saved = selection.call(call), selection.take(saved)
    value, logsumexp, entropy = (
        grad if grad is None or grad.dim() == 0 else selection.take(grad) for grad in upstream[:3]
    )
    upstream = Upstream(value, logsumexp, entropy, upstream.totals)

    def differentiate(block: Tensor, classes: slice, teacher_block: Tensor | None = None) -> None:
        kernels = kernels_for(call, flat.weight, width, columns=(classes.start, classes.stop))
        given = chosen if teacher_block is None else with_teacher_logits(chosen, teacher_block)
        kind_of(call.options).gradient(given, kernels, block, block, saved, upstream)

    if recomputes:
        logits = new_logits(flat.weight, count, blocks[0].stop)
    else:  # a teacher's logits are freed before the gradients take their memory
        logits = kept_logits[0]
        differentiate(logits[:, :live], blocks[0], *kept_logits[1:])
        kept_logits.clear()
    gradients = new_gradients(head, needs, gradient_dtype)
    of_input = None if gradients.input is None else InputGradient(gradients.input, selection)
    copy, borrowed = None, False
    if selection.copies(flat.input, dtype) and (recomputes or gradients.weight is not None):
        # With one block, the input's gradient lends its memory to the copy, and is formed last.
        if of_input is not None and len(blocks) == 1 and of_input.rows.dtype == dtype:
            copy, borrowed = of_input.rows, True
        else:
            copy = flat.weight.new_empty((count, hidden))
    input = selection.inputs(flat.input, slice(0, count), copy)
    input_sum = None if of_input is None else Sum(of_input.rows, len(blocks))
    if teacher is not None and recomputes:
        teacher_input = selection.take(teacher.input)
        teacher_logits = new_logits(teacher.weight, count, blocks[0].stop)

    for classes in blocks:
        block, teacher_block = logits[:, : classes.stop - classes.start], None
        if recomputes:
            flat.project(block, input, classes)
            if teacher is not None:
                teacher_block = teacher_logits[:, : block.shape[1]]
                teacher.project(teacher_block, teacher_input, classes)
            differentiate(block, classes, teacher_block)
        parameters = ParameterGradients(gradients, classes, 1)
        if borrowed:
            parameters.add(block, input)
        if of_input is not None and input_sum is not None:
            input_sum.add(block, flat.weight[classes])
            if classes is blocks[-1]:
                input_sum.finish()
                of_input.start_sum(call)
        if not borrowed:
            parameters.add(block, input)
    clear_padding(gradients, live)
    if of_input is not None:
        of_input.finish()
    return gradients

"""A head's gradients from logits that are recomputed, or were kept.

Each row's log-sum-exp is known by now, so this pass can go by blocks of classes. One product then
finishes each block of the weight's gradient, which needs no float32 copy.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._contract.plan import Upstream
from shardloss._engine.call import Call, kernels_for
from shardloss._engine.head import chunks
from shardloss._engine.head.operands import (
    Gradients,
    Head,
    InputGradient,
    ParameterGradients,
    clear_padding,
    new_logits,
)
from shardloss._engine.head.products import Sum, project
from shardloss._engine.head.selection import Selection


class Kept(NamedTuple):
    """What an eager forward pass leaves for this one."""

    selection: Selection
    logits: Tensor | None = None  # of the selected tokens; they become their gradient


def backward(
    call: Call,
    head: Head,
    dtype: torch.dtype,
    gradients: Gradients,
    saved: Tensor,
    upstream: Upstream,
    kept: Kept | None = None,
) -> None:
    """Fills `gradients`. `saved` and `upstream` have a row for every token."""
    selection, kept_logits = kept or Kept(Selection(call))
    input, weight, bias = head.for_products(selection.ignored.shape[0], dtype)
    (width, hidden), count = weight.shape, selection.count
    live = kernels_for(call, weight, width).plan.live
    blocks = [slice(0, live)]
    if kept_logits is None:
        blocks = chunks.choose(call, hidden, width, dtype).blocks(count, live, hidden)
    tokens, saved = selection.tokens(call.tokens), selection.take(saved)
    value, logsumexp, entropy = (
        grad if grad is None or grad.dim() == 0 else selection.take(grad) for grad in upstream[:3]
    )
    upstream = Upstream(value, logsumexp, entropy, upstream.totals)

    of_input = None if gradients.input is None else InputGradient(gradients.input, selection)
    copy, borrowed = None, False
    if selection.copies(input, dtype) and (kept_logits is None or gradients.weight is not None):
        # With one block, the input's gradient lends its memory to the copy, and is formed last.
        if of_input is not None and len(blocks) == 1 and of_input.rows.dtype == dtype:
            copy, borrowed = of_input.rows, True
        else:
            copy = weight.new_empty((count, hidden))
    input = selection.inputs(input, slice(0, count), copy)
    input_sum = None if of_input is None else Sum(of_input.rows, len(blocks))
    logits = new_logits(weight, count, blocks[0].stop) if kept_logits is None else kept_logits

    for classes in blocks:
        block = logits[:, : classes.stop - classes.start]
        if kept_logits is None:
            project(block, input, weight[classes], None if bias is None else bias[classes])
        kernels = kernels_for(call, weight, width, columns=(classes.start, classes.stop))
        kernels.gradient(block, block, tokens, saved, upstream)
        parameters = ParameterGradients(gradients, classes, 1)
        if borrowed:
            parameters.add(block, input)
        if of_input is not None and input_sum is not None:
            input_sum.add(block, weight[classes])
            if classes is blocks[-1]:
                input_sum.finish()
                of_input.start_sum(call)
        if not borrowed:
            parameters.add(block, input)
    clear_padding(gradients, live)
    if of_input is not None:
        of_input.finish()

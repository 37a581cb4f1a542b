"""A head's tensors, and its gradients while they are being summed."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._engine.call import Call
from shardloss._engine.head.products import ALIGNMENT, Sum, project
from shardloss._engine.head.selection import Selection


class Head(NamedTuple):
    input: Tensor  # [..., hidden]
    weight: Tensor  # [width, hidden]
    bias: Tensor | None  # [width]

    def misfit(self, names: str = "input linear_weight linear_bias") -> str | None:
        """It may concern this rank alone, so it must not be raised before the all-reduce."""
        (width, hidden), wanted = self.weight.shape, self.input.shape[-1]
        input, weight, bias = names.split()
        if hidden != wanted:
            return f"{weight} must be (classes, {wanted}) to match {input}, got {width, hidden}"
        if self.bias is not None and self.bias.shape != (width,):
            got = tuple(self.bias.shape)
            return f"{bias} must have one entry per row of {weight} ({width}), got {got}"
        return None

    def project(self, out: Tensor, input: Tensor, classes: slice) -> None:
        project(out, input, self.weight[classes], None if self.bias is None else self.bias[classes])

    def for_products(self, tokens: int, dtype: torch.dtype) -> "Head":
        bias = None if self.bias is None else self.bias.to(dtype)
        return Head(self.input.reshape(tokens, self.input.shape[-1]), self.weight.to(dtype), bias)


def teacher_of(call: Call) -> Head | None:
    """With its tokens in one dimension."""
    _, input, weight, bias = call.others
    if input is None or weight is None:
        return None
    return Head(input, weight, bias).for_products(call.tokens.target.numel(), weight.dtype)


def with_teacher_logits(call: Call, logits: Tensor) -> Call:
    return call._replace(others=call.others._replace(teacher=logits))


class Needs(NamedTuple):
    """Which of a head's tensors want a gradient."""

    input: bool
    weight: bool
    bias: bool


class Gradients(NamedTuple):
    input: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


def new_gradients(head: Head, needs: Needs, dtype: torch.dtype | None = None) -> Gradients:
    return Gradients._make(
        like.new_empty(like.shape, dtype=dtype) if needed and like is not None else None
        for like, needed in zip(head, needs, strict=True)
    )


def new_logits(like: Tensor, rows: int, width: int) -> Tensor:
    """Rows are aligned, and contiguous if they can be: only then does cuBLAS fuse the bias."""
    return like.new_empty((rows, width + -width % ALIGNMENT))[:, :width]


def sums_input_grad(call: Call) -> bool:
    return call.options.reduce_input_grad and call.group is not None and call.group.size() > 1


class InputGradient:
    """Formed for the selected tokens, summed over the group, and then given to all tokens."""

    def __init__(self, result: Tensor, selection: Selection) -> None:
        self.whole = result.view(selection.ignored.shape[0], result.shape[-1])
        self.selection, self.rows = selection, self.whole[: selection.count]
        self.work: Any = None

    def start_sum(self, call: Call) -> None:
        if sums_input_grad(call):
            self.work = dist.all_reduce(self.rows, group=call.group, async_op=True)

    def finish(self) -> None:
        if self.work is not None:
            self.work.wait()
        self.selection.spread_in_place(self.whole)


class ParameterGradients:
    """Of some live rows of the weight and the bias, as sums over `terms` chunks of tokens."""

    def __init__(self, gradients: Gradients, classes: slice, terms: int) -> None:
        _, weight, bias = gradients
        self.weight = None if weight is None else Sum(weight[classes], terms)
        self.bias = None if bias is None else Sum(bias[classes, None], terms)

    def add(self, grad: Tensor, input: Tensor) -> None:
        if self.weight is not None:
            self.weight.add(grad.t(), input)
        if self.bias is not None:
            self.bias.add(grad.t(), grad.new_ones((grad.shape[0], 1)))

    def finish(self, factor: Tensor | None = None) -> None:
        for each in (self.weight, self.bias):
            if each is not None:
                each.finish(factor)


def clear_padding(gradients: Gradients, live: int) -> None:
    """Padding enters no product of the backward pass, so it may hold anything."""
    for grad in (gradients.weight, gradients.bias):
        if grad is not None:
            grad[live:].zero_()

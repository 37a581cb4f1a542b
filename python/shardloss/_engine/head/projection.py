"""From hidden states to logits, and from the logits' gradient back."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._engine.head.products import Sum, multiply_into, new_logits, project


class Head(NamedTuple):
    """A 2-D bias is a low-rank term: more columns of the weight, for the input's last channels."""

    input: Tensor  # [..., hidden + rank]
    weight: Tensor  # [width, hidden]
    bias: Tensor | None  # [width] or [width, rank]

    def rank(self) -> int:
        return self.bias.shape[1] if self.bias is not None and self.bias.dim() == 2 else 0

    def shape_error(self, names: str = "input linear_weight linear_bias") -> str | None:
        """It may concern this rank alone, so it must not be raised before the all-reduce."""
        (width, hidden), wanted = self.weight.shape, self.input.shape[-1] - self.rank()
        input, weight, bias = names.split()
        if self.bias is not None and self.rank():
            if len(self.bias) != width:
                return f"the two parts of {weight} have {width} and {len(self.bias)} rows"
        elif self.bias is not None and self.bias.shape != (width,):
            got = tuple(self.bias.shape)
            return f"{bias} must have one entry per row of {weight} ({width}), got {got}"
        if hidden != wanted:
            return f"{weight} must be (classes, {wanted}) to match {input}, got {width, hidden}"
        return None


class Projection:
    """A head's valid classes, in the dtype of the products. Padding enters none of those."""

    def __init__(self, head: Head, valid_width: int, dtype: torch.dtype) -> None:
        self.head, self.valid_width, self.dtype = head, valid_width, dtype

    # These may be copies, which a pass that multiplies nothing can do without.
    @cached_property
    def input(self) -> Tensor:
        input = self.head.input
        return input.reshape(input.shape[:-1].numel(), input.shape[-1])

    @cached_property
    def weight(self) -> Tensor:
        return self.head.weight[: self.valid_width].to(self.dtype)

    def bias(self, classes: slice) -> Tensor | None:
        return None if self.head.bias is None else self.head.bias[classes].to(self.dtype)

    def new_logits(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return new_logits(rows, width, dtype, self.head.weight.device)

    def project(self, out: Tensor, input: Tensor, classes: slice) -> None:
        if not out.numel():
            return
        weight, bias = self.weight[classes], self.bias(classes)
        if bias is None or bias.dim() == 1:
            return project(out, input, weight, bias)
        project(out, input[:, : weight.shape[1]], weight, None)
        multiply_into(out, input[:, weight.shape[1] :], bias.t(), accumulate=True)

    def add_input_grad(self, total: Sum, grad: Tensor, rows: slice, classes: slice) -> None:
        weight, is_first = self.weight[classes], classes.start == 0
        total.add(rows, grad, weight, is_first)
        if self.head.rank() and (low_rank := self.bias(classes)) is not None:
            total.add(rows, grad, low_rank, is_first, first_column=weight.shape[1])


class ParameterGrads:
    """Of the weight and the bias, as sums over tokens."""

    def __init__(
        self,
        parameters: list[Tensor | None],
        valid_width: int,
        dtype: torch.dtype | None,
        wide: bool,
    ) -> None:
        """A parameter of None needs no gradient, and a `dtype` of None is the parameter's own."""
        self.grads = [
            None if each is None else each.new_empty(each.shape, dtype=dtype) for each in parameters
        ]
        weight, bias = self.grads
        self.weight = None if weight is None else Sum(weight[:valid_width], wide)
        self.is_low_rank = bias is not None and bias.dim() == 2
        bias = bias if bias is None or self.is_low_rank else bias[:, None]
        self.bias = None if bias is None else Sum(bias[:valid_width], wide)
        for grad in self.grads:
            if grad is not None and valid_width < len(grad):
                grad[valid_width:].zero_()

    def add(self, grad: Tensor, input: Tensor, rows: slice, classes: slice) -> None:
        if self.weight is not None:
            hidden = self.weight.result.shape[1]
            self.weight.add(classes, grad.t(), input[:, :hidden], is_first=rows.start == 0)
        if self.bias is not None:
            rank = self.bias.result.shape[1]
            factor = input[:, -rank:] if self.is_low_rank else input.new_ones((len(input), 1))
            self.bias.add(classes, grad.t(), factor, is_first=rows.start == 0)

    def finish(self, kernels: Kernels, factor: Tensor | None) -> list[Tensor | None]:
        for total in (self.weight, self.bias):
            if total is not None:
                total.finish(kernels, factor)
        return self.grads

"""A head's gradients while they are being summed, tile by tile of the logits' gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._engine.head.exchange import ReplicatedTokens
from shardloss._engine.head.products import Sum
from shardloss._engine.head.projection import ParameterGrads
from shardloss._engine.head.setup import Setup


class Gradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class InputGrad:
    """Formed for the selected tokens, summed over the group, and then given to all tokens."""

    def __init__(self, exchange: ReplicatedTokens, grad: Tensor, wide: bool) -> None:
        self.exchange, self.grad, self.is_summed = exchange, grad, False
        self.total = Sum(grad[: exchange.selected], wide)
        self.work: Any = None

    def send(self, kernels: Kernels, factor: Tensor | None) -> None:
        """Rounds it, and starts the sum over the ranks if that is still to come."""
        self.wait()
        self.total.finish(kernels, factor)
        if not self.is_summed:
            self.work, self.is_summed = self.exchange.start_sum(self.grad), True

    def wait(self) -> None:
        if self.work is not None:
            self.work.wait()
        self.work = None

    def result(self) -> Tensor:
        self.wait()
        return self.exchange.spread_grad(self.grad)


class GradientSums:
    """It holds none of the caller's tensors, so it may wait for the backward pass."""

    def __init__(self, step: Setup, chunks: int, blocks: int, unscaled: bool) -> None:
        """For so many tiles each way. If `unscaled`, their factor is to come."""
        request, (_, weight, bias) = step.request, step.head
        needs_range = unscaled and step.precision.is_float16
        # An op returns finished tensors, so their own dtype must have that range.
        dtype = torch.float32 if needs_range and request.traced else None
        trained = [weight if request.needs_weight else None, bias if request.needs_bias else None]
        self.parameters = ParameterGrads(
            trained, step.classes.stop, dtype, chunks > 1 or needs_range
        )
        self.input: InputGrad | None = None
        self._wide, self._dtype = blocks > 1 or needs_range, dtype
        self._sends = not unscaled or step.schedule.sums_in_forward

    def add_to_input(self, step: Setup, grad: Tensor, rows: slice, classes: slice) -> None:
        if not step.request.needs_input:
            return
        if self.input is None:
            like = step.student.input
            self.input = InputGrad(
                step.exchange, like.new_empty(like.shape, dtype=self._dtype), self._wide
            )
        step.student.add_input_grad(self.input.total, grad, rows, classes)
        if self._sends and (rows.stop, classes.stop) == (step.rows.stop, step.classes.stop):
            self.input.send(step.shard_kernels, None)

    def add(self, step: Setup, grad: Tensor, input: Tensor, rows: slice, classes: slice) -> None:
        """The input's goes first, so its sum over the ranks overlaps the weight's last product."""
        self.add_to_input(step, grad, rows, classes)
        self.parameters.add(grad, input, rows, classes)

    def finish(self, kernels: Kernels, factor: Tensor | None = None) -> Gradients:
        if self.input is not None and factor is not None:
            self.input.send(kernels, factor)
        weight, bias = self.parameters.finish(kernels, factor)
        return Gradients(None if self.input is None else self.input.result(), weight, bias)

"""A head's gradients while they are being summed, tile by tile of the logits' gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._engine.head.exchange import InputGrad
from shardloss._engine.head.projection import ParameterGrads
from shardloss._engine.head.setup import Setup


class Gradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class GradientSums:
    """It holds none of the caller's tensors, so it may wait for the backward pass."""

    def __init__(self, step: Setup, chunks: int, blocks: int, unscaled: bool) -> None:
        """For so many tiles each way. If `unscaled`, their factor is to come."""
        request, (_, weight, bias) = step.request, step.head
        needs_range = unscaled and step.precision.is_float16
        # An op returns finished tensors, so their own dtype must have that range.
        dtype = torch.float32 if needs_range and request.traced else None
        trained = [weight if request.needs_weight else None, bias if request.needs_bias else None]
        wide = chunks > 1 or needs_range
        of_parameters = (
            torch.float32 if request.float32_grads and weight.element_size() == 2 else dtype
        )
        self.parameters = ParameterGrads(trained, step.classes.stop, of_parameters, wide)
        self.input: InputGrad | None = None
        self._wide, self._dtype = blocks > 1 or needs_range, dtype
        self._sends = not unscaled or step.schedule.sums_in_forward

    def add_to_input(self, step: Setup, grad: Tensor, rows: slice, classes: slice) -> None:
        if not step.request.needs_input:
            return
        if self.input is None:
            whole = step.student.input.new_empty(step.student.input.shape, dtype=self._dtype)
            self.input = step.exchange.input_grad(whole, self._wide)
        self.input.add(step.student, grad, rows, classes)
        if self._sends and (rows.stop, classes.stop) == (step.rows.stop, step.classes.stop):
            self.input.send(step.shard_kernels, None)

    def add(self, step: Setup, grad: Tensor, input: Tensor, rows: slice, classes: slice) -> None:
        """The input's goes first, so its sum over the ranks overlaps the weight's last product."""
        self.add_to_input(step, grad, rows, classes)
        self.parameters.add(grad, input, rows, classes)

    def scale_input(self, step: Setup, factor: Tensor) -> None:
        if self.input is not None:
            self.input.send(step.shard_kernels, factor)

    def input_grad(self) -> Tensor | None:
        return None if self.input is None else self.input.result()

    def finish(self, step: Setup, factor: Tensor | None = None) -> Gradients:
        """`factor` is for the parameters."""
        if (scale := step.exchange.parameter_scale) != 1:
            factor = (step.precision.one(step.call) if factor is None else factor) * scale
        weight, bias = self.parameters.finish(step.shard_kernels, factor)
        return Gradients(self.input_grad(), weight, bias)

"""A head's gradients, while they are summed over tiles of the logits' gradient."""

from collections.abc import Iterator

import torch
from torch import Tensor

from shardloss._head.products import GradTile, Head, Sum
from shardloss._head.schedule import Schedule
from shardloss._head.step import Step
from shardloss._head.tokens import InputGrad


class Gradients:
    """The sums over all tiles. It holds none of the caller's tensors, so it may await `backward()`.

    The last tile's matmul for the weight is put off, so that the ranks can add up the input's
    gradient meanwhile.
    """

    def __init__(self, step: Step, schedule: Schedule, tiles: Iterator[GradTile]) -> None:
        self.schedule = schedule
        self.input: InputGrad | None = None
        self.parameters: list[Tensor | None] = []  # the weight, the bias and the low-rank term
        self.sums: list[Sum | None] = []
        self.last: GradTile | None = None
        for tile in tiles:
            is_last = (tile.rows.stop, tile.classes.stop) == (step.rows.stop, step.classes.stop)
            if is_last and tile.input is not None:
                next(tiles, None)  # which frees the logits, perhaps before any sum is allocated
            if step.needs_grad[0] and tile.for_input:
                self.input = self.input or self._new_input_grad(step)
                self.input.add(step.projections[0], tile)
            if any(step.needs_grad[1:]) and tile.input is not None:
                if is_last:
                    self.last = tile
                else:
                    self._add_to_parameters(step, tile)
            del tile

    def _new_input_grad(self, step: Step) -> InputGrad:
        needs_range = step.in_forward and step.dtype == torch.float16
        # An op returns finished tensors, so their own dtype must have that range.
        dtype = torch.float32 if needs_range and step.traced else None
        # A frozen head's only matmul is far faster in float32 on CPUs without 16-bit arithmetic.
        is_slow = step.head.weight.is_cpu and step.in_forward and not step.objective.is_sum
        wide = len(self.schedule.tile_classes) > 1 or needs_range or is_slow
        input = step.projections[0].input
        return step.tokens.input_grad(input.new_empty(input.shape, dtype=dtype), wide)

    def _allocate_parameters(self, step: Step) -> None:
        width = step.classes.stop
        # A sum over all ranks' tokens may overflow float16 where their mean does not.
        is_divided = step.dtype == torch.float16 and step.tokens.parameter_scale != 1
        has_runs = len(self.schedule.runs) > 1  # float32 costs the two narrow ones nothing
        wides = self.schedule.float32_sum, has_runs, has_runs
        for like, needed, in_float32, wide in zip(
            step.head[1:], step.needs_grad[1:], step.float32_grads[1:], wides, strict=True
        ):
            grad = total = None
            if like is not None and needed:
                grad = like.new_empty(like.shape, dtype=torch.float32 if in_float32 else None)
                if width < len(grad):
                    grad[width:].zero_()
                matrix = grad if grad.dim() == 2 else grad[:, None]
                total = Sum(matrix[:width], wide or is_divided)
            self.parameters.append(grad)
            self.sums.append(total)

    def _add_to_parameters(self, step: Step, tile: GradTile) -> None:
        if not self.sums:
            self._allocate_parameters(step)
        weight, bias, low_rank = self.sums
        grad, input, rows, classes, *_ = tile
        assert input is not None
        if weight is not None:
            weight.add(classes, grad.T, input, rows.start == 0)
        if bias is not None:
            bias.add(classes, grad.T, input.new_ones((len(input), 1)), rows.start == 0)
        if low_rank is not None:
            low_rank.add(classes, grad.T, input[:, step.projections[0].hidden :], rows.start == 0)

    def end_forward(self, step: Step) -> None:
        """Keep the last tile only if its matmul hides an all-reduce, or spares the whole sum."""
        if self.input is not None:
            self.input.wait()
        if (tile := self.last) is None or tile.input is None:
            return
        if self.sums and not step.tokens.sums_grad:
            self._add_to_parameters(step, tile)
            self.last = None
        elif tile.input.untyped_storage() is step.projections[0].input.untyped_storage():
            self.last = tile._replace(input=tile.input.clone())

    def finish_parameters(self, step: Step, factor: Tensor | None) -> list[Tensor | None]:
        """Return the parameters' gradients, times `factor`."""
        if (scale := step.tokens.parameter_scale) != 1:
            factor = (step.one() if factor is None else factor) * scale
        factors = [factor] * 3
        if (tile := self.last) is not None and tile.input is not None:
            if factor is not None and self._may_scale_input(step):
                step.shard_kernels.round_sum(tile.input, [tile.input], factor)
                factors = [None, factor, None]
            self._add_to_parameters(step, tile)
            self.last = None
        for total, own_factor in zip(self.sums, factors, strict=False):
            if total is not None:
                total.finish(step.shard_kernels, own_factor)
        return self.parameters or [None] * 3

    def _may_scale_input(self, step: Step) -> bool:
        """Whether the factor can go into the only matmul, which saves a pass over its result.

        Either way rounds once more, so a gradient that is wider than the input does not.
        """
        is_as_wide = step.head.weight.dtype == step.dtype and not any(step.float32_grads)
        is_only = len(self.schedule.runs) == 1 and step.needs_grad[1]
        is_smaller = step.rows.stop < step.classes.stop
        return is_only and is_as_wide and is_smaller and step.dtype != torch.float16

    def finish(self, step: Step, of_input: Tensor | None, of_parameters: Tensor | None) -> Head:
        """Return all gradients, times their factors. The ranks sum the input's here alone."""
        if self.input is not None:
            self.input.send(step.shard_kernels, of_input)
        parameters = self.finish_parameters(step, of_parameters)
        return Head._make([self.input and self.input.result(), *parameters])

    def drop_parameters(self) -> None:
        self.parameters = []
        self.sums = []
        self.last = None

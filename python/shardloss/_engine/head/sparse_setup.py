"""A head's step over a support: its products touch only the rows of the weight that were kept."""

from functools import cached_property
from typing import Any

from torch import Tensor

from shardloss._contract.tensors import Upstream
from shardloss._engine.call import Call
from shardloss._engine.head.projection import Projection
from shardloss._engine.head.setup import Setup
from shardloss._engine.sparse import SparseMatrix


class _SparseProjection(Projection):
    @cached_property
    def weight(self) -> Tensor:
        """The kernels round the rows that they read, so autocast costs no copy."""
        return self.head.weight[: self.valid_width]


class SparseSetup(Setup):
    projection = _SparseProjection

    def new_logits(self, rows: int, width: int) -> list[Tensor]:
        return []

    def project(
        self, call: Call, logits: list[Tensor], inputs: list[Tensor], rows: slice, classes: slice
    ) -> list[Any]:
        bias, kernels = self.student.bias(classes), self.kernels(call, classes)
        return [SparseMatrix.projected(call, kernels, inputs[0], self.student.weight, bias)]

    def differentiate(
        self, call: Call, logits: list[Any], classes: slice, saved: Tensor, upstream: Upstream
    ) -> Any:
        return logits[0].differentiated(call, saved, upstream)

    def operand(self, grad: Tensor) -> Tensor:
        return grad


def make_setup(call: Call, *pieces: Any) -> Setup:
    return (Setup if call.support is None else SparseSetup)(call, *pieces)

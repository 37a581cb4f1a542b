"""The logits at a support, or their gradient, as a sparse `[rows, valid_width]` matrix."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._buffer.fields import SAVED
from shardloss._buffer.tensors import Pattern, SparseRows, Upstream
from shardloss._loss.call import Call


def _pattern(call: Call, kernels: Kernels) -> Pattern:
    assert call.support is not None
    return kernels.pattern_of(call.support, call.targets, call.ids)


@dataclass
class SparseMatrix:
    kernels: Kernels
    pattern: Pattern
    values: Tensor
    operand: torch.dtype  # to which the other factor of a product is rounded

    @classmethod
    def gathered(cls, call: Call, kernels: Kernels, logits: Tensor) -> "SparseMatrix":
        pattern = _pattern(call, kernels)
        return cls(kernels, pattern, kernels.gather_values(pattern, logits), logits.dtype)

    @classmethod
    def projected(
        cls,
        call: Call,
        kernels: Kernels,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        low_rank: Tensor | None,
    ) -> "SparseMatrix":
        pattern = _pattern(call, kernels)
        hidden = weight.shape[1]
        if not kernels.plan.valid_width:  # such as a head that this rank refuses
            dtype = torch.promote_types(input.dtype, torch.float32)
            values = torch.zeros_like(pattern.columns, dtype=dtype)
        else:
            values = kernels.project_values(pattern, input[:, :hidden], weight, bias)
            if low_rank is not None:
                values += kernels.project_values(pattern, input[:, hidden:], low_rank, None)
        return cls(kernels, pattern, values, input.dtype)

    def statistics(self, call: Call) -> Tensor:
        """Return this rank's share of the buffer, whose size does not depend on the sets."""
        assert call.support is not None
        entries = self.pattern, self.values
        buffer = self.kernels.support_statistics(*entries, call.support, call.targets)
        if call.ids is not None:
            self.kernels.gather_sparse_ids(*entries, call.ids, call.targets, buffer)
        return buffer

    def differentiated(self, call: Call, saved: Tensor, upstream: Upstream) -> "SparseMatrix":
        """Overwrite the logits with their gradient."""
        kernels = self.kernels
        entries = (self.pattern, self.values)
        targets = call.targets
        if call.ids is None or upstream.value is None:
            kernels.support_gradient(
                *entries, targets, saved[:, : SAVED.size].contiguous(), upstream
            )
            return self
        ids = call.ids
        of_rows, rest = kernels.split_upstream(ids, targets, saved, upstream)
        kernels.support_gradient(*entries, targets, of_rows, rest)
        kernels.scatter_sparse_ids(*entries, ids, targets, saved, upstream.value, rest)
        return self

    def multiply_into(self, out: Tensor, dense: Tensor, accumulate: bool) -> None:
        matrix = SparseRows(self.pattern.starts, self.pattern.columns, self.values)
        self.kernels.multiply_sparse(out, matrix, dense, self.operand, accumulate)

    @cached_property
    def T(self) -> "SparseMatrix":
        """Each class adds up its tokens in their order, where atomic sums would vary."""
        columns, order = self.pattern.by_column or self.pattern.columns.sort(stable=True)
        classes = torch.arange(self.kernels.plan.valid_width + 1, device=order.device)
        pattern = Pattern(
            torch.searchsorted(columns, classes.int()), columns, self.pattern.rows[order]
        )
        return replace(self, pattern=pattern, values=self.values[order])

"""The C++ kernels for a support. Their pattern has no absent entries."""

import torch
from torch import Tensor

import shardloss._cpu_kernels as compiled
from shardloss._backends.cpu.arguments import (
    DTYPES,
    Prepared,
    address_of,
    prepare_pages,
    saved_of,
    upstreams_of,
)
from shardloss._backends.reference.ids import SparseIdKernels
from shardloss._backends.reference.support import SupportChecks
from shardloss._buffer.fields import SAVED
from shardloss._buffer.tensors import Pattern, SparseRows, Support, Targets, Upstream, row_strides


def _support(support: Support, rows: int) -> tuple[int, ...]:
    ids, offsets = support
    return (
        address_of("support", ids, torch.int64, len(ids)),
        len(ids),
        address_of("support_offsets", offsets, torch.int64, rows + 1),
    )


def _sparse(starts: Tensor, columns: Tensor, values: Tensor) -> tuple[int, ...]:
    return (
        address_of("the rows' starts", starts, torch.int64, len(starts)),
        address_of("the columns", columns, torch.int32, len(columns)),
        address_of("the values", values, torch.float32, len(columns)),
    )


def _matrix(name: str, tensor: Tensor, rows: int, columns: int) -> tuple[int, ...]:
    address = address_of(name, tensor, tensor.dtype, rows * columns, dense=False)
    return address, *row_strides(tensor), DTYPES.index(tensor.dtype)


class SupportKernels(Prepared, SupportChecks, SparseIdKernels):
    def _entries(self, pattern: Pattern, values: Tensor) -> tuple[bytes | int, ...]:
        starts, _, columns, _ = pattern
        return self.described, len(starts) - 1, *_sparse(starts, columns, values)

    def pattern_of(self, support: Support, targets: Targets, ids: Tensor | None = None) -> Pattern:
        count = targets.target.numel()
        lead = count * (self.plan.options.ids or 1)
        leading = address_of("target", targets.target if ids is None else ids, torch.int64, lead)
        starts = support.ids.new_empty(count + 1)
        rows, columns = starts.new_empty((2, len(support.ids) + lead), dtype=torch.int32)
        addresses = (each.data_ptr() for each in (starts, rows, columns))
        compiled.pattern_of(
            *self._call(targets, count), *_support(support, count), leading, *addresses
        )
        entries = int(starts[-1])
        return Pattern(starts, rows[:entries], columns[:entries])

    def gather_values(self, pattern: Pattern, logits: Tensor) -> Tensor:
        values = torch.empty_like(pattern.columns, dtype=torch.float32)
        source = self._rows("logits", logits, len(pattern.starts) - 1)
        compiled.gather_values(*self._entries(pattern, values), *source)
        return values

    def project_values(
        self, pattern: Pattern, input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        values, hidden = torch.empty_like(pattern.columns, dtype=torch.float32), input.shape[1]
        compiled.project_values(
            *self._entries(pattern, values),
            hidden,
            *_matrix("input", input, len(pattern.starts) - 1, hidden),
            *_matrix("linear_weight", weight, self.plan.valid_width, hidden),
            address_of("linear_bias", bias, input.dtype, self.plan.valid_width),
        )
        return values

    def support_statistics(
        self, pattern: Pattern, values: Tensor, support: Support, targets: Targets
    ) -> Tensor:
        rows = targets.target.numel()
        buffer = values.new_empty(self.plan.buffer_size(rows))
        compiled.support_statistics(
            *self._call(targets, rows),
            *_sparse(pattern.starts, pattern.columns, values),
            *_support(support, rows),
            buffer.data_ptr(),
        )
        return self._with_notes(buffer)

    def support_gradient(
        self, pattern: Pattern, values: Tensor, targets: Targets, saved: Tensor, upstream: Upstream
    ) -> None:
        rows = targets.target.numel()
        compiled.support_gradient(
            *self._call(targets, rows),
            *_sparse(pattern.starts, pattern.columns, values),
            saved_of(saved, rows * SAVED.size),
            *upstreams_of(upstream, rows),
        )

    def scatter_values(self, pattern: Pattern, values: Tensor, out: Tensor) -> None:
        destination = self._rows("the gradient", out, len(pattern.starts) - 1)
        compiled.scatter_values(*self._entries(pattern, values), *destination)

    def multiply_sparse(
        self, out: Tensor, a: SparseRows, b: Tensor, operand: torch.dtype, accumulate: bool
    ) -> None:
        rows, hidden = len(a.starts) - 1, b.shape[1]
        if out.is_contiguous():
            prepare_pages(out, b)
        compiled.multiply_sparse(
            self.described,
            rows,
            *_sparse(*a),
            hidden,
            *_matrix("a factor", b, len(b), hidden),
            DTYPES.index(operand),
            *_matrix("the product", out, rows, hidden),
            accumulate,
        )

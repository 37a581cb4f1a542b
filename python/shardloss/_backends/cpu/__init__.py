"""The C++ kernels. `address_of` checks every tensor that is not allocated here."""

import ctypes
import warnings
from pathlib import Path

import torch
from torch import Tensor

import shardloss._cpu_kernels as compiled
from shardloss._backends.cpu.arguments import (
    DTYPES,
    address_of,
    prepare_pages,
    saved_of,
    upstream_of,
    upstreams_of,
)
from shardloss._backends.cpu.support import SupportKernels
from shardloss._backends.reference.head import HeadKernels
from shardloss._backends.reference.ids import first_ids
from shardloss._backends.reference.pairs import merge_pair
from shardloss._buffer.fields import PAIR_SAVED, PAIR_TOTALS, SAVED, TOTALS
from shardloss._buffer.tensors import (
    Outputs,
    Reporting,
    Targets,
    Upstream,
    new_id_results,
    new_outputs,
    new_top,
    row_strides,
)

__all__ = ["Kernels", "describe", "first_ids", "obstacle"]


def _use_torch_threads() -> None:
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        if function := getattr(ctypes.CDLL(str(path)), "torch_parallel_for", None):
            compiled.set_parallel_for(ctypes.cast(function, ctypes.c_void_p).value or 0)
            return
    warnings.warn(
        "shardloss did not find PyTorch's thread pool; its CPU kernels use one thread",
        RuntimeWarning,
        stacklevel=2,
    )


_use_torch_threads()
compiled.select(compiled.instruction_sets()[0])


def obstacle(device: str) -> str | None:
    return None if device == "cpu" else f"the cpu back end does not take {device} tensors"


def describe() -> str:
    return f"C++ kernels for {compiled.instruction_sets()[0]}"


class Kernels(SupportKernels, HeadKernels):
    name, asserts = "cpu", False

    def statistics(self, logits: Tensor, targets: Targets) -> Tensor:
        rows = targets.target.numel()
        buffer = logits.new_empty(
            self.plan.buffer_size(rows) + rows * self.plan.blocks, dtype=torch.float32
        )
        source = self._rows("logits", logits, rows)
        compiled.statistics(*self._call(targets, rows), *source, buffer.data_ptr())
        return self._with_notes(buffer)

    def _buffer(self, buffer: Tensor, rows: int) -> int:
        return address_of("the buffer", buffer, torch.float32, self.plan.buffer_size(rows))

    def merge(self, buffer: Tensor, targets: Targets, reporting: Reporting) -> Outputs:
        rows = targets.target.numel()
        address = self._buffer(buffer, rows)
        outputs = new_outputs(buffer, targets.target, self.plan.options)
        addresses = [
            0 if tensor is None else tensor.data_ptr()
            for tensor in (*outputs.results[:4], *outputs[1:])
        ]
        compiled.merge(*self._call(targets, rows), address, *addresses)
        return outputs

    def gradient(
        self,
        logits: Tensor,
        out: Tensor,
        targets: Targets,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        rows = targets.target.numel()
        arguments = (
            *self._call(targets, rows),
            *self._rows("logits", logits, rows),
            *self._gradient_rows(out, rows),
            saved_of(saved, rows * SAVED.size),
            *upstreams_of(upstream, rows),
            address_of("the totals", upstream.totals, torch.float32, TOTALS.size),
        )
        if prepare_pages(out, logits):
            compiled.gradient(*arguments)

    def note_upstream(
        self, targets: Targets, saved: Tensor, upstream: Upstream, section: int
    ) -> None:
        assert self.ledger is not None
        rows, totals = targets.target.numel(), upstream.totals
        compiled.note_upstream(
            *self._call(targets, rows),
            saved_of(saved, rows * saved.shape[1]),
            saved.shape[1],
            *upstreams_of(upstream, rows),
            0
            if totals is None
            else address_of("the totals", totals[: TOTALS.size], torch.float32, TOTALS.size),
            self.ledger.sections[section].data_ptr(),
            self.ledger.turn(),
        )

    def _ids(self, ids: Tensor, targets: Targets) -> tuple[bytes | int, ...]:
        rows, count = targets.target.numel(), self.plan.options.ids
        return *self._call(targets, rows), address_of("target", ids, torch.int64, rows * count)

    def _of_ids(self, saved: Tensor, grad: Tensor | None, rows: int) -> tuple[int, ...]:
        count = self.plan.options.ids
        if grad is None or grad.shape != (rows, count):
            raise ValueError(f"the CPU kernels need an upstream gradient of {rows} x {count}")
        address = address_of(
            "the upstream gradient", grad, torch.float32, rows * count, dense=False
        )
        return saved_of(saved, rows * (SAVED.size + count)), address, *grad.stride()

    def gather_ids(self, logits: Tensor, ids: Tensor, targets: Targets, buffer: Tensor) -> None:
        rows = targets.target.numel()
        source = self._rows("logits", logits, rows)
        compiled.gather_ids(*self._ids(ids, targets), *source, self._buffer(buffer, rows))

    def merge_ids(
        self,
        buffer: Tensor,
        ids: Tensor,
        targets: Targets,
        outputs: Outputs,
        reporting: Reporting,
    ) -> tuple[Tensor, Tensor]:
        rows, (logprob, saved) = targets.target.numel(), new_id_results(buffer, ids)
        compiled.merge_ids(
            *self._ids(ids, targets),
            self._buffer(buffer, rows),
            address_of("the log-probabilities", outputs.results.value, torch.float32, rows),
            saved_of(outputs.saved, rows * SAVED.size),
            logprob.data_ptr(),
            saved.data_ptr(),
        )
        return logprob, saved

    def split_upstream(
        self, ids: Tensor, targets: Targets, saved: Tensor, upstream: Upstream
    ) -> tuple[Tensor, Upstream]:
        rows = targets.target.numel()
        results = saved.new_empty(rows, SAVED.size), saved.new_empty(rows), saved.new_empty(rows)
        compiled.split_upstream(
            *self._ids(ids, targets),
            *self._of_ids(saved, upstream.value, rows),
            *upstream_of(upstream.logsumexp, rows),
            *(result.data_ptr() for result in results),
        )
        return results[0], Upstream(*results[1:], upstream.entropy)

    def scatter_ids(
        self,
        out: Tensor,
        ids: Tensor,
        targets: Targets,
        saved: Tensor,
        grad: Tensor,
        rest: Upstream,
    ) -> None:
        rows = targets.target.numel()
        compiled.scatter_ids(
            *self._ids(ids, targets),
            *self._of_ids(saved, grad, rows),
            *upstreams_of(rest, rows),
            *self._gradient_rows(out, rows),
        )

    def select(self, logits: Tensor, targets: Targets, maxima: Tensor) -> Tensor:
        rows = targets.target.numel()
        best = maxima.new_empty(rows, self.plan.options.k, 2)
        compiled.select_top(
            *self._call(targets, rows),
            *self._rows("logits", logits, rows),
            address_of("the maxima", maxima, torch.float32, rows * self.plan.blocks),
            best.data_ptr(),
        )
        return best

    def merge_top(
        self, candidates: Tensor, targets: Targets, saved: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows, k = targets.target.numel(), self.plan.options.k
        logprobs, ids = new_top(saved, targets.target, k)
        compiled.merge_top(
            *self._call(targets, rows),
            address_of("the candidates", candidates, torch.float32, self.plan.world * rows * k * 2),
            saved_of(saved, rows * SAVED.size),
            logprobs.data_ptr(),
            ids.data_ptr(),
        )
        return logprobs, ids

    def _pair(self, logits: Tensor, teacher: Tensor, targets: Targets) -> tuple[bytes | int, ...]:
        rows, width = targets.target.numel(), max(teacher.shape[-1], self.plan.valid_width)
        address = address_of(
            "the teacher's logits", teacher, teacher.dtype, rows * width, dense=False
        )
        student = *self._call(targets, rows), *self._rows("logits", logits, rows)
        return *student, address, *row_strides(teacher), DTYPES.index(teacher.dtype)

    def pair_statistics(self, logits: Tensor, teacher: Tensor, targets: Targets) -> Tensor:
        buffer = logits.new_empty(
            self.plan.buffer_size(targets.target.numel()), dtype=torch.float32
        )
        compiled.pair_statistics(*self._pair(logits, teacher, targets), buffer.data_ptr())
        return self._with_notes(buffer)

    def pair_merge(
        self,
        buffer: Tensor,
        targets: Targets,
        hard: Outputs,
        sums: Tensor | None,
        reduction: str,
    ) -> Outputs:
        """A few numbers per row, for which the reference is fast enough."""
        return merge_pair(self.plan, buffer.double(), targets, hard, sums, reduction)

    def pair_sums(self, logits: Tensor, teacher: Tensor, targets: Targets, saved: Tensor) -> Tensor:
        sums, pair = saved.new_empty((2, len(saved))), self._pair(logits, teacher, targets)
        compiled.pair_sums(
            *pair, saved_of(saved, targets.target.numel() * PAIR_SAVED.size), sums.data_ptr()
        )
        return sums

    def pair_gradient(
        self,
        logits: Tensor,
        teacher: Tensor,
        out: Tensor,
        targets: Targets,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        rows = targets.target.numel()
        arguments = (
            *self._pair(logits, teacher, targets),
            saved_of(saved, rows * PAIR_SAVED.size),
            *self._gradient_rows(out, rows),
            *upstream_of(upstream.value, rows),
            address_of("the totals", upstream.totals, torch.float32, PAIR_TOTALS.size),
        )
        if prepare_pages(out, logits):
            compiled.pair_gradient(*arguments)

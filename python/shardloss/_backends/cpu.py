"""The CPU back end: C++ wherever every logit is touched, and the reference for the rest.

`compiled` checks each tensor against the plan before it touches any memory; see csrc/tensors.h.
"""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

import shardloss._cpu_kernels as compiled
from shardloss._backends import reference, warn_once
from shardloss._backends.reference.pairs import new_sums
from shardloss._backends.reference.support import write_tails
from shardloss._buffer import fields
from shardloss._buffer.plan import Plan
from shardloss._buffer.tensors import (
    Outputs,
    Pattern,
    Reporting,
    Support,
    Targets,
    Upstream,
    new_outputs,
)
from shardloss._checks import faults, ledger


def _use_torch_threads() -> None:
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        if function := getattr(ctypes.CDLL(str(path)), "torch_parallel_for", None):
            compiled.set_parallel_for(ctypes.cast(function, ctypes.c_void_p).value or 0)
            return
    warn_once("shardloss did not find PyTorch's thread pool; its CPU kernels use one thread")


_use_torch_threads()
compiled.select(compiled.instruction_sets()[0])


class Kernels(reference.Kernels):
    name = "cpu"

    def __init__(self, plan: Plan, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(plan, dtype, device)
        self.packed_plan = compiled.pack(plan, fields, faults, ledger, dtype)

    @staticmethod
    def describe() -> str:
        return f"C++ kernels for {compiled.instruction_sets()[0]}"

    @staticmethod
    def obstacle(device: str) -> str | None:
        return None if device == "cpu" else f"the cpu back end does not take {device} tensors"

    def _new_buffer(self, targets: Targets) -> Tensor:
        rows = targets.target.numel()
        size = self.plan.buffer_size(rows) + rows * self.plan.blocks
        return targets.target.new_empty(size, dtype=torch.float32)

    def _capped(self, x: Tensor, targets: Targets) -> Tensor:
        if self.plan.tanh_scale:
            x = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            compiled.softcap(self.packed_plan, targets, x.view(-1))
        return x

    def statistics(self, logits: Tensor, targets: Targets) -> Tensor:
        buffer = self._new_buffer(targets)
        compiled.statistics(self.packed_plan, targets, logits, buffer, self.ledger)
        return buffer

    def merge(self, buffer: Tensor, targets: Targets, reporting: Reporting) -> Outputs:
        outputs = new_outputs(buffer, targets.target, self.plan.options)
        compiled.merge(self.packed_plan, targets, buffer, outputs)
        return outputs

    def gradient(
        self, logits: Tensor, out: Tensor, targets: Targets, saved: Tensor, upstream: Upstream
    ) -> None:
        compiled.gradient(self.packed_plan, targets, logits, out, saved, upstream)

    def note_upstream(
        self, targets: Targets, saved: Tensor, upstream: Upstream, section: int
    ) -> None:
        """Every sharded backward pass pays for this, and the reference is too slow for that."""
        assert self.ledger is not None
        notes = self.ledger.sections[section]
        compiled.note_upstream(
            self.packed_plan, targets, saved, upstream, notes, self.ledger.turn()
        )

    def support_statistics(
        self, pattern: Pattern, values: Tensor, support: Support, targets: Targets
    ) -> Tensor:
        """An invariant sum needs the very exponentials that `statistics` computes."""
        buffer = self._new_buffer(targets)
        compiled.support_statistics(self.packed_plan, targets, pattern, values, buffer, self.ledger)
        write_tails(self.plan, buffer, support, targets)
        return buffer

    def pair_statistics(self, logits: Tensor, teacher: Tensor, targets: Targets) -> Tensor:
        buffer = self._new_buffer(targets)
        compiled.pair_statistics(self.packed_plan, targets, logits, teacher, buffer, self.ledger)
        return buffer

    def pair_merge(
        self, buffer: Tensor, targets: Targets, hard: Outputs, sums: Tensor | None, reduction: str
    ) -> Outputs:
        """Merge in float64, as `merge` does."""
        return super().pair_merge(buffer.double(), targets, hard, sums, reduction)

    def pair_sums(self, logits: Tensor, teacher: Tensor, targets: Targets, saved: Tensor) -> Tensor:
        sums = new_sums(saved, self.plan)
        compiled.pair_sums(self.packed_plan, targets, logits, teacher, saved, sums)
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
        compiled.pair_gradient(self.packed_plan, targets, logits, teacher, out, saved, upstream)

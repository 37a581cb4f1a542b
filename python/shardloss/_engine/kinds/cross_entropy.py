"""The cross-entropy, which the other kinds extend."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardloss._backends import Kernels
from shardloss._checks import judge
from shardloss._contract import results
from shardloss._contract.fields import OF_LOSSES, TOTALS
from shardloss._contract.tensors import ForwardOutputs, Outputs, Upstream, make, new_outputs
from shardloss._engine import batch
from shardloss._engine.call import Call, infers


def per_row(grad: Tensor | None) -> Tensor | None:
    return grad if grad is None or grad.dim() < 2 else grad.reshape(-1)


class CrossEntropy:
    """`logits` and `out` are as the kernels take them."""

    Results: Any = results.Loss
    constants: tuple[str, ...] = ()  # results of floats that have no gradient
    totals: Any = TOTALS  # where each result's sum lies

    def statistics(self, call: Call, kernels: Kernels, logits: Tensor) -> tuple[Tensor, Any]:
        """The buffer that the ranks sum, and anything that this rank keeps for `merge`."""
        return kernels.statistics(logits, call.targets), None

    def merge(
        self, call: Call, kernels: Kernels, logits: Tensor, buffer: Tensor, kept: Any
    ) -> Outputs:
        """From the summed buffer. It raises the faults that every rank of the group sees there."""
        return self._outputs(self._merge_rows(call, kernels, buffer))

    def upstream(self, grads: Sequence[Tensor | None], totals: Tensor | None) -> Upstream:
        """From the gradients of the results."""
        (loss,) = grads
        return make(Upstream, (per_row(loss), None, None, totals))

    def gradient(
        self,
        call: Call,
        kernels: Kernels,
        logits: Tensor,
        out: Tensor,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        kernels.gradient(logits, out, call.targets, saved, upstream)

    def note(self, call: Call, kernels: Kernels, saved: Tensor, upstream: Upstream) -> None:
        """Add a backward pass to the group's ledger, if there is one."""
        if kernels.ledger is not None and infers(call):
            kernels.note_upstream(call.targets, saved, upstream, OF_LOSSES)

    def fake(self, call: Call, like: Tensor) -> Outputs:
        """Empty outputs for a tracer, with the dtype of `like`."""
        return self._outputs(new_outputs(like, call.targets.target, call.options))

    def check(self, call: Call, kernels: Kernels, buffer: Tensor) -> None:
        if not kernels.asserts and judge.counted(buffer):
            batch.fail(buffer, kernels.plan, call, self.totals.size)

    def reduced(self, call: Call, outputs: Outputs, totals: Tensor) -> Outputs:
        """With the sums or the means that follow from this group's `totals`."""
        batch.global_totals(totals, call)
        mean = call.options.reduction == "mean"
        values = totals / totals[TOTALS.weight] if mean else totals
        reduced = {
            name: values[getattr(self.totals, name)].clone()
            for name, result in outputs.results._asdict().items()
            if result is not None
        }
        return Outputs(outputs.results._replace(**reduced), outputs.saved, totals)

    def _merge_rows(self, call: Call, kernels: Kernels, buffer: Tensor) -> ForwardOutputs:
        if kernels.plan.refusal:
            batch.fail(buffer, kernels.plan, call, self.totals.size)
        rows = kernels.merge(buffer, call.targets, call.reporting())
        if not kernels.asserts:
            self.check(call, kernels, buffer)
        return rows

    def _outputs(self, rows: ForwardOutputs) -> Outputs:
        return make(Outputs, (make(results.Loss, (rows.value,)), rows.saved, rows.totals))

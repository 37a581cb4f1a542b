"""Each token's log-probability, log-sum-exp, entropy and argmax, for one id or for several."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardloss._backends import Kernels
from shardloss._contract import results
from shardloss._contract.fields import SAVED
from shardloss._contract.tensors import ForwardOutputs, Outputs, Upstream, new_id_results
from shardloss._engine.call import Call
from shardloss._engine.kinds.cross_entropy import CrossEntropy, per_row


class TokenStats(CrossEntropy):
    Results = results.TokenStats

    def upstream(self, grads: Sequence[Tensor | None], totals: Tensor | None) -> Upstream:
        logprob, logsumexp, entropy, _ = grads
        return Upstream(per_row(logprob), per_row(logsumexp), per_row(entropy))

    def _outputs(self, rows: ForwardOutputs) -> Outputs:
        stats = results.TokenStats(rows.value, rows.logsumexp, rows.entropy, rows.argmax)  # type: ignore[arg-type]
        return Outputs(stats, rows.saved, None)


def ids_of(call: Call) -> Tensor:
    assert call.ids is not None
    return call.ids.contiguous()


def _with_ids(outputs: Outputs, logprob: Tensor, saved: Tensor) -> Outputs:
    return Outputs(outputs.results._replace(logprob=logprob), saved, None)


class SeveralIds(TokenStats):
    """The row kernels see the first id as the target. The logits of all ids ride in the records'
    tails, and their columns of the gradient are written after the rest of the row."""

    def statistics(self, call: Call, kernels: Kernels, logits: Tensor) -> tuple[Tensor, Any]:
        buffer = kernels.statistics(logits, call.targets)
        kernels.gather_ids(logits, ids_of(call), call.targets, buffer)
        return buffer, None

    def merge(
        self, call: Call, kernels: Kernels, logits: Tensor, buffer: Tensor, kept: Any
    ) -> Outputs:
        rows = self._merge_rows(call, kernels, buffer)
        of_ids = kernels.merge_ids(buffer, ids_of(call), call.targets, rows, call.reporting())
        self.check(call, kernels, buffer)
        return _with_ids(self._outputs(rows), *of_ids)

    def upstream(self, grads: Sequence[Tensor | None], totals: Tensor | None) -> Upstream:
        logprob, logsumexp, entropy, _ = grads
        logprob = None if logprob is None else logprob.reshape(-1, logprob.shape[-1])
        return Upstream(logprob, per_row(logsumexp), per_row(entropy))

    def gradient(
        self,
        call: Call,
        kernels: Kernels,
        logits: Tensor,
        out: Tensor,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        ids, targets = ids_of(call), call.targets
        if upstream.value is None:
            of_rows = saved[:, : SAVED.size].contiguous()
            kernels.gradient(logits, out, targets, of_rows, upstream)
            return
        of_rows, rest = kernels.split_upstream(ids, targets, saved, upstream)
        kernels.gradient(logits, out, targets, of_rows, rest)
        kernels.scatter_ids(out, ids, targets, saved, upstream.value, rest)

    def note(self, call: Call, kernels: Kernels, saved: Tensor, upstream: Upstream) -> None:
        if kernels.ledger is not None and upstream.value is not None:
            saved, upstream = kernels.split_upstream(ids_of(call), call.targets, saved, upstream)
        super().note(call, kernels, saved, upstream)

    def fake(self, call: Call, like: Tensor) -> Outputs:
        return _with_ids(super().fake(call, like), *new_id_results(like, ids_of(call)))

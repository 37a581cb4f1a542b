"""`TokenStats` over the classes that a sampler kept. No other logit is read."""

from typing import Any

from torch import Tensor

from shardloss._backends import Kernels
from shardloss._contract.tensors import Outputs, Upstream
from shardloss._engine.call import Call
from shardloss._engine.kinds.token_stats import SeveralIds, TokenStats
from shardloss._engine.sparse import SparseMatrix, support_of


class OverSupport(TokenStats):
    """Each rank sums its own part of each set, so the buffer's size does not depend on the sets."""

    def statistics(
        self, call: Call, kernels: Kernels, logits: Tensor | SparseMatrix
    ) -> tuple[Tensor, Any]:
        kept = (
            SparseMatrix.gathered(call, kernels, logits) if isinstance(logits, Tensor) else logits
        )
        buffer = kernels.support_statistics(
            kept.pattern, kept.values, support_of(call), call.targets
        )
        if call.ids is not None:
            ids = call.ids.contiguous()
            kernels.gather_sparse_ids(kept.pattern, kept.values, ids, call.targets, buffer)
        return buffer, None

    def merge(
        self, call: Call, kernels: Kernels, logits: Tensor, buffer: Tensor, kept: Any
    ) -> Outputs:
        outputs = super().merge(call, kernels, logits, buffer, kept)
        kernels.check_support(buffer, call.targets, call.reporting())
        self.check(call, kernels, buffer)
        return outputs

    def gradient(
        self,
        call: Call,
        kernels: Kernels,
        logits: Tensor,
        out: Tensor,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        grad = SparseMatrix.gathered(call, kernels, logits).differentiated(call, saved, upstream)
        kernels.scatter_values(grad.pattern, grad.values, out.zero_())


class IdsOverSupport(OverSupport, SeveralIds):
    """The softmax is over each token's set and all its ids."""

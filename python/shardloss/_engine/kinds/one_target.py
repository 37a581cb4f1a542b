"""The cross-entropy and the token statistics, which the other kinds extend."""

from torch import Tensor

from shardloss._backends import Kernels
from shardloss._contract.plan import Merged, Upstream, new_merged
from shardloss._engine.call import Call


class OneTarget:
    """`logits` and `out` are as the kernels take them."""

    def statistics(
        self, call: Call, kernels: Kernels, logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The buffer, and anything that this rank keeps for `finish`."""
        return kernels.statistics(logits, call.tokens), None

    def finish(
        self,
        call: Call,
        kernels: Kernels,
        logits: Tensor,
        buffer: Tensor,
        merged: Merged,
        kept: Tensor | None,
    ) -> Merged:
        """From the summed buffer and the merge's results, once the checks have passed."""
        return merged

    def gradient(
        self,
        call: Call,
        kernels: Kernels,
        logits: Tensor,
        out: Tensor,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        kernels.gradient(logits, out, call.tokens, saved, upstream)

    def fake(self, call: Call, like: Tensor) -> Merged:
        """Empty results for a tracer, with the dtype of `like`."""
        return new_merged(like, call.tokens.target, call.options, call.options.reduction != "none")

"""The cross-entropy and the token statistics, which the other kinds extend."""

from collections.abc import Callable

from torch import Tensor

from shardloss._backends import Kernels
from shardloss._contract.fields import FAULTS
from shardloss._contract.plan import Merged, Upstream, new_merged
from shardloss._engine.call import Call, fail


class OneTarget:
    """`logits` and `out` are as the kernels take them."""

    def statistics(
        self, call: Call, kernels: Kernels, logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The buffer, and anything that this rank keeps for `finish`."""
        return kernels.statistics(logits, call.tokens), None

    def merge(self, call: Call, kernels: Kernels, buffer: Tensor) -> Merged:
        return kernels.merge(buffer, call.tokens, call.reporting())

    def checked_merge(
        self, call: Call, kernels: Kernels, buffer: Tensor, position: Callable[[int], int] = int
    ) -> Merged:
        """Merges the summed buffer, or raises what every rank of the group can see in it."""
        if not kernels.plan.refusal:
            merged = self.merge(call, kernels, buffer)
            if kernels.asserts or not buffer[FAULTS].item():
                return merged
        fail(buffer, kernels.plan, call, position)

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
        return new_merged(like, call.tokens.target, call.options)

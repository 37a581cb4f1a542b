"""Log-probabilities of K ids per token.

The row kernels see the first id as the target. The logits of all ids ride in the records' tails,
and their columns of the gradient are written after the rest of the row.
"""

from torch import Tensor

from shardloss._backends import Kernels
from shardloss._backends.reference_ids import first_ids as traceable_first_ids
from shardloss._contract.fields import SAVED
from shardloss._contract.plan import Merged, Upstream, new_id_results
from shardloss._engine.call import Call, backend_for
from shardloss._engine.kinds.one_target import OneTarget
from shardloss._engine.ops import is_traced


def first_ids(ids: Tensor, ignore_index: int, like: Tensor) -> Tensor:
    """Each token's target, for logits or hidden states `like`."""
    find = traceable_first_ids if is_traced(ids) else backend_for(like).first_ids
    target: Tensor = find(ids, ignore_index)
    return target


def _ids(call: Call) -> Tensor:
    assert call.others.ids is not None
    return call.others.ids.contiguous()


class SeveralIds(OneTarget):
    def statistics(
        self, call: Call, kernels: Kernels, logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        buffer = kernels.statistics(logits, call.tokens)
        kernels.gather_ids(logits, _ids(call), call.tokens, buffer)
        return buffer, None

    def merge(self, call: Call, kernels: Kernels, buffer: Tensor) -> Merged:
        merged = super().merge(call, kernels, buffer)
        value, saved = kernels.merge_ids(buffer, _ids(call), call.tokens, merged, call.reporting())
        return merged._replace(value=value, saved=saved)

    def gradient(
        self,
        call: Call,
        kernels: Kernels,
        logits: Tensor,
        out: Tensor,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        ids, tokens = _ids(call), call.tokens
        if upstream.value is None:
            kernels.gradient(logits, out, tokens, saved[:, : SAVED.size].contiguous(), upstream)
            return
        of_rows, rest = kernels.split_upstream(ids, tokens, saved, upstream)
        kernels.gradient(logits, out, tokens, of_rows, rest)
        kernels.scatter_ids(out, ids, tokens, saved, upstream.value, rest)

    def fake(self, call: Call, like: Tensor) -> Merged:
        value, saved = new_id_results(like, _ids(call))
        return super().fake(call, like)._replace(value=value, saved=saved)

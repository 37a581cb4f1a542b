"""The k most probable classes.

They lie in the k blocks with the largest maxima, which the statistics kernel writes as it reads.
Only those blocks are read again. Each rank then sends its own k best.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._backends.reference_rows import pieces
from shardloss._contract import faults
from shardloss._contract.fields import NO_CLASS, SAVED
from shardloss._contract.plan import BLOCK, Merged, Plan
from shardloss._engine.call import Call
from shardloss._engine.kinds.one_target import OneTarget

# Candidates that are looked at together. Each takes some 20 bytes of temporaries.
_AT_ONCE_ON_CPU, _AT_ONCE_ON_GPU = 1 << 18, 1 << 23


def _largest(values: Tensor, k: int) -> Tensor:
    """The places of each row's k largest, in order of place. A tie goes to the earlier."""
    values = values.nan_to_num(torch.inf, torch.inf, -torch.inf)
    least = values.topk(k, sorted=False).values.amin(1, keepdim=True)
    above, level = values > least, values == least
    room = k - above.sum(1, keepdim=True, dtype=torch.int32)
    chosen = above | (level & (level.cumsum(1, dtype=torch.int32) <= room))
    ordinals = torch.arange(1, k + 1, dtype=torch.int32, device=values.device)
    return torch.searchsorted(chosen.cumsum(1, dtype=torch.int32), ordinals.repeat(len(values), 1))


def _own_best(logits: Tensor, maxima: Tensor, plan: Plan, k: int) -> tuple[Tensor, Tensor]:
    """From `[outer, inner, width]`, the largest logits and their columns."""
    rows, device = logits.shape[0] * logits.shape[1], logits.device
    if not plan.blocks:
        columns = _largest(x := logits[..., : plan.live].reshape(rows, plan.live), k)
        return x.gather(1, columns), columns
    blocks, whole = _largest(maxima, k), plan.blocks * BLOCK
    index = blocks.view(*logits.shape[:2], k, 1).expand(-1, -1, -1, BLOCK)
    x = logits[..., :whole].unflatten(-1, (plan.blocks, BLOCK)).gather(2, index).view(rows, -1)
    # The ragged end has no maximum, so it is always a candidate: block k.
    x = torch.cat([x, logits[..., whole : plan.live].reshape(rows, plan.live - whole)], 1)
    blocks = torch.cat([blocks, torch.full((rows, 1), plan.blocks, device=device)], 1)
    places = _largest(x, k)
    return x.gather(1, places), blocks.gather(1, places // BLOCK) * BLOCK + places % BLOCK


class Top(OneTarget):
    def statistics(
        self, call: Call, kernels: Kernels, logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        plan, rows = kernels.plan, call.tokens.target.numel()
        both, size = kernels.statistics(logits, call.tokens), plan.buffer_size(rows)
        return both[:size], both[size:].view(rows, plan.blocks)

    def finish(
        self,
        call: Call,
        kernels: Kernels,
        logits: Tensor,
        buffer: Tensor,
        merged: Merged,
        kept: Tensor | None,
    ) -> Merged:
        plan, k, saved = kernels.plan, call.options.k, merged.saved
        assert k is not None and kept is not None
        best = saved.new_full((len(saved), 2, k), NO_CLASS)  # logits, and ids
        best.select(1, 0).fill_(-torch.inf)
        if (own := min(k, plan.live)) and len(saved):
            candidates = plan.blocks + (k + 1) * BLOCK if plan.blocks else plan.live
            at_once = _AT_ONCE_ON_CPU if logits.is_cpu else _AT_ONCE_ON_GPU
            for rows, part in pieces(logits, at_once // candidates):
                x, columns = _own_best(part, kept[rows], plan, own)
                best[rows, 0, :own], best[rows, 1, :own] = x, columns + plan.start
        if plan.world > 1:
            parts = [torch.empty_like(best) for _ in range(plan.world)]
            dist.all_gather(parts, best, group=call.group)
            best = torch.cat(parts, 2)
            best = best.gather(2, best[:, 1:].argsort(dim=2, stable=True).expand_as(best))
        x, order = best[:, 0].sort(dim=1, descending=True, stable=True)
        v = torch.tanh(x[:, :k] * plan.squash) if plan.squash else x[:, :k]
        gain = faults.gains(call.tokens, plan, saved.dtype)[:, None]
        logprobs = gain * (v - saved[:, SAVED.peak, None]) - saved[:, SAVED.total, None].log()
        shape, ids = (*merged.value.shape, k), best[:, 1].gather(1, order[:, :k])
        return Merged(
            logprobs.view(shape).clamp(max=0), None, None, ids.view(shape).long(), saved, None
        )

    def fake(self, call: Call, like: Tensor) -> Merged:
        target, merged = call.tokens.target, super().fake(call, like)
        shape = (*target.shape, call.options.k or 0)
        return merged._replace(value=like.new_empty(shape), argmax=target.new_empty(shape))

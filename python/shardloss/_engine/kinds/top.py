"""The k most probable classes: each rank selects its own k best, and all ranks merge those."""

import torch.distributed as dist
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._backends.reference_top import select_by_sorting
from shardloss._contract.plan import LARGEST_K_FOR_KERNELS, Merged, new_top
from shardloss._engine.call import Call
from shardloss._engine.kinds.one_target import OneTarget


class Top(OneTarget):
    def statistics(
        self, call: Call, kernels: Kernels, logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        both = kernels.statistics(logits, call.tokens)
        size = kernels.plan.buffer_size(call.tokens.target.numel())
        return both[:size], both[size:]

    def finish(
        self,
        call: Call,
        kernels: Kernels,
        logits: Tensor,
        buffer: Tensor,
        merged: Merged,
        kept: Tensor | None,
    ) -> Merged:
        assert kept is not None
        if (call.options.k or 0) <= LARGEST_K_FOR_KERNELS:
            candidates = own = kernels.select(logits, call.tokens, kept)
        else:
            candidates = own = select_by_sorting(kernels.plan, logits, call.tokens)
        if (world := kernels.plan.world) > 1:
            candidates = own.new_empty((world * len(own), *own.shape[1:]))
            dist.all_gather_into_tensor(candidates, own, group=call.group)
        logprobs, ids = kernels.merge_top(candidates, call.tokens, merged.saved)
        return merged._replace(value=logprobs, argmax=ids)

    def fake(self, call: Call, like: Tensor) -> Merged:
        logprobs, ids = new_top(like, call.tokens.target, call.options.k or 0)
        return super().fake(call, like)._replace(value=logprobs, argmax=ids)

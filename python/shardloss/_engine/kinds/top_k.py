"""The k most probable classes: each rank selects its own k best, and all ranks merge those."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._backends.reference.top import select_by_sorting
from shardloss._contract import results
from shardloss._contract.plan import LARGEST_K_FOR_KERNELS
from shardloss._contract.tensors import Outputs, new_top
from shardloss._engine.call import Call
from shardloss._engine.kinds.cross_entropy import CrossEntropy


class TopK(CrossEntropy):
    Results = results.TopLogprobs
    constants = ("logprobs",)

    def statistics(self, call: Call, kernels: Kernels, logits: Tensor) -> tuple[Tensor, Any]:
        """This rank keeps the maxima of its blocks of classes."""
        both = kernels.statistics(logits, call.targets)
        size = kernels.plan.buffer_size(call.targets.target.numel())
        return both[:size], both[size:]

    def merge(
        self, call: Call, kernels: Kernels, logits: Tensor, buffer: Tensor, kept: Any
    ) -> Outputs:
        saved = self._merge_rows(call, kernels, buffer).saved
        if call.options.top_k.k <= LARGEST_K_FOR_KERNELS:
            candidates = own = kernels.select(logits, call.targets, kept)
        else:
            candidates = own = select_by_sorting(kernels.plan, logits, call.targets)
        if (world := kernels.plan.world) > 1:
            candidates = own.new_empty((world * len(own), *own.shape[1:]))
            dist.all_gather_into_tensor(candidates, own, group=call.group)
        return Outputs(
            self.Results(*kernels.merge_top(candidates, call.targets, saved)), saved, None
        )

    def fake(self, call: Call, like: Tensor) -> Outputs:
        top = new_top(like, call.targets.target, call.options.top_k.k)
        return super().fake(call, like)._replace(results=top)

"""A divergence from a teacher's logits, beside the cross-entropy."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._contract import results
from shardloss._contract.fields import PAIR_TOTALS
from shardloss._contract.tensors import Outputs, Upstream, new_distilled
from shardloss._engine.call import Call
from shardloss._engine.kinds.cross_entropy import CrossEntropy, per_row


def _teacher(call: Call, logits: Tensor) -> Tensor:
    assert call.teacher is not None
    return call.teacher.reshape(*logits.shape[:-1], call.teacher.shape[-1])


class Distillation(CrossEntropy):
    Results = results.Distillation
    constants = ("divergence", "cross_entropy")
    totals = PAIR_TOTALS

    def statistics(self, call: Call, kernels: Kernels, logits: Tensor) -> tuple[Tensor, Any]:
        return kernels.pair_statistics(logits, _teacher(call, logits), call.targets), None

    def merge(
        self, call: Call, kernels: Kernels, logits: Tensor, buffer: Tensor, kept: Any
    ) -> Outputs:
        hard, targets, sums = self._merge_rows(call, kernels, buffer), call.targets, None
        if kernels.plan.reads_twice:
            normalisers = kernels.pair_merge(buffer, targets, hard, None, "none").saved
            sums = kernels.pair_sums(logits, _teacher(call, logits), targets, normalisers)
            if kernels.plan.world > 1:
                dist.all_reduce(sums, group=call.group)
        return kernels.pair_merge(buffer, targets, hard, sums, call.options.reduction)

    def upstream(self, grads: Sequence[Tensor | None], totals: Tensor | None) -> Upstream:
        loss, _, _ = grads
        return Upstream(per_row(loss), None, None, totals)

    def gradient(
        self,
        call: Call,
        kernels: Kernels,
        logits: Tensor,
        out: Tensor,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        kernels.pair_gradient(logits, _teacher(call, logits), out, call.targets, saved, upstream)

    def fake(self, call: Call, like: Tensor) -> Outputs:
        options = call.options
        hard = options.distillation.cross_entropy
        return new_distilled(like, call.targets.target, options.reduction, hard)

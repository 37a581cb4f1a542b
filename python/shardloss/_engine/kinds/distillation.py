"""A divergence from a teacher's logits, beside the cross-entropy."""

import torch.distributed as dist
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._contract.plan import Merged, Upstream, new_distilled
from shardloss._engine.call import Call
from shardloss._engine.kinds.one_target import OneTarget


def _teacher(call: Call, logits: Tensor) -> Tensor:
    teacher = call.others.teacher
    assert teacher is not None
    return teacher.reshape(*logits.shape[:-1], teacher.shape[-1])


class Distillation(OneTarget):
    def statistics(
        self, call: Call, kernels: Kernels, logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        return kernels.pair_statistics(logits, _teacher(call, logits), call.tokens), None

    def finish(
        self,
        call: Call,
        kernels: Kernels,
        logits: Tensor,
        buffer: Tensor,
        merged: Merged,
        kept: Tensor | None,
    ) -> Merged:
        tokens, mixture = call.tokens, None
        if 0 < kernels.plan.soft.beta < 1:
            normalisers = kernels.pair_merge(buffer, tokens, merged, None, "none").saved
            mixture = kernels.mixture(logits, _teacher(call, logits), tokens, normalisers)
            if kernels.plan.world > 1:
                dist.all_reduce(mixture, group=call.group)
        return kernels.pair_merge(buffer, tokens, merged, mixture, call.options.reduction)

    def gradient(
        self,
        call: Call,
        kernels: Kernels,
        logits: Tensor,
        out: Tensor,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        kernels.pair_gradient(logits, _teacher(call, logits), out, call.tokens, saved, upstream)

    def fake(self, call: Call, like: Tensor) -> Merged:
        options = call.options
        return new_distilled(like, call.tokens.target, options.reduction, options.cross_entropy)

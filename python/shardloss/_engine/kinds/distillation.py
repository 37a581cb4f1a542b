"""A divergence from a teacher's logits, beside the cross-entropy."""

import torch.distributed as dist
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._contract.fields import PAIR_SAVED, PAIR_TOTALS
from shardloss._contract.plan import Merged, Upstream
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
        terms, saved = kernels.pair_merge(buffer, call.tokens, merged, None)
        if 0 < kernels.plan.soft.beta < 1:
            mixture = kernels.mixture(logits, _teacher(call, logits), call.tokens, saved)
            if kernels.plan.world > 1:
                dist.all_reduce(mixture, group=call.group)
            terms, saved = kernels.pair_merge(buffer, call.tokens, merged, mixture)
        if call.options.reduction != "none":
            return Merged(merged.value, None, None, None, saved, terms.sum(1))
        loss, divergence = (
            terms[at].view(merged.value.shape).clone()
            for at in (PAIR_TOTALS.loss, PAIR_TOTALS.divergence)
        )
        hard = merged.value if call.options.cross_entropy else None
        return Merged(loss, None, None, None, saved, None, divergence, hard)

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
        merged = super().fake(call, like)
        shape = merged.value.shape
        return merged._replace(
            saved=like.new_empty((call.tokens.target.numel(), PAIR_SAVED.size)),
            totals=None if merged.totals is None else like.new_empty(PAIR_TOTALS.size),
            divergence=like.new_empty(shape),
            cross_entropy=like.new_empty(shape) if call.options.cross_entropy else None,
        )

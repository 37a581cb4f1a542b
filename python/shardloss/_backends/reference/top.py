"""The kernels for the k most probable classes, in plain PyTorch."""

import torch
from torch import Tensor

from shardloss._backends.reference.rows import Rows, pieces
from shardloss._buffer.fields import NO_CLASS
from shardloss._buffer.plan import Plan
from shardloss._buffer.tensors import Targets


def _descending(x: Tensor) -> Tensor:
    """The places in each row, from the largest value on. A tie goes to the earlier."""
    return x.nan_to_num(torch.inf, torch.inf, -torch.inf).argsort(
        dim=1, descending=True, stable=True
    )


def select_by_sorting(plan: Plan, logits: Tensor, targets: Targets) -> Tensor:
    k, dtype = plan.options.k, torch.promote_types(logits.dtype, torch.float32)
    best = logits.new_full((targets.target.numel(), k, 2), NO_CLASS, dtype=dtype)
    best[..., 0].fill_(-torch.inf)
    if own := min(k, plan.valid_width):
        for some, block in pieces(logits[..., : plan.valid_width]):
            x = block.flatten(0, 1)
            columns = _descending(x)[:, :own]
            best[some, :own, 0], best[some, :own, 1] = x.gather(1, columns), columns + plan.start
    return best


class TopKernels(Rows):
    def select(self, logits: Tensor, targets: Targets, maxima: Tensor) -> Tensor:
        return select_by_sorting(self.plan, logits, targets)

    def merge_top(
        self, candidates: Tensor, targets: Targets, saved: Tensor
    ) -> tuple[Tensor, Tensor]:
        plan, k = self.plan, candidates.shape[1]
        by_row = candidates.view(plan.world, len(saved), k, 2).transpose(0, 1).flatten(1, 2)
        ids, by_id = by_row[..., 1].sort(dim=1)
        x = by_row[..., 0].gather(1, by_id)
        best = _descending(x)[:, :k]
        x, ids, shape = x.gather(1, best), ids.gather(1, best), (*targets.target.shape, k)
        logprobs = self._logprobs(
            torch.tanh(x * plan.tanh_scale) if plan.tanh_scale else x, targets, saved
        )
        return logprobs.view(shape).clone(), ids.view(shape).long()

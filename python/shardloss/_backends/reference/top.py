"""The kernels for the k most probable classes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from shardloss._backends.reference.blocks import runs_of_rows
from shardloss._backends.reference.rows import RowKernels
from shardloss._buffer.fields import NO_CLASS
from shardloss._buffer.tensors import Targets


def _best(x: Tensor, ids: Tensor, k: int) -> Tensor:
    """Return the places of each row's k largest, in order. NaN wins, and then the lower id."""
    x = x.nan_to_num(math.inf, math.inf, -math.inf)
    if x.dtype == torch.float64:
        order = torch.searchsorted(x.sort().values, x)
    else:  # as integers, the bits of positive floats are in order
        order = x.abs().view(torch.int32).mul_(x.sign().int()).long()
    return order.mul_(NO_CLASS + 1).sub_(ids).topk(k).indices


class TopKernels(RowKernels):
    def select(self, logits: Tensor, targets: Targets, maxima: Tensor) -> Tensor:
        """Return this shard's k largest logits and their ids, in order, as `[rows, k, 2]`.

        A narrower shard ends with pairs of -inf and `NO_CLASS`. The k largest lie in the k blocks
        with the largest `maxima`, or after the last whole block, so only those columns are ranked.
        """
        plan = self.plan
        shape = targets.target.numel(), plan.options.k, 2
        best = logits.new_full(shape, NO_CLASS, dtype=self.wide)
        best[..., 0].fill_(-math.inf)
        k = min(plan.options.k, plan.valid_width)
        columns = torch.arange(plan.valid_width, device=logits.device)
        for rows, run in runs_of_rows(logits, plan):
            block = plan.block if len(maxima) else math.isqrt(plan.valid_width // k)
            whole = plan.valid_width // block
            if len(maxima):
                of_blocks = maxima.view(-1, plan.blocks)[rows, :whole]
            else:
                of_blocks = F.max_pool1d(run.to(self.wide), block).flatten(0, 1)
            wanted = _best(of_blocks, columns[:whole], k)[..., None] * block + columns[:block]
            wanted = torch.cat(
                [wanted.flatten(1), columns[whole * block :].expand(len(wanted), -1)], 1
            )
            x = run.gather(2, wanted.unflatten(0, run.shape[:2])).flatten(0, 1).to(self.wide)
            places = _best(x, wanted, k)
            best[rows, :k, 0] = x.gather(1, places)
            best[rows, :k, 1] = wanted.gather(1, places) + plan.start
        return best

    def merge_top(
        self, candidates: Tensor, targets: Targets, saved: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities and ids of the best `[world * rows, k, 2]` candidates."""
        plan = self.plan
        x, ids = torch.cat(candidates.tensor_split(plan.world), 1).unbind(2)
        places = _best(x, ids.long(), plan.options.k)
        logprobs = self._logprobs(self._capped(x.gather(1, places), targets), targets, saved)
        shape = *targets.target.shape, plan.options.k
        return logprobs.view(shape).clone(), ids.gather(1, places).view(shape).long()

"""What the reference kernels share: walking rows in pieces, as float32."""

from collections.abc import Iterator

import torch
from torch import Tensor

from shardloss._buffer.fields import NOTES, PROJECTIONS, SAVED, TOTALS
from shardloss._buffer.plan import Plan
from shardloss._buffer.tensors import Targets, Upstream
from shardloss._checks import faults, ledger
from shardloss._checks.buffer import hashed, scales
from shardloss._checks.ledger import Ledger

BLOCK_ELEMENTS = 1 << 21  # bounds the float32 temporaries


def pieces(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields runs of rows, each with a view of them in three dimensions."""
    first, step = 0, max(1, BLOCK_ELEMENTS // max(logits.shape[-1], 1))
    grid = logits if logits.dim() == 3 else logits[None]
    for slab in grid.split(max(1, step // max(grid.shape[1], 1))):
        for block in slab.split(step, dim=1):
            count = block.shape[0] * block.shape[1]
            yield slice(first, first + count), block
            first += count


def packed(offsets: tuple[int, ...], **columns: Tensor) -> Tensor:
    """The columns side by side, each at the offset of its name."""
    return torch.stack([columns[n] for n in sorted(columns, key=lambda n: getattr(offsets, n))], -1)


class Rows:
    ledger: Ledger | None = None

    def __init__(self, plan: Plan, dtype: torch.dtype, device: torch.device) -> None:
        self.plan, self.asserts = plan, device.type != "cpu"
        self.logits_dtype, self.dtype = dtype, torch.promote_types(dtype, torch.float32)
        self.lowest = torch.finfo(self.dtype).min

    def note_upstream(
        self, targets: Targets, saved: Tensor, upstream: Upstream, section: int
    ) -> None:
        assert self.ledger is not None
        plan, notes, target = self.plan, self.ledger.sections[section], targets.target.flatten()
        counted = target != plan.options.ignore_index
        # Every back end finds the same largest logit, which tells this call from others.
        top = (saved[:, SAVED.max_logit].float() + 0.0).view(torch.int32).long()
        row = torch.arange(len(target), device=target.device)
        salt = top * faults.DIGEST_FACTORS[2] + self.ledger.turn() * ledger.TURN_FACTOR
        mixed = torch.where(counted, hashed(target, row, salt), 0)
        notes[NOTES.passes] += 1
        digests = notes[ledger.DIGESTS].view(torch.int32)
        added = torch.stack([mixed.sum(), (mixed >> ledger.CALLS_SHIFT).sum()])
        digests.copy_(digests + added & ledger.CALLS_MASK)
        *grads, totals = upstream
        scale = scales(targets, plan, self.dtype)
        scale = scale if totals is None else scale / totals[TOTALS.weight]
        for index, grad in enumerate(grads):
            if grad is not None:
                grad = torch.where(counted, grad * scale, 0).float()
                bits = torch.arange(PROJECTIONS, device=row.device) + (16 + index * PROJECTIONS)
                signs = 1 - 2 * (mixed[:, None] >> bits & 1)
                notes[NOTES.squares] += grad.square().sum()
                notes[NOTES.projections :] += (grad[:, None] * signs).sum(0)

    def _values(self, block: Tensor, tanh_scale: float) -> tuple[Tensor, Tensor]:
        """The valid columns as `x` and as `v`."""
        x = block[..., : self.plan.valid_width].flatten(0, 1).to(self.dtype)
        return x, torch.tanh(x * tanh_scale) if tanh_scale else x

    def _logprobs(self, v: Tensor, targets: Targets, saved: Tensor) -> Tensor:
        """Of some classes of each row."""
        scale = scales(targets, self.plan, self.dtype)[:, None]
        logprobs = (
            scale * (v - saved[:, SAVED.max_logit, None]) - saved[:, SAVED.sum_exp, None].log()
        )
        return logprobs.clamp(max=0)

    def _class_weights(self, targets: Targets, like: Tensor) -> Tensor:
        if targets.weight is None:
            return like.new_ones(self.plan.valid_width)
        return targets.weight[self.plan.start : self.plan.start + self.plan.valid_width]

    def _is_target(self, target: Tensor) -> Tensor:
        """From `[rows, 1]` to `[rows, valid_width]`."""
        return torch.arange(self.plan.valid_width, device=target.device) == target - self.plan.start

    def _gradient(
        self,
        v: Tensor,
        is_target: Tensor,
        rows: slice | Tensor,
        targets: Targets,
        saved: Tensor,
        upstream: Upstream,
    ) -> Tensor:
        """Of some logits of each of the `rows`."""
        plan, options = self.plan, self.plan.options
        scale = scales(targets, plan, self.dtype)[rows, None]
        of_value, of_logsumexp, of_entropy = (
            torch.zeros_like(scale)
            if grad is None
            else grad.reshape(-1, 1).expand(len(saved), 1)[rows]
            for grad in (upstream.value, upstream.logsumexp, upstream.entropy)
        )
        if upstream.totals is not None:
            of_value = of_value / upstream.totals[TOTALS.weight]
        kept = saved[rows].split(1, dim=1)
        shifted = (v - kept[SAVED.max_logit]) * scale
        factor = torch.where(is_target, 0, of_value * kept[SAVED.on_softmax]) + of_logsumexp
        if upstream.entropy is not None:
            # Below the clamp the probability is 0, and 0 * -inf must not become NaN.
            factor = factor - of_entropy * (shifted.clamp(min=-1e3) + kept[SAVED.excess])
        grad = shifted.exp() * (factor / kept[SAVED.sum_exp])
        if options.label_smoothing:
            share = options.label_smoothing / plan.classes
            grad -= of_value * share * self._class_weights(targets, grad)
        grad += torch.where(is_target, of_value * kept[SAVED.at_target], 0)
        grad *= scale * plan.tanh_scale * (1 - v * v) if plan.tanh_scale else scale
        return grad.masked_fill_(targets.target.view(-1, 1)[rows] == options.ignore_index, 0)

"""What the reference kernels share: walking rows in pieces, as float32."""

from collections.abc import Iterator

import torch
from torch import Tensor

from shardloss._contract import faults
from shardloss._contract.fields import SAVED
from shardloss._contract.plan import Plan
from shardloss._contract.tensors import Targets

_BLOCK_ELEMENTS = 1 << 21  # bounds the float32 temporaries


def pieces(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields runs of rows, each with a view of them in three dimensions."""
    first, step = 0, max(1, _BLOCK_ELEMENTS // max(logits.shape[-1], 1))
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
    def __init__(self, plan: Plan, dtype: torch.dtype, device: torch.device) -> None:
        self.plan, self.asserts = plan, device.type != "cpu"
        self.dtype = torch.promote_types(dtype, torch.float32)
        self.lowest = torch.finfo(self.dtype).min

    def _values(self, block: Tensor, tanh_scale: float) -> tuple[Tensor, Tensor]:
        """The valid columns as `x` and as `v`."""
        x = block[..., : self.plan.valid_width].flatten(0, 1).to(self.dtype)
        return x, torch.tanh(x * tanh_scale) if tanh_scale else x

    def _logprobs(self, v: Tensor, targets: Targets, saved: Tensor) -> Tensor:
        """Of some classes of each row."""
        scale = faults.scales(targets, self.plan, self.dtype)[:, None]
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

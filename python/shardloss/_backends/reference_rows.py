"""What the reference kernels share: walking rows in pieces, as float32."""

from collections.abc import Iterator

import torch
from torch import Tensor

from shardloss._contract import faults
from shardloss._contract.fields import SAVED
from shardloss._contract.plan import Plan, Tokens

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

    def _values(self, block: Tensor, squash: float) -> tuple[Tensor, Tensor]:
        """The live columns as `x` and as `v`."""
        x = block[..., : self.plan.live].flatten(0, 1).to(self.dtype)
        return x, torch.tanh(x * squash) if squash else x

    def _logprobs(self, v: Tensor, tokens: Tokens, saved: Tensor) -> Tensor:
        """Of some classes of each row."""
        gain = faults.gains(tokens, self.plan, self.dtype)[:, None]
        logprobs = gain * (v - saved[:, SAVED.peak, None]) - saved[:, SAVED.total, None].log()
        return logprobs.clamp(max=0)

    def _class_weights(self, tokens: Tokens, like: Tensor) -> Tensor:
        if tokens.weight is None:
            return like.new_ones(self.plan.live)
        return tokens.weight[self.plan.start : self.plan.start + self.plan.live]

    def _is_target(self, target: Tensor) -> Tensor:
        """From `[rows, 1]` to `[rows, live]`."""
        return torch.arange(self.plan.live, device=target.device) == target - self.plan.start

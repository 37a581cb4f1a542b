"""How ranks find out that their backward passes differed, with no collective and no wait.

Each pass adds a digest of its call and of its upstream gradient to a few floats on the device. The
group's next call moves those into its header, where the ranks compare them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._contract.fields import NOTES

CALLS_MASK = 2**23 - 1
TURN_FACTOR = 0x3C6EF372
SPREAD = 0.02  # of the gradient's norm: it passes gradients that were rounded to bfloat16
SMALLEST_NORM = 1e-15  # below it, squares underflow
OTHER_CALLS = (
    "shardloss: since their last call, the ranks of the group have run the backward passes of "
    "different calls, or in different orders. Those gradients are wrong"
)
OTHER_UPSTREAM = (
    "shardloss: in the last backward pass, the ranks of the group sent different gradients into "
    "the results, so its gradients are wrong. Every rank must compute the same loss from all "
    "tokens' results, with the same weights and divisor"
)


class Ledger:
    """The `Notes` of one group on one stream, whose kernels run in order."""

    def __init__(self, notes: Tensor) -> None:
        self.notes = notes
        self.task: Any = None
        self.turns = 0  # calls of `backward()` since the notes were last sent

    def take(self) -> Tensor:
        """Return the notes, which the caller is to send and to zero."""
        self.turns = 0
        return self.notes

    def turn(self) -> int:
        """Return this pass's place in the order. Those of one `backward()` may come in any."""
        if (task := _torch_private.graph_task()) != self.task or not self.turns:
            self.task, self.turns = task, self.turns + 1
        return self.turns


def findings(notes: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Judge each rank's notes. A rank with fewer passes has left out some that train nothing."""
    among = (notes[:, NOTES.passes] == notes[:, NOTES.passes].max())[:, None]
    norm = notes[:, NOTES.squares, None].clamp(min=0).sqrt()
    values = torch.cat(
        [notes[:, NOTES.calls : NOTES.projections], norm, notes[:, NOTES.projections :]], 1
    )
    most, least = values.where(among, -torch.inf).amax(0), values.where(among, torch.inf).amin(0)
    yield OTHER_CALLS, most[0] != least[0]
    slack = SPREAD * torch.maximum(most[2], torch.maximum(most, -least))
    usable = (least[1] >= 0) & (most[2] > SMALLEST_NORM)
    yield OTHER_UPSTREAM, usable & (most - least > slack)[2:].any()

"""How ranks find out that their backward passes differed, with no collective and no wait.

Each pass adds digests of its call and of its upstream gradient to a few numbers on the device. The
group's next call on that stream moves those notes into its header, where the ranks compare them.
"""

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._buffer.fields import NOTES

DIGESTS = slice(NOTES.calls, NOTES.squares)
CALLS_MASK = 2**23 - 1
CALLS_SHIFT = 9  # between the bits of the two digests of the calls
TURN_FACTOR = 0x3C6EF372
_WINDOW = 64  # calls


class Ledger:
    """The `Notes` of one group on one stream, whose kernels run in order."""

    def __init__(self, notes: Tensor) -> None:
        self.notes = notes  # [SECTIONS, NOTES.size]
        self.sections = notes.unbind()
        # Ranks may use other streams or freeze other shards, and then rightly note other calls.
        # This digest of the calls that could have left the notes tells which ranks are alike.
        self.scope = 0
        self._trained = 0  # a bit for each of the group's last calls: it needs a gradient here
        self._last_call = 0
        self._task = -1
        self._turns = 0  # calls of `backward()` since the notes were last sent

    def open_call(self, number: int, trains: bool) -> None:
        """Precede the statistics of the group's call of this `number`, which send the notes."""
        age = number - self._last_call
        if age > 1:  # another rank's stream may hold an earlier call's notes, of equal values
            self.notes.view(torch.int32)[:, DIGESTS].add_(age & CALLS_MASK)
        self.scope = hash((self._trained, age)) & CALLS_MASK
        self._trained = (self._trained << min(age, _WINDOW) | trains) % 2**_WINDOW
        self._last_call = number
        self._turns = 0

    def turn(self) -> int:
        """Return a number for this pass's place in the order. A `backward()`'s passes share it."""
        if (task := _torch_private.graph_task()) != self._task or not self._turns:
            self._task = task
            self._turns += 1
        # Ranks that train different calls on equal values differ in the newest that they train.
        return hash((self._turns, self._trained & -self._trained)) & CALLS_MASK

    def send(self, place: Tensor) -> None:
        """Move the notes to their `place` in this rank's entry, as the kernels do."""
        sent = place.view_as(self.notes).copy_(self.notes)
        sent[:, NOTES.passes] += (sent[:, NOTES.passes] > 0) * self.scope
        sent[:, DIGESTS] = self.notes.view(torch.int32)[:, DIGESTS] & CALLS_MASK
        sent[:, NOTES.squares :].masked_fill_(~sent[:, NOTES.squares, None].isfinite(), -1)
        self.notes.zero_()

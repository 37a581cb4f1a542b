"""With `data_parallel`, how the ranks compare their calls, and how one's error reaches the others.

Every forward and backward pass opens with one all-gather of the same size, so ranks meet even if
one has skipped a pass. A rank that fails before it, on whichever line, sends its error's text.
"""

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss._buffer.fields import ENTRY
from shardloss._buffer.plan import Plan
from shardloss._buffer.tensors import to_device
from shardloss._checks import judge
from shardloss._checks.facts import Facts, encode
from shardloss._checks.history import history_of, is_capturing

_SIZE = ENTRY.notes + 13  # an entry without its notes, a ticket, and the caller's numbers
_REFUSED = -1  # in place of the shard's first class
_TEXT = struct.Struct(f"<{_SIZE - 1}d")  # of an error, after `_REFUSED`
OfRank = TypeVar("OfRank")
_tickets = itertools.count()


def refuse_capture(device: torch.device, cause: str, advice: str) -> None:
    if is_capturing(device):
        raise RuntimeError(
            f"{cause} waits for the count of tokens, which a CUDA graph cannot capture. {advice}"
        )


class Agreement(AbstractContextManager["Agreement"]):
    """A context around one call. `groups` are the head's, and then any that replicate it."""

    def __init__(self, groups: Sequence[ProcessGroup], device: torch.device) -> None:
        self.groups = groups
        self.device = device
        self._has_met = False
        self._facts = Facts(data_parallel="mean")

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, Exception) and not self._has_met and self.device.type != "meta":
            text = f"{type(error).__name__}: {error}".encode()[: _TEXT.size].ljust(_TEXT.size)
            self._all_gather([_REFUSED, *_TEXT.unpack(text)])

    def _all_gather(self, numbers: Sequence[float | Tensor]) -> Tensor:
        """Return all ranks' numbers on the host, which waits once."""
        self._has_met = True
        refuse_capture(self.device, "data_parallel", "Leave the head out of the graph")
        known = [0 if isinstance(number, Tensor) else number for number in numbers]
        rows = to_device(known + [0] * (_SIZE - len(numbers)), self.device, torch.float64)
        for place, number in enumerate(numbers):
            if isinstance(number, Tensor):
                rows[place].copy_(number)
        first = self.groups[0]
        history_of(first).compare_sizes(first, self.device, "an all-gather", self._facts)
        for group in self.groups:
            sent = rows
            rows = sent.new_empty(group.size() * len(sent))
            dist.all_gather_into_tensor(rows, sent, group=group)
        return rows.view(-1, _SIZE).cpu()

    def _meet(self, ticket: float, numbers: Sequence[float | Tensor]) -> list[list[float]]:
        """Return each rank's ticket and numbers, unless their entries do not fit together."""
        header = self._all_gather([*self._shard, *encode(self._facts), ticket, *numbers])
        rows: list[list[float]] = header.tolist()
        for index, (first, *text) in enumerate(rows):
            if first == _REFUSED:
                cause = _TEXT.pack(*text).decode(errors="ignore").rstrip()
                raise ValueError(f"{self.name(index, len(rows))} refused its arguments. {cause}")
        judge.judge_entries(header, self.groups[0].size())
        return [row[ENTRY.notes :][: 1 + len(numbers)] for row in rows]

    def open_forward(
        self, plan: Plan, facts: Facts, numbers: Sequence[float | Tensor]
    ) -> list[list[float]]:
        """Return the `numbers` of the ranks of all replicas. Raise on all if their calls differ."""
        self._shard = plan.entry[: ENTRY.facts]
        self._facts = facts._replace(parts=0)  # which follow from the tokens
        rows = self._meet(next(_tickets), numbers)
        self._ticket = self.of_own_replica(rows)[0][0]  # it names the call
        return [row[1:] for row in rows]

    def open_backward(self, numbers: Sequence[float | Tensor] = ()) -> list[list[float]]:
        """Return the `numbers` of this replica's ranks. Raise unless all are in this pass."""
        self._facts = Facts(self._facts.exact, self._facts.data_parallel, "backward()")
        rows = self._meet(self._ticket, numbers)
        world = self.groups[0].size()
        if any(row[0] != rows[index - index % world][0] for index, row in enumerate(rows)):
            raise ValueError(
                "the ranks are in the backward passes of different calls. With data_parallel, "
                "every rank must run them in the same order"
            )
        return [row[1:] for row in self.of_own_replica(rows)]

    def name(self, index: int, count: int) -> str:
        return judge.rank_name(index, self.groups[0].size(), count)

    def of_own_replica(self, rows: list[OfRank]) -> list[OfRank]:
        replica = 0
        world = self.groups[0].size()
        for group in reversed(self.groups[1:]):
            replica = replica * group.size() + group.rank()
        return rows[replica * world :][:world]

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Wrap a pass whose errors leave no collective open. The other ranks then fail too.

        A GPU asserts that, so that its host need not wait.
        """
        failures = torch.zeros((), device=self.device)

        def add_up() -> None:
            for group in self.groups:
                dist.all_reduce(failures, group=group)

        try:
            yield
        except Exception as error:
            if isinstance(error, ValueError | IndexError) or hasattr(error, "from_loss_fn"):
                failures.fill_(1)
                add_up()
            raise
        add_up()
        judge.require(failures == 0, "another rank's loss_fn or head raised an error, and names it")

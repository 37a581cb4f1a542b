"""With `data_parallel`, how the ranks compare their calls, and how one's error reaches the others.

Every call opens with one all-gather of the same size. A rank that fails before it, on whichever
line, sends its error's text in place of its numbers.
"""

import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss._contract import faults
from shardloss._engine.exchange import refuse_capture, to_device
from shardloss._engine.history import history_of

_FACTS, _NUMBERS = 18, 14
_REFUSED = -1
_TEXT = struct.Struct(f"<{_FACTS + _NUMBERS - 1}q")  # of an error, after `_REFUSED`
CALL = "the function or its reduction"  # the first fact of every kind of call


class Agreement:
    """A context around one call. `groups` are the head's, and then any that replicate it."""

    def __init__(self, groups: Sequence[ProcessGroup], device: torch.device) -> None:
        self.groups, self.device, self._has_met = groups, device, False

    def __enter__(self) -> "Agreement":
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if isinstance(error, Exception) and not self._has_met and self.device.type != "meta":
            text = f"{type(error).__name__}: {error}".encode()[: _TEXT.size].ljust(_TEXT.size)
            self._all_gather([_REFUSED, *_TEXT.unpack(text)])

    def _all_gather(self, numbers: Sequence[int | Tensor]) -> list[list[int]]:
        self._has_met, size = True, _FACTS + _NUMBERS
        refuse_capture(self.device, "data_parallel", "Leave the head out of the graph")
        known = [0 if isinstance(each, Tensor) else each for each in numbers]
        rows = to_device(known + [0] * (size - len(numbers)), self.device)
        for place, number in enumerate(numbers):
            if isinstance(number, Tensor):
                rows[place].copy_(number)
        for group in self.groups:
            history_of(group).compare_sizes(group, rows.nbytes, {"data_parallel": "given"})
            own, rows = rows, rows.new_empty(group.size() * len(rows))
            dist.all_gather_into_tensor(rows, own, group=group)
        return rows.view(-1, size).tolist()

    def _name(self, index: int) -> str:
        replica, rank = divmod(index, self.groups[0].size())
        return f"rank {rank}" + f" of replica {replica}" * (len(self.groups) > 1)

    def own_index(self) -> int:
        index = 0
        for group in reversed(self.groups):
            index = index * group.size() + group.rank()
        return index

    def all_gather_and_compare(
        self, facts: dict[str, object], numbers: Sequence[int | Tensor]
    ) -> dict[str, list[int]]:
        """Return every rank's `numbers` by its name. Raise on all unless they share the `facts`.

        The host waits once, so numbers that lie on the device should be passed as tensors.
        """
        digests = [zlib.crc32(repr(value).encode()) for value in facts.values()]
        rows = self._all_gather([*digests, *[0] * (_FACTS - len(facts)), *numbers])
        for index, (first, *text) in enumerate(rows):
            if first == _REFUSED:
                cause = _TEXT.pack(*text).decode(errors="ignore").rstrip()
                raise ValueError(f"{self._name(index)} refused its arguments. {cause}")
        for place, (name, value) in enumerate(facts.items()):
            if others := [i for i, row in enumerate(rows) if row[place] != digests[place]]:
                raise ValueError(
                    f"the ranks differ in {name}: {self._name(self.own_index())} has {value}, and "
                    f"{self._name(others[0])} does not. With data_parallel, only their tokens may "
                    "differ"
                )
        return {self._name(i): row[_FACTS : _FACTS + len(numbers)] for i, row in enumerate(rows)}

    def of_own_replica(self, rows: Sequence[list[int]]) -> Sequence[list[int]]:
        first = self.own_index() - self.groups[0].rank()
        return rows[first : first + self.groups[0].size()]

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
        faults.require(
            failures == 0, "another rank's loss_fn or head raised an error, and names it"
        )

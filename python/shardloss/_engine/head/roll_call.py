"""The collective that opens a call in which each rank has its own tokens.

The host must learn the ranks' counts anyway, so it can compare everything that shapes a collective
before the first of those starts.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

# Every kind of call sends as many, so that ranks which make different ones still meet.
_FACTS, _NUMBERS = 12, 6
_REFUSED = -1
CALL = "the function or its reduction"  # the first fact of every kind of call


def _gathered(group: ProcessGroup, device: torch.device, row: list[int]) -> list[list[int]]:
    own = torch.tensor(row + [0] * (_FACTS + _NUMBERS - len(row)), device=device)
    rows = own.new_empty(group.size() * len(own))
    dist.all_gather_into_tensor(rows, own, group=group)
    return rows.view(group.size(), -1).tolist()


@contextmanager
def refusing_together(group: ProcessGroup, device: torch.device) -> Iterator[None]:
    """Around the checks that precede `roll_call`. If they fail, the other ranks learn of it."""
    try:
        yield
    except (TypeError, ValueError, IndexError):
        _gathered(group, device, [_REFUSED])
        raise


def roll_call(
    group: ProcessGroup, device: torch.device, facts: dict[str, object], numbers: Sequence[int]
) -> list[list[int]]:
    """Every rank's `numbers`. It raises on all ranks unless they have the same `facts`."""
    digests = [zlib.crc32(repr(value).encode()) for value in facts.values()]
    rows = _gathered(group, device, [*digests, *[0] * (_FACTS - len(facts)), *numbers])
    if refused := [rank for rank, row in enumerate(rows) if row[0] == _REFUSED]:
        raise ValueError(f"rank {refused[0]} of the group refused its arguments, and says why")
    for index, (name, value) in enumerate(facts.items()):
        if others := [rank for rank, row in enumerate(rows) if row[index] != digests[index]]:
            raise ValueError(
                f"the ranks differ in {name}: rank {group.rank()} has {value}, and rank "
                f"{others[0]} does not. With data_parallel, only their tokens may differ"
            )
    return [row[_FACTS : _FACTS + len(numbers)] for row in rows]

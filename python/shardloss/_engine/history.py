"""What a process remembers of a group from call to call: its ledgers, and its first calls.

Ranks whose all-reduces differ in size cannot tell each other so inside them: gloo aborts, and NCCL
hangs or returns garbage. Such mistakes lie in the set-up, so in a group's first calls the hosts
compare their sizes through its store. That needs no device, and so also works in a graph's capture.
"""

import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss import _torch_private
from shardloss._contract.fields import NOTES
from shardloss._contract.ledger import Ledger

COMPARED_CALLS = 32  # a head's backward pass counts as one more
_STREAMS = 80  # more than PyTorch's pools of two priorities hand out


def _new_notes(device: torch.device) -> Tensor:
    """Another thread allocates them, for Inductor may have lent this one a graph's memory pool."""
    with ThreadPoolExecutor(1) as thread:
        shape = _STREAMS, NOTES.size
        notes = thread.submit(lambda: torch.empty(shape, dtype=torch.float32, device=device))
    return notes.result().zero_()


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()


def _meet(group: ProcessGroup, store: Any) -> str:
    """Return a new prefix that all ranks share. The store may hold an earlier job's keys."""
    # Groups that one call has split off can share their store's prefix.
    members = _digest(str(_torch_private.global_ranks(group)))
    keys = [f"shardloss/{members}/{rank}" for rank in range(group.size())]
    own, prefix, deadline = uuid.uuid4().hex, "", time.monotonic() + store.timeout.total_seconds()
    pause = 0.001
    while True:
        store.set(keys[group.rank()], f"{own} {prefix}")
        names, seen = zip(
            *(each.decode().split(" ") for each in store.multi_get(keys)), strict=True
        )
        if prefix and set(seen) == {prefix}:  # it covers `own`, so they have all written it since
            return f"shardloss/{prefix}"
        if time.monotonic() > deadline:
            raise RuntimeError("shardloss: not all ranks of the group made their first call")
        prefix = _digest("".join(names))
        time.sleep(pause := min(1.5 * pause, 0.2))


class History:
    """It must not keep its group alive."""

    def __init__(self, group: ProcessGroup) -> None:
        # A fake group has no other ranks to meet.
        is_real = not _torch_private.is_fake(group) and group.get_group_store() is not None
        self.calls_to_compare, self._prefix = COMPARED_CALLS * is_real, ""
        self._notes: dict[torch.device, list[Tensor]] = {}
        self._ledgers: dict[tuple[torch.device, int], Ledger] = {}

    def ledger(self, device: torch.device) -> Ledger | None:
        """Return that of the current stream. Without one, no backward pass is compared."""
        is_cuda = device.type == "cuda"
        key = device, _torch_private.current_stream(device.index) if is_cuda else 0
        if (found := self._ledgers.get(key)) is not None or device.type == "meta":
            return found
        if device not in self._notes:
            if is_cuda and torch.cuda.is_current_stream_capturing():  # which forbids allocating
                return None
            self._notes[device] = list(_new_notes(device))
        if self._notes[device]:
            found = self._ledgers[key] = Ledger(self._notes[device].pop())
        return found

    def compare_sizes(self, group: ProcessGroup, size: int, facts: dict[str, object]) -> None:
        """Raise on all ranks if their messages differ in size, and name the `facts` that differ."""
        if not self.calls_to_compare:
            return
        self.calls_to_compare -= 1
        store = group.get_group_store()
        self._prefix = self._prefix or _meet(group, store)
        keys = [f"{self._prefix}/{self.calls_to_compare}/{rank}" for rank in range(group.size())]
        store.set(keys[group.rank()], json.dumps([size, facts]))
        sizes, all_facts = zip(*map(json.loads, store.multi_get(keys)), strict=True)
        if (other := next((r for r, each in enumerate(sizes) if each != sizes[0]), None)) is None:
            return
        first, theirs = all_facts[0], all_facts[other]
        differences = "; ".join(
            f"{name} is {first[name]} on rank 0 and {theirs[name]} on rank {other}"
            for name in first
            if first[name] != theirs.get(name, first[name])
        )
        raise ValueError(
            f"the ranks of the group would send different sizes: {differences}. Make the same "
            "calls on every rank, and run their backward passes in the same order. If each rank of "
            "a head has its own batch, pass data_parallel"
        )


_histories: WeakKeyDictionary[ProcessGroup, History] = WeakKeyDictionary()


def history_of(group: ProcessGroup) -> History:
    if (found := _histories.get(group)) is None:
        found = _histories[group] = History(group)
    return found

"""What a process remembers of a group from call to call: its ledgers, and its first calls.

Ranks whose all-reduces differ in size cannot tell each other so inside them: gloo aborts, and NCCL
hangs or returns garbage. Such mistakes lie in the set-up, so in a group's first calls the hosts
compare their sizes through its store. That needs no device, and so also works in a graph's capture.
It is a courtesy: if a peer is late or the store fails, the call goes on to its collective.
"""

import json
import threading
import time
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, Store

from shardloss import _torch_private
from shardloss._buffer.fields import ENTRY, NOTES, SECTIONS
from shardloss._checks.facts import Facts, encode
from shardloss._checks.judge import disagreement
from shardloss._checks.ledger import Ledger

COMPARED_CALLS = 32  # a backward pass that communicates counts as one more
PATIENCE = 10.0  # seconds. It halves whenever a peer is late, so twice this is all a job can lose.
_GONE = "gone"
_STREAMS = 80  # more than PyTorch's pools of two priorities hand out


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _new_notes(device: torch.device) -> tuple[list[Tensor], torch.Event | None]:
    """Return zeros for each stream's ledger, and on a GPU the event that follows their zeroing."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def allocate() -> Tensor:
        if stream is not None:
            torch.cuda.set_stream(stream)
        return torch.zeros((_STREAMS, SECTIONS, NOTES.size), dtype=torch.float32, device=device)

    with ThreadPoolExecutor(1) as thread:  # Inductor may have lent this one a graph's memory pool
        notes = list(thread.submit(allocate).result())
    return notes, None if stream is None else stream.record_event()


def _exchange(store: Store, keys: list[str], rank: int, value: object, seconds: float) -> list[Any]:
    """Return every rank's value, or none if a rank is late. No call in here waits for a key.

    The store may hold an earlier job's keys, so values count once all ranks echo each one's nonce.
    """
    nonce = uuid.uuid4().hex
    echo = 0
    store.set(keys[rank], json.dumps([nonce, echo, value]))
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        if store.check(keys):
            nonces, echoes, values = zip(*map(json.loads, store.multi_get(keys)), strict=True)
            if _GONE in echoes:
                break
            if echo != (echo := zlib.crc32(repr(nonces).encode())):
                store.set(keys[rank], json.dumps([nonce, echo, value]))
                continue
            if set(echoes) == {echo}:
                return list(values)
        time.sleep(0.0005 + waited / 20)
    store.set(keys[rank], json.dumps([nonce, _GONE, value]))  # so that the late rank need not wait
    return []


class History:
    """One group's ledgers and its counts of calls. It holds no reference to the group."""

    def __init__(self, group: ProcessGroup) -> None:
        # A fake group has no other ranks to meet.
        self.calls_to_compare = 0 if _torch_private.is_fake(group) else COMPARED_CALLS
        self.infers = True  # the last call's hidden states and gradients are to be compared
        self._calls = self._captures = 0
        self._patience = PATIENCE
        self._spare: dict[torch.device, tuple[list[Tensor], torch.Event | None]] = {}
        self._ledgers: dict[tuple[torch.device, int], Ledger] = {}

    def ledger(self, device: torch.device) -> Ledger | None:
        """Return the current stream's ledger. Without one, no backward pass is compared."""
        key = device, _torch_private.current_stream(device.index) if device.type == "cuda" else 0
        if (found := self._ledgers.get(key)) is not None or device.type == "meta":
            return found
        # A capture can neither allocate nor wait for earlier work, but starts after that is done.
        if not is_capturing(device):
            if device not in self._spare:
                self._spare[device] = _new_notes(device)
            if (zeroed := self._spare[device][1]) is not None:
                zeroed.wait(torch.cuda.current_stream(device))
        if spare := self._spare.get(device, [None])[0]:
            found = self._ledgers[key] = Ledger(spare.pop())
        return found

    def open_call(
        self, device: torch.device, ledger: Ledger | None, trains: bool, exact: bool
    ) -> None:
        """Count a call. `trains` says whether it may have a backward pass on this rank."""
        if not _torch_private.in_backward():  # a checkpoint's second run is like its first
            self.infers = not exact and (not _torch_private.in_rehearsal() or is_capturing(device))
        self._calls += 1
        if ledger is not None:
            ledger.open_call(self._calls, trains)

    def compare_sizes(
        self, group: ProcessGroup, device: torch.device, size: str, facts: Facts
    ) -> None:
        """Raise on all ranks if they are about to send different sizes, and name the cause."""
        if not self.calls_to_compare or device.type == "meta":
            return
        self.calls_to_compare -= 1
        # A graph's replays are not counted, so a rank with other graphs may be at another call.
        self._captures += is_capturing(device)
        # Groups that one call has split off can share their store's prefix.
        members = zlib.crc32(repr(_torch_private.global_ranks(group)).encode())
        prefix = f"shardloss/{members}/{self.calls_to_compare}/{self._captures}"
        values = self._through_store(group, prefix, [size, [0] * ENTRY.facts + [*encode(facts)]])
        if len(sizes := {size for size, _ in values}) > 1:
            header = torch.tensor([entry for _, entry in values], dtype=torch.float64, device="cpu")
            cause = disagreement(header, group.size()) or (
                "Make the same calls on every rank, and run their backward passes in the same order"
            )
            raise ValueError(
                f"the ranks of the group would send different sizes: {', '.join(sorted(sizes))}. "
                + cause
            )

    def compare_sums(self, group: ProcessGroup, grad: Tensor) -> None:
        """Precede the sum of an input's gradient, which may be another call's on another rank."""
        size = f"the input's gradient for {grad.shape[:-1].numel()} tokens"
        self.compare_sizes(group, grad.device, size, Facts(function="backward()"))

    def _through_store(self, group: ProcessGroup, prefix: str, value: object) -> list[Any]:
        """Run the exchange in a thread, since a frozen or busy store blocks its callers."""
        keys = [f"{prefix}/{rank}" for rank in range(group.size())]
        arguments = group.get_group_store(), keys, group.rank(), value, self._patience
        answers = []

        def run() -> None:
            with suppress(Exception):
                answers.append(_exchange(*arguments))

        thread = threading.Thread(target=run, name="shardloss-store", daemon=True)
        thread.start()
        thread.join(self._patience + 1)
        if not answers:  # the store has failed, so it is left alone from now on
            self.calls_to_compare = 0
            return []
        if not answers[0]:
            self._patience /= 2
        return answers[0]


_histories: WeakKeyDictionary[ProcessGroup, History] = WeakKeyDictionary()


def history_of(group: ProcessGroup) -> History:
    if (found := _histories.get(group)) is None:
        found = _histories[group] = History(group)
    return found

"""Running a command with a time limit, and ending every process that it started. For Linux."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

_POLL_SECONDS = 0.25


class _Process(NamedTuple):
    id: int
    started: int  # in clock ticks; tells it from a later process with the same id


def _with_parents() -> Iterator[tuple[_Process, int]]:
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # it has ended meanwhile
            fields = (path / "stat").read_text().rpartition(")")[2].split()
            yield _Process(int(path.name), int(fields[19])), int(fields[1])


def _family(root: int, known: set[_Process]) -> set[_Process]:
    """Those of `root` and the `known` processes that still exist, with their descendants."""
    parents = dict(_with_parents())
    family = {each for each in parents if each in known or each.id == root}
    while True:
        ids = {each.id for each in family}
        children = {each for each, parent in parents.items() if parent in ids} - family
        if not children:
            return family
        family |= children


def _send(number: int, processes: set[_Process]) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            os.kill(process.id, number)


def run(
    command: list[str],
    is_over: Callable[[], bool],
    folder: Path,
    environment: Mapping[str, str],
    log: IO[str],
) -> int | None:
    """Return the exit status, or None if `is_over` came true first.

    torchrun gives each rank a session of its own, which no signal to a process group reaches. So
    the descendants are noted while their parents live, and are ended by their ids.
    """
    family = set[_Process]()
    process = subprocess.Popen(
        command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
    )
    try:
        while process.returncode is None and not is_over():
            family = _family(process.pid, family)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
        if process.returncode is None:
            # With PYTHONFAULTHANDLER set, each Python process prints where it was.
            _send(signal.SIGABRT, family := _family(process.pid, family))
            time.sleep(2 * _POLL_SECONDS)
        return process.returncode
    finally:
        _send(signal.SIGKILL, _family(process.pid if process.returncode is None else -1, family))
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # orphans too young to have been noted
        process.wait()

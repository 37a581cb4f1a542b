"""Who is inside `loss_parallel()`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_lock = threading.Lock()
_changes = ExitStack()

threads: list[int] = []  # once per entry
# Each returns a context that changes the whole process, from the first entry to the last exit.
on_first_entry: list[Callable[[], Any]] = []


def this_thread_inside() -> bool:
    return threading.get_ident() in threads


@contextmanager
def inside() -> Iterator[None]:
    thread = threading.get_ident()
    with _lock:
        for change in () if threads else on_first_entry:
            _changes.enter_context(change())
        threads.append(thread)
    try:
        yield
    finally:
        with _lock:
            threads.remove(thread)
            if not threads:
                _changes.close()

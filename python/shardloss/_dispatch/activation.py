"""Who is inside `loss_parallel()`."""

import threading
from collections.abc import Callable

_lock = threading.Lock()
_threads: list[int] = []  # once per entry
_undo: list[Callable[[], None]] = []

# Each changes something for the whole process at the first entry, and returns what undoes it.
on_first_entry: list[Callable[[], Callable[[], None]]] = []


def anyone_inside() -> bool:
    return bool(_threads)


def this_thread_inside() -> bool:
    return threading.get_ident() in _threads


class Inside:
    def __enter__(self) -> None:
        self.thread = threading.get_ident()
        with _lock:
            if not _threads:
                _undo[:] = [change() for change in on_first_entry]
            _threads.append(self.thread)

    def __exit__(self, *error: object) -> None:
        with _lock:
            _threads.remove(self.thread)
            while _undo and not _threads:
                _undo.pop()()

"""Expecting a fault, which the host raises on a CPU and a compiled kernel asserts on."""

from contextlib import contextmanager

import pytest

import backends
from shardloss._checks import history

ENDS_PROCESS = "on a card, a fault ends the process"


def forget(group):
    """Make a shared group like a new one, whatever earlier tests have frozen on some ranks."""
    vars(history.history_of(group)).update(_ledgers={}, _spare={})


@contextmanager
def raises(error, match, asserted=None):
    """`asserted` is the kernel's text, where it is not `match`. An assert is no `error`."""
    if backends.current() != "triton" or backends.INTERPRETER:
        with pytest.raises(error, match=match):
            yield
        return
    # A rank that refuses its own arguments still raises from the host.
    with pytest.raises(Exception, match=f"{match}|shardloss: .*({asserted or match})") as caught:
        yield
    assert caught.type is RuntimeError or issubclass(caught.type, error)

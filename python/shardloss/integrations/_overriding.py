"""Changes what a model calls, for the length of one call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def overridden(changes: list[tuple[nn.Module, str, Any]]) -> Iterator[None]:
    """An instance's own attribute hides its class's method."""
    before = [(module, name, module.__dict__.get(name)) for module, name, _ in changes]
    for module, name, value in changes:
        module.__dict__[name] = value
    try:
        yield
    finally:
        for module, name, value in before:
            if value is None:
                del module.__dict__[name]
            else:
                module.__dict__[name] = value

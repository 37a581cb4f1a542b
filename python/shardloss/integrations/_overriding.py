"""Steps into a model's own calls."""

import inspect
from collections.abc import Callable, Iterator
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


def place_of(name: str, function: Callable[..., Any]) -> int | None:
    """Among the positional arguments of `function`."""
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return names.index(name) if name in names else None


def given(name: str, place: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
    return args[place] if place is not None and place < len(args) else kwargs.get(name)

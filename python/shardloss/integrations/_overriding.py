"""Steps into a model's own calls."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overridden(changes: list[tuple[Any, str, Any]]) -> Iterator[None]:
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


def arguments_of(function: Any) -> list[str]:
    """Those of a function, of an autograd function or its `apply`, or of a class with `apply`."""
    is_apply = getattr(function, "__name__", None) == "apply"
    owner = getattr(function, "__self__", function) if is_apply else function
    called: Callable[..., Any] = getattr(owner, "forward", getattr(owner, "apply", owner))
    return [name for name in inspect.signature(called).parameters if name not in ("ctx", "self")]


def place_of(name: str, function: Callable[..., Any]) -> int | None:
    """Among the positional arguments of `function`."""
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return names.index(name) if name in names else None


def given(name: str, place: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
    return args[place] if place is not None and place < len(args) else kwargs.get(name)

"""Checks the signature of a trainer's function, replaces the function, and restores it."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

Function = Callable[..., Any]
_Setting = tuple[Any, str, Any]  # an owner, an attribute's name and its value
_ABSENT = object()


class Misfit(RuntimeError, ValueError):
    """The trainer's release has changed something that the adapter cannot follow."""

    def __str__(self) -> str:
        return (
            f"shardloss does not fit this release of the trainer: {self.args[0]}. "
            "docs/trainers.md lists the releases that fit"
        )


def is_a(instance: object, *names: str) -> bool:
    """Return whether one of the classes is among the instance's, without importing a trainer."""
    return any(kind.__name__ in names for kind in type(instance).__mro__)


class Arguments:
    """The parameters of a function, without an autograd function's `ctx`."""

    def __init__(self, function: Function) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind is not p.VAR_KEYWORD and p.name != "ctx"]
        self.names = [p.name for p in named]
        self.defaults = {p.name: p.default for p in named if p.default is not p.empty}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return self.defaults | dict(zip(self.names, args, strict=False)) | kwargs

    def require(self, names: list[str], complaint: str) -> None:
        """Raise `Misfit` unless `names` has every parameter that lacks a default."""
        if lacking := set(self.names).difference(self.defaults, names):
            raise Misfit(f"{complaint} `{min(lacking)}`")


def stand_in(owner: Any, name: str, function: Function) -> Function:
    """Return what takes the calls of `owner.name`, and gives `function` the arguments it names.

    If one is named `call`, that is the original call, ready to be made. Otherwise `function` must
    do the whole work, and an argument that it lacks is accepted only while it has its default.
    """
    stock: Any = getattr(owner, name, None)
    if not callable(stock):
        raise Misfit(f"{name} is gone")
    bound_to = getattr(stock, "__self__", stock)
    # A method stays one, so that a deep copy of its owner binds it anew.
    is_method = hasattr(stock, "__func__") and bound_to in (owner, stock)
    if isinstance(bound_to, type):  # an autograd function, or its `apply`
        stock = getattr(bound_to, "forward", stock)
    elif is_method:
        stock = stock.__func__
    theirs = Arguments(stock)
    ours = Arguments(function)
    ours.require(["call", *theirs.names], f"{name} has lost its argument")
    is_twin = "call" not in ours.names
    known = ["self", *ours.names]
    if is_twin:
        theirs.require(known, f"{name} has the new argument")

    @functools.wraps(stock, assigned=("__name__", "__qualname__", "__doc__"), updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        given = theirs.bind(args, kwargs)
        for key, value in given.items() if is_twin else ():
            if key not in known and (torch.is_tensor(value) or value != theirs.defaults.get(key)):
                raise Misfit(f"{name} got a value for its new argument `{key}`")
        if not is_twin:
            given["call"] = functools.partial(stock, *args, **kwargs)
        return function(**{key: given[key] for key in ours.names if key in given})

    vars(replacement)["apply"] = replacement
    return MethodType(replacement, owner) if is_method else replacement


def _resolve(owner: Any) -> Any:
    return pkgutil.resolve_name(owner) if isinstance(owner, str) else owner


def _assign(owner: Any, name: str, value: Any) -> None:
    """Write past `__setattr__`, by which an `nn.Module` would register the value."""
    base: Any = type if isinstance(owner, type) else object
    if value is _ABSENT:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)


class Patch:
    """Changes to attributes, which are checked as they are listed and then applied together.

    An owner is an object, or a name such as "package.module:Class". As a context manager, a patch
    restores the attributes at the end.
    """

    def __init__(self) -> None:
        self.changes: list[_Setting] = []
        self.originals: list[_Setting] = []

    def set(self, owner: Any, name: str, value: Any) -> "Patch":
        self.changes.append((_resolve(owner), name, value))
        return self

    def replace(self, owner: Any, name: str, function: Function) -> "Patch":
        return self.set(owner, name, stand_in(_resolve(owner), name, function))

    def apply(self) -> None:
        for owner, name, value in self.changes:
            self.originals.append((owner, name, owner.__dict__.get(name, _ABSENT)))
            _assign(owner, name, value)

    def restore(self, *exception: object) -> None:
        while self.originals:
            _assign(*self.originals.pop())

    __enter__, __exit__ = apply, restore

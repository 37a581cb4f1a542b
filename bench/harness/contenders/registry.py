"""The contenders by their names."""

import fnmatch
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from shardloss._bench.inputs import Inputs, TimedStep


class Contender(NamedTuple):
    make_step: Callable[[Inputs], TimedStep]  # of forward plus backward
    loss: str | None  # "cross-entropy", "KL" or "JSD". Those with the same one can be compared
    passes: int  # the least reads and writes of a shard of logits
    baseline: bool  # stock PyTorch. Speed-ups are over a case's first baseline that ran


CONTENDERS: dict[str, Contender] = {}


def contender(
    name: str,
    loss: str | None = "cross-entropy",
    passes: int = 3,
    baseline: bool = False,
    **settings: Any,
) -> Callable[[Callable[..., TimedStep]], Callable[..., TimedStep]]:
    """Register the decorated function, which is given the inputs and these settings."""

    def register(make_step: Callable[..., TimedStep]) -> Callable[..., TimedStep]:
        CONTENDERS[name] = Contender(partial(make_step, **settings), loss, passes, baseline)
        return make_step

    return register


def variant(peer: str, **settings: Any) -> Callable[..., Any]:
    """Register a peer under a name that lists its settings."""
    words = [f"{key}={value}" for key, value in settings.items()]
    return contender(", ".join([peer, *words]), **settings)


def named(*patterns: str) -> tuple[str, ...]:
    """Return the names that match, where `*` stands for any text. Each pattern must have one."""
    names = []
    for pattern in patterns:
        if not (matches := fnmatch.filter(CONTENDERS, pattern)):
            raise KeyError(f"no contender is named {pattern!r}")
        names += sorted(matches)
    return tuple(names)


def is_ours(name: str) -> bool:
    return "shardloss" in name

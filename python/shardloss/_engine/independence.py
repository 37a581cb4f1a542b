"""Finds a `loss_fn` that ties tokens together. Its loss would depend on the head's chunks."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardloss._contract.results import TokenStats

_TRIALS = 8  # on chunks of one token or with losses of 0, which show little
_tried = Counter[Hashable]()


def _source(function: Any) -> Hashable:
    """Return what a closure shares with the one that the next step makes."""
    while isinstance(function, partial):
        function = function.func
    source: Hashable = getattr(function, "__code__", function.__class__)
    return source


def _among_others(tensor: Tensor, position: int) -> Tensor:
    """Return the tokens with as many made-up ones before and after.

    Those lie between the real values and 0, since a kernel may assert that it gets a probability.
    Each argument has its own factor, or equal old and new log-probabilities would stay equal.
    """
    others = tensor / (2 + position) if tensor.is_floating_point() else tensor.flip(0)
    return torch.cat([others, tensor, others])


def _alone(tensor: Tensor, position: int, token: int) -> Tensor:
    return tensor[token : token + 1]


def _in_other_chunks(
    function: Callable[..., Any],
    stats: TokenStats,
    per_token: Sequence[Tensor],
    losses: Tensor,
    ignored: Tensor,
) -> list[Tensor]:
    """Return the losses from a longer chunk, and with the smallest and the largest taken alone."""

    def call(change: Callable[[Tensor, int], Tensor]) -> Any:
        given = enumerate([*stats, *per_token])
        changed: list[Any] = [each if each is None else change(each, i) for i, each in given]
        return function(TokenStats(*changed[: len(stats)]), *changed[len(stats) :])

    count, found = len(losses), []
    with suppress(Exception):  # it may refuse other chunks, which proves nothing
        found.append(call(_among_others)[count : 2 * count].view(count))
    sizes = losses.abs()
    for ranking in (sizes.masked_fill(ignored, torch.inf), -sizes.masked_fill(ignored, 0)):
        with suppress(Exception):
            token, changed = int(ranking.argmin()), losses.clone()
            changed[token] = call(partial(_alone, token=token)).view(())
            found.append(changed)
    return found


def _differ(found: Tensor, losses: Tensor, counted: Tensor) -> bool:
    slack = max(4 * torch.finfo(losses.dtype).eps, 0.005)
    usable = counted & losses.isfinite()
    found, losses = (torch.where(usable, each, 0).double() for each in (found, losses))
    # Another length may take a kernel that rounds differently.
    return not bool(((found - losses).abs() <= slack * losses.abs().max() + 1e-6).all())


def check_independent(
    function: Callable[..., Any],
    stats: TokenStats,
    per_token: Sequence[Tensor],
    losses: Tensor,
    ignored: Tensor,
) -> None:
    """Raise if the `losses` change beside other tokens. It waits for a GPU, so it runs once."""
    source, count, device = _source(function), len(losses), losses.device
    if _tried[source] >= _TRIALS or losses.is_meta:
        return
    if losses.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    with torch.no_grad(), torch.random.fork_rng([device] * losses.is_cuda, device_type="cuda"):
        others = _in_other_chunks(function, stats, per_token, losses, ignored)
        differs = any(_differ(each, losses, ~ignored) for each in others)
        # A function that draws random numbers differs from itself too.
        if differs and not _differ(function(stats, *per_token), losses, ~ignored):
            raise ValueError(
                "loss_fn ties tokens together: a token's loss changed with the other tokens of its "
                "chunk, so the result would depend on chunk_size. Whiten or average per_token "
                "tensors before the call. For a loss over whole sequences, use linear_token_stats"
            )
        _tried[source] += _TRIALS if count > 1 and torch.where(ignored, 0, losses).any() else 1

"""Finds a `loss_fn` that ties tokens together. Its loss would depend on the head's chunks."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardloss._contract.results import TokenStats

_TRIALS = 8  # of a function whose losses are all 0, which shows nothing
_tried = Counter[Hashable]()


def _source(function: Any) -> Hashable:
    """Return what a closure shares with the one that the next step makes."""
    while isinstance(function, partial):
        function = function.func
    source: Hashable = getattr(function, "__code__", function.__class__)
    return source


def _among_others(tensor: Any) -> Any:
    """Return the tokens with as many made-up ones before and after."""
    if tensor is None or not tensor.is_floating_point():
        return tensor if tensor is None else torch.cat([tensor.flip(0), tensor, tensor.flip(0)])
    return torch.cat([tensor * 0.5 - 0.25, tensor, tensor * 2 + 0.125])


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
        try:
            padded = function(
                TokenStats(*map(_among_others, stats)), *map(_among_others, per_token)
            )
            differs = _differ(padded[count : 2 * count], losses, ~ignored)
        except Exception:  # it may refuse made-up tokens, which proves nothing
            differs = False
        # A function that draws random numbers differs from itself too.
        if differs and not _differ(function(stats, *per_token), losses, ~ignored):
            raise ValueError(
                "loss_fn ties tokens together: a token's loss changed with the other tokens of its "
                "chunk, so the result would depend on chunk_size. Whiten or average per_token "
                "tensors before the call. For a loss over whole sequences, use linear_token_stats"
            )
        _tried[source] += _TRIALS if torch.where(ignored, 0, losses).any() else 1

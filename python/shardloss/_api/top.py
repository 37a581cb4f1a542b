"""The most probable classes."""

from typing import Any

import torch
from torch import Tensor

from shardloss._api import calls
from shardloss._api.functional import split_temperature
from shardloss._api.given_head import GivenHead, Weight
from shardloss._api.heads import Arguments, on_head
from shardloss._contract.options import make_options
from shardloss._contract.results import TopLogprobs
from shardloss._contract.tensors import Targets
from shardloss._placement.plain import Group

_NO_TARGET: Any = None


def top_logprobs(
    logits: Tensor,
    k: int,
    *,
    temperature: float | Tensor = 1.0,
    group: Group = None,
    vocab_size: int | None = None,
    vocab_start: int | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    valid_vocab_size: int | None = None,
) -> TopLogprobs:
    """The `k` most probable valid classes over all shards, exactly.

    There is no gradient: pass the ids to `token_stats` for one. The keywords are that function's.

    Example:
        >>> import torch, shardloss
        >>> top = shardloss.top_logprobs(torch.tensor([[1.0, 5.0, 4.0]]).log(), 2)
        >>> top.logprobs.exp(), top.ids
        (tensor([[0.5000, 0.4000]]), tensor([[1, 2]]))
    """
    fixed, per_token = split_temperature(temperature)
    options = make_options(
        kind="top_k",
        k=k,
        temperature=fixed,
        vocab_size=vocab_size,
        vocab_start=vocab_start,
        valid_vocab_size=valid_vocab_size,
        logit_scale=logit_scale,
        softcap=softcap,
    )
    with torch.no_grad():
        return TopLogprobs(
            *calls.on_logits(logits, Targets(_NO_TARGET, None, per_token), options, group)
        )


def linear_top_logprobs(
    input: Tensor,
    linear_weight: Weight,
    k: int,
    *,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    data_parallel: str | None = None,
    logits_dtype: torch.dtype | None = None,
    temperature: float | Tensor = 1.0,
    group: Group = None,
    vocab_size: int | None = None,
    vocab_start: int | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    valid_vocab_size: int | None = None,
) -> TopLogprobs:
    """`top_logprobs` of a linear head, in chunks of tokens; see `linear_cross_entropy`.

    Example:
        >>> import torch, shardloss
        >>> hidden, weight = torch.randn(6, 8), torch.randn(50, 8)
        >>> top = shardloss.linear_top_logprobs(hidden, weight, 3)
        >>> torch.equal(top.ids, (hidden @ weight.T).topk(3).indices)
        True
    """
    fixed, per_token = split_temperature(temperature)
    options = make_options(
        kind="top_k",
        k=k,
        temperature=fixed,
        chunk_size=chunk_size,
        data_parallel=data_parallel,
        logits_dtype=logits_dtype,
        vocab_size=vocab_size,
        vocab_start=vocab_start,
        valid_vocab_size=valid_vocab_size,
        logit_scale=logit_scale,
        softcap=softcap,
    )
    head, given = GivenHead(input, linear_weight, linear_bias), Targets(_NO_TARGET, None, per_token)
    with torch.no_grad():
        return TopLogprobs(*on_head(Arguments(head, given, options, group)))

"""The most probable classes."""

import torch
from torch import Tensor

from shardloss._api import prepare
from shardloss._api.prepare import Weight
from shardloss._buffer.results import TopLogprobs
from shardloss._dtensor.plain import Group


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
    with torch.no_grad():
        top = prepare.on_logits(
            logits,
            None,
            kind="top_k",
            k=k,
            temperature=temperature,
            group=group,
            vocab_size=vocab_size,
            vocab_start=vocab_start,
            logit_scale=logit_scale,
            softcap=softcap,
            valid_vocab_size=valid_vocab_size,
        )
    return TopLogprobs._make((top.value, top.ids))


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
    with torch.no_grad():
        top = prepare.on_head(
            (input, linear_weight, linear_bias),
            None,
            kind="top_k",
            k=k,
            chunk_size=chunk_size,
            data_parallel=data_parallel,
            logits_dtype=logits_dtype,
            temperature=temperature,
            group=group,
            vocab_size=vocab_size,
            vocab_start=vocab_start,
            logit_scale=logit_scale,
            softcap=softcap,
            valid_vocab_size=valid_vocab_size,
        )
    return TopLogprobs._make((top.value, top.ids))

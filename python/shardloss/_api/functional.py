"""The public losses. Each comes in a form for logits, and one for a linear head."""

from collections.abc import Callable

import torch
from torch import Tensor
from typing_extensions import Unpack

from shardloss._api.keywords import (
    DistillationKeywords,
    LinearDistillationKeywords,
    LinearLossKeywords,
    LinearStatsKeywords,
    LinearTopKeywords,
    LossKeywords,
    StatsKeywords,
    TopKeywords,
    checked,
    spelled_out,
)
from shardloss._api.prepare import Weight, on_head, on_logits
from shardloss._buffer.results import Distillation, TokenStats, TopLogprobs
from shardloss._head.objectives import TokenLoss


@spelled_out
def cross_entropy(logits: Tensor, target: Tensor, **keywords: Unpack[LossKeywords]) -> Tensor:
    """Cross-entropy over a vocabulary that is split across the ranks of `group`.

    Args:
        logits: `[..., classes]`: this rank's shard, or a DTensor, which carries its own group.
        target: `[...]`: global class indices, the same on every rank of the group.
        group: a process group or 1-D mesh. None: the logits are not sharded.
        vocab_size: needed for uneven shards. Alone, it means `torch.chunk`'s split.
        vocab_start: this shard's first class, for any other split.
        weight: class weights over the whole vocabulary.
        ignore_index: tokens with this target are not read, and their gradient is 0. None: -100.
        reduction: "mean", "sum" or "none".
        label_smoothing: as in PyTorch, over all valid classes.
        z_loss: adds `z_loss * logsumexp(z)**2` to each counted token's loss.
        logit_scale: multiplies the logits, before the cap.
        softcap: `z = softcap * tanh(logit_scale * logits / softcap)`.
        valid_vocab_size: classes from here on are padding, and act as if absent.
        inplace_backward: the gradient may overwrite the logits, if nothing else needs them.
        invariant: a token's loss has the same bits in any batch and on any split of the classes.

    Returns:
        The loss in float32 (float64 for float64 logits), with the same bits on every rank.

    Example:
        >>> import torch, shardloss
        >>> logits = torch.zeros(2, 4, requires_grad=True)  # on several ranks, add group=
        >>> loss = shardloss.cross_entropy(logits, torch.tensor([1, -100]))
        >>> loss.backward()
        >>> round(loss.item(), 4), logits.grad.tolist()
        (1.3863, [[0.25, -0.75, 0.25, 0.25], [0.0, 0.0, 0.0, 0.0]])
    """
    return on_logits(logits, target, **checked(cross_entropy, keywords)).value


@spelled_out
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Weight,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    **keywords: Unpack[LinearLossKeywords],
) -> Tensor:
    """`cross_entropy(F.linear(input, linear_weight, linear_bias), target)`, in chunks of tokens.

    Args:
        input: `[..., hidden]`, the same on every rank of the group, or a DTensor.
        linear_weight: `[classes, hidden]`: this rank's rows, or a DTensor. A pair of tensors
            stands for their concatenation along the hidden dimension, as for a low-rank adapter.
        linear_bias: `[classes]`, split like the weight.
        chunk_size: tokens per chunk, the same on every rank. None: chosen from the sizes.
        reduce_input_grad: sum the input's gradient over the group. False leaves it partial.
        skip_ignored: ignored tokens enter no product. On a GPU that costs a wait for the device.
        data_parallel: "mean" or "sum" if each rank has its own tokens, as under FSDP. The result
            and the input's gradient are then those of this rank's tokens alone, and the weight's
            shard gets the mean or the sum of all ranks' gradients.
        logits_dtype: `torch.float32` keeps the logits of 16-bit products from being rounded, and
            the products' own dtype rounds them. None rounds them here, as `F.linear` does, and
            means float32 in the other `linear_` functions.
        fp8_backward: the gradients' matmuls take FP8 operands where that is faster, at about
            bfloat16's accuracy. The loss is unchanged.

    The other arguments are `cross_entropy`'s.

    Example:
        >>> import torch, shardloss
        >>> hidden, head = torch.randn(6, 8), torch.nn.Linear(8, 100, bias=False)
        >>> target = torch.randint(100, (6,))
        >>> loss = shardloss.linear_cross_entropy(hidden, head.weight, target)
        >>> torch.allclose(loss, torch.nn.functional.cross_entropy(head(hidden), target))
        True
    """
    return on_head(
        (input, linear_weight, linear_bias), target, **checked(linear_cross_entropy, keywords)
    ).value


@spelled_out
def token_stats(logits: Tensor, target: Tensor, **keywords: Unpack[StatsKeywords]) -> TokenStats:
    """Each token's log-probability and log-sum-exp, and on request its entropy and argmax.

    The first three are differentiable in the logits. `temperature` divides the logits after the
    cap. It is a number, or a tensor that broadcasts to the tokens' shape. `target` may be
    `[..., K]`, for the log-probabilities of K ids per token.

    `support` holds the classes that a sampler kept for each token: `[..., K]` ids padded with
    `ignore_index`, or flat ids that `support_offsets` divides. The softmax is then over those and
    the target. The other arguments are `cross_entropy`'s.

    Example:
        >>> import torch, shardloss
        >>> logits, target = torch.tensor([[1.0, 3.0]]).log(), torch.tensor([0])
        >>> stats = shardloss.token_stats(logits, target, entropy=True, argmax=True)
        >>> stats.logprob.exp(), stats.entropy, stats.argmax
        (tensor([0.2500]), tensor([0.5623]), tensor([1]))
    """
    stats = on_logits(logits, target, kind="token_stats", **checked(token_stats, keywords))
    return TokenStats._make(stats[:4])


@spelled_out
def linear_token_stats(
    input: Tensor,
    linear_weight: Weight,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    **keywords: Unpack[LinearStatsKeywords],
) -> TokenStats:
    """`token_stats` of a linear head, in chunks of tokens; see `linear_cross_entropy`.

    Example:
        >>> import torch, shardloss
        >>> hidden, weight, target = torch.randn(6, 8), torch.randn(50, 8), torch.randint(50, (6,))
        >>> stats = shardloss.linear_token_stats(hidden, weight, target, temperature=2.0)
        >>> torch.allclose(stats.logsumexp, (hidden @ weight.T / 2).logsumexp(-1))
        True
    """
    stats = on_head(
        (input, linear_weight, linear_bias),
        target,
        kind="token_stats",
        **checked(linear_token_stats, keywords),
    )
    return TokenStats._make(stats[:4])


@spelled_out
def linear_token_loss(
    input: Tensor,
    linear_weight: Weight,
    target: Tensor,
    loss_fn: Callable[..., Tensor],
    *per_token: Tensor,
    linear_bias: Tensor | None = None,
    **keywords: Unpack[LinearStatsKeywords],
) -> tuple[Tensor, TokenStats]:
    """Your own loss of `linear_token_stats`, with no logits recomputed in the backward pass.

    Args:
        loss_fn: `loss_fn(stats, *rows)` gets the `TokenStats` of a chunk of tokens, flattened, and
            the same rows of each `per_token` tensor. It returns one loss per token, which may
            depend on that token alone. Gradients flow through `stats` only.
        per_token: tensors whose shapes start with the tokens', the same on every rank.

    The other arguments are `linear_token_stats`'s.

    Returns:
        The sum of the counted tokens' losses, and all tokens' statistics, detached.

    Example:
        >>> import torch, shardloss
        >>> hidden, weight = torch.randn(3, 8, requires_grad=True), torch.zeros(4, 8)
        >>> target, advantage = torch.tensor([0, 3, -100]), torch.tensor([2.0, 1.0, 9.0])
        >>> def policy_loss(stats, advantage):
        ...     return -stats.logprob.exp() * advantage
        >>> total, _ = shardloss.linear_token_loss(hidden, weight, target, policy_loss, advantage)
        >>> total.backward()
        >>> round(total.item(), 4)
        -0.75
    """
    stats = on_head(
        (input, linear_weight, linear_bias),
        target,
        kind="token_stats",
        loss=TokenLoss(loss_fn, per_token),
        **checked(linear_token_loss, keywords),
    )
    assert stats.total is not None
    return stats.total, TokenStats._make(stats[:4])


@spelled_out
def distillation_loss(
    logits: Tensor,
    teacher_logits: Tensor,
    target: Tensor | None = None,
    **keywords: Unpack[DistillationKeywords],
) -> Distillation:
    """A divergence between a teacher P and a student Q, and the student's cross-entropy.

    Args:
        teacher_logits: the same classes as `logits` on each rank, in any dtype, with any padding
            past `valid_vocab_size`. They get no gradient.
        target: marks the ignored tokens, and is needed for a `hard_weight`.
        beta: 0 or None is KL(P || Q), and 1 is KL(Q || P). In between it is the generalised JSD,
            `beta KL(P || M) + (1 - beta) KL(Q || M)` with `M = beta P + (1 - beta) Q`.
        divergence: "tv" is the total variation, `sum(abs(P - Q)) / 2`. "acceptance" is
            `-log(sum(min(P, Q)))`, minus the log of the rate at which speculative sampling accepts
            the student's drafts. Leave `beta` out with either.
        temperature: divides both logits in the divergence, which gets no factor of its square.
        soft_weight, hard_weight: of the divergence, and of the cross-entropy at temperature 1.
        teacher_logit_scale, teacher_softcap: the teacher's `logit_scale` and `softcap`.
        teacher_vocab_size: for plain shards of a teacher that is padded differently. They follow
            `torch.chunk` over this size, and the classes that the student has elsewhere are sent.

    The other arguments are `cross_entropy`'s.

    Example:
        >>> import torch, shardloss
        >>> student, teacher = torch.zeros(1, 2), torch.tensor([[0.9, 0.1]]).log()
        >>> out = shardloss.distillation_loss(student, teacher, torch.tensor([0]), hard_weight=0.5)
        >>> [round(each.item(), 4) for each in out]
        [0.7146, 0.3681, 0.6931]
    """
    results = on_logits(
        logits, target, teacher_logits, kind="distillation", **checked(distillation_loss, keywords)
    )
    return Distillation._make((results.value, results.divergence, results.cross_entropy))


@spelled_out
def linear_distillation_loss(
    input: Tensor,
    linear_weight: Weight,
    teacher_input: Tensor,
    teacher_weight: Weight,
    target: Tensor | None = None,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    **keywords: Unpack[LinearDistillationKeywords],
) -> Distillation:
    """`distillation_loss` of two linear heads, in chunks of tokens; see `linear_cross_entropy`.

    The teacher may have another hidden size and dtype.

    Example:
        >>> import torch, shardloss
        >>> x, w, teacher_x, teacher_w = map(torch.randn, [(6, 8), (50, 8), (6, 16), (50, 16)])
        >>> fused = shardloss.linear_distillation_loss(x, w, teacher_x, teacher_w, beta=0.5)
        >>> unfused = shardloss.distillation_loss(x @ w.T, teacher_x @ teacher_w.T, beta=0.5)
        >>> torch.allclose(fused.loss, unfused.loss)
        True
    """
    results = on_head(
        (input, linear_weight, linear_bias),
        target,
        kind="distillation",
        teacher=(teacher_input, teacher_weight, teacher_bias),
        **checked(linear_distillation_loss, keywords),
    )
    return Distillation._make((results.value, results.divergence, results.cross_entropy))


@spelled_out
def top_logprobs(logits: Tensor, k: int, **keywords: Unpack[TopKeywords]) -> TopLogprobs:
    """The `k` most probable valid classes over all shards, exactly.

    There is no gradient: pass the ids to `token_stats` for one. The keywords are that function's.

    Example:
        >>> import torch, shardloss
        >>> top = shardloss.top_logprobs(torch.tensor([[1.0, 5.0, 4.0]]).log(), 2)
        >>> top.logprobs.exp(), top.ids
        (tensor([[0.5000, 0.4000]]), tensor([[1, 2]]))
    """
    with torch.no_grad():
        top = on_logits(logits, None, kind="top_k", k=k, **checked(top_logprobs, keywords))
    return TopLogprobs._make((top.value, top.ids))


@spelled_out
def linear_top_logprobs(
    input: Tensor,
    linear_weight: Weight,
    k: int,
    *,
    linear_bias: Tensor | None = None,
    **keywords: Unpack[LinearTopKeywords],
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
        top = on_head(
            (input, linear_weight, linear_bias),
            None,
            kind="top_k",
            k=k,
            **checked(linear_top_logprobs, keywords),
        )
    return TopLogprobs._make((top.value, top.ids))

"""The public functions that take a target."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardloss._api import prepare
from shardloss._api.prepare import Weight
from shardloss._buffer.results import TokenStats
from shardloss._dtensor.plain import Group
from shardloss._head.objectives import TokenLoss


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    group: Group = None,
    vocab_size: int | None = None,
    vocab_start: int | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    valid_vocab_size: int | None = None,
    inplace_backward: bool = False,
    invariant: bool = False,
) -> Tensor:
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
    return prepare.on_logits(
        logits,
        target,
        group=group,
        vocab_size=vocab_size,
        vocab_start=vocab_start,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        logit_scale=logit_scale,
        softcap=softcap,
        valid_vocab_size=valid_vocab_size,
        inplace_backward=inplace_backward,
        invariant=invariant,
    ).value


def token_stats(
    logits: Tensor,
    target: Tensor,
    *,
    group: Group = None,
    vocab_size: int | None = None,
    vocab_start: int | None = None,
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    valid_vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    argmax: bool = False,
    support: Tensor | None = None,
    support_offsets: Tensor | None = None,
    inplace_backward: bool = False,
    invariant: bool = False,
) -> TokenStats:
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
    stats = prepare.on_logits(
        logits,
        target,
        kind="token_stats",
        group=group,
        vocab_size=vocab_size,
        vocab_start=vocab_start,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        valid_vocab_size=valid_vocab_size,
        temperature=temperature,
        entropy=entropy,
        argmax=argmax,
        kept=(support, support_offsets),
        inplace_backward=inplace_backward,
        invariant=invariant,
    )
    return TokenStats._make(stats[:4])


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Weight,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    reduce_input_grad: bool = True,
    skip_ignored: bool = False,
    data_parallel: str | None = None,
    logits_dtype: torch.dtype | None = None,
    fp8_backward: bool = False,
    group: Group = None,
    vocab_size: int | None = None,
    vocab_start: int | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    valid_vocab_size: int | None = None,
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
    return prepare.on_head(
        (input, linear_weight, linear_bias),
        target,
        chunk_size=chunk_size,
        reduce_input_grad=reduce_input_grad,
        skip_ignored=skip_ignored,
        data_parallel=data_parallel,
        logits_dtype=logits_dtype,
        fp8_backward=fp8_backward,
        group=group,
        vocab_size=vocab_size,
        vocab_start=vocab_start,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        logit_scale=logit_scale,
        softcap=softcap,
        valid_vocab_size=valid_vocab_size,
    ).value


def linear_token_stats(
    input: Tensor,
    linear_weight: Weight,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    reduce_input_grad: bool = True,
    skip_ignored: bool = False,
    data_parallel: str | None = None,
    logits_dtype: torch.dtype | None = None,
    group: Group = None,
    vocab_size: int | None = None,
    vocab_start: int | None = None,
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    valid_vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    argmax: bool = False,
    support: Tensor | None = None,
    support_offsets: Tensor | None = None,
) -> TokenStats:
    """`token_stats` of a linear head, in chunks of tokens; see `linear_cross_entropy`.

    Example:
        >>> import torch, shardloss
        >>> hidden, weight, target = torch.randn(6, 8), torch.randn(50, 8), torch.randint(50, (6,))
        >>> stats = shardloss.linear_token_stats(hidden, weight, target, temperature=2.0)
        >>> torch.allclose(stats.logsumexp, (hidden @ weight.T / 2).logsumexp(-1))
        True
    """
    stats = prepare.on_head(
        (input, linear_weight, linear_bias),
        target,
        kind="token_stats",
        chunk_size=chunk_size,
        reduce_input_grad=reduce_input_grad,
        skip_ignored=skip_ignored,
        data_parallel=data_parallel,
        logits_dtype=logits_dtype,
        group=group,
        vocab_size=vocab_size,
        vocab_start=vocab_start,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        valid_vocab_size=valid_vocab_size,
        temperature=temperature,
        entropy=entropy,
        argmax=argmax,
        kept=(support, support_offsets),
    )
    return TokenStats._make(stats[:4])


def linear_token_loss(
    input: Tensor,
    linear_weight: Weight,
    target: Tensor,
    loss_fn: Callable[..., Tensor],
    *per_token: Tensor,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    reduce_input_grad: bool = True,
    skip_ignored: bool = False,
    data_parallel: str | None = None,
    logits_dtype: torch.dtype | None = None,
    group: Group = None,
    vocab_size: int | None = None,
    vocab_start: int | None = None,
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    valid_vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    argmax: bool = False,
    support: Tensor | None = None,
    support_offsets: Tensor | None = None,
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
    stats = prepare.on_head(
        (input, linear_weight, linear_bias),
        target,
        kind="token_stats",
        loss=TokenLoss(loss_fn, per_token),
        chunk_size=chunk_size,
        reduce_input_grad=reduce_input_grad,
        skip_ignored=skip_ignored,
        data_parallel=data_parallel,
        logits_dtype=logits_dtype,
        group=group,
        vocab_size=vocab_size,
        vocab_start=vocab_start,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        valid_vocab_size=valid_vocab_size,
        temperature=temperature,
        entropy=entropy,
        argmax=argmax,
        kept=(support, support_offsets),
    )
    assert stats.total is not None
    return stats.total, TokenStats._make(stats[:4])

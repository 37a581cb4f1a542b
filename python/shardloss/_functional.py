"""The public functions."""

from typing import NamedTuple

from torch import Tensor

from shardloss import _calls
from shardloss._checks import make_tokens
from shardloss._head_passes import Head
from shardloss._options import TOKEN_STATS, checked_reduction, make_options
from shardloss._sharding import Group


class TokenStats(NamedTuple):
    """Each field has the target's shape. Ignored tokens hold 0, and -1 in `argmax`."""

    logprob: Tensor
    logsumexp: Tensor
    entropy: Tensor | None
    argmax: Tensor | None


def _split(temperature: float | Tensor) -> tuple[float, Tensor | None]:
    return (1.0, temperature) if isinstance(temperature, Tensor) else (temperature, None)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    group: Group = None,
    vocab_size: int | None = None,
    vocab_start: int | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    valid_vocab_size: int | None = None,
    inplace_backward: bool = False,
) -> Tensor:
    """Cross-entropy over a vocabulary that is split across the ranks of `group`.

    Args:
        logits: `[..., classes]`: this rank's shard, or a DTensor, which carries its own group.
        target: `[...]`: global class indices, the same on every rank of the group.
        group: a process group or 1-D mesh. None: the logits are not sharded.
        vocab_size: needed for uneven shards. Alone, it means `torch.chunk`'s split.
        vocab_start: this shard's first class, for any other split.
        weight: class weights over the whole vocabulary.
        ignore_index: tokens with this target are not read, and their gradient is 0.
        reduction: "mean", "sum" or "none".
        label_smoothing: as in PyTorch, over all valid classes.
        z_loss: adds `z_loss * logsumexp(z)**2` to each counted token's loss.
        logit_scale: multiplies the logits, before the cap.
        softcap: `z = softcap * tanh(logit_scale * logits / softcap)`.
        valid_vocab_size: classes from here on are padding, and act as if absent.
        inplace_backward: the gradient overwrites the logits.

    Returns:
        The loss in float32 (float64 for float64 logits), with the same bits on every rank.
    """
    options = make_options(
        checked_reduction(reduction),
        ignore_index,
        valid_vocab_size=valid_vocab_size,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        logit_scale=logit_scale,
        softcap=softcap,
    )
    frame = _calls.logits_frame(logits, options, (group, vocab_size, vocab_start))
    tokens = make_tokens(frame, logits, logits.shape[:-1], target, weight, None)
    loss: Tensor = _calls.on_logits(logits, frame, tokens, options, inplace_backward)[0]
    return loss


def token_stats(
    logits: Tensor,
    target: Tensor,
    *,
    group: Group = None,
    vocab_size: int | None = None,
    vocab_start: int | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    valid_vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    argmax: bool = False,
    inplace_backward: bool = False,
) -> TokenStats:
    """Each token's log-probability and log-sum-exp, and on request its entropy and argmax.

    The first three are differentiable in the logits. `temperature`, a number or one value per
    token, divides the logits after the cap. The other arguments are `cross_entropy`'s.
    """
    fixed, per_token = _split(temperature)
    options = make_options(
        TOKEN_STATS,
        ignore_index,
        valid_vocab_size=valid_vocab_size,
        entropy=entropy,
        argmax=argmax,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=fixed,
    )
    frame = _calls.logits_frame(logits, options, (group, vocab_size, vocab_start))
    tokens = make_tokens(frame, logits, logits.shape[:-1], target, None, per_token)
    return TokenStats(*_calls.on_logits(logits, frame, tokens, options, inplace_backward))


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    reduce_input_grad: bool = True,
    group: Group = None,
    vocab_size: int | None = None,
    vocab_start: int | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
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
        linear_weight: `[classes, hidden]`: this rank's rows, or a DTensor.
        linear_bias: `[classes]`, split like the weight.
        chunk_size: tokens per chunk, the same on every rank. None: chosen by device.
        reduce_input_grad: sum the input's gradient over the group. False leaves it partial.

    The other arguments are `cross_entropy`'s.
    """
    options = make_options(
        checked_reduction(reduction),
        ignore_index,
        valid_vocab_size=valid_vocab_size,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        logit_scale=logit_scale,
        softcap=softcap,
    )
    head, placing = Head(input, linear_weight, linear_bias), (group, vocab_size, vocab_start)
    loss: Tensor = _calls.on_head(
        head, (target, weight, None), options, placing, chunk_size, reduce_input_grad
    )[0]
    return loss


def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    reduce_input_grad: bool = True,
    group: Group = None,
    vocab_size: int | None = None,
    vocab_start: int | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    valid_vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    argmax: bool = False,
) -> TokenStats:
    """`token_stats` of a linear head, in chunks of tokens; see `linear_cross_entropy`."""
    fixed, per_token = _split(temperature)
    options = make_options(
        TOKEN_STATS,
        ignore_index,
        valid_vocab_size=valid_vocab_size,
        entropy=entropy,
        argmax=argmax,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=fixed,
    )
    head, placing = Head(input, linear_weight, linear_bias), (group, vocab_size, vocab_start)
    return TokenStats(
        *_calls.on_head(
            head, (target, None, per_token), options, placing, chunk_size, reduce_input_grad
        )
    )

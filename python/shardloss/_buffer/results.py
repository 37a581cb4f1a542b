"""What the public functions return."""

from typing import NamedTuple

from torch import Tensor


class TokenStats(NamedTuple):
    """`logprob` has the target's shape, the others the tokens'. What is ignored is 0, or argmax -1.

    Example:
        >>> import torch, shardloss
        >>> stats = shardloss.token_stats(torch.zeros(2, 4), torch.tensor([3, -100]))
        >>> stats.logprob.exp(), stats.entropy
        (tensor([0.2500, 1.0000]), None)
    """

    logprob: Tensor
    logsumexp: Tensor
    entropy: Tensor | None
    argmax: Tensor | None


class TopLogprobs(NamedTuple):
    """Both are `[..., k]`: the most probable first, and the lower id first on a tie.

    Example:
        >>> import torch, shardloss
        >>> top = shardloss.top_logprobs(torch.zeros(4), 2)
        >>> top.logprobs.exp(), top.ids
        (tensor([0.2500, 0.2500]), tensor([0, 1]))
    """

    logprobs: Tensor
    ids: Tensor


class Distillation(NamedTuple):
    """`loss = soft_weight * divergence + hard_weight * cross_entropy`. Only `loss` has a gradient.

    Example:
        >>> import torch, shardloss
        >>> logits = torch.randn(2, 4)
        >>> shardloss.distillation_loss(logits, logits)
        Distillation(loss=tensor(0.), divergence=tensor(0.), cross_entropy=None)
    """

    loss: Tensor
    divergence: Tensor
    cross_entropy: Tensor | None  # None if its weight is 0

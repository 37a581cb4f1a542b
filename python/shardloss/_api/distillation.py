"""Distillation from a teacher."""

import torch
from torch import Tensor

from shardloss._api import prepare
from shardloss._api.prepare import Weight
from shardloss._buffer.results import Distillation
from shardloss._dtensor.plain import Group


def distillation_loss(
    logits: Tensor,
    teacher_logits: Tensor,
    target: Tensor | None = None,
    *,
    beta: float | None = None,
    divergence: str | None = None,
    temperature: float = 1.0,
    soft_weight: float = 1.0,
    hard_weight: float = 0.0,
    reduction: str = "mean",
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    teacher_vocab_size: int | None = None,
    ignore_index: int | None = -100,
    group: Group = None,
    vocab_size: int | None = None,
    vocab_start: int | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    valid_vocab_size: int | None = None,
    inplace_backward: bool = False,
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
    results = prepare.on_logits(
        logits,
        target,
        kind="distillation",
        teacher=teacher_logits,
        beta=beta,
        divergence=divergence,
        temperature=temperature,
        soft_weight=soft_weight,
        hard_weight=hard_weight,
        reduction=reduction,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_softcap,
        teacher_vocab_size=teacher_vocab_size,
        ignore_index=ignore_index,
        group=group,
        vocab_size=vocab_size,
        vocab_start=vocab_start,
        logit_scale=logit_scale,
        softcap=softcap,
        valid_vocab_size=valid_vocab_size,
        inplace_backward=inplace_backward,
    )
    return Distillation._make((results.value, results.divergence, results.cross_entropy))


def linear_distillation_loss(
    input: Tensor,
    linear_weight: Weight,
    teacher_input: Tensor,
    teacher_weight: Weight,
    target: Tensor | None = None,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    chunk_size: int | None = None,
    reduce_input_grad: bool = True,
    skip_ignored: bool = False,
    data_parallel: str | None = None,
    logits_dtype: torch.dtype | None = None,
    beta: float | None = None,
    divergence: str | None = None,
    temperature: float = 1.0,
    soft_weight: float = 1.0,
    hard_weight: float = 0.0,
    reduction: str = "mean",
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    teacher_vocab_size: int | None = None,
    ignore_index: int | None = -100,
    group: Group = None,
    vocab_size: int | None = None,
    vocab_start: int | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    valid_vocab_size: int | None = None,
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
    results = prepare.on_head(
        (input, linear_weight, linear_bias),
        target,
        kind="distillation",
        teacher=(teacher_input, teacher_weight, teacher_bias),
        chunk_size=chunk_size,
        reduce_input_grad=reduce_input_grad,
        skip_ignored=skip_ignored,
        data_parallel=data_parallel,
        logits_dtype=logits_dtype,
        beta=beta,
        divergence=divergence,
        temperature=temperature,
        soft_weight=soft_weight,
        hard_weight=hard_weight,
        reduction=reduction,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_softcap,
        teacher_vocab_size=teacher_vocab_size,
        ignore_index=ignore_index,
        group=group,
        vocab_size=vocab_size,
        vocab_start=vocab_start,
        logit_scale=logit_scale,
        softcap=softcap,
        valid_vocab_size=valid_vocab_size,
    )
    return Distillation._make((results.value, results.divergence, results.cross_entropy))

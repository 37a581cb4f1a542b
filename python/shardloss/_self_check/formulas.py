"""Each public loss in plain PyTorch, on whole logits. In float64 these give the right values."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import shardloss
from shardloss._buffer.fields import LOWEST_OVERLAP_EXPONENT


def transformed(
    x: Tensor,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    valid_vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
) -> Tensor:
    z = x[..., :valid_vocab_size] * logit_scale
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    return z / (temperature.to(x)[..., None] if isinstance(temperature, Tensor) else temperature)


def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    **transform: Any,
) -> Tensor:
    counted = target != ignore_index
    z = transformed(torch.where(counted[..., None], x, 0), **transform)
    weight = None if weight is None else weight[: z.shape[-1]].to(z)
    loss = F.cross_entropy(
        z.reshape(-1, z.shape[-1]),
        target.reshape(-1).long(),
        weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    ).view(target.shape)
    if z_loss:
        loss = loss + z_loss * z.logsumexp(-1).square() * counted
    if reduction == "mean":
        return loss.sum() / (counted.sum() if weight is None else weight[target[counted]].sum())
    return loss.sum() if reduction == "sum" else loss


def token_stats(
    x: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    entropy: bool = False,
    argmax: bool = False,
    support: Tensor | None = None,
    **transform: Any,
) -> shardloss.TokenStats:
    ids = target if target.dim() == x.dim() else target[..., None]
    wanted = ids != ignore_index
    counted = wanted.any(-1)
    x = torch.where(counted[..., None], x, 0)
    z = transformed(x, **transform)
    if support is not None:
        kept = torch.cat([support, ids], -1)
        kept = kept.where(kept != ignore_index, ids.where(wanted, 0).amax(-1, keepdim=True))
        outside = torch.ones_like(z, dtype=torch.bool).scatter(-1, kept, False)
        x, z = (row[..., : z.shape[-1]].masked_fill(outside, -math.inf) for row in (x, z))
    logprobs = z.log_softmax(-1)
    finite = logprobs.masked_fill(logprobs < -1e3, 0)  # their probability is 0
    return shardloss.TokenStats(
        torch.where(wanted, logprobs.gather(-1, ids * wanted), 0).view(target.shape),
        z.logsumexp(-1) * counted,
        -(logprobs.exp() * finite).sum(-1) * counted if entropy else None,
        torch.where(counted, x[..., : z.shape[-1]].argmax(-1), -1) if argmax else None,
    )


def _kl(logp: Tensor, logq: Tensor) -> Tensor:
    """A class that the first rules out adds nothing."""
    present = logp > -1e3
    return (logp.exp() * (logp.masked_fill(~present, 0) - logq.masked_fill(~present, 0))).sum(-1)


def distillation_loss(
    x: Tensor,
    teacher: Tensor,
    target: Tensor | None = None,
    beta: float = 0.0,
    divergence: str | None = None,
    temperature: float = 1.0,
    soft_weight: float = 1.0,
    hard_weight: float = 0.0,
    reduction: str = "mean",
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    **transform: Any,
) -> shardloss.Distillation:
    target = x.new_zeros(x.shape[:-1], dtype=torch.long) if target is None else target
    counted = target != -100
    classes = transform.get("valid_vocab_size")
    x, teacher = (torch.where(counted[..., None], row, 0) for row in (x, teacher.to(x)))
    logq = transformed(x, temperature=temperature, **transform).log_softmax(-1)
    logp = transformed(teacher, teacher_logit_scale, teacher_softcap, classes, temperature)
    logp = logp.log_softmax(-1)
    if divergence == "tv":
        distance = (logp.exp() - logq.exp()).abs().sum(-1) / 2
    elif divergence == "acceptance":
        overlap = torch.minimum(logp, logq).clamp(min=-1e4).logsumexp(-1)
        distance = -overlap.masked_fill(overlap < LOWEST_OVERLAP_EXPONENT * math.log(2), -math.inf)
    elif beta in (0, 1):
        distance = _kl(logq, logp) if beta else _kl(logp, logq)
    else:
        weighted = [logp + math.log(beta), logq + math.log(1 - beta)]
        logm = torch.stack(weighted).clamp(min=-1e4).logsumexp(0)
        distance = beta * _kl(logp, logm) + (1 - beta) * _kl(logq, logm)
    distance = distance * counted
    if reduction != "none":
        distance = distance.sum() / (counted.sum() if reduction == "mean" else 1)
    if not hard_weight:
        return shardloss.Distillation(soft_weight * distance, distance.detach(), None)
    hard = cross_entropy(x, target, reduction=reduction, **transform)
    loss = soft_weight * distance + hard_weight * hard
    return shardloss.Distillation(loss, distance.detach(), hard.detach())


def top_logprobs(x: Tensor, k: int, **transform: Any) -> shardloss.TopLogprobs:
    z = transformed(x, **transform)
    ids = x[..., : z.shape[-1]].sort(descending=True, stable=True).indices[..., :k]
    return shardloss.TopLogprobs(z.log_softmax(-1).gather(-1, ids).detach(), ids)

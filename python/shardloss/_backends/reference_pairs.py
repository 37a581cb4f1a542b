"""The divergences' kernels in plain PyTorch. Q is the student, P the teacher and M their mixture.

Student and teacher go through the same arithmetic, so equal ones give exactly 0.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._backends.reference_rows import Rows, packed, pieces
from shardloss._contract import faults
from shardloss._contract.fields import FARTHEST, PAIR_SAVED, PAIR_TOTALS, RECORD, SAVED, TOTALS
from shardloss._contract.plan import Merged, Plan, Tokens, Upstream


class _Distribution(NamedTuple):
    """A row's softmax, from its slots and its target."""

    peak: Tensor
    drop: Tensor  # from each slot's peak
    keep: Tensor  # the factor that goes with it
    gap: Tensor  # of the target
    own: Tensor  # the target's term of the total
    rest: Tensor  # the others'

    @property
    def total(self) -> Tensor:
        return self.own + self.rest


def _distribution(peaks: Tensor, totals: Tensor, picked: Tensor, gain: float) -> _Distribution:
    lowest = torch.finfo(torch.float32).min
    peaks = torch.where(totals == 0, lowest, peaks)
    peak = torch.maximum(peaks.amax(1), picked)
    drop = (peaks - peak[:, None]).clamp(min=lowest)
    keep, gap = torch.exp(drop * gain), picked - peak
    return _Distribution(peak, drop, keep, gap, torch.exp(gap * gain), (keep * totals).sum(1))


def _over_mixture(ratio: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """From log(Q / P) to log(Q / M) and log(P / M)."""
    shrink = (-ratio.abs()).expm1()
    from_larger = torch.where(ratio >= 0, beta * shrink, (1 - beta) * shrink).log1p()
    return ratio.clamp(max=0) - from_larger, (-ratio).clamp(max=0) - from_larger


def _terms(
    plan: Plan, buffer: Tensor, tokens: Tokens, hard: Merged, mixture: Tensor | None
) -> tuple[Tensor, Tensor]:
    at, soft, records = plan.fields.slot, plan.soft, faults.records(buffer, plan)
    slots = records[:, RECORD.slots : plan.tail].unflatten(1, (-1, at.size)).unbind(2)
    q = _distribution(slots[at.peak], slots[at.soft_total], records[:, RECORD.picked], soft.gain)
    p = _distribution(
        slots[at.teacher_peak], slots[at.teacher_total], records[:, plan.tail], soft.teacher_gain
    )
    relative = soft.teacher_gain / soft.gain
    excess = (p.own - q.own) + (p.rest - q.rest)
    shift = (excess.abs() / torch.minimum(q.total, p.total)).log1p() * excess.sign()
    (q_own, q_rest), (p_own, p_rest) = ((d.own / d.total, d.rest / d.total) for d in (q, p))

    if 0 < soft.beta < 1:
        ratio = soft.gain * (q.gap.clamp(min=FARTHEST) - relative * p.gap.clamp(min=FARTHEST))
        of_q, of_p = _over_mixture(ratio + shift, soft.beta)
        others_q, others_p = (0, 0) if mixture is None else mixture
        mean = others_q + q_own * of_q
        divergence = soft.beta * (others_p + p_own * of_p) + (1 - soft.beta) * mean
        at_target = (1 - soft.beta) * q_own * (q_rest * of_q - others_q)
    else:  # the mean of log(Q / P) under Q or under P
        under, totals = (q, slots[at.soft_total]) if soft.beta else (p, slots[at.teacher_total])
        cross = under.keep * (slots[at.cross] + totals * (q.drop - relative * p.drop))
        cross = torch.where(under.keep * totals > 0, cross, 0).sum(1)
        others = (soft.gain * cross + under.rest * shift) / under.total
        ratio = torch.where(under.own > 0, soft.gain * (q.gap - relative * p.gap) + shift, 0)
        mean = others + under.own / under.total * ratio
        if soft.beta:
            divergence, at_target = mean, q_own * (q_rest * ratio - others)
        else:
            both_sure = torch.minimum(q_own, p_own) > 0.5
            divergence, at_target = 0 - mean, torch.where(both_sure, p_rest - q_rest, q_own - p_own)

    divergence, cross_entropy = divergence.clamp(min=0), hard.value.flatten().to(buffer.dtype)
    loss, at_target = soft.soft_weight * divergence, soft.soft_weight * soft.gain * at_target
    if soft.hard_weight:
        loss = loss + soft.hard_weight * cross_entropy
        at_target = at_target + soft.hard_weight * plan.gain * hard.saved[:, SAVED.at_target]
    terms = packed(
        PAIR_TOTALS,
        loss=loss,
        weight=torch.ones_like(loss),
        faults=torch.zeros_like(loss),
        divergence=divergence,
        cross_entropy=cross_entropy,
    )
    saved = packed(
        PAIR_SAVED,
        peak=q.peak,
        teacher_peak=p.peak,
        share=1 / q.total,
        teacher_share=1 / p.total,
        hard_share=1 / hard.saved[:, SAVED.total].to(buffer.dtype),
        shift=shift,
        mean=mean,
        at_target=at_target,
    )
    counted = tokens.target.view(-1, 1) != plan.options.ignore_index
    return torch.where(counted, terms, 0).t().contiguous(), torch.where(counted, saved, 0)


def merge_pair(
    plan: Plan, buffer: Tensor, tokens: Tokens, hard: Merged, mixture: Tensor | None, reduction: str
) -> Merged:
    """It computes in the buffer's dtype. The results have that of `hard`."""
    terms, saved = _terms(plan, buffer, tokens, hard, mixture)
    dtype, totals = hard.saved.dtype, terms.sum(1)
    values = {"none": terms, "sum": totals, "mean": totals / totals[PAIR_TOTALS.weight]}[reduction]
    shape = tokens.target.shape if reduction == "none" else ()
    loss, divergence, cross_entropy = (
        values[at].view(shape).to(dtype, copy=True)
        for at in (PAIR_TOTALS.loss, PAIR_TOTALS.divergence, PAIR_TOTALS.cross_entropy)
    )
    return Merged(
        value=loss,
        logsumexp=None,
        entropy=None,
        argmax=None,
        saved=saved.to(dtype),
        totals=None if reduction == "none" else totals.to(dtype),
        divergence=divergence,
        cross_entropy=cross_entropy if plan.options.cross_entropy else None,
    )


class _Classes(NamedTuple):
    """Of some rows, once their normalisers are known."""

    rows: slice
    v: Tensor
    q: Tensor
    p: Tensor
    ratio: Tensor  # log(Q / P)


class PairKernels(Rows):
    def _pairs(self, logits: Tensor, teacher: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        plan = self.plan
        live = (pieces(each[..., : plan.live]) for each in (logits, teacher))
        for (rows, x), (_, y) in zip(*live, strict=True):
            yield (
                rows,
                self._values(x, plan.squash)[1],
                self._values(y, plan.soft.teacher_squash)[1],
            )

    def pair_statistics(self, logits: Tensor, teacher: Tensor, tokens: Tokens) -> Tensor:
        plan, soft, slot = self.plan, self.plan.soft, self.plan.fields.slot
        buffer = faults.new_buffer(tokens, plan, self.dtype)
        records, target = faults.records(buffer, plan), tokens.target.view(-1, 1)
        own = RECORD.slots + plan.rank * plan.parts * slot.size
        for rows, *both in self._pairs(logits, teacher) if plan.live else ():
            is_target, counted = (
                self._is_target(target[rows]),
                target[rows] != plan.options.ignore_index,
            )
            peaks, gaps = [], []
            for values, at in zip(both, (RECORD.picked, plan.tail), strict=True):
                records[rows, at] = torch.where(counted & is_target, values, 0).sum(1)
                others = values.masked_fill(is_target, -math.inf)
                peaks.append(others.amax(1).clamp(min=torch.finfo(torch.float32).min))
                gaps.append(others - peaks[-1][:, None])
            q, p = torch.exp(gaps[0] * soft.gain), torch.exp(gaps[1] * soft.teacher_gain)
            under, apart = q if soft.beta else p, gaps[0] - soft.teacher_gain / soft.gain * gaps[1]
            sums = packed(
                slot,
                peak=peaks[0],
                total=torch.exp(gaps[0] * plan.gain).sum(1),
                soft_total=q.sum(1),
                teacher_peak=peaks[1],
                teacher_total=p.sum(1),
                cross=torch.where(under > 0, under * apart, 0).sum(1),
            )
            records[rows, own : own + slot.size] = torch.where(counted, sums, 0)
        return buffer

    def pair_merge(
        self, buffer: Tensor, tokens: Tokens, hard: Merged, mixture: Tensor | None, reduction: str
    ) -> Merged:
        return merge_pair(self.plan, buffer, tokens, hard, mixture, reduction)

    def _classes(self, logits: Tensor, teacher: Tensor, saved: Tensor) -> Iterator[_Classes]:
        soft, at = self.plan.soft, PAIR_SAVED
        for rows, v, u in self._pairs(logits, teacher) if self.plan.live else ():
            kept = saved[rows].split(1, dim=1)
            gap = (v - kept[at.peak]).clamp(min=FARTHEST)
            teacher_gap = (u - kept[at.teacher_peak]).clamp(min=FARTHEST)
            q = torch.exp(gap * soft.gain) * kept[at.share]
            p = torch.exp(teacher_gap * soft.teacher_gain) * kept[at.teacher_share]
            apart = gap - soft.teacher_gain / soft.gain * teacher_gap
            yield _Classes(rows, v, q, p, soft.gain * apart + kept[at.shift])

    def mixture(self, logits: Tensor, teacher: Tensor, tokens: Tokens, saved: Tensor) -> Tensor:
        sums, target = saved.new_zeros((2, len(saved))), tokens.target.view(-1, 1)
        for rows, _, q, p, ratio in self._classes(logits, teacher, saved):
            others = ~self._is_target(target[rows]) & (
                target[rows] != self.plan.options.ignore_index
            )
            of_q, of_p = _over_mixture(ratio, self.plan.soft.beta)
            sums[:, rows] = torch.where(others, torch.stack([q * of_q, p * of_p]), 0).sum(2)
        return sums

    def pair_gradient(
        self,
        logits: Tensor,
        teacher: Tensor,
        out: Tensor,
        tokens: Tokens,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        plan, soft, at, target = self.plan, self.plan.soft, PAIR_SAVED, tokens.target.view(-1, 1)
        of_loss = saved.new_zeros(()) if upstream.value is None else upstream.value
        if upstream.totals is not None:
            of_loss = of_loss / upstream.totals[TOTALS.weight]
        of_loss, destinations = (
            of_loss.reshape(-1, 1).expand_as(target),
            pieces(out[..., : plan.live]),
        )
        for rows, v, q, p, ratio in self._classes(logits, teacher, saved):
            kept = saved[rows].split(1, dim=1)
            if soft.beta == 0:
                grad = q - p
            elif soft.beta == 1:
                grad = q * (ratio - kept[at.mean])
            else:
                grad = (1 - soft.beta) * q * (_over_mixture(ratio, soft.beta)[0] - kept[at.mean])
            grad *= soft.soft_weight * soft.gain
            if soft.hard_weight:
                hard = torch.exp((v - kept[at.peak]) * plan.gain) * kept[at.hard_share]
                grad += soft.hard_weight * plan.gain * hard
            grad = torch.where(self._is_target(target[rows]), kept[at.at_target], grad)
            grad *= of_loss[rows] * plan.squash * (1 - v * v) if plan.squash else of_loss[rows]
            grad.masked_fill_(target[rows] == plan.options.ignore_index, 0)
            _, destination = next(destinations)
            destination.copy_(grad.view(destination.shape))
        out[..., plan.live :].zero_()

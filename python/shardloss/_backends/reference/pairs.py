"""The divergences' kernels in plain PyTorch. Q is the student, P the teacher and M their mixture.

Student and teacher go through the same arithmetic, so equal ones give exactly 0.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._backends.reference.rows import Rows, packed, pieces
from shardloss._buffer.fields import (
    CROSS_SCALE,
    FARTHEST,
    PAIR_SAVED,
    PAIR_TOTALS,
    RECORD,
    SAVED,
    TOTALS,
)
from shardloss._buffer.plan import FORWARD_KL, JSD, REVERSE_KL, TOTAL_VARIATION, Plan, Soft
from shardloss._buffer.tensors import Outputs, Results, Targets, Upstream
from shardloss._checks.buffer import new_buffer, records_of


class _Distribution(NamedTuple):
    """A row's softmax, from its slots and its target."""

    max_logit: Tensor
    drop: Tensor  # from each slot's maximum
    keep: Tensor  # the factor that goes with it
    gap: Tensor  # of the target
    own: Tensor  # the target's term of the sum
    rest: Tensor  # the others'

    @property
    def sum_exp(self) -> Tensor:
        return self.own + self.rest


def _distribution(maxima: Tensor, totals: Tensor, picked: Tensor, scale: float) -> _Distribution:
    lowest = torch.finfo(torch.float32).min
    maxima = torch.where(totals == 0, lowest, maxima)
    max_logit = torch.maximum(maxima.amax(1), picked)
    drop = (maxima - max_logit[:, None]).clamp(min=lowest)
    keep, gap = torch.exp(drop * scale), picked - max_logit
    return _Distribution(max_logit, drop, keep, gap, torch.exp(gap * scale), (keep * totals).sum(1))


def _apart(gap: Tensor, teacher_gap: Tensor, soft: Soft) -> Tensor:
    """A term of a slot's `cross`."""
    return gap * CROSS_SCALE - teacher_gap * (soft.teacher_scale / soft.scale * CROSS_SCALE)


def _log_ratio(gap: Tensor, teacher_gap: Tensor, shift: Tensor, soft: Soft) -> Tensor:
    """log(Q / P), kept finite. Where that changes it, Q or P is 0."""
    largest = torch.finfo(gap.dtype).max
    apart = _apart(gap.clamp(min=FARTHEST), teacher_gap.clamp(min=-largest), soft)
    return (apart * (soft.scale / CROSS_SCALE) + shift).clamp(max=largest)


def _over_mixture(ratio: Tensor, soft: Soft) -> tuple[Tensor, Tensor]:
    """From log(Q / P) to log(Q / M) and log(P / M)."""
    beta, rest = (ratio.new_full((), share) for share in (soft.beta, soft.one_minus_beta))
    of_smaller, of_larger = torch.where(ratio >= 0, beta, rest), torch.where(ratio >= 0, rest, beta)
    shrink = of_smaller * (-ratio.abs()).expm1()
    # The first form is exact for equal rows, and the second keeps a small mixture's digits.
    from_larger = torch.where(
        shrink > -0.5, shrink.log1p(), (of_larger + of_smaller * (-ratio.abs()).exp()).log()
    )
    return ratio.clamp(max=0) - from_larger, (-ratio).clamp(max=0) - from_larger


def _class_terms(plan: Plan, q: Tensor, p: Tensor, ratio: Tensor) -> tuple[Tensor, Tensor]:
    """Return the divergence's slope in Q, but for a constant, and the terms of its other sum."""
    if plan.divergence == TOTAL_VARIATION:
        return (q - p).sign() / 2, (q - p).abs() / 2
    of_q, of_p = _over_mixture(ratio, plan.soft)
    return of_q, p * of_p


def _terms(
    plan: Plan, buffer: Tensor, targets: Targets, hard: Outputs, sums: Tensor | None
) -> tuple[Tensor, Tensor]:
    at, soft, records = plan.fields.slot, plan.soft, records_of(buffer, plan)
    slots = records[:, RECORD.slots : plan.tail].unflatten(1, (-1, at.size)).unbind(2)
    q = _distribution(
        slots[at.max_logit], slots[at.soft_sum_exp], records[:, RECORD.picked], soft.scale
    )
    p = _distribution(
        slots[at.teacher_max], slots[at.teacher_sum_exp], records[:, plan.tail], soft.teacher_scale
    )
    excess = (p.own - q.own) + (p.rest - q.rest)
    shift = (excess.abs() / torch.minimum(q.sum_exp, p.sum_exp)).log1p() * excess.sign()
    (q_own, q_rest), (p_own, p_rest) = ((d.own / d.sum_exp, d.rest / d.sum_exp) for d in (q, p))
    # Q - P at the target. Near 1, the other classes have its digits.
    lead = torch.where(torch.minimum(q_own, p_own) > 0.5, p_rest - q_rest, q_own - p_own)
    others_q, others_p = (0, 0) if sums is None else sums

    if plan.divergence == TOTAL_VARIATION:
        mean, divergence = others_q + q_own * lead.sign() / 2, others_p + lead.abs() / 2
        at_target = q_own * (q_rest * lead.sign() / 2 - others_q)
    elif plan.divergence == JSD:
        of_q, of_p = _over_mixture(_log_ratio(q.gap, p.gap, shift, soft), soft)
        mean = others_q + q_own * of_q
        divergence = soft.beta * (others_p + p_own * of_p) + soft.one_minus_beta * mean
        at_target = soft.one_minus_beta * q_own * (q_rest * of_q - others_q)
    else:  # the mean of log(Q / P) under Q or under P
        under, totals = (q, slots[at.soft_sum_exp]) if soft.beta else (p, slots[at.teacher_sum_exp])
        cross = under.keep * (slots[at.cross] + totals * _apart(q.drop, p.drop, soft))
        cross = torch.where(under.keep * totals > 0, cross, 0).sum(1)
        scale = soft.scale / CROSS_SCALE
        others = cross / under.sum_exp * scale + under.rest * shift / under.sum_exp
        ratio = torch.where(under.own > 0, _apart(q.gap, p.gap, soft) * scale + shift, 0)
        mean = others + under.own / under.sum_exp * ratio
        if soft.beta:
            divergence, at_target = mean, q_own * (q_rest * ratio - others)
        else:
            divergence, at_target = 0 - mean, lead

    divergence, cross_entropy = (
        divergence.clamp(min=0),
        hard.results.value.flatten().to(buffer.dtype),
    )
    loss, at_target = soft.soft_weight * divergence, soft.soft_weight * soft.scale * at_target
    if soft.hard_weight:
        loss = loss + soft.hard_weight * cross_entropy
        at_target = at_target + soft.hard_weight * plan.scale * hard.saved[:, SAVED.at_target]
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
        max_logit=q.max_logit,
        teacher_max=p.max_logit,
        share=1 / q.sum_exp,
        teacher_share=1 / p.sum_exp,
        hard_share=1 / hard.saved[:, SAVED.sum_exp].to(buffer.dtype),
        shift=shift,
        mean=mean,
        at_target=at_target,
    )
    counted = targets.target.view(-1, 1) != plan.options.ignore_index
    return torch.where(counted, terms, 0).t().contiguous(), torch.where(counted, saved, 0)


def merge_pair(
    plan: Plan,
    buffer: Tensor,
    targets: Targets,
    hard: Outputs,
    sums: Tensor | None,
    reduction: str,
) -> Outputs:
    """It computes in the buffer's dtype. The results have that of `hard`."""
    terms, saved = _terms(plan, buffer, targets, hard, sums)
    dtype, totals = hard.saved.dtype, terms.sum(1)
    values = {"none": terms, "sum": totals, "mean": totals / totals[PAIR_TOTALS.weight]}[reduction]
    shape = targets.target.shape if reduction == "none" else ()
    loss, divergence, cross_entropy = (
        values[at].view(shape).to(dtype, copy=True)
        for at in (PAIR_TOTALS.loss, PAIR_TOTALS.divergence, PAIR_TOTALS.cross_entropy)
    )
    hard_loss = cross_entropy if plan.options.cross_entropy else None
    summed = None if reduction == "none" else totals.to(dtype)
    return Outputs(
        Results(loss, divergence=divergence, cross_entropy=hard_loss), saved.to(dtype), summed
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
        valid_width = (pieces(each[..., : plan.valid_width]) for each in (logits, teacher))
        for (rows, x), (_, y) in zip(*valid_width, strict=True):
            yield (
                rows,
                self._values(x, plan.tanh_scale)[1],
                self._values(y, plan.soft.teacher_tanh_scale)[1],
            )

    def pair_statistics(self, logits: Tensor, teacher: Tensor, targets: Targets) -> Tensor:
        plan, soft, slot = self.plan, self.plan.soft, self.plan.fields.slot
        buffer = new_buffer(targets, plan, self.dtype, self.ledger)
        records, target = records_of(buffer, plan), targets.target.view(-1, 1)
        own = RECORD.slots + plan.rank * plan.parts * slot.size
        for rows, *both in self._pairs(logits, teacher) if plan.valid_width else ():
            is_target, counted = (
                self._is_target(target[rows]),
                target[rows] != plan.options.ignore_index,
            )
            maxima, gaps = [], []
            for values, at in zip(both, (RECORD.picked, plan.tail), strict=True):
                records[rows, at] = torch.where(counted & is_target, values, 0).sum(1)
                others = values.masked_fill(is_target, -math.inf)
                maxima.append(others.amax(1).clamp(min=torch.finfo(torch.float32).min))
                gaps.append(others - maxima[-1][:, None])
            q, p = torch.exp(gaps[0] * soft.scale), torch.exp(gaps[1] * soft.teacher_scale)
            under, apart = (
                q if soft.beta else p,
                _apart(gaps[0], gaps[1], soft),
            )
            sums = packed(
                slot,
                max_logit=maxima[0],
                sum_exp=torch.exp(gaps[0] * plan.scale).sum(1),
                soft_sum_exp=q.sum(1),
                teacher_max=maxima[1],
                teacher_sum_exp=p.sum(1),
                cross=torch.where(under > 0, under * apart, 0).sum(1),
            )
            records[rows, own : own + slot.size] = torch.where(counted, sums, 0)
        return buffer

    def pair_merge(
        self,
        buffer: Tensor,
        targets: Targets,
        hard: Outputs,
        sums: Tensor | None,
        reduction: str,
    ) -> Outputs:
        return merge_pair(self.plan, buffer, targets, hard, sums, reduction)

    def _classes(self, logits: Tensor, teacher: Tensor, saved: Tensor) -> Iterator[_Classes]:
        soft, at = self.plan.soft, PAIR_SAVED
        for rows, v, u in self._pairs(logits, teacher) if self.plan.valid_width else ():
            kept = saved[rows].split(1, dim=1)
            gap, teacher_gap = v - kept[at.max_logit], u - kept[at.teacher_max]
            q = torch.exp(gap * soft.scale) * kept[at.share]
            p = torch.exp(teacher_gap * soft.teacher_scale) * kept[at.teacher_share]
            yield _Classes(rows, v, q, p, _log_ratio(gap, teacher_gap, kept[at.shift], soft))

    def pair_sums(self, logits: Tensor, teacher: Tensor, targets: Targets, saved: Tensor) -> Tensor:
        sums, target = saved.new_zeros((2, len(saved))), targets.target.view(-1, 1)
        for rows, _, q, p, ratio in self._classes(logits, teacher, saved):
            others = ~self._is_target(target[rows]) & (
                target[rows] != self.plan.options.ignore_index
            )
            slope, other = _class_terms(self.plan, q, p, ratio)
            sums[:, rows] = torch.where(others, torch.stack([q * slope, other]), 0).sum(2)
        return sums

    def pair_gradient(
        self,
        logits: Tensor,
        teacher: Tensor,
        out: Tensor,
        targets: Targets,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        plan, soft, at, target = self.plan, self.plan.soft, PAIR_SAVED, targets.target.view(-1, 1)
        of_loss = saved.new_zeros(()) if upstream.value is None else upstream.value
        if upstream.totals is not None:
            of_loss = of_loss / upstream.totals[TOTALS.weight]
        of_loss, destinations = (
            of_loss.reshape(-1, 1).expand_as(target),
            pieces(out[..., : plan.valid_width]),
        )
        for rows, v, q, p, ratio in self._classes(logits, teacher, saved):
            kept = saved[rows].split(1, dim=1)
            if plan.divergence == FORWARD_KL:
                grad = q - p
            elif plan.divergence == REVERSE_KL:
                grad = q * (ratio - kept[at.mean])
            else:
                grad = (
                    soft.one_minus_beta * q * (_class_terms(plan, q, p, ratio)[0] - kept[at.mean])
                )
            grad *= soft.soft_weight * soft.scale
            if soft.hard_weight:
                hard = torch.exp((v - kept[at.max_logit]) * plan.scale) * kept[at.hard_share]
                grad += soft.hard_weight * plan.scale * hard
            grad = torch.where(self._is_target(target[rows]), kept[at.at_target], grad)
            grad *= (
                of_loss[rows] * plan.tanh_scale * (1 - v * v) if plan.tanh_scale else of_loss[rows]
            )
            grad.masked_fill_(target[rows] == plan.options.ignore_index, 0)
            _, destination = next(destinations)
            destination.copy_(grad.view(destination.shape))
        out[..., plan.valid_width :].zero_()

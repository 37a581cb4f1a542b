"""The divergences' kernels. Q is the student, P the teacher and M their mixture.

The teacher's logits have the student's rows, and at least its valid columns. Both go through the
same arithmetic, so equal ones give exactly 0.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from shardloss._backends.reference.blocks import (
    Block,
    Softmax,
    cap_slope,
    first_slot,
    lowest,
    packed,
    slots_of,
)
from shardloss._backends.reference.rows import RowKernels, upstream_by_row
from shardloss._buffer.fields import (
    CROSS_SCALE,
    FARTHEST,
    LOWEST_OVERLAP_EXPONENT,
    PAIR_SAVED,
    PAIR_TOTALS,
    RECORD,
    SAVED,
    UNSCALED_OVERLAP_EXPONENT,
)
from shardloss._buffer.plan import ACCEPTANCE, FORWARD_KL, JSD, REVERSE_KL, Plan, Soft
from shardloss._buffer.tensors import Outputs, Results, Targets, Upstream
from shardloss._checks.buffer import new_buffer, records_of


def _apart(gap: Tensor, teacher_gap: Tensor, soft: Soft) -> Tensor:
    """Return a term of a slot's `cross`."""
    return gap * CROSS_SCALE - teacher_gap * (soft.teacher_scale / soft.scale * CROSS_SCALE)


def _log_ratio(gap: Tensor, teacher_gap: Tensor, shift: Tensor, soft: Soft) -> Tensor:
    """Return log(Q / P), kept finite. Where that changes it, Q or P is 0."""
    apart = _apart(gap.clamp(min=FARTHEST), teacher_gap.clamp(min=lowest(gap)), soft)
    return (apart * (soft.scale / CROSS_SCALE) + shift).clamp(max=-lowest(gap))


def _over_mixture(ratio: Tensor, soft: Soft) -> tuple[Tensor, Tensor]:
    """From log(Q / P), return log(Q / M) and log(P / M)."""
    beta, rest = (ratio.new_full((), share) for share in (soft.beta, soft.one_minus_beta))
    of_smaller = torch.where(ratio >= 0, beta, rest)
    of_larger = torch.where(ratio >= 0, rest, beta)
    drop = -ratio.abs()
    shrink = of_smaller * drop.expm1()
    # The first form is exact for equal rows, and the second keeps a small mixture's digits.
    mixture = shrink.log1p().where(shrink > -0.5, (of_larger + of_smaller * drop.exp()).log())
    return ratio.clamp(max=0) - mixture, (-ratio).clamp(max=0) - mixture


def _is_below(lead: Tensor) -> Tensor:
    """From Q - P, return whether Q is below P. A tie counts half on each side."""
    return (1 - lead.sign()) / 2


def _terms(plan: Plan, q: Tensor, p: Tensor, lead: Tensor, ratio: Tensor) -> Tensor:
    """Return the terms of the second read's sums. `lead` is Q - P, and `ratio` is log(Q / P).

    The JSD sums Q log(Q / M) and P log(P / M). The others sum Q where it is below P, Q where it is
    above, the distance and the overlap. Each pair adds up to 1, but only a sum has the digits of
    the smaller one.
    """
    if plan.divergence == JSD:
        of_q, of_p = _over_mixture(ratio, plan.soft)
        return torch.stack([q * of_q, p * of_p])
    is_below = _is_below(lead)
    return torch.stack([q * is_below, q * (1 - is_below), lead.abs() / 2, torch.minimum(q, p)])


def _in_range(tensor: Tensor, plan: Plan) -> Tensor:
    """The acceptance needs the digits of an overlap that float32 cannot hold."""
    return tensor.double() if plan.divergence == ACCEPTANCE else tensor


def new_sums(saved: Tensor, plan: Plan) -> Tensor:
    return _in_range(saved.new_zeros(4 if plan.sums_overlap else 2, len(saved)), plan)


def _normalised(
    student: Block, teacher: Block, saved: Tensor, plan: Plan
) -> tuple[Tensor, Tensor, Tensor]:
    """Return Q, P and log(Q / P)."""
    soft = plan.soft
    at = PAIR_SAVED
    kept = _in_range(saved[student.rows], plan).split(1, dim=1)
    gap = student.v - kept[at.max_logit]
    teacher_gap = teacher.v - kept[at.teacher_max]
    q = torch.exp(gap * soft.scale) * kept[at.share]
    p = torch.exp(teacher_gap * soft.teacher_scale) * kept[at.teacher_share]
    return q, p, _log_ratio(gap, teacher_gap, kept[at.shift], soft)


def _of_overlap(plan: Plan, sums: Tensor, at_target: Tensor) -> tuple[Tensor, ...]:
    """Return what `_divergence` does. `at_target` is the total variation's derivative."""
    below, above, distance, overlap = sums
    if plan.divergence != ACCEPTANCE:
        whole = distance + overlap  # 1 but for rounding, which must not lift the distance past 1
        zero = torch.zeros_like(whole)
        return distance / whole, at_target / whole, below / whole, above / whole, zero
    is_empty = overlap < 2.0**LOWEST_OVERLAP_EXPONENT
    divergence = (distance / overlap).log1p().masked_fill(is_empty, math.inf)
    overlap = overlap.masked_fill(is_empty | (distance == 0), math.inf)  # which gives no gradient
    exponent = (overlap.log2().floor() - UNSCALED_OVERLAP_EXPONENT).clamp(max=0)
    above = above * (exponent.exp2() / overlap)
    return divergence, at_target / overlap, below / overlap, above, exponent


def _divergence(
    plan: Plan, q: Softmax, p: Softmax, shift: Tensor, cross: Tensor, others: Tensor
) -> tuple[Tensor, ...]:
    """Return each row's divergence, its derivative in the target's z, and three of `PairSaved`.

    Those are `mean`, `above` and `exponent`. `others` are the second read's sums.
    """
    soft = plan.soft
    q_target = q.target / q.sum_exp
    p_target = p.target / p.sum_exp
    q_rest = q.rest / q.sum_exp
    # Q - P at the target. Near 1, the other classes have its digits.
    confident = torch.minimum(q_target, p_target) > 0.5
    lead = torch.where(confident, p.rest / p.sum_exp - q_rest, q_target - p_target)
    zero = torch.zeros_like(lead)

    if plan.reads_twice:
        ratio = _log_ratio(q.gap, p.gap, shift, soft)
        own = _terms(plan, q_target, p_target, lead, ratio)
        if plan.sums_overlap:
            return _of_overlap(plan, own + others, own[1] * others[0] - own[0] * others[1])
        mean, of_teacher = own + others
        at_target = soft.one_minus_beta * (own[0] * q_rest - q_target * others[0])
        return soft.beta * of_teacher + soft.one_minus_beta * mean, at_target, mean, zero, zero

    under = q if soft.beta else p  # a KL is the mean of log(Q / P) under one of them
    cross = under.keep * (cross + under.sums * _apart(q.drop, p.drop, soft))
    cross = cross.where(under.keep * under.sums > 0, 0).sum(0)
    scale = soft.scale / CROSS_SCALE
    others = cross / under.sum_exp * scale + under.rest * shift / under.sum_exp
    ratio = torch.where(under.target > 0, _apart(q.gap, p.gap, soft) * scale + shift, 0)
    mean = others + under.target / under.sum_exp * ratio
    if soft.beta:
        return mean, q_target * (q_rest * ratio - others), mean, zero, zero
    return 0 - mean, lead, mean, zero, zero


class PairKernels(RowKernels):
    def _pairs(
        self, logits: Tensor, teacher: Tensor, targets: Targets
    ) -> Iterator[tuple[Block, Block]]:
        return zip(
            self._blocks(logits, targets, self.plan.tanh_scale),
            self._blocks(teacher, targets, self.plan.soft.teacher_tanh_scale),
            strict=True,
        )

    def pair_statistics(self, logits: Tensor, teacher: Tensor, targets: Targets) -> Tensor:
        """Return this rank's share of the buffer. `merge` finds the cross-entropy in it."""
        plan = self.plan
        soft = plan.soft
        buffer = new_buffer(targets, plan, self.wide, self.ledger)
        records = records_of(buffer, plan)
        for block, teacher_block in self._pairs(logits, teacher, targets):
            max_logit, gap = block.gaps()
            teacher_max, teacher_gap = teacher_block.gaps()
            q = torch.exp(gap * soft.scale)
            p = torch.exp(teacher_gap * soft.teacher_scale)
            under = q if soft.beta else p
            slot = packed(
                plan.fields.slot,
                max_logit=max_logit,
                sum_exp=torch.exp(gap * plan.scale).sum(1),
                soft_sum_exp=q.sum(1),
                teacher_max=teacher_max,
                teacher_sum_exp=p.sum(1),
                cross=torch.where(under > 0, under * _apart(gap, teacher_gap, soft), 0).sum(1),
            )
            block.store(records, first_slot(plan), slot)
            block.store_target(records, RECORD.picked)
            teacher_block.store_target(records, plan.tail)
        return buffer

    def pair_sums(self, logits: Tensor, teacher: Tensor, targets: Targets, saved: Tensor) -> Tensor:
        """Return each row's sums of the `_terms`, over this rank's classes but the target."""
        sums = new_sums(saved, self.plan)
        for block, teacher_block in self._pairs(logits, teacher, targets):
            q, p, ratio = _normalised(block, teacher_block, saved, self.plan)
            terms = _terms(self.plan, q, p, q - p, ratio).masked_fill_(block.is_target, 0)
            block.store(sums.t(), 0, terms.sum(2).t())
        return sums

    def pair_merge(
        self,
        buffer: Tensor,
        targets: Targets,
        hard: Outputs,
        sums: Tensor | None,
        reduction: str,
    ) -> Outputs:
        """Find the results in the summed buffer, and in `hard`, which `merge` has made of it.

        If the plan reads twice, this runs for the normalisers alone, and then with the `pair_sums`.
        """
        plan = self.plan
        soft = plan.soft
        at = plan.fields.slot
        buffer = _in_range(buffer, plan)
        slots = slots_of(buffer, plan)
        picked = records_of(buffer, plan).t()
        q = Softmax(slots[at.max_logit], slots[at.soft_sum_exp], picked[RECORD.picked], soft.scale)
        p = Softmax(
            slots[at.teacher_max], slots[at.teacher_sum_exp], picked[plan.tail], soft.teacher_scale
        )
        excess = (p.target - q.target) + (p.rest - q.rest)
        shift = (excess.abs() / torch.minimum(q.sum_exp, p.sum_exp)).log1p() * excess.sign()
        sums = new_sums(shift, plan) if sums is None else sums
        divergence, at_target, mean, above, exponent = _divergence(
            plan, q, p, shift, slots[at.cross], sums
        )

        divergence = divergence.clamp(min=0)
        cross_entropy = hard.results.value.flatten()
        loss = soft.soft_weight * divergence
        at_target = soft.soft_weight * soft.scale * at_target
        if soft.hard_weight:
            loss += soft.hard_weight * cross_entropy
            at_target += soft.hard_weight * plan.scale * hard.saved[:, SAVED.at_target]
        counted = self._counted(targets.target.view(-1, 1))
        saved = packed(
            PAIR_SAVED,
            max_logit=q.max_logit,
            teacher_max=p.max_logit,
            share=1 / q.sum_exp,
            teacher_share=1 / p.sum_exp,
            hard_share=1 / hard.saved[:, SAVED.sum_exp],
            shift=shift,
            mean=mean,
            above=above,
            exponent=exponent,
            at_target=at_target,
        ).where(counted, 0)
        terms = packed(
            PAIR_TOTALS,
            loss=loss,
            weight=torch.ones_like(loss),
            faults=torch.zeros_like(loss),
            divergence=divergence,
            cross_entropy=cross_entropy,
        ).where(counted, 0)

        totals = terms.t().contiguous().sum(1)  # in an order that no number of threads changes
        values = {"none": terms, "sum": totals, "mean": totals / totals[PAIR_TOTALS.weight]}[
            reduction
        ]
        shape = targets.target.shape if reduction == "none" else ()
        loss, divergence, cross_entropy = (
            values[..., place].view(shape).to(self.wide, copy=True)
            for place in (PAIR_TOTALS.loss, PAIR_TOTALS.divergence, PAIR_TOTALS.cross_entropy)
        )
        hard_loss = cross_entropy if plan.options.cross_entropy else None
        return Outputs(
            Results(loss, divergence=divergence, cross_entropy=hard_loss),
            saved.to(self.wide),
            None if reduction == "none" else totals.to(self.wide),
        )

    def pair_gradient(
        self,
        logits: Tensor,
        teacher: Tensor,
        out: Tensor,
        targets: Targets,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        """Fill `out`, which may be `logits`."""
        plan = self.plan
        soft = plan.soft
        at = PAIR_SAVED
        of_loss = upstream_by_row(upstream, saved)[0]

        def gradient(block: Block, teacher_block: Block) -> Tensor:
            kept = _in_range(saved[block.rows], plan).split(1, dim=1)
            q, p, ratio = _normalised(block, teacher_block, saved, plan)
            if plan.divergence == FORWARD_KL:
                grad = q - p
            elif plan.divergence == REVERSE_KL:
                grad = q * (ratio - kept[at.mean])
            elif plan.divergence == JSD:
                of_q, _ = _over_mixture(ratio, soft)
                grad = soft.one_minus_beta * q * (of_q - kept[at.mean])
            else:
                is_below = _is_below(q - p)
                above = kept[at.above] / kept[at.exponent].exp2()
                grad = q * ((1 - is_below) * kept[at.mean] - is_below * above)
            grad *= soft.soft_weight * soft.scale
            if soft.hard_weight:
                hard = torch.exp((block.v - kept[at.max_logit]) * plan.scale) * kept[at.hard_share]
                grad += soft.hard_weight * plan.scale * hard
            grad = torch.where(block.is_target, kept[at.at_target], grad)
            grad *= block.take(of_loss) * cap_slope(block.v, plan.tanh_scale)
            return grad.where(block.counted, 0)

        self._fill(out, (gradient(*pair) for pair in self._pairs(logits, teacher, targets)))

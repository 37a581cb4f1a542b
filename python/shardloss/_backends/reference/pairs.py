"""The divergences' kernels. Q is the student, P the teacher and M their mixture.

The teacher's logits have the student's rows, and at least its valid columns. Both go through the
same arithmetic, so equal ones give exactly 0.
"""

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
from shardloss._buffer.fields import CROSS_SCALE, FARTHEST, PAIR_SAVED, PAIR_TOTALS, RECORD, SAVED
from shardloss._buffer.plan import FORWARD_KL, JSD, REVERSE_KL, TOTAL_VARIATION, Plan, Soft
from shardloss._buffer.tensors import Outputs, Results, Targets, Upstream
from shardloss._checks.buffer import new_buffer, records_of


def _pairs(
    kernels: RowKernels, logits: Tensor, teacher: Tensor, targets: Targets
) -> Iterator[tuple[Block, Block]]:
    return zip(
        kernels._blocks(logits, targets, kernels.plan.tanh_scale),
        kernels._blocks(teacher, targets, kernels.plan.soft.teacher_tanh_scale),
        strict=True,
    )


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


def _terms(plan: Plan, lead: Tensor, p: Tensor, ratio: Tensor) -> tuple[Tensor, Tensor]:
    """Return the divergence's slope in Q, but for a constant, and the terms of its other sum.

    `lead` is Q - P, and `ratio` is log(Q / P).
    """
    if plan.divergence == TOTAL_VARIATION:
        return lead.sign() / 2, lead.abs() / 2
    of_q, of_p = _over_mixture(ratio, plan.soft)
    return of_q, p * of_p


def _normalised(
    student: Block, teacher: Block, saved: Tensor, soft: Soft
) -> tuple[Tensor, Tensor, Tensor]:
    """Return Q, P and log(Q / P)."""
    at = PAIR_SAVED
    kept = saved[student.rows].split(1, dim=1)
    gap = student.v - kept[at.max_logit]
    teacher_gap = teacher.v - kept[at.teacher_max]
    q = torch.exp(gap * soft.scale) * kept[at.share]
    p = torch.exp(teacher_gap * soft.teacher_scale) * kept[at.teacher_share]
    return q, p, _log_ratio(gap, teacher_gap, kept[at.shift], soft)


def pair_statistics(
    kernels: RowKernels, logits: Tensor, teacher: Tensor, targets: Targets
) -> Tensor:
    """Return this rank's share of the buffer. `merge` finds the cross-entropy in it."""
    plan = kernels.plan
    soft = plan.soft
    buffer = new_buffer(targets, plan, kernels.wide, kernels.ledger)
    records = records_of(buffer, plan)
    for block, teacher_block in _pairs(kernels, logits, teacher, targets):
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


def pair_sums(
    kernels: RowKernels, logits: Tensor, teacher: Tensor, targets: Targets, saved: Tensor
) -> Tensor:
    """Return `[2, rows]` sums over this rank's classes but the target.

    The first is of Q times the divergence's slope. The second is of P log(P / M) in the JSD,
    and of abs(P - Q) / 2 in the total variation.
    """
    sums = saved.new_zeros(2, len(saved))
    for block, teacher_block in _pairs(kernels, logits, teacher, targets):
        q, p, ratio = _normalised(block, teacher_block, saved, kernels.plan.soft)
        slope, other = _terms(kernels.plan, q - p, p, ratio)
        terms = torch.stack([q * slope, other]).masked_fill_(block.is_target, 0)
        block.store(sums.t(), 0, terms.sum(2).t())
    return sums


def _divergence(
    plan: Plan, q: Softmax, p: Softmax, shift: Tensor, cross: Tensor, sums: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's divergence, the `mean` to save, and the derivative in the target's z."""
    soft = plan.soft
    q_target = q.target / q.sum_exp
    p_target = p.target / p.sum_exp
    q_rest = q.rest / q.sum_exp
    # Q - P at the target. Near 1, the other classes have its digits.
    confident = torch.minimum(q_target, p_target) > 0.5
    lead = torch.where(confident, p.rest / p.sum_exp - q_rest, q_target - p_target)

    if plan.reads_twice:
        others, other_sum = (0, 0) if sums is None else sums
        slope, other = _terms(plan, lead, p_target, _log_ratio(q.gap, p.gap, shift, soft))
        mean = others + q_target * slope
        divergence = other_sum + other
        if plan.divergence == JSD:
            divergence = soft.beta * divergence + soft.one_minus_beta * mean
        return divergence, mean, soft.one_minus_beta * q_target * (q_rest * slope - others)

    under = q if soft.beta else p  # a KL is the mean of log(Q / P) under one of them
    cross = under.keep * (cross + under.sums * _apart(q.drop, p.drop, soft))
    cross = cross.where(under.keep * under.sums > 0, 0).sum(0)
    scale = soft.scale / CROSS_SCALE
    others = cross / under.sum_exp * scale + under.rest * shift / under.sum_exp
    ratio = torch.where(under.target > 0, _apart(q.gap, p.gap, soft) * scale + shift, 0)
    mean = others + under.target / under.sum_exp * ratio
    if soft.beta:
        return mean, mean, q_target * (q_rest * ratio - others)
    return 0 - mean, mean, lead


def pair_merge(
    kernels: RowKernels,
    buffer: Tensor,
    targets: Targets,
    hard: Outputs,
    sums: Tensor | None,
    reduction: str,
) -> Outputs:
    """Find the results in the summed buffer, and in `hard`, which `merge` has made of it.

    If the plan reads twice, this runs for the normalisers alone, and then with the `pair_sums`.
    """
    plan = kernels.plan
    soft = plan.soft
    at = plan.fields.slot
    slots = slots_of(buffer, plan)
    picked = records_of(buffer, plan).t()
    q = Softmax(slots[at.max_logit], slots[at.soft_sum_exp], picked[RECORD.picked], soft.scale)
    p = Softmax(
        slots[at.teacher_max], slots[at.teacher_sum_exp], picked[plan.tail], soft.teacher_scale
    )
    excess = (p.target - q.target) + (p.rest - q.rest)
    shift = (excess.abs() / torch.minimum(q.sum_exp, p.sum_exp)).log1p() * excess.sign()
    divergence, mean, at_target = _divergence(plan, q, p, shift, slots[at.cross], sums)

    divergence = divergence.clamp(min=0)
    cross_entropy = hard.results.value.flatten()
    loss = soft.soft_weight * divergence
    at_target = soft.soft_weight * soft.scale * at_target
    if soft.hard_weight:
        loss += soft.hard_weight * cross_entropy
        at_target += soft.hard_weight * plan.scale * hard.saved[:, SAVED.at_target]
    counted = kernels._counted(targets.target.view(-1, 1))
    saved = packed(
        PAIR_SAVED,
        max_logit=q.max_logit,
        teacher_max=p.max_logit,
        share=1 / q.sum_exp,
        teacher_share=1 / p.sum_exp,
        hard_share=1 / hard.saved[:, SAVED.sum_exp],
        shift=shift,
        mean=mean,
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
    values = {"none": terms, "sum": totals, "mean": totals / totals[PAIR_TOTALS.weight]}[reduction]
    shape = targets.target.shape if reduction == "none" else ()
    loss, divergence, cross_entropy = (
        values[..., place].view(shape).to(kernels.wide, copy=True)
        for place in (PAIR_TOTALS.loss, PAIR_TOTALS.divergence, PAIR_TOTALS.cross_entropy)
    )
    hard_loss = cross_entropy if plan.options.cross_entropy else None
    return Outputs(
        Results(loss, divergence=divergence, cross_entropy=hard_loss),
        saved.to(kernels.wide),
        None if reduction == "none" else totals.to(kernels.wide),
    )


def pair_gradient(
    kernels: RowKernels,
    logits: Tensor,
    teacher: Tensor,
    out: Tensor,
    targets: Targets,
    saved: Tensor,
    upstream: Upstream,
) -> None:
    """Fill `out`, which may be `logits`."""
    plan = kernels.plan
    soft = plan.soft
    at = PAIR_SAVED
    of_loss = upstream_by_row(upstream, saved)[0]

    def gradient(block: Block, teacher_block: Block) -> Tensor:
        kept = saved[block.rows].split(1, dim=1)
        q, p, ratio = _normalised(block, teacher_block, saved, soft)
        if plan.divergence == FORWARD_KL:
            grad = q - p
        elif plan.divergence == REVERSE_KL:
            grad = q * (ratio - kept[at.mean])
        else:
            slope, _ = _terms(plan, q - p, p, ratio)
            grad = soft.one_minus_beta * q * (slope - kept[at.mean])
        grad *= soft.soft_weight * soft.scale
        if soft.hard_weight:
            hard = torch.exp((block.v - kept[at.max_logit]) * plan.scale) * kept[at.hard_share]
            grad += soft.hard_weight * plan.scale * hard
        grad = torch.where(block.is_target, kept[at.at_target], grad)
        grad *= block.take(of_loss) * cap_slope(block.v, plan.tanh_scale)
        return grad.where(block.counted, 0)

    kernels._fill(out, (gradient(*pair) for pair in _pairs(kernels, logits, teacher, targets)))

"""The kernels in plain PyTorch: the readable specification, for any device and for float64."""

import math

import torch
from torch import Tensor

from shardloss._backends.reference import bins as invariant
from shardloss._backends.reference.head import HeadKernels
from shardloss._backends.reference.ids import IdKernels, first_ids
from shardloss._backends.reference.pairs import PairKernels
from shardloss._backends.reference.rows import packed, pieces
from shardloss._backends.reference.support import SupportKernels
from shardloss._backends.reference.top import TopKernels
from shardloss._buffer.fields import FAULTS, RECORD, SAVED, TOTALS
from shardloss._buffer.tensors import Outputs, Reporting, Results, Targets, Upstream
from shardloss._checks import judge
from shardloss._checks.buffer import new_buffer, records_of, scales, target_weights

__all__ = ["Kernels", "describe", "first_ids"]


def describe() -> str:
    return "plain PyTorch"


class Kernels(IdKernels, SupportKernels, TopKernels, PairKernels, HeadKernels):
    name = "reference"

    def statistics(self, logits: Tensor, targets: Targets) -> Tensor:
        plan, options, slot = self.plan, self.plan.options, self.plan.fields.slot
        buffer = new_buffer(targets, plan, self.dtype, self.ledger)
        if plan.valid_width == 0:
            return buffer
        records = records_of(buffer, plan)
        own = RECORD.slots + plan.rank * plan.parts * slot.size
        scale, target = (
            scales(targets, plan, self.dtype)[:, None],
            targets.target.view(-1, 1),
        )
        for rows, block in pieces(logits):
            (x, v), is_target = self._values(block, plan.tanh_scale), self._is_target(target[rows])
            others = v.masked_fill(is_target, -math.inf)
            max_logit = others.amax(1).clamp(min=self.lowest)
            gap = others - max_logit[:, None]
            exp = torch.exp(gap * scale[rows])
            sums = {"max_logit": max_logit, "sum_exp": exp.sum(1)}
            if options.label_smoothing:
                weights = torch.where(is_target, 0, self._class_weights(targets, gap))
                sum_logits = (gap.masked_fill(is_target, 0) * weights).sum(1)
                sums.update(sum_logits=sum_logits, sum_weights=weights.sum(1))
            if options.entropy:
                sums.update(moment=(exp * gap.clamp(min=self.lowest)).sum(1))
            if options.argmax:
                best, column = x.max(1)
                sums.update(best=best, winner=(column + plan.start + 1).to(self.dtype))
            counted = target[rows] != options.ignore_index
            records[rows, RECORD.picked] = torch.where(counted & is_target, v, 0).sum(1)
            fields = packed(slot, **sums)
            if options.invariant:
                bins = invariant.binned(others, max_logit[:, None], scale[rows])
                fields = torch.cat([fields, invariant.packed(bins.sum(1))], 1)
            records[rows, own : own + slot.size] = torch.where(counted, fields, 0)
        return buffer

    def merge(self, buffer: Tensor, targets: Targets, reporting: Reporting) -> Outputs:
        plan, options, at = self.plan, self.plan.options, self.plan.fields.slot
        records = records_of(buffer, plan)
        slots = records[:, RECORD.slots : plan.tail].unflatten(1, (-1, at.size)).unbind(2)
        counted = targets.target.flatten() != options.ignore_index
        scale = scales(targets, plan, self.dtype)

        maxima = torch.where(slots[at.sum_exp] == 0, self.lowest, slots[at.max_logit])
        picked = records[:, RECORD.picked]
        max_logit = torch.maximum(maxima.amax(1), picked)
        drop, gap = (maxima - max_logit[:, None]).clamp(min=self.lowest), picked - max_logit
        keep, own = torch.exp(drop * scale[:, None]), torch.exp(gap * scale)
        rest = (keep * slots[at.sum_exp]).sum(1)
        if options.invariant:
            exact = invariant.merged(torch.stack(slots[at.bins :], 2), maxima, scale[:, None])
            rest = torch.where(rest.isnan(), rest, exact * torch.exp(drop.amax(1) * scale))
        sum_exp = own + rest
        log_sum = torch.where(gap == 0, rest.log1p(), sum_exp.log())
        logsumexp = scale * max_logit + log_sum

        weight = target_weights(targets, plan, self.dtype)
        # A log-probability is the loss of a class that weighs -1.
        on_target = (
            -weight if options.kind == "token_stats" else weight * (1 - options.label_smoothing)
        )
        value, on_all = on_target * (log_sum - scale * gap), torch.zeros_like(max_logit)
        if options.label_smoothing:
            share = options.label_smoothing / max(plan.classes, 1)
            sum_weights = slots[at.sum_weights].sum(1) + weight
            sum_logits = (slots[at.sum_logits] + slots[at.sum_weights] * drop).sum(1) + weight * gap
            value = value + share * (sum_weights * log_sum - scale * sum_logits)
            on_all = share * sum_weights
        if options.z_loss:
            value = value + options.z_loss * logsumexp.square()
            on_all = on_all + 2 * options.z_loss * logsumexp
        excess = torch.zeros_like(max_logit)
        if options.entropy:
            moment = (keep * slots[at.moment] + keep * slots[at.sum_exp] * drop).sum(1)
            excess = -scale * (moment + own * gap.clamp(min=self.lowest)) / sum_exp
        argmax = None
        if options.argmax:
            winner = slots[at.winner]
            best = torch.where(winner == 0, -math.inf, slots[at.best])
            losing = (winner == 0) | (best < best.amax(1, keepdim=True))
            argmax = (winner.masked_fill(losing, math.inf).amin(1) - 1).long()

        def per_token(values: Tensor, ignored: int = 0) -> Tensor:
            shape = targets.target.shape
            return torch.where(counted.view(shape), values.view(shape), ignored)

        buffer[FAULTS] = judge.count_faults(judge.findings(buffer, targets, plan))
        value = per_token(value)
        loss, weight = value.sum(), per_token(weight).sum()
        coefficients = {
            "on_softmax": on_target + on_all,
            "at_target": (on_all * own - on_target * rest) / sum_exp,
        }
        saved = packed(SAVED, max_logit=max_logit, sum_exp=sum_exp, excess=excess, **coefficients)
        totals = packed(TOTALS, loss=loss, weight=weight, faults=buffer[FAULTS])
        results = Results(
            value={"none": value, "sum": loss, "mean": loss / weight}[options.reduction],
            logsumexp=per_token(logsumexp) if options.kind == "token_stats" else None,
            entropy=per_token(log_sum + excess) if options.entropy else None,
            ids=None if argmax is None else per_token(argmax, -1),
        )
        return Outputs(
            results,
            saved=torch.where(counted[:, None], saved, 0),
            totals=None if options.reduction == "none" else totals,
        )

    def gradient(
        self,
        logits: Tensor,
        out: Tensor,
        targets: Targets,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        plan = self.plan
        out[..., plan.valid_width :].zero_()
        if plan.valid_width == 0:
            return
        target = targets.target.view(-1, 1)
        for (rows, block), (_, destination) in zip(pieces(logits), pieces(out), strict=True):
            (_, v), is_target = self._values(block, plan.tanh_scale), self._is_target(target[rows])
            grad = self._gradient(v, is_target, rows, targets, saved, upstream)
            valid_width = destination[..., : plan.valid_width]
            valid_width.copy_(grad.view(valid_width.shape))

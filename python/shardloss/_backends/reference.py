"""The kernels in plain PyTorch: the readable specification, for any device and for float64."""

import math

import torch
from torch import Tensor

from shardloss._backends.reference_ids import IdKernels, first_ids
from shardloss._backends.reference_pairs import PairKernels
from shardloss._backends.reference_rows import packed, pieces
from shardloss._backends.reference_top import TopKernels
from shardloss._contract import faults
from shardloss._contract.fields import FAULTS, RECORD, SAVED, TOTALS
from shardloss._contract.plan import Merged, Reporting, Tokens, Upstream

__all__ = ["Kernels", "describe", "first_ids"]


def describe() -> str:
    return "plain PyTorch"


class Kernels(IdKernels, TopKernels, PairKernels):
    name = "reference"

    def statistics(self, logits: Tensor, tokens: Tokens) -> Tensor:
        plan, options, slot = self.plan, self.plan.options, self.plan.fields.slot
        buffer = faults.new_buffer(tokens, plan, self.dtype)
        if plan.live == 0:
            return buffer
        records = faults.records(buffer, plan)
        own = RECORD.slots + plan.rank * plan.parts * slot.size
        gain, target = faults.gains(tokens, plan, self.dtype)[:, None], tokens.target.view(-1, 1)
        for rows, block in pieces(logits):
            (x, v), is_target = self._values(block, plan.squash), self._is_target(target[rows])
            others = v.masked_fill(is_target, -math.inf)
            peak = others.amax(1).clamp(min=self.lowest)
            gap = others - peak[:, None]
            exp = torch.exp(gap * gain[rows])
            sums = {"peak": peak, "total": exp.sum(1)}
            if options.label_smoothing:
                weights = torch.where(is_target, 0, self._class_weights(tokens, gap))
                spread = (gap.masked_fill(is_target, 0) * weights).sum(1)
                sums.update(spread=spread, mass=weights.sum(1))
            if options.entropy:
                sums.update(moment=(exp * gap.clamp(min=self.lowest)).sum(1))
            if options.argmax:
                best, column = x.max(1)
                sums.update(best=best, winner=(column + plan.start + 1).to(self.dtype))
            counted = target[rows] != options.ignore_index
            records[rows, RECORD.picked] = torch.where(counted & is_target, v, 0).sum(1)
            records[rows, own : own + slot.size] = torch.where(counted, packed(slot, **sums), 0)
        return buffer

    def merge(self, buffer: Tensor, tokens: Tokens, reporting: Reporting) -> Merged:
        plan, options, at = self.plan, self.plan.options, self.plan.fields.slot
        records = faults.records(buffer, plan)
        slots = records[:, RECORD.slots : plan.tail].unflatten(1, (-1, at.size)).unbind(2)
        counted = tokens.target.flatten() != options.ignore_index
        gain = faults.gains(tokens, plan, self.dtype)

        peaks = torch.where(slots[at.total] == 0, self.lowest, slots[at.peak])
        picked = records[:, RECORD.picked]
        peak = torch.maximum(peaks.amax(1), picked)
        drop, gap = (peaks - peak[:, None]).clamp(min=self.lowest), picked - peak
        keep, own = torch.exp(drop * gain[:, None]), torch.exp(gap * gain)
        rest = (keep * slots[at.total]).sum(1)
        total = own + rest
        log_total = torch.where(gap == 0, rest.log1p(), total.log())
        logsumexp = gain * peak + log_total

        weight = faults.target_weights(tokens, plan, self.dtype)
        # A log-probability is the loss of a class that weighs -1.
        on_target = -weight if options.token_stats else weight * (1 - options.label_smoothing)
        value, on_all = on_target * (log_total - gain * gap), torch.zeros_like(peak)
        if options.label_smoothing:
            share = options.label_smoothing / max(plan.classes, 1)
            mass = slots[at.mass].sum(1) + weight
            spread = (slots[at.spread] + slots[at.mass] * drop).sum(1) + weight * gap
            value = value + share * (mass * log_total - gain * spread)
            on_all = share * mass
        if options.z_loss:
            value = value + options.z_loss * logsumexp.square()
            on_all = on_all + 2 * options.z_loss * logsumexp
        excess = torch.zeros_like(peak)
        if options.entropy:
            moment = (keep * slots[at.moment] + keep * slots[at.total] * drop).sum(1)
            excess = -gain * (moment + own * gap.clamp(min=self.lowest)) / total
        argmax = None
        if options.argmax:
            winner = slots[at.winner]
            best = torch.where(winner == 0, -math.inf, slots[at.best])
            losing = (winner == 0) | (best < best.amax(1, keepdim=True))
            argmax = (winner.masked_fill(losing, math.inf).amin(1) - 1).long()

        def per_token(values: Tensor, ignored: int = 0) -> Tensor:
            shape = tokens.target.shape
            return torch.where(counted.view(shape), values.view(shape), ignored)

        buffer[FAULTS] = faults.count_faults(faults.findings(buffer, tokens, plan))
        value = per_token(value)
        loss, weight = value.sum(), per_token(weight).sum()
        coefficients = {
            "on_softmax": on_target + on_all,
            "at_target": (on_all * own - on_target * rest) / total,
        }
        saved = packed(SAVED, peak=peak, total=total, excess=excess, **coefficients)
        totals = packed(TOTALS, loss=loss, weight=weight, faults=buffer[FAULTS])
        return Merged(
            value={"none": value, "sum": loss, "mean": loss / weight}[options.reduction],
            logsumexp=per_token(logsumexp) if options.token_stats else None,
            entropy=per_token(log_total + excess) if options.entropy else None,
            argmax=None if argmax is None else per_token(argmax, -1),
            saved=torch.where(counted[:, None], saved, 0),
            totals=None if options.reduction == "none" else totals,
        )

    def gradient(
        self, logits: Tensor, out: Tensor, tokens: Tokens, saved: Tensor, upstream: Upstream
    ) -> None:
        plan, options = self.plan, self.plan.options
        out[..., plan.live :].zero_()
        if plan.live == 0:
            return
        gain, target = faults.gains(tokens, plan, self.dtype)[:, None], tokens.target.view(-1, 1)
        of_value, of_logsumexp, of_entropy = (
            torch.zeros_like(gain) if grad is None else grad.reshape(-1, 1).expand_as(gain)
            for grad in (upstream.value, upstream.logsumexp, upstream.entropy)
        )
        if upstream.totals is not None:
            of_value = of_value / upstream.totals[TOTALS.weight]

        for (rows, block), (_, destination) in zip(pieces(logits), pieces(out), strict=True):
            kept, (_, v) = saved[rows].split(1, dim=1), self._values(block, plan.squash)
            shifted = (v - kept[SAVED.peak]) * gain[rows]
            is_target = self._is_target(target[rows])
            factor = torch.where(is_target, 0, of_value[rows] * kept[SAVED.on_softmax])
            factor = factor + of_logsumexp[rows]
            if upstream.entropy is not None:
                # Below the clamp the probability is 0, and 0 * -inf must not become NaN.
                factor = factor - of_entropy[rows] * (shifted.clamp(min=-1e3) + kept[SAVED.excess])
            grad = shifted.exp() * (factor / kept[SAVED.total])
            if options.label_smoothing:
                share = options.label_smoothing / plan.classes
                grad -= of_value[rows] * share * self._class_weights(tokens, grad)
            grad += torch.where(is_target, of_value[rows] * kept[SAVED.at_target], 0)
            grad *= gain[rows] * plan.squash * (1 - v * v) if plan.squash else gain[rows]
            grad.masked_fill_(target[rows] == options.ignore_index, 0)
            live = destination[..., : plan.live]
            live.copy_(grad.view(live.shape))

"""The kernels in plain PyTorch: the readable specification, for any device and for float64."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from shardloss._contract import faults
from shardloss._contract.fields import RECORD, SAVED, TOTALS
from shardloss._contract.plan import Merged, Plan, Tokens, Upstream

_BLOCK_ELEMENTS = 1 << 21  # bounds the float32 temporaries


def _blocks(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields runs of rows, each with a view of them."""
    first, step = 0, max(1, _BLOCK_ELEMENTS // max(logits.shape[-1], 1))
    grid = logits if logits.dim() == 3 else logits[None]
    for slab in grid.split(max(1, step // max(grid.shape[1], 1))):
        for block in slab.split(step, dim=1):
            count = block.shape[0] * block.shape[1]
            yield slice(first, first + count), block
            first += count


def _packed(offsets: tuple[int, ...], **columns: Tensor) -> Tensor:
    """The columns side by side, each at the offset of its name."""
    return torch.stack([columns[n] for n in sorted(columns, key=lambda n: getattr(offsets, n))], -1)


class Kernels:
    def __init__(self, plan: Plan, dtype: torch.dtype, device: torch.device) -> None:
        self.plan, self.asserts = plan, device.type != "cpu"
        self.dtype = torch.promote_types(dtype, torch.float32)
        self.lowest = torch.finfo(self.dtype).min

    def _values(self, block: Tensor) -> tuple[Tensor, Tensor]:
        """The live columns as `x` and as `v`."""
        x = block[..., : self.plan.live].flatten(0, 1).to(self.dtype)
        return x, torch.tanh(x * self.plan.squash) if self.plan.squash else x

    def _class_weights(self, tokens: Tokens, like: Tensor) -> Tensor:
        if tokens.weight is None:
            return like.new_ones(self.plan.live)
        return tokens.weight[self.plan.start : self.plan.start + self.plan.live]

    def _is_target(self, target: Tensor) -> Tensor:
        """From `[rows, 1]` to `[rows, live]`."""
        return torch.arange(self.plan.live, device=target.device) == target - self.plan.start

    def statistics(self, logits: Tensor, tokens: Tokens) -> Tensor:
        plan, options, slot = self.plan, self.plan.options, self.plan.fields.slot
        buffer = faults.new_buffer(tokens, plan, self.dtype)
        if plan.live == 0:
            return buffer
        records = faults.records(buffer, plan)
        own = RECORD.slots + plan.rank * plan.parts * slot.size
        gain, target = faults.gains(tokens, plan, self.dtype)[:, None], tokens.target.view(-1, 1)
        for rows, block in _blocks(logits):
            (x, v), is_target = self._values(block), self._is_target(target[rows])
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
            records[rows, own : own + slot.size] = torch.where(counted, _packed(slot, **sums), 0)
        return buffer

    def merge(self, buffer: Tensor, tokens: Tokens) -> Merged:
        plan, options, at = self.plan, self.plan.options, self.plan.fields.slot
        records = faults.records(buffer, plan)
        slots = records[:, RECORD.slots :].unflatten(1, (-1, at.size)).unbind(2)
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

        value, found = per_token(value), faults.count_faults(buffer, tokens, plan)
        loss, weight = value.sum(), per_token(weight).sum()
        coefficients = {
            "on_softmax": on_target + on_all,
            "at_target": (on_all * own - on_target * rest) / total,
        }
        saved = _packed(SAVED, peak=peak, total=total, excess=excess, **coefficients)
        return Merged(
            value={"none": value, "sum": loss, "mean": loss / weight}[options.reduction],
            logsumexp=per_token(logsumexp) if options.token_stats else None,
            entropy=per_token(log_total + excess) if options.entropy else None,
            argmax=None if argmax is None else per_token(argmax, -1),
            saved=torch.where(counted[:, None], saved, 0),
            totals=_packed(TOTALS, loss=loss, weight=weight, faults=found),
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

        for (rows, block), (_, destination) in zip(_blocks(logits), _blocks(out), strict=True):
            kept, (_, v) = saved[rows].split(1, dim=1), self._values(block)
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

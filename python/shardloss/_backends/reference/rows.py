"""The three kernels of every loss: `statistics`, `merge` and `gradient`."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from shardloss._backends.reference import bins
from shardloss._backends.reference.blocks import (
    Block,
    Softmax,
    cap_slope,
    capped,
    first_slot,
    lowest,
    packed,
    runs_of_rows,
    slots_of,
)
from shardloss._buffer.fields import FAULTS, NOTES, PROJECTIONS, RECORD, SAVED, TOTALS
from shardloss._buffer.plan import Plan
from shardloss._buffer.tensors import Outputs, Reporting, Results, Targets, Upstream
from shardloss._checks import faults, judge, ledger
from shardloss._checks.buffer import hashed, new_buffer, records_of, scales, target_weights
from shardloss._checks.ledger import Ledger


def upstream_by_row(upstream: Upstream, saved: Tensor) -> Tensor:
    """Return `[3, rows]` gradients: of the value, the log-sum-exp and the entropy."""
    *grads, totals = upstream
    by_row = saved.new_zeros(3, len(saved))
    for index, grad in enumerate(grads):
        if grad is not None:
            by_row[index] = grad if totals is None else grad / totals[TOTALS.weight]
    return by_row


class RowKernels:
    """A plan, with all else that does not change between calls.

    `logits` and `out` are `[rows, width]` or `[outer, inner, width]`, with any strides. `out` has
    the logits' dtype, or 16 bits beside float32 logits. A kernel's name has no underscore in front.
    """

    ledger: Ledger | None = None  # of a group; the statistics move its notes into the buffer

    def __init__(self, plan: Plan, dtype: torch.dtype, device: torch.device) -> None:
        self.plan = plan
        self.dtype = dtype  # of the logits
        self.wide = torch.promote_types(dtype, torch.float32)  # of the buffer and the results
        self.device = device

    @property
    def asserts(self) -> bool:
        """Whether a fault stops the device. If not, the host must read the count of faults."""
        return self.device.type != "cpu"

    def statistics(self, logits: Tensor, targets: Targets) -> Tensor:
        """Return this rank's share of the buffer. Maxima for `select` may follow it."""
        return self._statistics(self._blocks(logits, targets, self.plan.tanh_scale), targets)

    def merge(self, buffer: Tensor, targets: Targets, reporting: Reporting) -> Outputs:
        """Find the results and the faults in the summed buffer."""
        plan = self.plan
        options = plan.options
        at = plan.fields.slot
        slots = slots_of(buffer, plan)
        scale = self._scales(targets)
        picked = records_of(buffer, plan)[:, RECORD.picked]
        row = Softmax(slots[at.max_logit], slots[at.sum_exp], picked, scale)
        if options.invariant:
            exact = bins.merged(slots[at.bins :], row.maxima, scale) * row.keep.amax(0)
            row.rest = torch.where(row.rest.isnan(), row.rest, exact)
        log_sum = torch.where(row.gap == 0, row.rest.log1p(), row.sum_exp.log())
        logsumexp = scale * row.max_logit + log_sum

        weight = target_weights(targets, plan, self.wide)
        # A log-probability is the loss of a class that weighs -1.
        on_target = weight * (-1 if options.kind == "token_stats" else 1 - options.label_smoothing)
        on_all = excess = torch.zeros_like(log_sum)
        value = on_target * (log_sum - scale * row.gap)
        if options.label_smoothing:
            share = options.label_smoothing / max(plan.classes, 1)
            sum_weights = slots[at.sum_weights].sum(0) + weight
            sum_logits = (slots[at.sum_logits] + slots[at.sum_weights] * row.drop).sum(0)
            value += share * (sum_weights * log_sum - scale * (sum_logits + weight * row.gap))
            on_all = share * sum_weights
        if options.z_loss:
            value += options.z_loss * logsumexp.square()
            on_all = on_all + 2 * options.z_loss * logsumexp
        if options.entropy:
            moment = (row.keep * slots[at.moment] + row.keep * row.sums * row.drop).sum(0)
            excess = -scale * (moment + row.target * row.gap.clamp(min=lowest(scale))) / row.sum_exp

        counted = self._counted(targets.target)

        def per_token(values: Tensor, ignored: int = 0) -> Tensor:
            return torch.where(counted, values.view(counted.shape), ignored)

        argmax = None
        if options.argmax:
            winner = slots[at.winner]
            best = slots[at.best].masked_fill(winner == 0, -math.inf)
            losing = (winner == 0) | (best < best.amax(0))
            argmax = per_token(winner.masked_fill(losing, math.inf).amin(0).long() - 1, -1)

        buffer[FAULTS] = judge.count_faults(judge.findings(buffer, targets, plan))
        value = per_token(value)
        loss = value.sum()
        weight = per_token(weight).sum()
        results = Results(
            value={"none": value, "sum": loss, "mean": loss / weight}[options.reduction],
            logsumexp=per_token(logsumexp) if options.kind == "token_stats" else None,
            entropy=per_token(log_sum + excess) if options.entropy else None,
            ids=argmax,
        )
        saved = packed(
            SAVED,
            max_logit=row.max_logit,
            sum_exp=row.sum_exp,
            on_softmax=on_target + on_all,
            at_target=(on_all * row.target - on_target * row.rest) / row.sum_exp,
            excess=excess,
        ).where(counted.view(-1, 1), 0)
        totals = packed(TOTALS, loss=loss, weight=weight, faults=buffer[FAULTS])
        return Outputs(results, saved, None if options.reduction == "none" else totals)

    def gradient(
        self, logits: Tensor, out: Tensor, targets: Targets, saved: Tensor, upstream: Upstream
    ) -> None:
        """Fill `out`, which may be `logits`."""
        blocks = self._blocks(logits, targets, self.plan.tanh_scale)
        self._fill(out, (self._gradient(block, targets, saved, upstream) for block in blocks))

    def note_upstream(
        self, targets: Targets, saved: Tensor, upstream: Upstream, section: int
    ) -> None:
        """Add a backward pass to a `section` of the ledger."""
        assert self.ledger is not None
        notes = self.ledger.sections[section]
        target = targets.target.flatten()
        counted = self._counted(target)
        # Every back end finds the same largest logit, which tells this call from others.
        top = (saved[:, SAVED.max_logit].float() + 0.0).view(torch.int32).long()
        salt = top * faults.DIGEST_FACTORS[2] + self.ledger.turn() * ledger.TURN_FACTOR
        mixed = hashed(target, torch.arange(len(target), device=target.device), salt) * counted
        digests = notes[ledger.DIGESTS].view(torch.int32)
        added = torch.stack([mixed, mixed >> ledger.CALLS_SHIFT]).sum(1)
        digests.copy_(digests + added & ledger.CALLS_MASK)

        grads = (upstream_by_row(upstream, saved) * self._scales(targets)).where(counted, 0)
        bits = torch.arange(3 * PROJECTIONS, device=target.device).view(3, -1, 1) + 16
        signs = 1 - 2 * (mixed >> bits & 1)
        notes[NOTES.passes] += 1
        notes[NOTES.squares] += grads.square().sum()
        notes[NOTES.projections :] += (grads[:, None] * signs).sum((0, 2))

    def _counted(self, ids: Tensor) -> Tensor:
        return ids != self.plan.options.ignore_index

    def _capped(self, x: Tensor, targets: Targets) -> Tensor:
        """Return the `v` of a few logits, by the same `tanh` as in `statistics`."""
        return capped(x, self.plan.tanh_scale)

    def _scales(self, targets: Targets) -> Tensor:
        return scales(targets, self.plan, self.wide)

    def _class_weights(self, block: Block, targets: Targets) -> Tensor:
        if targets.weight is None:
            return block.v.new_ones(())
        return targets.weight[self.plan.start + block.columns]

    def _blocks(self, logits: Tensor, targets: Targets, tanh_scale: float) -> Iterator[Block]:
        columns = torch.arange(self.plan.valid_width, device=logits.device)
        for rows, run in runs_of_rows(logits, self.plan):
            x = run.flatten(0, 1).to(self.wide)
            target = targets.target.view(-1, 1)[rows]
            is_target = columns == target - self.plan.start
            yield Block(x, capped(x, tanh_scale), columns, is_target, self._counted(target), rows)

    def _fill(self, out: Tensor, grads: Iterable[Tensor]) -> None:
        """Write the gradients of all `_blocks`, and zeros for the padding."""
        for (_, run), grad in zip(runs_of_rows(out, self.plan), grads, strict=True):
            run.copy_(grad.view(run.shape))
        out[..., self.plan.valid_width :].zero_()

    def _statistics(self, blocks: Iterable[Block], targets: Targets) -> Tensor:
        plan = self.plan
        buffer = new_buffer(targets, plan, self.wide, self.ledger)
        records = records_of(buffer, plan)
        for block in blocks:
            scale = block.take(self._scales(targets))
            max_logit, gap = block.gaps()
            exp = torch.exp(gap * scale)
            sums = {"max_logit": max_logit, "sum_exp": block.sum(exp)}
            if plan.options.label_smoothing:
                weights = self._class_weights(block, targets).where(~block.is_target, 0)
                sums["sum_logits"] = block.sum(gap.masked_fill(block.is_target, 0) * weights)
                sums["sum_weights"] = block.sum(weights)
            if plan.options.entropy:
                sums["moment"] = block.sum(exp * gap.clamp(min=lowest(gap)))
            if plan.options.argmax:
                sums["best"] = best = block.max(block.x)
                winners = (block.columns + plan.start + 1).to(self.wide)
                losing = (block.x < block.spread(best)) | (block.columns >= plan.valid_width)
                sums["winner"] = -block.max(torch.where(losing, -math.inf, -winners))
                sums["winner"].nan_to_num_(posinf=0)  # a row of no entries has none
            slot = packed(plan.fields.slot, **sums)
            if plan.options.invariant:
                digits = bins.digits(block.others(), block.spread(max_logit), scale)
                slot = torch.cat([slot, bins.packed(block.sum(digits))], 1)
            block.store(records, first_slot(plan), slot)
            block.store_target(records, RECORD.picked)
        return buffer

    def _gradient(
        self, block: Block, targets: Targets, saved: Tensor, upstream: Upstream
    ) -> Tensor:
        plan = self.plan
        scale = block.take(self._scales(targets))
        of_value, of_logsumexp, of_entropy = map(block.take, upstream_by_row(upstream, saved))
        kept = [block.take(column) for column in saved.unbind(1)]
        shifted = (block.v - kept[SAVED.max_logit]) * scale
        factor = torch.where(block.is_target, 0, of_value * kept[SAVED.on_softmax]) + of_logsumexp
        if upstream.entropy is not None:
            # Below the clamp the probability is 0, and 0 * -inf must not become NaN.
            factor = factor - of_entropy * (shifted.clamp(min=-1e3) + kept[SAVED.excess])
        grad = shifted.exp() * (factor / kept[SAVED.sum_exp])
        if smoothing := plan.options.label_smoothing:
            grad -= of_value * (smoothing / plan.classes) * self._class_weights(block, targets)
        grad += torch.where(block.is_target, of_value * kept[SAVED.at_target], 0)
        grad *= scale * cap_slope(block.v, plan.tanh_scale)
        return grad.masked_fill_(~block.spread(block.counted[:, 0]), 0)

    def _logprobs(self, v: Tensor, targets: Targets, saved: Tensor) -> Tensor:
        """Return the log-probabilities of some classes of each row."""
        shifted = (v - saved[:, SAVED.max_logit, None]) * self._scales(targets)[:, None]
        return (shifted - saved[:, SAVED.sum_exp, None].log()).clamp(max=0)

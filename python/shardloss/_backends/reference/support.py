"""The kernels for a support, in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from shardloss._backends.reference import bins as invariant
from shardloss._backends.reference.rows import BLOCK_ELEMENTS, Rows, packed
from shardloss._buffer.fields import FAULTS, NO_CLASS, RECORD
from shardloss._buffer.tensors import Pattern, Reporting, SparseRows, Support, Targets, Upstream
from shardloss._checks import judge
from shardloss._checks.buffer import (
    bad_ids,
    fingerprint,
    hashed,
    id_codes,
    new_buffer,
    records_of,
    scales,
)


def _by_row(values: Tensor, starts: Tensor, reduction: str = "sum") -> Tensor:
    """Unlike `index_add`, it keeps its order on a GPU."""
    if not values.is_floating_point():
        running = torch.cat([values.new_zeros(1, *values.shape[1:]), values]).cumsum(0)
        return running[starts].diff(dim=0)
    return torch.segment_reduce(values, reduction, offsets=starts, unsafe=True)


def _safe_offsets(support: Support) -> Tensor:
    return support.offsets.clamp(0, len(support.ids)).cummax(0).values


def _places(pattern: Pattern, logits: Tensor) -> tuple[Tensor, ...]:
    """An absent entry gets the last column."""
    rows, columns = pattern.rows.long(), pattern.columns.long().clamp(max=logits.shape[-1] - 1)
    if logits.dim() == 2:
        return rows, columns
    return rows // logits.shape[1], rows % logits.shape[1], columns


class SupportChecks(Rows):
    def check_support(self, buffer: Tensor, targets: Targets, reporting: Reporting) -> None:
        buffer[FAULTS] += judge.count_faults(judge.support_findings(buffer, self.plan))


class SupportKernels(SupportChecks):
    def pattern_of(self, support: Support, targets: Targets, ids: Tensor | None = None) -> Pattern:
        """Each row has its target or its several ids, and then its set."""
        plan, target = self.plan, targets.target.flatten()
        leading, lead = (target, 1) if ids is None else (ids.flatten(), ids.shape[-1])
        starts = _safe_offsets(support) + lead * torch.arange(len(target) + 1, device=target.device)
        entry = torch.arange(len(target) and len(support.ids) + len(leading), device=target.device)
        rows = (torch.searchsorted(starts, entry, right=True) - 1).clamp(0, len(target) - 1)
        of_set = F.pad(support.ids, (0, 1))[(entry - (rows + 1) * lead).clamp(0, len(support.ids))]
        place = entry - starts[rows]
        ids = torch.where(place < lead, leading[rows * lead + place.clamp(0, lead - 1)], of_set)
        counted = (ids != plan.options.ignore_index) & (target[rows] != plan.options.ignore_index)
        here = counted & (ids >= plan.start) & (ids < plan.start + plan.valid_width)
        columns = torch.where(here, ids - plan.start, NO_CLASS).int()
        by_column = in_order, order = columns.sort(stable=True)
        repeats = (in_order.diff() == 0) & (rows[order].diff() == 0)
        columns[order[1:]] = in_order[1:].masked_fill(repeats, NO_CLASS)
        return Pattern(starts, rows.int(), columns, by_column)

    def gather_values(self, pattern: Pattern, logits: Tensor) -> Tensor:
        if not self.plan.valid_width:
            return logits.new_zeros(pattern.rows.shape, dtype=self.dtype)
        return logits[_places(pattern, logits)].to(self.dtype)

    def project_values(
        self, pattern: Pattern, input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        values, step = input.new_empty(pattern.rows.shape, dtype=self.dtype), self._step(input)
        places = (each.split(step) for each in _places(pattern, weight.t()))
        for out, rows, columns in zip(values.split(step), *places, strict=True):
            sums = (input[rows].double() * weight[columns].to(input.dtype).double()).sum(1)
            out.copy_((sums if bias is None else sums + bias[columns]).to(self.logits_dtype))
        return values

    def _step(self, rows: Tensor) -> int:
        return BLOCK_ELEMENTS // max(rows.shape[-1], 1) or 1

    def _entries(self, pattern: Pattern, values: Tensor, targets: Targets) -> tuple[Tensor, ...]:
        """Each one's `v`, whether it is present, and whether it is the target."""
        v = torch.tanh(values * self.plan.tanh_scale) if self.plan.tanh_scale else values
        present, target = pattern.columns != NO_CLASS, targets.target.flatten()[pattern.rows]
        return v, present, present & (pattern.columns == target - self.plan.start)

    def _tails(self, support: Support, targets: Targets) -> Tensor:
        plan, (ids, offsets), safe = self.plan, support, _safe_offsets(support)
        counted = targets.target.flatten() != plan.options.ignore_index
        bad_offsets = (offsets != safe)[:-1] | (offsets != safe)[1:]
        bad_offsets[0] |= offsets[0] != 0
        bad_offsets[-1] |= offsets[-1] != len(ids)
        digests = _by_row(hashed(id_codes(ids, plan), 0), safe) * counted & NO_CLASS
        bad_id = counted & (_by_row(bad_ids(ids, plan), safe) > 0)
        empty = counted & (_by_row(ids != plan.options.ignore_index, safe) == 0)
        return torch.column_stack([fingerprint(digests), bad_offsets, bad_id, empty])

    def support_statistics(
        self, pattern: Pattern, values: Tensor, support: Support, targets: Targets
    ) -> Tensor:
        plan, options, slot = self.plan, self.plan.options, self.plan.fields.slot
        buffer = new_buffer(targets, plan, self.dtype, self.ledger)
        if not targets.target.numel():
            return buffer
        (starts, rows, columns, _), records = pattern, records_of(buffer, plan)
        v, present, is_target = self._entries(pattern, values, targets)
        others = torch.where(present & ~is_target, v, -math.inf)
        max_logit = _by_row(others, starts, "max").clamp(min=self.lowest)
        gap, scale = others - max_logit[rows], scales(targets, plan, self.dtype)[rows]
        exp = torch.where(present, torch.exp(gap * scale), 0).double()
        sums = {"max_logit": max_logit, "sum_exp": _by_row(exp, starts)}
        if options.entropy:
            sums.update(moment=_by_row(exp * gap.clamp(min=self.lowest), starts))
        if options.argmax:
            best = _by_row(values.masked_fill(~present, -math.inf), starts, "max")
            winners = (columns + plan.start + 1).to(self.dtype)
            hits = torch.where(present & (values == best[rows]), winners, math.inf)
            sums.update(best=best, winner=_by_row(hits, starts, "min").nan_to_num(posinf=0))
        fields = packed(slot, **sums)
        if options.invariant:
            bins = _by_row(invariant.binned(others, max_logit[rows], scale), starts)
            fields = torch.cat([fields, invariant.packed(bins)], 1)
        own = RECORD.slots + plan.rank * plan.parts * slot.size
        records[:, own : own + slot.size] = fields
        records[:, RECORD.picked] = _by_row(torch.where(is_target, v, 0), starts)
        records[:, plan.support_tail :] = self._tails(support, targets)
        return buffer

    def support_gradient(
        self, pattern: Pattern, values: Tensor, targets: Targets, saved: Tensor, upstream: Upstream
    ) -> None:
        v, present, is_target = self._entries(pattern, values, targets)
        grad = self._gradient(
            v[:, None], is_target[:, None], pattern.rows, targets, saved, upstream
        )
        values.copy_(torch.where(present, grad[:, 0], 0))

    def scatter_values(self, pattern: Pattern, values: Tensor, out: Tensor) -> None:
        if self.plan.valid_width:  # absent entries add 0, and no other place gets two
            out.index_put_(_places(pattern, out), values.to(out.dtype), accumulate=True)

    def multiply_sparse(
        self, out: Tensor, a: SparseRows, b: Tensor, operand: torch.dtype, accumulate: bool
    ) -> None:
        step, absent = self._step(a.values), (a.columns == NO_CLASS)[:, None]
        for block, part in zip(out.split(step, 1), b.split(step, 1), strict=True):
            terms = part[a.columns.clamp(max=len(b) - 1)].to(operand).double() * a.values[:, None]
            sums = _by_row(terms.masked_fill_(absent, 0), a.starts)
            block.copy_(block + sums if accumulate else sums)

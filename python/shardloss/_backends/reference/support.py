"""The kernels for a support. `values` has a float for each entry of its pattern."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from shardloss._backends.reference.blocks import Block, step_for
from shardloss._backends.reference.ids import columns_of
from shardloss._backends.reference.rows import RowKernels
from shardloss._buffer.fields import FAULTS, NO_CLASS
from shardloss._buffer.plan import Plan
from shardloss._buffer.tensors import Pattern, Reporting, Support, Targets, Upstream
from shardloss._checks import judge
from shardloss._checks.buffer import (
    bad_sets,
    fingerprint,
    hashed,
    id_codes,
    records_of,
    sum_by_token,
)


def _places(pattern: Pattern, logits: Tensor) -> tuple[Tensor, ...]:
    """Return an index of the logits. An absent entry gets the last column."""
    columns = pattern.columns.clamp(max=logits.shape[-1] - 1)
    if logits.dim() == 2:
        return pattern.rows, columns
    return pattern.rows // logits.shape[1], pattern.rows % logits.shape[1], columns


def write_tails(plan: Plan, buffer: Tensor, support: Support, targets: Targets) -> None:
    """Write each record's `SupportTail`."""
    counted = targets.target.flatten() != plan.options.ignore_index
    digests = sum_by_token(hashed(id_codes(support.ids, plan), 0), support) * counted & NO_CLASS
    tails = torch.column_stack([fingerprint(digests), *bad_sets(support, counted, plan)])
    records_of(buffer, plan)[:, plan.support_tail :] = tails


class SupportKernels(RowKernels):
    def pattern_of(self, support: Support, targets: Targets, ids: Tensor | None = None) -> Pattern:
        """Return the entries of the counted tokens' sets, and of their targets or several `ids`.

        A row's columns rise, but for absent ones. Even bad ids or offsets stay in the shard.
        """
        target = targets.target.flatten()
        tokens = torch.arange(len(target) + 1, device=target.device)
        rows = tokens[:-1].repeat_interleave(self.plan.options.ids or 1)
        ids = target if ids is None else ids.flatten()
        if len(target):
            places = torch.arange(len(support.ids), device=ids.device)
            rows = torch.cat([rows, torch.searchsorted(support.offsets[1:-1], places, right=True)])
            ids = torch.cat([ids, support.ids])
        columns = columns_of(ids, self.plan).where(self._counted(target).take(rows), NO_CLASS)
        keys = (rows << 24 | columns).sort().values
        columns = (keys & NO_CLASS).masked_fill_(keys.diff(prepend=keys[:1] - 1) == 0, NO_CLASS)
        return Pattern(torch.searchsorted(keys, tokens << 24), (keys >> 24).int(), columns.int())

    def gather_values(self, pattern: Pattern, logits: Tensor) -> Tensor:
        """Return the logits at the pattern. Those of absent entries may be anything."""
        if not self.plan.valid_width:
            return logits.new_zeros(pattern.rows.shape, dtype=self.wide)
        return logits[_places(pattern, logits)].to(self.wide)

    def scatter_values(self, pattern: Pattern, values: Tensor, out: Tensor) -> None:
        """Put a gradient's values into `out`, which holds zeros."""
        if self.plan.valid_width:  # absent entries add 0, and no other place gets two
            out.index_put_(_places(pattern, out), values.to(out.dtype), accumulate=True)

    def project_values(
        self, pattern: Pattern, input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Return a head's logits at the pattern, rounded to the logits' dtype.

        The weight is first rounded to the input's dtype.
        """
        rows, columns = _places(pattern, weight.t())
        values = input.new_empty(len(rows), dtype=self.wide)
        step = step_for(len(rows), input.shape[1])
        for first in range(0, len(rows), step):
            some = slice(first, first + step)
            terms = weight.index_select(0, columns[some]).to(input.dtype).to(self.wide)
            values[some] = terms.mul_(input.index_select(0, rows[some])).sum(1)
        if bias is not None:
            values += bias[columns]
        return values.to(self.dtype).to(self.wide)

    def multiply_sparse(
        self,
        out: Tensor,
        a: Pattern,
        values: Tensor,
        b: Tensor,
        operand: torch.dtype,
        accumulate: bool,
    ) -> None:
        """Set `out = a @ b.to(operand)`, or add that, in a fixed order and rounded once.

        The matrix `a` has these `values`.
        """
        if not accumulate:
            out.zero_()
        # If the entries are few, then so are the rows of `out` and of `b` that matter.
        rows = a.starts.diff().topk(min(len(a.columns), len(out))).indices.sort().values
        used = torch.arange(len(b), dtype=torch.int32, device=b.device)
        if len(a.columns) < len(b):
            used = a.columns.clamp(max=len(b) - 1).sort().values
        places = torch.searchsorted(used, a.columns)  # an absent entry gets the row of zeros below
        offsets = torch.cat([a.starts[rows], a.starts[-1:]])
        # A common class adds up thousands of tokens, so the sum needs more digits than its factors.
        values = values.to(torch.float32 if operand.itemsize == 2 else torch.float64)
        step = step_for(b.shape[1], max(len(rows), len(used)))
        for sums, factor in zip(out.split(step, 1), b.split(step, 1), strict=True):
            table = F.pad(factor.index_select(0, used).to(operand).to(values.dtype), (0, 0, 0, 1))
            product = F.embedding_bag(places, table, offsets, mode="sum", per_sample_weights=values)
            if accumulate:
                product[:-1] += sums.index_select(0, rows)
            sums.index_copy_(0, rows, product[:-1].to(out.dtype))

    def check_support(self, buffer: Tensor, targets: Targets, reporting: Reporting) -> None:
        """Count the faults in the summed buffer's tails."""
        buffer[FAULTS] += judge.count_faults(judge.support_findings(buffer, self.plan))

    def _block(self, pattern: Pattern, values: Tensor, targets: Targets) -> Block:
        plan = self.plan
        target = targets.target.flatten()
        absent = pattern.columns == NO_CLASS
        return Block(
            x=values.masked_fill(absent, -math.inf),
            v=self._capped(values, targets).masked_fill(absent, -math.inf),
            columns=pattern.columns,
            is_target=pattern.columns == (target - plan.start).index_select(0, pattern.rows),
            counted=self._counted(target[:, None]),
            pattern=pattern,
        )

    def support_statistics(
        self, pattern: Pattern, values: Tensor, support: Support, targets: Targets
    ) -> Tensor:
        """Return this rank's share of the buffer, which `merge` takes like any other."""
        blocks = [self._block(pattern, values, targets)] if len(values) else []
        buffer = self._statistics(blocks, targets)
        write_tails(self.plan, buffer, support, targets)
        return buffer

    def support_gradient(
        self,
        pattern: Pattern,
        values: Tensor,
        targets: Targets,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        """Overwrite the values with their gradient, and absent ones with 0."""
        grad = self._gradient(self._block(pattern, values, targets), targets, saved, upstream)
        values.copy_(grad.masked_fill_(pattern.columns == NO_CLASS, 0))

"""The kernels for several ids per token, contiguous `[..., K]`.

The row kernels take the first id that is not ignored for the target. The others are "further".
"""

import torch
from torch import Tensor

from shardloss._backends.reference.blocks import Block, cap_slope
from shardloss._backends.reference.rows import RowKernels
from shardloss._buffer.fields import FAULTS, FINGERPRINT_SIZE, NO_CLASS, SAVED
from shardloss._buffer.plan import Plan
from shardloss._buffer.tensors import Outputs, Pattern, Reporting, Targets, Upstream
from shardloss._checks import judge
from shardloss._checks.buffer import digest, fingerprint, id_codes, records_of


def first_ids(ids: Tensor, ignore_index: int) -> Tensor:
    """Return each token's first id that is not ignored, or `ignore_index`."""
    return ids.gather(-1, (ids != ignore_index).byte().argmax(-1, keepdim=True)).squeeze(-1)


def columns_of(ids: Tensor, plan: Plan) -> Tensor:
    """Return each id's column in this shard, or `NO_CLASS`."""
    columns = ids - plan.start
    absent = (columns < 0) | (columns >= plan.valid_width) | (ids == plan.options.ignore_index)
    return columns.masked_fill_(absent, NO_CLASS)


def _by_row(ids: Tensor) -> Tensor:
    return ids.view(-1, ids.shape[-1])


def _like_rows(by_row: Tensor, logits: Tensor) -> Tensor:
    return by_row.unflatten(0, logits.shape[:-1])


def _tails(buffer: Tensor, plan: Plan) -> tuple[Tensor, ...]:
    """Return the records' fingerprints of the ids, and each id's `v`."""
    sizes = FINGERPRINT_SIZE, plan.options.ids
    return records_of(buffer, plan)[:, plan.tail :][:, : sum(sizes)].split(sizes, 1)


def _summed(terms: Tensor, places: Tensor, size: int) -> Tensor:
    """Add up the terms at each place. In float64, every device does this in a fixed order."""
    sums = terms.new_zeros(size, dtype=torch.float64)
    return sums.index_put_((places,), terms.double(), accumulate=True)


def _entries_of(pattern: Pattern, columns: Tensor) -> Tensor:
    """Return the entry of each row's `columns`, or any entry for one that is not there."""
    keys, order = (pattern.rows.long() << 24 | pattern.columns).sort()
    rows = torch.arange(len(columns), device=columns.device)[:, None]
    return order[torch.searchsorted(keys, rows << 24 | columns).clamp(max=len(keys) - 1)]


class IdKernels(RowKernels):
    def _fill_tails(
        self, targets: Targets, buffer: Tensor, ids: Tensor, columns: Tensor, x: Tensor
    ) -> None:
        plan = self.plan
        fingerprints, v = _tails(buffer, plan)
        fingerprints.copy_(fingerprint(digest(id_codes(_by_row(ids), plan))))
        v.copy_(self._capped(x.to(v.dtype), targets).masked_fill(columns == NO_CLASS, 0))

    def gather_ids(self, logits: Tensor, ids: Tensor, targets: Targets, buffer: Tensor) -> None:
        """Fill the records' tails."""
        plan = self.plan
        x = columns = columns_of(_by_row(ids), plan)
        if plan.valid_width:
            x = _by_row(
                logits.gather(-1, _like_rows(columns.clamp(max=plan.valid_width - 1), logits))
            )
        self._fill_tails(targets, buffer, ids, columns, x)

    def merge_ids(
        self,
        buffer: Tensor,
        ids: Tensor,
        targets: Targets,
        outputs: Outputs,
        reporting: Reporting,
    ) -> tuple[Tensor, Tensor]:
        """Check the ids, and return what `new_id_results` describes."""
        buffer[FAULTS] += judge.count_faults(judge.id_findings(buffer, ids, self.plan))
        _, v = _tails(buffer, self.plan)
        logprob = self._logprobs(v, targets, outputs.saved).view(ids.shape)
        logprob = logprob.where(ids != targets.target[..., None], outputs.results.value[..., None])
        return logprob.where(self._counted(ids), 0), torch.cat([outputs.saved, v], 1)

    def split_upstream(
        self, ids: Tensor, targets: Targets, saved: Tensor, upstream: Upstream
    ) -> tuple[Tensor, Upstream]:
        """Return what `gradient` needs to be right in every column but those of the further ids.

        Each of those ids' log-probabilities is its logit less the log-sum-exp. `saved` is from
        `merge_ids`, and `upstream.value` is `[rows, K]` with any strides.
        """
        assert upstream.value is not None
        ids = _by_row(ids)
        grad = upstream.value.where(self._counted(ids), 0)
        is_target = ids == targets.target.view(-1, 1)
        on_all = -grad.masked_fill(is_target, 0).sum(1)
        if upstream.logsumexp is not None:
            on_all += upstream.logsumexp
        rest = Upstream(grad.where(is_target, 0).sum(1), on_all, upstream.entropy)
        return saved[:, : SAVED.size].contiguous(), rest

    def _further(
        self, ids: Tensor, targets: Targets, saved: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the further ids' columns, and their gradients with the log-sum-exp held still."""
        plan = self.plan
        ids = _by_row(ids)
        columns = columns_of(ids, plan).masked_fill_(ids == targets.target.view(-1, 1), NO_CLASS)
        slope = self._scales(targets)[:, None] * cap_slope(saved[:, SAVED.size :], plan.tanh_scale)
        return columns, (grad * slope).masked_fill_(columns == NO_CLASS, 0)

    def scatter_ids(
        self,
        out: Tensor,
        ids: Tensor,
        targets: Targets,
        saved: Tensor,
        grad: Tensor,
        rest: Upstream,
    ) -> None:
        """Write the further ids' columns anew, so that they too are rounded once.

        `grad` is the gradient of the log-probabilities, and `rest` is from `split_upstream`.
        """
        if not self.plan.valid_width:
            return
        columns, grad = self._further(ids, targets, saved, grad)
        columns, order = columns.sort(stable=True)
        repeats = (columns.diff(prepend=columns[:, :1] - 1) != 0).flatten().cumsum(0).view_as(order)
        grad = _summed(grad.gather(1, order), repeats, repeats.numel() + 1)[repeats]
        v = saved[:, SAVED.size :].gather(1, order)
        counted = self._counted(targets.target.view(-1, 1))
        block = Block(v, v, columns, torch.zeros_like(counted), counted)
        grad += self._gradient(block, targets, saved[:, : SAVED.size], rest)

        # An id with no column repeats its row's first write, or else what column 0 holds.
        present = columns != NO_CLASS
        grad = grad.to(out.dtype).where(present, out[..., :1].reshape(-1, 1))
        grad = grad.where(present, grad[:, :1])
        columns = columns.where(present, columns[:, :1] % NO_CLASS)
        if out.element_size() == 2:  # a CPU would scatter these floats through a float32 copy
            out = out.view(torch.int16)
        out.scatter_(-1, _like_rows(columns, out), _like_rows(grad.view(out.dtype), out))

    def gather_sparse_ids(
        self,
        pattern: Pattern,
        values: Tensor,
        ids: Tensor,
        targets: Targets,
        buffer: Tensor,
    ) -> None:
        """Do as `gather_ids` does, from a pattern that was made with those ids."""
        columns = columns_of(_by_row(ids), self.plan)
        self._fill_tails(targets, buffer, ids, columns, values[_entries_of(pattern, columns)])

    def scatter_sparse_ids(
        self,
        pattern: Pattern,
        values: Tensor,
        ids: Tensor,
        targets: Targets,
        saved: Tensor,
        grad: Tensor,
        rest: Upstream,
    ) -> None:
        """Complete what `support_gradient` has left. Nothing is rounded yet, so this only adds."""
        columns, grad = self._further(ids, targets, saved, grad)
        values += _summed(grad, _entries_of(pattern, columns), len(values))

"""The kernels for several ids per token, in plain PyTorch."""

import torch
from torch import Tensor

from shardloss._backends.reference.rows import Rows
from shardloss._buffer.fields import FAULTS, FINGERPRINT_SIZE, NO_CLASS, SAVED
from shardloss._buffer.tensors import Outputs, Pattern, Reporting, Targets, Upstream
from shardloss._checks import judge
from shardloss._checks.buffer import digest, fingerprint, id_codes, records_of, scales


def first_ids(ids: Tensor, ignore_index: int) -> Tensor:
    """Each token's first id that is not ignored, or `ignore_index`."""
    return ids.gather(-1, (ids != ignore_index).byte().argmax(-1, keepdim=True)).squeeze(-1)


def _by_row(ids: Tensor) -> Tensor:
    return ids.view(-1, ids.shape[-1])


def _like_rows(index: Tensor, rows: Tensor) -> Tensor:
    return index.view(*rows.shape[:-1], index.shape[-1])


def _summed_by_column(column: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The columns in order, their places before, and for each the sum over its repeats."""
    column, order = column.sort(dim=1, stable=True)
    running = torch.nn.functional.pad(grad.gather(1, order).double().cumsum(1), (1, 0))
    low, high = (torch.searchsorted(column, column, right=right) for right in (False, True))
    summed = (running.gather(1, high) - running.gather(1, low)).to(grad.dtype)
    # A difference of running sums would cost a small gradient its digits.
    return column, order, torch.where(high - low == 1, grad.gather(1, order), summed)


class _Ids(Rows):
    def _columns(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's column, and whether this shard has it."""
        column, counted = ids - self.plan.start, ids != self.plan.options.ignore_index
        return column, counted & (column >= 0) & (column < self.plan.valid_width)

    def _fill_tails(self, x: Tensor | None, ids: Tensor, buffer: Tensor) -> None:
        """`x` has a logit for each id, unless this shard has no classes."""
        plan = self.plan
        tail = records_of(buffer, plan)[:, plan.tail :][:, : FINGERPRINT_SIZE + ids.shape[1]]
        tail[:, :FINGERPRINT_SIZE] = fingerprint(digest(id_codes(ids, plan)))
        tail[:, FINGERPRINT_SIZE:] = 0
        if x is not None:
            x = x.view(ids.shape).to(tail.dtype)
            v = torch.tanh(x * plan.tanh_scale) if plan.tanh_scale else x
            tail[:, FINGERPRINT_SIZE:] = torch.where(self._columns(ids)[1], v, 0)


class SparseIdKernels(_Ids):
    """A few numbers per token, so the C++ back end takes these too."""

    def _entries_of(self, pattern: Pattern, ids: Tensor) -> Tensor:
        """Return each id's entry in the pattern, or any entry for one that is not there."""
        keys, order = (pattern.rows.long() << 24 | pattern.columns).sort()
        rows = torch.arange(len(ids), device=ids.device)[:, None]
        found = torch.searchsorted(keys, rows << 24 | self._columns(ids)[0] & NO_CLASS)
        return order[found.clamp(max=len(keys) - 1)]

    def gather_sparse_ids(
        self, pattern: Pattern, values: Tensor, ids: Tensor, targets: Targets, buffer: Tensor
    ) -> None:
        ids = _by_row(ids)
        self._fill_tails(
            values[self._entries_of(pattern, ids)] if len(values) else None, ids, buffer
        )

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
        """The values are not rounded, so this only adds the ids' own terms."""
        if not len(values):
            return
        plan, ids, v = self.plan, _by_row(ids), saved[:, SAVED.size :]
        slope = scales(targets, plan, saved.dtype)[:, None]
        slope = slope * plan.tanh_scale * (1 - v * v) if plan.tanh_scale else slope
        further = self._columns(ids)[1] & (ids != targets.target.view(-1, 1))
        entries, _, own = _summed_by_column(
            self._entries_of(pattern, ids).masked_fill(~further, -1),
            (grad * slope).where(further, 0),
        )
        is_first = (entries >= 0) & (entries.diff(dim=1, prepend=entries[:, :1] - 1) != 0)
        values.index_add_(0, entries.clamp(min=0).flatten(), own.where(is_first, 0).flatten())


class IdKernels(SparseIdKernels):
    def gather_ids(self, logits: Tensor, ids: Tensor, targets: Targets, buffer: Tensor) -> None:
        column, owned = self._columns(ids := _by_row(ids))
        x = logits.gather(-1, _like_rows(column * owned, logits)) if self.plan.valid_width else None
        self._fill_tails(x, ids, buffer)

    def merge_ids(
        self,
        buffer: Tensor,
        ids: Tensor,
        targets: Targets,
        outputs: Outputs,
        reporting: Reporting,
    ) -> tuple[Tensor, Tensor]:
        plan = self.plan
        buffer[FAULTS] += judge.count_faults(judge.id_findings(buffer, ids, plan))
        v = records_of(buffer, plan)[:, plan.tail + FINGERPRINT_SIZE :][:, : ids.shape[-1]]
        logprob = self._logprobs(v, targets, outputs.saved).view(ids.shape)
        logprob = torch.where(
            ids == targets.target[..., None], outputs.results.value[..., None], logprob
        )
        logprob.masked_fill_(ids == plan.options.ignore_index, 0)
        return logprob, torch.cat([outputs.saved, v], 1)

    def split_upstream(
        self, ids: Tensor, targets: Targets, saved: Tensor, upstream: Upstream
    ) -> tuple[Tensor, Upstream]:
        assert upstream.value is not None
        ids = _by_row(ids)
        grad = upstream.value.masked_fill(ids == self.plan.options.ignore_index, 0)
        is_target = ids == targets.target.view(-1, 1)
        of_target, others = (grad.masked_fill(out, 0).sum(1) for out in (~is_target, is_target))
        on_all = -others if upstream.logsumexp is None else upstream.logsumexp - others
        return saved[:, : SAVED.size], Upstream(of_target, on_all, upstream.entropy)

    def scatter_ids(
        self,
        out: Tensor,
        ids: Tensor,
        targets: Targets,
        saved: Tensor,
        grad: Tensor,
        rest: Upstream,
    ) -> None:
        plan, ids = self.plan, _by_row(ids)
        if plan.valid_width == 0:
            return
        assert rest.value is not None and rest.logsumexp is not None
        column, owned = self._columns(ids)
        further = owned & (ids != targets.target.view(-1, 1))
        column, order, grad = _summed_by_column(
            column.masked_fill(~further, -1), grad.masked_fill(~further, 0)
        )
        v, kept = saved[:, SAVED.size :].gather(1, order), saved[:, : SAVED.size].split(1, dim=1)
        scale = scales(targets, plan, saved.dtype)[:, None]
        shifted, factor = (
            scale * (v - kept[SAVED.max_logit]),
            (rest.logsumexp - rest.value)[:, None],
        )
        if rest.entropy is not None:
            surprise = shifted.clamp(min=-1e3) + kept[SAVED.excess]
            factor = factor - rest.entropy.reshape(-1, 1) * surprise
        grad += shifted.exp() * factor / kept[SAVED.sum_exp]
        grad = (grad * (scale * plan.tanh_scale * (1 - v * v) if plan.tanh_scale else scale)).to(
            out.dtype
        )
        # An id with no column here repeats the row's last write, or what column 0 holds.
        spare = torch.where(column[:, -1:] >= 0, grad[:, -1:], out.narrow(-1, 0, 1).reshape(-1, 1))
        grad = torch.where(column >= 0, grad, spare)
        column = torch.where(column >= 0, column, column[:, -1:].clamp(min=0))
        if out.element_size() == 2:  # a CPU would scatter these floats through a float32 copy
            out, grad = out.view(torch.int16), grad.view(torch.int16)
        out.scatter_(-1, _like_rows(column, out), _like_rows(grad, out))

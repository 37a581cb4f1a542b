"""The kernels for several ids per token, in plain PyTorch."""

import torch
from torch import Tensor

from shardloss._backends.reference.rows import Rows
from shardloss._contract import faults
from shardloss._contract.fields import FAULTS, FINGERPRINT_SIZE, SAVED
from shardloss._contract.tensors import ForwardOutputs, Reporting, Targets, Upstream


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


class IdKernels(Rows):
    def _columns(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's column, and whether this shard has it."""
        column, counted = ids - self.plan.start, ids != self.plan.options.ignore_index
        return column, counted & (column >= 0) & (column < self.plan.valid_width)

    def gather_ids(self, logits: Tensor, ids: Tensor, targets: Targets, buffer: Tensor) -> None:
        plan, ids = self.plan, _by_row(ids)
        tail = faults.records(buffer, plan)[:, plan.tail :]
        tail[:, :FINGERPRINT_SIZE] = faults.fingerprint(faults.digest(ids, plan))
        if plan.valid_width:
            column, owned = self._columns(ids)
            x = logits.gather(-1, _like_rows(column * owned, logits)).view(ids.shape).to(tail.dtype)
            v = torch.tanh(x * plan.tanh_scale) if plan.tanh_scale else x
            tail[:, FINGERPRINT_SIZE:] = torch.where(owned, v, 0)

    def merge_ids(
        self,
        buffer: Tensor,
        ids: Tensor,
        targets: Targets,
        outputs: ForwardOutputs,
        reporting: Reporting,
    ) -> tuple[Tensor, Tensor]:
        plan = self.plan
        buffer[FAULTS] += faults.count_faults(faults.id_findings(buffer, ids, plan))
        v = faults.records(buffer, plan)[:, plan.tail + FINGERPRINT_SIZE :]
        logprob = self._logprobs(v, targets, outputs.saved).view(ids.shape)
        logprob = torch.where(ids == targets.target[..., None], outputs.value[..., None], logprob)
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
        scale = faults.scales(targets, plan, saved.dtype)[:, None]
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

"""Log-probabilities of K ids per token.

The kernels see the first id as the target. The others are a few numbers per row, which ride in the
records' tails: a digest that ranks compare, and then each id's `v`.
"""

import torch
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._contract import faults
from shardloss._contract.fields import SAVED
from shardloss._contract.plan import ID_CHECKS, Merged, Plan, Upstream
from shardloss._engine.call import Call
from shardloss._engine.kinds.one_target import OneTarget

_PRIME = 65521  # two bytes


def first_counted(ids: Tensor, ignore_index: int) -> Tensor:
    """Each token's target."""
    return ids.gather(-1, (ids != ignore_index).byte().argmax(-1, keepdim=True)).squeeze(-1)


def _ids(call: Call) -> Tensor:
    ids = call.others.ids
    assert ids is not None
    return ids.reshape(-1, ids.shape[-1])


def _columns(call: Call, plan: Plan) -> tuple[Tensor, Tensor]:
    """Each id's column, and whether this shard has it."""
    ids = _ids(call)
    column = ids - plan.start
    return column, (ids != plan.options.ignore_index) & (column >= 0) & (column < plan.live)


def _like_rows(index: Tensor, rows: Tensor) -> Tensor:
    return index.view(*rows.shape[:-1], index.shape[-1])


def _check(call: Call, plan: Plan, tail: Tensor) -> None:
    ids = _ids(call)
    differ = tail[:, :2].long().square().sum(1) != plan.world * tail[:, 2].long()
    faults.require(
        ~differ.any(), "the ranks of the group hold different targets, past a token's first id"
    )
    outside = (ids != plan.options.ignore_index) & ((ids < 0) | (ids >= plan.classes))
    if outside.is_cpu and outside.any():
        raise IndexError(
            f"target {int(ids[outside][0])} is out of range: each id must be from 0 to "
            f"{plan.classes - 1}, or ignore_index={plan.options.ignore_index}"
        )
    faults.require(~outside.any(), "a target is out of range and is not ignore_index")


def _summed_by_column(column: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The columns in order, their places before, and for each the sum over its repeats."""
    column, order = column.sort(dim=1, stable=True)
    running = torch.nn.functional.pad(grad.gather(1, order).double().cumsum(1), (1, 0))
    low, high = (torch.searchsorted(column, column, right=right) for right in (False, True))
    summed = (running.gather(1, high) - running.gather(1, low)).to(grad.dtype)
    # A difference of running sums would cost a small gradient its digits.
    return column, order, torch.where(high - low == 1, grad.gather(1, order), summed)


class SeveralIds(OneTarget):
    def statistics(
        self, call: Call, kernels: Kernels, logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        plan, buffer = kernels.plan, kernels.statistics(logits, call.tokens)
        tail, ids = faults.records(buffer, plan)[:, plan.tail :], _ids(call)
        if plan.world > 1:
            code = torch.where(ids == plan.options.ignore_index, 0, ids % 2**24 + 1)
            places = torch.arange(1, ids.shape[1] + 1, device=ids.device)
            digest = (code * (places * places % _PRIME + 1)).sum(1) % _PRIME
            digits = torch.stack([digest & 255, digest >> 8], 1) - 128
            tail[:, :2], tail[:, 2] = digits, digits.square().sum(1)
        if plan.live:
            column, owned = _columns(call, plan)
            x = logits.gather(-1, _like_rows(column * owned, logits)).view(ids.shape).to(tail.dtype)
            tail[:, ID_CHECKS:] = torch.where(
                owned, torch.tanh(x * plan.squash) if plan.squash else x, 0
            )
        return buffer, None

    def finish(
        self,
        call: Call,
        kernels: Kernels,
        logits: Tensor,
        buffer: Tensor,
        merged: Merged,
        kept: Tensor | None,
    ) -> Merged:
        plan, ids, saved = kernels.plan, _ids(call), merged.saved
        tail = faults.records(buffer, plan)[:, plan.tail :]
        _check(call, plan, tail)
        v, gain = tail[:, ID_CHECKS:], faults.gains(call.tokens, plan, saved.dtype)[:, None]
        logprob = gain * (v - saved[:, SAVED.peak, None]) - saved[:, SAVED.total, None].log()
        is_target = ids == call.tokens.target.view(-1, 1)
        logprob = torch.where(is_target, merged.value.view(-1, 1), logprob.clamp(max=0))
        shape = (*merged.value.shape, ids.shape[1])
        logprob = logprob.view(shape).masked_fill(ids.view(shape) == plan.options.ignore_index, 0)
        return merged._replace(value=logprob, saved=torch.cat([saved, v], 1))

    def gradient(
        self,
        call: Call,
        kernels: Kernels,
        logits: Tensor,
        out: Tensor,
        saved: Tensor,
        upstream: Upstream,
    ) -> None:
        plan, ids = kernels.plan, _ids(call)
        saved, v = saved[:, : SAVED.size].contiguous(), saved[:, SAVED.size :]
        if upstream.value is None:
            return kernels.gradient(logits, out, call.tokens, saved, upstream)
        grad = upstream.value.masked_fill(ids == plan.options.ignore_index, 0)
        is_target = ids == call.tokens.target.view(-1, 1)
        of_target, grad = (grad * is_target).sum(1), grad.masked_fill(is_target, 0)
        # Each other id is its own logit less the log-sum-exp.
        on_all = -grad.sum(1) if upstream.logsumexp is None else upstream.logsumexp - grad.sum(1)
        kernels.gradient(
            logits, out, call.tokens, saved, Upstream(of_target, on_all, upstream.entropy)
        )
        if plan.live == 0:
            return

        # Their columns are written anew, so that they too are rounded once.
        column, owned = _columns(call, plan)
        column, order, grad = _summed_by_column(column.masked_fill(~owned | is_target, -1), grad)
        v, kept = v.gather(1, order), saved.split(1, dim=1)
        gain = faults.gains(call.tokens, plan, saved.dtype)[:, None]
        shifted, factor = gain * (v - kept[SAVED.peak]), (on_all - of_target)[:, None]
        if upstream.entropy is not None:
            factor = factor - upstream.entropy[:, None] * (
                shifted.clamp(min=-1e3) + kept[SAVED.excess]
            )
        grad += shifted.exp() * factor / kept[SAVED.total]
        grad = (grad * (gain * plan.squash * (1 - v * v) if plan.squash else gain)).to(out.dtype)
        # An id with no column here repeats the row's last write, or what column 0 holds.
        spare = torch.where(column[:, -1:] >= 0, grad[:, -1:], out.narrow(-1, 0, 1).reshape(-1, 1))
        grad = torch.where(column >= 0, grad, spare)
        column = torch.where(column >= 0, column, column[:, -1:].clamp(min=0))
        if out.element_size() == 2:  # a CPU would scatter these floats through a float32 copy
            out, grad = out.view(torch.int16), grad.view(torch.int16)
        out.scatter_(-1, _like_rows(column, out), _like_rows(grad, out))

    def fake(self, call: Call, like: Tensor) -> Merged:
        target, count = call.tokens.target, _ids(call).shape[1]
        saved = like.new_empty((target.numel(), SAVED.size + count))
        return (
            super()
            .fake(call, like)
            ._replace(value=like.new_empty((*target.shape, count)), saved=saved)
        )

"""The kernels in plain PyTorch: the readable specification, for any device and for float64."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from shardloss import _faults
from shardloss._options import TOKEN_STATS
from shardloss._plan import SLOTS_START, Merged, Plan, Tokens, Upstream

_BLOCK_ELEMENTS = 1 << 21  # bounds the float32 temporaries


def _blocks(logits: Tensor) -> Iterator[tuple[tuple[slice, slice], slice]]:
    """Yields an index into `logits`' two leading dimensions, and the rows that it covers."""
    outer, inner, width = logits.shape
    step = max(1, _BLOCK_ELEMENTS // max(width, 1))
    if inner == 0:
        return
    outer_step = max(1, step // inner)
    for i in range(0, outer, outer_step):
        last = min(i + outer_step, outer) - 1
        for j in range(0, inner, step):
            end = min(j + step, inner)
            yield (slice(i, last + 1), slice(j, end)), slice(i * inner + j, last * inner + end)


def _gain(tokens: Tokens, plan: Plan, dtype: torch.dtype) -> Tensor:
    gain = torch.full_like(tokens.target, plan.gain, dtype=dtype)[:, None]
    return gain if tokens.temperature is None else gain / tokens.temperature[:, None]


def _values(block: Tensor, plan: Plan, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The live columns as `x` and as `v`."""
    x = block[..., : plan.live].flatten(0, 1).to(dtype)
    return x, torch.tanh(x * plan.squash) if plan.squash else x


def _class_weights(tokens: Tokens, plan: Plan, like: Tensor) -> Tensor:
    if tokens.weight is None:
        return like.new_ones(plan.live)
    return tokens.weight[plan.start : plan.start + plan.live]


def _target_column(target: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    """A column that is safe to index with, and whether it is the target's."""
    column = target[:, None] - plan.start
    return column.clamp(0, plan.live - 1), (column >= 0) & (column < plan.live)


def statistics(logits: Tensor, tokens: Tokens, plan: Plan) -> Tensor:
    options = plan.options
    dtype = torch.promote_types(logits.dtype, torch.float32)
    lowest = torch.finfo(dtype).min
    buffer = _faults.new_buffer(tokens, plan, dtype)
    records = _faults.records(buffer, plan)
    if plan.live == 0:
        return buffer

    own = SLOTS_START + plan.rank * plan.parts * plan.slot
    gain = _gain(tokens, plan, dtype)
    for index, rows in _blocks(logits):
        x, v = _values(logits[index], plan, dtype)
        peak = v.amax(1).clamp(min=lowest)
        gap = v - peak[:, None]
        exp = torch.exp(gap * gain[rows])
        slot = [peak, exp.sum(1)]
        if options.label_smoothing:
            weights = _class_weights(tokens, plan, gap)
            slot += [(gap * weights).sum(1), weights.sum().expand_as(peak)]
        if options.entropy:
            slot += [(exp * gap.clamp(min=lowest)).sum(1)]
        if options.argmax:
            best, column = x.max(1)
            slot += [best, (column + plan.start + 1).to(dtype)]
        counted = (tokens.target[rows] != options.ignore_index)[:, None]
        column, owned = _target_column(tokens.target[rows], plan)
        records[rows, :1] = torch.where(counted & owned, v.gather(1, column), 0)
        records[rows, own : own + plan.slot] = torch.where(counted, torch.stack(slot, 1), 0)
    return buffer


def merge(buffer: Tensor, tokens: Tokens, plan: Plan) -> Merged:
    options = plan.options
    lowest = torch.finfo(buffer.dtype).min
    records = _faults.records(buffer, plan)
    slots = records[:, SLOTS_START:].unflatten(1, (-1, plan.slot)).unbind(2)
    counted = tokens.target != options.ignore_index
    gain = _gain(tokens, plan, buffer.dtype)[:, 0]

    peaks = torch.where(slots[1] == 0, lowest, slots[0])
    peak = peaks.amax(1)
    drop = (peaks - peak[:, None]).clamp(min=lowest)
    keep = torch.exp(drop * gain[:, None])
    total = (keep * slots[1]).sum(1)
    log_total = total.log()
    logsumexp = gain * peak + log_total

    weight = torch.ones_like(peak)
    if tokens.weight is not None and plan.classes:
        weight = tokens.weight[tokens.target.clamp(0, plan.classes - 1)]
    # A log-probability is the loss of a class that weighs -1.
    on_target = -weight if options.output == TOKEN_STATS else weight * (1 - options.label_smoothing)
    on_softmax = on_target
    value = on_target * (log_total + gain * (peak - records[:, 0]))
    if options.label_smoothing:
        share = options.label_smoothing / max(plan.classes, 1)
        mass = slots[3].sum(1)
        spread = (slots[2] + slots[3] * drop).sum(1)
        value = value + share * (mass * log_total - gain * spread)
        on_softmax = on_softmax + share * mass
    if options.z_loss:
        value = value + options.z_loss * logsumexp.square()
        on_softmax = on_softmax + 2 * options.z_loss * logsumexp

    entropy = torch.zeros_like(peak)
    if options.entropy:
        moment = (keep * slots[2] + keep * slots[1] * drop).sum(1)
        entropy = torch.where(counted, log_total - gain * moment / total, 0)
    argmax = None
    if options.argmax:
        best = torch.where(slots[-1] == 0, -math.inf, slots[-2])
        losing = (slots[-1] == 0) | (best < best.amax(1, keepdim=True))
        argmax = torch.where(counted, slots[-1].masked_fill(losing, math.inf).amin(1) - 1, -1)

    value = torch.where(counted, value, 0)
    totals = torch.stack(
        [
            value.sum(),
            torch.where(counted, weight, 0).sum(),
            _faults.count_faults(buffer, tokens, plan),
        ]
    )
    if options.reduces:
        value = totals[0] / totals[1] if options.output == "mean" else totals[0].clone()
    saved = torch.stack([peak, total, on_softmax, on_target, entropy], dim=1)
    return Merged(
        value=value,
        logsumexp=torch.where(counted, logsumexp, 0) if options.output == TOKEN_STATS else None,
        entropy=entropy if options.entropy else None,
        argmax=None if argmax is None else argmax.long(),
        saved=torch.where(counted[:, None], saved, 0),
        totals=totals,
    )


def gradient(
    logits: Tensor,
    out: Tensor,
    tokens: Tokens,
    plan: Plan,
    saved: Tensor,
    upstream: Upstream,
    clear_ignored: bool = True,
) -> None:
    options = plan.options
    out[..., plan.live :].zero_()
    if plan.live == 0:
        return
    gain = _gain(tokens, plan, saved.dtype)
    of_value, of_logsumexp, of_entropy = (
        torch.zeros_like(gain) if grad is None else grad.reshape(-1, 1).expand_as(gain)
        for grad in upstream[:3]
    )
    if upstream.totals is not None:
        of_value = of_value / upstream.totals[1]

    for index, rows in _blocks(logits):
        peak, total, on_softmax, on_target, entropy = saved[rows].split(1, dim=1)
        _, v = _values(logits[index], plan, saved.dtype)
        shifted = (v - peak) * gain[rows]
        factor = of_value[rows] * on_softmax + of_logsumexp[rows]
        if upstream.entropy is not None:
            # Below the clamp the probability is 0, and 0 * -inf must not become NaN.
            logprob = shifted.clamp(min=-1e3) - total.log()
            factor = factor - of_entropy[rows] * (logprob + entropy)
        grad = shifted.exp() * (factor / total)
        if options.label_smoothing:
            share = options.label_smoothing / plan.classes
            grad -= of_value[rows] * share * _class_weights(tokens, plan, grad)
        column, owned = _target_column(tokens.target[rows], plan)
        grad.scatter_add_(1, column, torch.where(owned, -of_value[rows] * on_target, 0))
        grad *= gain[rows] * plan.squash * (1 - v * v) if plan.squash else gain[rows]
        grad.masked_fill_((tokens.target[rows] == options.ignore_index)[:, None], 0)
        destination = out[index][..., : plan.live]
        destination.copy_(grad.view(destination.shape))

"""The forward and backward pass over logits: the kernels, and the collective between them."""

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._contract.plan import Merged, Upstream
from shardloss._engine import strides
from shardloss._engine.call import Call, checked_merge, global_mean, kernels_for


def forward(call: Call, logits: Tensor) -> Merged:
    kernels, rows = kernels_for(call, logits, logits.shape[-1]), strides.as_rows(logits)
    buffer = kernels.statistics(logits.flatten(0, -2) if rows is None else rows, call.tokens)
    if kernels.plan.world > 1:
        dist.all_reduce(buffer, group=call.group)
    merged = checked_merge(kernels, buffer, call)
    if call.batch_groups and merged.totals is not None:
        merged = merged._replace(value=global_mean(merged.totals, call))
    return merged


def _per_row(grad: Tensor, dtype: torch.dtype) -> Tensor:
    grad = grad.reshape(-1) if grad.dim() > 1 else grad
    return grad if grad.dtype is dtype else grad.to(dtype)


def as_upstream(call: Call, saved: Tensor, upstream: Upstream) -> Upstream:
    """From gradients in any shape and dtype, and totals whether or not they divide."""
    value, logsumexp, entropy, totals = upstream
    return Upstream(
        None if value is None else _per_row(value, saved.dtype),
        None if logsumexp is None else _per_row(logsumexp, saved.dtype),
        None if entropy is None else _per_row(entropy, saved.dtype),
        totals if call.options.reduction == "mean" else None,
    )


def backward(
    call: Call, logits: Tensor, saved: Tensor, upstream: Upstream, out: Tensor | None = None
) -> Tensor:
    """Returns the gradient, in `out` if that is given. `out` may be `logits`."""
    kernels, rows = kernels_for(call, logits, logits.shape[-1]), strides.as_rows(logits)
    upstream = as_upstream(call, saved, upstream)
    if out is None:
        out = strides.new_gradient(logits, rows)
    out_rows = out if rows is logits else strides.view_like(out, rows)
    if rows is not None and out_rows is not None:
        kernels.gradient(rows, out_rows, call.tokens, saved, upstream)
        return out
    rows = logits.clone(memory_format=torch.contiguous_format).flatten(0, -2)
    kernels.gradient(rows, rows, call.tokens, saved, upstream)
    return out.copy_(rows.view(out.shape))

"""The forward and backward pass over logits: the kernels, and the collective between them."""

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._contract.plan import Merged, Tokens, Upstream
from shardloss._engine import strides
from shardloss._engine.call import Call, checked_merge, global_mean

# `dist.all_reduce` would build these anew at each step, and check the group.
_BLOCKING_SUM = dist.AllreduceOptions()
_BLOCKING_SUM.asyncOp = False


def forward(call: Call, kernels: Kernels, logits: Tensor) -> Merged:
    rows, group = strides.as_rows(logits), call.group
    buffer = kernels.statistics(logits.flatten(0, -2) if rows is None else rows, call.tokens)
    if group is not None and kernels.plan.world > 1:
        work = group.allreduce([buffer], _BLOCKING_SUM)
        if work is not None:
            work.wait()
    merged = checked_merge(kernels, buffer, call)
    if call.batch_groups and merged.totals is not None:
        merged = merged._replace(value=global_mean(merged.totals, call))
    return merged


def backward(
    kernels: Kernels,
    logits: Tensor,
    tokens: Tokens,
    saved: Tensor,
    upstream: Upstream,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the gradient, in `out` if that is given. `out` may be `logits`."""
    rows = strides.as_rows(logits)
    if out is None:
        out = strides.new_gradient(logits, rows)
    out_rows = out if rows is logits else strides.view_like(out, rows)
    if rows is not None and out_rows is not None:
        kernels.gradient(rows, out_rows, tokens, saved, upstream)
        return out
    rows = logits.clone(memory_format=torch.contiguous_format).flatten(0, -2)
    kernels.gradient(rows, rows, tokens, saved, upstream)
    return out.copy_(rows.view(out.shape))

"""The forward and backward pass over logits: the kernels, and the collective between them."""

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._contract.tensors import Outputs, Upstream
from shardloss._engine import strides
from shardloss._engine.call import Call, profiled
from shardloss._engine.kinds import KINDS

# `dist.all_reduce` would build these anew at each step, and check the group.
_BLOCKING_SUM = dist.AllreduceOptions()
_BLOCKING_SUM.asyncOp = False


@profiled("forward", lambda call, kernels, *_: kernels)
def forward(call: Call, kernels: Kernels, logits: Tensor) -> Outputs:
    rows, group, kind = strides.as_rows(logits), call.group, KINDS[call.options.kind]
    rows = logits.flatten(0, -2) if rows is None else rows
    buffer, kept = kind.statistics(call, kernels, rows)
    if group is not None and kernels.plan.world > 1:
        work = group.allreduce([buffer], _BLOCKING_SUM)
        if work is not None:
            work.wait()
    outputs = kind.merge(call, kernels, rows, buffer, kept)
    if call.batch_groups and outputs.totals is not None:
        return kind.reduced(call, outputs, outputs.totals)
    return outputs


@profiled("backward", lambda call, kernels, *_: kernels)
def backward(
    call: Call,
    kernels: Kernels,
    logits: Tensor,
    saved: Tensor,
    upstream: Upstream,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the gradient, in `out` if that is given. `out` may be `logits`."""
    rows, gradient = strides.as_rows(logits), KINDS[call.options.kind].gradient
    if out is None:
        out = strides.new_gradient(logits, rows)
    out_rows = out if rows is logits else strides.view_like(out, rows)
    if rows is not None and out_rows is not None:
        gradient(call, kernels, rows, out_rows, saved, upstream)
        return out
    rows = logits.clone(memory_format=torch.contiguous_format).flatten(0, -2)
    gradient(call, kernels, rows, rows, saved, upstream)
    return out.copy_(rows.view(out.shape))

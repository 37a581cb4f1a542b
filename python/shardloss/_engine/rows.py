"""The forward and backward pass over logits: the kernels, and the collective between them."""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._contract.tensors import Outputs, Upstream
from shardloss._engine import strides
from shardloss._engine.call import Call, open_call
from shardloss._engine.kinds import KINDS
from shardloss._torch_private import is_profiling, profiler_range

# `dist.all_reduce` would build these anew at each step, and check the group.
_BLOCKING_SUM = dist.AllreduceOptions()
_BLOCKING_SUM.asyncOp = False


def _profiled(run: Callable[..., Any], call: Call, kernels: Kernels, *rest: Any) -> Any:
    """Name a pass and its back end in a profiler's trace. A decorator would cost every step."""
    with profiler_range(f"shardloss::{run.__name__}[{kernels.name}]"):
        return run(call, kernels, *rest, is_named=True)


def forward(
    call: Call, kernels: Kernels, logits: Tensor, trains: bool, *, is_named: bool = False
) -> Outputs:
    """Return the outputs. `trains` says whether a backward pass may follow on this rank."""
    if is_profiling() and not is_named:
        return cast(Outputs, _profiled(forward, call, kernels, logits, trains))
    rows = logits if logits.dim() == 2 else strides.as_rows(logits)
    rows = logits.flatten(0, -2) if rows is None else rows
    group, kind = call.group, KINDS[call.options.kind]
    if is_sharded := kernels.plan.world > 1:
        open_call(call, kernels, kernels.plan.buffer_size(call.targets.target.numel()), trains)
    buffer, kept = kind.statistics(call, kernels, rows)
    if group is not None and is_sharded:
        work = group.allreduce([buffer], _BLOCKING_SUM)
        if work is not None:
            work.wait()
    outputs = kind.merge(call, kernels, rows, buffer, kept)
    if call.batch_groups and outputs.totals is not None:
        return kind.reduced(call, outputs, outputs.totals)
    return outputs


def backward(
    call: Call,
    kernels: Kernels,
    logits: Tensor,
    saved: Tensor,
    upstream: Upstream,
    out: Tensor | None = None,
    *,
    is_named: bool = False,
) -> Tensor:
    """Return the gradient, in `out` if that is given. `out` may be `logits`."""
    if is_profiling() and not is_named:
        return cast(Tensor, _profiled(backward, call, kernels, logits, saved, upstream, out))
    rows = logits if logits.dim() == 2 else strides.as_rows(logits)
    kind = KINDS[call.options.kind]
    kind.note(call, kernels, saved, upstream)
    if out is None:
        out = strides.new_gradient(logits, rows)
    out_rows = out if rows is logits else strides.view_like(out, rows)
    if rows is not None and out_rows is not None:
        kind.gradient(call, kernels, rows, out_rows, saved, upstream)
        return out
    rows = logits.clone(memory_format=torch.contiguous_format).flatten(0, -2)
    kind.gradient(call, kernels, rows, rows, saved, upstream)
    return out.copy_(rows.view(out.shape))

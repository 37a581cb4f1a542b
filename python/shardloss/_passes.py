"""The forward and backward pass over logits: the kernels, and the collective between them."""

from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss import _backends, _faults, _layout
from shardloss._options import Options
from shardloss._plan import Merged, Plan, Tokens, Upstream
from shardloss._sharding import Sharding, plan_for


def _sum_over_batch(totals: Tensor, sharding: Sharding) -> None:
    for group in sharding.batch_groups:
        dist.all_reduce(totals, group=group)


def fail(
    buffer: Tensor, tokens: Tokens, plan: Plan, sharding: Sharding, first_row: int = 0
) -> NoReturn:
    # Ranks with other tokens of the mean are waiting for our totals.
    _sum_over_batch(buffer.new_tensor([0.0, 0.0, 1.0]), sharding)
    _faults.raise_for_buffer(buffer, tokens, plan, first_row)


def checked_merge(
    backend: _backends.Backend,
    buffer: Tensor,
    tokens: Tokens,
    plan: Plan,
    sharding: Sharding,
    first_row: int = 0,
) -> Merged:
    """Merges the summed buffer, or raises what every rank of the group can see in it."""
    if not plan.problem:
        merged = backend.merge(buffer, tokens, plan)
        if merged.totals is None or not (buffer.is_cpu and merged.totals.tolist()[2]):
            return merged
    fail(buffer, tokens, plan, sharding, first_row)


def global_mean(totals: Tensor, sharding: Sharding) -> Tensor:
    """Adds the other parts of the batch into `totals`, and returns the mean."""
    _sum_over_batch(totals, sharding)
    if totals.is_cpu and totals.tolist()[2]:
        raise ValueError(
            "ranks that hold another part of the batch have a bad target or vocab_size; their "
            "error names it"
        )
    return totals[0] / totals[1]


def forward(logits: Tensor, tokens: Tokens, options: Options, sharding: Sharding) -> Merged:
    backend = _backends.choose(logits)
    plan = plan_for(options, sharding, tokens, logits.shape[-1])
    rows = _layout.as_rows(logits)
    if rows is None:
        rows = logits.reshape(1, -1, plan.width)
    buffer = backend.statistics(rows, tokens, plan)
    if sharding.group is not None:
        dist.all_reduce(buffer, group=sharding.group)
    merged = checked_merge(backend, buffer, tokens, plan, sharding)
    if sharding.batch_groups and merged.totals is not None:
        merged = merged._replace(value=global_mean(merged.totals, sharding))
    return merged


def backward(
    logits: Tensor,
    tokens: Tokens,
    options: Options,
    sharding: Sharding,
    saved: Tensor,
    upstream: Upstream,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the gradient, in `out` if that is given. `out` may be `logits`."""
    backend = _backends.choose(logits)
    plan = plan_for(options, sharding, tokens, logits.shape[-1])
    rows = _layout.as_rows(logits)
    if out is None:
        out = _layout.new_gradient(logits, rows)
    out_rows = None if rows is None else _layout.view_like(out, rows)
    if rows is not None and out_rows is not None:
        backend.gradient(rows, out_rows, tokens, plan, saved, upstream)
        return out
    rows = logits.clone(memory_format=torch.contiguous_format).view(1, -1, plan.width)
    backend.gradient(rows, rows, tokens, plan, saved, upstream)
    return out.copy_(rows.view(out.shape))


def _flat(grad: Tensor, dtype: torch.dtype) -> Tensor:
    grad = grad.reshape(-1) if grad.dim() > 1 else grad
    return grad if grad.dtype == dtype else grad.to(dtype=dtype)


def make_upstream(
    grads: tuple[Tensor | None, ...], options: Options, totals: Tensor | None, dtype: torch.dtype
) -> Upstream:
    """From the gradients of the value, the log-sum-exp and the entropy, in any shape."""
    value, logsumexp, entropy = [None if grad is None else _flat(grad, dtype) for grad in grads]
    return Upstream(value, logsumexp, entropy, totals if options.output == "mean" else None)

"""The forward and the backward pass over rows of logits, for every kind of call.

`logits` and `out` are as the kernels take them. The fused head runs both passes on each chunk.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardloss import _torch_private
from shardloss._backends import Kernels
from shardloss._buffer.fields import ENTRY, OF_LOSSES, PAIR_TOTALS, SAMPLES, SAVED, TOTALS
from shardloss._buffer.plan import Plan
from shardloss._buffer.tensors import Outputs, Pattern, Results, Support, Upstream
from shardloss._checks import judge
from shardloss._checks.buffer import entries_of
from shardloss._checks.facts import Facts, encode
from shardloss._checks.history import history_of
from shardloss._loss.call import Call
from shardloss._loss.ops import Op

# `dist.all_reduce` would build these anew at each step, and check the group.
_BLOCKING_SUM = dist.AllreduceOptions()
_BLOCKING_SUM.asyncOp = False


class Opening(NamedTuple):
    """What the ranks compare in a call's first all-reduce. A loss on logits needs only `trains`."""

    trains: bool  # the call may have a backward pass on this rank
    facts: Facts | None = None  # in place of the plan's
    size: int = 0  # of the message: the buffer, padding, and samples of the `inputs`
    inputs: Sequence[Tensor] = ()  # hidden states, each `[tokens, hidden]`
    target: Tensor | None = None  # of their tokens
    token_digest: Tensor | None = None  # in place of that fact, if only the device knows it


def profiled(name: str, kernels: Kernels) -> AbstractContextManager[object]:
    """Name a pass and its back end in a profiler's trace."""
    return _torch_private.profiler_range(f"shardloss::{name}[{kernels.name}]")


def forward(call: Call, kernels: Kernels, logits: Tensor, opening: Opening | None) -> Outputs:
    """Return the results over this group's tokens. A call's later chunks have no `opening`."""
    plan = kernels.plan
    targets = call.targets
    ids = call.ids
    size = plan.buffer_size(targets.target.numel())
    if plan.world == 1:
        opening = None
    if opening is not None:
        _open_call(call, kernels, opening.size or size, opening)

    # 1. Each rank reads its logits once, and fills its share of the buffer.
    if call.support is not None:
        entries = _entries(call, kernels, logits, call.support)
        buffer = kernels.support_statistics(*entries, call.support, targets)
        if ids is not None:
            kernels.gather_sparse_ids(*entries, ids, targets, buffer)
    elif call.teacher is not None:
        buffer = kernels.pair_statistics(logits, _teacher(call, logits), targets)
    else:
        buffer = kernels.statistics(logits, targets)
        if ids is not None:
            kernels.gather_ids(logits, ids, targets, buffer)
        if call.options.k:
            buffer, maxima = buffer[:size], buffer[size:]

    # 2. One all-reduce gives every rank all shares.
    message = buffer
    if opening is not None and opening.facts is not None:
        message = _first_message(kernels, buffer, opening.facts, opening)
        buffer = message[:size]
    if call.group is not None and plan.world > 1:
        work = call.group.allreduce([message], _BLOCKING_SUM)
        if work is not None:
            work.wait()

    # 3. Every rank merges them, and so finds the same results and the same faults.
    if plan.refusal:
        _fail(call, plan, buffer)
    outputs = kernels.merge(buffer, targets, call.reporting())
    if ids is not None:
        logprobs, saved = kernels.merge_ids(buffer, ids, targets, outputs, call.reporting())
        outputs = Outputs(outputs.results._replace(value=logprobs), saved)
    if call.support is not None:
        kernels.check_support(buffer, targets, call.reporting())
    _raise_faults(call, kernels, buffer)
    if opening is not None and opening.inputs and _infers(call):
        kernels.compare_inputs(message)
        _raise_faults(call, kernels, message)

    # 4. Two kinds of call go on from there.
    if call.teacher is not None:
        return _divergence(call, kernels, logits, buffer, outputs)
    if call.options.k:
        return _most_probable(call, kernels, logits, maxima, outputs.saved)
    return outputs


def backward(
    call: Call,
    kernels: Kernels,
    logits: Tensor,
    out: Tensor,
    saved: Tensor,
    upstream: Upstream,
    notes: bool = False,
) -> None:
    """Write the logits' gradient to `out`, which may be `logits`. Nothing is sent.

    The entries of a `pattern` get it in place. With `notes`, the pass enters any ledger of the
    group. A head notes its whole pass instead of each chunk's.
    """
    targets = call.targets
    ids = call.ids
    of_rows, rest = for_first_ids(call, kernels, saved, upstream)
    if notes and takes_notes(call, kernels):
        kernels.note_upstream(targets, of_rows, rest, OF_LOSSES)
    # Any further ids' columns are written after the rest of the row.
    if call.support is not None:
        entries = _entries(call, kernels, logits, call.support)
        kernels.support_gradient(*entries, targets, of_rows, rest)
        if ids is not None and upstream.value is not None:
            kernels.scatter_sparse_ids(*entries, ids, targets, saved, upstream.value, rest)
        if call.pattern is None:
            kernels.scatter_values(*entries, out.zero_())
    elif call.teacher is not None:
        kernels.pair_gradient(logits, _teacher(call, logits), out, targets, saved, upstream)
    else:
        kernels.gradient(logits, out, targets, of_rows, rest)
        if ids is not None and upstream.value is not None:
            kernels.scatter_ids(out, ids, targets, saved, upstream.value, rest)


def for_first_ids(
    call: Call, kernels: Kernels, saved: Tensor, upstream: Upstream
) -> tuple[Tensor, Upstream]:
    """Return both as the row kernels take them, which know of one id per token."""
    if call.ids is None:
        return saved, upstream
    if upstream.value is None:
        return saved[:, : SAVED.size].contiguous(), upstream
    return kernels.split_upstream(call.ids, call.targets, saved, upstream)


def takes_notes(call: Call, kernels: Kernels) -> bool:
    return kernels.ledger is not None and _infers(call)


def _entries(
    call: Call, kernels: Kernels, logits: Tensor, support: Support
) -> tuple[Pattern, Tensor]:
    """Return the pattern of the call's support, and the logits there."""
    if call.pattern is not None:
        return call.pattern, logits
    pattern = kernels.pattern_of(support, call.targets, call.ids)
    return pattern, kernels.gather_values(pattern, logits)


def _teacher(call: Call, logits: Tensor) -> Tensor:
    assert call.teacher is not None
    return call.teacher.reshape(*logits.shape[:-1], call.teacher.shape[-1])


def _divergence(
    call: Call, kernels: Kernels, logits: Tensor, buffer: Tensor, cross_entropy: Outputs
) -> Outputs:
    targets = call.targets
    sums = None
    if kernels.plan.reads_twice:
        normalisers = kernels.pair_merge(buffer, targets, cross_entropy, None, "none").saved
        sums = kernels.pair_sums(logits, _teacher(call, logits), targets, normalisers)
        if call.world() > 1:
            dist.all_reduce(sums, group=call.group)
    return kernels.pair_merge(buffer, targets, cross_entropy, sums, call.options.reduction)


def _most_probable(
    call: Call, kernels: Kernels, logits: Tensor, maxima: Tensor, saved: Tensor
) -> Outputs:
    """Each rank selects its k best classes, and all ranks merge those."""
    candidates = best = kernels.select(logits, call.targets, maxima)
    if (world := call.world()) > 1:
        candidates = best.new_empty((world * len(best), *best.shape[1:]))
        dist.all_gather_into_tensor(candidates, best, group=call.group)
    logprobs, ids = kernels.merge_top(candidates, call.targets, saved)
    return Outputs(Results(logprobs, ids=ids), saved)


def reduced(call: Call, saved: Tensor, totals: Tensor) -> Outputs:
    """Return the outputs with the sums or the means that follow from this group's `totals`."""
    _sum_over_batch(call, totals)
    is_mean = call.options.reduction == "mean"

    def reduce(place: int) -> Tensor:
        return totals[place] / totals[TOTALS.weight] if is_mean else totals[place].clone()

    results = Results(reduce(TOTALS.loss))
    if call.options.kind == "distillation":
        hard = reduce(PAIR_TOTALS.cross_entropy) if call.options.cross_entropy else None
        results = results._replace(divergence=reduce(PAIR_TOTALS.divergence), cross_entropy=hard)
    return Outputs(results, saved, totals)


def _sum_over_batch(call: Call, totals: Tensor) -> None:
    """Add the totals of the groups that hold a mean's other tokens, and fail if one of them has."""
    for group in call.batch_groups:
        dist.all_reduce(totals, group=group)
    if call.batch_groups:
        text = "the ranks that hold this or another part of the batch made a mistake, and name it"
        judge.require(totals[TOTALS.faults] == 0, text)


def _sum(call: Call, tensor: Tensor, over_batch: bool) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    if over_batch:
        _sum_over_batch(call, total)
    else:
        dist.all_reduce(total, group=call.group)
    return total


# It adds up each token's numbers over the shards, or else a mean's totals over the batch.
sum_op = Op("sum", "Tensor tensor, bool over_batch", _sum, lambda _, x, __: x.new_empty(x.shape))


def _fail(call: Call, plan: Plan, message: Tensor) -> NoReturn:
    """Raise what the summed message shows. The other groups first get the totals they await."""
    totals = message.new_zeros((TOTALS if call.teacher is None else PAIR_TOTALS).size)
    totals[TOTALS.faults].fill_(1)
    for group in call.batch_groups:
        dist.all_reduce(totals, group=group)
    judge.raise_fault(message, plan, call.targets, call.ids, call.first_token, call.positions)


def _raise_faults(call: Call, kernels: Kernels, message: Tensor) -> None:
    if not kernels.asserts and judge.counted(message):
        _fail(call, kernels.plan, message)


def _infers(call: Call) -> bool:
    """Return whether the ranks compare this call's hidden states and upstream gradients."""
    return call.group is not None and history_of(call.group).infers


def _open_call(call: Call, kernels: Kernels, size: int, opening: Opening) -> None:
    """Precede the statistics of a call on several ranks, whose first message has `size` numbers."""
    assert call.group is not None
    target = call.targets.target
    history = history_of(call.group)
    history.open_call(target.device, kernels.ledger, opening.trains, kernels.plan.facts.exact)
    # With `data_parallel`, the ranks have compared their calls already.
    if history.calls_to_compare and call.options.data_parallel is None:
        facts = opening.facts or kernels.plan.facts._replace(tokens=target.numel())
        dtype = "float64" if kernels.dtype is torch.float64 else "float32"
        history.compare_sizes(call.group, target.device, f"{size} x {dtype}", facts)


def _first_message(kernels: Kernels, buffer: Tensor, facts: Facts, opening: Opening) -> Tensor:
    message = F.pad(buffer, (0, opening.size - len(buffer)))
    assert opening.target is not None
    kernels.write_head_checks(message, encode(facts), opening.inputs, opening.target)
    if opening.token_digest is not None:
        place = ENTRY.facts + Facts._fields.index("token_digest")
        entries_of(message, kernels.plan)[kernels.plan.rank, place].copy_(opening.token_digest)
    return message


def compare_calls(call: Call, kernels: Kernels, opening: Opening) -> None:
    """Run a loss's checks for a call that has none, with the `header_kernels` of no token."""
    target = call.targets.target
    size = opening.size or kernels.plan.records + 4 * SAMPLES
    no_logits = target.new_empty((0, 0), dtype=kernels.dtype)
    forward(call.without_tokens(), kernels, no_logits, opening._replace(size=size, target=target))

"""How a `data_parallel` head opens: the ranks compare their calls and learn each other's counts."""

import zlib
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardloss._buffer.plan import Plan
from shardloss._checks import faults, judge
from shardloss._checks.buffer import bad_ids, bad_sets, bad_tokens, digest
from shardloss._checks.facts import Facts
from shardloss._head.data_parallel import DataParallelTokens, DataRanks
from shardloss._head.step import Request, Step
from shardloss._loss.call import Call, kernels_for

# Of a rank's own tokens. The first that applies is reported.
_FAULTS = (
    faults.BAD_OFFSETS,
    faults.BAD_TARGET,
    faults.BAD_TEMPERATURE,
    faults.BAD_SUPPORT,
    faults.EMPTY_SUPPORT,
)


class _Report(NamedTuple):
    """What a rank tells the others. Each field is a number, a tensor of one, or all ranks'."""

    batch: Any  # its rank among those with different tokens
    counted: Any  # tokens
    digest: Any  # of their places
    fault: Any  # its place in `_FAULTS`, or -1
    faulty_token: Any
    faulty_target: Any
    faulty_temperature: Any
    weight_digest: Any
    needs_input_grad: Any
    trains_parameters: Any
    grads_in_forward: Any


def _facts(request: Request, plan: Plan) -> Facts:
    options = request.call.options
    teacher = request.teacher and (request.teacher.input.shape[-1], request.teacher.weight.dtype)
    return plan.facts._replace(
        teacher=zlib.crc32(repr((teacher, options.teacher_vocab_size)).encode()),
        hidden_size=request.head.input.shape[-1],
        dtypes=(request.dtype, request.dtype),
        chunk=options.chunk_size or 0,
        objective=request.objective.name,
        checkpoint=request.in_checkpoint,
        gradients=any(request.needs_grad),
        temperature=max(plan.facts.temperature, 0.0),  # a tensor takes a collective of its own
    )


def _worst_fault(call: Call, plan: Plan, counted: Tensor) -> tuple[Any, Any, Any, Any]:
    """Return a fault's place in `_FAULTS`, its first token, and that one's target and temperature.

    The kernels would find it too, but could not tell the replicas.
    """
    if not len(counted):
        return -1, 0, 0, 0
    target, _, temperature = call.targets
    ids = (target if call.ids is None else call.ids).reshape(len(counted), -1)
    bad_target, place = bad_ids(ids, plan).max(1)
    if call.support:
        bad_offsets, *in_sets = bad_sets(call.support, counted, plan)
    else:
        bad_offsets, in_sets = torch.zeros_like(counted), []
    flags = torch.cat([bad_offsets, bad_target, bad_tokens(call.targets, plan)[1], *in_sets])
    is_faulty, first = flags.max(0, keepdim=True)
    fault = first.where(is_faulty, -1) // len(counted)
    token = first % len(counted)
    # An ignored token may hold NaN, which would trip the process group's NaN check.
    got = 0 if temperature is None else temperature.flatten()[token].where(is_faulty, 0)[0]
    return fault[0], token[0], ids[token, place[token]][0], got


def _weight_digest(weight: Tensor) -> Tensor:
    rows, columns = (max(size // 16, 1) for size in weight.shape)
    return weight.detach()[::rows, ::columns].float().contiguous().view(torch.int32).sum()


def agree(request: Request, ranks: DataRanks) -> Step:
    """Compare the ranks' calls in one all-gather, and raise on all if one of them is wrong."""
    call = request.call
    agreement = ranks.agreement
    weight = request.head.weight
    plan = kernels_for(call, request.dtype, len(weight)).plan
    if refusal := request.refusal() or plan.refusal:
        raise ValueError(refusal)
    needs_input, *of_parameters = request.needs_grad
    counted = call.targets.target.flatten() != call.options.ignore_index
    may_be_copies = call.options.vocab_size is None
    report = _Report(
        ranks.tokens.rank(),
        counted.sum(),
        0 if ranks.tensor is None else digest(counted),
        *_worst_fault(call, plan, counted),
        _weight_digest(weight) if may_be_copies else plan.rank,
        needs_input,
        any(of_parameters),
        request.in_forward,
    )
    rows = agreement.open_forward(plan, _facts(request, plan), report)

    for index, report in enumerate(map(_Report._make, rows)):
        if report.fault >= 0:
            token = f"{report.faulty_token:.0f} of {agreement.name(index, len(rows))}"
            values = int(report.faulty_target), report.faulty_temperature
            raise judge.token_error(_FAULTS[int(report.fault)], plan, token, *values)
    found = _Report._make(zip(*agreement.of_own_replica(rows), strict=True))
    if len(set(found.weight_digest)) == 1 < plan.world:
        raise ValueError(
            "every rank of the group has the same linear_weight, but data_parallel needs each "
            "to have its own rows. Leave data_parallel and group out for a whole weight, as "
            "under DDP. If these really are equal shards, pass vocab_size"
        )
    batches = sorted(set(zip(found.batch, found.counted, found.digest, strict=True)))
    if len(batches) != ranks.tokens.size():
        raise ValueError(
            "tensor-parallel ranks differ in their tokens. With data_parallel they need the "
            "same ones, so gather a sequence that is sharded over them"
        )
    # Every shard has a part in every input's gradient, whichever rank asks for one.
    grads = [any(found.needs_input_grad), *of_parameters]
    request = replace(request, needs_grad=grads, in_forward=all(found.grads_in_forward))
    counts = [int(count) for _, count, _ in batches]
    in_sums = found.counted if any(found.trains_parameters) else ()
    return Step(
        **vars(request), tokens=DataParallelTokens(call, request.dtype, ranks, counts, in_sums)
    )

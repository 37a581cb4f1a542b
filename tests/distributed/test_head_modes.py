"""Seeded calls of a head over the schedule's table, in which one rank may differ in one argument.

Each gives float64's value on every rank, or an error on every rank. A hang fails the test.
"""

import random
from contextlib import ExitStack, suppress
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import backends
import calls
import faults
import oracle
import seeds
import shardloss
from calls import HEADS, each_call
from heads import head, in_blocks_of, leaves_on
from oracle import Expected
from ranks import on_ranks
from shardloss._head import schedule

OBJECTIVES = [
    "mean",
    "mean",
    "sum",
    "sum",
    "none",
    "stats",
    "several ids",
    "loss_fn",
    "distillation",
]
CHOICES = {
    "objective": OBJECTIVES,
    "chunk_size": [None, 3, 5],
    "dtype": [torch.float32, torch.bfloat16, torch.float16],
    "skip_ignored": [True, False],
    "checkpointed": [False, False, True],
    "trains_input": [True, True, False],
    "trains_weight": [True, True, False],
    "reduce_input_grad": [True, True, False],
    "logit_scale": [1.0, 0.5],
    "beta": [0.0, 0.5, 1.0],
}
# These give a call of another kind, whose all-reduce has another size; docs/checks.md says so.
OTHER_SIZES = {"several ids", "distillation"}


def _loss_fn(stats):
    return stats.logprob.exp() + stats.logsumexp


def _ours(case, target, teacher, placing, x, w):
    objective = case["objective"]
    options = {
        name: case[name]
        for name in ("chunk_size", "reduce_input_grad", "logit_scale", "skip_ignored")
    }
    options |= placing
    if objective == "distillation":
        return shardloss.linear_distillation_loss(
            x, w, *teacher, target, beta=case["beta"], **options
        ).loss
    if objective == "loss_fn":
        return shardloss.linear_token_loss(x, w, target, _loss_fn, **options)[0]
    if objective in ("stats", "several ids"):
        return shardloss.linear_token_stats(x, w, target, **options).logprob
    return shardloss.linear_cross_entropy(x, w, target, reduction=objective, **options)


def _exact(case, target, teacher, x, w):
    objective, logits = case["objective"], F.linear(x, w)
    logits, scale = logits.to(torch.promote_types(x.dtype, torch.float32)), case["logit_scale"]
    if objective == "distillation":
        theirs = F.linear(*teacher).to(logits.dtype)
        options = {"beta": case["beta"], "logit_scale": scale}
        return oracle.distillation_loss(logits, theirs, target, **options)[0]
    if objective in ("mean", "sum", "none"):
        return oracle.cross_entropy(logits, target, reduction=objective, logit_scale=scale)
    stats = oracle.token_stats(logits, target, logit_scale=scale)
    return (_loss_fn(stats) * (target != -100)).sum() if objective == "loss_fn" else stats.logprob


def _cases(rng):
    """The other ranks', and the last one's."""
    case = {name: rng.choice(values) for name, values in CHOICES.items()}
    case["trains_weight"] |= not case["trains_input"]
    name = rng.choice(list(CHOICES))
    odd = case | {name: rng.choice(CHOICES[name])}
    objectives = {case["objective"], odd["objective"]}
    unchecked = len(objectives) > 1 and objectives & OTHER_SIZES
    return case, case if unchecked or not (odd["trains_input"] or odd["trains_weight"]) else odd


def _bound(dtype):
    """Of the relative norm. Ranks may differ in dtype here, so PyTorch offers no yardstick."""
    return 2e-5 if dtype == torch.float32 else 8 * torch.finfo(dtype).eps


def _close(found, exact, dtype):
    assert oracle.error(found, exact) <= _bound(dtype)


def _check(ranks, device, modes, seed):
    rng, classes = random.Random(seed), random.Random(-seed).choice([4, 23, 48])
    shape, (usual, odd) = rng.choice([(), (1,), (11,), (3, 6), (3, 6)]), _cases(rng)
    case, span = odd if ranks.rank == ranks.world - 1 else usual, ranks.span(classes)
    # Multiples of 1/8 and 1/32, so that every dtype gets the same numbers.
    (x, w), target = head(*shape, classes=classes, bias=False)
    x, w = (x * 8).round() / 8, (w * 32).round() / 32
    teacher = head(*shape, hidden=8, classes=classes, bias=False)[0]
    if case["objective"] == "several ids":
        target = torch.stack([target, torch.where(target < 0, target, classes - 1)], -1)
    leaves = leaves_on(device, [x.to(case["dtype"]), w[span].to(case["dtype"])])
    leaves[0].requires_grad_(case["trains_input"])
    leaves[1].requires_grad_(case["trains_weight"])
    placing = {"group": ranks.group, "vocab_size": classes}

    def run(*leaves):
        theirs = [teacher[0].to(device), teacher[1][span].to(device)]
        return _ours(case, target.to(device), theirs, placing, *leaves)

    def recorded(*facts, make_schedule=schedule.make_schedule):
        found = make_schedule(*facts)
        modes.add((len(found.chunks) > 1, len(found.runs) > 1, len(found.tile_classes) > 1))
        return found

    with ExitStack() as stack:
        stack.enter_context(in_blocks_of(7))
        stack.enter_context(mock.patch.object(schedule, "make_schedule", recorded))
        try:
            result = (
                checkpoint(run, *leaves, use_reentrant=False)
                if case["checkpointed"]
                else run(*leaves)
            )
            oracle.backward(result)
        except (ValueError, RuntimeError) as error:
            assert isinstance(error, ValueError) or "Assertion `shardloss" in str(error), error
            result = error
    refused = ranks.gather(isinstance(result, Exception))
    if any(refused):
        assert all(refused) and usual != odd, result
        return "refused"

    if usual["objective"] != odd["objective"]:  # they agree on no loss, which the next call may say
        with suppress(ValueError, RuntimeError):
            shardloss.cross_entropy(
                x.new_zeros(2).to(device), target.new_zeros(()).to(device), group=ranks.group
            )

    coarsest = max(usual["dtype"], odd["dtype"], key=lambda dtype: torch.finfo(dtype).eps)
    expected = Expected(lambda *each: _exact(case, target, teacher, *each), x, w)
    (exact,), (of_input, of_weight) = expected.runs[0]
    _close(result, exact, coarsest)
    if case["trains_weight"] and of_weight[span].numel():
        assert (leaves[1].grad.cpu() - of_weight[span]).norm() <= _bound(
            coarsest
        ) * of_weight.norm()
    partial = ranks.gather(case["trains_input"] and not case["reduce_input_grad"])
    if all(partial) and usual["objective"] == odd["objective"]:
        total = leaves[0].grad.float()
        dist.all_reduce(total, group=ranks.group)
        _close(total, of_input, coarsest)
    elif case["trains_input"] and case["reduce_input_grad"]:
        _close(leaves[0].grad, of_input, coarsest)
    return "same" if usual == odd else "harmless"


@pytest.mark.skipif(backends.CARD, reason=faults.ENDS_PROCESS)
@on_ranks(*[2] * (not backends.GPU), slow=[3])
def test_random_calls(ranks, any_device):
    modes, first = set(), 1000 * ranks.world
    verdicts = seeds.run_each(range(first, first + 250), partial(_check, ranks, any_device, modes))
    assert min(map(verdicts.count, ("refused", "same", "harmless"))) >= 20
    assert modes >= {(False, False, False), (True, False, False), (True, True, False)}
    assert modes >= {(False, False, True), (True, False, True)}


@each_call(HEADS, when=lambda call: "support" not in call.reads)
def test_runs_of_chunks_and_blocks_of_classes(any_device, call):
    """Schedules that only large heads get. Each ends in a shorter chunk, run and block."""
    call = HEADS[call].in_dtype(torch.bfloat16)
    call = call._replace(options=call.options | {"logits_dtype": torch.float32})
    for run, block in [(8, 21), (100, 8), (8, 8)]:

        def forced(shape, width, trains_weight, is_sum, run=run, block=block):
            runs = [
                schedule._cut(r.start, r.stop, 4) for r in schedule._cut(0, shape.selected, run)
            ]
            blocks = schedule._cut(0, width, block)
            tile_classes = [slice(0, width)] if is_sum else blocks
            return schedule.Schedule(runs, blocks, tile_classes, float32_sum=True)

        with mock.patch.object(schedule, "make_schedule", forced):
            calls.check_alone(call, calls.tensors_for(call, 3, 9), any_device, chunk_size=4)

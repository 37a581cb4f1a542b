"""The fused head's operations and memory, counted."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import shardloss
from heads import fused, head, leaves_on
from ranks import on_ranks
from shardloss._commands.bench.memory import peak_bytes
from shardloss._engine.head import schedule

HIDDEN, CLASSES = 128, 4000
# The defaults, scaled down like the hidden size of 4096 and the 128256 classes that they are for.
SMALL_CHUNKS = schedule._Sizes(
    *(size // by for size, by in zip(schedule._ON_GPU, (1024, 32, 16, 32), strict=True))
)


@pytest.mark.parametrize(
    "reduction, trained, products",
    [
        ("mean", (True, True), 3),
        ("sum", (True, True), 3),
        ("mean", (True, False), 2),
        ("mean", (False, True), 2),
        ("mean", None, 1),
        ("none", (True, True), 4),
        ("none", (True, False), 3),
    ],
)
def test_operations(reduction, trained, products):
    tensors, target = head(50, bias=False)
    leaves = [
        t.requires_grad_(flag) for t, flag in zip(tensors, trained or (True, True), strict=True)
    ]
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(trained is not None):
        loss = fused("cross_entropy", leaves, target, chunk_size=16, reduction=reduction)
        if trained:
            loss.sum().backward()
    assert counter.get_total_flops() == products * 2 * (target != -100).sum() * 16 * 21


def _step(kind, leaves, target, group):
    if kind == "unfused":
        loss = shardloss.cross_entropy(
            F.linear(*leaves), target, group=group, inplace_backward=True
        )
    elif kind == "token loss":
        loss = shardloss.linear_token_loss(*leaves, target, lambda s: -s.logprob, group=group)[0]
    elif kind == "stats":
        loss = fused("token_stats", leaves, target, group=group).logprob
    else:
        loss = fused("cross_entropy", leaves, target, group=group, reduction=kind)
    return loss.sum()


def _peak(kind, leaves, target, group):
    with peak_bytes(scratch=False) as peak:
        torch.autograd.grad(_step(kind, leaves, target, group), leaves)
    return peak.bytes


def _check_peaks(group, counts):
    for count in counts:
        tensors, target = head(
            count, hidden=HIDDEN, classes=CLASSES, dtype=torch.bfloat16, bias=False
        )
        leaves, target = leaves_on("cpu", tensors), target.abs()
        with mock.patch.object(schedule, "_ON_CPU", SMALL_CHUNKS):
            peaks = {
                kind: _peak(kind, leaves, target, group)
                for kind in ("unfused", "mean", "token loss", "none", "stats")
            }
        assert max(peaks.values()) <= 1.05 * peaks["unfused"], (count, peaks)
        x, w = (tensor.nbytes for tensor in tensors)
        chunk = 2 * CLASSES * SMALL_CHUNKS.usual
        if count >= 4 * HIDDEN:
            assert max(peaks["mean"], peaks["token loss"]) <= 2 * w + x + 2.5 * chunk, (
                count,
                peaks,
            )
            assert max(peaks["none"], peaks["stats"]) <= w + 4 * x + 2.5 * chunk, (count, peaks)


def test_peak_memory(either_way):
    _check_peaks(None, [HIDDEN * halves // 2 for halves in (1, 2, 3, 4, 8, 32)])


def test_peak_memory_of_a_head_that_is_nearly_square():
    tensors, target = head(1100, hidden=512, classes=1000, dtype=torch.bfloat16, bias=False)
    leaves = leaves_on("cpu", tensors)
    none, unfused = (_peak(kind, leaves, target.abs(), None) for kind in ("none", "unfused"))
    assert none <= 1.05 * unfused


@on_ranks(2)
def test_peak_memory_on_shards(ranks):
    _check_peaks(ranks.group, [HIDDEN * halves // 2 for halves in (1, 3, 5, 16)])


@pytest.mark.parametrize("kind", ["none", "stats", "checkpointed mean"])
def test_losses_that_await_backward_hold_nothing_of_the_weights_size(kind):
    tensors, target = head(64, hidden=HIDDEN, classes=CLASSES, bias=False)
    leaves = leaves_on("cpu", tensors)
    with peak_bytes(scratch=False) as peak:
        if kind == "checkpointed mean":
            losses = [
                checkpoint(_step, "mean", leaves, target, None, use_reentrant=False)
                for _ in range(8)
            ]
        else:
            losses = [_step(kind, leaves, target, None) for _ in range(8)]
    assert len(losses) == 8 and peak.held < tensors[1].nbytes / 20

"""The fused head's operations and memory, counted."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import backends
import shardloss
from heads import fused, head, leaves_on
from ranks import on_ranks
from shardloss._commands.bench.memory import peak_bytes, wait_for_autograd
from shardloss._engine.head import schedule

HIDDEN, CLASSES = 128, 4000
# The defaults, scaled down like the hidden size of 4096 and the 128256 classes that they are for.
SMALL_CHUNKS = schedule._Sizes(
    *(size // by for size, by in zip(schedule._ON_GPU[:4], (1024, 32, 16, 32), strict=True))
)


@pytest.mark.parametrize(
    "reduction, trained, products",
    [("mean", (True, False), 2), ("mean", (False, True), 2), ("none", (True, False), 2)],
)
def test_what_is_frozen_gets_no_product(reduction, trained, products):
    tensors, target = head(50, bias=False)
    leaves = [t.requires_grad_(flag) for t, flag in zip(tensors, trained, strict=True)]
    with FlopCounterMode(display=False) as counter:
        fused("cross_entropy", leaves, target, chunk_size=16, reduction=reduction).sum().backward()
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
    wait_for_autograd(target.device.type)
    with peak_bytes(target.device.type, scratch=False) as peak:
        torch.autograd.grad(_step(kind, leaves, target, group), leaves)
    return peak.bytes


def _check_peaks(group, halves, device="cpu"):
    """Tokens count in halves of the hidden size. A GPU has the real shape."""
    hidden, classes, sizes, multiple = HIDDEN, CLASSES, SMALL_CHUNKS, schedule._MULTIPLE // 32
    if device == "cuda":
        hidden, classes, sizes, multiple = 4096, 128256, schedule._ON_GPU, schedule._MULTIPLE
    scaled = mock.patch.multiple(schedule, _ON_CPU=SMALL_CHUNKS, _MULTIPLE=multiple)
    for count in (hidden * each // 2 for each in halves):
        with scaled, backends.without_arithmetic():
            like = {"dtype": torch.bfloat16, "device": device, "requires_grad": True}
            leaves = [torch.zeros(rows, hidden, **like) for rows in (count, classes)]
            target = torch.randint(classes, (count,)).to(device)
            peaks = {
                kind: _peak(kind, leaves, target, group)
                for kind in ("unfused", "mean", "token loss", "none", "stats")
            }
        allowance = 512 << 20 if device == "cuda" else 0
        assert max(peaks.values()) <= 1.05 * peaks["unfused"] + allowance, (count, peaks)
        (x, w), chunk = (leaf.nbytes for leaf in leaves), 2 * classes * sizes.usual
        if count >= 4 * hidden:
            assert max(peaks["mean"], peaks["token loss"]) <= 2 * w + x + 2.5 * chunk + allowance, (
                peaks
            )
            assert max(peaks["none"], peaks["stats"]) <= w + 4 * x + 2.5 * chunk + allowance, peaks


@pytest.mark.parametrize(
    "halves",
    [(1, 3, 8) if backends.GPU else (3,), pytest.param((1, 2, 4, 8, 32), marks=pytest.mark.slow)],
)
def test_peak_memory(any_device, halves):
    _check_peaks(None, halves, any_device)


@pytest.mark.slow
def test_peak_memory_of_a_head_that_is_nearly_square():
    tensors, target = head(1100, hidden=512, classes=1000, dtype=torch.bfloat16, bias=False)
    leaves = leaves_on("cpu", tensors)
    none, unfused = (_peak(kind, leaves, target.abs(), None) for kind in ("none", "unfused"))
    assert none <= 1.05 * unfused


@pytest.mark.parametrize(
    "halves", [(1, 5) if backends.GPU else (1,), pytest.param((3, 5, 16), marks=pytest.mark.slow)]
)
@on_ranks(2)
def test_peak_memory_on_shards(ranks, any_device, halves):
    _check_peaks(ranks.group, halves, any_device)


def _bookkeeping(ranks, name, tokens, classes, ids=()):
    """A head's PyTorch operations beyond its products, views and allocations."""
    like, names = {"dtype": torch.bfloat16, "device": "cuda"}, []
    x, w = (torch.ones(n, 64, **like).requires_grad_() for n in (tokens, classes))
    target = torch.zeros(tokens, *ids, dtype=torch.long, device="cuda")
    upstream = torch.ones(target.shape if name == "token_stats" else (), device="cuda")

    class MemTracker(TorchDispatchMode):  # by this name, shardloss runs as it does unwatched
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view and op.namespace == "aten":
                names.append(op.name())
            return op(*args, **(kwargs or {}))

    with MemTracker():
        result = getattr(shardloss, f"linear_{name}")(x, w, target, group=ranks.group, chunk_size=8)
        torch.autograd.grad(result[0] if name == "token_stats" else result, (x, w), upstream)
    return [each for each in names if "mm" not in each and "empty" not in each]


@pytest.mark.gpu
@on_ranks(2)
def test_a_mean_heads_bookkeeping(ranks):
    for chunks in (1, 2, 4, 8):
        assert len(_bookkeeping(ranks, "cross_entropy", 8 * chunks, 512)) <= 12 + 4 * (chunks - 1)


@pytest.mark.gpu
@on_ranks(2)
def test_several_ids_add_no_operation_per_block_of_classes(ranks):
    few, many = (_bookkeeping(ranks, "token_stats", 32, classes, [64]) for classes in (1024, 4096))
    assert few == many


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

"""The fused head's operations and memory, counted."""

from contextlib import nullcontext
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import backends
import breadth
import shardloss
from heads import fused, head, leaves_on
from ranks import on_ranks
from shardloss._bench.memory import peak_bytes, wait_for_autograd
from shardloss._head import schedule

HIDDEN, CLASSES = 128, 4000
# The defaults, scaled down like the hidden size of 4096 and the 128256 classes that they are for.
SCALE = 32
MIB = 1 << 20


def scaled_down():
    run_bytes, run, float32_run, chunk_bytes, chunk, block = schedule._ON_GPU
    tokens = [size // SCALE for size in (run, float32_run, chunk, block)]
    sizes = run_bytes // SCALE**2, *tokens[:2], chunk_bytes // SCALE**2, *tokens[2:]
    lengths = {"_MULTIPLE": 4, "_SHORTEST_ROUNDED_RUN": 8}
    return mock.patch.multiple(schedule, _ON_CPU=schedule._FastSizes(*sizes), **lengths)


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


def _step(kind, leaves, target, group, **options):
    options["group"] = group
    if kind == "unfused":
        return shardloss.cross_entropy(F.linear(*leaves), target, inplace_backward=True, **options)
    if kind == "token loss":
        options["logits_dtype"] = leaves[0].dtype
        return shardloss.linear_token_loss(*leaves, target, lambda s: -s.logprob, **options)[0]
    if kind == "two heads":
        teacher = [leaf.detach() for leaf in leaves]
        return shardloss.linear_distillation_loss(*leaves, *teacher, target, **options).loss
    if kind == "stats":
        return fused("token_stats", leaves, target, **options).logprob.sum()
    return fused("cross_entropy", leaves, target, reduction=kind, **options).sum()


def _peak(kind, leaves, target, group=None, **options):
    trained = leaves[:1] if kind.startswith("frozen") else leaves
    leaves = [*trained, leaves[1].detach()][:2]
    wait_for_autograd(target.device.type)
    if target.is_cuda:
        torch.cuda.empty_cache()  # or the allocator would hand out larger blocks
    with backends.without_arithmetic(), peak_bytes(target.device.type, scratch=False) as peak:
        loss = _step(kind.removeprefix("frozen "), leaves, target, group, **options)
        torch.autograd.grad(loss, trained)
    return peak.bytes


def _inputs(tokens, hidden, classes, device="cuda"):
    like = {"dtype": torch.bfloat16, "device": device, "requires_grad": True}
    with backends.without_arithmetic():
        leaves = [torch.zeros(rows, hidden, **like) for rows in (tokens, classes)]
    return leaves, torch.randint(classes, (tokens,)).to(device)


def _check_peaks(group, tokens, hidden, classes, device="cuda"):
    """The manual's table of peaks. A CPU has a GPU's sizes here, scaled down like the shape."""
    scale = SCALE if device == "cpu" else 1
    leaves, target = _inputs(tokens, hidden, classes, device)
    (x, w), mib = (leaf.nbytes for leaf in leaves), MIB // scale**2

    def logits(count):
        return 2 * classes * count // scale

    room = max(256 * mib, logits(1024), min(2 * classes * tokens / 6, w + logits(2048)))
    bounds = {
        "mean": w + x + room,
        "token loss": w + x + room,
        "none": w + 3 * x + room,
        "stats": w + 3 * x + room,
        "two heads": w + x + room + max(256 * mib, 4 * logits(512)),
        "frozen mean": x + 16 * mib + max(128 * mib, logits(512)),
        "frozen stats": 2 * x + max(256 * mib, 3 * logits(512)),
    }
    # A CPU widens a few rows of its operands at a time, which the scaled-down shape magnifies.
    widened = w / 4 + 2 * x if device == "cpu" else 0
    with scaled_down() if device == "cpu" else nullcontext():
        peaks = {kind: _peak(kind, leaves, target, group) for kind in (*bounds, "unfused")}
    over = {kind: peaks[kind] / bound for kind, bound in bounds.items()}
    assert all(peaks[kind] <= 1.05 * bounds[kind] + widened for kind in bounds), over
    assert peaks["mean"] <= 1.05 * peaks["unfused"]
    return peaks


@pytest.mark.gpu
def test_the_peaks_of_a_llama_3_8b():
    peaks = _check_peaks(None, 8192, 4096, 128256)
    assert peaks["mean"] <= 1400 * MIB and peaks["frozen mean"] <= 208 * MIB


@pytest.mark.gpu
@breadth.cases("tokens", [5000], [512, 2048, 8192, 32768, 131072])
@pytest.mark.parametrize("hidden, classes", [(1024, 131072), (8192, 4000), (4096, 16032)])
@on_ranks(2)
def test_the_peaks_on_shards(ranks, tokens, hidden, classes):
    if tokens * classes > 1 << 32 or tokens * hidden > 1 << 27:
        pytest.skip("too large for ranks that share a GPU")
    _check_peaks(ranks.group, tokens, hidden, classes)


@breadth.cases("tokens", [192], [64, 512, 2048])
def test_the_peaks_on_a_cpu(tokens):
    _check_peaks(None, tokens, HIDDEN, CLASSES, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mean", "stats"])
@pytest.mark.parametrize("tokens, classes", [(2048, 128256), (16384, 16032)])
def test_a_smaller_chunk_size_never_raises_the_peak(kind, tokens, classes):
    leaves, target = _inputs(tokens, 4096, classes)
    sizes = 4096, 2048, 1500, 1024, 1000, 512, 256
    peaks = [_peak(kind, leaves, target, chunk_size=size) for size in sizes]
    # The allocator rounds a large block up by as much as 1 MiB.
    assert all(later <= earlier + 2 * MIB for earlier, later in pairwise(peaks)), peaks
    assert peaks[-1] <= _peak(kind, leaves, target)


@pytest.mark.gpu
@on_ranks(4)
def test_uneven_batches_take_no_more_than_full_ones(ranks):
    """`data_parallel` pads every rank's piece of a chunk to the longest."""
    options = {"data_parallel": "mean", "vocab_size": 8000}
    peaks = []
    for tokens in (8192, 64 if ranks.rank else 8192):
        peaks.append(_peak("mean", *_inputs(tokens, 2048, 2000), ranks.group, **options))
    assert peaks[1] <= peaks[0]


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
        operations = _bookkeeping(ranks, "cross_entropy", 8 * chunks, 512)
        assert len(operations) <= 12 + 4 * (chunks - 1), operations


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

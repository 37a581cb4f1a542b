"""Correct programs that look like mistakes, and the switch for any that we have not foreseen."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed import pipelining
from torch.distributed.pipelining import schedules
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import backends
import calls
import faults
import oracle
import shardloss
from calls import CALLS
from heads import fused, head, leaves_on
from ranks import NCCL, on_ranks

HIDDEN, CLASSES, MICROBATCHES = 8, 12, 4
SCHEDULES = ["GPipe", "1F1B", "LoopedBFS", "Interleaved1F1B", "InterleavedZeroBubble"]
SCHEDULES += ["ZBVZeroBubble", "DualPipeV"]
needs_nccl = pytest.mark.skipif(backends.GPU and not NCCL, reason="needs 2 GPUs")


@contextmanager
def _dirty(name, rank):
    """Let a function of torch's that leaves memory uninitialised find other values on each rank."""
    real, generator = getattr(torch, name), torch.Generator().manual_seed(rank)

    def allocate(*arguments, **options):
        tensor = real(*arguments, **options)
        if tensor.is_floating_point() and not tensor.is_meta:
            with torch.no_grad():
                tensor.copy_(torch.randn(tensor.shape, generator=generator))
        return tensor

    with mock.patch.object(torch, name, allocate):
        yield


@needs_nccl
@pytest.mark.gpu_each("name")
@pytest.mark.parametrize("name", SCHEDULES)
@on_ranks(4)
def test_the_head_as_a_pipelines_loss(ranks, any_device, name):
    if torch.__version__ < "2.12" and name in SCHEDULES[4:]:
        pytest.skip("torch 2.11 cannot split a custom function's backward pass")
    mesh, kind = ranks.mesh(shape=(2, 2)), schedules.get_schedule_class(name)
    pipe, tensor = mesh.get_group("a"), mesh.get_group("b")
    count = 2 if issubclass(kind, schedules.PipelineScheduleSingle) else 4
    layers = [torch.nn.Linear(HIDDEN, HIDDEN).to(any_device) for _ in range(count)]
    x, weight = (torch.randn(n, HIDDEN).to(any_device) for n in (3 * MICROBATCHES, CLASSES))
    target = torch.randint(CLASSES, (len(x),)).to(any_device)
    logits = torch.nn.Sequential(*layers)(x) @ weight.requires_grad_().T
    expected = torch.autograd.grad(
        F.cross_entropy(logits, target, reduction="sum"), [weight, *(m.weight for m in layers)]
    )
    shard = torch.nn.Parameter(weight.detach().chunk(2)[tensor.rank()].clone())
    layers[-1].shard = shard  # a zero-bubble schedule trains only its stages' parameters
    skew = 0

    def loss_fn(hidden, target):
        hidden = hidden.roll(skew, 1)
        return shardloss.linear_cross_entropy(hidden, shard, target, group=tensor, reduction="sum")

    is_v = name in ("ZBVZeroBubble", "DualPipeV")
    own = [pipe.rank(), 3 - pipe.rank()] if is_v else range(pipe.rank(), count, 2)
    device = shard.device
    stages = [pipelining.PipelineStage(layers[i], i, count, device, group=pipe) for i in own]
    schedule = kind(stages if count == 4 else stages[0], MICROBATCHES, loss_fn, scale_grads=False)
    with _dirty("empty_strided", ranks.rank):
        for _ in range(2):
            schedule.step(*[x] * (0 in own), target=target if count - 1 in own else None)
    for index in own:
        torch.testing.assert_close(layers[index].weight.grad / 2, expected[1 + index])
    if count - 1 in own:
        torch.testing.assert_close(shard.grad / 2, expected[0].chunk(2)[tensor.rank()])
        if not backends.CARD:  # the checks are on again
            skew = tensor.rank()
            with pytest.raises(Exception, match="different hidden states"):
                loss_fn(x, target)


@pytest.mark.gpu
@needs_nccl
@pytest.mark.parametrize("name", ["logits", "head", "layers"])
@on_ranks(2)
def test_graphed_callables(ranks, name):
    (x, w), target = head(6, classes=CLASSES, bias=False)
    target, where = (target.abs() % CLASSES).cuda(), {"group": ranks.group}
    leaves = leaves_on("cuda", [x, w[ranks.span(CLASSES)]])

    def function(x, w):
        if name == "logits":
            return shardloss.cross_entropy(x.detach() @ w.T, target, **where) + x.sum()
        if name == "head":
            return shardloss.linear_token_stats(x, w, target, **where).logprob
        return shardloss.linear(x + shardloss.embedding(target, w, **where), w, **where)

    def dirty_like(tensor, real=torch.empty_like, **options):
        is_upstream = not options and tensor.grad_fn is not None and torch.is_grad_enabled()
        return (
            real(tensor, **options).fill_(1 + ranks.rank)
            if is_upstream
            else real(tensor, **options)
        )

    graphs, real = [], torch.cuda.CUDAGraph
    with (
        mock.patch.object(torch, "empty_like", dirty_like),
        mock.patch.object(
            torch.cuda, "CUDAGraph", lambda **k: graphs.append(real(**k)) or graphs[-1]
        ),
    ):
        samples = tuple(leaf.detach().clone().requires_grad_() for leaf in leaves)
        graphed = torch.cuda.make_graphed_callables(function, samples)
    try:
        for _ in range(2):
            grads = [
                torch.autograd.grad(f(*leaves).sin().sum(), leaves) for f in (graphed, function)
            ]
            torch.testing.assert_close(*grads)
    finally:
        for graph in graphs:
            graph.reset()  # NCCL cannot shut down while a graph holds its kernels


@pytest.mark.gpu
@pytest.mark.parametrize("extra", ["once", "each step"])
@on_ranks(2)
def test_a_new_stream_in_each_step(ranks, extra):
    """PyTorch hands out 32 streams in turn, so old notes come up in other steps on the ranks."""
    logits, target = (each.cuda() for each in oracle.batch(4, 6, ignored=0))
    for step in range(70):
        if ranks.rank and (step == 5 or extra == "each step"):
            torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            own = (logits + step // 50).requires_grad_()  # equal values do not make one call
            (shardloss.cross_entropy(own, target, group=ranks.group) * (1 + step)).backward()
    torch.cuda.synchronize()
    assert own.grad.isfinite().all()


@pytest.mark.gpu
@on_ranks(2)
def test_each_stream_waits_for_the_zeros_of_its_ledger(ranks):
    faults.forget(ranks.group)
    logits, target = (each.cuda() for each in oracle.batch(4, 6))
    side, zeroed_on = torch.cuda.Stream(), []
    torch.cuda.synchronize()

    def zeros(*arguments, real=torch.zeros, **options):
        zeroed_on.append(torch.cuda.current_stream(options["device"]))
        return real(*arguments, **options)

    with torch.cuda.stream(side), mock.patch.object(torch, "zeros", zeros):
        shardloss.cross_entropy(logits, target, group=ranks.group)
    assert zeroed_on == [side]  # the stream that its memory belongs to
    real = torch.cuda.Event.wait
    with mock.patch.object(torch.cuda.Event, "wait", autospec=True, side_effect=real) as wait:
        for _ in range(2):
            shardloss.cross_entropy(logits, target, group=ranks.group)
    assert [call.args[1] for call in wait.call_args_list] == [torch.cuda.current_stream()]
    torch.cuda.synchronize()


@on_ranks(2)
def test_a_checkpoint_inside_a_rehearsal(ranks, any_device):
    logits, target = (each.to(any_device) for each in oracle.batch(4, 6, ignored=0))

    def loss_of(logits):
        return shardloss.cross_entropy(logits, target, group=ranks.group)

    def make_graphed_callables():
        return checkpoint(loss_of, logits.requires_grad_(), use_reentrant=False)

    # As on a GPU, the backward pass and its recomputing do not have the caller on their stack.
    (make_graphed_callables() * (1 + ranks.rank)).backward()
    assert loss_of(logits).isfinite()


def test_a_16_bit_head_under_a_flop_counter(any_device):
    tensors, target = head(64, hidden=16, classes=32, bias=False, dtype=torch.bfloat16)
    leaves = leaves_on(any_device, tensors)
    with FlopCounterMode(display=False) as counter:
        fused("cross_entropy", leaves, target.abs() % 32, chunk_size=16).backward()
    assert counter.get_total_flops() == 3 * 2 * 64 * 16 * 32


@pytest.mark.parametrize("backend", [None, "reference"])
def test_the_default_dtype_changes_no_result(any_device, backend):
    backends.select(backend)
    logits = torch.zeros(2, 1100, device=any_device)
    logits[:, 1085] = 1
    support = torch.tensor([[3, 1085, 1087]] * 2, device=any_device)
    given = {name: calls.placed(calls.tensors_for(CALLS[name], 5), any_device) for name in CALLS}
    expected = [CALLS[name](given[name]) for name in CALLS]
    torch.set_default_dtype(torch.bfloat16)
    try:
        stats = shardloss.token_stats(logits, support[:, 0], argmax=True, support=support)
        found = [CALLS[name](given[name]) for name in CALLS]
    finally:
        torch.set_default_dtype(torch.float32)
    assert stats.argmax.tolist() == [1085, 1085]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def _checks(setting):
    return mock.patch.dict(os.environ, SHARDLOSS_CHECKS=setting)


@on_ranks(2)
def test_exact_turns_off_the_checks_that_infer(ranks, host_device):
    (x, w), target = head(8, classes=CLASSES, bias=False)
    x, w = leaves_on(host_device, [x, w[ranks.span(CLASSES)]])
    target, where = (target.abs() % CLASSES).to(host_device), {"group": ranks.group}

    def hidden_states():
        shardloss.linear_cross_entropy(x.roll(ranks.rank, 0), w, target, **where)

    def layer():
        shardloss.linear(x.roll(ranks.rank, 0), w, **where)

    def gradients():
        for _ in range(2):
            (shardloss.cross_entropy(x @ w.T, target, **where) * (1 + ranks.rank)).backward()

    for program in (hidden_states, layer, gradients):
        with faults.raises(ValueError, "SHARDLOSS_CHECKS=exact turns this check off"):
            program()
        with _checks("exact"):
            program()
    with _checks("exact"):
        shardloss.linear_token_loss(x, w, target, lambda s: s.logprob - s.logprob.mean(), **where)
        with faults.raises(ValueError, "different targets"):
            shardloss.cross_entropy(x @ w.T, target.roll(ranks.rank), **where)
    for options in ({}, {"data_parallel": "sum", "vocab_size": CLASSES}):
        error = pytest.raises(Exception, match="differ in whether SHARDLOSS_CHECKS=exact is set")
        with _checks("exact" * ranks.rank), error:
            shardloss.linear_cross_entropy(x, w, target, **where, **options)
    with _checks("off"), pytest.raises(ValueError, match="must be exact or unset, got 'off'"):
        shardloss.cross_entropy(x @ w.T, target, **where)

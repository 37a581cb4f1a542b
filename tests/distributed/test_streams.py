"""On a GPU no call waits for the device, so a graph can capture it with its collectives."""

from contextlib import contextmanager

import pytest
import torch

import backends
import calls
import oracle
import shardloss
from calls import CALLS, each_call
from heads import head, leaves_on
from ranks import NCCL, on_ranks

pytestmark = pytest.mark.gpu
needs_nccl = pytest.mark.skipif(not NCCL, reason="needs 2 GPUs")


@contextmanager
def _no_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def _captured(step):
    """Yields the graph and the tensors that it fills."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outputs = step()
    try:
        yield graph, outputs
    finally:
        graph.reset()  # NCCL cannot shut down while a graph holds its kernels


def _check_replay(call, span=slice(None), **where):
    """The graph meets other values and other ignored tokens than it was captured with."""
    call = CALLS[call].in_dtype(torch.bfloat16)
    given, later = (
        calls.placed(calls.tensors_for(call, 2, 5, ignored=share), "cuda", span)
        for share in (0, 0.5)
    )
    where |= {"chunk_size": 4} if call.head else {}

    def step():
        results = oracle.listed(call(given, **where))
        total = sum(each.sum() for each in results if each.requires_grad)
        grads = torch.autograd.grad(total, calls.leaves(given)) if call.has_gradient else ()
        return [each.detach() for each in (*results, *grads)]

    with _captured(step) as (graph, replayed):
        for name, tensor in given.items():
            tensor.detach().copy_(later[name].detach())
        graph.replay()
        with _no_wait():
            eager = step()
        torch.testing.assert_close(replayed, eager, rtol=0, atol=0)


@each_call()
def test_a_graph_on_one_rank(call):
    _check_replay(call)


@needs_nccl
@each_call()
@on_ranks(2)
def test_a_graph_with_its_collectives(ranks, call):
    _check_replay(call, ranks.span(21), group=ranks.group, vocab_size=21)


def test_a_wait_would_show():
    with _no_wait(), pytest.raises(RuntimeError, match="synchronizing"):
        torch.ones(1, device="cuda").item()


def test_skipping_is_refused_while_a_graph_is_captured():
    tensors, target = head(8, bias=False)
    arguments = *leaves_on("cuda", tensors), target.cuda()
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match="skip_ignored=False while capturing"),
    ):
        shardloss.linear_cross_entropy(*arguments, skip_ignored=True)


@each_call()
def test_the_reference_back_end_on_a_gpu(call):
    """It serves float64, and machines on which Triton does not start."""
    backends.select("reference")
    calls.check_alone(CALLS[call], calls.tensors_for(CALLS[call], 2, 5, padding=2), "cuda")

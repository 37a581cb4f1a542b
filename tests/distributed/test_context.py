"""The lifetime of `loss_parallel()`: nesting, threads, and what it leaves behind."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor import parallel as stock

import oracle
import shardloss
from dtensors import classes_second, spread
from oracle import Expected, batch
from ranks import LOOPBACK, counted_collectives, on_ranks


def _registered():
    table = dict(DTensor._op_dispatcher._custom_op_handlers)
    head = getattr(F, "linear_cross_entropy", None)
    return table, head, torch._C._len_torch_function_stack(), torch.compiler.config.cache_key_tag


@on_ranks(2)
def test_nesting_and_exceptions_leave_nothing_behind(ranks):
    logits, target = classes_second(2, 12, 3, 5)  # PyTorch's own gradient is wrong here
    leaf = spread(logits, ranks.mesh(), Shard(1)).requires_grad_()
    expected = Expected(lambda x: F.cross_entropy(x, target), logits)

    def check():
        leaf.grad = None
        with counted_collectives() as collectives:
            oracle.backward(F.cross_entropy(leaf, target))
        assert collectives == ["all_reduce"]
        expected.check_gradient(leaf.grad)

    before = _registered()
    for inner in (shardloss.loss_parallel, stock.loss_parallel):
        with shardloss.loss_parallel():
            ours = _registered()
            with inner():
                check()
            assert _registered() == ours
            check()
        assert _registered() == before
    with stock.loss_parallel():
        theirs = _registered()
        with shardloss.loss_parallel():
            check()
        assert _registered() == theirs
    with pytest.raises(KeyboardInterrupt), shardloss.loss_parallel(), shardloss.loss_parallel():
        raise KeyboardInterrupt
    assert _registered() == before


@on_ranks(2)
def test_threads_may_leave_in_any_order(ranks):
    logits, target = batch(4, 12)
    x = spread(logits, ranks.mesh(), Shard(1))
    before, entered, left = _registered(), threading.Event(), threading.Event()

    def other():
        with shardloss.loss_parallel(), counted_collectives() as collectives:
            entered.set()
            left.wait(60)
            return F.cross_entropy(x, target), collectives

    with ThreadPoolExecutor() as pool:
        with shardloss.loss_parallel():
            future = pool.submit(other)
            assert entered.wait(60)
        left.set()
        loss, collectives = future.result()
    assert collectives == ["all_reduce"] and _registered() == before
    Expected(lambda x: F.cross_entropy(x, target), logits).check_result(loss)


STRESS = """
import sys, threading, time, torch, torch.distributed as dist, torch.nn.functional as F, shardloss
from concurrent.futures import ThreadPoolExecutor
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
mesh = init_device_mesh("cpu", (1,))
logits, target = torch.randn(4, 9), torch.tensor([0, 8, 3, 1])
right = F.cross_entropy(logits, target)
class Subclass(torch.Tensor): pass

def plain(kind=torch.Tensor):
    x = logits.clone().as_subclass(kind).requires_grad_()
    loss = F.cross_entropy(x, target) + F.nll_loss(x.log_softmax(1), target)
    loss.backward()
    assert torch.equal(loss, 2 * right)

def inside():
    x = DTensor.from_local(logits, mesh, [Shard(1)]).requires_grad_()
    with shardloss.loss_parallel():
        loss = F.cross_entropy(x, target)
    assert "LogitsLoss" in str(loss.grad_fn.next_functions)
    assert torch.allclose(loss.to_local(), right)
    loss.backward()

def only_enter():
    with shardloss.loss_parallel():
        pass

def repeat(step):
    for _ in range(int(sys.argv[1]) * (8 if step is only_enter else 1)):
        step()

sys.setswitchinterval(1e-5)
steps = [plain, plain, plain, lambda: plain(Subclass), only_enter, inside, inside]
with ThreadPoolExecutor(len(steps)) as pool:
    list(pool.map(repeat, steps))
"""


@pytest.mark.parametrize("steps", ["40", pytest.param("250", marks=pytest.mark.slow)])
def test_entering_and_leaving_while_other_threads_run(steps):
    """In a process of its own, so that the first entry happens under way too."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK}
    subprocess.run([sys.executable, "-c", STRESS, steps], env=environment, check=True, timeout=300)


@on_ranks(4)
def test_no_group_or_mesh_is_kept_alive(ranks):
    def use():
        group = dist.new_group()
        mesh, (logits, target) = DeviceMesh.from_group(group, "cpu"), batch(4, 12)
        leaf = logits[:, ranks.span(12)].requires_grad_()
        with shardloss.loss_parallel():
            loss = F.cross_entropy(DTensor.from_local(leaf, mesh, [Shard(1)]), target)
        loss = loss.to_local() + shardloss.cross_entropy(leaf, target, group=mesh)
        (loss + shardloss.linear_cross_entropy(logits, logits[:3], target, group=group)).backward()
        dist.destroy_process_group(group)
        return weakref.ref(mesh), weakref.ref(group)

    used = [use() for _ in range(3)]
    gc.collect()
    assert [each() for pair in used for each in pair] == [None] * 6


def test_code_outside_compiles_as_before():
    logits, target = batch(4, 12)
    counter = CompileCounter()
    run = torch.compile(lambda x: F.cross_entropy(x, target), backend=counter, fullgraph=True)

    # The other thread enters: torch 2.11 crashes once a thread that compiled first has ended.
    torch._dynamo.reset()
    first, context = run(logits), shardloss.loss_parallel()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(context.__enter__).result()
        during = run(logits)
        pool.submit(context.__exit__, None, None, None).result()
    after, tag = run(logits), torch.compiler.config.cache_key_tag
    assert first == during == after and "shardloss" not in tag
    assert counter.frame_count == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("autocast", [False, True])
def test_plain_tensors_are_unaffected(autocast):
    logits, target = batch(8, 12, dtype=torch.bfloat16)

    def run():
        leaf = logits.clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            losses = F.cross_entropy(leaf, target), F.nll_loss(leaf.log_softmax(1), target)
        (grad,) = torch.autograd.grad(sum(losses), leaf, create_graph=True)
        return *losses, grad, *torch.autograd.grad(grad.square().sum(), leaf)

    outside = run()
    with shardloss.loss_parallel():
        torch.testing.assert_close(run(), outside, rtol=0, atol=0)

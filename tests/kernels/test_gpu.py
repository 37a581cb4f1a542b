"""Huge tensors, memory and device-side asserts."""

import os
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import backends
import oracle
import shardloss
from oracle import Expected, batch
from ranks import LOOPBACK, counted_collectives
from shardloss._bench.memory import peak_bytes


@pytest.fixture(scope="module")
def group():
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    backend = "nccl" if backends.GPU else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_group_of_one_needs_no_collective(any_device, group):
    logits, target = batch(8, 5003, dtype=torch.bfloat16)
    expected = Expected(lambda x: F.cross_entropy(x, target), logits)
    leaf = logits.to(any_device).requires_grad_()
    with shardloss.loss_parallel(), counted_collectives() as collectives:
        mesh = DeviceMesh.from_group(group, any_device)
        loss = F.cross_entropy(DTensor.from_local(leaf, mesh, [Shard(1)]), target.to(any_device))
        oracle.backward(loss)
    assert collectives == []
    expected.check_result(loss)
    expected.check_gradient(leaf.grad)


@pytest.mark.parametrize("layout", ["rows", "classes"])
def test_offsets_past_2_to_the_31(kernel_device, layout):
    """Only the pages that are touched take memory."""
    shape, strides = ((3, 1500), (2**30 + 3, 1)) if layout == "rows" else ((2, 40), (1, 2**26))
    values, target = batch(*shape, dtype=torch.bfloat16, ignored=0)
    logits = torch.empty_strided(shape, strides, dtype=values.dtype, device=kernel_device)
    target[-1] = shape[1] - 1
    oracle.check(
        "cross_entropy", logits.copy_(values), target, kernel_device, inplace_backward=True
    )


@pytest.mark.gpu
def test_a_tensor_past_2_to_the_31_elements():
    """Only four rows count, so only the gradient's 4 GiB are touched."""
    logits = torch.empty(16385, 131072, dtype=torch.bfloat16, device="cuda")
    target, rows = torch.full((16385,), -100, device="cuda"), [0, 8192, 16383, 16384]
    values, labels = batch(4, 131072, dtype=logits.dtype, ignored=0)
    logits[rows], target[rows] = values.cuda(), labels.cuda()
    loss = shardloss.cross_entropy(logits.requires_grad_(), target, reduction="none")
    (grad,) = torch.autograd.grad(loss.sum(), logits)
    assert not grad[[1, 8191, 16382]].any()
    results = []
    for dtype in (torch.float64, torch.float32):
        part = logits.detach()[rows].to(dtype).requires_grad_()
        losses = F.cross_entropy(part, target[rows], reduction="none")
        results.append((losses, *torch.autograd.grad(losses.sum(), part)))
    for three in zip((loss[rows], grad[rows]), *results, strict=True):
        oracle.assert_accurate(*three)


@pytest.mark.parametrize("inplace", [False, True])
def test_extra_memory(any_device, inplace):
    logits, target = (tensor.to(any_device) for tensor in batch(2, 513, 4001, dtype=torch.bfloat16))
    logits, target = logits[:, :-1].requires_grad_(), target[:, 1:]
    with peak_bytes(any_device) as peak:
        torch.autograd.grad(
            shardloss.cross_entropy(logits, target, inplace_backward=inplace), logits
        )
    gradient = 0 if inplace else logits.nbytes
    small = 64 * target.numel() + 512 * 8  # per token; and the header, totals and loss
    # PyTorch's GPU allocator rounds a large block up by as much as 1 MiB.
    assert gradient < peak.bytes <= gradient + small + (gradient and backends.GPU) * 2**20


def _run(script, **variables):
    script = f"import torch, shardloss\ndevice = 'cuda'\n{script}"
    environment = {**os.environ, "SHARDLOSS_BACKEND": "triton", **variables}
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=200, env=environment
    )


@pytest.mark.gpu
def test_a_bad_target_is_a_device_side_assert():
    run = _run("""
logits, target = torch.randn(400, 12, device=device), torch.zeros(400, dtype=torch.long)
target[77] = 12345
print(shardloss.cross_entropy(logits, target.to(device)).item())""")
    output = run.stdout + run.stderr
    assert run.returncode != 0 and "a target is out of range" in output
    if backends.CARD and not torch.version.hip:
        assert output.count("Assertion `shardloss") == 1, output
        assert len(re.findall(r"at token\D*77\b", output)) == 1, output
        assert len(re.findall(r"value there is\D*12345\b", output)) == 1, output


@pytest.mark.gpu
def test_tritons_debug_mode_finds_no_overflow_at_any_address():
    """Three rows straddle each multiple of 4 GiB, where an address's low bits wrap."""
    script = """
memory = torch.empty(2**32 + 2**14, dtype=torch.bfloat16, device=device)
first = (-memory.data_ptr() - 4096) % 2**32 // 2
target = torch.tensor([0, 2047, 5], device=device)
for start in (first, first + 2**31):
    logits = memory[start : start + 3 * 2048].view(3, 2048).normal_().requires_grad_()
    loss = shardloss.cross_entropy(logits, target, inplace_backward=True)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits.float(), target))
    loss.backward()
# PyTorch aborts if Python ends while autograd's thread still frees a pass.
from shardloss._bench.memory import wait_for_autograd
wait_for_autograd(device)"""
    run = _run(script, TRITON_DEBUG="1")
    assert run.returncode == 0, run.stdout + run.stderr

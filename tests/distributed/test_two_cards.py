"""NCCL's own kernels, which need a card per rank. Without a GPU, the same steps run on gloo."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Shard

import backends
import shardloss
from dtensors import check_in_context
from heads import check_all, fused, head, leaves_on, unfused
from oracle import ALL_LOSS_OPTIONS, batch, check_sharded
from ranks import LOOPBACK, Ranks
from shardloss._commands.machine import end_ranks


def _replay(ranks, device):
    logits, target = (each.to(device) for each in batch(64, 5000, dtype=torch.bfloat16))
    shard = logits[:, ranks.span(5000)].contiguous().requires_grad_()

    def step():
        loss = shardloss.cross_entropy(shard, target, group=ranks.group)
        return loss.detach(), *torch.autograd.grad(loss, shard)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        captured = step()
    shard.data.mul_(2)
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)
    graph.reset()  # NCCL cannot shut down while a graph holds its kernels


def _steps(rank, store):
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    if backends.GPU:
        torch.cuda.set_device(rank)
    backend = "nccl" if backends.GPU else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=2)
    ranks, device = Ranks(dist.group.WORLD), backends.select("triton")
    torch.manual_seed(0)

    logits, target = batch(5, 5003, dtype=torch.bfloat16)
    check_sharded(ranks, "cross_entropy", logits, target, device, **ALL_LOSS_OPTIONS)
    check_sharded(ranks, "token_stats", logits, target, device, entropy=True, argmax=True)
    check_in_context(F.cross_entropy, logits.float(), ranks.mesh(device), Shard(1), target=target)
    for reduction in ("mean", "none"):  # all-reduces that overlap the products
        tensors, target = head(30, classes=22)
        leaves = leaves_on(device, [tensors[0], *(each[ranks.span(22)] for each in tensors[1:])])
        options = {"group": ranks.group, "chunk_size": 8, "reduction": reduction}
        expected = unfused("cross_entropy", target, tensors, reduction=reduction)
        check_all(expected, fused("cross_entropy", leaves, target, **options), leaves[:1])
    if backends.GPU:
        _replay(ranks, device)
    end_ranks()


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two cards")
@pytest.mark.skipif(not backends.TRITON, reason="Triton is not installed")
def test_two_ranks_with_a_card_each(tmp_path):
    torch.multiprocessing.spawn(_steps, (tmp_path / "store",), nprocs=2)

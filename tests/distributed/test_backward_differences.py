"""Ranks whose backward passes differ get an error at their next call, and no others do."""

import random
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

import backends
import calls
import faults
import oracle
import seeds
import shardloss
from calls import CALLS, each_call
from faults import forget
from ranks import NCCL, Ranks, counted_collectives, on_ranks

UPSTREAM, ORDER = "sent different gradients", "backward passes of different calls"


def _first_result(ranks, call, device, tokens=12, **options):
    given = calls.placed(calls.tensors_for(call, tokens, ignored=0), device, ranks.span(21))
    return oracle.listed(call(given, group=ranks.group, vocab_size=21, **options))[0]


def _next_call(ranks, device, text=None):
    logits, target = (
        torch.zeros(2, 4, device=device),
        torch.zeros(2, dtype=torch.long, device=device),
    )
    with faults.raises(ValueError, text) if text else nullcontext():
        shardloss.cross_entropy(logits, target, group=ranks.group)


@each_call(when=lambda call: call.has_gradient, quick=["mean", "support", "KL", *calls.FEW])
@on_ranks(2)
def test_another_divisor(ranks, host_device, call):
    (_first_result(ranks, CALLS[call], host_device).sum() / (20 + ranks.rank)).backward()
    _next_call(ranks, host_device, UPSTREAM)
    _next_call(ranks, host_device)


@each_call(["none", "head, stats"], quick=["none"])
@on_ranks(3)
def test_gradients_per_token_that_differ(ranks, host_device, call):
    """The last two have the same norm on all ranks."""
    is_last, own = ranks.rank == 2, torch.arange(300) // 100 == ranks.rank
    advantages = torch.randn(300)
    for weights in (own.float(), advantages.roll(+is_last), advantages * (1 - 2 * is_last)):
        result = _first_result(ranks, CALLS[call], host_device, 300)
        result.backward(weights.to(host_device))
        _next_call(ranks, host_device, UPSTREAM)


@each_call(["mean", "several ids", "head, mean", "head, stats"], quick=["mean", "head, mean"])
@on_ranks(2)
def test_other_passes_or_another_order(ranks, host_device, call):
    forget(ranks.group)
    for count in (1, 2):
        losses = [_first_result(ranks, CALLS[call], host_device).sum() for _ in "ab"]
        for loss in (losses[::-1] if ranks.rank else losses)[:count]:
            loss.backward()
        _next_call(ranks, host_device, ORDER)


@pytest.mark.parametrize("data_parallel", [None, "mean"])
@on_ranks(4)
def test_passes_that_would_send_different_sizes(ranks, any_device, data_parallel):
    own = Ranks(dist.new_subgroups(2)[0], ranks.host_group)
    call, options = CALLS["head, stats"], {"data_parallel": data_parallel}
    results = [_first_result(own, call, any_device, tokens, **options) for tokens in (5, 7)]
    text = "different calls" if data_parallel else "for 5 tokens, .* for 7 tokens"
    with pytest.raises(ValueError, match=f"{text}.*in the same order"):
        results[own.rank].sum().backward()
    dist.destroy_process_group(own.group)


@on_ranks(2)
def test_another_pass_with_data_parallel(ranks, any_device):
    call = CALLS["head, mean"]
    losses = [_first_result(ranks, call, any_device, data_parallel="mean") for _ in "ab"]
    with pytest.raises(ValueError, match=ORDER):
        losses[ranks.rank].backward()


@pytest.mark.skipif(backends.CARD, reason=faults.ENDS_PROCESS)
@each_call(["mean", "head, mean"])
@on_ranks(2)
def test_compiled(ranks, any_device, call):
    backends.select("triton" if backends.GPU else None)
    torch._dynamo.reset()
    given = calls.placed(calls.tensors_for(CALLS[call], 12), any_device, ranks.span(21))
    where = {"group": ranks.group, "vocab_size": 21}
    step = torch.compile(lambda: CALLS[call](given, **where), backend="aot_eager", fullgraph=True)
    step().backward()
    (step() * (1 + ranks.rank)).backward()
    with faults.raises(ValueError, UPSTREAM):
        step()


@on_ranks(2)
def test_a_dtensors_local_result(ranks):
    logits, target = oracle.batch(8, 6, ignored=0)
    logits = DTensor.from_local(logits.requires_grad_(), ranks.mesh("cpu"), [Shard(1)])
    losses = shardloss.cross_entropy(logits, target, reduction="none").to_local()
    losses.chunk(2)[ranks.rank].sum().backward()
    _next_call(ranks, "cpu", UPSTREAM)


@on_ranks(2)
def test_the_check_adds_no_collective(ranks, any_device):
    with counted_collectives() as collectives:
        for _ in range(2):
            _first_result(ranks, CALLS["mean"], any_device).backward()
    assert collectives == ["all_reduce"] * 2


def _harmless_loss(rng, own, ranks, device):
    """The same loss on all ranks, each of which gets there in its own way."""
    logits, target = (each.to(device) for each in oracle.batch(9, 12, ignored=0.2))
    target[0], logits = 1, logits.bfloat16()[:, ranks.span(12)]
    scale = rng.choice([1.0, 1.0, 1e-30, 1e-12, 65536.0, 1e30, float("inf"), 0.0])
    if rng.random() < 0.3:
        x, w = torch.randn(9, 8, device=device), torch.randn(12, 8, device=device)[ranks.span(12)]
        x.requires_grad_(rng.random() < 0.7)
        w.requires_grad_(ranks.rank == 0 or own.random() < 0.5)
        return shardloss.linear_token_stats(x, w, target, group=ranks.group).logprob.sum() * scale
    logits = logits.to(own.choice([torch.bfloat16, torch.float32]))
    logits = logits.requires_grad_(ranks.rank == 0 or own.random() < 0.8) * 1
    options = {"group": ranks.group, "inplace_backward": own.random() < 0.5}
    if rng.random() < 0.5:
        reduction = own.choice(["mean", "sum", "none"])
        loss = shardloss.cross_entropy(logits, target, reduction=reduction, **options).sum()
        return loss * scale / (1 if reduction == "mean" else (target != -100).sum())
    weights = torch.randn(9, device=device).to(own.choice([torch.bfloat16, torch.float32]))
    weights = weights.where(target != -100, own.choice([0.0, 5.0, float("nan")]))
    stats = shardloss.token_stats(logits, target, entropy=True, **options)
    return (stats.logprob * weights - 0.1 * stats.entropy).sum() * scale


@on_ranks(3)
def test_no_false_alarm(ranks, any_device):
    """Pipelines, accumulation, loss scales that overflow, frozen shards and mixed back ends."""

    def check(seed):
        rng, own = random.Random(seed), random.Random(1000 * seed + ranks.rank)
        backends.select(own.choice(["triton" if backends.GPU else "cpu", "reference"]))
        waiting, passes = [], 0
        for _ in range(rng.randint(1, 5)):
            waiting.append(_harmless_loss(rng, own, ranks, any_device))
            while waiting and rng.random() < 0.6:
                together = rng.randint(1, 2)
                loss, waiting = sum(waiting[:together]), waiting[together:]
                if loss.requires_grad:
                    loss.backward()
                    passes += 1
        _next_call(ranks, any_device)
        return passes

    assert sum(seeds.run_each(range(20 if backends.GPU else 60), check)) >= 10


@each_call(["mean", "head, mean"])
@on_ranks(2)
def test_complementary_frozen_shards(ranks, device, call):
    """Both ranks run one pass in each step, but never that of the same call."""
    for is_repeated in (False, False, True):
        losses, first = [], calls.tensors_for(CALLS[call], 12)
        for index in range(2):
            whole = first if is_repeated else calls.tensors_for(CALLS[call], 12)
            given = calls.placed(whole, device, ranks.span(21))
            shard = "logits" if call == "mean" else "w"
            for name, tensor in given.items():
                tensor.requires_grad_(name == shard and index == ranks.rank)
            losses.append(CALLS[call](given, group=ranks.group, vocab_size=21))
        (losses[0] + 3 * losses[1]).backward()
    _next_call(ranks, device)


@on_ranks(3)
def test_two_ranks_that_differ_beside_a_frozen_one(ranks, host_device):
    logits, target = (each.to(host_device) for each in oracle.batch(6, 4, ignored=0))
    loss = shardloss.cross_entropy(logits.requires_grad_(ranks.rank > 0), target, group=ranks.group)
    if ranks.rank:
        (loss * ranks.rank).backward()
    _next_call(ranks, host_device, UPSTREAM)


@on_ranks(2)
def test_one_row_of_many_programs(ranks, host_device):
    logits, target = (each.to(host_device) for each in oracle.batch(1100, 2, ignored=0))
    for text, last in [(None, 1.0), (UPSTREAM, 1.0 + 5 * ranks.rank)]:
        losses = shardloss.cross_entropy(
            logits.requires_grad_(), target, group=ranks.group, reduction="none"
        )
        (losses[:-1].sum() + last * losses[-1]).backward()
        _next_call(ranks, host_device, text)


@pytest.mark.gpu
@pytest.mark.skipif(backends.GPU and not NCCL, reason="needs 2 GPUs")
@pytest.mark.skipif(backends.CARD, reason=faults.ENDS_PROCESS)
@on_ranks(2)
def test_a_graphs_replays_are_compared(ranks):
    backends.select("triton")
    logits, target = (each.cuda() for each in oracle.batch(6, 8))
    upstream, stream, graph = (
        torch.ones((), device="cuda"),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )

    def step():
        loss = shardloss.cross_entropy(logits.requires_grad_(), target, group=ranks.group)
        torch.autograd.grad(loss, logits, upstream)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
        graph.replay()
        upstream += ranks.rank
        graph.replay()
        graph.reset()
        _next_call(ranks, "cuda", UPSTREAM)

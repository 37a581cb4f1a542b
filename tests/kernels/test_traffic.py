"""Bytes and launches, counted under Triton's interpreter."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

import backends
import breadth
import oracle
import shardloss
from oracle import ALL_LOSS_OPTIONS, batch
from ranks import counted_collectives, on_ranks
from shardloss._loss import call
from teachers import pair

interpreter = pytest.importorskip("interpreter", reason="Triton is not installed")
operations, traffic = interpreter.operations, interpreter.traffic


@pytest.fixture(autouse=True)
def _on_triton():
    backends.select("triton")


@pytest.mark.parametrize(
    "width, name, options",
    [
        (128256, "cross_entropy", {}),
        (50257, "cross_entropy", {}),
        (128256, "cross_entropy", {**ALL_LOSS_OPTIONS, "valid_vocab_size": 128200}),
        (128256, "token_stats", {"entropy": True, "argmax": True, "temperature": 0.7}),
        (128256, "token_stats", {"invariant": True}),
    ],
    ids=["plain", "odd width", "all options", "token_stats", "invariant"],
)
def test_six_bytes_per_bfloat16_logit(width, name, options):
    logits, target = batch(2, width, dtype=torch.bfloat16, ignored=0, classes=50000)
    with traffic() as seen:
        oracle.backward(getattr(shardloss, name)(logits.requires_grad_(), target, **options))
    per_logit = (seen.bytes("load") + seen.bytes("store")) / logits.numel()
    print(f"{per_logit:.3f} bytes per logit")
    assert 5.99 <= per_logit <= 6.1


@breadth.cases("beta, most", [(0.0, 10.2), (None, 14.2)], [(1.0, 10.2), (0.5, 14.2)])
def test_bytes_per_pair_of_bfloat16_logits(beta, most):
    logits, teacher, target = pair(3, 128256, dtype=torch.bfloat16, ignored=0)
    target[1], options = -100, {"beta": beta, "temperature": 2.0, "hard_weight": 0.5}
    options["divergence"] = "tv" if beta is None else None
    with traffic() as seen:
        oracle.backward(
            shardloss.distillation_loss(logits.requires_grad_(), teacher, target, **options)
        )
    assert seen.bytes("load", logits[1]) == seen.bytes("load", teacher[1]) == 0
    per_pair = (seen.bytes("load") + seen.bytes("store") - logits[1].nbytes) / logits[::2].numel()
    print(f"{per_pair:.3f} bytes per pair")
    assert most - 0.21 <= per_pair <= most


class _Unknown(Exception):
    """What the other ranks send to this collective."""


def _bytes_of_rank_0(step, world):
    """Of its kernels, its PyTorch operations and its collectives, with slots as for many rows.

    The ranks run in turn on the C++ kernels, each time up to one more collective.
    """
    sent, moved = [], []
    # Each is set up in its first run, and a fake one has no store.
    groups = [mock.Mock(dist.ProcessGroup, size=lambda: world) for _ in range(world)]
    for rank, group in enumerate(groups):
        group.rank, group.get_group_store = lambda rank=rank: rank, lambda: None

    def run(rank):
        turns = itertools.count()

        def collect(out, own, join):
            if (turn := next(turns)) == len(sent):
                raise _Unknown(own.clone())
            with _disable_current_modes():
                out.copy_(join(sent[turn]))
            moved.append(own.nbytes + out.nbytes)

        group = groups[rank]
        group.allreduce = lambda tensors, options: collect(*tensors * 2, sum)
        with mock.patch.object(
            dist, "all_gather_into_tensor", lambda out, own, group: collect(out, own, torch.cat)
        ):
            try:
                step(rank, group)
            except _Unknown as unknown:
                return unknown.args[0]

    with mock.patch.object(call, "parts_for", lambda rows: 1):
        backends.select("cpu")
        while (tensors := [run(rank) for rank in range(world)])[0] is not None:
            sent.append(tensors)
        backends.select("triton")
        moved.clear()
        with traffic() as seen, operations() as others:
            run(0)
    return seen.bytes("load") + seen.bytes("store") + sum(moved) + others.bytes


@pytest.mark.parametrize("world", [1, 8])
def test_64_ids_cost_little_more_than_one(world):
    shards = torch.randn(world, 4, 128256 // world).bfloat16()
    ids, upstream = torch.randint(128256, (4, 64)), torch.randn(4, 64)

    def of(target, grad):
        def step(rank, group):
            leaf = shards[rank].requires_grad_()
            logprob = shardloss.token_stats(leaf, target, group=group).logprob
            torch.autograd.grad(logprob, leaf, grad)

        return _bytes_of_rank_0(step, world)

    ratio = of(ids, upstream) / of(ids[:, 0].contiguous(), upstream[:, 0])
    print(f"{ratio:.3f} of the plain loss")
    assert 1 < ratio <= 1.05


@pytest.mark.parametrize("world, width", [(1, 16032), (8, 16032), (1, 128256)])
def test_the_top_64_read_little_more_than_the_shard(world, width):
    shards = torch.randn(world, 8, width).bfloat16()  # of fewer rows, the header is a large part
    moved = _bytes_of_rank_0(
        lambda rank, group: shardloss.top_logprobs(shards[rank], 64, group=group), world
    )
    print(f"{moved / shards[0].nbytes:.3f} reads")
    assert 1.01 < moved / shards[0].nbytes <= 1.5


@pytest.mark.parametrize("width", [50, 1000, 9001])
def test_ignored_rows_are_not_read(width):
    logits, target = batch(3, width, dtype=torch.bfloat16, ignored=0)
    target[1] = -100
    with traffic() as seen:
        shardloss.cross_entropy(logits.requires_grad_(), target).backward()
    assert seen.bytes("load", logits[1]) == 0
    assert seen.bytes("load", logits[2]) == 2 * (2 * width + 1)  # both passes, and the target


@pytest.mark.parametrize("width", [50, 1000, 17001])
def test_no_address_is_stored_twice(width):
    """The interpreter cannot show a race, but two programs that never share an output have none."""
    logits, target = batch(5, width, classes=width - 9)
    options = {"valid_vocab_size": width - 9, "entropy": True, "argmax": True}
    kept = []  # or the allocator would hand out an address again
    real = torch.Tensor.new_empty

    def new_empty(*args, **kwargs):
        tensor = real(*args, **kwargs)
        if tensor.numel():  # the interpreter makes empty ones of its own
            kept.append(tensor)
        return tensor

    with traffic() as seen, mock.patch.object(torch.Tensor, "new_empty", new_empty):
        oracle.backward(shardloss.token_stats(logits.requires_grad_(), target, **options))
    assert seen.most_stores_to_one_address() == 1
    assert seen.bytes("store") == sum(tensor.nbytes for tensor in kept) + logits.nbytes


def test_ignored_tokens_of_the_fused_head_cost_no_traffic():
    hidden, weight = torch.randn(8, 4, requires_grad=True), torch.randn(5000, 4, requires_grad=True)
    target = torch.tensor([7, -100] * 4)
    with traffic() as seen:
        shardloss.linear_cross_entropy(hidden, weight, target).backward()
    assert seen.bytes("load") + seen.bytes("store") < 1.05 * 12 * 4 * 5000


@on_ranks(2)
def test_a_mean_takes_four_launches_and_one_collective(ranks):
    (logits, target), one = batch(4, 2000, dtype=torch.bfloat16), torch.ones(())
    # A group's first call also zeros its ledger.
    shardloss.cross_entropy(logits.clone().requires_grad_(), target, group=ranks.group).backward()
    with counted_collectives() as collectives, operations() as seen:
        shardloss.cross_entropy(logits.requires_grad_(), target, group=ranks.group).backward(one)
    assert seen.launches == [
        "statistics_kernel",
        "merge_kernel",
        "note_upstream_kernel",
        "gradient_kernel",
    ]
    assert seen.names == [], seen.names
    assert collectives == ["all_reduce"]


@on_ranks(2)
def test_the_other_kinds_take_at_most_four_pytorch_operations(ranks):
    logits, teacher, target = pair(2, 2, 5000, dtype=torch.bfloat16)
    ids, one = torch.randint(10000, (2, 2, 64)), torch.ones(())
    upstream = torch.ones(ids.shape)

    def distil(*target, **options):
        return lambda group: torch.autograd.grad(
            shardloss.distillation_loss(logits, teacher, *target, group=group, **options).loss,
            logits,
            one,
        )

    steps = [
        lambda group: torch.autograd.grad(
            shardloss.token_stats(logits, ids, group=group, entropy=True).logprob, logits, upstream
        ),
        lambda group: shardloss.top_logprobs(logits, 64, group=group),
        distil(beta=1.0),
        distil(target, beta=0.5, hard_weight=0.5),
    ]
    logits.requires_grad_()
    for step, group in zip(steps * 2, [ranks.group] * 4 + [None] * 4, strict=True):
        with operations() as seen:
            step(group)
        assert len(seen.names) <= 4 and len(seen.launches) >= 4, (seen.names, seen.launches)

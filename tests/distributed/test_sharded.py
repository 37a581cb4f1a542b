"""Plain shards on real ranks."""

import math
from unittest import mock

import torch
import torch.distributed as dist

import backends
import faults
import oracle
import shardloss
from oracle import ALL_LOSS_OPTIONS, batch, check_sharded
from ranks import on_ranks
from teachers import check_distillation, random_ids


@on_ranks(3, 2, slow=[4])
def test_even_and_uneven_shards(ranks, device):
    check_sharded(ranks, "cross_entropy", *batch(8, 12), device, placing={})
    mesh = {"group": ranks.mesh(device), "vocab_size": 13}
    check_sharded(ranks, "cross_entropy", *batch(2, 4, 13), device, placing=mesh, reduction="none")
    wide = batch(3, 4501, dtype=torch.bfloat16)
    check_sharded(ranks, "cross_entropy", *wide, device, weight=torch.rand(4501), reduction="sum")


@on_ranks(4)
def test_few_tokens_whose_slots_the_merge_takes_in_one_step(ranks, device):
    logits, target = batch(32, 24)
    check_sharded(ranks, "token_stats", logits, target, device, entropy=True, argmax=True)
    check_distillation(logits, torch.randn(32, 24), target, device, ranks, hard_weight=0.5)


@on_ranks(3)
def test_ranks_with_different_back_ends(ranks):
    names = ["triton" if backends.TRITON and not backends.GPU else "reference", "reference"]
    backends.select([*names, "cpu" if backends.kernels else "reference"][ranks.rank])
    logits, ids = batch(5, 3300)[0], random_ids(5, 7, classes=3300)
    shard, group = logits[:, ranks.span(3300)], ranks.group
    found = (
        shardloss.token_stats(shard, ids, group=group),
        shardloss.top_logprobs(shard, 9, group=group),
    )
    torch.testing.assert_close(
        found, (oracle.token_stats(logits, ids), oracle.top_logprobs(logits, 9))
    )


@on_ranks(2)
def test_no_message_of_healthy_logits_holds_nan(ranks, device):
    """A process group's NaN check would fail it. One shard is masked altogether."""
    logits, target = (each.to(device) for each in batch(4, 6, classes=6))
    logits[:, 3 - 3 * ranks.rank :] = -math.inf
    real, group, target = dist.ProcessGroup.allreduce, ranks.group, target.clamp(max=2)

    def checked(self, tensors, *options):
        assert not tensors[0].isnan().any()
        return real(self, tensors, *options)

    with mock.patch.object(dist.ProcessGroup, "allreduce", checked):
        for temperature in (0.5, torch.ones(4, device=device)):
            options = {"temperature": temperature, "entropy": True, "argmax": True}
            shardloss.token_stats(logits, target, group=group, **options)
        for beta in (0.0, 0.5):
            shardloss.distillation_loss(logits, logits * 2, target, beta=beta, group=group)


@on_ranks(4)
def test_empty_shard(ranks, device):
    assert (ranks.span(9).start == 9) == (ranks.rank == 3)
    check_sharded(ranks, "cross_entropy", *batch(8, 9), device, label_smoothing=0.1)
    check_sharded(ranks, "token_stats", *batch(8, 9), device, entropy=True, argmax=True)


@on_ranks(3)
def test_any_contiguous_split_in_any_order(ranks, device):
    span = [slice(30, 41), slice(7, 7), slice(0, 30)][ranks.rank]
    logits, target = batch(6, 41)
    logits[:, [3, 35]] = 9  # a tie, whose lower index is on the later rank
    check_sharded(ranks, "token_stats", logits, target, device, span, entropy=True, argmax=True)


@on_ranks(2)
def test_target_just_past_a_shard_is_not_a_masked_column(ranks, device):
    logits = torch.randn(8, 26).bfloat16()
    check_sharded(ranks, "cross_entropy", logits, torch.arange(10, 18), device)


@on_ranks(2)
def test_smoothing_counts_all_classes(ranks, device):
    logits, target = batch(6, 8)
    check_sharded(ranks, "cross_entropy", logits, target, device, label_smoothing=0.1)
    check_sharded(ranks, "cross_entropy", logits * 1000, target, device, label_smoothing=0.1)
    check_sharded(ranks, "cross_entropy", logits + 3e4, target, device, label_smoothing=0.1)


@on_ranks(3)
def test_a_whole_shard_of_padding(ranks, device):
    logits, target = batch(5, 60, classes=33)
    logits[:, 33:] = math.nan
    options = {"weight": torch.rand(60), "valid_vocab_size": 33, **ALL_LOSS_OPTIONS}
    check_sharded(ranks, "cross_entropy", logits, target, device, **options)
    options = {"temperature": torch.rand(5) + 0.5, "entropy": True, "argmax": True}
    check_sharded(ranks, "token_stats", logits, target, device, valid_vocab_size=33, **options)


@on_ranks(2)
def test_a_shard_of_minus_infinity(ranks, device):
    logits, target = batch(4, 12, classes=6)
    logits[:, 6:] = -math.inf
    check_sharded(ranks, "token_stats", logits - 200, target, device, entropy=True, argmax=True)
    check_sharded(ranks, "cross_entropy", logits, target, device, label_smoothing=0.1)


@on_ranks(2)
def test_no_counted_token(ranks, device):
    for rows in (0, 3):
        logits = torch.randn(rows, 6, device=device, requires_grad=True)
        target = torch.full((rows,), -100, device=device)
        loss = shardloss.cross_entropy(logits, target, group=ranks.group)
        loss.backward()
        assert loss.isnan() and not logits.grad.any()


@on_ranks(2)
def test_module(ranks, device):
    import copy

    logits, target = batch(8, 13, classes=11)
    options = {"weight": torch.rand(13), "valid_vocab_size": 11, **ALL_LOSS_OPTIONS}
    module = shardloss.CrossEntropyLoss(group=ranks.group, vocab_size=13, **options)
    loss = copy.deepcopy(module).to(device)(logits[:, ranks.span(13)].to(device), target.to(device))
    oracle.Expected(lambda x: oracle.cross_entropy(x, target, **options), logits).check_result(loss)


@on_ranks(2)
def test_float64(ranks):
    logits, target = batch(5, 9, dtype=torch.float64)
    shard = logits[:, ranks.span(9)].requires_grad_()
    loss = shardloss.cross_entropy(
        shard, target, group=ranks.group, vocab_size=9, **ALL_LOSS_OPTIONS
    )
    loss.backward()
    expected = oracle.cross_entropy(logits.requires_grad_(), target, **ALL_LOSS_OPTIONS)
    expected.backward()
    assert oracle.error(loss, expected) < 1e-14
    assert oracle.error(shard.grad, logits.grad[:, ranks.span(9)]) < 1e-14


def fails_and_recovers(ranks, device, error, match, width, target, **options):
    """Every rank raises, the logits stay as they were, and the group still works."""
    logits = torch.randn(len(target), width).to(device).requires_grad_()
    before, options = logits.detach().clone(), oracle.on(device, options)
    target = torch.tensor(target, device=device)
    function = shardloss.token_stats if "temperature" in options else shardloss.cross_entropy
    asserted = "out of range" if error is IndexError else match.partition(":")[0]
    with faults.raises(error, match, "do not tile" if match == "vocab_size" else asserted):
        function(logits, target, group=ranks.group, inplace_backward=True, **options)
    assert torch.equal(logits, before)
    assert ranks.gather(ranks.rank) == list(range(ranks.world))


@on_ranks(2)
def test_target_out_of_range(ranks, host_device):
    for bad in (12, -1, 2**32 + 3, -(2**63)):
        fails_and_recovers(
            ranks, host_device, IndexError, f"target {bad} ", 6, [0, bad, 3], reduction="none"
        )
    fails_and_recovers(ranks, host_device, IndexError, "target 11 ", 6, [11], valid_vocab_size=11)
    fails_and_recovers(ranks, host_device, IndexError, "target 99 ", 6, [99], weight=torch.ones(12))


@on_ranks(2)
def test_a_temperature_that_overflows_float32(ranks, host_device):
    temperature = torch.tensor([1.0, 1e-39])
    fails_and_recovers(
        ranks, host_device, ValueError, "temperature", 4, [0, 1], temperature=temperature
    )


@on_ranks(3)
def test_ranks_with_different_targets(ranks, host_device):
    for targets in (
        [4, 5, 6],  # the middle rank holds the mean
        [1, 1, -100],
        [0, 256, 0],
        [0, 0, 65536],
    ):
        target = [2, targets[ranks.rank]]
        spans = {"vocab_size": 70000, "vocab_start": 4 * ranks.rank}
        width = 69992 if ranks.rank == 2 else 4
        fails_and_recovers(
            ranks, host_device, ValueError, "different targets: token 1", width, target, **spans
        )
    swapped = [1, 2] if ranks.rank else [2, 1]
    fails_and_recovers(ranks, host_device, ValueError, "different targets", 4, swapped)
    # A bad value on one rank alone stops the others too.
    fails_and_recovers(
        ranks, host_device, (IndexError, ValueError), "target", 4, [99 if ranks.rank else 0]
    )
    temperature = torch.tensor([0.0 if ranks.rank == 1 else 1.0])
    fails_and_recovers(
        ranks,
        host_device,
        ValueError,
        "temperature|different targets",
        4,
        [0],
        temperature=temperature,
    )


@on_ranks(3)
def test_shards_that_do_not_tile(ranks, host_device):
    def fails(widths, **options):
        fails_and_recovers(
            ranks, host_device, ValueError, "vocab_size", widths[ranks.rank], [0, 1], **options
        )

    fails([4, 4, 3])  # uneven, declared as even
    fails([4, 3, 5], weight=torch.ones(12))  # one rank alone finds the weights right
    fails([12, 12, 12], vocab_size=12)  # whole logits on each rank
    fails([12, 12, 12], vocab_size=12, vocab_start=0)
    fails([4, 3, 4], vocab_size=11)  # not torch.chunk's split
    fails([4, 4, 4], vocab_size=12, vocab_start=[0, 3, 8][ranks.rank])  # an overlap and a gap
    fails([4, 4, 3], vocab_size=12, vocab_start=4 * ranks.rank)  # a gap at the end
    fails([4, 4, 4], vocab_size=12, vocab_start=[-1, 4, 8][ranks.rank])
    fails([4, 4, 4], vocab_size=[12, 12, 13][ranks.rank], vocab_start=4 * ranks.rank)
    fails([0, 0, 0])

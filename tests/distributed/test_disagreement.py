"""Ranks that make different calls: an error on all where it matters, and none where it does not."""

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import faults
import oracle
import shardloss
from dtensors import spread
from heads import fused, head, leaves_on
from oracle import batch
from ranks import counted_collectives, on_ranks

_WEIGHTS = torch.linspace(0.5, 2, 12)
_TEMPERATURES = torch.linspace(0.5, 2, 5)

# The function, the last rank's options, the other ranks', and what the error names.
HARMFUL = [
    ("cross_entropy", {"logit_scale": 0.5}, {}, "logit_scale"),
    ("cross_entropy", {"logit_scale": 1.0001}, {}, "logit_scale"),
    ("cross_entropy", {"softcap": 30.0}, {}, "softcap"),
    ("cross_entropy", {"softcap": 30.0}, {"softcap": 20.0}, "softcap"),
    ("cross_entropy", {"label_smoothing": 0.2}, {"label_smoothing": 0.1}, "label_smoothing"),
    ("cross_entropy", {"z_loss": 1e-4}, {}, "z_loss"),
    ("cross_entropy", {"valid_vocab_size": 11}, {}, "valid_vocab_size"),
    ("cross_entropy", {"weight": _WEIGHTS}, {}, "class weight"),
    ("cross_entropy", {"weight": _WEIGHTS * 1.5}, {"weight": _WEIGHTS}, "class weight"),
    ("cross_entropy", {"ignore_index": 3}, {}, "different targets"),
    ("token_stats", {"temperature": 0.7}, {}, "temperature"),
    ("token_stats", {"temperature": _TEMPERATURES}, {}, "temperature"),
    ("token_stats", {"temperature": _TEMPERATURES * 2}, {"temperature": _TEMPERATURES}, "temper"),
]
HARMLESS = [
    ({"reduction": "sum"}, {}),
    ({"inplace_backward": True}, {}),
    ({"valid_vocab_size": 12}, {}),
    ({"vocab_size": 12}, {}),
    ({"ignore_index": -1}, {}),
    ({"weight": torch.ones(12)}, {}),
    ({"weight": _WEIGHTS.bfloat16()}, {"weight": _WEIGHTS}),
    ({"logit_scale": 0.1 * 3}, {"logit_scale": 0.3}),
    ({"logit_scale": torch.tensor(0.3).item()}, {"logit_scale": 0.3}),
]


def _own(ranks, last, others):
    return last if ranks.rank == ranks.world - 1 else others


@on_ranks(3, slow=[2])
def test_options_that_differ(ranks, host_device):
    logits, target = batch(5, 12, ignored=0)[0][:, ranks.span(12)], torch.tensor([3, 0, 10, 7, 3])
    logits, target = logits.to(host_device), target.to(host_device)
    for name, last, others, text in HARMFUL:
        own = oracle.on(host_device, _own(ranks, last, others))
        with faults.raises(ValueError, text), counted_collectives() as collectives:
            getattr(shardloss, name)(logits, target, group=ranks.group, **own)
        assert collectives == ["all_reduce"], last


@on_ranks(3, slow=[2])
def test_harmless_differences(ranks, device):
    logits, target = (each.to(device) for each in batch(5, 12, ignored=0))
    shard, group = logits[:, ranks.span(12)], ranks.group
    for last, others in HARMLESS:
        own = oracle.on(device, _own(ranks, last, others))
        loss = shardloss.cross_entropy(shard, target, group=group, **own)
        torch.testing.assert_close(loss, shardloss.cross_entropy(logits, target, **own))
    # Another dtype, and a temperature that one rank gives per token.
    stats = shardloss.token_stats(
        logits.bfloat16()[:, ranks.span(12)].to(_own(ranks, torch.float32, torch.bfloat16)),
        target,
        group=group,
        temperature=_own(ranks, torch.full((5,), 0.7, device=device), 0.7),
    )
    alone = shardloss.token_stats(logits.bfloat16(), target, temperature=0.7)
    torch.testing.assert_close(stats.logprob, alone.logprob)


def _head_call(ranks, tokens=12, device="cpu"):
    tensors, target = head(tokens, hidden=32, classes=12)
    span = ranks.span(12)
    return leaves_on(device, [tensors[0], tensors[1][span], tensors[2][span]]), target


@pytest.mark.parametrize("reduction", ["mean", "none"])
@on_ranks(3, slow=[2])
def test_heads_that_differ(ranks, host_device, reduction):
    (x, w, b), target = _head_call(ranks, device=host_device)
    target, is_last = target.abs() % 10, ranks.rank == ranks.world - 1
    other = target.clone().index_fill_(0, torch.tensor([9]), -100)
    for text, change in [
        ("input gets a summed gradient", {"grad": False}),
        ("input gets a summed gradient", {"leaves": [x.detach(), w, b]}),
        ("input gets a summed gradient", {"reduce_input_grad": False}),
        ("head's dtype", {"leaves": [each.bfloat16() for each in (x, w, b)]}),
        ("hidden size", {"leaves": [x[:, :16], w[:, :16], b]}),
        ("chunk", {"chunk_size": 5}),
        ("different targets|ignore different tokens", {"target": other}),
        ("number of tokens", {"leaves": [x[:8], w, b], "target": target[:8]}),
        ("hidden states", {"leaves": [x * (torch.rand(x.shape) > 0.1).to(x) / 0.9, w, b]}),
        ("hidden states", {"leaves": [x.flip(0), w, b]}),
        ("reduction", {"reduction": "sum"}),
        ("linear_bias", {"leaves": [x, w, b[1:]]}),
        ("linear_weight", {"leaves": [x, w[:, 1:], b]}),
        ("logit_scale", {"logit_scale": 2.0}),
    ]:
        call = {"leaves": [x, w, b], "target": target, "chunk_size": 4, "reduction": reduction}
        call |= change if is_last else {}
        with (
            faults.raises(ValueError, text),
            torch.set_grad_enabled(call.pop("grad", True)),
            counted_collectives() as collectives,
        ):
            fused("cross_entropy", group=ranks.group, **call)
        counts = ranks.gather(len(collectives))
        assert len(set(counts)) == 1 and counts[0] <= 2, text


@on_ranks(2)
def test_a_sequence_sharded_input_that_is_frozen_on_one_rank(ranks):
    (x, w), target = head(8, classes=12, bias=False)
    x, w = (spread(each, ranks.mesh(), Shard(0)) for each in (x, w))
    with pytest.raises(ValueError, match="input gets a summed gradient"):
        fused("cross_entropy", [x.requires_grad_(ranks.rank == 0), w.requires_grad_()], target)


@on_ranks(2)
def test_a_checkpoint_on_one_rank(ranks):
    leaves, target = _head_call(ranks)

    def loss(*each):
        return fused("cross_entropy", each, target, group=ranks.group)

    with pytest.raises(ValueError, match="checkpointing"):
        checkpoint(loss, *leaves, use_reentrant=False) if ranks.rank else loss(*leaves)


@on_ranks(2)
def test_skipped_tokens_whose_places_have_the_same_power_sums(ranks):
    leaves, _ = _head_call(ranks, 900)
    for places in [([1, 15], [8, 14]), ([0, 4, 7, 11], [1, 2, 9, 10])]:
        target = torch.ones(900, dtype=torch.long)
        target[places[ranks.rank]] = -100
        with pytest.raises(ValueError, match="tokens that they skip"):
            fused("cross_entropy", [leaves[0] * 0, *leaves[1:]], target, group=ranks.group)


@on_ranks(3, slow=[2])
def test_different_batches_that_share_outlier_channels(ranks, host_device):
    (x, w, b), target = _head_call(ranks, 40, host_device)
    for outliers in ([0], [0, 7, 19, 31]):
        own = torch.randn(2, *x.shape)[_own(ranks, 1, 0)]
        own[:, outliers] = 100
        with faults.raises(ValueError, "hidden states"):
            fused("cross_entropy", [own.to(x), w, b], target, group=ranks.group)


@on_ranks(2, slow=[4])
def test_hidden_states_that_must_pass(ranks, device):
    (x, w, b), target = _head_call(ranks, 40)
    x, noise = x.detach(), torch.randn(ranks.world, *x.shape)[ranks.rank]
    for own in [
        x.bfloat16().float() if ranks.rank else x,
        x * (1 + noise * 2**-6),  # two steps of bfloat16
        x + noise * 0.02,
        torch.where(target[:, None] == -100, noise * 100, x),
        x.index_fill(1, torch.arange(0, 32, 2), torch.nan),
        torch.full_like(x, torch.nan) if ranks.rank else x,
        torch.full_like(x, torch.inf),
        x * 1e30,
        x * 1e-25 * (1 + noise * 2**-6),
        x * 0,
    ]:
        leaves = leaves_on(device, [own, w.detach(), b.detach()])
        loss = fused("cross_entropy", leaves, target, group=ranks.group, chunk_size=16)
        loss.backward()
        ranks.assert_same_bits(loss.nan_to_num())


@on_ranks(2)
def test_one_rank_may_freeze_its_rows_of_the_head(ranks):
    (x, w, b), target = _head_call(ranks)
    grads = []
    for chunk_size in (4, None):
        for leaves in ([x, w, b], [x, w.detach(), b.detach()] if ranks.rank else [x, w, b]):
            loss = fused("cross_entropy", leaves, target, group=ranks.group, chunk_size=chunk_size)
            grads += torch.autograd.grad(loss, x)
    torch.testing.assert_close(grads, [grads[0]] * 4)

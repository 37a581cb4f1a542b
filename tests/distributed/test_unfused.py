"""`log_softmax`, `nll_loss` and probability targets under `loss_parallel()`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard

import oracle
import shardloss
from dtensors import check_in_context, classes_second, spread
from oracle import Expected, batch
from ranks import counted_collectives, on_ranks


def check_handwritten(function, logits, mesh, *placements):
    expected = Expected(function, logits)
    leaf = spread(logits, mesh, *placements).requires_grad_()
    with shardloss.loss_parallel(), counted_collectives() as collectives:
        result = function(leaf)
        oracle.backward(result)
    assert not any("gather" in name for name in collectives)
    expected.check_result(result)
    expected.check_gradient(leaf.grad)


@on_ranks(4, slow=[2])
def test_entropy_and_kl_by_hand(ranks, device):
    mesh, logits, other = ranks.mesh(device), torch.randn(8, 9), torch.randn(8, 9)

    def entropy(x):
        logprobs = F.log_softmax(x, -1)
        return -(logprobs.exp() * logprobs).sum(-1)

    def kl(x):
        y = spread(other, mesh, Shard(1)) if isinstance(x, DTensor) else other.to(x)
        theirs = torch.log_softmax(y, 1)
        return (theirs.exp() * (theirs - x.log_softmax(1))).sum()

    check_handwritten(entropy, logits, mesh, Shard(1))
    check_handwritten(kl, logits, mesh, Shard(1))
    check_handwritten(lambda x: x.log_softmax(1)[2] * 2, torch.randn(3, 9, 2), mesh, Shard(1))


@on_ranks(2)
def test_gather_from_log_softmax(ranks, device):
    mesh, (logits, target) = ranks.mesh(device), batch(8, 12, ignored=0)

    def picked(x):
        index = (
            spread(target[:, None], mesh, Replicate())
            if isinstance(x, DTensor)
            else target[:, None]
        )
        return x.log_softmax(1).gather(1, index)

    expected = Expected(picked, logits)
    leaf = spread(logits, mesh, Shard(1)).requires_grad_()
    with shardloss.loss_parallel():
        result = picked(leaf).full_tensor()
    oracle.backward(result)
    expected.check_result(result)
    expected.check_gradient(leaf.grad)


@on_ranks(2)
def test_log_softmax_in_bfloat16_and_with_a_dtype(ranks, device):
    logits, target = batch(8, 12, ignored=0, scale=0.1)
    logits[torch.arange(8), target] = math.log(0.99 * 11 / 0.01)
    mesh = ranks.mesh(device)

    def loss(x, t):
        wide = torch.promote_types(x.dtype, torch.float32)
        return F.nll_loss(F.log_softmax(x, 1, dtype=wide), t)

    result, _ = check_in_context(loss, logits.bfloat16(), mesh, Shard(1), target=target)
    assert result.dtype == torch.float32
    result, _ = check_in_context(lambda x: x.log_softmax(1), logits.bfloat16(), mesh, Shard(1))
    assert result.dtype == torch.bfloat16 and result.placements == (Shard(1),)


@on_ranks(4)
def test_nll_loss_on_its_own(ranks, device):
    weight = torch.rand(9)
    for mesh, shape, placements in [
        (ranks.mesh(device), (9,), [Shard(0)]),
        (ranks.mesh(device), (8, 9), [Shard(1)]),
        (ranks.mesh(device, (2, 2)), (3, 9, 2, 5), [Shard(0), Shard(1)]),
    ]:
        values, target = classes_second(*shape)
        for reduction in ("mean", "sum", "none"):

            def loss(x, t, reduction=reduction):
                return F.nll_loss(x, t, weight.to(x.device, x.dtype), reduction=reduction)

            check_in_context(loss, values, mesh, *placements, target=target)


@on_ranks(2)
def test_nll_loss_picks_any_value_exactly(ranks, device):
    values = torch.randn(6, 9).bfloat16()
    target = torch.tensor([0, 8, 4, 6, -100, 5])
    values[range(4), target[:4]] = torch.tensor([-math.inf, -3e38, 1e4, math.inf]).bfloat16()
    values[:, 7] = torch.nan  # no token's target
    whole = values.clone().requires_grad_()
    expected = F.nll_loss(whole, target, reduction="none")
    expected.sum().backward()
    leaf = spread(values, ranks.mesh(device), Shard(1)).requires_grad_()
    target = target.to(device)
    with shardloss.loss_parallel():
        losses = F.nll_loss(leaf, target, reduction="none").to_local()
    target.zero_()
    losses.sum().backward()
    assert torch.equal(losses.cpu(), expected)
    assert torch.equal(oracle.whole(leaf.grad).cpu(), whole.grad)


@on_ranks(4)
def test_probability_targets(ranks, device):
    weight = torch.rand(9)
    for mesh, shape, placements in [
        (ranks.mesh(device), (8, 9), [Shard(1)]),
        (ranks.mesh(device, (2, 2)), (3, 9, 5), [Shard(0), Shard(1)]),
    ]:
        logits, shares = torch.randn(shape), torch.rand(shape).softmax(1)
        for target, options in [
            (shares, {}),
            (shares, {"reduction": "none", "label_smoothing": 0.1}),
            (spread(shares, mesh, *placements), {"reduction": "sum"}),
        ]:

            def loss(x, t, options=options):
                weights = weight.to(x.device, x.dtype) if options else None
                return F.cross_entropy(x, t.to(x.dtype), weights, **options)

            check_in_context(loss, logits, mesh, *placements, target=target)


@on_ranks(2)
def test_probability_targets_get_a_gradient(ranks):
    logits, shares = torch.randn(4, 9), torch.rand(4, 9).softmax(1)
    expected = Expected(F.cross_entropy, logits, shares)
    leaves = spread(logits, ranks.mesh(), Shard(1)).requires_grad_(), shares.requires_grad_()
    with shardloss.loss_parallel():
        oracle.backward(F.cross_entropy(*leaves))
    for index, leaf in enumerate(leaves):
        expected.check_gradient(leaf.grad, index)


@on_ranks(2)
def test_other_uses_keep_pytorchs_behaviour(ranks):
    logits, target = batch(8, 12)
    mesh = ranks.mesh()

    def run():
        leaf = spread(logits, mesh, Shard(0)).requires_grad_()
        loss = F.nll_loss(leaf.log_softmax(1), spread(target, mesh, Shard(0)), reduction="sum")
        loss.backward()
        return loss.full_tensor(), leaf.grad.full_tensor()

    outside = run()
    with shardloss.loss_parallel():
        torch.testing.assert_close(run(), outside, rtol=0, atol=0)
        with torch.inference_mode(), counted_collectives() as collectives:
            spread(logits, mesh, Shard(0)).log_softmax(1)
            spread(logits, mesh, Shard(1)).log_softmax(1)
        assert collectives == ["all_reduce"]
        with pytest.raises((IndexError, RuntimeError), match="Dimension out of range"):
            spread(logits, mesh, Shard(1)).log_softmax(3)

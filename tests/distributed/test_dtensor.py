"""The public functions on DTensors, and `F.cross_entropy` under `loss_parallel()`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import backends
import faults
import oracle
import shardloss
from dtensors import check_in_context, classes_second, spread
from oracle import ALL_LOSS_OPTIONS, Expected, batch
from ranks import counted_collectives, on_ranks


@on_ranks(4, slow=[2])
def test_one_to_five_dimensions(ranks, compiled_device):
    for shape in [(9,), (8, 9), (2, 12, 3), (2, 12, 3, 5), (2, 9, 2, 1, 3)]:
        logits, target = classes_second(*shape)
        for reduction in ("mean", "none"):
            loss, collectives = check_in_context(
                torch.nn.CrossEntropyLoss(reduction=reduction),
                logits, ranks.mesh(compiled_device), Shard(min(1, len(shape) - 1)), target=target,
            )  # fmt: skip
            assert loss.placements == (Replicate(),)
            assert collectives == ["all_reduce"]


@on_ranks(2)
def test_weights_ignored_targets_and_smoothing(ranks, device):
    logits, target = batch(8, 12, ignored=0)
    target[::2] = -100
    weight, mesh = torch.rand(12), ranks.mesh(device)
    for given in (weight, spread(weight, mesh, Replicate())):

        def loss(x, t, given=given):
            weights = given.to(x.device) if isinstance(x, DTensor) else weight.to(x)
            return F.cross_entropy(x, t, weights, label_smoothing=0.1)

        assert check_in_context(loss, logits, mesh, Shard(1), target=target)[1] == ["all_reduce"]


@on_ranks(4)
def test_meshes_of_any_rank(ranks, compiled_device):
    for mesh_shape, shape, placements, tokens in [
        ((2, 2), (7, 9), (Shard(0), Shard(1)), (Shard(0), Replicate())),
        ((2, 2), (1, 9), (Shard(1), Shard(0)), (Replicate(), Shard(0))),  # a rank with no tokens
        ((2, 2), (2, 9, 5), (Shard(2), Shard(1)), (Shard(1), Replicate())),
        ((2, 2), (4, 9), (Replicate(), Shard(1)), (Replicate(), Replicate())),
        ((2, 2, 1), (3, 9, 5), (Shard(0), Shard(1), Shard(2)), (Shard(0), Replicate(), Shard(1))),
    ]:
        mesh = ranks.mesh(compiled_device, mesh_shape)
        logits, target = classes_second(*shape, ignored=0.4)
        target = spread(target, mesh, *tokens)
        summed = tuple(Partial() if p.is_shard() else p for p in tokens)
        replicated = (Replicate(),) * mesh.ndim
        for reduction, where in [("none", tokens), ("sum", summed), ("mean", replicated)]:
            function = torch.nn.CrossEntropyLoss(reduction=reduction)
            loss, collectives = check_in_context(function, logits, mesh, *placements, target=target)
            assert loss.placements == where
            split = sum(p.is_shard() and mesh.size(i) > 1 for i, p in enumerate(tokens))
            assert len(collectives) == 1 + (split if reduction == "mean" else 0)


@on_ranks(4)
def test_public_functions(ranks, device):
    mesh = ranks.mesh(device, (2, 2))
    logits, target = batch(3, 4, 11, classes=10)
    for placements in [(Shard(0), Shard(2)), (Shard(2), Shard(1)), (Shard(0), Replicate())]:
        for name, options in [
            (
                "cross_entropy",
                {"weight": torch.rand(11), "valid_vocab_size": 10, **ALL_LOSS_OPTIONS},
            ),
            (
                "token_stats",
                {"temperature": torch.rand(3, 4) + 0.5, "entropy": True, "argmax": True},
            ),
        ]:
            expected = Expected(lambda x: getattr(oracle, name)(x, target, **options), logits)  # noqa: B023
            leaf = spread(logits, mesh, *placements).requires_grad_()
            result = getattr(shardloss, name)(
                leaf * 1, target.to(device), inplace_backward=True, **oracle.on(device, options)
            )
            oracle.backward(result)
            expected.check_result(result)
            expected.check_gradient(leaf.grad)


@on_ranks(2)
def test_changes_to_a_dtensor_are_noticed(ranks):
    logits, target = batch(4, 12)
    leaf = spread(logits, ranks.mesh(), Shard(1)).requires_grad_()
    x = leaf * 1
    loss = shardloss.cross_entropy(x, target)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_ranks(2)
def test_confident_bfloat16(ranks, device):
    logits, target = batch(8, 12, ignored=0, scale=0.1)
    logits[torch.arange(8), target] = math.log(0.99 * 11 / 0.01)
    mesh = ranks.mesh(device)
    loss, _ = check_in_context(F.cross_entropy, logits.bfloat16(), mesh, Shard(1), target=target)
    assert loss.dtype == torch.bfloat16


@pytest.mark.slow
@on_ranks(2)
def test_float16_mean_over_8192_tokens(ranks, device):
    check_float16_mean(ranks, device, 8192)


@on_ranks(2)
def test_float16_mean_over_70000_tokens(ranks, compiled_device):
    check_float16_mean(ranks, compiled_device, 70_000)


def check_float16_mean(ranks, device, tokens):
    logits, target = batch(tokens, 12, dtype=torch.float16, ignored=0, scale=8)
    leaf = spread(logits, ranks.mesh(device), Shard(1)).requires_grad_()
    with shardloss.loss_parallel():
        loss = F.cross_entropy(leaf, target.to(device))
    assert loss.dtype == torch.float16
    expected = Expected(lambda x: F.cross_entropy(x, target), logits, scale=1024)
    expected.check_result(loss)
    oracle.backward(loss, scale=1024)
    expected.check_gradient(leaf.grad)


@on_ranks(2)
def test_checkpointing_autocast_and_inference_mode(ranks, device):
    mesh, (logits, target) = ranks.mesh(device), batch(8, 12, dtype=torch.bfloat16)
    expected = Expected(lambda x: F.cross_entropy(x * 2, target) * 2, logits)
    target = target.to(device)
    for reentrant in (False, True):
        for autocast in (False, True):
            leaf = spread(logits, mesh, Shard(1)).requires_grad_()
            with shardloss.loss_parallel(), counted_collectives() as collectives:
                with torch.autocast(device, torch.bfloat16, enabled=autocast):
                    loss = checkpoint(
                        lambda x: F.cross_entropy(x * 2, target) * 2, leaf, use_reentrant=reentrant
                    )
                oracle.backward(loss)
            assert collectives == ["all_reduce"] * 2
            assert loss.dtype == (torch.float32 if autocast else torch.bfloat16)
            expected.check_result(loss)
            expected.check_gradient(leaf.grad)

    leaf = spread(logits, mesh, Shard(1)).requires_grad_()
    with shardloss.loss_parallel():
        loss = checkpoint(lambda x: F.cross_entropy(x * 2, target), leaf, use_reentrant=False)
    oracle.backward(loss * 2)  # recomputes after the context
    expected.check_gradient(leaf.grad)

    with torch.inference_mode(), shardloss.loss_parallel(), counted_collectives() as collectives:
        loss = F.cross_entropy(spread(logits, mesh, Shard(1)) * 2, target) * 2
    assert collectives == ["all_reduce"]
    expected.check_result(loss)


@on_ranks(2)
def test_autocast_makes_no_float32_copy(ranks):
    logits, target = batch(8, 1000, dtype=torch.bfloat16)
    leaf = spread(logits, ranks.mesh(), Shard(1)).requires_grad_()
    with shardloss.loss_parallel(), torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(leaf, target)
    node, _ = loss.grad_fn.next_functions[0]
    large = {x.to_local() if x is leaf else x for x in node.saved_tensors if x is not None}
    assert {x.data_ptr() for x in large if x.numel() >= 4000} == {leaf.to_local().data_ptr()}


@on_ranks(4)
def test_bad_placements_and_arguments(ranks):
    logits, target = batch(8, 12)
    mesh = ranks.mesh("cpu", (2, 2))
    good = spread(logits, mesh, Shard(0), Shard(1)).requires_grad_()
    with shardloss.loss_parallel():
        for placements in [(Replicate(),) * 2, (Shard(0), Replicate()), (Shard(1), Shard(1))]:
            with pytest.raises(ValueError, match="loss_parallel"):
                F.cross_entropy(spread(logits, mesh, *placements), target)
        with pytest.raises(ValueError, match="loss_parallel"):
            F.cross_entropy(DTensor.from_local(logits, mesh, [Partial(), Shard(1)]), target)
        with pytest.raises(ValueError, match="target must have shape"):
            F.cross_entropy(good, target[:4])
        with pytest.raises(ValueError, match="target is on the mesh"):
            F.cross_entropy(good, spread(target, ranks.mesh(), Replicate()))
        with pytest.raises(RuntimeError, match="double backward"):
            torch.autograd.grad(F.cross_entropy(good, target), good, create_graph=True)
    with pytest.raises(ValueError, match="group"):
        shardloss.cross_entropy(good, target, group=ranks.group)
    with pytest.raises(ValueError, match="1-D"):
        shardloss.cross_entropy(logits, target, group=mesh)
    with pytest.raises(TypeError, match="target is a DTensor"):
        shardloss.cross_entropy(logits, spread(target, mesh, Replicate(), Replicate()))


@on_ranks(4)
def test_a_bad_target_in_one_replica_fails_the_mean_everywhere(ranks, host_device):
    logits, target = batch(8, 12)
    x = spread(logits, ranks.mesh(host_device, (2, 2)), Shard(0), Shard(1))
    # On a GPU, `nll_loss` asserts at once, and the launcher ends the other replica.
    for function in (F.cross_entropy, F.nll_loss)[: 1 + (host_device == "cpu")]:
        # A compiled kernel only prints it, so that the other replica hears of it before the end.
        prints = (
            function is F.cross_entropy and backends.current() == "triton" and backends.COMPILED
        )
        text = "target" if ranks.rank >= 2 and not prints else "another part of the batch"
        for bad in (12, -1):
            target[7] = bad
            errors = RuntimeError if host_device == "cuda" else (IndexError, ValueError)
            with shardloss.loss_parallel(), pytest.raises(errors, match=text):
                function(x, target.to(host_device))
    assert ranks.gather(ranks.rank) == [0, 1, 2, 3]


@on_ranks(2)
def test_uneven_shards_declared_as_even(ranks, host_device):
    x = DTensor.from_local(torch.randn(3, 5 - ranks.rank).to(host_device), ranks.mesh(), [Shard(1)])
    for function in (F.cross_entropy, F.nll_loss):
        with shardloss.loss_parallel(), faults.raises(ValueError, "vocab_size"):
            function(x, torch.arange(3, device=host_device))

"""The torchtitan adapter, beside the real loss."""

import importlib.util
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

import oracle
import watching
from manual import recipe, stand_in_for_vllm
from ranks import counted_collectives, on_ranks
from shardloss.integrations import torchtitan as ours

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.trainers,
    pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="needs torchtitan"),
]


def batch(*shape, **options):
    return [each.cuda() for each in oracle.batch(*shape, **options)]


def titan_mesh(tensor_ranks):
    from torchtitan.distributed.spmd_types import set_current_spmd_mesh

    layout = torch.arange(4).view(-1, 1, tensor_ranks)
    mesh = DeviceMesh("cuda", layout, mesh_dim_names=("dp", "cp", "tp"))
    return mesh, set_current_spmd_mesh(mesh)


@pytest.mark.parametrize("tensor_ranks, z_loss", [(1, None), (2, None), (2, 0.1)])
@on_ranks(4)
def test_the_loss_alone_and_chunked(ranks, tensor_ranks, z_loss):
    from torchtitan.components import loss as titan

    mesh, active = titan_mesh(tensor_ranks)
    hidden, weight, labels = torch.randn(8, 4).cuda(), torch.randn(21, 4), batch(8, 21)[1]
    weight = weight.chunk(tensor_ranks)[mesh.get_local_rank("tp")]

    def step(config):
        loss_fn, head = config.build(), torch.nn.Linear(4, len(weight), bias=False).cuda()
        head.weight.data.copy_(weight)
        leaf = hidden.clone().requires_grad_()
        chunked = isinstance(loss_fn, titan.ChunkedLossWrapper)
        if chunked:
            loss_fn.set_lm_head(head)
        with counted_collectives() as collectives:
            loss, metrics = loss_fn(
                leaf * 1 if chunked else head(leaf), labels, torch.tensor(11).cuda()
            )
            loss.backward()
        return (loss, metrics, leaf.grad, head.weight.grad), len(collectives)

    with active:
        expected, _ = step(
            titan.CrossEntropyLoss.Config(global_vocab_size=21, z_loss_weight=z_loss)
        )
        job = type("Job", (), {})()
        recipe("torchtitan", config=job, vocab_size=21)
        in_place = ours.CrossEntropyLoss.Config(global_vocab_size=21, inplace_backward=True)
        in_place.z_loss_weight = job.loss.loss_fn.z_loss_weight = z_loss
        for config, calls in [(in_place, 1), (job.loss, 8)]:
            with watching.counted_passes() as seen:
                result, collectives = step(config)
            assert seen.passes == calls
            torch.testing.assert_close(result, expected)
            assert collectives == calls * (tensor_ranks > 1)
        if tensor_ranks > 1:
            with pytest.raises(ValueError, match="global_vocab_size"):
                step(ours.CrossEntropyLoss.Config())


@on_ranks(2)
def test_compute_logprobs(ranks):
    from torchtitan.components.loss import compute_logprobs

    logits, labels = batch(8, 21, dtype=torch.bfloat16)
    for group, shard in [(ranks.group, logits[:, ranks.span(21)]), (None, logits)]:
        options = {"vocab_parallel_group": group, "global_vocab_size": 21}
        if group is not None:
            options["temperature"] = torch.linspace(0.5, 2, 8).cuda()
        results = []
        for function in (compute_logprobs, ours.compute_logprobs):
            leaf = shard.clone().requires_grad_()
            with counted_collectives() as collectives:
                logprobs, entropy = function(leaf, labels, return_entropy=True, **options)
            assert not entropy.requires_grad
            oracle.backward(logprobs)
            results.append(
                (logprobs, entropy[labels != -100], leaf.grad, function(shard, labels, **options))
            )
        assert len(collectives) == (group is not None)
        torch.testing.assert_close(*results)


@on_ranks(2)
def test_batch_invariant_mode_gives_the_generators_bits(ranks):
    """torchtitan's own hook for vLLM runs on a stand-in for the one module that it changes."""
    from torchtitan.components import loss as titan
    from torchtitan.distributed import batch_invariant

    logits, labels, alone = watching.invariant_batch(22)
    where = {"vocab_parallel_group": ranks.group, "global_vocab_size": 22}
    hook = Path(titan.__file__).parents[1] / "rl/generator/vllm/batch_invariance.py"

    def of_both():
        with stand_in_for_vllm() as sampler:
            runpy.run_path(hook)["force_trainer_logprobs_for_batch_invariance"]()
        generated = sampler.compute_token_logprobs(logits, labels[:, None])[:, 0]
        return generated, ours.compute_logprobs(logits[:, ranks.span(22)], labels, **where)

    with mock.patch.object(batch_invariant, "_batch_invariant_enabled", True):
        with pytest.warns(match="did not run.*Assign"):
            assert torch.equal(*(stock := of_both())) and not torch.equal(stock[0], alone)
        with mock.patch.object(titan, "compute_logprobs", titan.compute_logprobs):
            recipe("torchtitan rl")
            with counted_collectives() as collectives:
                assert all(torch.equal(each, alone) for each in of_both())
            heat = torch.linspace(0.5, 2, 64).cuda()
            generated = titan.compute_logprobs(
                logits / heat[:, None], labels, vocab_parallel_group=None
            )
            trained = titan.compute_logprobs(
                logits[:, ranks.span(22)], labels, temperature=heat, **where
            )
            assert torch.equal(generated, trained)
        assert collectives == ["all_reduce"]
        loss_fn = ours.CrossEntropyLoss.Config().build()
        losses = [loss_fn(*each)[0] for each in zip(logits.split(1), labels.split(1), strict=True)]
        assert torch.equal(-torch.stack(losses), alone)


@on_ranks(4)
def test_under_the_spmd_type_checker(ranks):
    import spmd_types as spmd
    from spmd_types.checker import typecheck

    mesh, active = titan_mesh(2)
    logits, labels = batch(8, 10)
    with active, typecheck(local=True):
        spmd.assert_type(logits.requires_grad_(), {"dp": spmd.V, "cp": spmd.V, "tp": spmd.V})
        spmd.assert_type(labels, {"dp": spmd.V, "cp": spmd.V, "tp": spmd.I})
        loss, _ = ours.CrossEntropyLoss.Config(global_vocab_size=20).build()(logits, labels)
        spmd.assert_type(loss, {"dp": spmd.P, "tp": spmd.I})
        group = mesh.get_group("tp")
        logprobs = ours.compute_logprobs(
            logits, labels, vocab_parallel_group=group, global_vocab_size=20
        )
        spmd.assert_type(logprobs, {"dp": spmd.V, "tp": spmd.I})
    torch.testing.assert_close(loss, -logprobs.sum())


def test_a_release_that_has_gained_an_argument():
    from torchtitan.components import loss as titan

    def calling(self, pred, labels, reduction):
        return titan.cross_entropy_loss(pred, labels, reduction=reduction)

    logits, labels = batch(8, 10)
    loss_fn, expected = ours.CrossEntropyLoss.Config().build(), calling(None, logits, labels, "sum")
    with mock.patch.object(titan.CrossEntropyLoss, "__call__", calling):
        torch.testing.assert_close(loss_fn(logits, labels, "sum"), expected)
        with pytest.raises(RuntimeError, match="its new argument `reduction`"):
            loss_fn(logits, labels, "none")
    ours.compute_logprobs(logits, labels, vocab_parallel_group=None, top_p=None)
    with pytest.raises(RuntimeError, match="its new argument `top_p`"):
        ours.compute_logprobs(logits, labels, vocab_parallel_group=None, top_p=0.9)


def test_an_older_release_is_refused_with_the_upgrade_step(monkeypatch):
    monkeypatch.delattr("torchtitan.components.loss.Loss")
    with pytest.raises(RuntimeError, match=r"0\.5 or later. Upgrade torchtitan"):
        ours.FusedHeadLoss  # noqa: B018

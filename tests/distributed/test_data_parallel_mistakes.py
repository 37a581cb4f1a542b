"""With `data_parallel`, one rank's mistake is an error on every rank, replicas included."""

import inspect
from unittest import mock

import pytest
import torch
from test_data_parallel import _call, _fsdp_linear
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import backends
import faults
import oracle
import shardloss
from dtensors import spread
from ranks import on_ranks
from shardloss import _torch_private
from shardloss._checks import history
from shardloss._dtensor import data_parallel


@on_ranks(3, slow=[2])
def test_mistakes_are_errors_on_every_rank(ranks, any_device):
    x, w, target, where = _call(ranks, classes=24, device=any_device)
    is_last = ranks.rank == ranks.world - 1
    for error, text, change in [
        (ValueError, "target must have shape|refused", {"target": target[1:]}),
        (ValueError, "hidden size", {"input": x[:, 1:], "linear_weight": w[:, 1:]}),
        (ValueError, "linear_weight", {"linear_weight": w[:, 1:]}),
        (ValueError, "vocab_size", {"linear_weight": w[1:]}),
        (ValueError, "dtype", {"input": x.bfloat16(), "linear_weight": w.bfloat16()}),
        (ValueError, "chunk_size", {"chunk_size": 5}),
        (ValueError, "reduction", {"reduction": "sum"}),
        (ValueError, "data_parallel", {"data_parallel": "sum"}),
        (ValueError, "label_smoothing", {"label_smoothing": 0.1}),
        (ValueError, "logit_scale", {"logit_scale": 2.0}),
        (ValueError, "requires grad", {"input": x.detach(), "linear_weight": w.detach()}),
        (
            IndexError,
            rf"target 24 \(token 9 of rank {ranks.world - 1}\)",
            {"target": target.index_fill(0, target.new_tensor([9]), 24)},
        ),
    ]:
        given = {"input": x, "linear_weight": w, "target": target, "chunk_size": 8, **where}
        with pytest.raises(error, match=text):
            shardloss.linear_cross_entropy(**given | (change if is_last else {}))
    assert shardloss.linear_cross_entropy(x, w, target, **where).isfinite()


@on_ranks(4)
def test_mistakes_with_dtensors(ranks):
    grid, weight, (x, _, target, _) = ranks.mesh("cpu", (2, 2)), torch.ones(20, 16), _call(ranks)
    (of_fsdp,), (beside_tensor,) = (
        _fsdp_linear(weight, None, *meshes) for meshes in ([ranks.mesh()], [grid["a"], grid["b"]])
    )
    everyone, mean = torch.zeros(12, dtype=torch.long), {"data_parallel": "mean"}
    for error, text, arguments, options in [
        (ValueError, "pass data_parallel", (x, of_fsdp, target), {}),
        (ValueError, "pass data_parallel", (x, of_fsdp, target.abs() % 20), {}),
        (ValueError, "pass data_parallel", (x, of_fsdp, everyone), {}),
        (ValueError, "pass data_parallel", (x[ranks.rank :], of_fsdp, everyone[ranks.rank :]), {}),
        (ValueError, "pass data_parallel", (x, beside_tensor, everyone), {}),
        (ValueError, "tensor-parallel ranks differ", (x, beside_tensor, target), mean),
        (ValueError, "hidden states", (x, beside_tensor, everyone), mean),
        (ValueError, "its rows", (x, spread(weight, ranks.mesh(), Shard(1)), target), mean),
        (ValueError, "its rows", (x, spread(weight, grid, Shard(0), Shard(0)), target), mean),
        (TypeError, "plain", (spread(x, ranks.mesh(), Replicate()), of_fsdp, target), mean),
        (ValueError, "leave out group", (x, of_fsdp, target), mean | {"group": ranks.group}),
    ]:
        with pytest.raises(error, match=text):
            shardloss.linear_cross_entropy(*arguments, **options)


def _arguments(name, device, weight, bias):
    x, target = torch.randn(5, 16, device=device), torch.arange(5, device=device)
    head = {"input": x, "linear_weight": weight, "linear_bias": bias}
    teacher = {"teacher_input": x, "teacher_weight": weight}
    return {
        "linear_cross_entropy": head | {"target": target},
        "linear_token_stats": head | {"target": target},
        "linear_token_loss": head | {"target": target, "loss_fn": lambda stats: stats.logprob},
        "linear_top_logprobs": head | {"k": 2},
        "linear_distillation_loss": head | teacher,
        "embedding": {"ids": target, "weight": weight},
        "linear": {"input": x, "weight": weight, "bias": bias},
    }[name] | {"data_parallel": "mean"}


@pytest.mark.gpu_each("name")
@pytest.mark.parametrize("name", [n for n in shardloss.__all__ if n.startswith(("linear", "emb"))])
@on_ranks(4)
def test_each_bad_argument_on_one_rank_of_one_replica(ranks, any_device, name):
    function, flags = (
        getattr(shardloss, name),
        ("skip_ignored", "entropy", "argmax", "fp8_backward"),
    )
    head = _fsdp_linear(torch.randn(20, 16), torch.randn(20), ranks.mesh(shape=(2, 2)))
    given, names = _arguments(name, any_device, *head), inspect.signature(function).parameters
    changes = [{n: "bad"} for n in names if n not in (*flags, "per_token", "reduce_input_grad")]
    changes += [{n: None} for n in given if "weight" in n]
    changes += [
        {n: 0} for n in ("temperature", "chunk_size", "k", "reduce_input_grad") if n in names
    ]
    with mock.patch.object(data_parallel, "_seen", {}):  # as in a job with one head
        function(**given)
        for change in changes:
            with pytest.raises((TypeError, ValueError)) as caught:
                function(**given | (change if ranks.rank == 3 else {}))
            own = ranks.gather(str(caught.value))[3]
            assert ranks.rank == 3 or "rank 1 of replica 1 refused" in str(caught.value)
            assert own[:100] in str(caught.value), change
        function(**given)


@on_ranks(4)
def test_replicas_that_differ(ranks, any_device):
    head = _fsdp_linear(torch.randn(20, 16), torch.randn(20), ranks.mesh(shape=(2, 2)))
    given = _arguments("linear_token_stats", any_device, *head)
    target, sets = given["target"], given["target"][:, None]
    for error, text, common, change in [
        (ValueError, "softcap", {}, {"softcap": 30.0}),
        (ValueError, "data_parallel", {}, {"data_parallel": "sum"}),
        (ValueError, "valid_vocab_size", {}, {"valid_vocab_size": 19}),
        (IndexError, r"target 20 \(token 4 of rank 0 of replica 1", {}, {"target": target + 16}),
        (
            IndexError,
            "target 20 ",
            {"target": sets.repeat(1, 2)},
            {"target": sets.repeat(1, 2) + 16},
        ),
        (ValueError, "temperature", {"temperature": target + 1.0}, {"temperature": target * 1.0}),
        (IndexError, "id in support", {"support": sets}, {"support": sets + 16}),
        (ValueError, "empty support", {"support": sets}, {"support": sets * 0 - 100}),
    ]:
        with pytest.raises(error, match=text):
            shardloss.linear_token_stats(**given | common | (change if ranks.rank >= 2 else {}))


@pytest.mark.skipif(backends.CARD, reason=faults.ENDS_PROCESS)
@on_ranks(4)
def test_a_loss_fn_that_raises_on_one_rank(ranks, any_device):
    head = _fsdp_linear(torch.randn(20, 16), torch.randn(20), ranks.mesh(shape=(2, 2)))
    given = _arguments("linear_token_loss", any_device, *head) | {"chunk_size": 4}
    with pytest.raises(Exception, match="another rank's loss_fn" if ranks.rank else "by zero"):
        shardloss.linear_token_loss(**given | ({} if ranks.rank else {"loss_fn": lambda _: 1 / 0}))
    shardloss.linear_token_loss(**given)[0].backward()


@on_ranks(2)
def test_a_loss_fn_gets_no_empty_chunk(ranks, any_device):
    def loss_fn(stats):
        assert stats.logprob.max() <= 0  # which no empty tensor has
        return -stats.logprob

    x, w, target, where = _call(ranks, [30, 3][ranks.rank], device=any_device)
    arguments, where = (x, w, target.abs() % 20), where | {"chunk_size": 4}
    losses = shardloss.linear_token_loss(*arguments, loss_fn, **where)[0]
    expected = shardloss.linear_cross_entropy(*arguments, reduction="sum", **where)
    torch.testing.assert_close(
        *([x, *torch.autograd.grad(x, arguments[:2])] for x in (losses, expected))
    )


@on_ranks(2)
def test_weights_that_are_no_shards(ranks, any_device):
    linear = torch.nn.Linear(16, 20, device=any_device)
    given = _arguments("linear_cross_entropy", any_device, linear.weight, None)
    with (
        mock.patch.object(data_parallel, "_seen", {}),
        pytest.raises(ValueError, match="no DTensor and there is no group"),
    ):
        shardloss.linear_cross_entropy(**given)
    with pytest.raises(ValueError, match="same linear_weight"):
        shardloss.linear_cross_entropy(**given, group=ranks.group)
    assert shardloss.linear_cross_entropy(**given, group=ranks.group, vocab_size=40).isfinite()
    torch.utils.swap_tensors(linear.weight, torch.nn.Parameter(linear.weight.detach()))

    wrapped = DistributedDataParallel(
        torch.nn.Linear(16, 10, device=any_device), process_group=ranks.group
    )
    given |= {"linear_weight": wrapped.module.weight, "group": ranks.group}
    for size in (None, 20):
        with pytest.raises(ValueError, match="DistributedDataParallel holds linear_weight"):
            shardloss.linear_cross_entropy(**given, vocab_size=size)


@on_ranks(2)
def test_ddp_that_wraps_a_shard_after_an_evaluation(ranks, any_device):
    linear = torch.nn.Linear(16, 10, device=any_device)
    given = _arguments("linear_cross_entropy", any_device, linear.weight, None)
    given |= {"group": ranks.group, "vocab_size": 20}
    with torch.no_grad():
        shardloss.linear_cross_entropy(**given)
    wrapped = DistributedDataParallel(linear, process_group=ranks.group)
    with pytest.raises(ValueError, match="DistributedDataParallel holds linear_weight"):
        shardloss.linear_cross_entropy(**given)
    del wrapped


@pytest.mark.gpu_each("name")
@pytest.mark.parametrize(
    "name", ["linear_cross_entropy", "linear_token_stats", "embedding", "linear"]
)
@on_ranks(4)
def test_one_rank_of_one_replica_skips_a_backward_pass(ranks, any_device, name):
    head = _fsdp_linear(torch.randn(20, 16), torch.randn(20), ranks.mesh(shape=(2, 2)))
    function, given = getattr(shardloss, name), _arguments(name, any_device, *head)
    with mock.patch.object(history.History, "compare_sizes"):  # as after a group's first calls
        loss = oracle.listed(function(**given))[0].sum()
        with pytest.raises(ValueError, match=r"skipped a call or a backward\(\)"):
            function(**given) if ranks.rank == 3 else loss.backward()
        oracle.listed(function(**given))[0].sum().backward()


class _Viewed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, factor):
        ctx.factor = factor
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


@on_ranks(4)
def test_a_view_of_a_replicated_weight_at_a_reused_address(ranks, any_device):
    (weight,) = _fsdp_linear(torch.randn(20, 16), None, ranks.mesh(shape=(2, 2)))
    given, losses, grads = _arguments("linear_cross_entropy", any_device, None, None), [], []
    with mock.patch.object(_torch_private, "identity", return_value=0):
        for factor in (1, 2, 4):
            given["linear_weight"] = _Viewed.apply(weight, factor)
            losses.append(shardloss.linear_cross_entropy(**given))  # which keeps its graph
            grads.append(torch.autograd.grad(losses[-1], weight)[0].to_local() / factor)
    torch.testing.assert_close(grads, grads[:1] * 3)


@on_ranks(2)
def test_a_head_that_fsdp_has_left_gathered(ranks, any_device):
    head = fully_shard(torch.nn.Linear(16, 20, device=any_device), mesh=ranks.mesh())
    with torch.no_grad():
        head(torch.ones(16, device=any_device))
    with (
        mock.patch.object(data_parallel, "_seen", {}),
        pytest.raises(ValueError, match="reshard_after_forward"),
    ):
        shardloss.linear_cross_entropy(
            **_arguments("linear_cross_entropy", any_device, head.weight, None)
        )

"""`linear_token_loss`, against the same function of float64 statistics."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard
from torch.fx.experimental.proxy_tensor import make_fx

import oracle
import shardloss
from dtensors import spread
from heads import check_all, head, leaves_on
from manual import recipe
from oracle import Expected
from ranks import counted_collectives, on_ranks


def ppo(stats, old, advantage):
    ratio = (stats.logprob - old).exp()
    clipped = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return -clipped - 0.01 * stats.entropy + 1e-3 * stats.logsumexp.square()


def rollout(target):
    """Ignored tokens hold NaN."""
    old = torch.randn(target.shape) - 3.5
    return [each.masked_fill(target == -100, torch.nan) for each in (old, torch.randn_like(old))]


def expected_of(tensors, target, extras, scale=1.0, loss_fn=ppo, **options):
    def function(*leaves):
        logits = F.linear(*leaves)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        stats, counted = oracle.token_stats(logits, target, entropy=True, **options), target != -100
        chosen = stats._make(None if each is None else each[counted] for each in stats)
        total = loss_fn(chosen, *(each[counted] for each in extras)).sum()
        return total, *(each.detach() for each in stats if each is not None)

    return Expected(function, *tensors, scale=scale, stock_dtype=tensors[0].dtype)


def fused(leaves, target, extras, loss_fn=ppo, **options):
    device = leaves[0].device
    total, stats = shardloss.linear_token_loss(
        *leaves[:2],
        target.to(device),
        loss_fn,
        *(each.to(device) for each in extras),
        linear_bias=leaves[2] if len(leaves) > 2 else None,
        entropy=True,
        **oracle.on(device, options),
    )
    return total, *stats


def test_per_token_tensors_of_any_dtype_and_trailing_shape():
    tensors, target = head(2, 6)
    extras, leaves = [torch.rand(2, 6, 3), torch.rand(2, 6) < 0.5], leaves_on("cpu", tensors)

    def loss_fn(stats, weights, mask):
        return -stats.logprob * weights.sum(1) * mask

    result = fused(leaves, target, extras, loss_fn, chunk_size=4)
    assert not any(each.requires_grad for each in result[1:] if each is not None)
    check_all(expected_of(tensors, target, extras, loss_fn=loss_fn), result, leaves)


@on_ranks(4)
def test_per_token_dtensors(ranks):
    tensors, target = head(3, 5)
    extras, grid = rollout(target), ranks.mesh("cpu", (2, 2))
    for of_input in [(Shard(0), Replicate()), (Shard(0), Shard(1)), (Replicate(), Replicate())]:
        leaves = [spread(tensors[0], grid, *of_input)]
        leaves += [spread(tensor, grid, Replicate(), Shard(0)) for tensor in tensors[1:]]
        leaves = [leaf.requires_grad_() for leaf in leaves]
        mixed = [extras[0], spread(extras[1], grid, *of_input)]
        result = fused(leaves, target, mixed, chunk_size=2)
        check_all(expected_of(tensors, target, extras), result, leaves)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_a_loss_scale(device, dtype):
    narrow, target = head(20, dtype=dtype)
    extras, leaves = rollout(target), leaves_on(device, [each.float() for each in narrow])

    def small(*arguments):
        return ppo(*arguments) * 2.0**-20

    with torch.autocast(device, dtype):
        result = fused(leaves, target, extras, small, chunk_size=8)
    check_all(expected_of(narrow, target, extras, 2.0**24, small), result, leaves, 2.0**24)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda step: torch.compile(step, backend="aot_eager"),
        lambda step: lambda *leaves: make_fx(step, pre_dispatch=True)(*leaves)(*leaves),
    ],
    ids=["compile", "make_fx"],
)
def test_inside(wrap):
    tensors, target = head(20)
    extras, leaves = [each.nan_to_num() for each in rollout(target)], leaves_on("cpu", tensors)
    torch._dynamo.reset()
    result = wrap(lambda x, *rest: fused([x * 1, *rest], target, extras, chunk_size=8))(*leaves)
    check_all(expected_of(tensors, target, extras), result, leaves)


@pytest.mark.parametrize("chunk_size", [4, None])
def test_a_second_backward(chunk_size):
    tensors, target = head(12)
    extras, leaves = rollout(target), leaves_on("cpu", tensors)
    result = fused(leaves, target, extras, chunk_size=chunk_size)
    torch.autograd.grad(result[0], leaves, retain_graph=True)
    check_all(expected_of(tensors, target, extras), result, leaves)


_TRAINED = torch.ones((), requires_grad=True)


@pytest.mark.parametrize("context", [nullcontext, lambda: torch.autocast("cpu", torch.float16)])
@pytest.mark.parametrize(
    "error, text, loss_fn, extras",
    [
        (ValueError, r"one loss per token.*got \(\)", lambda stats: stats.logprob.sum(), []),
        (ValueError, "one loss per token", lambda stats: stats.logprob[:, None], []),
        (TypeError, "loss_fn must return a tensor", lambda stats: 1.0, []),
        (TypeError, "loss_fn must be callable", None, []),
        (KeyError, "loss_fn of linear_token_loss", lambda stats: {}["clip"], []),
        (ValueError, "requires grad", lambda stats: stats.logprob * _TRAINED.exp(), []),
        (ValueError, r"per_token\[0\] requires grad", ppo, [_TRAINED.expand(6)]),
        (ValueError, r"per_token\[1\] must start", ppo, [torch.ones(6), torch.ones(5)]),
    ],
)
def test_mistakes(context, error, text, loss_fn, extras):
    tensors, target = head(6)
    with pytest.raises(error, match=text), context():
        fused(leaves_on("cpu", tensors), target, extras, loss_fn, chunk_size=2)


@on_ranks(2)
def test_a_loss_fn_that_raises_on_one_rank_completes_the_forward_pass(ranks):
    tensors, target = head(12)
    leaves, calls = leaves_on("cpu", tensors), []

    def loss_fn(stats):
        calls.append(None)
        return stats.logprob * (1 / (len(calls) - 2 * ranks.rank))

    failing = pytest.raises(ZeroDivisionError) if ranks.rank else nullcontext()
    with failing, counted_collectives() as collectives:
        fused(leaves, target.abs() % 20, [], loss_fn, group=ranks.group, chunk_size=3)
    assert ranks.gather(len(collectives)) == [4, 4]


def test_the_manuals_policy_loss():
    tensors, target = head(3, 5, bias=False)
    (old, advantages), leaves = rollout(target), leaves_on("cpu", tensors)
    names = {"hidden": leaves[0], "weight": leaves[1], "target": target, "tp": None}
    names["old_logprobs"], names["advantages"] = (
        each.masked_fill(target == -100, torch.nan) for each in (old, advantages)
    )
    assert recipe("fused policy", **names | {"target": torch.full((3, 5), -100)})["loss"] == 0
    found = recipe("fused policy", **names)
    expected = expected_of(tensors, target, [old, advantages], loss_fn=found["ppo"])
    check_all(expected, (found["total"], *found["stats"]), leaves)

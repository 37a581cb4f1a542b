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
def test_a_loss_fn_that_raises_on_one_rank_leaves_none_waiting(ranks):
    tensors, target = head(12)
    leaves, calls = leaves_on("cpu", tensors), []

    def loss_fn(stats):
        calls.extend([None] * (len(stats.logprob) == 3))  # a chunk, and not the one trial
        return stats.logprob * (1 / (len(calls) - 2 * ranks.rank))

    failing = pytest.raises(ZeroDivisionError) if ranks.rank else nullcontext()
    with failing, counted_collectives() as collectives:
        fused(leaves, target.abs() % 20, [], loss_fn, group=ranks.group, chunk_size=3)[0].backward()
        assert leaves[0].grad[3:].isnan().all()
    assert ranks.gather(len(collectives)) == [5, 5]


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


TIED = {
    "whitened": lambda s, a: s.logprob * (a - a.mean()) / a.std(),
    "a sequence's ratio": lambda s, a: (s.logprob - s.logprob.detach() + a).mean().exp() * a,
    "over the length": lambda s, a: s.logprob / len(a),
    "returns to go": lambda s, a: s.logprob * a.flip(0).cumsum(0).flip(0),
    "less the largest": lambda s, a: s.logprob - s.logprob.max(),
}


@pytest.mark.parametrize("chunk_size", [None, 1])
@pytest.mark.parametrize("name", TIED)
def test_a_loss_fn_that_ties_tokens_together(any_device, name, chunk_size):
    if (name, chunk_size) == ("whitened", 1):
        chunk_size = 2  # one token's deviation is NaN, which the caller sees
    tensors, target = head(9, bias=False)
    arguments = *leaves_on(any_device, tensors), (target.abs() % 21).to(any_device)
    advantage = torch.randn(9, device=any_device)
    with pytest.raises(ValueError, match="loss_fn ties tokens together"):
        shardloss.linear_token_loss(*arguments, TIED[name], advantage, chunk_size=chunk_size)


@pytest.mark.parametrize("mean", [0.0, 0.25])
def test_a_tie_shows_whatever_the_first_values_are(mean):
    """On policy every ratio is 1, and a shift of the advantages can cancel a change of scale."""
    (x, w), target = head(8, bias=False)
    target, advantage = target.abs() % 21, torch.linspace(-1, 1, 8) + mean
    old = shardloss.linear_token_stats(x, w, target).logprob.detach()
    for loss_fn in (
        lambda s, old, a: (s.logprob - old).mean().exp() * a,
        lambda s, old, a: s.logprob * (a - a.mean()),
        lambda s, old, a: s.logprob * a / a.abs().max(),
    ):
        with pytest.raises(ValueError, match="loss_fn ties tokens together"):
            shardloss.linear_token_loss(x, w, target, loss_fn, old, advantage)


def test_made_up_tokens_hold_probabilities_where_the_real_ones_do():
    """On a GPU, `binary_cross_entropy` would end the process otherwise."""
    seen = []

    def loss_fn(stats, label):
        seen.extend([stats.logprob.detach().exp(), label])
        return stats.logprob * label

    logits, target = 30 * torch.eye(4), torch.tensor([0, 1, 0, 0])
    shardloss.linear_token_loss(logits, torch.eye(4), target, loss_fn, torch.arange(4.0) % 2)
    assert len(seen) > 2 and torch.cat(seen).min() >= 0 and torch.cat(seen).max() <= 1


def test_a_loss_fn_is_examined_once_and_may_be_random():
    (x, w), target = head(8, bias=False)
    lengths, target = [], target.abs() % 21
    for step in range(3):

        def loss_fn(stats):
            lengths.append(len(stats.logprob))
            return stats.logprob * torch.rand(len(stats.logprob))

        torch.manual_seed(step)
        total, stats = shardloss.linear_token_loss(x, w, target, loss_fn, chunk_size=4)
        torch.manual_seed(step)
        torch.testing.assert_close(total, stats.logprob @ torch.cat([torch.rand(4) for _ in "ab"]))
    assert lengths == [4, 12, 1, 1, 4, 4, 4, 4, 4, 4]

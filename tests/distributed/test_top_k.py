"""Several ids and the top k on shards, DTensors and heads, and the manual's recipes on them."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import oracle
import shardloss
from dtensors import spread
from heads import check_all, fused, head, leaves_on, unfused
from manual import recipe
from oracle import Expected, batch, check_sharded
from ranks import counted_collectives, on_ranks
from teachers import pair, random_ids


@on_ranks(2, 4)
def test_several_ids(ranks, device):
    logits, ids = batch(2, 5, 9)[0], random_ids(2, 5, 6, classes=9)
    check_sharded(ranks, "token_stats", logits, ids, device, entropy=True)
    leaf = logits.to(device).requires_grad_()
    with counted_collectives() as collectives:
        oracle.backward(shardloss.token_stats(leaf, ids.to(device), group=ranks.group))
    assert collectives == ["all_reduce"]


@on_ranks(2)
def test_ranks_that_differ(ranks):
    logits, ids = torch.randn(3, 6), torch.tensor([[0, 1, 2], [3, 4, 5], [6, 7, 8]])
    for own in (ids[:, [0, 2, 1]], ids.index_fill(1, torch.tensor([2]), -100)):
        with pytest.raises(ValueError, match="different targets"):
            shardloss.token_stats(logits, own if ranks.rank else ids, group=ranks.group)
    with pytest.raises(ValueError, match="differ in k"):
        shardloss.top_logprobs(logits, 2 + ranks.rank, group=ranks.group)


def _check_top(top, logits, k, **options):
    exact, stock = (
        oracle.top_logprobs(logits.to(d), k, **options) for d in (torch.double, torch.float)
    )
    for found, *others in zip(top, exact, stock, strict=True):
        oracle.assert_accurate(oracle.whole(found), *others)


@on_ranks(2, 4)
def test_top(ranks, device):
    """Wider than a shard, with an empty one; then by blocks, with the shards in reverse order."""
    for classes, k, reverse in [(9, 8, False), (2048 * ranks.world, 12, True)]:
        logits, span = batch(2, 3, classes)[0].round().bfloat16(), ranks.span(classes)
        span = slice(classes - span.stop, classes - span.start) if reverse else span
        placing = {"group": ranks.group, "vocab_size": classes, "vocab_start": span.start}
        with counted_collectives() as collectives:
            top = shardloss.top_logprobs(logits.to(device)[..., span], k, **placing)
        assert len(collectives) == 2
        _check_top(top, logits, k)
        ranks.assert_same_bits(top.logprobs)


@pytest.mark.parametrize("classes", [21, 1101])
def test_heads(device, either_way, classes):
    tensors, ids = head(3, 9, classes=classes)[0], random_ids(3, 9, 4, classes=classes)
    leaves = leaves_on(device, tensors)
    result = fused("token_stats", leaves, ids, chunk_size=8, entropy=True)
    check_all(unfused("token_stats", ids, tensors, entropy=True), result, leaves)
    top = shardloss.linear_top_logprobs(*leaves[:2], 5, linear_bias=leaves[2], chunk_size=8)
    _check_top(top, F.linear(*tensors), 5)


@pytest.mark.parametrize("chunk_size", [4, None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_token_loss_of_several_ids(chunk_size, dtype):
    tensors, ids = head(2, 7, bias=False, dtype=dtype)[0], random_ids(2, 7, 4, classes=21)
    shares, leaves = torch.rand(2, 7, 4), leaves_on("cpu", tensors)

    def function(*each):
        logits = F.linear(*each)
        stats = oracle.token_stats(logits.to(torch.promote_types(logits.dtype, torch.float32)), ids)
        return -(stats.logprob * shares).sum()

    total, stats = shardloss.linear_token_loss(
        *leaves, ids, lambda s, p: -(s.logprob * p).sum(1), shares, chunk_size=chunk_size
    )
    assert stats.logprob.shape == ids.shape
    check_all(Expected(function, *tensors, stock_dtype=dtype), total, leaves)


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(4)
def test_dtensors(ranks, compiled):
    (tensors, _), ids = head(4, 3, bias=False), random_ids(4, 3, 5, classes=21)
    grid, logits = ranks.mesh("cpu", (2, 2)), F.linear(*tensors)

    def step(logits, x, w):
        top = *shardloss.top_logprobs(logits, 15), *shardloss.linear_top_logprobs(x, w, 15)
        return shardloss.token_stats(logits, ids), shardloss.linear_token_stats(x, w, ids), top

    leaves = [
        spread(logits, grid, Shard(0), Shard(2)).requires_grad_(),
        spread(tensors[0], grid, Shard(0), Replicate()).requires_grad_(),
        spread(tensors[1], grid, Replicate(), Shard(0)).requires_grad_(),
    ]
    torch._dynamo.reset()
    run = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    of_logits, of_head, top = run(*leaves)
    _check_top(top[:2], logits, 15)
    _check_top(top[2:], logits, 15)
    expected = Expected(
        lambda y, *each: [
            *oracle.token_stats(y, ids)[:2],
            *oracle.token_stats(F.linear(*each), ids)[:2],
        ],
        logits,
        *tensors,
    )
    check_all(expected, [*of_logits[:2], *of_head[:2]], leaves)


def _kl(p, q):
    return (p.xlogy(p) - p.xlogy(q)).sum(-1)


def _with_rest(shares):
    return torch.cat([shares, 1 - shares.sum(-1, keepdim=True)], -1)


def _normalised(shares):
    return shares / shares.sum(-1, keepdim=True)


@pytest.mark.parametrize("name", ["truncated", "renormalised", "bucket", "own top"])
@on_ranks(2)
def test_recipes(ranks, name):
    """Token 1 is ignored, and its rows hold NaN. Even tokens have only 5 of their 8 slots."""
    (logits, teacher, _), span = pair(6, 40, scale=1), ranks.span(40)
    target, used = torch.tensor([0, -100, 0, 0, 0, 0]), [5, 0, 5, 8, 5, 8]

    def of_token(x, theirs, count):
        q, p = x.softmax(-1), theirs.double().softmax(-1)
        ids = q.topk(8).indices if name == "own top" else p.topk(count).indices
        return {
            "truncated": _kl(p[ids], q[ids]),
            "renormalised": _kl(_normalised(p[ids]), _normalised(q[ids])),
            "bucket": _kl(_with_rest(p[ids]), _with_rest(q[ids])),
            "own top": _kl(_normalised(q[ids]), _normalised(p[ids])),
        }[name]

    exact = logits.double().requires_grad_()
    rows = zip(exact, teacher, used, strict=True)
    expected = torch.stack([of_token(*row) if row[2] else torch.zeros(()) for row in rows])
    expected.sum().backward()
    logits[1] = teacher[1] = torch.nan
    for filler in (-torch.inf, -20.0, 0.0):
        (leaf,) = leaves_on("cpu", [logits[:, span]])
        given = {"logits": leaf, "teacher_logits": teacher[:, span], "target": target, "k": 8}
        names = recipe("top-k", **given, where={"group": ranks.group})
        names["ids"][::2, 5:], names["teacher"][::2, 5:] = -100, filler
        names = recipe(name, **recipe("top-k student", **names))
        found = names["loss"]
        found.sum().backward()
        torch.testing.assert_close(found, expected.float())
        torch.testing.assert_close(leaf.grad, exact.grad[:, span].float())

"""Several ids and the top k on shards, and the manual's recipes on them."""

import pytest
import torch

import oracle
import shardloss
from heads import leaves_on
from manual import recipe
from oracle import Expected, batch
from ranks import counted_collectives, on_ranks
from teachers import pair


@on_ranks(2)
def test_ranks_that_differ(ranks):
    logits, ids = torch.randn(3, 6), torch.tensor([[0, 1, 2], [3, 4, 5], [6, 7, 8]])
    for own in (ids[:, [0, 2, 1]], ids.index_fill(1, torch.tensor([2]), -100)):
        with pytest.raises(ValueError, match="different targets"):
            shardloss.token_stats(logits, own if ranks.rank else ids, group=ranks.group)
    with pytest.raises(ValueError, match="differ in k"):
        shardloss.top_logprobs(logits, 2 + ranks.rank, group=ranks.group)


@on_ranks(4, slow=[2])
def test_top(ranks, device):
    """Wider than a shard, with an empty one; then by blocks, with the shards in reverse order."""
    for classes, k, reverse in [(9, 8, False), (2048 * ranks.world, 12, True)]:
        logits, span = batch(2, 3, classes)[0].round().bfloat16(), ranks.span(classes)
        span = slice(classes - span.stop, classes - span.start) if reverse else span
        placing = {"group": ranks.group, "vocab_size": classes, "vocab_start": span.start}
        with counted_collectives() as collectives:
            top = shardloss.top_logprobs(logits.to(device)[..., span], k, **placing)
        assert len(collectives) == 2
        Expected(lambda x, k=k: oracle.top_logprobs(x, k), logits).check_result(top)
        ranks.assert_same_bits(top.logprobs)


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

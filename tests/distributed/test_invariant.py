"""`invariant=True`: the same bits for a token, whatever surrounds it and however it is split."""

import random
from itertools import pairwise

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor

import backends
import oracle
import shardloss
from ranks import counted_collectives, on_ranks
from shardloss._buffer.options import make_options
from shardloss._buffer.tensors import Reporting, Targets
from shardloss._loss.call import _prepared

CAPPED = {"softcap": 30.0, "logit_scale": 0.9}
SETTINGS = [
    pytest.param(torch.bfloat16, {"temperature": 0.7}, id="bfloat16"),
    pytest.param(torch.float32, {}, id="float32"),
    pytest.param(torch.float16, {"temperature": 1.3, **CAPPED}, id="capped"),
]


def bits(stats):
    return torch.stack([stats.logprob, stats.logsumexp]).detach().cpu().view(torch.int32)


def hard_rows(classes, dtype):
    """A row for each way in which a sum in bins could come to depend on the order."""
    x, target = torch.randn(14, classes) * 3, torch.randint(classes, (14,))
    x[1] = torch.linspace(-90, 40, classes)  # the maximum rises through many bins
    x[2] = x[1].flip(0)
    x[3, target[3]] = 35  # confident
    x[4, : classes // 2] = -torch.inf
    x[5, classes // 3 :] = torch.finfo(dtype).min
    x[6] = x[6].round() * 0.5  # ties
    x[7] -= 3000
    x[8] = x[8] * 30 + 1000
    if dtype != torch.float16:  # around and past the largest power that float32 can split
        x[9] += 2**21 * 0.6931472 - 6
        x[10] -= 2**21 * 0.6931472 + 6
        x[11] = x[11] * 2 + 3e7
        x[12] = x[12].round() * 1e30
    x[13] = torch.finfo(dtype).min
    target[4] = classes - 1
    target[5] = 0
    return x.to(dtype), target


def by_shards(logits, target, cuts, **keywords):
    """What ranks with these shards compute, in one process. Their all-reduce only adds zeros."""
    targets, edges, buffers = Targets(target), [0, *cuts, logits.shape[-1]], []
    parts = random.choice([1, 2, 32])
    for rank, (start, end) in enumerate(pairwise(edges)):
        options = make_options(
            kind="token_stats", invariant=True, vocab_size=edges[-1], vocab_start=start, **keywords
        )
        shard = options, end - start, parts, rank, len(edges) - 1
        kernels = _prepared(
            backends.current().encode(), logits.dtype, logits.device, None, None, *shard
        )
        buffers.append(kernels.statistics(logits[:, start:end], targets))
    return shardloss.TokenStats(*kernels.merge(sum(buffers), targets, Reporting()).results[:4])


@pytest.mark.parametrize("dtype, options", SETTINGS)
def test_any_cuts_give_the_same_bits(kernel_device, dtype, options):
    classes = 2500 if backends.interpreted() else 9001
    logits, target = (each.to(kernel_device) for each in hard_rows(classes, dtype))
    expected = bits(shardloss.token_stats(logits, target, invariant=True, **options))
    splits = [[1], [100, 100, 900], [classes - 7]]
    for _ in range(0 if backends.interpreted() else 8):
        splits.append(sorted(random.choices(range(classes + 1), k=random.randint(1, 3))))
    for cuts in splits:
        assert torch.equal(bits(by_shards(logits, target, cuts, **options)), expected), cuts


def test_the_default_sum_fails_that_test(compiled_device):
    logits, target = (each.to(compiled_device) for each in oracle.batch(64, 9001, ignored=0))
    results = [
        [
            bits(shardloss.token_stats(*arguments, invariant=invariant))
            for arguments in [(logits, target), (logits.flip(1), 9000 - target)]
        ]
        for invariant in (False, True)
    ]
    assert not torch.equal(*results[0]) and torch.equal(*results[1])


@pytest.mark.parametrize("dtype, options", SETTINGS)
def test_nothing_around_a_token_changes_its_bits(kernel_device, dtype, options):
    logits, target = (each.to(kernel_device) for each in hard_rows(1500, dtype))

    def run(x, y=target, **more):
        return bits(shardloss.token_stats(x, y, invariant=True, **options | more))

    expected = run(logits)
    assert torch.equal(run(logits, entropy=True, argmax=True), expected)
    assert torch.equal(run(logits.float()), expected)
    assert torch.equal(run(logits.t().contiguous().t()), expected)
    for offset in (1, 7):
        padded = torch.nn.functional.pad(logits, (offset, 2), value=torch.nan)
        assert torch.equal(run(padded[:, offset:-2]), expected)
        assert torch.equal(run(padded[:, offset:], valid_vocab_size=1500), expected)
    assert torch.equal(run(logits[3], target[3]), expected[:, 3])
    each = torch.full(target.shape, options.get("temperature", 1.0), device=kernel_device)
    assert torch.equal(run(logits, temperature=each), expected)
    if not backends.interpreted():  # past 1024 tokens, no row is shared between programs
        assert torch.equal(run(logits.repeat(75, 1), target.repeat(75))[:, -14:], expected)


@pytest.mark.parametrize("dtype, options", SETTINGS)
@pytest.mark.parametrize("classes", [7, 700, 3001])
def test_it_is_as_accurate_as_the_default(kernel_device, classes, dtype, options):
    logits, target = oracle.batch(6, classes, dtype=dtype)
    extras = {"entropy": True, "argmax": True, **options}
    expected = oracle.Expected(lambda x: oracle.token_stats(x, target, **extras), logits)
    leaf = logits.to(kernel_device).requires_grad_()
    stats = shardloss.token_stats(leaf, target.to(kernel_device), invariant=True, **extras)
    oracle.backward(stats)
    expected.check_result(stats)
    expected.check_gradient(leaf.grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hard_rows_are_accurate_one_by_one(kernel_device, dtype):
    logits, target = hard_rows(1500, dtype)
    stats = shardloss.token_stats(
        logits.to(kernel_device), target.to(kernel_device), invariant=True
    )
    shifted = logits.double() - logits.double().gather(1, target[:, None])
    others = shifted.scatter(1, target[:, None], -torch.inf).logsumexp(1)
    exact = -torch.logaddexp(others, torch.zeros(()))
    assert -1e-8 < exact[3] < 0
    torch.testing.assert_close(stats.logprob.cpu().double(), exact, rtol=2e-6, atol=0)


def test_a_long_flat_tail_is_not_lost(compiled_device):
    """Equal terms all round the same way, so their errors add up."""
    logits = torch.linspace(-36, -12, 25)[:, None].repeat(1, 2**17)
    logits[:, 0], logits[:, 1] = 20, -0.5  # the second lies at the bottom of a bin
    target = torch.zeros(25, dtype=torch.int64, device=compiled_device)
    stats = shardloss.token_stats(logits.to(compiled_device), target, invariant=True)
    exact = -(logits[:, 1:].double() - 20).exp().sum(1).log1p()
    torch.testing.assert_close(stats.logprob.cpu().double(), exact, rtol=2e-6, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_infinity_show_in_their_row_alone(kernel_device, value):
    logits, target = torch.randn(3, 1500), torch.tensor([0, 1, 2], device=kernel_device)
    logits[1, 700] = value
    stats = by_shards(logits.to(kernel_device), target, [600])
    assert stats.logprob.isnan().tolist() == stats.logsumexp.isnan().tolist() == [0, 1, 0]


@on_ranks(3, slow=[2, 4])
def test_ranks_agree_with_one_process(ranks, compiled_device):
    logits, target = (each.to(compiled_device) for each in hard_rows(1201, torch.bfloat16))
    target[8] = -100
    shard, where = logits[:, ranks.span(1201)], {"group": ranks.group, "vocab_size": 1201}
    with counted_collectives() as collectives:
        stats = shardloss.token_stats(shard, target, invariant=True, **where)
    assert collectives == ["all_reduce"]
    assert torch.equal(bits(stats), bits(shardloss.token_stats(logits, target, invariant=True)))

    ids = torch.stack([target, target.roll(1), target.roll(2)], 1)
    several = shardloss.token_stats(shard, ids, invariant=True, **where).logprob
    assert torch.equal(several, shardloss.token_stats(logits, ids, invariant=True).logprob)

    options = {"invariant": True, "z_loss": 1e-3, "weight": torch.rand(1201).to(compiled_device)}
    for reduction in ("none", "mean"):
        module = shardloss.CrossEntropyLoss(reduction=reduction, **options, **where)
        alone = shardloss.cross_entropy(logits[:9], target[:9], reduction=reduction, **options)
        assert torch.equal(module(shard[:9], target[:9]), alone)


@on_ranks(2)
def test_compiled_dtensors_agree_with_eager_tensors(ranks):
    logits, target = hard_rows(1201, torch.float32)
    sharded = distribute_tensor(logits, ranks.mesh(), [Shard(1)])
    compiled = torch.compile(shardloss.token_stats, backend="aot_eager", fullgraph=True)
    logprob = compiled(sharded, target, invariant=True).logprob.to_local()
    assert torch.equal(logprob, shardloss.token_stats(logits, target, invariant=True).logprob)


def test_what_cannot_be_invariant_is_refused():
    logits, target = oracle.batch(3, 8)
    with pytest.raises(ValueError, match="invariant=True cannot be combined with label_smoothing"):
        shardloss.cross_entropy(logits, target, invariant=True, label_smoothing=0.1)
    with pytest.raises(TypeError, match=r"invariant=True takes .* got float64"):
        shardloss.token_stats(logits.double(), target, invariant=True)

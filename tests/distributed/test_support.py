"""`support=`: a softmax over the classes that a sampler kept, from logits and from a head."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard
from torch.utils.flop_counter import FlopCounterMode

import backends
import calls
import faults
import oracle
import shardloss
import watching
from calls import CALLS, sets_for
from dtensors import spread
from heads import check_all, fused, head, leaves_on, unfused
from manual import recipe, stand_in_for_vllm
from ranks import on_ranks
from shardloss._bench.memory import peak_bytes

ALL = {"entropy": True, "argmax": True, "temperature": 0.7, "softcap": 9.0, "logit_scale": 1.5}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def ragged(padded, device="cpu"):
    kept = padded != -100
    offsets = F.pad(kept.sum(-1).flatten().cumsum(0), (1, 0))
    return {"support": padded[kept].int().to(device), "support_offsets": offsets.int().to(device)}


def given(form, padded, device="cpu"):
    return ragged(padded, device) if form == "ragged" else {"support": padded.to(device)}


def check_logits(device, logits, target, padded, form="padded", invariant=False, **options):
    expected = oracle.Expected(
        lambda x: oracle.token_stats(x, target, support=padded, **options), logits
    )
    leaf = logits.detach().to(device).requires_grad_()
    options = oracle.on(device, options) | given(form, padded, device)
    stats = shardloss.token_stats(leaf, target.to(device), invariant=invariant, **options)
    oracle.backward(stats)
    expected.check_result(stats)
    expected.check_gradient(leaf.grad)
    assert not leaf.grad.cpu()[expected.runs[0][1][0] == 0].any()


@pytest.mark.parametrize("form", ["padded", "ragged"])
@pytest.mark.parametrize(
    "dtype, options", list(zip(DTYPES, [ALL, {}, {"entropy": True}], strict=True))
)
def test_logits(kernel_device, dtype, options, form):
    logits, target = oracle.batch(3, 7, 50, dtype=dtype, classes=47)
    padded = sets_for(target, 47)
    check_logits(kernel_device, logits, target, padded, form, valid_vocab_size=47, **options)


@pytest.mark.parametrize("invariant", [False, True])
def test_sets_of_one_beside_sets_of_thousands(kernel_device, invariant):
    logits, target = oracle.batch(6, 4000, ignored=0)
    padded, sizes = torch.randint(4000, (6, 3000)), torch.tensor([1, 3000, 2, 1025, 1, 65])
    padded[torch.arange(3000) >= sizes[:, None]] = -100
    padded[0, 0] = target[0]  # its probability is 1
    options = {"temperature": torch.rand(6) + 0.5, "entropy": True, "argmax": True}
    check_logits(kernel_device, logits, target, padded, "ragged", invariant, **options)


def test_other_logits_and_ignored_tokens_sets_are_never_read(device):
    logits, target = oracle.batch(2, 9, 40)
    padded = sets_for(target, 40)
    kept = torch.cat([padded.where(padded >= 0, target[..., None]), target[..., None]], -1)
    read = torch.zeros_like(logits, dtype=torch.bool).scatter(-1, kept.clamp(min=0), True)
    poisoned = logits.masked_fill(~read | (target == -100)[..., None], torch.nan)
    poisoned = poisoned.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    runs = []
    for x, ids in [(logits, padded), (poisoned, padded.masked_fill(target[..., None] < 0, 10**9))]:
        leaf, options = x.to(device).requires_grad_(), {"inplace_backward": True, **ALL}
        stats = shardloss.token_stats(
            leaf * 1, target.to(device), support=ids.to(device), **options
        )
        oracle.backward(stats)
        runs.append((*stats, leaf.grad))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_ties_masked_logits_and_confident_tokens(device):
    logits = torch.tensor([[1.0, 5, 0, 5], [0, -torch.inf, 1, 9], [25, 0, 1, 99]])
    target, padded = torch.tensor([3, 0, 0]), torch.tensor([[3, 2, 1], [1, 2, 1], [1, 2, -100]])
    check_logits(device, logits[:2], target[:2], padded[:2], entropy=True, argmax=True)
    stats = shardloss.token_stats(logits.to(device), target.to(device), support=padded.to(device))
    exact = -(logits[2, 1:3].double() - 25).exp().sum().log1p()
    assert stats.logprob[2].item() == pytest.approx(exact.item(), rel=1e-5, abs=0)


@pytest.mark.parametrize("form", ["padded", "ragged"])
@pytest.mark.parametrize("dtype, hidden", list(zip(DTYPES, [1100, 64, 13], strict=True)))
def test_head(kernel_device, dtype, hidden, form):
    tensors, target = head(2, 6, hidden=hidden, dtype=dtype)
    padded, options = sets_for(target, 19), {"valid_vocab_size": 19, **ALL}
    expected = unfused("token_stats", target, tensors, support=padded, **options)
    tensors[0][target == -100] = tensors[1][19:] = torch.nan
    leaves = leaves_on(kernel_device, tensors)
    stats = fused("token_stats", leaves, target, **given(form, padded), **options)
    check_all(expected, stats, leaves)


def test_a_long_set_and_a_class_that_is_in_every_set(device):
    """Either fills whole segments of a product's entries, with others before and after."""
    tensors, target = head(28, hidden=8, classes=60)
    padded = torch.full((28, 60), -100)
    padded[:, :3], padded[7], target[7] = sets_for(target, 60, 3), torch.randperm(60), 0
    padded[:, 3] = 30
    expected, leaves = (
        unfused("token_stats", target, tensors, support=padded),
        leaves_on(device, tensors),
    )
    with ExitStack() as stack:
        if backends.current() == "triton":
            stack.enter_context(
                mock.patch("shardloss.triton_kernels.support.products._SHORTEST_SEGMENT", 12)
            )
        check_all(expected, fused("token_stats", leaves, target, **ragged(padded, device)), leaves)


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_logits(device, autocast):
    tensors, target = head(12, hidden=64, classes=40)
    tensors[0] *= 8
    padded, rounded = sets_for(target, 40), [each.bfloat16() for each in tensors]
    exact = [each.double().requires_grad_() for each in rounded]
    expected = oracle.token_stats(F.linear(*exact), target, support=padded)
    leaves = leaves_on(device, tensors if autocast else rounded)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        stats = fused("token_stats", leaves, target, support=padded)
        narrow = fused("token_stats", leaves, target, support=padded, logits_dtype=torch.bfloat16)
    assert oracle.error(stats[0], expected[0]) < 2e-6 < 1e-4 < oracle.error(narrow[0], expected[0])
    oracle.backward(stats), oracle.backward(expected)
    for leaf, whole in zip(leaves, exact, strict=True):
        assert oracle.error(leaf.grad, whole.grad) < (2e-6 if autocast else 2**-8)


def test_the_recipe():
    (hidden, weight), target = head(2, 6, bias=False)
    kept = sets_for(target, 21)
    stats = recipe("support", hidden=hidden, weight=weight, target=target, kept=kept, where={})
    expected = unfused("token_stats", target, [hidden, weight], support=kept, temperature=0.8)
    expected.check_result(stats["stats"])


def test_a_token_loss_with_a_frozen_input_and_a_transposed_weight(device):
    (input, weight), target = head(14, bias=False)
    padded, advantage = sets_for(target, 21), torch.randn(14)

    def policy(stats, advantage):
        return -stats.logprob.exp() * advantage - 0.1 * stats.entropy

    def formula(weight):
        stats = oracle.token_stats(
            F.linear(input.to(weight), weight), target, -100, True, False, padded
        )
        return policy(stats, advantage).where(target >= 0, 0).sum()

    leaf = weight.t().contiguous().t().to(device).requires_grad_()
    arguments = input.to(device), leaf, target.to(device), policy, advantage.to(device)
    total, _ = shardloss.linear_token_loss(*arguments, entropy=True, **ragged(padded, device))
    total.backward()
    exact = formula(wide := weight.double().requires_grad_())
    exact.backward()
    assert oracle.error(total, exact) < 2e-6 and oracle.error(leaf.grad, wide.grad) < 2e-6


def test_gradients_keep_their_bits_on_any_number_of_threads(compiled_device):
    tensors, target = head(3000 if backends.current() != "triton" else 300, hidden=24)
    padded, threads, runs = sets_for(target, 21), torch.get_num_threads(), []
    try:
        for count in (1, 4, 4):
            torch.set_num_threads(count)
            leaves = leaves_on(compiled_device, tensors)
            oracle.backward(fused("token_stats", leaves, target, support=padded))
            runs.append([leaf.grad for leaf in leaves])
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(runs[:2], runs[1:], rtol=0, atol=0)


def test_a_head_makes_no_dense_logits_and_no_rows_per_entry():
    tensors, target = head(256, hidden=128, classes=1024, bias=False)
    leaves, padded = leaves_on("cpu", tensors), torch.randint(1024, (256, 32))

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            fused("token_stats", leaves, target, support=padded).logprob.sum().backward()

    with FlopCounterMode(display=False) as flops:
        step()
    leaves[0].grad = leaves[1].grad = None
    with peak_bytes() as peak:
        step()
    beside_gradients = peak.bytes - sum(each.nbytes for each in tensors)
    assert flops.get_total_flops() == 0
    assert beside_gradients < 64 * padded.numel()  # a row per entry would take 256 or more


def test_float64(any_device):
    tensors, target = head(5, dtype=torch.float64)
    leaves, padded = leaves_on(any_device, tensors), sets_for(target, 21).to(any_device)
    stats = fused("token_stats", leaves, target, support=padded)
    dense = shardloss.token_stats(F.linear(*leaves), target.to(any_device), support=padded)
    exact = oracle.token_stats(F.linear(*leaves), target.to(any_device), support=padded)
    runs = [(each[0], torch.autograd.grad(each[0].sum(), leaves)) for each in (stats, dense, exact)]
    torch.testing.assert_close(runs[:2], runs[1:], rtol=1e-12, atol=1e-12)


def test_ragged_sets_compile():
    def both(leaves, target, sets):
        stats = shardloss.token_stats(F.linear(*leaves), target, **sets)
        return stats.logprob + fused("token_stats", leaves, target, entropy=True, **sets).entropy

    torch.compiler.reset()
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (9, 14):
        tensors, target = head(tokens)
        leaves, sets = leaves_on("cpu", tensors), ragged(sets_for(target, 21))
        results = [run(leaves, target, sets) for run in (both, compiled)]
        torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), leaves)) for y in results))


def test_a_support_that_changes_before_backward_is_noticed():
    tensors, target = head(5)
    padded = sets_for(target, 21)
    stats = fused("token_stats", leaves_on("cpu", tensors), target, support=padded)
    padded.fill_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stats.logprob.sum().backward()


@on_ranks(4, slow=[2])
def test_ragged_sets_on_shards(ranks, compiled_device):
    """The last of four shards is empty, and the others but the first have no id of the sets."""
    tensors, target = head(10, classes=9)
    padded, span = sets_for(target, 3), ranks.span(9)
    expected = unfused("token_stats", target, tensors, support=padded, **ALL)
    leaves = leaves_on(compiled_device, [tensors[0], tensors[1][span], tensors[2][span]])
    where = {"group": ranks.group, "vocab_size": 9, "chunk_size": 2}
    stats = fused("token_stats", leaves, target, **ragged(padded), **where, **ALL)
    check_all(expected, stats, leaves[:1])
    for index in (1, 2):
        whole = oracle.joined(ranks, leaves[index].grad, span, tensors[index].shape, 0)
        expected.check_gradient(whole, index)


@on_ranks(3, slow=[2])
def test_an_invariant_call_depends_on_neither_cuts_nor_order(ranks, device):
    logits, target = (each.to(device) for each in oracle.batch(8, 900, scale=8.0))
    padded = sets_for(target.cpu(), 900, most=200).to(device)
    alone = shardloss.token_stats(logits, target, support=padded.flip(1), invariant=True)
    where = {"group": ranks.group, "vocab_size": 900, **ragged(padded, device)}
    sharded = shardloss.token_stats(logits[:, ranks.span(900)], target, invariant=True, **where)
    torch.testing.assert_close(sharded, alone, rtol=0, atol=0)


@on_ranks(2)
def test_a_sampler_that_masks_whole_logits_has_the_same_bits(ranks, device):
    logits, target = oracle.batch(8, 1500, scale=8.0, ignored=0, dtype=torch.bfloat16)
    kept = torch.cat([target[:, None], logits.topk(40).indices], 1)
    masked = torch.full((8, 1500), -torch.inf).scatter(1, kept, logits.float().gather(1, kept))
    with stand_in_for_vllm() as sampler:
        recipe("vllm worker")["InvariantLogprobs"]().init_worker_extension()
    sampled = sampler.compute_token_logprobs(masked.to(device), kept[:, :3].int().to(device))
    shard, where = logits[:, ranks.span(1500)].to(device), {"group": ranks.group, "invariant": True}
    stats = shardloss.token_stats(shard, target.to(device), support=kept.to(device), **where)
    assert torch.equal(stats.logprob, sampled[:, 0])


@on_ranks(4)
def test_ragged_sets_need_a_dtensor_with_all_tokens(ranks):
    mesh, (tensors, target) = ranks.mesh(shape=(2, 2)), head(4, 3)
    padded = sets_for(target, 21)
    leaves = [spread(tensors[0], mesh, Replicate(), Shard(1))]
    leaves += [spread(each, mesh, Replicate(), Shard(0)) for each in tensors[1:]]
    leaves = [each.requires_grad_() for each in leaves]
    expected = unfused("token_stats", target, tensors, support=padded)
    check_all(expected, fused("token_stats", leaves, target, **ragged(padded)), leaves)
    logits = spread(F.linear(*tensors), mesh, Shard(0), Shard(2))
    with pytest.raises(ValueError, match="support_offsets cannot be combined with a DTensor"):
        shardloss.token_stats(logits, target, **ragged(padded))


@pytest.mark.parametrize("form, dtype", [("padded", torch.float32), ("ragged", torch.bfloat16)])
@on_ranks(3, slow=[2])
def test_data_parallel(ranks, device, form, dtype):
    tensors, target = head(17, hidden=32, dtype=dtype)
    padded, span = sets_for(target, 21), ranks.span(21)
    own = [slice(0, 5), slice(5, 17), slice(0, 0)][ranks.rank]
    exact = [each.double().requires_grad_() for each in tensors]
    expected = oracle.token_stats(F.linear(*exact), target, support=padded).logprob
    (expected.exp() * torch.arange(17)).sum().backward()

    leaves = leaves_on(device, [tensors[0][own], tensors[1][span], tensors[2][span]])
    options = {"group": ranks.group, "vocab_size": 21, "chunk_size": 4, "linear_bias": leaves[2]}
    total, stats = shardloss.linear_token_loss(
        *leaves[:2],
        target[own].to(device),
        lambda stats, factor: stats.logprob.exp() * factor,
        torch.arange(17.0, device=device)[own],
        data_parallel="sum",
        logits_dtype=torch.float32,
        **options | given(form, padded[own], device),
    )
    total.backward()
    assert oracle.error(stats.logprob, expected[own]) < 2e-6
    for leaf, whole, rows in zip(leaves, exact, (own, span, span), strict=True):
        assert oracle.error(leaf.grad, whole.grad[rows]) < max(torch.finfo(dtype).eps, 2e-6)


IDS, OFFSETS = [1, 2, 3, 4, 5, 6], [0, 2, 3, 6]
MISTAKES = {
    "large id": ([1, 2, 21, 4, 5, 6], OFFSETS, IndexError, "an id in support is out of range"),
    "negative id": ([1, 2, -1, 4, 5, 6], OFFSETS, IndexError, "an id in support is out of range"),
    "no ids": (IDS, [0, 2, 2, 6], ValueError, "an empty support"),
    "only padding": ([1, 2, -100, 4, 5, 6], OFFSETS, ValueError, "an empty support"),
    "late start": (IDS, [1, 2, 3, 6], ValueError, "support_offsets must start at 0"),
    "falling": (IDS, [0, 4, 3, 6], ValueError, "support_offsets must start at 0"),
    "wild": (IDS, [0, -(2**40), 2**40, 6], ValueError, "support_offsets must start at 0"),
    "early end": (IDS, [0, 2, 3, 5], ValueError, "support_offsets must start at 0"),
    "other ids": ([1, 2, 7, 4, 5, 6], OFFSETS, ValueError, "different ids in support"),
    "more ids": ([*IDS, 9], [0, 2, 3, 7], ValueError, "different ids in support"),
}


@on_ranks(2)
def test_a_mistake_on_one_rank_is_an_error_on_all(ranks, host_device):
    (input, weight), target = head(3, bias=False)[0], torch.tensor([0, 11, 20])
    input, weight, target = (each.to(host_device) for each in (input, weight, target))
    weight, where = weight[ranks.span(21)], {"group": ranks.group, "vocab_size": 21}
    for ids, offsets, error, text in MISTAKES.values():
        ids, offsets = map(torch.tensor, (ids, offsets) if ranks.rank else (IDS, OFFSETS))
        sets = oracle.on(host_device, {"support": ids, "support_offsets": offsets, **where})
        with faults.raises(error, text):
            shardloss.token_stats(F.linear(input, weight), target, **sets)
        with faults.raises(error, text):
            shardloss.linear_token_stats(input, weight, target, **sets)


@on_ranks(2)
def test_a_mistake_in_one_ranks_own_sets(ranks):
    (input, weight), target = head(3, bias=False)[0], torch.tensor([-100, 11, 20])
    where = {"group": ranks.group, "vocab_size": 21, "data_parallel": "mean"}
    texts = {
        "large id": "out of range.*token 1 of rank 1",
        "wild": "start at 0.* of rank 1",
    }
    for name, text in texts.items():
        ids, offsets = map(torch.tensor, MISTAKES[name][:2] if ranks.rank else (IDS, OFFSETS))
        sets = {"support": ids, "support_offsets": offsets, **where}
        with pytest.raises(MISTAKES[name][2], match=text):
            shardloss.linear_token_stats(input, weight[ranks.span(21)], target, **sets)


def test_arguments_that_cannot_be_right():
    logits, target, ids = torch.randn(3, 8), torch.tensor([0, 1, 2]), torch.tensor(IDS)
    for sets, error, text in [
        ({"support": ids}, ValueError, "Flat ids need support_offsets"),
        ({"support": logits > 0}, TypeError, "support must hold integer class indices"),
        ({"support": IDS}, TypeError, "support must be a tensor"),
        ({"support_offsets": ids}, ValueError, "support_offsets needs support"),
        ({"support": ids, "support_offsets": ids}, ValueError, "one more than the 3 tokens"),
        ({"support": ids.view(3, 2)[:, :0]}, ValueError, "an empty support"),
    ]:
        with pytest.raises(error, match=text):
            shardloss.token_stats(logits, target, **sets)


@on_ranks(2)
def test_more_ids_than_one_step_takes_over_ragged_sets(ranks, device):
    """They repeat across steps, and most lie outside their token's set."""
    call = CALLS["ids, support"]
    whole = calls.tensors_for(call, 5, classes=90)
    ids = whole["ids"]
    whole["ids"] = torch.cat([ids, torch.randint(90, (5, 70)).where(ids[:, :1] != -100, -100)], 1)

    def ragged(call, given, **where):
        kept = given["support"] != -100
        offsets = F.pad(kept.sum(1).cumsum(0), (1, 0))
        return call(given | {"support": given["support"][kept]}, support_offsets=offsets, **where)

    calls.check_sharded(ranks, call, whole, device, ragged)


@on_ranks(2)
def test_mistakes_in_ids_over_a_support(ranks, host_device):
    logits, ids = (
        torch.ones(3, 4, device=host_device),
        torch.arange(6, device=host_device).view(3, 2),
    )
    second = torch.tensor([0, 1], device=host_device)
    for error, text, given, support in [
        (IndexError, "out of range", ids + 3 * second, ids),
        (IndexError, "id in support", ids, ids + 3),
        (ValueError, "different", ids + ranks.rank * second, ids),
        (ValueError, "different ids in support", ids, ids + ranks.rank),
    ]:
        with faults.raises(error, text):
            shardloss.token_stats(logits, given, support=support, group=ranks.group)


def test_ids_over_a_support_multiply_no_dense_logits(any_device):
    call = CALLS["head, ids, support"]
    with watching.watched(classes=21) as seen:
        given = calls.placed(calls.tensors_for(call, 9), any_device)
        calls.backward(call, call(given))
    assert seen.most_rows == seen.passes == 0 and given["w"].grad.any()


@pytest.mark.parametrize("name", ["support", "ids, support"])
def test_both_passes_cap_with_the_same_tanh(compiled_device, name):
    """Another one's last bit, times the cap, would be the error of every probability."""
    call = calls.CALLS[name]
    whole = calls.tensors_for(call, 600)
    given = calls.placed(whole, compiled_device)
    calls.backward(call, call(given))
    (_, (exact,)), (_, (stock,)) = call.expected(whole).runs
    assert oracle.error(given["logits"].grad, exact) <= 1.3 * oracle.error(stock, exact)

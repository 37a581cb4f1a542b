"""Several ids per token, and the most probable classes, on one rank."""

import math

import pytest
import torch

import faults
import oracle
import shardloss
from oracle import batch, check
from shardloss._bench.memory import peak_bytes
from teachers import random_ids


@pytest.mark.parametrize(
    "width, count, dtype",
    [
        (12, 1, torch.float32),
        (12, 30, torch.bfloat16),  # many repeats
        (1099, 70, torch.float32),  # repeats in different steps of a kernel
    ],
    ids=str,
)
def test_several_ids(device, width, count, dtype):
    check_ids(width, count, dtype, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_1024_ids(compiled_device, dtype):
    check_ids(4099, 1024, dtype, compiled_device)


def check_ids(width, count, dtype, device):
    logits, ids = batch(2, 3, width, dtype=dtype)[0], random_ids(2, 3, count, classes=width - 1)
    stats, grad = check("token_stats", logits, ids, device)
    assert stats.logprob.shape == ids.shape and stats.logsumexp.shape == (2, 3)
    assert torch.equal(grad, check("token_stats", logits, ids, device)[1])
    options = {"temperature": torch.rand(2, 3) + 0.5, "valid_vocab_size": width - 1, "softcap": 9.0}
    check("token_stats", logits, ids, device, True, entropy=True, argmax=True, **options)


def test_ids_on_shifted_logits_with_another_ignore_index(device):
    logits, ids = batch(2, 4, 12)[0][:, :-1], torch.randint(12, (2, 3, 5), dtype=torch.int32)
    ids[0, 0] = 3
    expected = oracle.Expected(lambda x: oracle.token_stats(x, ids.long(), ignore_index=3), logits)
    leaf = logits.to(device).requires_grad_()
    oracle.backward(stats := shardloss.token_stats(leaf, ids.to(device), ignore_index=3))
    expected.check_result(stats)
    expected.check_gradient(leaf.grad)


def test_repeats_that_span_several_steps_of_a_kernel(device):
    ids = torch.tensor([5] * 150 + [2] * 64 + [9, -100, 0])
    ids = torch.stack([ids[torch.randperm(len(ids))] for _ in range(3)])
    check("token_stats", torch.randn(3, 12), ids, device, entropy=True)


def test_the_first_counted_id_may_come_late(device):
    logits, ids = torch.randn(3, 50), torch.full((3, 70), -100)
    ids[0, 69], ids[1, 33:35] = 7, 49
    check("token_stats", logits, ids, device, entropy=True)


def test_several_ids_of_one_token_with_its_entropy(device):
    check("token_stats", torch.randn(10), torch.tensor([1, 2]), device, entropy=True)


def test_ids_with_strided_classes_and_only_a_log_sum_exp_to_differentiate(device):
    logits, ids = torch.randn(20, 3).t(), random_ids(3, 4, classes=20)
    check("token_stats", logits, ids, device)
    leaf = logits.to(device).requires_grad_()
    oracle.backward(shardloss.token_stats(leaf, ids.to(device)).logsumexp)
    oracle.Expected(lambda x: oracle.token_stats(x, ids).logsumexp, logits).check_gradient(
        leaf.grad
    )


def test_an_ignored_ids_upstream_may_hold_anything(device):
    logits = torch.randn(2, 9, device=device, requires_grad=True)
    ids = torch.tensor([[-100, 4, 2], [-100, -100, -100]], device=device)
    shardloss.token_stats(logits, ids).logprob.backward(torch.where(ids < 0, math.nan, 1.0))
    assert logits.grad.isfinite().all() and not logits.grad[1].any()


@pytest.mark.parametrize("bad", [9, -1, 2**32 + 1])
@pytest.mark.parametrize("place", [0, 1])
def test_an_id_out_of_range(host_device, bad, place):
    ids = torch.tensor([[0, 1], [2, 3]])
    ids[1, place] = bad
    with faults.raises(IndexError, rf"target {bad} \(token 1\)", "out of range"):
        shardloss.token_stats(torch.ones(2, 9, device=host_device), ids.to(host_device))


@pytest.mark.parametrize(
    "text, ids", [("at least one id", [[], []]), ("target must have shape", [[0, 1]])]
)
def test_ids_of_a_wrong_shape(text, ids):
    with pytest.raises(ValueError, match=text):
        shardloss.token_stats(torch.ones(2, 9), torch.tensor(ids, dtype=torch.long))


def test_no_copy_of_the_shard():
    logits, ids = batch(64, 40_000, dtype=torch.bfloat16)[0], random_ids(64, 8, classes=40_000)
    with peak_bytes() as peak:
        shardloss.top_logprobs(logits.requires_grad_(), 8)
        stats = shardloss.token_stats(logits, ids, inplace_backward=True)
        torch.autograd.grad(stats.logprob.sum(), logits)
    assert peak.bytes < logits.nbytes / 4


def check_top(logits, k, device, **options):
    top = shardloss.top_logprobs(
        logits.to(device).requires_grad_(), k, **oracle.on(device, options)
    )
    exact, stock = (
        oracle.top_logprobs(logits.to(d), k, **options) for d in (torch.double, torch.float)
    )
    assert not top.logprobs.requires_grad and top.ids.dtype == torch.int64
    for three in zip(top, exact, stock, strict=True):
        oracle.assert_accurate(*three)


@pytest.mark.parametrize(
    "width, k, dtype",
    [
        (7, 7, torch.float32),
        (300, 20, torch.float16),
        (9000, 64, torch.bfloat16),  # by blocks, with a ragged end and many ties
        (9001, 5, torch.bfloat16),  # rows that are not aligned
        (4200, 70, torch.float32),  # too many for blocks, and more than one step
    ],
    ids=str,
)
def test_top(kernel_device, width, k, dtype):
    logits = batch(2, 2, width, dtype=dtype)[0]
    logits[0, 0, -1] = 30
    logits[0, 1] = logits[0, 1].sort().values - 20  # negative, and the best in a few blocks
    check_top(logits, k, kernel_device)


@pytest.mark.parametrize(
    "width, k, dtype",
    [
        (140_000, 1024, torch.bfloat16),  # many steps over the maxima, and over the blocks
        (9000, 1024, torch.bfloat16),  # the most that the kernels select
        (9000, 1025, torch.bfloat16),
        (50_257, 50, torch.float16),  # blocks of 64
        (300_001, 3, torch.float32),  # blocks of 128
    ],
    ids=str,
)
def test_top_of_wide_rows(compiled_device, width, k, dtype):
    logits = batch(4, width, dtype=dtype)[0]
    logits[1], logits[2] = logits[1].sort().values, logits[2].sort(descending=True).values
    logits[3] = (1 + torch.randint(3, (width,)) * torch.finfo(dtype).eps).to(dtype)
    check_top(logits, k, compiled_device)


def test_top_with_ties_masks_padding_and_options(kernel_device):
    logits = torch.zeros(2, 4, 2048)
    logits[0, 1, 40:] = logits[0, 2, :-12] = -math.inf
    logits[1, 0, ::3], logits[1, 1, ::2] = 1.0, -0.0
    logits[1, 2] = torch.randn(2048)
    logits[..., 2040:] = math.nan
    check_top(logits[:, :-1], 9, kernel_device, valid_vocab_size=2040)
    options = {"softcap": 5.0, "logit_scale": 2.0, "temperature": torch.rand(2, 4) + 0.5}
    check_top(logits, 9, kernel_device, valid_vocab_size=2040, **options)


def test_top_of_no_rows_one_row_and_nan(device):
    assert shardloss.top_logprobs(torch.ones(0, 2048, device=device), 3).ids.shape == (0, 3)
    check_top(torch.randn(2048), 3, device)
    logits = torch.randn(3, 2048, device=device)
    logits[0, 77], logits[1] = math.nan, -math.nan
    top = shardloss.top_logprobs(logits, 3)
    assert top.logprobs.isnan().sum(1).tolist() == [3, 3, 0]
    assert all(len(set(row) & set(range(2048))) == 3 for row in top.ids.tolist())


@pytest.mark.parametrize(
    "error, k", [(ValueError, 0), (ValueError, 9), (TypeError, 2.0), (TypeError, None)]
)
def test_a_bad_k(error, k):
    with pytest.raises(error, match=r"\bk\b"):
        shardloss.top_logprobs(torch.ones(2, 9), k, valid_vocab_size=8)

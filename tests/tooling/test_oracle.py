"""The tolerance itself: it must fail what is wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import oracle
from dtensors import spread
from oracle import Expected, batch
from ranks import on_ranks


def with_smallest_zeroed(grad, share):
    return grad.masked_fill(grad.abs() <= grad.abs().float().quantile(share), 0)


def with_one_small_element_two_steps_off(grad):
    bits = grad.clone().view(torch.int16)
    bits.view(-1)[grad.abs().flatten().argsort()[grad.numel() // 3]] += 2
    return bits.view(grad.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda grad: with_smallest_zeroed(grad, 0.73),
        lambda grad: with_smallest_zeroed(grad, 0.02),
        with_one_small_element_two_steps_off,
    ],
    ids=["most zeroed", "few zeroed", "one element"],
)
def test_a_wrong_16_bit_gradient_fails(dtype, spoil):
    logits, target = batch(3, 9001, dtype=dtype, ignored=0)
    expected = Expected(lambda x: F.cross_entropy(x, target), logits, scale=1024)
    right = expected.runs[0][1][0].to(dtype)
    expected.check_gradient(right)
    with pytest.raises(AssertionError):
        expected.check_gradient(spoil(right))


@on_ranks(4)
def test_gathering_on_the_host(ranks):
    """The way that a GPU's results are joined over gloo."""
    mesh, tensor = ranks.mesh("cpu", (2, 2)), torch.randn(5, 7)
    for placements in [(Shard(0), Shard(1)), (Shard(1), Shard(1)), (Replicate(), Shard(0))]:
        sharded = spread(tensor, mesh, *placements)
        assert torch.equal(oracle._gathered_on_the_host(sharded), tensor)
        torch.testing.assert_close(oracle._gathered_on_the_host(sharded.sum(1)), tensor.sum(1))

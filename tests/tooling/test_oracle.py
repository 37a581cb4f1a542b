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


def test_only_what_cancels_between_outputs_widens_a_bound():
    x = torch.tensor([1.0, 1.0])
    factors = torch.tensor([-1.0, 1.0])
    expected = Expected(lambda x: (x * 1000, x * 1000 * factors), x)
    first, second = oracle._upstream([x.requires_grad_(), x], 1.0)[1]
    assert expected.cancelled.tolist() == [2000 * min(first[0], second[0]), 0]


def test_pytorch_in_another_order_keeps_the_bound_of_summed_gradients():
    """The yardstick must not be one order of summation's luck."""
    for seed in range(60):
        torch.manual_seed(seed)
        (logits, target), temperature = batch(2, 40, 21), torch.rand(2, 40) + 0.5

        def function(x, target=target, temperature=temperature):
            stats = oracle.token_stats(x, target, temperature=temperature, entropy=True)
            return oracle.cross_entropy(x, target, **oracle.ALL_LOSS_OPTIONS), *stats

        reversed_target = torch.where(target < 0, target, 20 - target)
        oracle.backward(function(logits.requires_grad_().flip(-1), reversed_target))
        Expected(function, logits).check_gradient(logits.grad)


@on_ranks(4)
def test_gathering_on_the_host(ranks):
    """The way that a GPU's results are joined over gloo."""
    mesh, tensor = ranks.mesh("cpu", (2, 2)), torch.randn(5, 7)
    for placements in [(Shard(0), Shard(1)), (Shard(1), Shard(1)), (Replicate(), Shard(0))]:
        sharded = spread(tensor, mesh, *placements)
        assert torch.equal(oracle._gathered_on_the_host(sharded), tensor)
        torch.testing.assert_close(oracle._gathered_on_the_host(sharded.sum(1)), tensor.sum(1))

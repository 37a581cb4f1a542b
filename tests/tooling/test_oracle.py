"""The tolerance itself: it must fail what is wrong."""

import pytest
import torch
import torch.nn.functional as F

import calls
import oracle
import seeds
import shardloss
from oracle import Expected, batch
from teachers import random_ids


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


@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.slow)])
@calls.each_call(calls.LOGITS, lambda call: call.has_gradient)
def test_pytorch_in_another_order_keeps_the_bounds(call, count):
    """The yardstick must not be one order of summation's luck."""
    call = calls.LOGITS[call]

    def check(seed):
        whole = calls.tensors_for(call, 6, classes=99)
        if "ids" in whole:  # so many that an id's own term may cancel the others' softmax terms
            whole["ids"] = random_ids(6, 70, classes=99)
        given = calls.placed(whole, "cpu")
        flipped = {name: _with_classes_reversed(name, each) for name, each in given.items()}
        oracle.backward(result := call.formula(flipped))
        if isinstance(result, shardloss.TokenStats) and result.argmax is not None:
            result = result._replace(argmax=(98 - result.argmax).where(result.argmax >= 0, -1))
        call.check(whole, result, calls.gradients(given))

    seeds.run_each(range(count), check)


def _with_classes_reversed(name, tensor):
    if name in ("target", "ids", "support"):
        return torch.where(tensor < 0, tensor, 98 - tensor)
    return tensor if name == "temperature" else tensor.flip(-1)


@calls.each_call(when=lambda call: call.has_gradient and call.dtype == torch.float32)
def test_a_gradient_that_is_off_in_its_fifth_digit_fails(call):
    call = calls.CALLS[call]
    given = calls.placed(whole := calls.tensors_for(call, 12), "cpu")
    oracle.backward(result := call.formula(given))
    call.check(whole, result, grads := calls.gradients(given))
    grads[0].view(-1)[grads[0].abs().argmax()] *= 1 + 3e-5
    with pytest.raises(AssertionError, match="gradient 0"):
        call.check(whole, result, grads)

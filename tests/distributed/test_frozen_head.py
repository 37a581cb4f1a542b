"""A frozen head's per-token results: two products, unless more than the first has a gradient."""

from unittest import mock

import pytest
import torch
from test_data_parallel import batches_for
from torch.utils.flop_counter import FlopCounterMode

import calls
import oracle
from calls import HEADS, HIDDEN, each_call
from heads import fused, head, leaves_on, unfused
from ranks import on_ranks
from shardloss._head import step

PER_TOKEN = ["head, none", "head, stats", "head, JSD"]


def first_time():
    return mock.patch.object(step, "_recomputing_heads", set())


def _check(call, whole, given, used=1, **where):
    """Differentiate the first `used` results by the input alone, and return the operations."""

    def first(results):
        return oracle.listed(results)[:used]

    given = given | {name: given[name].detach() for name in "wb"}
    given["x"].grad = None
    with FlopCounterMode(display=False) as counter:
        oracle.backward(first(call(given, **where)), 64.0)
    exact = whole["x"].double().requires_grad_()
    oracle.backward(first(call.formula(whole | {"x": exact})), 64.0)
    bound = 4e-6 if call.dtype == torch.float32 else 2 * torch.finfo(call.dtype).eps
    assert oracle.error(given["x"].grad, exact.grad) < bound
    return counter.get_total_flops()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@each_call(PER_TOKEN)
def test_the_input_gradient(device, call, dtype):
    call = HEADS[call].in_dtype(dtype)
    whole = calls.tensors_for(call, 2, 6, padding=2)
    with first_time():
        _check(call, whole, calls.placed(calls.poisoned(whole), device), chunk_size=5)


def test_float16_keeps_the_gradient_of_small_probabilities(any_device):
    """Each lies below float16's range, but the loss scale lifts them into it."""
    tensors, target = head(4, classes=300, dtype=torch.float16)
    tensors[2][0], target[:] = 20, 0
    x, w, b = leaves_on(any_device, tensors)
    with first_time():
        stats = fused("token_stats", [x, w.detach(), b.detach()], target, temperature=0.9)
        oracle.backward(stats.logprob, 2.0**14)
    exact = tensors[0].double().requires_grad_()
    logits = torch.nn.functional.linear(exact, *(each.double() for each in tensors[1:]))
    oracle.backward(oracle.token_stats(logits, target, temperature=0.9).logprob, 2.0**14)
    assert oracle.error(x.grad, exact.grad) < 0.01


def test_a_second_backward_pass_and_a_single_token():
    tensors, target = head(bias=False)
    x, w = leaves_on("cpu", tensors)
    with first_time():
        logprob = fused("token_stats", [x, w.detach()], target := target.abs() % 21).logprob
    first, second = (torch.autograd.grad(logprob * 3, x, retain_graph=True)[0] for _ in "ab")
    torch.testing.assert_close(first, second)
    torch.testing.assert_close(first, 3 * (w[target] - (w @ x).softmax(0) @ w))


@pytest.mark.parametrize("data_parallel", [None, "mean"])
@on_ranks(2)
def test_products(ranks, any_device, data_parallel):
    """With `data_parallel`, only one rank's entropy gets a gradient."""
    call = HEADS["head, stats"]
    batches = batches_for(call, [(9,), (14,)], classes=20, ignored=[0, 0])
    whole = batches[ranks.rank if data_parallel else 0]
    given = calls.placed(whole, any_device, ranks.span(20))
    where = {"group": ranks.group, "data_parallel": data_parallel, "chunk_size": 6}
    product = 2 * (23 if data_parallel else 9) * HIDDEN * 10
    with_entropy = 1 if data_parallel and ranks.rank else 3
    with first_time():
        counts = [_check(call, whole, given, n, **where) for n in (1, with_entropy, with_entropy)]
    assert counts == [2 * product, 4 * product, 3 * product]


@pytest.mark.parametrize("reduction", ["mean", "none"])
@on_ranks(3)
def test_only_the_bias_is_trained(ranks, any_device, reduction):
    (tensors, target), span = head(12, classes=40), ranks.span(40)
    target[3] = -100
    x, w, b = leaves_on(any_device, [tensors[0], tensors[1][span], tensors[2][span]])
    options = {"reduction": reduction, "skip_ignored": True, "vocab_size": 40}
    loss = fused("cross_entropy", [x, w.detach(), b], target, group=ranks.group, **options)
    oracle.backward(loss)
    expected = unfused("cross_entropy", target, tensors, reduction=reduction)
    expected.check_gradient(x.grad, 0)
    expected.check_gradient(oracle.joined(ranks, b.grad, span, (40,), 0), 2)

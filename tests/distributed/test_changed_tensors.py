"""Tensors that change before `backward()`, and tensors that were made under `inference_mode`."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import calls
import oracle
import seeds
import shardloss
from calls import CALLS, TRAINED, each_call
from dtensors import spread
from ranks import on_ranks

each_trained_call = each_call(
    when=lambda call: call.has_gradient, quick=[*calls.FEW, "sum", "stats"]
)


def _in_context(given):
    with shardloss.loss_parallel():
        return F.cross_entropy(given["logits"], given["target"], given["weight"])


def _ways(ranks, name):
    """Each way to make the call, with a function that gives it the same new tensors each time."""
    call = CALLS[name]

    def arguments(as_dtensors):
        seeds.start()
        given = {}
        for name, tensor in calls.tensors_for(call, 6, classes=12, ignored=0).items():
            dim = calls.CLASS_DIMS.get(name)
            tensor = spread(tensor, ranks.mesh(), Replicate() if dim is None else Shard(dim))
            given[name] = tensor if as_dtensors else tensor.to_local().clone()
            given[name].requires_grad_(name in TRAINED and torch.is_grad_enabled())
        return given

    chunks = [{}, {"chunk_size": 2}] if call.head else [{}]
    for as_dtensors, options in itertools.product((False, True), chunks):
        where = {} if as_dtensors else {"group": ranks.group}
        yield partial(call, **where, **options), partial(arguments, as_dtensors)
    if name == "sum":
        yield _in_context, partial(arguments, True)


def _gradients(result, given):
    oracle.backward(result)
    return calls.gradients(given)


@each_trained_call
@on_ranks(2)
def test_a_changed_argument_gives_the_right_gradient_or_pytorchs_error(ranks, call):
    for run, arguments in _ways(ranks, call):
        expected = _gradients(run(given := arguments()), given)
        for name in given:
            result = run(given := arguments())
            with torch.no_grad():
                given[name].mul_(2)
            try:
                found = _gradients(result, given)
            except RuntimeError as error:
                assert "modified by an inplace operation" in str(error), name
            else:
                torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=name)


def _values(result):
    return [oracle.whole(each.detach()) for each in oracle.listed(result)]


@each_call(when=lambda call: not call.low_rank)  # PyTorch cannot slice its DTensor there
@on_ranks(2)
def test_under_inference_mode(ranks, call):
    for run, arguments in _ways(ranks, call):
        expected = _values(run(made_outside := arguments()))
        with torch.inference_mode():
            for given in (made_outside, arguments()):
                torch.testing.assert_close(_values(run(given)), expected)


@each_trained_call
@on_ranks(2)
def test_constants_that_were_made_under_inference_mode(ranks, call):
    """Nothing counts their changes, so those must not matter either."""
    for run, arguments in _ways(ranks, call):
        expected = _gradients(run(given := arguments()), given)
        with torch.inference_mode():
            constants = {name: each for name, each in arguments().items() if name not in TRAINED}
        result = run(given := arguments() | constants)
        with torch.inference_mode():
            for each in constants.values():
                each.mul_(2)
        torch.testing.assert_close(_gradients(result, given), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_loss_fns_rows_may_change_before_a_pass_that_recomputes(dtype):
    x, w = torch.randn(6, 8).to(dtype).requires_grad_(), torch.randn(12, 8).to(dtype)
    advantage = torch.randn(6)
    arguments = x, w, torch.arange(6), calls.policy, advantage
    total, _ = shardloss.linear_token_loss(*arguments, entropy=True)
    (first,) = torch.autograd.grad(total, x, retain_graph=True)
    advantage.zero_()
    torch.testing.assert_close(torch.autograd.grad(total, x)[0], first)
    assert first.any()

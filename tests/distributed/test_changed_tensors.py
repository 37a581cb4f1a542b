"""Tensors that change before `backward()`, and tensors that were made under `inference_mode`."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import oracle
import shardloss
from dtensors import spread
from ranks import on_ranks

CLASS_DIMS = {"logits": 1, "teacher": 1, "w": 0, "b": 0, "teacher_w": 0, "teacher_b": 0}
TRAINED = ("logits", "x", "w", "b")


def _under_context(logits, target, weight):
    with shardloss.loss_parallel():
        return F.cross_entropy(logits, target, weight)


def _loss_fn(stats, advantage):
    return stats.logprob.exp() * advantage


def _heads(**options):
    def distil(x, w, b, teacher_x, teacher_w, teacher_b, target, **where):
        biases = {"linear_bias": b, "teacher_bias": teacher_b}
        return shardloss.linear_distillation_loss(
            x, w, teacher_x, teacher_w, target, hard_weight=0.5, **biases, **options, **where
        ).loss

    def loss(x, w, b, target, weight, **where):
        return shardloss.linear_cross_entropy(
            x, w, target, linear_bias=b, weight=weight, **options, **where
        )

    return [distil, loss]


FUNCTIONS = [
    lambda logits, target, weight, **where: shardloss.cross_entropy(
        logits, target, weight=weight, **where
    ),
    lambda logits, target, temperature, **where: (
        shardloss.token_stats(logits, target, temperature=temperature, **where).logprob
    ),
    lambda logits, ids, **where: shardloss.token_stats(logits, ids, **where).logprob,
    lambda logits, teacher, target, **where: (
        shardloss.distillation_loss(logits, teacher, target, hard_weight=0.5, **where).loss
    ),
    lambda x, w, ids, temperature, **where: (
        shardloss.linear_token_stats(x, w, ids, temperature=temperature, **where).logprob
    ),
    lambda x, w, target, advantage, **where: shardloss.linear_token_loss(
        x, w, target, _loss_fn, advantage, **where
    )[0],
    *_heads(),
    *_heads(chunk_size=2),
    *_heads(reduction="none"),
]
WITHOUT_GRADIENT = [
    lambda logits, **where: shardloss.top_logprobs(logits, 3, **where).logprobs,
    lambda x, w, **where: shardloss.linear_top_logprobs(x, w, 3, **where).logprobs,
]


def _names(function):
    return function.__code__.co_varnames[: function.__code__.co_argcount]


def _arguments(ranks, function, as_dtensors):
    """The same values at each call, and the keywords that place them."""
    torch.manual_seed(0)
    shapes = {"logits": (6, 12), "teacher": (6, 12), "x": (6, 8), "w": (12, 8), "b": (12,)}
    shapes |= {"teacher_x": (6, 4), "teacher_w": (12, 4), "teacher_b": (12,), "weight": (12,)}
    shapes |= {"temperature": (6,), "advantage": (6,)}
    whole = {name: torch.rand(shape) + 0.5 for name, shape in shapes.items()}
    whole |= {"target": torch.randint(6, (6,)), "ids": torch.randint(6, (6, 3))}
    given = {}
    for name in _names(function):
        dim = CLASS_DIMS.get(name)
        tensor = spread(whole[name], ranks.mesh(), Replicate() if dim is None else Shard(dim))
        given[name] = tensor if as_dtensors else tensor.to_local().clone()
        given[name].requires_grad_(name in TRAINED and torch.is_grad_enabled())
    return given, {} if as_dtensors else {"group": ranks.group}


def _gradients(result, given):
    oracle.backward(result)
    return [oracle.whole(each.grad) for each in given.values() if each.requires_grad]


def _cases():
    return [*itertools.product(FUNCTIONS, (False, True)), (_under_context, True)]


@on_ranks(2)
def test_a_changed_argument_gives_the_right_gradient_or_pytorchs_error(ranks):
    for function, as_dtensors in _cases():
        given, where = _arguments(ranks, function, as_dtensors)
        expected = _gradients(function(**given, **where), given)
        for name in _names(function):
            given, where = _arguments(ranks, function, as_dtensors)
            result = function(**given, **where)
            with torch.no_grad():
                given[name].mul_(2)
            try:
                found = _gradients(result, given)
            except RuntimeError as error:
                assert "modified by an inplace operation" in str(error), name
            else:
                torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=name)


@on_ranks(2)
def test_every_function_under_inference_mode(ranks):
    for function, as_dtensors in [*_cases(), *itertools.product(WITHOUT_GRADIENT, (False, True))]:
        given, where = _arguments(ranks, function, as_dtensors)
        expected = oracle.whole(function(**given, **where).detach())
        with torch.inference_mode():
            made_inside, _ = _arguments(ranks, function, as_dtensors)
            for arguments in (given, made_inside):
                torch.testing.assert_close(oracle.whole(function(**arguments, **where)), expected)


@on_ranks(2)
def test_constants_that_were_made_under_inference_mode(ranks):
    """Nothing counts their changes, so those must not matter either."""
    for function, as_dtensors in _cases():
        given, where = _arguments(ranks, function, as_dtensors)
        expected = _gradients(function(**given, **where), given)
        given, _ = _arguments(ranks, function, as_dtensors)
        with torch.inference_mode():
            made, _ = _arguments(ranks, function, as_dtensors)
        constants = {name: each for name, each in made.items() if name not in TRAINED}
        result = function(**given | constants, **where)
        with torch.inference_mode():
            for each in constants.values():
                each.mul_(2)
        torch.testing.assert_close(_gradients(result, given), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_loss_fns_rows_may_change_before_a_pass_that_recomputes(dtype):
    x, w = torch.randn(6, 8).to(dtype).requires_grad_(), torch.randn(12, 8).to(dtype)
    advantage = torch.randn(6)
    total, _ = shardloss.linear_token_loss(x, w, torch.arange(6), _loss_fn, advantage)
    (first,) = torch.autograd.grad(total, x, retain_graph=True)
    advantage.zero_()
    torch.testing.assert_close(torch.autograd.grad(total, x)[0], first)
    assert first.any()

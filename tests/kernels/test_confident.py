"""Confident tokens keep their digits: relative error 1e-5 in float32, down to 1 - p = 1e-9."""

import pytest
import torch

import oracle
import shardloss
from ranks import on_ranks
from teachers import BETAS

DOUBTS = torch.tensor([1e-2, 1e-4, 2e-7, 1e-8, 1e-9], dtype=torch.float64)


def confident(width, doubts=DOUBTS):
    logits, target = torch.randn(len(doubts), width), torch.randint(width, (len(doubts),))
    return sure_of(target, logits, doubts), target


def sure_of(target, logits, doubts):
    others = logits.double().scatter(1, target[:, None], -torch.inf).logsumexp(1)
    return logits.scatter(1, target[:, None], (others + (1 / doubts - 1).log()).float()[:, None])


def assert_digits(found, exact):
    """float64 itself has some 1e-7 left at the far end."""
    assert ((found.detach().cpu() - exact).abs() <= 1e-5 * exact.abs()).all()


FUNCTIONS = {
    "loss": lambda module, *a, **where: module.cross_entropy(*a, reduction="none", **where),
    "logprob": lambda module, *a, **where: module.token_stats(*a, **where).logprob,
    "entropy": lambda module, *a, **where: module.token_stats(*a, entropy=True, **where).entropy,
}


def _check(name, width, device, span=slice(None), **where):
    logits, target = confident(width)
    exact, leaf = logits.double().requires_grad_(), logits[:, span].to(device).requires_grad_()
    expected = FUNCTIONS[name](oracle, exact, target)
    found = FUNCTIONS[name](shardloss, leaf, target.to(device), **where)
    torch.autograd.backward([expected.sum(), found.sum()])
    assert_digits(found, expected)
    assert_digits(leaf.grad, exact.grad[:, span])


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("width", [2, 300, 9001])
def test_values_and_every_gradient(kernel_device, name, width):
    _check(name, width, kernel_device)


@on_ranks(3)
def test_on_shards(ranks, device):
    for name in FUNCTIONS:
        _check(name, 40, device, ranks.span(40), group=ranks.group, vocab_size=40)


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("width", [2, 4099])
def test_a_confident_student_and_teacher(kernel_device, beta, width):
    """Their doubts differ, and so do their guesses among the other classes."""
    logits, target = confident(width)
    teacher = sure_of(target, logits + 0.2 * torch.randn_like(logits), DOUBTS * 9)
    exact, leaf = logits.double().requires_grad_(), logits.to(kernel_device).requires_grad_()
    expected = oracle.distillation_loss(exact, teacher, target, beta, reduction="none").loss
    given = teacher.to(kernel_device), target.to(kernel_device)
    found = shardloss.distillation_loss(leaf, *given, beta=beta, reduction="none").loss
    torch.autograd.backward([expected.sum(), found.sum()])
    assert_digits(found, expected)
    assert_digits(leaf.grad, exact.grad)


def test_the_first_of_several_ids(device):
    logits, target = confident(300)
    ids = torch.stack([target, (target + 1) % 300], 1)
    found = shardloss.token_stats(logits.to(device), ids.to(device)).logprob
    assert_digits(found, oracle.token_stats(logits.double(), ids).logprob)

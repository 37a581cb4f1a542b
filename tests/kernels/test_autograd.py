"""Saved tensors, results that are changed in place, and second derivatives."""

import pytest
import torch

import oracle
import shardloss
from oracle import ALL_LOSS_OPTIONS, Expected, batch


@pytest.fixture
def inputs(device):
    logits, target = batch(6, 20)
    return logits.to(device).requires_grad_(), target.to(device)


def test_two_losses_on_one_logits_tensor(inputs):
    logits, target = inputs

    def both(module, x, t):
        return module.cross_entropy(x, t) + module.cross_entropy(x, t.flip(0))

    expected = Expected(lambda x: both(oracle, x, target.cpu()), logits)
    oracle.backward(both(shardloss, logits * 1, target))
    expected.check_gradient(logits.grad)


def test_backward_twice(inputs):
    logits, target = inputs
    loss = shardloss.cross_entropy(logits, target)
    (first,) = torch.autograd.grad(loss, logits, retain_graph=True)
    assert torch.equal(first, torch.autograd.grad(loss, logits)[0])


@pytest.mark.parametrize("changed", [0, 1], ids=["logits", "target"])
def test_inputs_changed_before_backward(inputs, changed):
    tensors = [inputs[0] * 1, inputs[1]]
    loss = shardloss.cross_entropy(*tensors)
    tensors[changed].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss_may_be_changed_in_place(inputs, reduction):
    logits, target = inputs[0].view(2, 3, 20), inputs[1].view(2, 3)
    expected = Expected(
        lambda x: oracle.cross_entropy(x, target.cpu(), reduction=reduction) / 4, logits
    )
    logits.retain_grad()
    oracle.backward(shardloss.cross_entropy(logits, target, reduction=reduction).div_(4))
    expected.check_gradient(logits.grad)


def test_the_entropy_may_be_changed_in_place(inputs):
    logits, target = inputs
    expected = Expected(
        lambda x: oracle.token_stats(x, target.cpu(), entropy=True).entropy * 3, logits
    )
    oracle.backward(shardloss.token_stats(logits, target, entropy=True).entropy.mul_(3))
    expected.check_gradient(logits.grad)


def test_double_backward_is_refused(inputs):
    logits, target = inputs
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(shardloss.cross_entropy(logits, target), logits, create_graph=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(inputs, mode):
    logits, target = inputs
    with mode():
        loss = shardloss.cross_entropy(logits * 1, target, inplace_backward=True)
    assert not loss.requires_grad
    assert torch.equal(loss, shardloss.cross_entropy(logits, target))


def test_autocast_changes_nothing(inputs):
    logits, target = inputs[0].detach().bfloat16(), inputs[1]
    with torch.autocast(logits.device.type, torch.bfloat16):
        loss, _ = oracle.check("cross_entropy", logits, target, logits.device, **ALL_LOSS_OPTIONS)
    assert loss.dtype == torch.float32


def test_finite_differences():
    logits, target = batch(3, 7, dtype=torch.float64, classes=6)
    logits.requires_grad_()
    options = {"weight": torch.rand(7), "valid_vocab_size": 6, **ALL_LOSS_OPTIONS}
    assert torch.autograd.gradcheck(lambda x: shardloss.cross_entropy(x, target, **options), logits)
    stats = {"entropy": True, "softcap": 3.0, "temperature": torch.rand(3) + 0.5}
    assert torch.autograd.gradcheck(lambda x: shardloss.token_stats(x, target, **stats)[:3], logits)

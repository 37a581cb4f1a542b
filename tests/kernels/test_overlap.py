"""The digits of the acceptance and the total variation, where the overlap is tiny or nearly all."""

import math

import pytest
import torch

import oracle
import shardloss
from teachers import apart, check_overlap, pair

each_divergence = pytest.mark.parametrize("divergence", ["tv", "acceptance"])


@pytest.mark.parametrize("width", [40, 301, 4099])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_tiny_acceptance_keeps_its_digits(kernel_device, width, dtype):
    """The overlaps go from about 1e-6 to 1e-43, which float32 cannot hold."""
    tensors = apart([14, 20, 30, 60, 100], width, dtype)
    loss = check_overlap(*tensors, kernel_device, "acceptance")
    assert loss.min() > 12 and loss.max() > 95


def test_an_overlap_near_the_end_of_float64(device):
    """float32 rounds a logit of 600 by 3e-5, and so it does the exponents."""
    check_overlap(*apart([300, 600], 1099), device, "acceptance", gradient_bound=1e-4)


@pytest.mark.parametrize("width", [40, 4099])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_total_variation_near_one(kernel_device, width, dtype):
    distance = check_overlap(*apart([14, 17, 20, 30, 60], width, dtype), kernel_device, "tv")
    assert (distance <= 1).all()


@each_divergence
def test_a_confident_student_below_a_more_confident_teacher(device, divergence):
    """Nearly all of Q is below P, and the gradient is the little that is not."""
    logits = torch.randn(4, 1099)
    teacher = logits.clone()
    logits[:, 7] = 18
    teacher[:, 7] = 22
    leaf = logits.to(device, copy=True).requires_grad_()
    exact = logits.double().requires_grad_()
    options = {"divergence": divergence, "reduction": "sum"}
    shardloss.distillation_loss(leaf, teacher.to(device), **options).loss.backward()
    oracle.distillation_loss(exact, teacher, **options).loss.backward()
    assert oracle.error(leaf.grad, exact.grad) < 1e-5


@each_divergence
def test_a_tie_counts_half_on_each_side(device, divergence):
    """Classes 0 and 1 tie, and the first is the target. Both rows have the same sum."""
    logits = torch.tensor([[0, 0, 0, 0, -math.inf, 0]])
    teacher = torch.tensor([[0, 0, 0, 0, 0, -math.inf]])
    leaf = logits.to(device).requires_grad_()
    shardloss.distillation_loss(leaf, teacher.to(device), divergence=divergence).loss.backward()
    expected = torch.tensor([[-0.02] * 4 + [0, 0.08]]) / (1 if divergence == "tv" else 0.8)
    torch.testing.assert_close(leaf.grad.cpu(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min, -1e4], ids=str)
def test_no_overlap_is_infinite_and_leaves_the_other_gradients(kernel_device, mask):
    logits, teacher, _ = pair(3, 1099)
    logits[1, 500:] = teacher[1, :500] = mask
    target = torch.tensor([3, 4, 5])
    leaf = logits.to(kernel_device, copy=True).requires_grad_()
    others = teacher.to(kernel_device), target.to(kernel_device)
    options = {"divergence": "acceptance", "reduction": "none", "hard_weight": 0.5}
    loss = shardloss.distillation_loss(leaf, *others, **options).loss
    loss.sum().backward()
    assert loss[1] == math.inf and loss[::2].isfinite().all()

    exact = logits.double().requires_grad_()
    oracle.distillation_loss(exact[::2], teacher[::2], target[::2], **options).loss.sum().backward()
    (0.5 * oracle.cross_entropy(exact[1], target[1])).backward()
    assert oracle.error(leaf.grad, exact.grad) < 1e-6

    distance = shardloss.distillation_loss(leaf, *others, divergence="tv", reduction="none").loss
    assert distance[1] == 1


@each_divergence
def test_a_teachers_nan_shows_in_the_gradient(device, divergence):
    logits, teacher, _ = (each.to(device) for each in pair(3, 40))
    teacher[0, 0] = teacher[1, 9] = math.nan
    leaf = logits.requires_grad_()
    shardloss.distillation_loss(leaf, teacher, divergence=divergence).loss.backward()
    assert leaf.grad.isnan().any(1).tolist() == [True, True, False]

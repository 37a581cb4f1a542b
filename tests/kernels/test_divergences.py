"""`distillation_loss` on one rank, on every back end."""

import math

import pytest
import torch

import backends
import oracle
import shardloss
from teachers import ALL_OPTIONS, BETAS, NAMED, check_distillation, pair, picked

each_beta = pytest.mark.parametrize("beta", [*NAMED, *BETAS])


@pytest.mark.gpu_each("beta")
@each_beta
@pytest.mark.parametrize(
    "rows, width, dtype, teacher_dtype",
    [
        (37, 5, torch.float32, torch.float32),  # many rows to a program
        (9, 301, torch.float16, torch.float32),  # a few
        (5, 4099, torch.float32, torch.float32),  # rows over several programs, at any alignment
        (3, 33001, torch.bfloat16, torch.bfloat16),  # the widest launch shape
    ],
    ids=str,
)
def test_widths(kernel_device, beta, rows, width, dtype, teacher_dtype):
    tensors = pair(rows, width, dtype=dtype, teacher_dtype=teacher_dtype)
    check_distillation(*tensors, kernel_device, **picked(beta), reduction="none")


@each_beta
def test_all_options_in_place_with_other_padding(kernel_device, beta):
    logits, teacher, target = pair(2, 5, 1104, teacher_dtype=torch.bfloat16, classes=1090)
    logits[..., 1090:] = teacher[..., 1090:] = logits[target == -100] = math.nan
    teacher[target == -100] = math.nan
    options = {"valid_vocab_size": 1090, "inplace_backward": True, **ALL_OPTIONS}
    check_distillation(
        logits, teacher[..., :1096], target, kernel_device, **picked(beta), **options
    )


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_without_a_target_and_with_a_cross_entropy_at_one_temperature(device, reduction):
    logits, teacher, target = pair(20, 40)
    result, _ = check_distillation(logits, teacher, None, device, reduction=reduction)
    assert result.cross_entropy is None and not result.divergence.requires_grad
    check_distillation(logits, teacher, target, device, reduction=reduction, hard_weight=2.0)


@pytest.mark.parametrize(
    "layout",
    [lambda x: x[:, :-1], lambda x: x.transpose(0, 1), lambda x: x[..., 1:], lambda x: x[..., ::2]],
    ids=["shifted", "swapped", "offset", "class stride"],
)
def test_either_may_have_any_strides(device, layout):
    logits, teacher, _ = pair(4, 5, 48)
    logits, teacher = layout(logits), layout(teacher)
    for both in [(logits, teacher), (logits.contiguous(), teacher), (logits, teacher.contiguous())]:
        check_distillation(*both, None, device, reduction="none")


def test_peaks_that_rise_along_the_row(device):
    logits, teacher, target = pair(1, 140_001, dtype=torch.bfloat16)
    ramp = torch.linspace(0, 9, logits.shape[1]).bfloat16()
    for beta in (0.0, 1.0):
        check_distillation(logits + ramp, teacher + ramp / 2, target, device, **picked(beta))


@each_beta
@pytest.mark.parametrize("width", [40, 1099])
def test_an_equal_teacher_gives_exactly_zero(kernel_device, beta, width):
    logits, _, target = (each.to(kernel_device) for each in pair(5, width, scale=5))
    logits[:, 7::5] = -math.inf
    leaf = logits.clone().requires_grad_()
    result = shardloss.distillation_loss(leaf, logits, target, **picked(beta), temperature=0.7)
    result.loss.backward()
    assert result.loss == 0 and not leaf.grad.any()


@each_beta
def test_no_divergence_is_negative(device, beta):
    logits = torch.randn(200, 40, device=device)
    teacher = logits + 1e-6 * torch.randn_like(logits)
    divergence = shardloss.distillation_loss(
        logits, teacher, **picked(beta), reduction="none"
    ).divergence
    assert (divergence >= 0).all() and (divergence < 1e-6).all()


@each_beta
@pytest.mark.parametrize("mask", [-math.inf, -1e30, torch.finfo(torch.float32).min], ids=str)
@pytest.mark.parametrize("width", [40, 1099])
def test_masked_classes(kernel_device, beta, mask, width):
    """In both; and in the teacher alone, where the reverse KL has no finite limit."""
    logits, teacher, _ = pair(9, width)
    logits[:3, : width - 9] = teacher[:3, : width - 9] = mask
    logits[3:6, 9:] = teacher[3:6, 9:] = logits[6:, ::2] = teacher[6:, ::2] = mask
    _, grad = check_distillation(
        logits, teacher, None, kernel_device, **picked(beta), reduction="none"
    )
    assert not grad.cpu()[logits == mask].any()
    logits = torch.randn(9, width)
    if beta != 1:
        check_distillation(logits, teacher, None, kernel_device, **picked(beta), reduction="none")
    elif mask == -math.inf:
        both = logits.to(kernel_device), teacher.to(kernel_device)
        assert (shardloss.distillation_loss(*both, beta=1, reduction="none").loss == math.inf).all()
    else:
        exact = logits.double().requires_grad_()
        leaf = logits.to(kernel_device).requires_grad_()
        ours = shardloss.distillation_loss(
            leaf, teacher.to(kernel_device), beta=1, reduction="none"
        )
        theirs = oracle.distillation_loss(exact, teacher, beta=1, reduction="none")
        torch.autograd.backward([ours.loss.sum(), theirs[0].sum()])
        assert oracle.error(ours.loss, theirs[0]) < 1e-6
        assert oracle.error(leaf.grad, exact.grad) < 2e-5


@pytest.mark.parametrize("beta", [1e-6, 1 - 1e-6, 0.999])
@pytest.mark.parametrize("width", [40, 1099])
def test_a_jsd_near_either_end(device, beta, width):
    logits, teacher, _ = pair(16, width)
    leaf, exact = logits.to(device, copy=True).requires_grad_(), logits.double().requires_grad_()
    options = {"beta": beta, "reduction": "none"}
    ours = shardloss.distillation_loss(leaf, teacher.to(device), **options).loss
    logits.requires_grad_()
    theirs, stock = (oracle.distillation_loss(x, teacher, **options)[0] for x in (exact, logits))
    torch.autograd.backward([ours.sum(), theirs.sum(), stock.sum()])
    for found, right, pytorchs in [(ours, theirs, stock), (leaf.grad, exact.grad, logits.grad)]:
        assert oracle.error(found, right) <= 2 * oracle.error(pytorchs, right) + oracle.FLOOR


@pytest.mark.compiled
@pytest.mark.parametrize("device", [backends.case("triton")], indirect=True)
@pytest.mark.parametrize("beta", [0.5, 1 - 2**-10, 2**-10])
def test_a_jsd_keeps_its_digits_where_the_mixture_is_near_one_side(device, beta):
    """A logarithm with an absolute error of 2^-22 near 1 would fail this."""
    logits, teacher = torch.randn(4, 1099) * 2, torch.randn(4, 1099) * 8
    options = {"beta": beta, "reduction": "none"}
    ours = shardloss.distillation_loss(logits.to(device), teacher.to(device), **options).loss
    assert (
        oracle.error(ours, oracle.distillation_loss(logits.double(), teacher, **options)[0]) < 1e-6
    )


@pytest.mark.parametrize("beta", [*NAMED, 0.3])
def test_targets_in_a_short_last_step(device, beta):
    """The second read takes a few columns past its last whole step as part of the row's edge."""
    target = torch.tensor([0, 3, 511, 512, 543, 544, 590, 602])
    logits, teacher, _ = pair(len(target), 603)
    check_distillation(logits, teacher, target, device, **picked(beta), reduction="none")


@each_beta
def test_nan_in_either_shows(device, beta):
    logits, teacher, _ = (each.to(device) for each in pair(5, 40))
    logits[0, 0] = logits[1, 9] = teacher[2, 0] = teacher[3, 9] = math.nan
    loss = shardloss.distillation_loss(logits, teacher, **picked(beta), reduction="none").loss
    assert loss.isnan().tolist() == [True] * 4 + [False]


def test_float64_by_finite_differences():
    logits, teacher, target = pair(3, 7, dtype=torch.float64)
    for beta in (*NAMED, *BETAS):
        torch.autograd.gradcheck(
            lambda x, b=beta: (
                shardloss.distillation_loss(x, teacher, target, **picked(b), **ALL_OPTIONS).loss
            ),
            logits.requires_grad_(),
        )


def test_a_teacher_that_shares_the_students_memory_is_not_overwritten():
    base = torch.randn(6, 40)
    expected = oracle.Expected(lambda x: oracle.distillation_loss(x[1:], x[:-1].detach()), base)
    logits = base.requires_grad_() * 1
    oracle.backward(shardloss.distillation_loss(logits[1:], logits[:-1], inplace_backward=True))
    expected.check_gradient(base.grad)


def test_a_teacher_changed_before_backward_is_an_error():
    logits, teacher, _ = pair(3, 9)
    loss = shardloss.distillation_loss(logits.requires_grad_(), teacher).loss
    teacher.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "error, text, given",
    [
        (ValueError, "does not line up", {"teacher_logits": torch.ones(4, 10)}),
        (
            ValueError,
            "does not line up",
            {"teacher_logits": torch.ones(4, 7), "valid_vocab_size": 8},
        ),
        (ValueError, "teacher_logits must have", {"teacher_logits": torch.ones(5, 9)}),
        (TypeError, "teacher_logits", {"teacher_logits": None}),
        (TypeError, "teacher_logits", {"teacher_logits": torch.ones(4, 9, dtype=torch.long)}),
        (ValueError, "beta", {"beta": 1.5}),
        (TypeError, "beta", {"beta": "0"}),
        (ValueError, "leave it out", {"beta": 0.0, "divergence": "tv"}),
        (ValueError, "with divergence='acceptance'", {"beta": 0.5, "divergence": "acceptance"}),
        (ValueError, "must be 'tv', 'acceptance' or None", {"divergence": "kl"}),
        (TypeError, "temperature", {"temperature": torch.ones(4)}),
        (TypeError, "hard_weight", {"hard_weight": torch.ones(4)}),
        (ValueError, "hard_weight needs a target", {"hard_weight": 1.0}),
        (ValueError, "teacher_softcap", {"teacher_softcap": 0.0}),
        (IndexError, "target 9", {"target": torch.tensor([0, 1, 9, 2])}),
    ],
)
def test_mistakes(error, text, given):
    with pytest.raises(error, match=text):
        shardloss.distillation_loss(
            torch.ones(4, 9), **{"teacher_logits": torch.ones(4, 9), **given}
        )

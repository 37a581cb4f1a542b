"""Teachers and ids, and distillation against float64."""

import math
from functools import partial

import torch
import torch.nn.functional as F

import oracle
import shardloss
from oracle import Expected, batch

BETAS = [0.0, 1.0, 0.3]
NAMED = ["tv", "acceptance"]
ALL_OPTIONS = {
    "temperature": 2.0,
    "soft_weight": 3.0,
    "hard_weight": 0.5,
    "logit_scale": 0.7,
    "softcap": 8.0,
    "teacher_logit_scale": 1.3,
    "teacher_softcap": 12.0,
}


def picked(beta):
    """The option for one of the `BETAS` or of the `NAMED` divergences."""
    return {"divergence": beta} if beta in NAMED else {"beta": beta}


def pair(*shape, dtype=torch.float32, teacher_dtype=None, **options):
    """A student, a teacher that resembles it, and a target."""
    logits, target = batch(*shape, **options)
    teacher = logits + 1.5 * torch.randn(shape)
    return logits.to(dtype), teacher.to(teacher_dtype or dtype), target


def cancelling(logits, target, **options):
    """A gradient is the student's probability less something that may be as large."""
    names = ("logit_scale", "softcap", "valid_vocab_size", "temperature")
    z = oracle.transformed(logits.double(), **{n: options[n] for n in names if n in options})
    rows = logits[..., 0].numel() if target is None else (target != -100).sum()
    factor = (
        options.get("soft_weight", 1)
        * options.get("logit_scale", 1)
        / options.get("temperature", 1)
    )
    factor = factor / (rows if options.get("reduction", "mean") == "mean" else 1)
    return F.pad(2 * factor * z.softmax(-1).nan_to_num(), (0, logits.shape[-1] - z.shape[-1]))


def check_distillation(logits, teacher, target, device, ranks=None, span=None, **options):
    """Returns the result and this rank's gradient."""
    inplace, placing = options.pop("inplace_backward", False), {}
    leaf, own = logits.to(device), teacher.to(device)
    if ranks is not None:
        size = logits.shape[-1]
        placing = {"group": ranks.group, "vocab_size": size, "vocab_start": span and span.start}
        span = span or ranks.span(size)
        leaf, own = leaf[..., span], own[..., span]
    leaf, labels = leaf.detach().requires_grad_(), None if target is None else target.to(device)
    result = shardloss.distillation_loss(
        leaf * 1 if inplace else leaf, own, labels, inplace_backward=inplace, **placing, **options
    )
    oracle.backward(result)
    if ranks is not None:
        ranks.assert_same_bits(result.loss)
    grad = leaf.grad if ranks is None else oracle.joined(ranks, leaf.grad, span, logits.shape)
    if ranks is None or ranks.rank == 0:
        formula = partial(oracle.distillation_loss, teacher=teacher, target=target, **options)
        expected = Expected(formula, logits)
        expected.check_result(result)
        expected.check_gradient(grad, terms=cancelling(logits, target, **options))
    return result, leaf.grad


def apart(depths, width, dtype=torch.float32):
    """A student, a teacher and a target, whose overlap is about `exp(-depth)`.

    Each model favours its own half of the classes. Each depth has three rows: the target lies in
    the student's half, in the teacher's, or holds most of the overlap.
    """
    depth = torch.tensor(depths).repeat_interleave(3)[:, None]
    logits, teacher = torch.randn(2, len(depth), width)
    logits[:, width // 2 :] -= depth
    teacher[:, : width // 2] -= depth
    logits[2::3, -2] += 3 + math.log(width)
    logits[2::3] += 1
    logits[2::3, width // 2 :] -= 4
    target = torch.tensor([1, width - 1, width - 2] * len(depths))
    return logits.to(dtype), teacher.to(dtype), target


def check_overlap(logits, teacher, target, device, divergence, ranks=None, gradient_bound=1e-5):
    """Check each row on its own against float64, and return the losses."""
    exact = logits.double().requires_grad_()
    options = {"divergence": "acceptance", "reduction": "none"}
    expected = oracle.distillation_loss(exact, teacher, target, **options).loss
    if divergence == "tv":  # in this form float64 keeps the gradient's digits
        expected = 1 - (-expected).exp()
    expected.sum().backward()

    options["divergence"] = divergence
    span = slice(None)
    if ranks is not None:
        span = ranks.span(logits.shape[-1])
        options.update(group=ranks.group, vocab_size=logits.shape[-1])
    leaf = logits[:, span].to(device, copy=True).requires_grad_()
    others = teacher[:, span].to(device), target.to(device)
    loss = shardloss.distillation_loss(leaf, *others, **options).loss
    loss.sum().backward()

    torch.testing.assert_close(loss.cpu().double(), expected, rtol=1e-6, atol=0)
    right = exact.grad[:, span]
    rounding = right.abs() * torch.finfo(logits.dtype).eps / 2
    excess = ((leaf.grad.cpu() - right).abs() - rounding).clamp(min=0)
    errors = excess.norm(dim=1) / exact.grad.norm(dim=1)
    assert errors.max() < gradient_bound, errors
    return loss


def random_ids(*shape, classes):
    """With repeats, ignored ids, and a last token that has no other."""
    ids = torch.randint(classes, shape)
    ids[..., -1] = ids[..., len(ids[0]) % shape[-1]]
    ids = ids.masked_fill(torch.rand(shape) < 0.2, -100)
    ids.view(-1, shape[-1])[-1] = -100
    return ids

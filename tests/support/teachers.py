"""Teachers and ids, and distillation against float64."""

from functools import partial

import torch
import torch.nn.functional as F

import oracle
import shardloss
from oracle import Expected, batch

BETAS = [0.0, 1.0, 0.3]
ALL_OPTIONS = {
    "temperature": 2.0,
    "soft_weight": 3.0,
    "hard_weight": 0.5,
    "logit_scale": 0.7,
    "softcap": 8.0,
    "teacher_logit_scale": 1.3,
    "teacher_softcap": 12.0,
}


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


def random_ids(*shape, classes):
    """With repeats, ignored ids, and a last token that has no other."""
    ids = torch.randint(classes, shape)
    ids[..., -1] = ids[..., len(ids[0]) % shape[-1]]
    ids = ids.masked_fill(torch.rand(shape) < 0.2, -100)
    ids.view(-1, shape[-1])[-1] = -100
    return ids

"""Seeded random shapes, strides, splits, dtypes and options against float64."""

import random

import pytest
import torch

import oracle
import seeds
import shardloss
from oracle import batch, check_sharded
from ranks import on_ranks
from teachers import ALL_OPTIONS, BETAS, check_distillation, random_ids


def with_random_strides(logits, rng):
    order = rng.sample(range(logits.dim()), logits.dim())
    if rng.random() < 0.7:
        order = sorted(order)
    shape = [logits.shape[dim] for dim in order]
    margins = [rng.choice([0, 0, 1, 3]) for _ in shape]
    view = logits.new_zeros([size + margin for size, margin in zip(shape, margins, strict=True)])
    for dim, margin in enumerate(margins):
        view = view.narrow(dim, rng.randint(0, margin), shape[dim])
    return view.permute([order.index(dim) for dim in range(logits.dim())]).copy_(logits)


def random_case(seed, world):
    rng = random.Random(seed)
    size = rng.choice([rng.randint(3, 40), rng.randint(41, 900), rng.randint(901, 12000)])
    leading = [rng.randint(1, 3 if size < 900 else 2) for _ in range(rng.randint(0, 3))]
    classes = rng.choice([size, rng.randint(3, size)])
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    logits, target = batch(*leading, size, dtype=dtype, classes=classes, scale=rng.choice([0.5, 2]))
    choices = {"logit_scale": rng.uniform(0.2, 2), "softcap": rng.choice([2.0, 30.0, 500.0])}
    name = rng.choice(["cross_entropy", "token_stats"])
    if name == "cross_entropy":
        choices.update(
            weight=torch.rand(size) + 0.1,
            label_smoothing=rng.random(),
            z_loss=rng.choice([1e-4, 0.1]),
            reduction=rng.choice(["none", "sum"]),
        )
    else:
        temperature = rng.choice([rng.uniform(0.5, 2), torch.rand(leading) + 0.5])
        choices.update(entropy=True, argmax=True, temperature=temperature)
    options = {key: value for key, value in choices.items() if rng.random() < 0.5}
    cuts = [0, *sorted(rng.randint(0, size) for _ in range(world - 1)), size]
    spans = rng.sample([slice(*cuts[i : i + 2]) for i in range(world)], world)
    return (
        name,
        with_random_strides(logits, rng),
        target,
        spans,
        {"valid_vocab_size": classes, **options},
    )


@pytest.mark.parametrize("block", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@on_ranks(3, slow=[2])
def test_random_cases(ranks, kernel_device, block):
    def check(seed):
        name, logits, target, spans, options = random_case(seed, ranks.world)
        check_sharded(ranks, name, logits, target, kernel_device, spans[ranks.rank], **options)

    first = 100 * ranks.world + 6 * block
    seeds.run_each(range(first, first + 6), check)


@pytest.mark.parametrize(
    "offsets", [(900, 901, 902), pytest.param((903, 904, 905), marks=pytest.mark.slow)]
)
@on_ranks(3)
def test_random_teachers_ids_and_top_k(ranks, compiled_device, offsets):
    def check(seed):
        _, logits, target, spans, options = random_case(seed, ranks.world)
        rng, span, classes = random.Random(seed), spans[ranks.rank], options["valid_vocab_size"]
        logits, target = (
            logits[None].expand(3, *logits.shape),
            target[None].expand(3, *target.shape),
        )
        teacher = with_random_strides(2 * torch.randn(logits.shape), rng)
        soft = {name: value for name, value in ALL_OPTIONS.items() if rng.random() < 0.4}
        soft |= {"beta": BETAS[seed % 3], "reduction": "none", "valid_vocab_size": classes}
        ids, k = random_ids(*target.shape, rng.randint(1, 9), classes=classes), rng.randint(1, 3)
        placing = {"group": ranks.group, "vocab_size": logits.shape[-1], "vocab_start": span.start}
        check_distillation(logits, teacher, target, compiled_device, ranks, span, **soft)
        check_sharded(
            ranks, "token_stats", logits, ids, compiled_device, span, valid_vocab_size=classes
        )
        top = shardloss.top_logprobs(
            logits.to(compiled_device)[..., span], k, valid_vocab_size=classes, **placing
        )
        right = oracle.top_logprobs(logits, k, valid_vocab_size=classes)
        assert torch.equal(top.ids.cpu(), right.ids)

    seeds.run_each(offsets, check)

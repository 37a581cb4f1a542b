"""Distillation on ranks and from two heads, beyond what `test_calls.py` covers."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard

import faults
import oracle
import shardloss
from backends import each_compiler
from dtensors import spread
from heads import check_all, head, leaves_on
from oracle import Expected
from ranks import counted_collectives, on_ranks
from shardloss._bench.memory import peak_bytes
from shardloss._head import schedule
from teachers import ALL_OPTIONS, BETAS, NAMED, apart, check_overlap, pair, picked

each_beta = pytest.mark.parametrize("beta", [*NAMED, *BETAS])


@on_ranks(2)
def test_ranks_that_differ(ranks, host_device):
    logits, teacher, target = (each.to(host_device) for each in pair(5, 12))
    given = {"teacher_logits": teacher, "target": target, "hard_weight": 1.0, "group": ranks.group}
    for text, change in [
        ("beta", {"beta": 0.5}),
        ("temperature", {"temperature": 2.0}),
        ("soft_weight", {"soft_weight": 2.0}),
        ("hard_weight", {"hard_weight": 0.0}),
        ("teacher_logit_scale", {"teacher_logit_scale": 2.0}),
        ("different targets", {"target": None, "hard_weight": 0.0}),
        ("does not line up", {"teacher_logits": teacher[:, 1:]}),
    ]:
        shared = {"hard_weight": 0.0} if text == "different targets" else {}
        with faults.raises(ValueError, text), counted_collectives() as collectives:
            shardloss.distillation_loss(logits, **given | shared | (change if ranks.rank else {}))
        assert collectives == ["all_reduce"]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@on_ranks(4)
def test_a_plain_or_a_wider_teacher_beside_a_dtensor(ranks, reduction):
    (logits, teacher, target), grid = pair(3, 5, 13), ranks.mesh("cpu", (2, 2))
    options = {"beta": 0.3, "reduction": reduction, **ALL_OPTIONS}
    expected = Expected(lambda x: oracle.distillation_loss(x, teacher, target, **options), logits)
    for theirs in (spread(teacher, grid, Shard(0), Shard(2)), teacher):
        leaf = spread(logits, grid, Shard(0), Shard(2)).requires_grad_()
        check_all(expected, shardloss.distillation_loss(leaf, theirs, target, **options), [leaf])
    wider = spread(F.pad(teacher, (0, 3)), grid, Shard(0), Shard(2))
    expected.check_result(
        shardloss.distillation_loss(leaf, wider, target, valid_vocab_size=13, **options)
    )


def two_heads(*tokens, classes=21, dtype=torch.float32):
    tensors, target = head(*tokens, classes=classes, dtype=dtype)
    teacher = head(*tokens, hidden=24, classes=classes + 3)[0]
    teacher[0][target == -100] = teacher[1][classes:] = torch.nan
    return tensors, teacher, target


def unfused(tensors, teacher, target, **options):
    def function(*leaves):
        logits = F.linear(*leaves)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        theirs = F.linear(*(each.to(logits.dtype) for each in teacher))
        return oracle.distillation_loss(logits, theirs, target, **options)

    return Expected(function, *tensors, stock_dtype=tensors[0].dtype)


def fused(leaves, teacher, target, **options):
    teacher = [each.to(leaves[0].device) for each in teacher]
    biases = {"linear_bias": leaves[2], "teacher_bias": teacher[2]} if len(leaves) > 2 else {}
    return shardloss.linear_distillation_loss(
        *leaves[:2], *teacher[:2], target.to(leaves[0].device), **biases, **options
    )


@pytest.mark.parametrize("reduction, chunk_size", [("sum", None), ("none", 8), ("mean", 8)])
def test_a_teachers_head_with_more_padding(device, reduction, chunk_size):
    tensors, teacher, target = two_heads(3, 9)
    options = {"reduction": reduction, "valid_vocab_size": 21, "hard_weight": 0.5}
    leaves, expected = leaves_on(device, tensors), unfused(tensors, teacher, target, **options)
    theirs = leaves_on(device, teacher)
    check_all(expected, fused(leaves, theirs, target, chunk_size=chunk_size, **options), leaves)
    assert all(each.grad is None for each in theirs)


@each_beta
@pytest.mark.parametrize("reduction, chunk_size", [("mean", 8), ("sum", None), ("none", 8)])
def test_equal_heads_give_exactly_zero(any_device, beta, reduction, chunk_size):
    tensors, target = head(37, hidden=64, classes=1101)
    teacher = [tensors[0], F.pad(tensors[1], (0, 0, 0, 7)), F.pad(tensors[2], (0, 7))]
    options = {**picked(beta), "reduction": reduction, "valid_vocab_size": 1099}
    leaves = leaves_on(any_device, tensors)
    loss = fused(leaves, teacher, target, chunk_size=chunk_size, **options).loss
    loss.sum().backward()
    assert not any(each.any() for each in (loss, *(leaf.grad for leaf in leaves)))


@pytest.mark.parametrize("divergence, deepest", [("tv", 60), ("acceptance", 100)])
@on_ranks(3)
def test_a_tiny_overlap_over_shards(ranks, device, divergence, deepest):
    tensors = apart([14, 30, deepest], 1099)
    ranks.assert_same_bits(check_overlap(*tensors, device, divergence, ranks))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_tiny_acceptance_of_two_heads(any_device, reduction):
    """The hidden states are the logits themselves, so that no matmul rounds them."""
    logits, teacher, target = apart([14, 30, 100], 40)
    options = {"divergence": "acceptance", "reduction": reduction}
    exact = leaves_on("cpu", [logits.double(), torch.eye(40).double()])
    expected = oracle.distillation_loss(F.linear(*exact), teacher, target, **options).loss
    leaves = leaves_on(any_device, [logits, torch.eye(40)])
    loss = fused(leaves, [teacher, torch.eye(40)], target, chunk_size=4, **options).loss
    torch.autograd.backward([expected.sum(), loss.sum()])
    assert oracle.error(loss, expected) < 1e-6
    for ours, right in zip(leaves, exact, strict=True):
        assert oracle.error(ours.grad, right.grad) < 1e-5


@pytest.mark.parametrize("other", [None, "acceptance"])
@on_ranks(2)
def test_a_total_variation_on_one_rank_alone(ranks, host_device, other):
    logits = torch.ones(3, 4, device=host_device)
    with faults.raises(ValueError, "divergence"):
        shardloss.distillation_loss(
            logits, logits, divergence=[other, "tv"][ranks.rank], group=ranks.group
        )


@on_ranks(2)
def test_betas_that_round_alike_but_choose_other_divergences(ranks, host_device):
    logits, teacher, _ = (each.to(host_device) for each in pair(5, 12))
    for betas in [(1.0, 0.9999999999999999), (0.0, 1e-60)]:
        with faults.raises(ValueError, "beta"), counted_collectives() as collectives:
            shardloss.distillation_loss(logits, teacher, beta=betas[ranks.rank], group=ranks.group)
        assert collectives == ["all_reduce"]


@on_ranks(2)
def test_teachers_heads_that_differ(ranks):
    (tensors, target), (x, w, b) = head(12), head(12, hidden=24)[0]
    for text, own in [
        ("hidden states", [x.flip(0), w, b]),
        ("teacher", [x, w, b[1:]]),
        ("line up", [x, w[1:], b[1:]]),
    ]:
        with pytest.raises(ValueError, match=text):
            fused(
                tensors, own if ranks.rank else [x, w, b], target, group=ranks.group, chunk_size=4
            )


@pytest.mark.parametrize(
    "count", [192, *(pytest.param(n, marks=pytest.mark.slow) for n in (64, 1024))]
)
def test_memory(count):
    (x, w), target = head(count, hidden=128, classes=4000, dtype=torch.bfloat16, bias=False)
    leaves, teacher, target = leaves_on("cpu", [x, w]), [x.flip(0), w], target.abs()
    sizes = schedule._FastSizes(1 << 18, 64, 64, 1 << 18, 64, 256)
    with peak_bytes(scratch=False) as ours, mock.patch.object(schedule, "_ON_CPU", sizes):
        torch.autograd.grad(fused(leaves, teacher, target, logits_dtype=x.dtype).loss, leaves)
    with peak_bytes(scratch=False) as whole:
        out = shardloss.distillation_loss(
            F.linear(*leaves), F.linear(*teacher), target, inplace_backward=True
        )
        torch.autograd.grad(out.loss, leaves)
    assert whole.bytes < 1.1 * (2 * count * 4000 + max(2 * count * 4000, w.nbytes) + x.nbytes)
    assert ours.bytes <= min(1.05 * whole.bytes, 2 * w.nbytes + x.nbytes + 2 * 2.5 * 2 * 64 * 4000)


@each_compiler
@on_ranks(2)
def test_compiled_with_scheduled_numbers(ranks, compiler):
    tensors, target = head(9, classes=12)
    teacher, span, group = head(9, hidden=24, classes=12)[0], ranks.span(12), ranks.group
    theirs = [teacher[0], teacher[1][span], teacher[2][span]]

    def step(x, w, b, beta, weight):
        options = {"beta": beta, "hard_weight": weight, "temperature": 2.0, "group": group}
        on_logits = shardloss.distillation_loss(
            F.linear(x, w, b), F.linear(*theirs), target, **options
        )
        return *on_logits, *fused([x, w, b], theirs, target, chunk_size=4, **options)

    torch._dynamo.reset()
    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    for turn, numbers in enumerate([(0.2, 0.5), (0.3, 0.6), (0.4, 0.7), (0.9, 0.1)]):
        runs = []
        for run in (compiled, step):
            leaves = leaves_on("cpu", [tensors[0], tensors[1][span], tensors[2][span]])
            with torch._dynamo.config.patch(error_on_recompile=turn > 1):
                result = run(*leaves, *numbers)
            runs.append([result, torch.autograd.grad(result[0] + 2 * result[3], leaves)])
        torch.testing.assert_close(*runs)

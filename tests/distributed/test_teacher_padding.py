"""Sharded students and teachers whose vocabularies are padded differently."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Shard

import oracle
import shardloss
from dtensors import spread
from heads import check_all, head, leaves_on
from oracle import Expected
from ranks import on_ranks

VALID = 90


def _heads(size, teacher_size):
    (x, w, b), target = head(2, 5, classes=size)
    teacher = head(2, 5, hidden=8, classes=teacher_size)[0]
    teacher[1][VALID:] = teacher[2][VALID:] = torch.nan
    target, theirs = target.clamp(max=VALID - 1), F.linear(*teacher)[..., :VALID]

    def of_logits(logits):
        options = {"beta": 0.3, "hard_weight": 0.5}
        return oracle.distillation_loss(logits[..., :VALID], theirs, target, **options)

    return [x, w, b], teacher, target, of_logits


OPTIONS = {"beta": 0.3, "hard_weight": 0.5, "valid_vocab_size": VALID}
each_size = pytest.mark.parametrize("size, teacher_size", [(96, 128), (128, 91), (90, 400)])


@each_size
@on_ranks(2, slow=[3])
def test_plain_shards(ranks, size, teacher_size):
    tensors, teacher, target, of_logits = _heads(size, teacher_size)
    span, theirs, logits = ranks.span(size), ranks.span(teacher_size), F.linear(*tensors)
    options = {"group": ranks.group, "vocab_size": size, "teacher_vocab_size": teacher_size}
    options |= OPTIONS

    def on_logits(leaf):
        own = F.linear(*teacher)[..., theirs]
        return shardloss.distillation_loss(leaf, own, target, **options)

    def on_heads(x, w, b):
        biases = {"linear_bias": b, "teacher_bias": teacher[2][theirs]}
        return shardloss.linear_distillation_loss(
            x, w, teacher[0], teacher[1][theirs], target, chunk_size=4, **biases, **options
        )

    torch._dynamo.reset()
    for compiles in [False, True][: 1 + (size == 96)]:
        wrap = torch.compile(fullgraph=True, backend="aot_eager") if compiles else lambda f: f
        (leaf,), expected = leaves_on("cpu", [logits[..., span]]), Expected(of_logits, logits)
        oracle.backward(result := wrap(on_logits)(leaf))
        expected.check_result(result)
        grad = oracle.joined(ranks, leaf.grad, span, logits.shape)
        expected.check_gradient(grad, terms=F.pad(logits[..., :VALID].softmax(-1), (0, size - 90)))

        leaves = leaves_on("cpu", [tensors[0], tensors[1][span], tensors[2][span]])
        expected = Expected(lambda *each: of_logits(F.linear(*each)), *tensors)
        oracle.backward(result := wrap(on_heads)(*leaves))
        expected.check_result(result)
        expected.check_gradient(leaves[0].grad)
        expected.check_gradient(oracle.joined(ranks, leaves[1].grad, span, (size, 16), dim=0), 1)


@each_size
@on_ranks(2)
def test_dtensors_carry_the_size(ranks, size, teacher_size):
    (tensors, teacher, target, of_logits), mesh = _heads(size, teacher_size), ranks.mesh()
    leaves = [tensors[0].clone(), *(spread(each, mesh, Shard(0)) for each in tensors[1:])]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    weight, bias = (spread(each, mesh, Shard(0)) for each in teacher[1:])
    result = shardloss.linear_distillation_loss(
        *leaves[:2], teacher[0], weight, target, linear_bias=leaves[2], teacher_bias=bias, **OPTIONS
    )
    expected = Expected(lambda *each: of_logits(F.linear(*each)), *tensors)
    check_all(expected, result, leaves)
    logits = (spread(F.linear(*each), mesh, Shard(2)) for each in (tensors, teacher))
    expected.check_result(shardloss.distillation_loss(*logits, target, **OPTIONS))


@on_ranks(2)
def test_only_the_misaligned_classes_travel(ranks):
    """Classes 48 to 63 are rank 0's in the teacher, and rank 1's in the student."""
    options = {"group": ranks.group, "vocab_size": 96, "teacher_vocab_size": 128}
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as exchange:
        shardloss.distillation_loss(
            torch.randn(5, 48), torch.randn(5, 64), valid_vocab_size=VALID, **options
        )
    (moved,) = (call.args[0] for call in exchange.call_args_list)
    assert moved.shape == (16, 5)


@on_ranks(2)
def test_mistakes_are_errors_on_every_rank(ranks):
    given = {"teacher_logits": torch.randn(5, 64), "teacher_vocab_size": 128, "vocab_size": 96}
    given |= {"valid_vocab_size": VALID, "group": ranks.group}
    for text, shared, change in [
        ("teacher", {}, {"teacher_vocab_size": 127, "teacher_logits": torch.randn(5, 63)}),
        ("teacher", {}, {"teacher_vocab_size": None}),
        ("teacher", {}, {"teacher_logits": torch.randn(5, 63)}),
        ("dtypes", {}, {"teacher_logits": torch.randn(5, 64).bfloat16()}),
        ("teacher_vocab_size", {"teacher_vocab_size": None}, {}),
        ("valid_vocab_size", {"teacher_vocab_size": 80, "teacher_logits": torch.ones(5, 40)}, {}),
        ("valid_vocab_size", {"valid_vocab_size": None}, {}),
        ("vocab_start", {"vocab_start": 48 * ranks.rank}, {}),
    ]:
        with pytest.raises(ValueError, match=f"{text}|does not line up"):
            shardloss.distillation_loss(
                torch.randn(5, 48), **given | shared | (change if ranks.rank else {})
            )

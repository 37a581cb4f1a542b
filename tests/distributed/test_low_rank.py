"""A head's weight in two parts, which stand for their concatenation."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.utils.flop_counter import FlopCounterMode

import calls
import faults
import oracle
import shardloss
from dtensors import spread
from heads import head
from manual import recipe
from ranks import on_ranks
from shardloss._bench.memory import peak_bytes


def in_parts(leaves, rank):
    input, weight, *bias = leaves
    return [input, (weight[:, :-rank], weight[:, -rank:]), *bias]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@calls.each_call(calls.HEADS, lambda call: not call.low_rank and "logits_dtype" not in call.options)
def test_it_is_the_concatenated_weight(any_device, call, dtype):
    call = calls.HEADS[call].in_dtype(dtype)._replace(low_rank=True)
    whole = calls.tensors_for(call, 2, 6, padding=2)
    calls.check_alone(call, whole, any_device, chunk_size=4)
    calls.check_alone(call, calls.unbiased(whole), any_device)


@pytest.mark.parametrize("reduction, products", [("mean", 2), ("none", 3)])
def test_a_frozen_base_is_neither_copied_nor_differentiated(reduction, products):
    tokens, hidden, rank, classes = 64, 512, 8, 2048
    input = torch.randn(tokens, hidden + rank, requires_grad=True)
    weight = torch.randn(classes, hidden), torch.randn(classes, rank, requires_grad=True)
    target = torch.randint(classes, (tokens,))

    def step():
        shardloss.linear_cross_entropy(input, weight, target, reduction=reduction).sum().backward()

    with FlopCounterMode(display=False) as flops:
        step()
    with peak_bytes(scratch=False) as peak:
        step()
    assert flops.get_total_flops() == 2 * tokens * classes * (products * (hidden + rank) + rank)
    assert peak.bytes < weight[0].nbytes / 4


@pytest.mark.parametrize("compiled", [False, True])
def test_ignored_nans_stay_out_of_the_low_ranks_gradient(any_device, compiled):
    (input, weight), target = head(12, hidden=24, bias=False)
    input, weight, target = (each.to(any_device) for each in (input, weight, target))
    target[3] = -100
    base, low_rank = weight[:, :16], weight[:, 16:].clone().requires_grad_()
    expected = oracle.cross_entropy(F.linear(input.clone(), torch.cat([base, low_rank], 1)), target)
    input[3], function = torch.nan, shardloss.linear_cross_entropy
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    for options in ({}, {"chunk_size": 4}):
        loss = function(input, (base, low_rank), target, **options)
        grads = [torch.autograd.grad(x, low_rank, retain_graph=True) for x in (loss, expected)]
        torch.testing.assert_close(*grads)


def test_the_recipe():
    (hidden, weight), target = head(2, 6, bias=False)
    a, b = torch.randn(2, 16), torch.randn(21, 2)
    given = {"hidden": hidden, "weight": weight, "lora_a": a, "lora_b": b, "scaling": 0.5}
    expected = oracle.cross_entropy(F.linear(hidden, weight + 0.5 * b @ a), target)
    torch.testing.assert_close(recipe("low rank", target=target, **given)["loss"], expected)


def test_float32_logits_and_a_teacher():
    (input, weight, bias), target = head(12, hidden=40, dtype=torch.bfloat16)
    parts = in_parts([input * 8, weight], 8)
    logits = F.linear(input.double() * 8, weight.double(), bias.double())
    found = shardloss.linear_distillation_loss(
        *parts, *parts, target, teacher_bias=bias, logits_dtype=torch.float32
    )
    assert (
        oracle.error(found.loss, oracle.distillation_loss(logits - bias, logits, target)[0]) < 1e-5
    )


@pytest.mark.parametrize("data_parallel", [None, "sum"])
@on_ranks(2)
def test_a_whole_low_rank_beside_a_sharded_base(ranks, data_parallel):
    tensors, target = head(10, hidden=20)
    exact = [each.double().requires_grad_() for each in tensors]
    oracle.cross_entropy(F.linear(*exact), target, reduction="sum").backward()
    own = slice(ranks.rank, None, 2) if data_parallel else slice(None)
    base, bias = (spread(x, ranks.mesh(), Shard(0)) for x in (tensors[1][:, :16], tensors[2]))
    leaves = [
        x.detach().requires_grad_() for x in (tensors[0][own], base, tensors[1][:, 16:], bias)
    ]
    options = {"linear_bias": leaves[3], "reduction": "sum", "data_parallel": data_parallel}
    loss = shardloss.linear_cross_entropy(leaves[0], tuple(leaves[1:3]), target[own], **options)
    loss.backward()
    expected = exact[0].grad[own], *exact[1].grad.split(16, 1), exact[2].grad
    for leaf, grad in zip(leaves, expected, strict=True):
        assert oracle.error(oracle.whole(leaf.grad), grad) < 1e-6


@on_ranks(2)
def test_parts_that_do_not_fit_on_one_rank(ranks):
    (input, weight, bias), target = head(4, hidden=24, classes=10)
    base, low_rank = weight.split(16, 1)
    for parts, own_bias, text in [
        ((base, low_rank[1:]), bias, "the two parts of linear_weight have 10 and 9 rows"),
        ((base, low_rank[:, 1:]), bias, r"linear_weight must be \(classes, 17\)"),
        ((base, low_rank), bias[1:], "linear_bias must have one entry per row"),
        (base, low_rank, "linear_bias must have one entry per row"),
    ]:
        parts, own_bias = (parts, own_bias) if ranks.rank else ((base, low_rank), bias)
        with faults.raises(ValueError, text if ranks.rank else "does not fit"):
            shardloss.linear_cross_entropy(
                input, parts, target, linear_bias=own_bias, group=ranks.group
            )
    with pytest.raises(TypeError, match="linear_weight must be a tensor"):
        shardloss.linear_cross_entropy(input, (base, low_rank, low_rank), target)


@pytest.mark.parametrize("chunk_size", [4, None])
@calls.each_call(calls.HEADS, lambda call: call.has_gradient and not call.low_rank)
def test_a_weights_grad_dtype_keeps_its_gradient_from_being_rounded(call, chunk_size):
    call = calls.HEADS[call].in_dtype(torch.bfloat16)
    whole = calls.tensors_for(call, 2, 30)
    narrow, wide = (calls.placed(whole, "cpu") for _ in range(2))
    wide["w"].grad_dtype = torch.float32
    for given in (narrow, wide):
        oracle.backward(call(given, chunk_size=chunk_size))
    torch.testing.assert_close(wide["w"].grad.bfloat16(), narrow["w"].grad)
    assert (wide["w"].grad != wide["w"].grad.bfloat16()).float().mean() > 0.5


def test_grad_dtype_beside_a_frozen_base():
    (x, w), target = head(9, dtype=torch.bfloat16, bias=False)
    base, second = w[:, :8], w[:, 8:].clone().requires_grad_()
    second.grad_dtype = torch.float32
    shardloss.linear_cross_entropy(x, (base, second), target).backward()
    assert second.grad.dtype == torch.float32 and (second.grad != second.grad.bfloat16()).any()


def test_a_pair_past_the_class_limit_is_refused_before_it_is_copied():
    pair = [torch.zeros(1, width).expand(2**24, width).requires_grad_() for width in (8, 3)]
    with peak_bytes() as peak, pytest.raises(ValueError, match="vocab_size"):
        shardloss.linear_cross_entropy(torch.zeros(2, 11), tuple(pair), torch.zeros(2).long())
    assert peak.bytes < 2**20

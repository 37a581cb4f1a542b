"""16-bit products whose logits are never rounded: the default, except in a cross-entropy."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from test_head_costs import CLASSES, HIDDEN, scaled_down
from torch.utils._python_dispatch import TorchDispatchMode

import calls
import faults
import oracle
import shardloss
from heads import fused, head, leaves_on
from ranks import on_ranks
from shardloss._bench.memory import peak_bytes
from shardloss._head import products, schedule
from shardloss._loss import passes

WIDE = {"logits_dtype": torch.float32}
BOUND = 2e-6


def sharp_head(tokens, dtype=torch.bfloat16, classes=300):
    tensors, target = head(tokens, hidden=64, classes=classes, dtype=dtype)
    tensors[0] *= 8
    assert F.linear(*tensors).max() > 20
    return tensors, target


def exactly(name, tensors, *arguments, **options):
    leaves = [each.double().requires_grad_() for each in tensors]
    return getattr(oracle, name)(F.linear(*leaves), *arguments, **options), leaves


def check_gradients(leaves, exact, dtype, span=slice(None)):
    """Rounding the logits' gradient and then the result costs under one step of the dtype.

    Rounded logits would cost many steps.
    """
    for leaf, whole, own in zip(leaves, exact, (slice(None), span, span), strict=True):
        assert leaf.grad.dtype == leaf.dtype
        assert oracle.error(leaf.grad, whole.grad[own]) < torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("chunk_size", [None, 7])
def test_log_probabilities_are_those_of_float64(device, dtype, chunk_size):
    (tensors, target), options = sharp_head(20, dtype), {"entropy": True, "temperature": 0.7}
    leaves = leaves_on(device, tensors)
    stats = fused("token_stats", leaves, target, chunk_size=chunk_size, **options)
    expected, exact = exactly("token_stats", tensors, target, **options)
    assert oracle.error(stats.logprob, expected[0]) < BOUND
    rounded = fused("token_stats", leaves, target, logits_dtype=dtype, **options)
    assert oracle.error(rounded.logprob, expected[0]) > 1e-4
    oracle.backward(stats[:3]), oracle.backward(expected[:3])
    check_gradients(leaves, exact, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "run", ["eager", pytest.param("compiled", marks=pytest.mark.slow), "autocast"]
)
def test_a_mean_in_every_mode(any_device, dtype, run):
    modes, make_schedule = set(), schedule.make_schedule
    torch.compiler.reset()

    def loss_of(leaves, target, chunk_size):
        with torch.autocast(any_device, dtype, enabled=run == "autocast"):
            return fused("cross_entropy", leaves, target, chunk_size=chunk_size, **WIDE)

    def watched(*arguments):
        found = make_schedule(*arguments)
        modes.add((len(found.chunks) > 1, len(found.runs) > 1, found.float32_sum))
        return found

    if run == "compiled":
        loss_of = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    with mock.patch.object(schedule, "make_schedule", watched):
        for tokens, chunk_size in [(20, None), (120, 80), (700, 256), (400, 20)]:
            tensors, target = sharp_head(tokens, dtype)
            given = [each.float() for each in tensors] if run == "autocast" else tensors
            loss = loss_of(
                leaves := leaves_on(any_device, given), target.to(any_device), chunk_size
            )
            expected, exact = exactly("cross_entropy", tensors, target)
            assert oracle.error(loss, expected) < BOUND
            (loss * 300).backward(), (expected * 300).backward()
            check_gradients(leaves, exact, dtype)
    assert modes == {(False,) * 3, (True, False, False), (True, True, False), (True,) * 3}


def test_a_student_that_is_close_to_its_teacher(any_device):
    """The gradient is a small difference of probabilities, which rounded logits would swamp."""
    (teacher_x, w), _ = head(64, hidden=64, classes=2000, dtype=torch.bfloat16, bias=False)
    teacher_x *= 18 / F.linear(teacher_x, w).amax(-1, keepdim=True)
    x = (teacher_x * (1 + 0.01 * torch.randn(64, 64))).bfloat16()
    exact = x.double().requires_grad_()
    logits = (F.linear(each, w.double()) for each in (exact, teacher_x.double()))
    oracle.distillation_loss(*logits, None)[0].backward()

    def error(**options):
        student, weight, teacher = leaves_on(any_device, [x, w, teacher_x])
        shardloss.linear_distillation_loss(
            student, weight, teacher, weight, **options
        ).loss.backward()
        return oracle.error(student.grad, exact.grad)

    assert error() < 0.01 and error(logits_dtype=torch.bfloat16) > 0.2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["several ids", "KL"])
@pytest.mark.parametrize("classes", [1001, 4507])
def test_the_kernels_round_the_gradient_of_float32_logits(kernel_device, dtype, name, classes):
    whole = calls.tensors_for(call := calls.LOGITS[name], 3, classes=classes, padding=2)
    backward, narrow = passes.backward, torch.ones(3, classes + -classes % 8, dtype=dtype)
    narrow = narrow.to(kernel_device)[:, :classes]

    def also_narrow(call, kernels, logits, out, saved, upstream, notes):
        backward(call, kernels, logits, narrow, saved, upstream)
        backward(call, kernels, logits, out, saved, upstream)

    given = calls.placed(whole, kernel_device)
    for name in given.keys() & {"logits", "teacher"}:  # aligned, as a head's are
        given[name] = F.pad(given[name].detach(), (0, -classes % 8))[:, :classes]
    with mock.patch.object(passes, "backward", also_narrow):
        oracle.backward(call(given | {"logits": given["logits"].requires_grad_()}))
    assert torch.equal(narrow, given["logits"].grad.to(dtype))


def test_the_other_functions(compiled_device):
    (tensors, target), (teacher, _) = sharp_head(12), sharp_head(12, torch.float16)
    (x, w, b), (teacher_x, teacher_w, teacher_b) = (
        leaves_on(compiled_device, t) for t in (tensors, teacher)
    )
    options, ids = {"linear_bias": b, "chunk_size": 5}, torch.randint(300, (12, 3))
    teacher_logits, target = (
        F.linear(*(each.double() for each in teacher)),
        target.to(compiled_device),
    )
    found = [
        shardloss.linear_top_logprobs(x, w, 4, **options).logprobs,
        shardloss.linear_token_stats(x, w, ids.to(compiled_device), **options).logprob,
        shardloss.linear_token_loss(x, w, target, lambda stats: -stats.logprob, **options)[0],
        shardloss.linear_distillation_loss(
            x, w, teacher_x, teacher_w, beta=0.3, teacher_bias=teacher_b, **options
        ).loss,
    ]
    logits = F.linear(*(exact := [each.double().requires_grad_() for each in tensors]))
    expected = [
        oracle.top_logprobs(logits, 4)[0],
        oracle.token_stats(logits, ids)[0],
        oracle.cross_entropy(logits, target.cpu(), reduction="sum"),
        oracle.distillation_loss(logits, teacher_logits, None, beta=0.3)[0],
    ]
    for ours, theirs in zip(found, expected, strict=True):
        assert oracle.error(ours, theirs) < BOUND
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        x.grad = w.grad = b.grad = exact[0].grad = exact[1].grad = exact[2].grad = None
        ours.sum().backward(), theirs.sum().backward(retain_graph=True)
        check_gradients((x, w, b), exact, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wider_operands_are_left_as_they_are(dtype):
    tensors, target = head(9, dtype=dtype)
    assert torch.equal(*(fused("cross_entropy", tensors, target, **each) for each in ({}, WIDE)))
    with pytest.raises(ValueError, match=f"logits_dtype must be .* products, {dtype}, got"):
        fused("cross_entropy", tensors, target, logits_dtype=torch.bfloat16)


@pytest.mark.parametrize("data_parallel", [None, "mean"])
@pytest.mark.parametrize("reduction", ["sum", "none"])
@on_ranks(3)
def test_on_shards(ranks, reduction, data_parallel):
    """All ranks have the same tokens, so the mean of their gradients is each one's."""
    (tensors, target), span = sharp_head(150, classes=301), ranks.span(301)
    leaves = leaves_on("cpu", [tensors[0], tensors[1][span], tensors[2][span]])
    options = {"group": ranks.group, "vocab_size": 301, "data_parallel": data_parallel}
    with scaled_down():
        loss = fused("cross_entropy", leaves, target, reduction=reduction, **options, **WIDE)
        loss.sum().backward()
    expected, exact = exactly("cross_entropy", tensors, target, reduction=reduction)
    expected.sum().backward()
    assert oracle.error(loss, expected) < BOUND
    check_gradients(leaves, exact, torch.bfloat16, span)
    with faults.raises(ValueError, "logits_dtype"):
        fused("cross_entropy", leaves, target, **options, **(WIDE if ranks.rank else {}))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_product_has_16_bit_operands(reduction):
    (tensors, target), operands = head(50, dtype=torch.bfloat16, bias=False), set()
    multiply = products.multiply_into

    def watched(out, a, b, accumulate):
        operands.update({a.dtype, b.dtype})
        multiply(out, a, b, accumulate)

    with mock.patch.object(products, "multiply_into", watched):
        leaves = leaves_on("cpu", tensors)
        loss = fused("cross_entropy", leaves, target, chunk_size=16, reduction=reduction, **WIDE)
        loss.sum().backward()
    assert operands == {torch.bfloat16}


@pytest.mark.gpu
def test_a_gpu_gets_one_product_of_16_bit_operands():
    seen = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append((op, [each.dtype for each in args[:2] if torch.is_tensor(each)]))
            return op(*args, **kwargs)

    input, weight = (torch.ones(n, 64, dtype=torch.bfloat16, device="cuda") for n in (9, 4096))
    out = torch.empty(9, 4096, device="cuda")
    with Products():
        products.project(out, input, weight, None)
    assert (out == 64).all()
    assert seen[1:] == [(torch.ops.aten.mm.dtype_out, [torch.bfloat16] * 2)]


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "counts", [(160,), pytest.param((64, 128, 256, 512), marks=pytest.mark.slow)]
)
def test_memory_grows_by_less_than_a_chunk(reduction, counts):
    for tokens in counts:
        tensors, target = head(tokens, hidden=HIDDEN, classes=CLASSES, dtype=torch.bfloat16)
        leaves, peaks = leaves_on("cpu", tensors), []
        for options in ({}, WIDE):
            with scaled_down(), peak_bytes(scratch=False) as peak:
                loss = fused("cross_entropy", leaves, target.abs(), reduction=reduction, **options)
                torch.autograd.grad(loss.sum(), leaves)
            peaks.append(peak.bytes)
        # One chunk of 16-bit logits, and the few rows that a CPU widens at a time.
        assert peaks[1] - peaks[0] <= 2 * 128 * CLASSES + tensors[1].nbytes / 4, tokens

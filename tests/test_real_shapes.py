"""Each kind of head at a Llama 3 8B's shape, against PyTorch in float32, a chunk at a time.

Only such a shape meets the library's large matmuls and the default schedule. The emulator would
take hours for it, so there the tests take a small one.
"""

from unittest import mock

import pytest
import torch

import backends
import calls
import oracle
from calls import HEADS, each_call
from ranks import on_ranks
from shardloss._head import fp8
from shardloss._head.step import lack_of_fp8

pytestmark = pytest.mark.gpu
TOKENS, HIDDEN, VOCAB = (8192, 4096, 128256) if backends.CARD else (40, 64, 4099)
CHUNK, OPTIONS = (256, {}) if backends.CARD else (24, {"chunk_size": 16})
PER_TOKEN = ("x", "teacher_x", "target", "ids", "support", "temperature", "advantage")
# Float32 sums of 4096 terms differ by this much between tensor cores and the yardstick's.
RESULT_FLOOR = 5e-5


@pytest.fixture(autouse=True)
def _memory_returned():
    yield
    torch.cuda.empty_cache()  # other processes share the GPU


def tensors_for(call, seed=0):
    """Logits of about 2, and ids that follow Zipf's law. A quarter of the tokens are ignored."""
    torch.manual_seed(seed)
    ids = (VOCAB ** torch.rand(TOKENS, 4)).long() - 1
    ids[torch.rand(TOKENS) < 0.25] = -100
    everything = {
        "target": ids[:, 0].contiguous(),
        "ids": ids,
        "support": calls.sets_for(ids[:, 0], VOCAB, most=16),
        "weight": torch.rand(VOCAB) + 0.5,
        "temperature": torch.rand(TOKENS) + 0.5,
        "advantage": torch.randn(TOKENS),
    }
    shapes = {"x": (TOKENS, HIDDEN), "w": (VOCAB, HIDDEN), "b": (VOCAB,)}
    given = {}
    for name in call.names():
        if name in everything:
            given[name] = everything[name].cuda()
        else:
            shape = shapes[name.removeprefix("teacher_")]
            given[name] = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
            given[name] *= 2 / HIDDEN**0.5 if name.endswith("w") else 1
    return given


def upstream_for(output):
    generator = torch.Generator().manual_seed(1)
    return (torch.randint(4, 17, output.shape, generator=generator) / 7).to(output)


def in_chunks(call, given, upstream, trained, dtype):
    """PyTorch's results and gradients from inputs of this dtype. The chunks add up in float32."""
    given = {
        name: tensor.detach().to(dtype) if tensor.dtype == torch.bfloat16 else tensor
        for name, tensor in given.items()
    }
    given = dict.fromkeys(["b", "teacher_b"], given["w"].new_zeros(VOCAB)) | given
    is_mean = call.function != "token_loss" and call.options.get("reduction", "mean") == "mean"
    grads = {name: torch.zeros_like(given[name], dtype=torch.float32) for name in trained}
    results = []
    for start in range(0, TOKENS, CHUNK):
        rows = slice(start, start + CHUNK)
        chunk = {name: t[rows] if name in PER_TOKEN else t for name, t in given.items()}
        leaves = [chunk[name].requires_grad_() for name in trained]
        share = calls.counted(chunk).sum() / calls.counted(given).sum() if is_mean else 1
        outputs = [y if y.dim() else y * share for y in oracle.listed(call.formula(chunk))]
        results.append([y.detach() for y in outputs])
        if trained:
            terms = [(y, upstream[i]) for i, y in enumerate(outputs) if y.requires_grad]
            total = sum((y * (grad[rows] if y.dim() else grad)).sum() for y, grad in terms)
            for name, grad in zip(trained, torch.autograd.grad(total, leaves), strict=True):
                grads[name][rows if name == "x" else ...] += grad
    parts = zip(*results, strict=True)
    return [torch.cat(part) if part[0].dim() else sum(part) for part in parts], grads


def error(found, exact):
    return ((found.detach().float() - exact).norm() / exact.norm()).item()


def check(
    call, whole, trained=("x", "w", "b"), span=slice(None), run=calls.Call.__call__, **options
):
    """Results and gradients may be twice as far from float32 as PyTorch's in bfloat16 are."""
    trained = [name for name in trained if name in whole and call.has_gradient]
    given = {name: t[span] if name in calls.CLASS_DIMS else t for name, t in whole.items()}
    given |= {name: given[name].detach().requires_grad_() for name in trained}
    outputs = oracle.listed(run(call, given, **OPTIONS | options))
    upstream = list(map(upstream_for, outputs))
    if trained:
        sum((y * grad).sum() for y, grad in zip(outputs, upstream, strict=True)).backward()
    exact, exact_grads = in_chunks(call, whole, upstream, trained, torch.float32)
    stock, stock_grads = in_chunks(call, whole, upstream, trained, torch.bfloat16)

    for index, (ours, right, theirs) in enumerate(zip(outputs, exact, stock, strict=True)):
        if right.is_floating_point():
            assert error(ours, right) <= 2 * error(theirs, right) + RESULT_FLOOR, f"result {index}"
        else:  # a logit's last bits decide between two classes that nearly tie
            assert (ours != right).float().mean() <= 1e-3, f"result {index}"
    # They also decide on which side of the overlap a class lies where both probabilities agree.
    flipped_signs = 1e-2 * ("divergence" in call.options)
    for name in trained:
        rows = span if name in calls.CLASS_DIMS else slice(None)
        right, theirs = exact_grads[name][rows], stock_grads[name][rows]
        bound = 2 * error(theirs.bfloat16(), right) + flipped_signs
        assert error(given[name].grad, right) <= bound, f"gradient of {name}"


@each_call(HEADS, quick=["head, mean", "head, KL"])
def test_a_trained_head(call):
    check(HEADS[call], tensors_for(HEADS[call]))


@each_call(["head, mean", "head, stats", "head, token loss", "head, KL"], quick=["head, stats"])
def test_a_frozen_head(call):
    check(HEADS[call], calls.unbiased(tensors_for(HEADS[call])), trained=["x"])


@pytest.mark.parametrize("trained", [["x", "w"], ["x"]], ids=["trained", "frozen"])
def test_fp8_backward(trained):
    whole = calls.unbiased(tensors_for(HEADS["head, mean"]))
    if lack := lack_of_fp8(whole["w"], torch.bfloat16):
        pytest.skip(lack)
    # At the emulator's small shape FP8 would not pay.
    pays = fp8.pays if backends.CARD else lambda step, runs: True
    with mock.patch.object(fp8, "pays", pays), mock.patch.object(fp8, "tiles", wraps=fp8.tiles):
        check(HEADS["head, mean"], whole, trained, fp8_backward=True)
        assert fp8.tiles.called


@pytest.mark.slow
def test_skipping_ignored_tokens():
    check(HEADS["head, mean"], calls.unbiased(tensors_for(HEADS["head, mean"])), skip_ignored=True)


@pytest.mark.slow
def test_a_float32_weight_under_autocast():
    def under_autocast(call, given, **options):
        given["w"] = given["w"].detach().float().requires_grad_()
        with torch.autocast("cuda", torch.bfloat16):
            return call(given, **options)

    check(HEADS["head, mean"], calls.unbiased(tensors_for(HEADS["head, mean"])), run=under_autocast)


def on_own_tokens(call, given, **options):
    """Each rank takes every other token. Their losses and input gradients add up to the whole's."""

    def summed(tensor):
        total = tensor.detach().clone()
        torch.distributed.all_reduce(total, group=options["group"])
        return total

    rows = slice(options["group"].rank(), None, 2)
    given["x"].register_hook(summed)
    loss = call({n: t[rows] if n in PER_TOKEN else t for n, t in given.items()}, **options)
    return loss - loss.detach() + summed(loss)


@pytest.mark.slow
@pytest.mark.parametrize("data_parallel", [False, True])
@on_ranks(2)
def test_a_sharded_head(ranks, data_parallel):
    call = HEADS["head, sum" if data_parallel else "head, mean"]
    options = {"run": on_own_tokens, "data_parallel": "sum"} if data_parallel else {}
    placing = {"span": ranks.span(VOCAB), "group": ranks.group, "vocab_size": VOCAB}
    check(call, calls.unbiased(tensors_for(call)), **placing, **options)
    torch.cuda.empty_cache()


def test_a_wrong_gradient_would_show():
    def slightly_off(call, given, **options):
        given["w"].register_hook(lambda grad: grad * 1.03)
        return call(given, **options)

    with pytest.raises(AssertionError, match="gradient of w"):
        check(HEADS["head, mean"], tensors_for(HEADS["head, mean"]), run=slightly_off)

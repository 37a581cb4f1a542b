"""`fp8_backward`: its gradients against float64, with PyTorch's in bfloat16 as the yardstick."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import backends
import breadth
import calls
import oracle
import shardloss
from calls import Call
from heads import in_blocks_of
from manual import ROOT
from ranks import counted_collectives, on_ranks
from shardloss._bench.memory import peak_bytes, wait_for_autograd
from shardloss._head import fp8
from watching import counted_fp8_matmuls, in_fp8

MEAN = Call("cross_entropy", "target", {}, head=True, dtype=torch.bfloat16)
OPTIONS = {"label_smoothing": 0.1, "z_loss": 1e-3, "logit_scale": 1.2, "softcap": 30.0}
CALLS = {
    "mean": MEAN,
    "none": MEAN._replace(options={"reduction": "none", "label_smoothing": 0.2}),
    "low rank": MEAN._replace(low_rank=True),
    "float16": MEAN.in_dtype(torch.float16),
    "float32": MEAN.in_dtype(torch.float32),
    "sum": MEAN._replace(reads="target weight", options={"reduction": "sum", **OPTIONS}),
}
TRAINED, UNTRAINED = 1.25, 2  # times PyTorch's error


def model(call=MEAN, tokens=200, hidden=48, classes=700, spread=4.0, padding=0, ignored=0.1):
    """A head whose logits have this `spread`, with targets that are drawn from its softmax."""
    x = torch.randn(tokens, hidden) + 0.5
    w = (torch.randn(classes, hidden) + 0.3) * spread / hidden**0.5
    b = torch.randn(classes) * spread / 4
    valid = classes - padding
    target = F.linear(x, w, b)[:, :valid].softmax(1).multinomial(1)[:, 0]
    whole = {name: tensor.to(call.dtype) for name, tensor in zip("xwb", (x, w, b), strict=True)}
    whole["target"] = target.masked_fill(torch.rand(tokens) < ignored, -100)
    if "weight" in call.reads:
        whole["weight"] = torch.rand(classes) + 0.5
    return whole | {"valid_vocab_size": valid} if padding else whole


def _differentiate(call, whole, dtype, upstream):
    leaves = {n: whole[n].to(dtype, copy=True).requires_grad_() for n in "xwb" if n in whole}
    loss = call.formula(whole | leaves)
    return torch.autograd.grad((loss * upstream).sum(), list(leaves.values()))


def check(call, whole, grads, upstream=1.0, factor=TRAINED, which=slice(None)):
    exact = _differentiate(call, whole, torch.float64, upstream)[which]
    stock = _differentiate(call, whole, torch.bfloat16, upstream)[which]
    for name, ours, theirs, right in zip("xwb"[which], grads, stock, exact, strict=False):
        errors = oracle.error(ours, right), oracle.error(theirs, right)
        assert errors[0] <= factor * errors[1], (name, errors)
    return exact


def check_rows(ours, exact):
    """No class has lost its gradient, and 99 in 100 are within a quarter."""
    errors = (ours.cpu().double() - exact).norm(dim=1) / exact.norm(dim=1)
    assert ours.any(1).all()
    assert errors.quantile(0.99) <= 0.25, errors.quantile(0.99)


def step(call, whole, device, upstream=1.0, span=slice(None), run=Call.__call__, **options):
    given = calls.placed(calls.poisoned(whole), device, span)
    loss = run(call, given, fp8_backward=True, **options)
    (loss * torch.as_tensor(upstream, device=device)).sum().backward()
    return loss, given


def gradients(*arguments, **options):
    with in_fp8():
        return calls.gradients(step(*arguments, **options)[1])


@pytest.mark.gpu_each("name")
@pytest.mark.parametrize("name", CALLS)
def test_each_kind_of_call(any_device, name):
    """In chunks that start inside the kernels' tiles. The loss has the bits that it has without."""
    call = CALLS[name]
    whole = model(call, hidden=40, classes=707, padding=6)
    upstream = torch.randn(200) if name == "none" else 1.0
    with in_fp8():
        loss, given = step(call, whole, any_device, upstream, chunk_size=72)
    check(call, whole, calls.gradients(given), upstream)
    assert torch.equal(loss, call(given, chunk_size=72))


@pytest.mark.parametrize("spread", [0.0, 0.01, 0.05, 0.15, 0.3, 1.0])
def test_uniform_and_untrained_heads(any_device, spread):
    """Entries that are all alike would be rounded the same way, and the states' mean shows it."""
    whole = calls.unbiased(model(classes=4000, spread=spread))
    whole["x"][:, :8] = 0  # channels that give even a uniform head's input a gradient
    whole["w"][:, :8] += torch.randn(4000, 8) + 1
    grads = gradients(MEAN, whole, any_device)
    exact = check(MEAN, whole, grads, factor=UNTRAINED)
    check_rows(grads[1], exact[1])


def test_a_head_that_starts_at_zero(any_device):
    whole = calls.unbiased(model(spread=0.0))
    of_input, of_weight = gradients(MEAN, whole, any_device)
    check(MEAN, whole, [of_weight], factor=UNTRAINED, which=slice(1, 2))
    assert not of_input.any()


def test_a_channel_that_is_the_same_for_all_classes(any_device):
    """Its gradient cancels. An error that all tokens share would add up in the layers before."""
    whole = calls.unbiased(model(tokens=400, classes=2000, spread=2.5))
    whole["w"][:, 0] = 0.83
    of_input, _ = gradients(MEAN, whole, any_device)
    assert of_input[:, 0].float().sum().abs() < 3e-4  # of terms that add up to 0.83 in size


def _confident(whole):
    picked = whole["w"][whole["target"].clamp(min=0)]
    boost = torch.rand(len(picked), 1) * 40 / picked.float().square().sum(1, keepdim=True)
    whole["x"] += (boost * picked).bfloat16()


def _with_outliers(whole):
    whole["x"][:, :2] = whole["x"][:, :2] * 20 + 300
    whole["w"][:, :2] /= 300


@pytest.mark.parametrize("upstream", [1e-20, 0.37, 1e20])
@pytest.mark.parametrize("change", [_confident, _with_outliers])
def test_hard_states_and_upstream_gradients(any_device, change, upstream):
    for call in (MEAN, MEAN._replace(options={"reduction": "none"})):
        change(whole := calls.unbiased(model(tokens=400, classes=2000, spread=3.0)))
        grads = gradients(call, whole, any_device, upstream)
        exact = check(call, whole, grads, upstream)
        check_rows(grads[1] / upstream, exact[1] / upstream)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_several_runs(any_device, reduction):
    call = MEAN._replace(options={"reduction": reduction})
    whole = model(call, tokens=500, hidden=32, classes=300)
    with in_fp8(longest_run=100) as matmul, in_blocks_of(128), mock.patch.object(fp8, "_BLOCK", 32):
        _, given = step(call, whole, any_device, 0.37, chunk_size=64)
    check(call, whole, calls.gradients(given), 0.37)
    assert matmul.call_count > 30


@pytest.mark.parametrize("trained", ["x", "w", "b"])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.gpu_each("trained")
def test_what_is_frozen_gets_no_matmul(any_device, reduction, trained):
    call = MEAN._replace(options={"reduction": reduction})
    whole = model(call)
    given = calls.placed(whole, any_device, trains=False)
    given[trained].requires_grad_()
    upstream = torch.randn(200) if reduction == "none" else torch.tensor(3.0)
    with in_fp8() as matmul:
        call(given, fp8_backward=True).backward(upstream.to(any_device))
    index = "xwb".index(trained)
    check(call, whole, [given[trained].grad], upstream, which=slice(index, index + 1))
    assert matmul.call_count == 1


@pytest.mark.parametrize("tokens, hidden, classes", [(1, 1, 2), (3, 17, 5), (130, 8, 9)])
def test_a_few_classes(any_device, tokens, hidden, classes):
    whole = model(tokens=tokens, hidden=hidden, classes=classes, spread=1.0, ignored=0)
    exact = _differentiate(MEAN, whole, torch.float64, 1.0)
    grads = gradients(MEAN, whole, any_device, logits_dtype=torch.float32)
    for grad, right in zip(grads, exact, strict=True):
        assert oracle.error(grad, right) < 2**-7  # too few numbers for PyTorch's to be a yardstick


@pytest.mark.parametrize("tokens", [0, 5])
def test_no_counted_token(any_device, tokens):
    whole = calls.tensors_for(MEAN, tokens, ignored=1)
    with mock.patch.object(fp8, "pays", lambda step, runs: True):
        _, given = step(MEAN, whole, any_device, torch.inf)
    assert not any(grad.any() for grad in calls.gradients(given))


def test_masked_classes_and_overflow(any_device):
    whole = model()
    is_target = torch.isin(torch.arange(700), whole["target"])
    whole["b"][~is_target & (torch.rand(700) < 0.9)] = -torch.inf
    check(MEAN, whole, gradients(MEAN, whole, any_device))
    # A gradient scaler must see that a step has overflowed.
    grads = gradients(CALLS["float16"], model(CALLS["float16"]), any_device, 1e9)
    assert not any(grad.isfinite().all() for grad in grads)
    whole["x"][whole["target"].argmax(), 0] = torch.nan
    assert all(grad.isnan().any() for grad in gradients(MEAN, whole, any_device))


def _compiled(call, given, **options):
    return torch.compile(call.__call__, backend="aot_eager", fullgraph=True)(given, **options)


def _checkpointed(call, given, **options):
    return checkpoint(call, given, use_reentrant=False, **options)


def _in_autocast(call, given, **options):
    with torch.autocast(given["x"].device.type, torch.bfloat16):
        return call(given, skip_ignored=True, **options)


def _with_float32_logits(call, given, **options):
    return call(given, logits_dtype=torch.float32, **options)


@pytest.mark.gpu_each("run")
@pytest.mark.parametrize("run", [_compiled, _checkpointed, _in_autocast, _with_float32_logits])
def test_ways_to_call_it(any_device, run):
    whole = model()
    if run is _in_autocast:
        whole = whole | {name: whole[name].float() for name in "xwb"}
    first, second = (gradients(MEAN, whole, any_device, 0.37, run=run) for _ in range(2))
    check(MEAN, whole, first, 0.37)
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu_each("name")
@pytest.mark.parametrize("name", ["none", "sum"])
@on_ranks(2, slow=[3])
def test_on_shards(ranks, any_device, name):
    """With the collectives of a step without it."""
    call = CALLS[name]
    whole = model(call, classes=701, padding=3)
    span = ranks.span(701)
    options = {"group": ranks.group, "vocab_size": 701, "chunk_size": 128}
    with counted_collectives() as without:
        call(calls.placed(whole, any_device, span), **options).sum().backward()
    with in_fp8(), counted_collectives() as collectives:
        _, given = step(call, whole, any_device, span=span, **options)
    check(call, whole, calls.gradients(given, ranks, span, whole))
    assert collectives == without


@pytest.mark.parametrize("longest_run", [None, 64])
@on_ranks(2)
def test_data_parallel(ranks, any_device, longest_run):
    call = MEAN._replace(options={"reduction": "sum"})
    whole = model(call, tokens=300)
    tokens = [slice(0, 90), slice(90, 300)][ranks.rank]
    span = ranks.span(700)
    local = whole | {name: whole[name][tokens] for name in ("x", "target")}
    options = {"group": ranks.group, "data_parallel": "sum", "chunk_size": 100}
    with in_fp8(longest_run):
        _, given = step(call, local, any_device, span=span, **options)
    grads = [torch.cat(ranks.gather(given[name].grad.cpu())) for name in "xwb"]
    check(call, whole, grads)


def test_float64_is_refused():
    call = MEAN.in_dtype(torch.float64)
    with pytest.raises(ValueError, match=r"fp8_backward=True takes .* got float64"):
        call(model(call), fp8_backward=True)


@pytest.mark.gpu
def test_a_gpu_without_fp8_is_refused():
    with (
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: (8, 0)),
        pytest.raises(ValueError, match=r"needs an NVIDIA GPU with FP8, from .* 8\.9 on"),
    ):
        MEAN(calls.placed(model(), "cuda"), fp8_backward=True)


@pytest.mark.gpu
def test_a_graph_without_a_wait():
    given = calls.placed(model(), "cuda")

    def differentiate():
        return torch.autograd.grad(MEAN(given, fp8_backward=True), calls.leaves(given))

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with in_fp8(), torch.cuda.stream(stream):
        differentiate()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            replayed = differentiate()
        given["x"].detach().mul_(-0.7)
        graph.replay()
        with backends.counted_waits() as waits:
            eager = differentiate()
        assert not waits and all(map(torch.equal, replayed, eager))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens, classes, pays", [(8192, 128256, True), (256, 4000, False)])
def test_it_is_used_where_it_pays(tokens, classes, pays):
    with (
        backends.without_arithmetic(),
        counted_fp8_matmuls() as matmul,
    ):
        x, w = (
            torch.zeros(n, 4096, dtype=torch.bfloat16, device="cuda") for n in (tokens, classes)
        )
        target = torch.randint(classes, (tokens,), device="cuda")
        shardloss.linear_cross_entropy(x.requires_grad_(), w, target, fp8_backward=True).backward()
    assert matmul.called == pays


@pytest.mark.gpu
@breadth.cases("tokens, hidden", [(8192, 4096)], [(2048, 4096), (16384, 1024), (40000, 2048)])
def test_the_peak(tokens, hidden):
    wait_for_autograd("cuda")
    torch.cuda.empty_cache()
    like = {"dtype": torch.bfloat16, "device": "cuda", "requires_grad": True}
    with backends.without_arithmetic():
        x, w = (torch.zeros(rows, hidden, **like) for rows in (tokens, 128256))
        target = torch.randint(len(w), (tokens,), device="cuda")
        with peak_bytes("cuda", scratch=False) as peak:
            shardloss.linear_cross_entropy(x, w, target, fp8_backward=True).backward()
    row = 2 * len(w)
    room = max(256 << 20, 1024 * row, min(tokens * row / 6, w.nbytes + 2048 * row))
    assert peak.bytes <= 1.05 * (x.nbytes + 1.5 * w.nbytes + 4 * room)


@pytest.mark.slow
@pytest.mark.trainers
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_real_models_hidden_states(any_device, name):
    transformers = pytest.importorskip("transformers")
    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = (ROOT / "docs/head.md").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    with torch.no_grad():
        x = network.base_model(ids[:1024].view(4, -1)).last_hidden_state.flatten(0, 1)
    w = network.lm_head.weight.detach()
    whole = {"x": x.bfloat16(), "w": w.bfloat16(), "target": ids[1:1025]}
    grads = gradients(MEAN, whole, any_device)
    check_rows(grads[1], check(MEAN, whole, grads)[1])

"""A bfloat16 head's roundings, beside PyTorch's, which rounds each product once."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import breadth
import oracle
import shardloss
from heads import fused, in_blocks_of, leaves_on
from manual import ROOT
from shardloss._head import products, schedule

TOKENS = 1664  # six and a half of the shortest runs, which are the most that are ever rounded


def errors(x, w, target, upstream, device, **options):
    """Return our errors and PyTorch's: of both gradients, and of the rows of no token's target."""
    logits_dtype = options.get("logits_dtype", x.dtype)

    def stock(x, w):
        # Float32 matmuls of rounded operands are a GPU's, and far faster here than 16-bit ones.
        logits = F.linear(x.float(), w.float())
        rounded = logits.bfloat16().float()
        exact = logits.detach() + (rounded - rounded.detach())
        return F.cross_entropy(exact if logits_dtype == torch.float32 else rounded, target)

    def gradients(loss, leaves):
        of_input, of_weight = torch.autograd.grad(loss(*leaves) * upstream, leaves)
        return of_input, of_weight, of_weight[~torch.isin(torch.arange(len(w)), target)]

    exact = gradients(
        lambda x, w: F.cross_entropy(F.linear(x, w), target),
        leaves_on("cpu", [x.double(), w.double()]),
    )
    ours = gradients(
        lambda x, w: shardloss.linear_cross_entropy(x, w, target.to(device), **options),
        leaves_on(device, [x, w]),
    )
    assert ours[2].any(1).all()  # no rare class has lost its gradient
    theirs = gradients(stock, leaves_on("cpu", [x, w]))
    return [list(map(oracle.error, found, exact)) for found in (ours, theirs)]


def check(x, w, target, upstream, device, **options):
    """Given 1, we round the logits' gradient as PyTorch does. Given more digits, we do not.

    An untrained head's entries are all alike, so their rounding is then one lucky or unlucky
    number on each side, and PyTorch's worst over a few such gradients is the yardstick.
    """
    upstreams = [upstream] if upstream == 1 else [upstream * (1 + k / 1100) for k in range(6)]
    pairs = [errors(x, w, target, each, device, **options) for each in upstreams]
    ours, theirs = zip(*pairs, strict=True)
    ours, theirs = (torch.tensor(side).amax(0) for side in (ours, theirs))
    # In the rare classes' rows, little hides the runs' roundings, and scaling adds another.
    factors = torch.tensor([2, 2, 2 if upstream == 1 else 4.7**0.5])
    assert (ours <= factors * theirs).all(), (ours, theirs)


@pytest.mark.gpu_each("chunk_size")
@breadth.cases("chunk_size, upstream", [(256, 1.0), (208, 0.37), (16, 1.0)], [(16, 0.37)])
@pytest.mark.parametrize("logit_size", [0.0, 4.0, 0.3], ids=["uniform", "peaked", "untrained"])
def test_any_number_of_chunks(any_device, logit_size, chunk_size, upstream):
    x, w = torch.randn(TOKENS, 64), torch.randn(1000, 64) * logit_size / 8
    target = (900 ** torch.rand(TOKENS)).long()  # by Zipf's law, and never the last classes
    w[0, 0] += 1  # or a uniform head's input would have no gradient
    with mock.patch.object(schedule, "make_schedule", wraps=schedule.make_schedule) as made:
        check(x.bfloat16(), w.bfloat16(), target, upstream, any_device, chunk_size=chunk_size)
    found = schedule.make_schedule(*made.call_args.args)
    assert len(found.runs) >= 7 and found.float32_sum == (chunk_size == 16)


@pytest.mark.gpu_each("classes")
@pytest.mark.parametrize("classes, block", [(704, 704), (701, 701), (1024, 512)])
def test_a_bias_is_added_before_the_logits_are_rounded(any_device, classes, block):
    """Also where they are not contiguous. Eighths add up exactly in float32, in any order."""
    shapes = (40, 64), (classes, 64), (classes,)
    x, w, b = (torch.randint(-16, 17, shape) / 8 for shape in shapes)
    target = torch.randint(classes, (40,))
    leaves = leaves_on(any_device, [each.bfloat16() for each in (x, w, b)])
    with in_blocks_of(block), mock.patch.object(products, "_BIASED_BLOCK", 1):
        losses = fused("cross_entropy", leaves, target, reduction="none")
    logits = F.linear(x, w, b).bfloat16().float()
    torch.testing.assert_close(losses.cpu(), F.cross_entropy(logits, target, reduction="none"))


def test_a_float32_gradient_adds_up_without_rounding():
    x, w = torch.randn(TOKENS, 64).bfloat16(), (torch.randn(200, 64) / 8).bfloat16()
    target, grads = torch.randint(200, (TOKENS,)), []
    for chunk_size in (256, TOKENS):
        (weight,) = leaves_on("cpu", [w])
        weight.grad_dtype = torch.float32
        (shardloss.linear_cross_entropy(x, weight, target, chunk_size=chunk_size) / 3).backward()
        grads.append(weight.grad)
    assert oracle.error(*grads) < 1e-4  # one rounding to bfloat16 would be 2e-3


@pytest.mark.slow
@pytest.mark.trainers
def test_a_real_models_hidden_states(any_device):
    transformers = pytest.importorskip("transformers")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = (ROOT / "docs/head.md").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    with torch.no_grad():
        x = model.model(ids[:TOKENS].view(4, -1)).last_hidden_state.flatten(0, 1)
    arguments = x.bfloat16(), model.lm_head.weight.detach().bfloat16(), ids[1 : TOKENS + 1]
    for logits_dtype in (torch.bfloat16, torch.float32):
        check(*arguments, 1.0, any_device, chunk_size=256, logits_dtype=logits_dtype)

"""Every back end on one rank, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import oracle
import shardloss
from oracle import ALL_LOSS_OPTIONS, batch, check

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.gpu_each("width")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "rows, width",
    [
        (3, 2),  # narrower than one vector
        (37, 127),  # many rows to a program, the last program partly empty
        (6, 1001),  # a few rows to a program
        (3, 4096),  # exactly one step
        (3, 9001),  # rows split over programs, each row at another alignment
        (2, 50257),  # the widest launch shape, with a real odd vocabulary
    ],
)
def test_widths(kernel_device, dtype, rows, width):
    check("cross_entropy", *batch(rows, width, dtype=dtype), kernel_device)


def test_several_steps_in_one_program(kernel_device):
    # Past 32 steps a row cannot be split further, so the running maximum has to rise.
    logits, target = batch(1, 270_001, dtype=torch.bfloat16)
    rising = logits + torch.linspace(0, 9, logits.shape[1]).bfloat16()
    check("token_stats", rising, target, kernel_device, entropy=True, argmax=True)
    check("cross_entropy", rising, target, kernel_device, label_smoothing=0.1)


@pytest.mark.parametrize("width", [21, 1030])
def test_target_at_each_edge_of_unaligned_rows(kernel_device, width):
    target = torch.tensor([0, 0, 1, 6, 7, 8, width - 8, width - 2, width - 1, width - 1])
    logits = torch.randn(len(target), width).bfloat16()
    check("cross_entropy", logits, target, kernel_device, reduction="none")


LAYOUTS = {
    "row stride": lambda x: x[0, 0, :, :37],
    "odd row stride and offset": lambda x: x.flatten()[3:2000].unfold(0, 37, 41)[:9],
    "offset": lambda x: x.flatten()[1 : 1 + 5 * 37].view(5, 37),
    "class stride": lambda x: x[0, 0, :, ::2],
    "transposed": lambda x: x[0, 0].t(),
    "shifted": lambda x: x[0, :, :-1, :47],
    "swapped tokens": lambda x: x[0].transpose(0, 1),
    "three strides": lambda x: x[:, :-1, :-1],
    "three strides, dense": lambda x: x.permute(2, 1, 0, 3),
    "classes second": lambda x: x.movedim(1, -1),
    "expanded rows": lambda x: x[0, 0, :1].expand(5, -1),
    "single row": lambda x: x[0, 0, 0],
    "wide, offset and strided": lambda x: x.flatten()[5:2405].view(2, 1200)[:, :1101],
    "wide, class stride": lambda x: x.flatten()[:2400].view(1200, 2).t(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(kernel_device, layout):
    base = torch.randn(3, 3, 6, 50).bfloat16().to(kernel_device)
    before = base.clone()
    logits = LAYOUTS[layout](base)
    target = batch(*logits.shape)[1]
    _, grad = check("cross_entropy", logits, target, kernel_device, reduction="none")
    assert torch.equal(base, before)
    if layout != "expanded rows":
        base = base.requires_grad_() * 1
        options = {"reduction": "none", "inplace_backward": True}
        logits, target = LAYOUTS[layout](base), target.to(kernel_device)
        oracle.backward(shardloss.cross_entropy(logits, target, **options))
        LAYOUTS[layout](before).copy_(grad)
        # The gradient lies where the logits did, and nothing between them was touched.
        torch.testing.assert_close(base, before)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("ignore_index", [-100, 3])
def test_class_weights_and_ignore_index(kernel_device, reduction, ignore_index):
    logits, target = batch(8, 12, ignored=0)
    target[::2] = ignore_index
    options = {"weight": torch.rand(12) + 0.1, "ignore_index": ignore_index}
    check("cross_entropy", logits, target, kernel_device, reduction=reduction, **options)


OPTIONS = {
    **{name: {name: value} for name, value in ALL_LOSS_OPTIONS.items()},
    "full smoothing": {"label_smoothing": 1.0},
    "wide cap": {"softcap": 1e4},
    "padding": {"valid_vocab_size": 1000},
    "all": {**ALL_LOSS_OPTIONS, "valid_vocab_size": 1000},
}


@pytest.mark.parametrize("weighted, dtype", [(False, torch.float32), (True, torch.bfloat16)])
@pytest.mark.parametrize("name", OPTIONS)
def test_loss_options(kernel_device, name, weighted, dtype):
    logits, target = batch(4, 1104, dtype=dtype, classes=1000)
    weight = torch.rand(1104) + 0.1 if weighted else None
    check("cross_entropy", logits, target, kernel_device, weight=weight, **OPTIONS[name])


@pytest.mark.parametrize("width", [64, 65, 512, 513])
def test_smoothed_class_weights_at_the_ends_of_their_tiles(kernel_device, width):
    options = {"weight": torch.rand(width) + 0.1, "label_smoothing": 0.1}
    check("cross_entropy", *batch(19, width), kernel_device, True, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [45, 9001])
def test_token_stats(kernel_device, dtype, width):
    logits, target = batch(3, width, dtype=dtype, classes=width - 3)
    options = {"entropy": True, "argmax": True}
    check("token_stats", logits, target, kernel_device, temperature=0.7, **options)
    options.update(temperature=torch.rand(3) + 0.5, valid_vocab_size=width - 3)
    check("token_stats", logits, target, kernel_device, softcap=5.0, logit_scale=1.5, **options)


@pytest.mark.parametrize("field", ["logprob", "logsumexp", "entropy"])
def test_each_statistic_has_its_own_gradient(kernel_device, field):
    logits, target = batch(5, 40)
    expected = oracle.Expected(
        lambda x: getattr(oracle.token_stats(x, target, entropy=True), field), logits
    )
    leaf = logits.to(kernel_device).requires_grad_()
    stats = shardloss.token_stats(leaf, target.to(kernel_device), entropy=True)
    oracle.backward(getattr(stats, field))
    expected.check_gradient(leaf.grad)


@pytest.mark.parametrize("width", [30, 9001])
def test_argmax_takes_the_lowest_index_of_a_tie(kernel_device, width):
    logits = torch.zeros(5, width)
    logits[1, [width - 1, 7, 20]] = 1
    logits[2, -1] = 1
    logits[3] = -math.inf
    logits[4, :9] = -math.inf
    logits, target = (
        logits.to(kernel_device),
        torch.zeros(5, dtype=torch.long, device=kernel_device),
    )
    assert shardloss.token_stats(logits, target, argmax=True).argmax.tolist() == [
        0,
        7,
        width - 1,
        0,
        9,
    ]


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min, -1e4])
@pytest.mark.parametrize("width", [40, 9001])
def test_masked_logits(kernel_device, mask, width):
    logits = torch.randn(3, width)
    logits[0, : width - 5] = mask
    logits[1, 3:] = mask
    logits[2, ::2] = mask
    target = torch.tensor([width - 1, 0, 1])
    check("cross_entropy", logits, target, kernel_device)
    stats, grad = check("token_stats", logits, target, kernel_device, entropy=True)
    assert stats.entropy.isfinite().all()
    assert (grad.cpu()[logits == mask] == 0).all()


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"softcap": 5.0}], ids=str)
def test_values_that_are_not_finite_behave_as_in_pytorch(kernel_device, options):
    logits, target = torch.randn(6, 70), torch.zeros(6, dtype=torch.long)
    logits[0, 0] = logits[1, 5] = logits[2] = -math.inf
    logits[3, 9] = math.inf
    logits[4, 69] = math.nan
    check("cross_entropy", logits, target, kernel_device, reduction="none", **options)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}], ids=str)
@pytest.mark.parametrize("scale, offset", [(1000, 0), (1, 30_000), (1, -30_000)])
def test_large_logits_keep_their_digits(kernel_device, options, scale, offset):
    logits, target = batch(4, 1500, scale=scale)
    check("cross_entropy", logits + offset, target, kernel_device, reduction="none", **options)


def test_confident_bfloat16_rows(kernel_device):
    logits, target = batch(8, 12, ignored=0, scale=0.1)
    logits[torch.arange(8), target] = math.log(0.99 * 11 / 0.01)
    check("cross_entropy", logits.bfloat16(), target, kernel_device)


def test_float16_subnormal_gradients(kernel_device):
    logits, target = batch(2, 3000, dtype=torch.float16, ignored=0, scale=3)
    _, grad = check("cross_entropy", logits, target, kernel_device)
    small = grad.abs() < 2.0**-14
    exact = oracle.Expected(lambda x: F.cross_entropy(x, target), logits).runs[0][1][0]
    assert small.sum() > 1000
    assert (grad.cpu().double() - exact)[small.cpu()].abs().max() <= 2.0**-25 * 1.01


def test_ignored_rows_and_padding_may_hold_anything(kernel_device):
    logits, target = batch(4, 1100, classes=1000)
    target[2] = -100
    logits[2] = logits[:, 1000:] = math.nan
    leaf = logits.to(kernel_device).requires_grad_()
    stats = shardloss.token_stats(
        leaf, target.to(kernel_device), valid_vocab_size=1000, entropy=True, argmax=True
    )
    upstream = torch.tensor([1, 1, math.nan, 1], device=kernel_device)
    torch.autograd.backward(stats[:3], [upstream] * 3)
    assert [field[2].item() for field in stats] == [0, 0, 0, -1]
    assert leaf.grad.isfinite().all()
    assert not leaf.grad[2].any() and not leaf.grad[:, 1000:].any()


@pytest.mark.parametrize(
    "upstream",
    [
        lambda on: torch.tensor([[0.0, 1, 2], [3, -4, 5]], device=on),
        lambda on: torch.arange(12.0, device=on).view(2, 6)[:, ::2],
        lambda on: torch.arange(6.0, device=on).view(3, 2).t(),
        lambda on: torch.tensor(2.0, device=on).expand(2, 3),
        lambda on: torch.arange(3.0, device=on).expand(2, 3),
    ],
    ids=["first is zero", "strided", "transposed", "expanded", "partly expanded"],
)
def test_upstream_gradient_per_row(kernel_device, upstream):
    logits, target = batch(2, 3, 12, ignored=0)
    grads = []
    for function, x in [
        (shardloss.cross_entropy, logits.to(kernel_device)),
        (oracle.cross_entropy, logits.double()),
        (oracle.cross_entropy, logits),
    ]:
        leaf = x.detach().requires_grad_()
        function(leaf, target.to(x.device), reduction="none").backward(upstream(x.device))
        grads.append(leaf.grad)
    oracle.assert_accurate(*grads)


def test_a_mean_over_several_hundred_programs(compiled_device):
    """On Triton, the last program of the merge adds the subtotals in more than one step."""
    check("cross_entropy", *batch(9000, 3), compiled_device, weight=torch.rand(3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_small_gradient_is_the_right_one_rounded(kernel_device, dtype):
    span = 60 if dtype == torch.bfloat16 else 9
    logits, target = (-span * torch.rand(2, 5003)).to(dtype), torch.tensor([7, 5002])
    leaf = logits.to(kernel_device).requires_grad_()
    (shardloss.cross_entropy(leaf, target.to(kernel_device), reduction="sum") * 2**13).backward()
    exact = (logits.double().softmax(1) - F.one_hot(target, 5003)) * 2**13
    assert ((leaf.grad.cpu() - exact).abs() <= exact.abs() * 0.505 * torch.finfo(dtype).eps).all()


@pytest.mark.compiled
@pytest.mark.parametrize(
    "dtype, ids, slack",
    [(torch.float32, (), 0), (torch.bfloat16, (), 1.5e-7), (torch.bfloat16, (2,), 0)],
    ids=["float32", "bfloat16", "bfloat16, several ids"],
)
@pytest.mark.parametrize("over_a_support", [False, True])
def test_the_soft_caps_tanh(compiled_device, dtype, ids, slack, over_a_support):
    """With one valid class, the log-sum-exp is that class's capped logit."""
    x = torch.cat([torch.linspace(-12, 12, 301), torch.logspace(-8, 0, 60)]).to(dtype)
    logits = x[:, None].repeat(1, 1030).to(compiled_device)
    target = torch.zeros(len(x), *ids, dtype=torch.long, device=compiled_device)
    support = target.new_zeros(len(x), 1) if over_a_support else None
    stats = shardloss.token_stats(logits, target, softcap=1.0, valid_vocab_size=1, support=support)
    exact, slack = x.double().tanh(), 0 if over_a_support else slack
    assert ((stats.logsumexp.cpu() - exact).abs() <= (3e-7 * exact.abs()).clamp(min=slack)).all()
    assert not stats.logprob.any()  # each kernel finds the same value for the target

"""The right values: PyTorch in float64 on whole logits, with its float32 error as the yardstick."""

from functools import cached_property

import torch

import shardloss
from shardloss._self_check.formulas import (  # noqa: F401
    cross_entropy,
    distillation_loss,
    token_stats,
    top_logprobs,
    transformed,
)

# PyTorch can hit a few numbers exactly by luck, so four float32 roundings are always allowed.
FLOOR = 4 * torch.finfo(torch.float32).eps
NEIGHBOURS = 32
REDRAWS = 16
ALL_LOSS_OPTIONS = {"label_smoothing": 0.1, "z_loss": 1e-3, "logit_scale": 0.7, "softcap": 8.0}


def error(actual, exact):
    """Relative norm of the difference. Infinities and NaN must match exactly."""
    actual, exact = actual.detach().cpu().double(), exact.detach().cpu().double()
    assert actual.shape == exact.shape
    finite = exact.isfinite()
    torch.testing.assert_close(actual[~finite], exact[~finite], equal_nan=True)
    difference, size = (actual - exact)[finite].norm().item(), exact[finite].norm().item()
    return 0.0 if difference == 0 else difference / size if size else float("inf")


def element_bounds(exact, pytorchs_errors, dtype):
    """What each element may be off by: one rounding to `dtype`, and the error of the arithmetic.

    PyTorch's error in a single element is luck, so the yardstick is its worst among all smaller
    elements and the next few larger ones. A large element thus excuses nothing in a small one.
    """
    size, order = exact.abs().sort()
    reach = (torch.arange(len(size)) + NEIGHBOURS).clamp(max=len(size) - 1)
    theirs = pytorchs_errors[order].cummax(0).values
    arithmetic = torch.empty_like(size).scatter_(0, order, (4 * theirs + FLOOR * size)[reach])
    limits = torch.finfo(dtype)
    half_step = exact.abs().clamp(min=limits.tiny).log2().floor().exp2() * limits.eps / 2
    # The kernels flush what float32 holds only as a subnormal number.
    return 1.02 * half_step + arithmetic + torch.finfo(torch.float32).tiny


def assert_accurate(actual, exact, stock, what="result", terms=None, redrawn=()):
    """In norm, at most twice the error of `stock`, PyTorch's own result, rounded to the same dtype.

    Each element must also keep its own bound. Where elements are differences, `terms` has the size
    of what cancels in each, whose four roundings count too. `redrawn` has more pairs like `exact`
    and `stock`, of which the worst is the yardstick.
    """
    if not exact.is_floating_point():
        assert torch.equal(actual.cpu(), exact), what
        return
    pairs = [[each.detach().cpu() for each in pair] for pair in [(exact, stock), *redrawn]]
    ours, theirs = error(actual, exact), max(error(y.to(actual.dtype), x) for x, y in pairs)
    assert ours <= 2 * theirs + FLOOR, f"{what}: error {ours:.3g}, PyTorch's is {theirs:.3g}"
    finite = exact.detach().cpu().isfinite()
    found, exact = (each.detach().cpu().double()[finite] for each in (actual, exact))
    errors = torch.stack([(y.double() - x)[finite].abs().nan_to_num(0) for x, y in pairs])
    bounds = element_bounds(exact, errors.amax(0), actual.dtype)
    excess = (found - exact).abs() / (bounds if terms is None else bounds + FLOOR * terms[finite])
    if (excess > 1).any():
        worst = excess.argmax()
        raise AssertionError(
            f"{what}: {int((excess > 1).sum())} of {len(excess)} elements are past their bound; "
            f"{found[worst]:.9g} for {exact[worst]:.9g} is {excess[worst]:.3g} times as far off"
        )


def listed(result):
    return [result] if torch.is_tensor(result) else [each for each in result if each is not None]


def _upstream(result, scale):
    """Outputs, and seeded upstream gradients that differ per token and per output."""
    generator = torch.Generator().manual_seed(1)
    outputs = [each for each in listed(result) if each.requires_grad]
    # Multiples of 1/8, which every dtype holds exactly.
    grads = [torch.randint(4, 17, out.shape, generator=generator) / 8 * scale for out in outputs]
    return outputs, [_like(g, out) for g, out in zip(grads, outputs, strict=True)]


def backward(result, scale=1.0):
    torch.autograd.backward(*_upstream(result, scale))


def _cancelled(result, leaf, scale):
    """How much of the outputs' gradients cancels in their sum. It is 0 where their signs agree.

    With several ids, an id's own term also meets the other ids' softmax terms. Those are the
    log-sum-exp's gradient, so they are counted apart.
    """
    pairs = list(zip(*_upstream(result, scale), strict=True))
    if len(pairs) < 2:
        return None
    if isinstance(result, shardloss.TokenStats) and result.logprob.dim() > result.logsumexp.dim():
        (logprob, grad), logsumexp = pairs[0], result.logsumexp[..., None]
        counts = logprob != 0
        pairs[:1] = [((logprob + logsumexp) * counts, grad), (-logsumexp * counts, grad)]
    each = torch.stack(
        [
            torch.autograd.grad(output, leaf, grad, retain_graph=True, materialize_grads=True)[0]
            for output, grad in pairs
        ]
    )
    return (each.abs().sum(0) - each.sum(0).abs()).nan_to_num(0, 0, 0)


def _like(tensor, output):
    tensor = tensor.to(output.device, output.dtype)
    if not hasattr(output, "device_mesh"):
        return tensor
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(tensor, output.device_mesh)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor


class Expected:
    """Results and gradients of `function(*inputs)`, exact and as stock PyTorch gives them.

    PyTorch's error in a few numbers is luck. So before a check fails, that error is drawn again
    from inputs that differ in their last bits. That hardly moves the bound of a large tensor.
    """

    def __init__(self, function, *inputs, scale=1.0, stock_dtype=torch.float32):
        self.function, self.scale, self.dtypes = function, scale, (torch.float64, stock_dtype)
        self.inputs = [x.detach().to("cpu", copy=True) for x in inputs]
        self.cancelled = None
        self.runs = self._run(self.inputs, finds_cancelled=len(inputs) == 1)

    def _run(self, inputs, finds_cancelled=False):
        runs = []
        for dtype in self.dtypes:
            leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
            result = self.function(*leaves)
            if finds_cancelled and not runs:
                self.cancelled = _cancelled(result, leaves[0], self.scale)
            backward(result, self.scale)
            runs.append((listed(result), [leaf.grad for leaf in leaves]))
        return runs

    @cached_property
    def _redrawn(self):
        generator, dtype = torch.Generator().manual_seed(2), self.dtypes[1]

        def nudged(x):
            steps = torch.randint(3, x.shape, generator=generator)
            return (x.double() * (1 - steps * torch.finfo(dtype).eps)).to(dtype)

        return [self._run(list(map(nudged, self.inputs))) for _ in range(REDRAWS)]

    def _check(self, found, part, index, what, terms=None):
        def pair(runs):
            return [run[part][index] for run in runs]

        try:
            assert_accurate(found, *pair(self.runs), what, terms)
        except AssertionError:
            assert_accurate(found, *pair(self.runs), what, terms, map(pair, self._redrawn))

    def check_result(self, result):
        assert len(listed(result)) == len(self.runs[0][0])
        for index, output in enumerate(listed(result)):
            self._check(whole(output.detach()), 0, index, f"output {index}")

    def check_gradient(self, grad, index=0, terms=None):
        exact = self.runs[0][1]
        if terms is None and len(exact) > 1:
            # A matrix product's small elements are sums of terms as large as its typical ones.
            typical = exact[index][exact[index].isfinite()].square().mean().sqrt()
            terms = typical.nan_to_num() * (exact[index] != 0)
        elif terms is None:
            terms = self.cancelled
        self._check(whole(grad), 1, index, f"gradient {index}", terms)


def on(device, options):
    return {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}


def check(name, logits, target, device="cpu", inplace_backward=False, **options):
    """Runs `shardloss.<name>` unsharded against its oracle. `logits` keeps its strides."""
    cpu_target = target.cpu()
    expected = Expected(lambda x: globals()[name](x, cpu_target, **options), logits)
    leaf = logits.detach().to(device).requires_grad_()
    result = getattr(shardloss, name)(
        leaf, target.to(device), inplace_backward=inplace_backward, **on(device, options)
    )
    backward(result)
    expected.check_result(result)
    expected.check_gradient(leaf.grad)
    return result, leaf.grad


def joined(ranks, shard, span, shape, dim=-1):
    """The whole tensor, from each rank's `span` of dimension `dim`."""
    tensor = torch.full(shape, torch.nan, dtype=shard.dtype)
    for their_span, theirs in ranks.gather((span, shard.detach().cpu().clone())):
        tensor.movedim(dim, 0)[their_span] = theirs.movedim(dim, 0)
    return tensor


def check_sharded(ranks, name, logits, target, device, span=None, placing=None, **options):
    """The same on shards. Without `span`, they are `torch.chunk`'s."""
    size = logits.shape[-1]
    if placing is None:
        placing = {"vocab_size": size, "vocab_start": None if span is None else span.start}
    span = span or ranks.span(size)
    leaf = logits.to(device)[..., span].detach().requires_grad_()
    result = getattr(shardloss, name)(
        leaf, target.to(device), **{"group": ranks.group, **placing}, **on(device, options)
    )
    backward(result)
    grad = joined(ranks, leaf.grad, span, logits.shape)
    for output in listed(result):
        ranks.assert_same_bits(output)
    if ranks.rank == 0:
        expected = Expected(lambda x: globals()[name](x, target, **options), logits)
        expected.check_result(result)
        expected.check_gradient(grad)


def batch(*shape, dtype=torch.float32, ignored=0.25, classes=None, scale=2.0):
    """Random logits, and targets of which a share, never the first, are ignored."""
    logits = (torch.randn(shape) * scale).to(dtype)
    target = torch.randint(classes or shape[-1], shape[:-1])
    drop = torch.rand(shape[:-1]) < ignored
    drop.view(-1)[:1] = False
    return logits, target.masked_fill(drop, -100)


def invariant_batch(classes):
    """Logits, targets, and the invariant log-probability of each token alone."""
    logits, target = batch(64, classes, ignored=0)
    tokens = zip(logits.split(1), target.split(1), strict=True)
    alone = torch.cat([shardloss.token_stats(*each, invariant=True).logprob for each in tokens])
    assert not torch.equal(alone, shardloss.token_stats(logits, target).logprob)
    return logits, target, alone

"""A `loss_fn` runs as in plain PyTorch, and is refused only if it ties its tokens together."""

import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import backends
import shardloss
from heads import head, leaves_on
from ranks import on_ranks

TOKENS = 9


def _arguments(device="cpu", ignored=()):
    tensors, target = head(TOKENS, bias=False)
    target = target.abs() % 21
    target[list(ignored)] = -100
    return *leaves_on(device, tensors), target.to(device)


def _shifted_in_place(a):
    out = torch.zeros_like(a)
    out[:-1] = a[1:]
    return out


def _centred_in_place(a):
    out = a.clone()
    out[:] -= a.mean()
    return out


def _discounted(a):
    returns = [a[-1]]
    for index in range(len(a) - 2, -1, -1):
        returns.append(a[index] + 0.9 * returns[-1])
    return torch.stack(returns[::-1])


# Each gives a token's factor, from the log-probabilities and the advantages.
TIED = {
    "whitened": lambda p, a: (a - a.mean()) / a.std(),
    "a sequence's ratio": lambda p, a: (p - p.detach()).mean().exp() * a,
    "returns to go": lambda p, a: a.flip(0).cumsum(0).flip(0),
    "less the largest": lambda p, a: p - p.max(),
    "over the largest": lambda p, a: a / a.abs().amax(-1, keepdim=True),
    "over the mask's count": lambda p, a: 1 / (a > -9).sum().clamp(min=1),
    "normalised": lambda p, a: F.normalize(a, dim=0),
    "a softmax": lambda p, a: a.softmax(-1),
    "a layer norm": lambda p, a: F.layer_norm(a, a.shape),
    "above a quantile": lambda p, a: a >= a.quantile(0.8),
    "ranks": lambda p, a: a.argsort().argsort(),
    "a dot product": lambda p, a: a @ a,
    "a triangular product": lambda p, a: a.new_ones(len(a), len(a)).tril() @ a,
    "a reduced loss": lambda p, a: F.mse_loss(p, a),
    "rolled": lambda p, a: a.roll(1),
    "centred in place": lambda p, a: _centred_in_place(a),
}
TIED_AMONG_SEVERAL = {
    "a masked mean": lambda p, a: a - a[a > -9].mean(),
    "a column's mean": lambda p, a: torch.stack([p, a], 1).mean(0)[1],
    "a flat mean": lambda p, a: torch.stack([p, a], 1).flatten().mean(),
    "an outer product": lambda p, a: (p[:, None] * a).mean(),
    "flipped": lambda p, a: a.flip(0),
    "less the first": lambda p, a: a - a[0],
    "shifted by cat": lambda p, a: torch.cat([a[1:], a.new_zeros(1)]),
    "shifted by pad": lambda p, a: F.pad(a, (1, 0))[:-1],
    "shifted in place": lambda p, a: _shifted_in_place(a),
    "differences": lambda p, a: F.pad(a.diff(), (0, 1)),
    "discounted": lambda p, a: _discounted(a),
}


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_ties_are_refused(any_device, mode):
    arguments, advantage = _arguments(any_device), torch.randn(TOKENS, device=any_device)
    cases = [(name, None) for name in TIED | TIED_AMONG_SEVERAL] + [(name, 1) for name in TIED]
    missed = []
    for name, chunk_size in cases:

        def loss_fn(stats, a, factor=(TIED | TIED_AMONG_SEVERAL)[name]):
            return stats.logprob * factor(stats.logprob, a)

        try:
            with mode(), warnings.catch_warnings(action="ignore"):  # of one token's deviation
                shardloss.linear_token_loss(*arguments, loss_fn, advantage, chunk_size=chunk_size)
            missed.append((name, chunk_size))
        except ValueError as error:
            assert "ties tokens together" in str(error) and "SHARDLOSS_CHECKS=exact" in str(error)
    # In inference mode, a view does not show its base.
    assert missed == [("shifted in place", None)] * (mode is torch.inference_mode)


def _by_a_mask(p, a, m):
    out = torch.zeros_like(p)
    out[a > 0] = p[a > 0].exp() * m[a > 0].sum(1)
    return out


def _sorted_and_back(p, a, m):
    values, order = p.sort()
    return torch.empty_like(p).scatter(0, order, values.exp())


def _token_by_token(p, a, m):
    out = torch.zeros_like(p)
    for index in range(len(p)):
        out[index] = p[index] * m[index].sum()
    return out


def _with_metrics(p, a, m):
    metrics = [p.mean(), a.std(correction=0), float((p * a).detach().max()), m.sum(0)]
    assert p.max() <= 0 and m.isfinite().all() and len(metrics) == 4
    return p * a


def _with_a_derivative(p, a, m):
    with torch.inference_mode(False), torch.enable_grad():
        x = a.clone().requires_grad_()
        return p * torch.autograd.grad(x.sin().sum(), x)[0]


# `m` has four numbers for each token.
INDEPENDENT = [
    _by_a_mask,
    _sorted_and_back,
    _token_by_token,
    _with_metrics,
    _with_a_derivative,
    lambda p, a, m: torch.min(p * a, p.clamp(-1, 0) * a) + torch.max(p, a),
    lambda p, a, m: p * m.softmax(-1).cumsum(1).roll(1, 1).flip(1)[:, 0],
    lambda p, a, m: p * m.t().sum(0) * m.T.contiguous().max(0).values,
    lambda p, a, m: p * m.reshape(-1, 2).sum(1).view(-1, 2).mean(1),
    lambda p, a, m: p * m.flatten().exp().view(len(p), -1).sum(1),
    lambda p, a, m: p * torch.einsum("nk,nk->n", m, m) * (m @ m.new_ones(4)),
    lambda p, a, m: p * F.layer_norm(m, (4,))[:, 1] / m.new_ones(4).sum(),
    lambda p, a, m: p * m.gather(1, m.argmax(1, keepdim=True)).squeeze(1),
    lambda p, a, m: p * m[torch.arange(len(p), device=p.device), m.argmin(1)],
    lambda p, a, m: p * (F.one_hot(m.argmax(1), 4) * m).sum(1),
    lambda p, a, m: p * torch.arange(4, device=p.device).type_as(m).sum(),
    lambda p, a, m: torch.stack([p, a]).logsumexp(0) + torch.stack([p, a], 1).amin(1),
    lambda p, a, m: p * torch.cat([p, a]).exp()[len(p) :],
    lambda p, a, m: torch.cat([p[i : i + 2] * a[i : i + 2] for i in range(0, len(p), 2)]),
    lambda p, a, m: torch.stack([x * row.sum() for x, row in zip(p, m, strict=True)]),
    lambda p, a, m: F.pad(p, (2, 3)).exp()[2:-3] * a.flip(0).flip(0),
    lambda p, a, m: F.smooth_l1_loss(p, a, reduction="none") + 0.0 * p.sum(),
    lambda p, a, m: p * torch.distributions.Categorical(logits=m).entropy(),
    lambda p, a, m: torch.vmap(lambda x, row: x * row.sum())(p, m),
    lambda p, a, m: p * torch.ones_like(a.mean()),
    lambda p, a, m: p * (m @ torch.nn.Parameter(m.new_ones(4, 2), requires_grad=False)).sum(1),
    lambda p, a, m: p * m[:, :2].repeat(2, 2).sum(1)[: len(p)],
]


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_independent_functions_pass_in_chunks_of_any_size(any_device, mode):
    """Among the sizes are those of the other dimensions, which could be taken for the tokens'."""
    x, w, target = _arguments(any_device)
    a, m = torch.randn(TOKENS, device=any_device), torch.randn(TOKENS, 4, device=any_device)
    logprob = shardloss.linear_token_stats(x, w, target).logprob.detach()
    for function in INDEPENDENT:

        def loss_fn(stats, *rows, function=function):
            return function(stats.logprob, *rows)

        for chunk_size in (2, 4, 6, None):  # which leave chunks of 1 and 3 too
            with mode():
                total, _ = shardloss.linear_token_loss(
                    x, w, target, loss_fn, a, m, chunk_size=chunk_size
                )
            torch.testing.assert_close(total, function(logprob, a, m).sum())


def test_one_call_for_each_chunk_and_the_random_numbers_of_plain_pytorch(any_device):
    arguments, seen = _arguments(any_device), []

    def loss_fn(stats):
        seen.append(stats.logprob.detach())
        return F.dropout(stats.logprob, 0.5)

    for seed in range(10):
        seen.clear()
        torch.manual_seed(seed)
        total, stats = shardloss.linear_token_loss(*arguments, loss_fn, chunk_size=4)
        assert torch.equal(torch.cat(seen), stats.logprob) and len(seen) == 3
        torch.manual_seed(seed)
        torch.testing.assert_close(total, sum(F.dropout(chunk, 0.5).sum() for chunk in seen))


@pytest.mark.parametrize("ignored", [(), (2, 7)])
def test_a_function_that_works_in_place(any_device, ignored):
    x, w, target = _arguments(any_device, ignored)
    counted, advantage = target != -100, torch.randn(TOKENS, device=any_device)

    def loss_fn(stats, advantage, old):
        advantage *= 0.5
        old += 1
        return stats.logprob.sub_(old).exp() * advantage

    plain = shardloss.linear_token_stats(x, w, target)
    logprob, halved = plain.logprob.detach().clone(), advantage.clone()
    expected = loss_fn(plain, halved, torch.zeros_like(halved))[counted].sum()
    total, stats = shardloss.linear_token_loss(
        x, w, target, loss_fn, advantage, advantage.new_zeros(1), chunk_size=4
    )
    torch.testing.assert_close(*(torch.autograd.grad(each, (x, w)) for each in (total, expected)))
    torch.testing.assert_close(stats.logprob, logprob)
    assert torch.equal(advantage[counted], halved[counted])


@pytest.mark.parametrize("hooks", [nullcontext, torch.autograd.graph.save_on_cpu])
def test_a_saved_tensor_that_is_overwritten_is_pytorchs_error(any_device, hooks):
    def loss_fn(stats, advantage):
        loss = stats.logprob.exp()
        loss *= -advantage
        return loss

    advantage = torch.randn(TOKENS, device=any_device)
    with hooks():
        before = torch._C._autograd._top_saved_tensors_default_hooks(False)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            shardloss.linear_token_loss(*_arguments(any_device), loss_fn, advantage)
        assert torch._C._autograd._top_saved_tensors_default_hooks(False) == before


def test_a_compiled_function_stays_compiled():
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    loss_fn = torch.compile(lambda stats: stats.logprob.exp(), backend=compiler, fullgraph=True)
    total, stats = shardloss.linear_token_loss(*_arguments(), loss_fn, chunk_size=3)
    torch.testing.assert_close(total, stats.logprob.exp().sum())
    assert len(graphs) == 1


@on_ranks(2)
def test_a_function_that_communicates(ranks, any_device):
    x, w, target = _arguments(any_device)
    counts = []

    def loss_fn(stats):
        dist.all_reduce(count := (stats.logprob <= 0).sum(), group=ranks.group)
        counts.append(int(count))
        return -stats.logprob

    where = {"group": ranks.group, "vocab_size": len(w), "chunk_size": 4}
    total, _ = shardloss.linear_token_loss(x, w[ranks.span(len(w))], target, loss_fn, **where)
    assert counts == [8, 8, 2]
    torch.testing.assert_close(total, F.cross_entropy(x @ w.T, target, reduction="sum"))


@pytest.mark.gpu
def test_watching_never_waits_for_the_device():
    arguments = _arguments("cuda")
    with backends.counted_waits() as waits:
        shardloss.linear_token_loss(*arguments, lambda stats: stats.logprob.exp())[0].backward()
    assert not waits

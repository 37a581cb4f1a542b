"""Under each compiler, tracer and transform: the right result, or an error that says why not."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.distributed.tensor import Shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import oracle
import shardloss
from backends import each_compiler
from dtensors import spread
from heads import check_all, fused, head, leaves_on, unfused
from oracle import Expected, batch
from ranks import counted_collectives, on_ranks

# Each takes a head's input and weight, and a target. All give the same mean.
LOSSES = {
    "logits": lambda x, w, t, **where: shardloss.cross_entropy(x @ w.t(), t, **where),
    "head": shardloss.linear_cross_entropy,
    "head stats": lambda x, w, t, **where: (
        -shardloss.linear_token_stats(x, w, t, **where).logprob.sum() / (t != -100).sum()
    ),
}
each_loss = pytest.mark.parametrize("name", LOSSES)


@pytest.fixture
def case():
    tensors, target = head(6, bias=False)
    torch._dynamo.reset()
    return leaves_on("cpu", tensors), target, unfused("cross_entropy", target, tensors)


@each_loss
@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx(name, mode, case):
    leaves, target, expected = case

    def step(x, w, t):
        loss = LOSSES[name](x, w, t)
        return loss, *torch.autograd.grad(loss, (x, w))

    others, other_target = head(6, bias=False)
    graph = make_fx(step, tracing_mode=mode)(*leaves_on("cpu", others), other_target)
    torch.testing.assert_close(graph(*leaves, target), step(*leaves, target))
    loss = make_fx(lambda *a: LOSSES[name](*a), tracing_mode=mode)(*leaves, target)(*leaves, target)
    expected.check_result(loss)
    with pytest.raises(NotImplementedError, match="traced below autograd"):
        loss.backward()


@each_loss
def test_make_fx_before_autograd(name, case):
    leaves, target, expected = case
    others, other_target = head(6, bias=False)
    graph = make_fx(lambda *a: LOSSES[name](*a), pre_dispatch=True)(*others, other_target)
    check_all(expected, graph(*leaves, target), leaves)


def _token_loss(x, w, t):
    return shardloss.linear_token_loss(x, w, t, lambda s: -s.logprob)[0] / (t != -100).sum()


@pytest.mark.parametrize("loss", [*LOSSES.values(), _token_loss], ids=[*LOSSES, "token loss"])
@pytest.mark.parametrize("strict", [False, True])
def test_export_from_an_example_that_needs_no_gradient(loss, strict, case):
    leaves, target, expected = case

    class Model(torch.nn.Module):
        def forward(self, x, w, t):
            return loss(x, w, t)

    example = leaves[0].detach(), leaves[1], target
    program = torch.export.export(Model(), example, strict=strict)
    check_all(expected, program.module()(*leaves, target), leaves)


@each_loss
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("saved", ["products", "everything"])
def test_selective_checkpointing(name, compiled, saved, case):
    leaves, target, expected = case
    products = [torch.ops.aten.mm.default, torch.ops.aten.mm.out, torch.ops.aten.addmm.out]
    policy = products if saved == "products" else lambda *args, **kwargs: True
    contexts = partial(create_selective_checkpoint_contexts, policy)

    def step(x, w):
        return checkpoint(LOSSES[name], x, w, target, use_reentrant=False, context_fn=contexts)

    step = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    check_all(expected, step(*leaves), leaves)


_NEEDS_JIT = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch.jit.trace is gone")


def _dual(loss, x):
    with forward_ad.dual_level():
        loss(forward_ad.make_dual(x, torch.ones_like(x)))


@each_loss
@pytest.mark.parametrize(
    "transform, text",
    [
        (lambda loss, x: torch.func.grad(loss)(x), "torch.func"),
        (lambda loss, x: torch.func.vmap(loss)(x[None]), "vmap"),
        (lambda loss, x: torch.func.jvp(loss, (x,), (x,)), "jvp"),
        (lambda loss, x: torch.func.functionalize(loss)(x), "torch.func"),
        (_dual, "forward-mode"),
        (
            lambda loss, x: torch.autograd.grad(loss(x), x, torch.ones(2), is_grads_batched=True),
            "batch",
        ),
        pytest.param(lambda loss, x: torch.jit.trace(loss, x), "torch.jit.trace", marks=_NEEDS_JIT),
    ],
    ids=["grad", "vmap", "jvp", "functionalize", "dual", "batched gradients", "jit"],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_is_unsupported_says_so(name, transform, text, case):
    (x, w), target, _ = case
    w = w.detach()
    with pytest.raises(NotImplementedError, match=f"shardloss does not support .*{text}"):
        transform(lambda x: LOSSES[name](x, w, target), x)


def test_simulated_ranks_are_refused_by_name():
    local_tensor = pytest.importorskip("torch.distributed._local_tensor")
    with local_tensor.LocalTensorMode(2), pytest.raises(NotImplementedError, match="LocalTensor"):
        shardloss.cross_entropy(torch.zeros(3, 4), torch.zeros(3, dtype=torch.long))


@each_loss
def test_meta_tensors(name, case, monkeypatch):
    monkeypatch.setenv("SHARDLOSS_BACKEND", "cpu")
    leaves, target, _ = case
    leaves = [leaf.detach().to("meta").requires_grad_() for leaf in leaves]
    LOSSES[name](*leaves, target.to("meta")).backward()
    assert [leaf.grad.shape for leaf in leaves] == [leaf.shape for leaf in leaves]


@pytest.mark.parametrize(
    "name, option, backend",
    [
        ("token_stats", "temperature", "aot_eager"),
        pytest.param("token_stats", "temperature", "inductor", marks=pytest.mark.slow),
        pytest.param("cross_entropy", "z_loss", "aot_eager", marks=pytest.mark.slow),
        pytest.param("cross_entropy", "label_smoothing", "inductor", marks=pytest.mark.slow),
        ("cross_entropy", "softcap", "aot_eager"),
    ],
)
@pytest.mark.parametrize("on_head", [False, True])
def test_a_scheduled_number_compiles_twice_at_most(name, option, backend, on_head):
    tensors, target = head(6, bias=False)

    def step(x, w, value):
        if on_head:
            return fused(name, [x, w], target, **{option: value})
        return getattr(shardloss, name)(x @ w.t(), target, **{option: value})

    torch._dynamo.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for value in [0.5 + 0.04 * turn for turn in range(10)]:
        runs = []
        for run in (compiled, step):
            leaves = leaves_on("cpu", tensors)
            oracle.backward(result := run(*leaves, value))
            runs.append([result, *(leaf.grad for leaf in leaves)])
        torch.testing.assert_close(*runs)
    assert counter.frame_count <= 2
    with pytest.raises(Exception, match=f"{option} must be (positive|finite and not neg|from 0)"):
        compiled(*leaves, -0.5)


@pytest.mark.parametrize("name", ["logits", "head", "context"])
@pytest.mark.parametrize("checkpointed", [False, True])
@each_compiler
@on_ranks(2)
def test_a_loss_that_only_one_rank_returns(ranks, name, checkpointed, compiler):
    """A compiler must neither drop the all-reduce on the others, nor repeat it on this one."""
    tensors, target = head(6, classes=12, bias=False)
    group, context = ranks.group, shardloss.loss_parallel if name == "context" else nullcontext
    leaves = leaves_on("cpu", [tensors[0], tensors[1][ranks.span(12)]])
    if name == "context":
        leaves = [spread(F.linear(*tensors), ranks.mesh(), Shard(1)).requires_grad_()]

    def loss(*leaves):
        if name == "context":
            return F.cross_entropy(*leaves, target).to_local()
        return LOSSES[name](*leaves, target, group=group)

    def both(log, *leaves):
        trained, logged = loss(*leaves), loss(*(leaf * 2 for leaf in leaves))
        return trained * trained, logged.detach() if log else None

    def step(log, *leaves):
        return (
            checkpoint(both, log, *leaves, use_reentrant=False)
            if checkpointed
            else both(log, *leaves)
        )

    torch._dynamo.reset()
    with context():
        eager = step(True, *leaves)
        expected = torch.autograd.grad(eager[0], leaves)
        with counted_collectives(watch_ops=False) as collectives:
            trained, logged = torch.compile(step, fullgraph=True, backend=compiler)(
                ranks.rank == 0, *leaves
            )
            grads = torch.autograd.grad(trained, leaves)
    assert len(set(ranks.gather(len(collectives)))) == 1
    torch.testing.assert_close(
        [trained, *map(oracle.whole, grads)], [eager[0], *map(oracle.whole, expected)]
    )
    assert ranks.rank or torch.allclose(logged, eager[1])


@each_compiler
@on_ranks(2)
def test_equal_losses_on_one_rank_are_not_merged(ranks, compiler):
    """Only rank 0's two calls look alike, which would let a compiler keep one of them."""
    logits, target = batch(6, 12)
    group, (leaf,) = ranks.group, leaves_on("cpu", [logits[:, ranks.span(12)].contiguous()])

    def step(x, alike):
        first = shardloss.cross_entropy(x, target, group=group)
        return first + shardloss.cross_entropy(x if alike else x * 2, target, group=group)

    def whole(x):
        second = torch.cat([x[:, :6], x[:, 6:] * 2], 1)
        return F.cross_entropy(x, target) + F.cross_entropy(second, target)

    torch._dynamo.reset()
    loss, expected = (
        torch.compile(step, fullgraph=True, backend=compiler)(leaf, ranks.rank == 0),
        Expected(whole, logits),
    )
    oracle.backward(loss)
    expected.check_result(loss)
    expected.check_gradient(oracle.joined(ranks, leaf.grad, ranks.span(12), logits.shape))

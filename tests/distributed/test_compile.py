"""`torch.compile`, and the custom ops."""

import os
import runpy
import shutil
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as stock
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import backends
import oracle
import shardloss
from backends import each_compiler
from dtensors import classes_second, spread
from heads import check_all, fused, head, leaves_on, unfused
from oracle import ALL_LOSS_OPTIONS, Expected, batch
from ranks import on_ranks
from shardloss._loss import passes


def compiled(function, compiler):
    """Fails if a later call compiles again."""
    torch._dynamo.reset()
    if backends.EMULATED:  # Inductor's in-place reductions race there
        torch._inductor.config.inplace_buffers = False
    run = torch.compile(function, fullgraph=True, dynamic=True, backend=compiler)
    return torch._dynamo.config.patch(error_on_recompile=True)(run)


@contextmanager
def fused_passes():
    with mock.patch.object(passes, "forward", wraps=passes.forward) as forward:
        yield forward


@on_ranks(2)
def test_inductor_compiles_once_for_any_token_count(ranks, any_device):
    """Its own kernels make the calls' inputs, and read their gradients."""
    weight, span, where = torch.rand(21), ranks.span(21), {"group": ranks.group, "vocab_size": 21}

    def formula(logits, x, w):
        loss = oracle.cross_entropy(logits * 2, target, weight, **ALL_LOSS_OPTIONS)
        stats = oracle.token_stats(F.linear(x * 2, w), target, temperature=heat, entropy=True)
        return loss, *stats

    def ours(logits, x, w, target, heat, weight):
        loss = shardloss.cross_entropy(
            logits * 2, target, weight=weight, **where, **ALL_LOSS_OPTIONS
        )
        options = {"temperature": heat, "entropy": True, **where}
        return loss, *shardloss.linear_token_stats(x * 2, w, target, **options)

    run = compiled(ours, "inductor")
    for rows in (5, 7, 40):
        (logits, target), heat = batch(2, rows, 21), torch.rand(2, rows) + 0.5
        x, w = head(2, rows, bias=False)[0]
        leaves = leaves_on(any_device, [logits[..., span].contiguous(), x, w[span]])
        result = run(*leaves, *(each.to(any_device) for each in (target, heat, weight)))
        oracle.backward(result)
        expected = Expected(formula, logits, x, w)
        expected.check_result(result)
        expected.check_gradient(oracle.joined(ranks, leaves[0].grad, span, logits.shape))
        expected.check_gradient(leaves[1].grad, 1)
        expected.check_gradient(oracle.joined(ranks, leaves[2].grad, span, w.shape, dim=0), 2)


@each_compiler
def test_the_module_on_shifted_logits_with_inplace_backward(compiler):
    module = shardloss.CrossEntropyLoss(reduction="none", inplace_backward=True)
    run = compiled(lambda x, t: module(x.tanh()[:, :-1], t[:, 1:]), compiler)
    for length in (5, 9):
        logits, target = batch(3, length, 21)
        expected = Expected(
            lambda x, t=target: oracle.cross_entropy(x.tanh()[:, :-1], t[:, 1:], reduction="none"),
            logits,
        )
        check_all(expected, run(logits.requires_grad_(), target), [logits])


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
@each_compiler
@on_ranks(2)
def test_the_head_with_random_ignored_rows(ranks, reduction, compiler):
    mesh, span = ranks.mesh(), ranks.span(21)
    run = compiled(
        lambda x, w, b, t: shardloss.linear_cross_entropy(
            x, w, t, linear_bias=b, group=mesh, vocab_size=21, chunk_size=4, reduction=reduction
        ),
        compiler,
    )
    for rows in (6, 13, 30):
        tensors, target = head(rows, dtype=torch.bfloat16)
        expected = unfused("cross_entropy", target, tensors, reduction=reduction)
        leaves = leaves_on("cpu", [tensors[0], tensors[1][span], tensors[2][span]])
        check_all(expected, run(*leaves, target), leaves[:1])
        assert not leaves[0].grad[target == -100].any()
        expected.check_gradient(oracle.joined(ranks, leaves[1].grad, span, (21, 16), dim=0), 1)


@each_compiler
@on_ranks(2)
def test_cross_entropy_compiled_inside_the_context(ranks, compiler):
    run = compiled(lambda x, t: F.cross_entropy(x * 2, t, label_smoothing=0.1), compiler)
    for rows in (5, 8, 30):
        logits, target = batch(rows, 13)
        leaf = spread(logits, ranks.mesh(), Shard(1)).requires_grad_()
        expected = Expected(
            lambda x, t=target: F.cross_entropy(x * 2, t, label_smoothing=0.1), logits
        )
        with shardloss.loss_parallel(), fused_passes() as forward:
            loss = run(leaf, target)
        assert forward.call_count == 1
        check_all(expected, loss, [leaf])


@on_ranks(2)
def test_the_other_routes_compile_inside_the_context(ranks):
    tensors, target = head(6, classes=12, bias=False)
    shares = torch.rand(6, 12).softmax(1)

    def function(x, w):
        logits = x @ w.t()
        logprobs = logits.log_softmax(1)
        losses = [F.nll_loss(logprobs, target), F.cross_entropy(logits, shares.to(x.dtype))]
        if hasattr(F, "linear_cross_entropy"):
            losses.append(F.linear_cross_entropy(x, w, target))
        return losses

    leaves = [
        spread(tensors[0], ranks.mesh(), Replicate()),
        spread(tensors[1], ranks.mesh(), Shard(0)),
    ]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    torch._dynamo.reset()
    with shardloss.loss_parallel():
        result = torch.compile(function, fullgraph=True, backend="aot_eager")(*leaves)
    check_all(Expected(function, *tensors), result, leaves)


@on_ranks(2)
def test_a_context_entered_inside_a_compiled_function(ranks):
    logits, target = batch(5, 12)
    leaf = spread(logits, ranks.mesh(), Shard(1)).requires_grad_()

    def step(x):
        with shardloss.loss_parallel():
            return F.cross_entropy(x * 2, target)

    torch._dynamo.reset()
    for _ in range(2):
        with fused_passes() as forward:
            loss = torch.compile(step, backend="aot_eager")(leaf)
        assert forward.call_count == 1
    check_all(Expected(lambda x: F.cross_entropy(x * 2, target), logits), loss, [leaf])


@pytest.mark.slow
@on_ranks(2)
def test_graphs_cached_under_other_contexts_are_not_reused(ranks):
    logits, target = classes_second(2, 12, 3, 5, ignored=0)  # PyTorch's gradient is wrong here
    expected = Expected(lambda x: F.cross_entropy(x, target), logits)
    labels = spread(target, ranks.mesh(), Replicate())

    def function(x, t):
        return F.cross_entropy(x, t)

    def is_fused(context):
        leaf = spread(logits, ranks.mesh(), Shard(1)).requires_grad_()
        with context(), fused_passes() as forward:
            loss = torch.compile(function, fullgraph=True)(leaf, labels)
            oracle.backward(loss)
        if context is shardloss.loss_parallel:
            expected.check_gradient(leaf.grad)
        return forward.called

    with tempfile.TemporaryDirectory() as cache:
        with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache):
            counters.clear()
            # The first round tests the graphs in memory, and the second those on disk.
            for _ in range(2):
                torch._dynamo.reset()
                assert not is_fused(stock.loss_parallel)
                assert is_fused(shardloss.loss_parallel)
                assert not is_fused(nullcontext)
                assert is_fused(shardloss.loss_parallel)
        assert counters["inductor"]["fxgraph_cache_hit"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("route", ["context", "function"])
@on_ranks(2)
def test_graphs_cached_by_another_release_are_not_reused(ranks, route):
    logits, target = batch(4, 12)
    inside = shardloss.loss_parallel if route == "context" else nullcontext
    loss = F.cross_entropy if route == "context" else shardloss.cross_entropy

    def comes_from_the_disk(revision):
        torch._dynamo.reset()
        counters.clear()
        reader = shardloss._context if route == "context" else shardloss._loss.ops
        with mock.patch.object(reader, "REVISION", revision), inside():
            torch.compile(lambda x: loss(x, target))(spread(logits, ranks.mesh(), Shard(1)))
        return counters["inductor"]["fxgraph_cache_hit"] > 0

    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache),
    ):
        found = [comes_from_the_disk(each) for each in (1, 1, 2)]
    assert found == [False, True, False], found


def test_a_change_in_any_layer_is_another_release(tmp_path):
    shutil.copytree(Path(shardloss.__file__).parent, copy := tmp_path / "shardloss")
    revisions = set()
    for name in ("_buffer/options", "_loss/ops", "_dtensor/placement", "_dispatch/routes"):
        path = copy / f"{name}.py"
        path.write_text(path.read_text() + "\n")
        revisions.add(runpy.run_path(copy / "_loss/revision.py")["REVISION"])
    assert len(revisions) == 4


@pytest.mark.slow
@pytest.mark.parametrize("route", ["context", "function"])
@on_ranks(4)
def test_no_rank_takes_another_ranks_graph_from_the_disk(ranks, route):
    """Taking this rank's part of a plain target is traced with the rank as a constant."""
    (logits, target), shares = batch(8, 12), torch.rand(8, 12).softmax(1)

    def function(x, t, p):
        if route == "function" and isinstance(x, DTensor):
            return shardloss.cross_entropy(x, t)
        return F.cross_entropy(x, t) + (F.cross_entropy(x, p) if route == "context" else 0)

    expected = Expected(lambda x: function(x, target, shares.to(x.dtype)), logits)
    context = shardloss.loss_parallel if route == "context" else nullcontext
    with tempfile.TemporaryDirectory() as own_folder:
        with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=ranks.gather(own_folder)[0]):
            for _ in ("cold", "warm"):
                torch._dynamo.reset()
                leaf = spread(logits, ranks.mesh("cpu", (2, 2)), Shard(0), Shard(1))
                if route == "function":  # here all ranks have the same groups and shapes
                    leaf = spread(logits, ranks.mesh(), Shard(0))
                with context():
                    loss = torch.compile(function)(leaf.requires_grad_(), target, shares)
                check_all(expected, loss, [leaf])
        ranks.gather(None)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is DTensor for kind in types):
            return NotImplemented
        if op.namespace == "shardloss":
            self.calls[op] = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)
        return op(*args, **(kwargs or {}))


@on_ranks(2)
def test_opcheck(ranks):
    """On the arguments that real calls give to each op."""
    (tensors, target), (logits, _) = head(2, 3, classes=10), batch(2, 3, 10)
    shard, group = spread(logits[0], ranks.mesh(), Shard(1)).requires_grad_(), ranks.group
    leaves = leaves_on("cpu", tensors)

    def in_context():
        with shardloss.loss_parallel():
            return F.nll_loss(shard.log_softmax(1), target[0])

    checked = set()
    for step in [
        lambda: shardloss.cross_entropy(logits.requires_grad_(), target, group=group),
        lambda: shardloss.token_stats(logits, target, group=group, entropy=True, argmax=True),
        lambda: fused("cross_entropy", leaves, target, group=group, weight=torch.ones(20)),
        lambda: fused("token_stats", leaves, target, group=group, skip_ignored=True),
        in_context,
    ]:
        with Recorder() as recorder:
            oracle.backward(step())
        for op, arguments in recorder.calls.items():
            torch.library.opcheck(op, arguments)
            checked.add(op.name().removeprefix("shardloss::").removesuffix("_uncaptured"))
    assert checked >= {"logits_forward", "logits_backward", "head_forward", "head_backward"}

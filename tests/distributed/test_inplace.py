"""`inplace_backward`: always the right gradient, and no new memory in the ordinary cases."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import oracle
import shardloss
from dtensors import spread
from heads import check_all, head, leaves_on
from oracle import Expected, batch
from ranks import on_ranks
from shardloss._bench.memory import peak_bytes


def in_place(logits, target):
    return shardloss.cross_entropy(logits, target, inplace_backward=True)


def check(program, *tensors):
    """`program(loss, *tensors)` with our loss against the same with the oracle's."""
    expected = Expected(lambda *each: program(oracle.cross_entropy, *each), *tensors)
    leaves = leaves_on("cpu", tensors)
    check_all(expected, program(in_place, *leaves), leaves)


class _KeepsItsResult(torch.autograd.Function):
    """Out of autograd's sight, as some kernels' wrappers do."""

    @staticmethod
    def forward(ctx, x):
        result = x.exp()
        ctx.kept = {"result": result.detach()}
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.kept["result"]


def _offloaded(function, *arguments):
    with torch.autograd.graph.save_on_cpu():
        return function(*arguments)


def _reader_before(loss, x, t):
    logits = x * 1
    return logits.square().mean() + loss(logits, t)


def _reader_after(loss, x, t):
    logits = x * 1
    return loss(logits, t) + logits.square().mean()


def _reader_of_an_overlapping_view(loss, x, t):
    logits = x * 1
    return logits[1:].logsumexp(-1).mean() + loss(logits[:-1], t[:-1])


def _offloaded_reader(loss, x, t):
    logits = x * 1
    return _offloaded(torch.sin, logits).mean() + loss(logits, t)


def _second_loss_by_keyword_in_a_checkpoint(loss, x, t):
    logits = x * 1
    second = checkpoint(lambda y: F.cross_entropy(y, t.abs() % 5), y=logits, use_reentrant=False)
    return second + loss(logits, t)


def _reader_by_closure_in_a_checkpoint(loss, x, t):
    logits = x * 1
    return checkpoint(lambda: logits.sin().mean(), use_reentrant=False) + loss(logits, t)


def _two_losses(loss, x, t):
    logits = x * 1
    return loss(logits, t) + loss(logits[..., :-1], t.abs() % 5)


def _detached_reader(loss, x, t):
    logits = x * 1
    return (logits.detach() * x).mean() + loss(logits, t)


def _compiled_producer(loss, x, t, compiler="aot_eager"):
    def model(x):
        logits = x @ torch.eye(x.shape[-1], dtype=x.dtype)
        return logits, logits.logsumexp(-1)

    logits, logsumexp = (torch.compile(model, backend=compiler) if loss is in_place else model)(x)
    return loss(logits, t) + logsumexp.square().mean()


def _changed_in_place(loss, x, t):
    logits = x * 1
    logits[:, :4].tanh_()
    return loss(logits, t)


def _leaf_read_first(loss, x, t):
    return x.sin().mean() + loss(x, t)


PROGRAMS = {
    "tanh": lambda loss, x, t: loss(x.tanh(), t),
    "view of tanh": lambda loss, x, t: loss(x.tanh()[:-1], t[:-1]),
    "offloaded tanh": lambda loss, x, t: loss(_offloaded(torch.tanh, x), t),
    "offloaded loss": lambda loss, x, t: _offloaded(loss, x.tanh(), t),
    "in a checkpoint": lambda loss, x, t: checkpoint(loss, x.tanh(), t, use_reentrant=False),
    "in a reentrant one": lambda loss, x, t: checkpoint(loss, x.tanh(), t, use_reentrant=True),
    "hidden in a function": lambda loss, x, t: loss(_KeepsItsResult.apply(x), t),
    "rows that overlap": lambda loss, x, t: loss((x * 1).flatten().unfold(0, 12, 7)[:6], t),
    "expanded rows": lambda loss, x, t: loss((x * 1)[:1].expand(6, 12), t),
    **{
        program.__name__[1:]: program
        for program in [
            _reader_before,
            _reader_after,
            _reader_of_an_overlapping_view,
            _offloaded_reader,
            _second_loss_by_keyword_in_a_checkpoint,
            _reader_by_closure_in_a_checkpoint,
            _two_losses,
            _detached_reader,
            _compiled_producer,
            _changed_in_place,
            _leaf_read_first,
        ]
    },
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_other_readers_see_the_logits(name):
    logits, target = batch(6, 12, scale=1, classes=11)
    check(lambda loss, x: PROGRAMS[name](loss, x, target), logits)


@pytest.mark.slow
def test_a_reader_in_the_graph_that_inductor_made_the_logits_in():
    logits, target = batch(6, 12, scale=1)
    check(lambda loss, x: _compiled_producer(loss, x, target, "inductor"), logits)


@pytest.mark.parametrize("view", [lambda p: p, lambda p: p[1:], lambda p: p.float()])
def test_a_parameter_is_left_alone(view):
    logits, target = batch(6, 12)
    parameter = torch.nn.Parameter(logits.clone())
    in_place(view(parameter), view(target).long()).backward()
    assert torch.equal(parameter, logits) and parameter.grad.data_ptr() != parameter.data_ptr()


def test_a_graph_that_is_kept_can_run_again():
    logits, target = batch(6, 12)
    loss = in_place(logits.requires_grad_() * 1, target)
    first, second = (torch.autograd.grad(loss, logits, retain_graph=keep) for keep in (True, False))
    assert torch.equal(*first, *second)


def test_a_reader_in_a_later_backward_pass_gets_an_error():
    logits, target = batch(6, 12)
    logits = logits.requires_grad_() + 1
    other = logits.sin().sum()
    in_place(logits, target).backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        other.backward()


VIEWS = {
    "whole": lambda x: x,
    "flattened": lambda x: x.flatten(0, 1),
    "shifted": lambda x: x[:, :-1],
}


def _is_overwritten(logits, target, view):
    """Whether the loss's own backward step allocates next to nothing."""
    viewed = view(logits)
    loss, size = in_place(viewed, view(target)), getattr(logits, "_local_tensor", logits).nbytes
    with peak_bytes(scratch=False) as peak:
        torch.autograd.grad(loss, viewed)
    return peak.bytes < size / 10


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_linear_layers_output_needs_no_memory(view, bias, autocast):
    tensors, target = head(2, 9, classes=4000, bias=bias)
    with torch.autocast("cpu", enabled=autocast):
        assert _is_overwritten(F.linear(*leaves_on("cpu", tensors)), target, VIEWS[view])
    assert not _is_overwritten(F.linear(*leaves_on("cpu", tensors)).tanh(), target, VIEWS[view])
    check(lambda loss, *each: loss(VIEWS[view](F.linear(*each)), VIEWS[view](target)), *tensors)


@pytest.mark.parametrize("view", VIEWS)
@on_ranks(2)
def test_dtensor_views(ranks, view):
    (x, w), target = head(2, 9, classes=4000, bias=False)
    mesh, view, logits = ranks.mesh(), VIEWS[view], F.linear(x, w)
    x, w = spread(x, mesh, Replicate()).requires_grad_(), spread(w, mesh, Shard(0)).requires_grad_()
    assert _is_overwritten(F.linear(x, w), target, view)
    local = F.linear(x.to_local(), w.to_local())
    assert _is_overwritten(DTensor.from_local(local, mesh, [Shard(2)]), target, view)

    for producer in (torch.tanh, torch.clone):
        expected = Expected(
            lambda y, f=producer: oracle.cross_entropy(view(f(y)), view(target)), logits
        )
        (leaf,) = leaves_on("cpu", [logits[..., ranks.span(4000)].contiguous()])
        sharded = DTensor.from_local(producer(leaf), mesh, [Shard(2)])
        oracle.backward(in_place(view(sharded), view(target)))
        expected.check_gradient(oracle.joined(ranks, leaf.grad, ranks.span(4000), logits.shape))

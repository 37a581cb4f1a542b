"""`embedding` and `linear` on a weight that stays sharded, against PyTorch's on the whole."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from test_data_parallel import _events, _fsdp_linear
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import backends
import faults
import oracle
import shardloss
from dtensors import spread
from heads import leaves_on
from launching import shared_folder
from manual import recipe
from ranks import NCCL, on_ranks
from shardloss import _layers as layers

HIDDEN, CLASSES = 16, 9  # of four ranks, the last has no class


def _placed(ranks, layout, whole, device):
    """Return the head, its keywords, the number of batches and which is this rank's."""
    if layout.startswith("plain"):
        head = leaves_on(device, [each[ranks.span(CLASSES)] for each in whole])
        where = {"group": ranks.group, "vocab_size": CLASSES}
        if layout == "plain":
            return head, where, 1, 0
        return head, where | {"data_parallel": "mean"}, 4, ranks.rank
    if layout == "DTensor":
        return (
            [spread(x.to(device), ranks.mesh(), Shard(0)).requires_grad_() for x in whole],
            {},
            1,
            0,
        )
    grid, sharing = ranks.mesh(shape=(2, 2)), 2 if layout == "FSDP and tensor" else 1
    meshes = {"FSDP": [ranks.mesh()], "HSDP": [grid]}.get(layout, [grid["a"], grid["b"]])
    head = _fsdp_linear(*whole, *meshes)
    return head, {"data_parallel": "mean"}, 4 // sharing, ranks.rank // sharing


@pytest.mark.gpu_each("layout")
@pytest.mark.parametrize("counts", [(2, 0, 3, 1), (19, 30, 0, 4)], ids=["few tokens", "many"])
@pytest.mark.parametrize(
    "layout", ["plain", "DTensor", "plain, own tokens", "FSDP", "HSDP", "FSDP and tensor"]
)
@on_ranks(4)
def test_a_tied_weight(ranks, any_device, layout, counts):
    classes = CLASSES + 3 * (layout == "FSDP and tensor")
    whole = [torch.randn(classes, HIDDEN) / 4, torch.randn(classes)]
    head, where, count, own = _placed(ranks, layout, whole, any_device)
    batches = [torch.randint(classes, (1, n)) for n in counts[:count]]
    exact = [each.double().requires_grad_() for each in whole]
    expected = [F.linear(F.embedding(ids, exact[0], 4), *exact) for ids in batches]
    (sum(each.sin().sum() for each in expected) / count).backward()
    with _events(), mock.patch.object(layers, "_CHUNK", 8 * HIDDEN):
        ids = batches[own].to(any_device)
        hidden = shardloss.embedding(ids, head[0], padding_idx=4 - classes, **where)
        logits = shardloss.linear(hidden, *head, **where).mul_(1)
        logits.sin().sum().backward()
    assert torch.equal(hidden.cpu(), whole[0][batches[own]])
    torch.testing.assert_close(logits.cpu(), expected[own].float())
    for found, leaf in zip(head, exact, strict=True):
        grad = found.grad
        if layout.startswith("plain"):
            grad = oracle.joined(ranks, grad, ranks.span(classes), leaf.shape, 0)
        assert oracle.error(oracle.whole(grad), leaf.grad) < 1e-5


def test_a_whole_weight():
    ids, weight = torch.tensor([[3, 0]], dtype=torch.int16), torch.randn(5, 4)
    hidden = shardloss.embedding(ids, weight, data_parallel="mean")
    assert torch.equal(hidden, weight[ids.long()])
    assert torch.equal(shardloss.linear(hidden, weight), F.linear(hidden, weight))
    assert shardloss.linear(hidden.bfloat16(), weight).dtype == torch.bfloat16
    for text, function, arguments, options in [
        ("padding_idx", shardloss.embedding, (ids, weight), {"padding_idx": 5}),
        ("vocab_size", shardloss.embedding, (ids, weight), {"vocab_size": 6}),
        ("weight must be", shardloss.linear, (hidden[..., 1:], weight), {}),
        ("bias", shardloss.linear, (hidden, weight, weight[0]), {}),
    ]:
        with pytest.raises(ValueError, match=text):
            function(*arguments, **options)


@pytest.mark.skipif(backends.CARD, reason=faults.ENDS_PROCESS)
@on_ranks(2)
def test_tokens_that_do_not_fit(ranks, any_device):
    weight, where = torch.randn(4, HIDDEN, device=any_device), {"group": ranks.group}
    ids = torch.arange(3, device=any_device)
    for text, function, given, more in [
        ("different ids.*data_parallel", shardloss.embedding, ids + ranks.rank, {}),
        ("number of tokens", shardloss.embedding, ids[ranks.rank :] * 0, {}),
        ("from 0 to 7", shardloss.embedding, ids + 6, {}),
        ("different hidden states", shardloss.linear, weight.roll(ranks.rank, 0), {}),
        (
            "rank 1 go from 6 to 8",
            shardloss.embedding,
            ids + 6 * ranks.rank,
            {"data_parallel": "sum"},
        ),
    ]:
        with pytest.raises((ValueError, IndexError, RuntimeError), match=text):
            function(given, weight, vocab_size=8, **where, **more)


def _fails(text):
    """A GPU asserts."""
    return pytest.raises((ValueError, IndexError, RuntimeError), match=text)


@pytest.mark.skipif(backends.CARD, reason=faults.ENDS_PROCESS)
@pytest.mark.gpu_each("data_parallel")
@pytest.mark.parametrize("data_parallel", [None, "sum"])
@on_ranks(2)
def test_calls_that_differ(ranks, any_device, data_parallel):
    ids, x = torch.arange(100, device=any_device), torch.randn(3, HIDDEN, device=any_device)
    weight, bias = torch.randn(50, HIDDEN, device=any_device), torch.ones(50, device=any_device)
    where = {"group": ranks.group, "data_parallel": data_parallel}
    embed = partial(shardloss.embedding, ids=ids, weight=weight, **where)
    project = partial(shardloss.linear, input=x, weight=weight, bias=bias, **where)
    longer = torch.randn(51, HIDDEN, device=any_device)
    for text, usual, other in [
        ("do not tile", embed, partial(embed, weight=longer)),
        ("do not tile", project, partial(project, weight=longer, bias=longer[:, 0])),
        ("vocab_size", embed, partial(embed, vocab_size=102)),
        ("padding_idx|does not fit", embed, partial(embed, padding_idx=100)),
        ("hidden size", embed, partial(embed, weight=weight[:, 1:])),
        ("dtype", embed, partial(embed, weight=weight.bfloat16())),
        ("dtype", project, partial(project, input=x.bfloat16())),
        ("bias", project, partial(project, bias=bias[1:])),
        ("weight", project, partial(project, weight=weight[:, 1:])),
        ("requires grad", project, partial(project, input=x.clone().requires_grad_())),
        ("kind of call", project, embed),
        ("checkpointing", project, partial(checkpoint, project, use_reentrant=False)),
    ]:
        with _fails(text):
            (usual if ranks.rank else other)()
    assert torch.equal(embed()[ranks.span(100)], weight)


@pytest.mark.skipif(backends.CARD, reason=faults.ENDS_PROCESS)
@on_ranks(2)
def test_every_id_is_compared(ranks, any_device):
    weight, ids = torch.randn(4, 2, device=any_device), torch.arange(1000, device=any_device) % 8
    for place in (1, 500, 998):
        own = ids.clone()
        own[place], own[place + 1] = ids[place + ranks.rank], ids[place + 1 - ranks.rank]
        with _fails("different ids"):
            shardloss.embedding(own, weight, group=ranks.group)


def _tied(ids, weight, **where):
    hidden = shardloss.embedding(ids, weight, padding_idx=4, **where)
    return hidden, shardloss.linear(hidden.sin(), weight, **where)


@pytest.mark.skipif(backends.CARD, reason=faults.ENDS_PROCESS)
@on_ranks(2)
def test_upstream_gradients(ranks, any_device):
    weight = torch.randn(10, HIDDEN, device=any_device)[ranks.span(10)].requires_grad_()
    ids = torch.randint(10, (2, 3), device=any_device)
    for index in range(2):
        grad = torch.randn_like(_tied(ids, weight, group=ranks.group)[index])
        grad -= grad.mean(-1, keepdim=True)  # as a softmax's
        _tied(ids, weight, group=ranks.group)[index].backward(
            grad.bfloat16().float() if ranks.rank else grad
        )
        for other in (grad * 1.1, -grad, grad.roll(1, -1), grad.flip(0)):
            _tied(ids, weight, group=ranks.group)[index].backward(other if ranks.rank else grad)
            with _fails("sent different gradients"):
                _tied(ids, weight, group=ranks.group)


@pytest.mark.skipif(backends.CARD, reason=faults.ENDS_PROCESS)
@on_ranks(2)
def test_a_large_gradient_in_the_embedding_hides_none_in_the_loss(ranks, any_device):
    weight, where = torch.randn(5, HIDDEN, device=any_device), {"group": ranks.group}
    ids = torch.arange(10, device=any_device)
    hidden = shardloss.embedding(ids, weight.requires_grad_(), **where)
    loss = shardloss.cross_entropy(torch.ones_like(ids)[:, None] * weight[:, 0], ids, **where)
    (1e4 * hidden.sum() + loss / (20 + ranks.rank)).backward()
    with _fails("sent different gradients"):
        shardloss.embedding(ids, weight, **where)


@pytest.mark.parametrize("data_parallel", [None, "sum"])
@on_ranks(2)
def test_double_backward_is_refused(ranks, any_device, data_parallel):
    weight = torch.randn(5, HIDDEN, device=any_device, requires_grad=True)
    ids = torch.arange(10, device=any_device)
    for result in _tied(ids, weight, group=ranks.group, data_parallel=data_parallel):
        with pytest.raises(RuntimeError, match="double backward"):
            torch.autograd.grad(result.square().sum(), weight, create_graph=True)


@backends.each_compiler
@pytest.mark.gpu_each("layout", "compiler")
@pytest.mark.parametrize("layout", ["plain", "DTensor"])
@on_ranks(2)
def test_one_graph(ranks, any_device, layout, compiler):
    whole = torch.randn(CLASSES, HIDDEN) / 4
    (weight,), where, _, _ = _placed(ranks, layout, [whole], any_device)
    torch._dynamo.reset()
    step = torch.compile(partial(_tied, **where), backend=compiler, fullgraph=True)
    for length in (3, 5, 6):  # the second makes the length dynamic
        ids, exact = torch.randint(CLASSES, (2, length)), whole.double().requires_grad_()
        expected = F.linear(F.embedding(ids, exact, 4).sin(), exact)
        expected.sin().sum().backward()
        with (
            torch.compiler.set_stance("fail_on_recompile" if length == 6 else "default"),
            torch._inductor.config.patch(inplace_buffers=not backends.EMULATED),
        ):
            logits = step(ids.to(any_device), weight)[1]
            (grad,) = torch.autograd.grad(logits.sin().sum(), weight)
        torch.testing.assert_close(logits.cpu(), expected.float())
        if layout == "plain":
            grad = oracle.joined(ranks, grad, ranks.span(CLASSES), exact.shape, 0)
        assert oracle.error(oracle.whole(grad), exact.grad) < 1e-5
    if not backends.CARD:
        with _fails("different ids"):
            step((ids.to(any_device) + ranks.rank) % CLASSES, weight)


def _selectively(policy):
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    return partial(checkpoint, use_reentrant=False, context_fn=contexts)


@on_ranks(2)
def test_any_shape_and_context(ranks, any_device):
    whole, where = torch.randn(10, HIDDEN, device=any_device), {"group": ranks.group}
    weight, tied = whole[ranks.span(10)].clone().requires_grad_(), partial(_tied, **where)
    ids = torch.randint(10, (4, 3), device=any_device)
    runs = [(lambda f, *given: f(*given), x) for x in (ids[0, 0], ids[:0], ids[:1].expand(90, 3))]
    runs += [(partial(checkpoint, use_reentrant=False), ids.T)]
    runs += [(_selectively(CheckpointPolicy[n]), ids) for n in ("MUST_SAVE", "MUST_RECOMPUTE")]
    runs += [(lambda f, *given: make_fx(f, pre_dispatch=True)(*given)(*given), ids)]
    for run, given in runs:
        exact = whole.double().requires_grad_()
        expected = F.linear(F.embedding(given, exact, 4).sin(), exact)
        logits = run(lambda *arguments: tied(*arguments)[1].sin(), given, weight)
        torch.testing.assert_close(logits, expected.sin().float())
        (grad,) = torch.autograd.grad(logits.sum(), weight)
        (wanted,) = torch.autograd.grad(expected.sin().sum(), exact)
        torch.testing.assert_close(grad, wanted[ranks.span(10)].float(), rtol=1e-4, atol=1e-3)
    with torch.inference_mode(), torch.autocast(any_device, torch.bfloat16):
        assert tied(ids, weight)[1].dtype == torch.bfloat16
    tied(ids, weight.double())[1].sum().backward()
    on_meta = tied(ids.to("meta"), weight.detach().to("meta").requires_grad_())[1]
    on_meta.sum().backward()
    assert on_meta.shape == (4, 3, 10)


@pytest.mark.gpu
@on_ranks(2)
def test_no_wait_for_the_device(ranks):
    weight, ids = torch.randn(5, HIDDEN).cuda().requires_grad_(), torch.arange(10).cuda()
    with backends.counted_waits() as waits:
        _tied(ids, weight, group=ranks.group)[1].sum().backward()
    assert not (waits and NCCL)


@pytest.mark.gpu
@on_ranks(2)
def test_the_recipe_for_a_tied_model(ranks, any_device):
    """Beside the same model, unsharded, on both ranks' batches."""
    batches = torch.randint(100, (3, 2, 2, 7)).to(any_device)  # step, rank, sequence, token

    def start(folder):
        return recipe("tied", mesh=ranks.mesh(), policy=MixedPrecisionPolicy(), folder=folder)

    with shared_folder(ranks) as folder:
        run = start(folder)
        whole = {
            n: oracle.whole(x).detach().to(any_device).requires_grad_()
            for n, x in run["model"].named_parameters()
        }
        optimizer = torch.optim.AdamW(whole.values(), 1e-2)

        def logits_of(ids):
            hidden = F.linear(whole["weight"][ids], whole["body.0.weight"], whole["body.0.bias"])
            return F.linear(F.gelu(hidden), whole["weight"])

        def loss_of(ids):
            return F.cross_entropy(logits_of(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

        for step, batch in enumerate(batches):
            torch.testing.assert_close(run["train"](batch[ranks.rank]), loss_of(batch[ranks.rank]))
            optimizer.zero_grad()
            (sum(map(loss_of, batch)) / 2).backward()
            optimizer.step()
            prompt = batch[ranks.rank, :, : 2 + ranks.rank]
            torch.testing.assert_close(run["evaluate"](prompt), loss_of(prompt))
            torch.manual_seed(step)
            sampled = run["sample"](prompt, 1)[:, -1:]
            torch.manual_seed(step)
            assert torch.equal(sampled, logits_of(prompt)[:, -1].softmax(-1).multinomial(1))
            if step == 0:
                run["save"]()
                (run := start(folder))["resume"]()

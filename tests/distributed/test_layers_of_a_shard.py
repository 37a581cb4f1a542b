"""`embedding` and `linear` on a weight that stays sharded, against PyTorch's on the whole."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from test_data_parallel import _events, _fsdp_linear
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard

import backends
import faults
import oracle
import shardloss
from dtensors import spread
from heads import leaves_on
from launching import shared_folder
from manual import recipe
from ranks import on_ranks
from shardloss._engine import layers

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
        ("different ids", shardloss.embedding, ids[ranks.rank :] * 0, {}),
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

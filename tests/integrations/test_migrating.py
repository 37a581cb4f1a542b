"""The manual's blocks for people who come from another loss, beside that loss itself."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import models
import oracle
import shardloss
from heads import head, leaves_on
from manual import recipe

pytestmark = pytest.mark.trainers


def check(name, device, **names):
    (hidden, weight, bias), target = head(24, hidden=32, classes=64)
    hidden, weight, bias = leaves = leaves_on(device, [hidden, weight, bias])
    given = {"hidden": hidden, "weight": weight, "bias": bias, "target": target.to(device)}
    if name == "from cce":
        given["hidden"] = hidden.view(3, 8, 32)
        given["input_ids"] = torch.randint(64, (3, 8)).to(device)
        leaves.pop()
    found = recipe(name, F=F, shardloss=shardloss, **given, **names)
    before, after = (
        [found[side], *torch.autograd.grad(found[side], leaves)] for side in ("before", "after")
    )
    assert max(map(oracle.error, after, before)) < 1e-5


def test_from_pytorch(any_device):
    check("from pytorch", any_device)


@pytest.mark.gpu
def test_from_liger():
    liger = pytest.importorskip("liger_kernel.transformers")
    module = liger.LigerFusedLinearCrossEntropyLoss
    check("from liger", "cuda", LigerFusedLinearCrossEntropyLoss=module)


@pytest.mark.gpu
def test_beside_ligers_other_kernels():
    pytest.importorskip("liger_kernel.transformers")
    model, stock = models.twins()
    given = models.inputs()
    losses = [stock(**given).loss]  # before Liger patches the module's functions
    recipe("beside liger", model=model)
    output = model(**given)
    assert output.logits is None and "Liger" in repr(model)
    (output.loss + losses[0]).backward()
    assert oracle.error(output.loss, losses[0]) < 1e-5
    assert oracle.error(model.lm_head.weight.grad, stock.lm_head.weight.grad) < 1e-4


@pytest.mark.gpu
def test_from_cut_cross_entropy():
    """By its implementation in PyTorch, since the emulator has no tensor cores."""
    function = pytest.importorskip("cut_cross_entropy").linear_cross_entropy
    package = SimpleNamespace(linear_cross_entropy=partial(function, impl="torch_compile"))
    with torch.compiler.set_stance("force_eager"):
        check("from cce", "cuda", cut_cross_entropy=package)


def test_the_readmes_line(any_device):
    pytest.importorskip("transformers")
    model, stock = models.twins()
    recipe("readme line", model=model)
    output = model(**(given := models.inputs()))
    assert output.logits is None and oracle.error(output.loss, stock(**given).loss) < 1e-5

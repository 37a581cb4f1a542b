"""The one way in which the adapters replace a trainer's functions."""

import copy
import inspect
from types import SimpleNamespace

import pytest
import torch

from shardloss.integrations._patch import Misfit, Patch


def ours(logits, labels, scale=1):
    return logits, labels, scale


def replaced(stock, function=ours):
    owner = SimpleNamespace(loss=stock)
    Patch().replace(owner, "loss", function).apply()
    return owner.loss


def test_every_kind_of_attribute_is_restored_even_after_an_error():
    class Model(torch.nn.Linear):
        kind = None

    model = Model(2, 2)
    model.hook = None
    before = dict(vars(model)), dict(vars(Model)), model.weight
    patch = Patch().set(model, "hook", 1).set(model, "hook", 2).set(model, "weight", 3)
    with pytest.raises(KeyError), patch.set(Model, "kind", 4).set(Model, "forward", 5):
        assert (model.hook, model.weight, model.kind, model.forward) == (2, 3, 4, 5)
        raise KeyError
    assert (vars(model), vars(Model)) == before[:2] and model.weight is before[2]


def test_arguments_are_bound_by_name_with_the_trainers_defaults():
    loss = replaced(lambda labels, scale=7, logits=None: None)
    assert loss("y", logits="x") == ("x", "y", 7)
    assert replaced(loss)("y", 2, "x") == ("x", "y", 2)
    assert replaced(lambda logits, labels: None)("x", "y") == ("x", "y", 1)


def test_a_new_argument_is_accepted_while_it_has_its_default():
    loss = replaced(lambda logits, mask=None, labels=None, cap=0.0, **more: None)
    assert loss("x", None, "y", 0.0) == loss("x", labels="y") == ("x", "y", 1)
    for name, value in {"mask": torch.ones(2), "cap": 30.0, "unnamed": True}.items():
        with pytest.raises(Misfit, match=f"loss got a value for its new argument `{name}`"):
            loss("x", labels="y", **{name: value})


@pytest.mark.parametrize(
    "stock, text",
    [
        (None, "loss is gone"),
        (lambda logits, target: None, "loss has lost its argument `labels`"),
        (lambda logits, labels, mask: None, "loss has the new argument `mask`"),
        (lambda logits, labels, *more: None, "loss has the new argument `more`"),
    ],
)
def test_what_cannot_be_honoured_is_named_before_anything_changes(stock, text):
    owner = SimpleNamespace(loss=stock, other=1)
    with pytest.raises(Misfit, match=text):
        Patch().set(owner, "other", 2).replace(owner, "loss", ours).apply()
    assert vars(owner) == {"loss": stock, "other": 1}


def test_an_autograd_function_and_its_apply():
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, labels, logits, scale=3):
            raise AssertionError

    assert replaced(Loss).apply("y", "x") == replaced(Loss.apply)("y", "x") == ("x", "y", 3)


def test_a_wrapper_passes_on_what_it_does_not_name_and_follows_a_deep_copy():
    class Trainer:
        def step(self, batch, new=None):
            return self, batch, new

    trainer = Trainer()
    Patch().replace(trainer, "step", lambda call, batch: (batch, call())).apply()
    assert list(inspect.signature(trainer.step).parameters) == ["batch", "new"]
    for each in (trainer, copy.deepcopy(trainer)):
        assert each.step(1, new=2) == (1, (each, 1, 2))

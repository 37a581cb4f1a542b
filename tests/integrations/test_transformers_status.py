"""The transformers adapter is on, or says that it is not."""

import copy
import logging
import warnings
from types import MethodType
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from breadth import also_on_gpus
from hugging_face import launched
from logs import logged
from models import CLASSES, inputs, lora, switch, tiny
from shardloss.integrations.transformers import causal_lm_loss, token_stats
from trainer_runs import trainer
from watching import quiet

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")
pytestmark = pytest.mark.trainers

ON = logging.INFO, "shardloss: the fused head of LlamaForCausalLM is on"


def ligers_forward(self, input_ids, labels, **_):
    """Like Liger's, it reads the head's weight, and calls neither the head nor `loss_function`."""
    logits = self.model(input_ids).last_hidden_state @ self.lm_head.weight.T
    loss = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
    return transformers.modeling_outputs.CausalLMOutput(loss)


ligers_forward.__module__ = "liger_kernel.transformers.model.llama"


def with_liger(model, where):
    if where == "class":
        return mock.patch.object(type(model), "forward", ligers_forward)
    return mock.patch.object(model, "forward", MethodType(ligers_forward, model))


def train(model, steps=2):
    for _ in range(steps):
        model(**inputs()).loss.backward()


def test_one_line_for_each_model_when_its_head_first_runs():
    with logged() as records:
        model = switch(tiny("llama"))
        model.generate(inputs()["input_ids"], max_new_tokens=1)
        assert not records
        train(model), token_stats(model, **inputs())
        assert records == [ON]
        train(copy.deepcopy(model))
        assert records == [ON, ON]
        model.loss_function = causal_lm_loss()
        train(model.eval())
    assert records[2:] == [(logging.INFO, "shardloss: the fused loss of causal_lm_loss is on")]


def test_a_compiled_model_logs_it_and_is_compiled_once():
    torch.compiler.reset()
    model, graphs = switch(tiny("llama")), []
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    with logged() as records:
        train(model, 3)
    assert records == [ON] and len(graphs) == 1


def test_the_cause_is_logged_where_warnings_are_ignored():
    model = switch(tiny("llama"))
    model.lm_head.register_forward_hook(lambda *_: None)
    with warnings.catch_warnings(), logged() as records:
        warnings.simplefilter("ignore")
        train(model)
    ((level, message),) = records
    assert level == logging.WARNING and "did not run, because a hook on its head" in message


@pytest.mark.parametrize("where", ["class", "model"])
@pytest.mark.parametrize("wrap", [lambda model: model, lora], ids=["bare", "PEFT"])
def test_ligers_patch_in_either_order(where, wrap):
    model, advice = tiny("llama"), "fused_linear_cross_entropy=False"
    with with_liger(model, where), pytest.raises(ValueError, match=f"Liger.*{advice}"):
        switch(model)
    wrapped = wrap(switch(model, z_loss=0.1, label_smoothing=0.1))
    train(wrapped, 1)
    lost = pytest.raises(RuntimeError, match=f"label_smoothing and z_loss would be lost.*{advice}")
    with with_liger(model, where), lost:
        train(wrapped, 1)
    switch(model)
    with with_liger(model, where), pytest.warns(match=f"did not run.*{advice}"):
        train(wrapped)


@also_on_gpus
@launched()
def test_a_loss_on_the_logits_must_not_lose_the_options(tmp_path):
    def others(outputs, labels, **_):
        return F.cross_entropy(outputs.logits.mT, labels)

    model = switch(tiny("llama"), z_loss=0.1)
    run = trainer(model, tmp_path, max_steps=1, eval_on_start=True)
    run.compute_loss_func = others
    lost = pytest.raises(RuntimeError, match=r"z_loss would be lost.*without labels")
    with lost, pytest.warns(match="without labels"):
        run.train()
    run.compute_loss_func = lambda out, labels, **_: model.loss_function(
        out.logits, labels, CLASSES
    )
    assert run.train().global_step == 1


@pytest.mark.filterwarnings("ignore:shardloss.*without labels")
def test_other_passes_beside_the_fused_one_are_no_error():
    model, batch = switch(tiny("llama"), z_loss=0.1), inputs()
    hidden, logits = model.model(batch["input_ids"])[0], model(batch["input_ids"]).logits
    with quiet():
        (hidden.sum() + logits.sum() + model(**batch).loss).backward()
        stock = model.forward
        model.forward = lambda **given: stock(**given)  # it hides what it wraps
        train(model)


def test_training_on_the_body_alone_is_noticed():
    model = switch(tiny("llama"))
    with pytest.warns(match="did not run"):
        model.model(inputs()["input_ids"])[0].sum().backward()

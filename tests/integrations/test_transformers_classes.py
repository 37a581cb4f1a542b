"""Encoder-decoders, masked LMs, and every other language model class of transformers."""

import copy
import re
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard

import model_zoo
from backends import DEVICE
from breadth import also_on_gpus, fewer_on_gpus
from manual import ROOT
from models import CLASSES, check_gradients, check_same_step, fused, switch
from ranks import on_ranks
from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations.transformers import token_stats
from trainer_runs import check_same_run, trained
from watching import falls_back, quiet

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.trainers

BART, BERT, T5 = "BartForConditionalGeneration", "BertForMaskedLM", "T5ForConditionalGeneration"
OTHERS = [T5, "T5GemmaForConditionalGeneration", "WhisperForConditionalGeneration"]
OTHERS += ["ModernBertForMaskedLM", "BartForCausalLM", "GPT2DoubleHeadsModel"]


def twins(name, **changes):
    stock = model_zoo.build(name, **changes).to(DEVICE)
    return copy.deepcopy(stock), stock


def on_whole_logits(name, stock, batch):
    """The logits, and the label that each position scores."""
    labels = batch["labels"]
    return stock(**batch).logits, F.pad(labels, (-1, 1), value=-100) if "GPT2" in name else labels


@also_on_gpus
@fewer_on_gpus("name", [BART], [BERT, *OTHERS])
def test_the_loss_and_the_results_per_token(name):
    model, stock = twins(name)
    batch = model_zoo.batch_for(switch(model))
    check_same_step(model, stock, fused(), **batch)
    assert model(**batch).logits is None
    logits, target = on_whole_logits(name, stock, batch)
    temperature = torch.rand(target.shape, device=DEVICE) + 0.5
    expected = -F.cross_entropy((logits / temperature[..., None]).mT, target, reduction="none")
    with fused():
        found = token_stats(model, **batch, temperature=temperature).logprob
    torch.testing.assert_close(found, expected)
    model.get_output_embeddings().register_forward_hook(lambda *_: None)
    with falls_back(CLASSES, "a hook"):
        found = token_stats(model, **batch, temperature=temperature).logprob
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("training", [True, False])
def test_options_reach_a_models_own_cross_entropy(training):
    model, stock = twins(BART)
    batch = model_zoo.batch_for(switch(model.train(training), label_smoothing=0.2))
    logits, target = on_whole_logits(BART, stock, batch)
    output = model(**batch)
    torch.testing.assert_close(output.loss, F.cross_entropy(logits.mT, target, label_smoothing=0.2))
    assert (output.logits is None) == training


def test_a_loss_that_picks_its_tokens_has_no_results_per_token():
    model, stock = twins("ModernBertForMaskedLM", sparse_prediction=True)
    batch = model_zoo.batch_for(switch(model))
    check_same_step(model, stock, fused(), **batch)
    with pytest.raises(ValueError, match="picks among the labels"):
        token_stats(model, **batch)


@also_on_gpus
@fewer_on_gpus("name", [BART], [BERT, T5, "EsmForMaskedLM"])
@on_ranks(2)
def test_sharded(ranks, name):
    model, stock = twins(name, **{"pad_token_id": 0} if "Esm" in name else {})
    own = switch(copy.deepcopy(model), ranks.group, data_parallel="mean")
    check_same_step(switch(model, ranks.group), stock, fused(2), **model_zoo.batch_for(model))
    fully_shard(own, mesh=ranks.mesh(), ignored_params={*own.get_output_embeddings().parameters()})
    fully_shard(stock, mesh=ranks.mesh())
    check_same_step(own, stock, quiet(), steps=2, **model_zoo.batch_for(model, ranks.rank))


@pytest.mark.gpu
@pytest.mark.parametrize("name, smoothing", [("ModernBertForMaskedLM", 0.1), (BART, 0.0)])
def test_in_trainer(tmp_path, name, smoothing):
    model, stock = twins(name)
    settings = {"label_smoothing_factor": smoothing, "save_strategy": "no"}
    ours = trained(switch(model, eval_logits=False), tmp_path, fused(), **settings)
    check_same_run(ours, trained(stock, tmp_path, quiet(), **settings))


def test_the_stand_in_gives_the_real_result_or_refuses():
    head, hidden = torch.nn.Linear(4, 4), torch.randn(4, 4, 4)  # so that no shape tells
    mask, bias = torch.rand(4, 4) < 0.5, torch.randn(1, 4)
    taken = [
        lambda x: x[:, :-1],
        lambda x: x[..., 1:, :].contiguous().view(-1, x.size(-1)),
        lambda x: x[mask],
        lambda x: x[None, 1],
        lambda x: x.reshape((16, -1))[mask.flatten(), :],
        lambda x: x.flatten(0, 1),
        lambda x: torch.tanh((x * 3 + bias) / 2) * 5,
    ]
    for change in taken:
        found = change(DeferredLogits(head, hidden))
        options = found.options()
        logits = head(found.hidden)
        if options["linear_bias"] is not None:
            logits = logits + options["linear_bias"]
        logits = logits * options["logit_scale"]
        if cap := options.get("softcap"):
            logits = cap * torch.tanh(logits / cap)
        torch.testing.assert_close(logits, change(head(hidden)))
    refused = [
        lambda x: x[..., :2],
        lambda x: x[..., mask[0]],
        lambda x: x[:, :, 1],
        lambda x: x[mask, 1:],
        lambda x: x[mask[None].expand(4, 4, 4)],
        lambda x: x.view(4, -1),
        lambda x: x.view(-1),
        lambda x: x.flatten(1),
        lambda x: x.transpose(1, 2),
        lambda x: x + bias.T,
        lambda x: x + hidden,
        lambda x: x.tanh() + bias,
        list,
    ]
    for change in refused:
        with pytest.raises(Unsupported):
            change(DeferredLogits(head, hidden))


def step(model):
    torch.manual_seed(0)  # some models draw in training mode
    loss = model(**model_zoo.batch_for(model)).loss
    loss.backward()
    return loss


def verdict(name):
    try:
        model, stock = twins(name)
        expected = step(stock)
    except Exception:
        return "does not run"
    try:
        with fused():
            loss = step(switch(model))
    except ValueError as error:
        assert f"cannot handle {name}: " in str(error)
        return "is refused"
    torch.testing.assert_close(loss, expected, msg=f"{name}: {{}}".format)
    check_gradients(model, stock)
    return "matches"


@pytest.mark.slow
def test_every_class_matches_or_is_refused_by_name():
    names = defaultdict(list)
    for name in model_zoo.class_names():
        names[verdict(name)].append(name)
    counts = [len(names[each]) for each in ("does not run", "matches", "is refused")]
    print(counts, names["is refused"])
    page = " ".join((ROOT / "docs/transformers.md").read_text().split())
    stated = re.search(r"(\d+) do not run from .*? (\d+) match .*? (\d+) are refused", page)
    assert counts == [int(each) for each in stated.groups()]

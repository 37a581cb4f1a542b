"""What earlier releases stored. `tests/stored/N` was written by the release of format N."""

import subprocess
import sys

import pytest
import torch

import models
import shardloss
from manual import ROOT

STORED = ROOT / "tests/stored/1"


def test_the_module_and_the_statistics_load_whole():
    with torch.serialization.safe_globals([shardloss.CrossEntropyLoss, shardloss.TokenStats, set]):
        stored = torch.load(STORED / "loss.pt", weights_only=True)
    module, inputs = stored["module"], (stored["logits"], stored["target"])
    assert type(module) is shardloss.CrossEntropyLoss and module.inplace_backward
    module.load_state_dict(stored["state"])
    torch.testing.assert_close(module(*inputs), stored["loss"])
    assert type(stored["stats"]) is shardloss.TokenStats
    stats = shardloss.token_stats(*inputs, ignore_index=-1, entropy=True, argmax=True)
    torch.testing.assert_close(stats, stored["stats"])


def test_public_names_load_before_shardloss_is_imported():
    script = """
import sys, torch
stored = torch.load(sys.argv[1], weights_only=False)
import shardloss
assert len(stored) == 7 and all(each is getattr(shardloss, each.__name__) for each in stored)
"""
    subprocess.run([sys.executable, "-c", script, STORED / "names.pt"], check=True)


@pytest.mark.trainers
def test_a_model_with_the_fused_head_loads_whole():
    pytest.importorskip("transformers")
    stored = torch.load(STORED / "transformers.pt", weights_only=False)
    model, inputs = stored["model"], stored["inputs"]
    assert model.lm_head.chunk_size == 4 and model.lm_head.weight is model.model.embed_tokens.weight
    model.load_state_dict(stored["state"])
    with pytest.warns(UserWarning, match="Call use_fused_head"):
        torch.testing.assert_close(model(**inputs).loss, stored["loss"])
    logits = model(inputs["input_ids"]).logits
    torch.testing.assert_close(stored["loss_function"](logits, inputs["labels"]), stored["loss"])
    models.switch(model)
    with models.fused(classes=model.config.vocab_size):
        torch.testing.assert_close(model(**inputs).loss, stored["loss"])

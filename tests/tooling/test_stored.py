"""What earlier releases stored. `tests/stored/N` was written by the release of format N."""

import pickle
import pkgutil
import subprocess
import sys

import pytest
import torch

import models
import shardloss
import watching
from manual import ROOT
from ranks import on_ranks

STORED = ROOT / "tests/stored"
CLASSES = [
    shardloss.CrossEntropyLoss,
    shardloss.TokenStats,
    shardloss.Distillation,
    shardloss.TopLogprobs,
]


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_the_module_and_the_results_load_whole(version):
    with torch.serialization.safe_globals([*CLASSES, set]):
        stored = torch.load(STORED / f"{version}/loss.pt", weights_only=True)
    module, logits, target = stored["module"], stored["logits"], stored["target"]
    assert type(module) is shardloss.CrossEntropyLoss and module.inplace_backward
    module.load_state_dict(stored["state"])
    torch.testing.assert_close(module(logits, target), stored["loss"])
    results = {
        "stats": shardloss.token_stats(logits, target, ignore_index=-1, entropy=True, argmax=True)
    }
    if version > 1:
        results["top"] = shardloss.top_logprobs(logits, 3)
        results["distillation"] = shardloss.distillation_loss(
            logits, stored["teacher"], target, ignore_index=-1, beta=0.3, hard_weight=0.5
        )
    if version > 2:
        assert stored["invariant"].invariant
        torch.testing.assert_close(stored["invariant"](logits, target), stored["invariant_loss"])
    for name, result in results.items():
        assert type(stored[name]) is type(result)
        torch.testing.assert_close(result, stored[name])


def test_public_names_load_before_shardloss_is_imported():
    script = """
import sys, torch
stored = [torch.load(path, weights_only=False) for path in sys.argv[1:]]
import shardloss
assert list(map(len, stored)) == [7, 14, 14, 16]
assert all(each is getattr(shardloss, each.__name__) for names in stored for each in names)
"""
    paths = [STORED / f"{version}/names.pt" for version in (1, 2, 3, 4)]
    subprocess.run([sys.executable, "-c", script, *paths], check=True)


@pytest.mark.trainers
def test_a_model_of_format_1_loads_whole():
    pytest.importorskip("transformers")
    stored = torch.load(STORED / "1/transformers.pt", weights_only=False)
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


@pytest.mark.trainers
def test_a_model_of_format_2_loads_with_its_fused_head_and_options():
    pytest.importorskip("transformers")
    stored = torch.load(STORED / "2/transformers.pt", weights_only=False)
    model, inputs = stored["model"], stored["inputs"]
    model.load_state_dict(stored["state"])
    for training in (True, False):  # it was stored with eval_logits=False
        with models.fused():
            torch.testing.assert_close(model.train(training)(**inputs).loss, stored["loss"])
    loss = stored["loss_function"](model(inputs["input_ids"]).logits, inputs["labels"])
    torch.testing.assert_close(loss, stored["plain_loss"])


@pytest.mark.trainers
@on_ranks(2)
def test_format_2s_names_for_sharded_modules(ranks):
    """A sample would hold a process group, so this renames the module in a pickle of today."""
    pytest.importorskip("transformers")
    model, stock = models.twins("gemma2")
    stored = pickle.dumps(models.switch(model, ranks.group), protocol=2)
    assert all(b"modules\n" + name in stored for name in (b"ShardedHead", b"_new_mixed"))
    loaded = pickle.loads(stored.replace(b"transformers._modules\n", b"_sharded_modules\n"))
    models.check_same_step(loaded, stock, models.fused(2))


since_format_3 = pytest.mark.parametrize("version", [3, 4])


def sample(version, name):
    """A Megatron model holds process groups, so it cannot be pickled and has no sample."""
    return torch.load(STORED / f"{version}/{name}.pt", weights_only=False)


def check_stored_loss(stored, watch):
    with watch:
        loss = stored["model"](**stored["inputs"]).loss
        loss.backward()
    torch.testing.assert_close(loss, stored["loss"])


@since_format_3
def test_the_adapters_functions(version):
    stored = sample(version, "adapter_names")
    assert len(stored) == 11
    assert all(each is pkgutil.resolve_name(name) for name, each in stored.items())


@pytest.mark.trainers
@since_format_3
def test_a_model_loads_with_all_its_options(version):
    pytest.importorskip("transformers")
    stored = sample(version, "transformers")
    model, inputs = stored["model"], stored["inputs"]
    model.load_state_dict(stored["state"])
    assert model.forward.logits_dtype == torch.float32 and not model.forward.skip_ignored
    for training in (True, False):  # it was stored with eval_logits=False
        model.train(training)
        check_stored_loss(stored, models.fused())
    loss = stored["loss_function"](model(inputs["input_ids"]).logits, inputs["labels"])
    torch.testing.assert_close(loss, stored["plain_loss"])


@pytest.mark.trainers
@since_format_3
def test_a_model_with_lora_on_its_head(version):
    pytest.importorskip("peft")
    stored = sample(version, "peft")
    stored["model"].load_state_dict(stored["state"])
    check_stored_loss(stored, models.fused())
    assert stored["model"].get_output_embeddings().lora_B["default"].weight.grad.any()


@pytest.mark.trainers
@since_format_3
@on_ranks(4)
def test_sharded_models(ranks, version):
    """A mesh is stored with its group's name, which here is that of the default group."""
    pytest.importorskip("peft")
    stored = sample(version, f"sharded-{ranks.rank}")
    check_stored_loss(stored["tensor parallel"], models.fused(4))  # tied, with trainable tokens
    check_stored_loss(stored["data parallel"], watching.quiet())
    for each, mode in zip(stored.values(), (None, "mean"), strict=True):
        head = each["model"].get_output_embeddings()
        head = getattr(head, "token_adapter", head)
        head = getattr(head, "base_layer", head)
        assert head.data_parallel == mode
        assert len(head.weight.to_local()) == len(range(models.CLASSES)[ranks.span(models.CLASSES)])


@pytest.mark.trainers
@since_format_3
def test_a_trl_trainers_model(version):
    """TRL's own `forward` does not survive pickling, so the model comes back with its class's."""
    pytest.importorskip("trl")
    check_stored_loss(sample(version, "trl"), watching.quiet())


@pytest.mark.trainers
@since_format_3
def test_torchtitans_config_and_loss(version):
    pytest.importorskip("torchtitan")
    from shardloss.integrations.torchtitan import CrossEntropyLoss

    stored = sample(version, "torchtitan")
    config = CrossEntropyLoss.Config(global_vocab_size=12, inplace_backward=True)
    assert stored["config"] == stored["chunked"].loss_fn == config
    for loss_fn in (stored["config"].build(), stored["built"]):
        assert type(loss_fn) is CrossEntropyLoss and loss_fn.inplace_backward
        torch.testing.assert_close(loss_fn(stored["logits"], stored["labels"])[0], stored["loss"])


@pytest.mark.trainers
def test_torchtitans_fused_head_of_format_4():
    pytest.importorskip("torchtitan")
    from shardloss.integrations.torchtitan import FusedHeadLoss

    stored = sample(4, "torchtitan")
    assert stored["head_config"] == FusedHeadLoss.Config(global_vocab_size=12, data_parallel=True)
    for loss_fn in (stored["head_config"].build(), stored["head"]):
        assert type(loss_fn) is FusedHeadLoss and loss_fn.data_parallel and loss_fn.vocab_size == 12
        assert loss_fn.z_loss_weight is None and not loss_fn.fp8_backward


@pytest.mark.trainers
def test_an_encoder_decoder_a_masked_model_and_one_that_awaits_fsdp_of_format_4():
    pytest.importorskip("transformers")
    stored = sample(4, "other_models")
    assert len(stored) == 3
    for model in stored.values():
        check_stored_loss(model, models.fused())

"""What users do to a model before and after `use_fused_head`, on one device."""

import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

from backends import DEVICE
from breadth import also_on_gpus
from hugging_face import launched
from models import (
    CLASSES,
    alike,
    check_gradients,
    check_same_step,
    fused,
    inputs,
    lora,
    switch,
    tiny,
    twins,
)
from shardloss.integrations.transformers import distillation_loss, token_stats
from watching import falls_back, quiet

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.trainers


def in_order(first, change, kind="llama", **options):
    """The model, switched before or after the change, and the stock one with the same change."""
    model, stock = twins(kind)
    model, stock = alike(change, switch(model, **options) if first else model, stock)
    return model if first else switch(model, **options), stock


either_order = pytest.mark.parametrize("first", [True, False], ids=["switch first", "switch last"])


def prompted(model):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(model, config)


def resized(model):
    model.resize_token_embeddings(CLASSES + 6, mean_resizing=False)
    return model


def autocast_by_accelerate(model):
    """The wrappers of `Accelerator.prepare`, with a cast that changes nothing."""
    inner = torch.autocast("cpu", enabled=False)(model.forward)
    model.forward = accelerate.utils.convert_outputs_to_fp32(inner)
    return model


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


ADAPTERS = {
    "LoRA": lora,
    "LoRA and a trained head": lambda model: lora(model, modules_to_save=["lm_head"]),
    "LoRA on the embedding": lambda model: lora(model, target_modules=["embed_tokens"]),
    "merged LoRA": lambda model: lora(model).merge_and_unload().requires_grad_(),
    "a learned prompt": prompted,
    "autocast": autocast_by_accelerate,
    "checkpointing": checkpointed,
}


@either_order
@pytest.mark.parametrize("change", ADAPTERS.values(), ids=ADAPTERS)
def test_adapters_and_wrappers(first, change):
    check_same_step(*in_order(first, change), fused())


@either_order
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_resizing(first, kind):
    batch = inputs()
    batch["labels"][0, 3] = CLASSES + 5
    check_same_step(*in_order(first, resized, kind), fused(classes=CLASSES + 6), **batch)


def test_a_disabled_adapter_uses_the_original_head():
    model, stock = in_order(True, ADAPTERS["LoRA and a trained head"])
    for each in (model, stock):
        each.base_model.model.lm_head.modules_to_save["default"].weight.data *= 2
    batch = inputs()
    with fused(), model.disable_adapter():
        loss = model(**batch).loss
    with stock.disable_adapter():
        torch.testing.assert_close(loss, stock(**batch).loss)


@also_on_gpus
@either_order
def test_weights_that_accelerate_offloads(first):
    model, stock = in_order(first, lambda model: accelerate.cpu_offload(model, DEVICE))
    batch = inputs()
    with fused():
        loss = model(**batch).loss
    assert model.lm_head.weight.is_meta
    torch.testing.assert_close(loss, stock(**batch).loss)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")
def test_a_head_on_another_gpu_than_the_current_one():
    def spread(model):
        return accelerate.dispatch_model(model, {"model": 0, "lm_head": 1})

    model, stock = in_order(False, spread)
    check_same_step(model, stock, fused())
    assert model.lm_head.weight.grad.device.index == 1
    assert token_stats(model, **inputs()).logprob.device.index == 0


def hooked(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: logits + logits.roll(1, -1))
    return model


def with_own_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()
    return model


def with_own_head(model):
    model.lm_head = nn.Sequential(model.lm_head, nn.Tanh())
    return model


def with_own_forward(model):
    head = model.lm_head
    head.forward = lambda hidden: hidden @ head.weight.T + 1
    return model


OBSTACLES = {
    "modules_to_save": lambda model: lora(model, target_modules=["lm_head"], use_dora=True),
    "Remove the hook": hooked,
    "loss_function": with_own_loss,
    "Sequential": with_own_head,
    "forward of its own": with_own_forward,
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_what_needs_whole_logits_warns_once_or_is_refused(cause):
    model, stock = in_order(True, OBSTACLES[cause])
    check_same_step(model, stock, falls_back(CLASSES, cause), steps=2)
    with pytest.raises(ValueError, match=f"LlamaForCausalLM.*{cause}"):
        switch(stock)


def test_a_forward_that_goes_around_the_head_module_warns():
    def forward(model, input_ids, labels):
        logits = model.model(input_ids).last_hidden_state @ model.lm_head.weight.T
        loss = model.loss_function(logits, labels, CLASSES)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    model, stock = twins()
    switch(model)
    with mock.patch.object(type(model), "forward", forward):
        check_same_step(model, stock, falls_back(CLASSES, "does not call"), steps=2)


def test_a_forward_that_replaces_ours_warns():
    model, stock = twins()
    switch(model).forward = type(model).forward.__get__(model)
    check_same_step(model, stock, falls_back(CLASSES, "TRL"), steps=2)


def test_a_cap_that_changes_later_is_followed():
    model, stock = twins("gemma2")
    switch(model)(**inputs())
    model.config.final_logit_softcapping = stock.config.final_logit_softcapping = 0.7
    check_same_step(model, stock, fused())


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")
def test_a_replica_of_data_parallel_uses_its_own_weights():
    (model, stock), batch = twins(), inputs()
    replica = nn.parallel.replicate(switch(model), [0, 1])[1]
    with fused(), torch.cuda.device(1):
        loss = replica(**{name: each.cuda() for name, each in batch.items()}).loss
        loss.backward()
    stock(**batch).loss.backward()
    assert loss.device.index == 1
    check_gradients(model, stock)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["deepcopy", "pickle"],
)
def test_a_copy_is_its_own_and_stays_fused(duplicate):
    model, stock = twins()
    twin = duplicate(switch(model))
    for parameter in model.parameters():
        parameter.data.zero_()
    check_same_step(twin, stock, fused())


@also_on_gpus
@either_order
def test_a_copy_of_a_model_in_accelerates_mixed_precision_runs_its_own_weights(first):
    with launched():
        accelerator = accelerate.Accelerator(mixed_precision="bf16")
        model, stock = in_order(first, accelerator.prepare)
        assert inspect.signature(model.forward) == inspect.signature(stock.forward)
        twins, batch = [copy.deepcopy(each) for each in (model, stock)], inputs()
        for twin in twins:
            twin.lm_head.weight.data *= 3
        with fused():
            (loss := twins[0](**batch).loss).backward()
        torch.testing.assert_close(loss, twins[1](**batch).loss, rtol=1e-3, atol=0)
        assert twins[0].lm_head.weight.grad.any() and model.lm_head.weight.grad is None
        assert distillation_loss(model, twins[0].eval(), **batch).loss > 0.1
        if first:  # accelerate's way to a model that can be pickled
            bare = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
            with fused():
                pickle.loads(pickle.dumps(bare))(**batch)


def test_saving_and_loading(tmp_path):
    model, stock = twins("gemma2")
    switch(model).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    check_same_step(loaded, stock, quiet())
    check_same_step(switch(loaded), stock, fused())


def test_switching_on_the_meta_device():
    stock = tiny("gpt2")
    with torch.device("meta"):
        model = switch(tiny("gpt2"))
    model.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
    model.tie_weights()
    check_same_step(model, stock, fused())


def test_switching_runs_no_layer():
    """FlashAttention, for one, cannot run before the model is on its GPU."""
    model, stock = twins()
    with mock.patch.object(type(model.model), "forward", side_effect=RuntimeError) as layers:
        switch(model)
    assert not layers.called
    check_same_step(model, stock, fused())


@pytest.mark.parametrize("cause", ["", "modules_to_save"], ids=["fused", "falling back"])
def test_compiled_with_peft(cause):
    torch.compiler.reset()
    model, stock = in_order(
        True, OBSTACLES[cause] if cause else ADAPTERS["LoRA and a trained head"]
    )
    model.compile(backend="eager")
    check_same_step(model, stock, pytest.warns(match=cause) if cause else quiet())
    assert (model(**inputs()).logits is None) == (not cause)


@also_on_gpus
def test_a_head_that_leaves_autocast_keeps_its_precision():
    def forward(model, input_ids, labels):
        hidden = model.model(input_ids).last_hidden_state
        with torch.autocast(DEVICE, enabled=False):
            logits = model.lm_head(hidden.float())
        return (model.loss_function(logits, labels, CLASSES),)

    (model, stock), batch = twins(), inputs()
    with mock.patch.object(type(model), "forward", forward), torch.autocast(DEVICE, torch.bfloat16):
        with fused():
            loss = switch(model)(**batch)
        torch.testing.assert_close(loss, stock(**batch))

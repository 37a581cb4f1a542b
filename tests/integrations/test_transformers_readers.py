"""A `data_parallel` head among code that does not know that it is sharded."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.parametrizations import weight_norm

import backends
import model_zoo
import shardloss
from breadth import also_on_gpus
from models import (
    DECODER,
    SIZES,
    alike,
    check_gradients,
    check_same_step,
    inputs,
    lora,
    switch,
    tiny,
    twins,
)
from ranks import on_ranks
from watching import quiet

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.trainers


def under_fsdp(ranks, model, stock):
    """Afterwards each rank draws its own batches."""
    switch(model, ranks.group, data_parallel="mean")
    head = set(model.get_output_embeddings().parameters())
    fully_shard(model, mesh=ranks.mesh(), ignored_params=head)
    fully_shard(stock, mesh=ranks.mesh())
    torch.manual_seed(ranks.rank)
    return model, stock


def gathering(model):
    return model.lm_head.weight.full_tensor().square().sum()


READERS = {
    "alone": lambda model: gathering(model),
    "before ours": lambda model: gathering(model) + model(**inputs()).loss,
    "after ours": lambda model: model(**inputs()).loss + gathering(model),
    "its shard": lambda model: model(**inputs()).loss + model.lm_head.weight.to_local().sum(),
    "the bias": lambda model: model(**inputs()).loss + model.lm_head.bias.full_tensor().sum(),
}
CHANGES = {
    "none": lambda model: model,
    "copied": copy.deepcopy,
    "pickled": lambda model: pickle.loads(pickle.dumps(model)),
    "converted": lambda model: model.double().float(),
    "frozen and thawed": lambda model: model.requires_grad_(False).float().requires_grad_(),
}


@on_ranks(2)
def test_any_other_reader_gets_an_error(ranks, any_device):
    for change in CHANGES.values():
        for read in READERS.values():
            model = change(switch(tiny("phi"), ranks.group, data_parallel="mean"))
            with pytest.raises(RuntimeError, match=r"outside shardloss.*TRL"):
                read(model).backward()
    with pytest.raises(RuntimeError, match="outside shardloss"):
        torch.autograd.grad(gathering(model), model.lm_head.weight)


@on_ranks(2)
def test_the_guard_lets_right_gradients_pass(ranks, any_device):
    model, stock = under_fsdp(ranks, *twins("gemma2"))
    model.lm_head.weight.register_hook(lambda grad: grad * 1)
    kept = []  # as for logging
    for _ in range(2):
        batches, hidden = [inputs(), inputs()], torch.randn(7, 16, device=any_device)
        target = batches[0]["input_ids"][0]
        own = shardloss.linear_cross_entropy(
            hidden, model.lm_head.weight, target, data_parallel="mean"
        )
        kept.append(own + sum(model(**batch).loss for batch in batches))
        kept[-1].backward(retain_graph=True)
        theirs = sum(stock(**batch).loss for batch in batches)
        (theirs + F.cross_entropy(stock.lm_head(hidden), target)).backward()
        check_gradients(model, stock)
        with torch.no_grad():
            model.lm_head.weight.mul_(1.5), stock.lm_head.weight.mul_(1.5)
            assert gathering(model) > 0
    model.cpu().to(any_device)


@on_ranks(2)
def test_the_weight_of_a_head_with_trainable_tokens(ranks, any_device):
    """PEFT merges them for whoever reads it."""
    models = alike(lambda each: lora(each, trainable_token_indices=[4, 49]), *twins("gemma2"))
    model, stock = (each.get_base_model() for each in models)
    switch(model, ranks.group, data_parallel="mean")
    assert model.lm_head.weight.requires_grad and stock.lm_head.weight.requires_grad
    hidden, target = torch.randn(2, 7, 16, device=any_device), inputs()["input_ids"]
    own = hidden[ranks.rank], model.lm_head.weight, target[ranks.rank]
    shardloss.linear_cross_entropy(*own, data_parallel="mean").backward()
    F.cross_entropy(hidden.flatten(0, 1) @ stock.lm_head.weight.T, target.flatten()).backward()
    check_gradients(model, stock)
    with pytest.raises(RuntimeError, match="outside shardloss"):
        gathering(model).backward()


@also_on_gpus
@on_ranks(2)
def test_a_tied_gemma_3_with_a_learned_prompt_and_images_on_one_rank(ranks):
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=SIZES | DECODER | {"head_dim": 8},
        vision_config=tower | {"num_attention_heads": 1, "image_size": 8},
        image_token_index=50,
        mm_tokens_per_image=4,
    )
    stock = transformers.Gemma3ForConditionalGeneration(config).to(backends.DEVICE).train()
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model, stock = alike(
        lambda each: peft.get_peft_model(copy.deepcopy(each), prompt), stock, stock
    )
    switch(model, ranks.group, data_parallel="mean")
    for each in (model, stock):
        each.get_input_embeddings().requires_grad_(False)
    batch = inputs()
    batch["input_ids"].clamp_(max=49)
    if ranks.rank:
        batch["input_ids"][:, :4] = 50
        batch["pixel_values"] = torch.randn(2, 3, 8, 8, device=backends.DEVICE)
    batch["token_type_ids"] = F.pad(batch["input_ids"] == 50, (2, 0)).long()
    for _ in range(2):
        check_same_step(model, stock, quiet(), **batch)


@on_ranks(2)
def test_a_model_that_indexes_its_embeddings_weight(ranks):
    model = model_zoo.build("Gemma4ForConditionalGeneration")
    batch = model_zoo.batch_for(switch(model, ranks.group, data_parallel="mean"))
    assert model(**batch).loss.isfinite()
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    with pytest.raises(ValueError, match=r"reads the sharded weight.*inputs_embeds"):
        model(**batch)


@on_ranks(2)
def test_a_parametrized_head(ranks):
    model, stock = twins()
    weight_norm(model.lm_head), weight_norm(stock.lm_head)
    for mode in (None, "mean"):
        with pytest.raises(ValueError, match="weight_norm"):
            switch(model, ranks.group, data_parallel=mode)
    check_same_step(switch(model), stock, quiet())
    model = switch(tiny("llama"), ranks.group, data_parallel="mean")
    torch.nn.utils.parametrize.register_parametrization(model.lm_head, "weight", torch.nn.Tanh())
    with pytest.raises(ValueError, match="parametrization"):
        model(**inputs())


@pytest.mark.gpu
@on_ranks(2)
def test_a_model_on_the_host_with_lora_on_its_head_and_an_nccl_group(ranks):
    models = alike(lambda x: lora(x, target_modules=["lm_head"]), *twins("llama", device="cpu"))
    model, stock = under_fsdp(ranks, *(each.get_base_model() for each in models))
    check_same_step(model, stock, quiet(), steps=2)

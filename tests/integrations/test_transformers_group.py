"""What users do to a model whose head `use_fused_head` has sharded over a group."""

import copy
import pickle

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from backends import DEVICE, GPU
from breadth import also_on_gpus
from hugging_face import launched
from launching import shared_folder
from manual import recipe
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
from ranks import counted_collectives, on_ranks
from shardloss.integrations.transformers import clip_grad_norm_, use_fused_head
from watching import quiet, watched

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")
pytestmark = pytest.mark.trainers

untied_and_tied = pytest.mark.parametrize("kind", ["llama", "gemma2"])


def whole_state(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


@also_on_gpus
@on_ranks(2)
def test_training_gathers_nothing_and_the_saved_model_is_whole(ranks):
    model, stock = twins("gemma2")
    use_fused_head(model, ranks.mesh())
    model.gradient_checkpointing_enable()
    with counted_collectives() as collectives:
        model(**inputs()).loss.backward()
    # The check of the ids, the embedding, the statistics, the input's gradient.
    assert collectives == ["all_reduce"] * 4
    if not GPU:  # there the lookup's assertion ends the process
        with pytest.raises(IndexError):
            model(torch.tensor([[CLASSES]]))
    torch.testing.assert_close(whole_state(model), stock.state_dict(), rtol=0, atol=0)
    with shared_folder(ranks) as folder:
        with pytest.raises(ValueError, match="full_state_dict=True"):
            model.save_pretrained(folder)
        recipe("transformers save", model=model, folder=folder)
        ranks.gather(None)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(loaded.to(DEVICE).state_dict(), stock.state_dict(), rtol=0, atol=0)


@also_on_gpus
@untied_and_tied
@on_ranks(2)
def test_clipping(ranks, kind):
    model, stock = twins(kind)
    names = recipe(
        "transformers group", model=model, tp_group=ranks.group, batch=(batch := inputs())
    )
    stock(**batch).loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
    assert norm > 1 and type(names["norm"]) is torch.Tensor
    torch.testing.assert_close(names["norm"], norm)
    check_gradients(model, stock)


@pytest.mark.gpu
@pytest.mark.parametrize("grouped", [False, True], ids=["apart", "grouped"])
@untied_and_tied
@on_ranks(4)
def test_under_fsdp2(ranks, kind, grouped):
    mesh, (model, stock) = ranks.mesh(DEVICE, (2, 2)), twins(kind)
    switch(model, mesh["b"])
    tail = [model.lm_head] if kind == "llama" else [model.model.embed_tokens, model.lm_head]
    if grouped or kind == "llama":
        fully_shard([model.model.norm] * grouped + tail, mesh=mesh["a"])
    fully_shard(model, mesh=mesh["a"])
    check_same_step(model, stock, fused(2))
    norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5)
    torch.testing.assert_close(clip_grad_norm_(model.parameters(), 0.5), norm)
    check_gradients(model, stock)


@on_ranks(4)
def test_a_group_after_fsdp_is_refused(ranks):
    mesh = ranks.mesh(DEVICE, (2, 2))
    with pytest.raises(ValueError, match="before FSDP"):
        switch(fully_shard(tiny("llama"), mesh=mesh["a"]), mesh["b"])


@on_ranks(2)
def test_a_head_that_is_sharded_already(ranks):
    model, stock = twins()
    parallelize_module(model.lm_head, ranks.mesh(), ColwiseParallel())
    check_same_step(switch(model), stock, fused(2))
    ids = inputs()["input_ids"]
    torch.testing.assert_close(model.eval()(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("first", [True, False], ids=["switch first", "switch last"])
@untied_and_tied
@on_ranks(2)
def test_lora_on_the_body(ranks, kind, first):
    model, stock = twins(kind)
    model, stock = alike(lora, switch(model, ranks.group) if first else model, stock)
    check_same_step(model if first else switch(model, ranks.group), stock, fused(2))


@pytest.mark.parametrize("first", [True, False], ids=["switch first", "switch last"])
@on_ranks(2)
def test_a_head_that_peft_trains(ranks, first):
    model, stock = twins()
    model = switch(model, ranks.group) if first else model
    model, stock = alike(lambda each: lora(each, modules_to_save=["lm_head"]), model, stock)
    check_same_step(model if first else switch(model, ranks.group), stock, fused(2))


@pytest.mark.parametrize("first", [True, False], ids=["switch first", "switch last"])
@pytest.mark.parametrize(
    "kind, target", [("llama", "lm_head"), ("gemma2", "lm_head"), ("gemma2", "embed_tokens")]
)
@on_ranks(2)
def test_lora_on_a_sharded_weight(ranks, kind, target, first):
    model, stock = twins(kind)
    model = switch(model, ranks.group) if first else model
    model, stock = alike(lambda each: lora(each, target_modules=[target]), model, stock)
    check_same_step(model if first else switch(model, ranks.group), stock, fused(2))
    ids = inputs()["input_ids"]
    torch.testing.assert_close(model.eval()(ids).logits, stock(ids).logits)

    # On a mesh of this name, PEFT makes the adapter for one shard alone.
    mesh = DeviceMesh.from_group(ranks.group, "cpu", mesh_dim_names=("tp",))
    with pytest.raises(ValueError, match=r"one shard.*before use_fused_head"):
        lora(switch(tiny(kind), mesh), target_modules=[target])(**inputs())


@on_ranks(2)
def test_a_hook_gets_whole_logits(ranks):
    model, stock = twins()
    for each in (switch(model, ranks.group), stock):
        each.lm_head.register_forward_hook(lambda module, args, logits: logits.roll(1, -1))
    with pytest.warns(UserWarning, match="hook"):
        check_same_step(model, stock, torch.enable_grad())


@untied_and_tied
@on_ranks(2)
def test_resizing(ranks, kind):
    model, stock = twins(kind)
    weight = switch(model, ranks.group).lm_head.weight
    model.resize_token_embeddings(CLASSES)
    assert model.lm_head.weight is weight
    alike(lambda each: each.resize_token_embeddings(CLASSES + 1, 3, False), model, stock)
    assert model.lm_head.weight.to_local().shape[0] == 27
    check_same_step(model, stock, fused(2, 54))


@also_on_gpus
@pytest.mark.parametrize("data_parallel", [None, "mean"])
@on_ranks(4)
def test_a_vocabulary_that_leaves_a_rank_no_class(ranks, data_parallel):
    model, stock = twins("gemma2", vocab_size=5, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    switch(model, ranks.group, data_parallel=data_parallel)
    assert len(model.lm_head.weight.to_local()) == [2, 2, 1, 0][ranks.rank]
    ids = inputs()["input_ids"] % 5
    for training in (True, False):
        model.train(training), stock.train(training)
        check_same_step(model, stock, quiet(), input_ids=ids, labels=ids)


@untied_and_tied
@on_ranks(2)
def test_copies_and_pickles(ranks, kind):
    model, stock = twins(kind)
    stored = pickle.dumps(switch(model, ranks.group))
    twin = copy.deepcopy(model)
    with torch.no_grad():
        model.lm_head.weight.zero_()
    for each in (twin, pickle.loads(stored)):
        check_same_step(each, stock, fused(2))
    with pytest.raises(ValueError, match=r"shards \[0, 0\].*each rank's own pickle"):
        pickle.loads(ranks.gather(stored)[0])(**inputs())


@also_on_gpus
@untied_and_tied
@on_ranks(2)
def test_the_meta_device_and_a_whole_state_dict(ranks, kind):
    stock = tiny(kind)
    with torch.device("meta"):
        model = tiny(kind)
    switch(model, ranks.group).to_empty(device=DEVICE).tie_weights()
    model.load_state_dict(stock.state_dict())
    for name, buffer in stock.named_buffers():  # a state dict leaves some out
        model.get_buffer(name).copy_(buffer)
    assert isinstance(model.lm_head.weight, DTensor)
    check_same_step(model, stock, fused(2))


@pytest.mark.gpu
@on_ranks(2)
def test_the_mesh_follows_the_model_to_its_gpu(ranks):
    model, stock = twins("gemma2", device="cpu")
    weight = switch(model, ranks.group).cuda().lm_head.weight
    assert weight is model.model.embed_tokens.weight and weight.shape == (CLASSES, 16)
    assert weight.device_mesh.device_type == weight.to_local().device.type == "cuda"
    assert weight.device_mesh.get_group() is ranks.group
    check_same_step(model, stock.cuda(), fused(2))


@pytest.mark.gpu
@on_ranks(4)
def test_the_recipe_for_transformers_own_tensor_parallelism(ranks):
    stock, batch = tiny("llama", vocab_size=CLASSES + 1), inputs()
    with shared_folder(ranks) as folder, launched(ranks):
        stock.save_pretrained(folder)
        ranks.gather(None)
        model = recipe("transformers parallel", name=folder)["model"].train()
    with watched(CLASSES + 1, 2) as seen:
        output = model(**batch)
    assert seen.passes and output.logits is None
    torch.testing.assert_close(output.loss, stock(**batch).loss)

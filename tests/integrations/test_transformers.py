"""The transformers adapter, on real model classes with tiny random configs."""

import copy
import tempfile

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import oracle
from manual import recipe
from models import CLASSES, DECODER, HYBRID, MODELS, inputs, tiny
from oracle import whole
from ranks import counted_collectives, on_ranks
from shardloss.integrations.transformers import causal_lm_loss, use_fused_head

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.trainers


def check_same_step(model, stock, **arguments):
    """Stock transformers computes its loss in float32 at best, so both sides carry that error."""
    losses = [each(**arguments).loss for each in (model, stock)]
    assert type(losses[0]) is torch.Tensor and oracle.error(*losses) < 2e-6
    for each, loss in zip((model, stock), losses, strict=True):
        each.zero_grad()
        loss.backward()
    theirs = dict(stock.named_parameters())
    assert [name for name, _ in model.named_parameters()] == list(theirs)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(whole(parameter.grad), theirs[name].grad, rtol=1e-4, atol=2e-6)
        if isinstance(parameter, DTensor):
            assert parameter.grad.placements == parameter.placements


def loss_variants():
    batch = inputs()
    yield batch
    yield {**batch, "num_items_in_batch": torch.tensor(40)}
    yield {**batch, "num_items_in_batch": 7, "shift_labels": batch["labels"].flip(1)}


@pytest.mark.parametrize("local", [True, False], ids=["local", "DTensor"])
@on_ranks(2)
def test_the_loss_function(ranks, local):
    stock = tiny("llama")
    model = copy.deepcopy(stock)
    if local:
        recipe("transformers loss", model=model, tp_mesh=ranks.mesh())
    else:
        parallelize_module(model.lm_head, ranks.mesh(), ColwiseParallel(use_local_output=False))
        model.loss_function = causal_lm_loss(ranks.group)
    for arguments in loss_variants():
        check_same_step(model, stock, **arguments)


def test_the_loss_function_makes_no_float32_copy():
    logits = torch.randn(2, 7, CLASSES).bfloat16().requires_grad_()
    loss = causal_lm_loss()(logits, inputs()["labels"], CLASSES)
    assert loss.grad_fn.saved_tensors[-1] is logits and loss.dtype == torch.float32


def check_fused(kind, group):
    stock = tiny(kind)
    model = copy.deepcopy(stock)
    recipe("transformers head", model=model, tp_group=group)
    tied = stock.get_input_embeddings().weight is stock.get_output_embeddings().weight
    assert (model.get_input_embeddings().weight is model.get_output_embeddings().weight) == tied
    for arguments in loss_variants():
        check_same_step(model, stock, **arguments)
    assert model(**arguments).logits is None

    model.eval(), stock.eval()
    check_same_step(model, stock, **arguments)
    torch.testing.assert_close(model(**arguments).logits, stock(**arguments).logits)
    prompt = {"input_ids": arguments["input_ids"][1:], "max_new_tokens": 6, "min_new_tokens": 6}
    if kind == "mixtral":
        model.config.output_router_logits = stock.config.output_router_logits = False
    assert torch.equal(model.generate(**prompt), stock.generate(**prompt))


@pytest.mark.parametrize("kind", MODELS)
def test_the_fused_head_on_one_device(kind):
    check_fused(kind, None)


@pytest.mark.parametrize("kind", MODELS)
@on_ranks(2)
def test_the_fused_head_sharded(ranks, kind):
    check_fused(kind, ranks.group)


@on_ranks(2)
def test_training_gathers_nothing_and_the_saved_model_is_whole(ranks):
    stock = tiny("gemma2")
    model = copy.deepcopy(stock)
    use_fused_head(model, ranks.mesh())
    model.gradient_checkpointing_enable()
    with counted_collectives() as collectives:
        model(**inputs()).loss.backward()
    assert collectives == ["all_reduce"] * 3  # the embedding, the statistics, the input's gradient
    with pytest.raises(IndexError):
        model(torch.tensor([[CLASSES]]))
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(state, stock.state_dict(), rtol=0, atol=0)
    with tempfile.TemporaryDirectory() as own_folder:
        folder = ranks.gather(own_folder)[0]
        recipe("transformers save", model=model, folder=folder)
        ranks.gather(None)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        ranks.gather(None)
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@on_ranks(4)
def test_the_fused_head_under_fsdp2(ranks, kind):
    mesh, stock = ranks.mesh("cpu", (2, 2)), tiny(kind)
    model = copy.deepcopy(stock)
    use_fused_head(model, mesh["b"])
    if kind == "llama":
        fully_shard(model.lm_head, mesh=mesh["a"])
    fully_shard(model, mesh=mesh["a"])
    check_same_step(model, stock, **inputs())


@on_ranks(2)
def test_a_head_that_is_sharded_already(ranks):
    stock = tiny("llama")
    model = copy.deepcopy(stock)
    parallelize_module(model.lm_head, ranks.mesh(), ColwiseParallel())
    use_fused_head(model)
    check_same_step(model, stock, **inputs())


def test_a_copy_of_a_switched_model_is_its_own():
    stock = tiny("llama")
    model = copy.deepcopy(stock)
    use_fused_head(model)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    check_same_step(twin, stock, **inputs())
    batch = inputs()
    assert torch.equal(twin(**batch, return_dict=False)[0], twin(**batch).loss)


@pytest.mark.parametrize(
    "kind, changes, reason",
    [
        ("bart", {"decoder_layers": 1, "decoder_attention_heads": 2}, "view"),  # its own loss
        ("bamba", {**DECODER, **HYBRID, "z_loss_coefficient": 0.1}, "logsumexp"),
    ],
    ids=["bart", "bamba"],
)
def test_models_that_cannot_be_handled_are_refused_by_name(kind, changes, reason):
    model = tiny(kind, **changes)
    head = model.get_output_embeddings()
    with pytest.raises(ValueError, match=f"{type(model).__name__}.*{reason}"):
        use_fused_head(model)
    assert model.get_output_embeddings() is head and model.training
    assert model(**inputs()).logits.shape[-1] == CLASSES

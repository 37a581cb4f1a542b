"""The fused head under data parallelism, beside a stock model that is wrapped in the same way."""

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import oracle
from backends import DEVICE
from breadth import cases
from hugging_face import launched, loaded_in_parallel
from models import (
    CLASSES,
    alike,
    check_gradients,
    check_same_step,
    fused,
    inputs,
    lora,
    switch,
    twins,
)
from ranks import on_ranks
from shardloss.integrations.transformers import token_stats
from watching import falls_back, quiet

accelerate = pytest.importorskip("accelerate")
pytest.importorskip("peft")
pytestmark = [pytest.mark.gpu, pytest.mark.trainers]

GROUPINGS = {
    "root": ("gemma2", []),
    "head": ("llama", [["lm_head"]]),
    "norm and head": ("llama", [["model.embed_tokens"], ["model.norm", "lm_head"]]),
    "tied": ("gemma2", [["model.embed_tokens", "lm_head"]]),
    "norm and tied": ("gemma2", [["model.norm", "model.embed_tokens", "lm_head"]]),
}


def wrapped(model, units, **options):
    for names in [["model.layers.0"], *units]:
        fully_shard([model.get_submodule(name) for name in names], **options)
    return fully_shard(model, **options)


def own_inputs(ranks):
    torch.manual_seed(ranks.rank)
    return inputs()


def check_loss_and_stats(ranks, model, stock):
    batch = own_inputs(ranks)
    check_same_step(model, stock, fused(), steps=2, **batch)
    model.zero_grad(), stock.zero_grad()
    with fused():
        with torch.no_grad():
            frozen = token_stats(model, **batch).logprob
        logprob = token_stats(model, **batch).logprob
        logprob.sum().backward()
    loss = stock(**batch, num_items_in_batch=1).loss
    (-loss).backward()
    assert torch.equal(frozen, logprob) and oracle.error(-logprob.sum(), loss) < 2e-6
    check_gradients(model, stock, scale=10)


ORDERS = [(grouping, index % 2 == 0) for index, grouping in enumerate(GROUPINGS)]


@cases("grouping, first", ORDERS, [(grouping, not first) for grouping, first in ORDERS])
@on_ranks(2)
def test_fsdp2(ranks, grouping, first):
    kind, units = GROUPINGS[grouping]
    model, stock = twins(kind)
    for each in (switch(model) if first else model, stock):
        wrapped(each, units, mesh=ranks.mesh(), reshard_after_forward=True)
    check_loss_and_stats(ranks, model if first else switch(model), stock)


@on_ranks(2)
def test_fsdp2_does_not_round_the_results(ranks):
    """accelerate's mixed precision casts each unit's outputs."""
    results = []
    batch, models = own_inputs(ranks), alike(lambda _: twins()[0], None, None)
    for model, dtype in zip(models, (torch.bfloat16, None), strict=True):
        policy = MixedPrecisionPolicy(torch.bfloat16, output_dtype=dtype)
        wrapped(switch(model), GROUPINGS["norm and head"][1], mesh=ranks.mesh(), mp_policy=policy)
        with fused():
            temperature = torch.full((2, 7), 0.7, device=DEVICE)
            stats = token_stats(model, **batch, temperature=temperature, argmax=True)
            (stats.logprob / 3).sum().backward()
        results.append([stats, [each.grad.to_local() for each in model.parameters()]])
    assert results[0][0].logprob.dtype == torch.float32
    torch.testing.assert_close(*results, rtol=0, atol=0)


@cases("first, original", [(True, False), (False, True)], [(True, True), (False, False)])
@on_ranks(2)
def test_fsdp1_around_the_head(ranks, first, original):
    model, stock = twins()
    model, stock = (
        FullyShardedDataParallel(
            each,
            ranks.group,
            auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear]),
            device_id=torch.cuda.current_device(),
            use_orig_params=original,
        )
        for each in (switch(model) if first else model, stock)
    )
    assert isinstance(model.lm_head, FullyShardedDataParallel)
    check_loss_and_stats(ranks, model if first else switch(model), stock)


@pytest.mark.parametrize("unused", [True, False])
@on_ranks(2)
def test_ddp(ranks, unused):
    model, stock = (
        DistributedDataParallel(each, process_group=ranks.group, find_unused_parameters=unused)
        for each in twins("gemma2")
    )
    check_loss_and_stats(ranks, switch(model), stock)


@on_ranks(2)
def test_a_unit_between_the_model_and_its_head(ranks):
    model, stock = (
        each.eval() for each in twins("bert", is_decoder=True, tie_word_embeddings=False)
    )
    for each in (switch(model, eval_logits=False), stock):
        fully_shard(each.cls, mesh=ranks.mesh())
        fully_shard(each, mesh=ranks.mesh())
    check_same_step(model, stock, falls_back(CLASSES, "FSDP frees"), **own_inputs(ranks))


@cases("kind", ["gemma2", "peft"], ["llama"])
@on_ranks(4)
def test_accelerates_own_wrapping(ranks, kind):
    models = twins("llama" if kind == "peft" else kind)
    switch(models[0])
    if kind == "peft":
        models = alike(lambda model: lora(model, modules_to_save=["lm_head"]), *models)
    with launched(ranks):
        plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
        )
        accelerator = accelerate.Accelerator(fsdp_plugin=plugin)
        model, stock = (
            accelerator.prepare(each, torch.optim.SGD(each.parameters()))[0] for each in models
        )
        assert hasattr(model.get_output_embeddings(), "reshard")
        check_loss_and_stats(ranks, model, stock)


@cases("kind, tensor_ranks", [("llama", 1), ("gemma2", 2)], [("gemma2", 1), ("llama", 2)])
@on_ranks(4)
def test_a_model_that_transformers_shards_as_it_loads(ranks, kind, tensor_ranks):
    sizes = {"fsdp_size": 4 // tensor_ranks, "tp_size": tensor_ranks}
    model, stock = loaded_in_parallel(ranks, kind, **sizes)
    torch.manual_seed(ranks.rank // tensor_ranks)
    check_same_step(switch(model), stock, fused(tensor_ranks, CLASSES + 1), steps=2)


@on_ranks(2)
def test_compiled_around_fsdp2(ranks):
    torch.compiler.reset()
    model, stock = twins()
    for each in (switch(model), stock):
        wrapped(each, GROUPINGS["norm and head"][1], mesh=ranks.mesh())
    model.compile(backend="eager")
    batch = own_inputs(ranks)
    check_same_step(model, stock, quiet(), steps=2, **batch)
    assert model(**batch).logits is None

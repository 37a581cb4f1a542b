"""The transformers adapter, on real model classes with tiny random configs."""

import inspect
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardloss
from breadth import also_on_gpus, fewer_on_gpus
from manual import recipe
from models import (
    CLASSES,
    DECODER,
    HYBRID,
    MODELS,
    alike,
    check_gradients,
    check_same_step,
    fused,
    inputs,
    lora,
    runnable,
    switch,
    tiny,
    twins,
)
from ranks import on_ranks
from shardloss.integrations.transformers import causal_lm_loss, token_stats, use_fused_head
from watching import falls_back, in_fp8, quiet

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.trainers


def loss_variants():
    batch = inputs()
    yield batch
    yield {**batch, "num_items_in_batch": torch.tensor(40)}
    yield {**batch, "num_items_in_batch": 7, "shift_labels": batch["labels"].flip(1)}


@also_on_gpus
@pytest.mark.parametrize("local", [True, False], ids=["local", "recipe"])
@on_ranks(2)
def test_the_loss_function(ranks, local):
    model, stock = twins()
    if local:
        parallelize_module(model.lm_head, ranks.mesh(), ColwiseParallel())
        model.loss_function = causal_lm_loss(ranks.mesh())
    else:
        recipe("transformers loss", model=model, tp_mesh=ranks.mesh())
        prompt = {"input_ids": inputs()["input_ids"], "max_new_tokens": 4, "do_sample": False}
        assert torch.equal(model.generate(**prompt), stock.generate(**prompt))
    for arguments in loss_variants():
        check_same_step(model, stock, quiet(), **arguments)


def test_the_loss_function_makes_no_float32_copy():
    logits = torch.randn(2, 7, CLASSES).bfloat16().requires_grad_()
    loss = causal_lm_loss()(logits, inputs()["labels"], CLASSES)
    assert loss.grad_fn.saved_tensors[-1] is logits and loss.dtype == torch.float32


each_model = fewer_on_gpus(
    "kind", ["gemma2"], [kind for kind in runnable(MODELS) if kind != "gemma2"]
)


def check_fused(kind, group, ranks):
    model, stock = twins(kind)
    switch(model, group)
    tied = stock.get_input_embeddings().weight is stock.get_output_embeddings().weight
    assert (model.get_input_embeddings().weight is model.get_output_embeddings().weight) == tied
    for arguments in loss_variants():
        check_same_step(model, stock, fused(ranks), **arguments)
    assert model(**arguments).logits is None

    model.eval(), stock.eval()
    check_same_step(model, stock, quiet(), **arguments)
    torch.testing.assert_close(model(**arguments).logits, stock(**arguments).logits)
    prompt = {"input_ids": arguments["input_ids"][1:], "max_new_tokens": 6, "min_new_tokens": 6}
    if kind == "mixtral":
        model.config.output_router_logits = stock.config.output_router_logits = False
    assert torch.equal(model.generate(**prompt), stock.generate(**prompt))


@also_on_gpus
@each_model
def test_the_fused_head_on_one_device(kind):
    check_fused(kind, None, 1)


@also_on_gpus
@each_model
@on_ranks(2)
def test_the_fused_head_sharded(ranks, kind):
    check_fused(kind, ranks.group, 2)


def test_a_head_inside_another_module():
    model, stock = twins("bert", is_decoder=True, intermediate_size=32)
    switch(model.eval(), eval_logits=False)
    check_same_step(model, stock.eval(), fused())


def test_the_model_keeps_its_class_and_its_arguments():
    model, stock = twins()
    switch(model)
    assert type(model) is type(stock) and type(model.lm_head) is torch.nn.Linear
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    batch = inputs()
    with fused():
        as_tuple = model(**batch, return_dict=False)
        positional = model.forward(batch["input_ids"], None, None, None, None, batch["labels"])
    assert as_tuple[1] is None and torch.equal(as_tuple[0], positional.loss)


@also_on_gpus
@pytest.mark.parametrize("training", [True, False])
def test_smoothing_and_z_loss(training):
    model, stock = twins("gemma2")
    switch(model.train(training), label_smoothing=0.1, z_loss=0.01)
    batch = inputs()
    with fused() if training else quiet():
        loss = model(**batch).loss
        loss.backward()
    logits, target = stock(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
    expected = F.cross_entropy(logits.transpose(1, 2), target, label_smoothing=0.1)
    expected = expected + 0.01 * logits.logsumexp(-1)[target != -100].square().mean()
    expected.backward()
    torch.testing.assert_close(loss, expected)
    check_gradients(model, stock)


@also_on_gpus
@fewer_on_gpus("adapted", [False], [True])
def test_fp8_backward(adapted):
    """The gradients have the error of an FP8 tail, and the loss has none."""
    model, stock = twins("phi")
    if adapted:
        model, stock = alike(lambda each: lora(each, target_modules=["lm_head"]), model, stock)
    switch(model, fp8_backward=True)
    batch = inputs()
    with quiet(), in_fp8():
        (loss := model(**batch).loss).backward()
    (expected := stock(**batch).loss).backward()
    torch.testing.assert_close(loss, expected)
    ours, theirs = (
        torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad])
        for each in (model, stock)
    )
    assert 1e-4 < (ours - theirs).norm() / theirs.norm() < 0.05
    # These calls have no such option.
    torch.testing.assert_close(model.eval()(**batch).loss, expected)
    counted = (batch["labels"][:, 1:] != -100).sum()
    torch.testing.assert_close(-token_stats(model, **batch).logprob.sum() / counted, expected)
    check_same_step(switch(model.train()), stock, fused())


def test_evaluation_without_logits():
    model, stock = twins()
    switch(model, eval_logits=False).eval(), stock.eval()
    batch = inputs()
    with fused(), torch.no_grad():
        output = model(**batch)
    assert output.logits is None
    torch.testing.assert_close(output.loss, stock(**batch).loss)
    torch.testing.assert_close(model(batch["input_ids"]).logits, stock(**batch).logits)


@pytest.mark.parametrize(
    "options, compiling, skips",
    [({}, False, True), ({}, True, False), ({"skip_ignored": False}, False, False)],
)
def test_ignored_tokens_are_skipped_unless_a_graph_is_made(options, compiling, skips):
    model = switch(tiny("llama"), **options)
    real, asked = shardloss.linear_cross_entropy, []

    def noting(*args, **kwargs):
        asked.append(kwargs["skip_ignored"])
        return real(*args, **kwargs)

    run = torch.compile(model, backend="eager", fullgraph=True) if compiling else model
    with mock.patch.object(shardloss, "linear_cross_entropy", noting):
        run(**inputs())
    assert asked == [skips]


@pytest.mark.gpu
def test_nothing_is_skipped_while_a_cuda_graph_is_captured():
    """Skipping would wait for the device, and would fix the count of tokens in the graph."""
    (model, stock), batch, other = twins(), inputs(), inputs()
    switch(model)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model(**batch, use_cache=False).loss.backward()
    model.zero_grad()
    with quiet(), torch.cuda.graph(graph, stream=stream):
        loss = model(**batch, use_cache=False).loss
        loss.backward()
    for name, each in other.items():
        batch[name].copy_(each)
    graph.replay()
    (expected := stock(**other).loss).backward()
    torch.testing.assert_close(loss, expected)
    check_gradients(model, stock)


@also_on_gpus
@fewer_on_gpus("what", ["model"], ["forward", "regions"])
def test_compiled(what):
    torch.compiler.reset()
    model, stock = twins("gemma2")
    run = switch(model)
    if what == "model":
        model.compile(backend="aot_eager", fullgraph=True)
    elif what == "forward":
        model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    else:
        run = pytest.importorskip("accelerate").utils.compile_regions(model, backend="aot_eager")
    batch = inputs()
    for training in (True, False, True):
        run.train(training).zero_grad(), stock.zero_grad()
        with quiet():
            output = run(**batch)
        assert (output.logits is None) == training
        output.loss.backward(), stock(**batch).loss.backward()
        check_gradients(model, stock)


def test_training_without_labels_warns_once_and_generating_does_not():
    model, ids = switch(tiny("llama")), inputs()["input_ids"]
    with quiet():
        model.generate(ids, max_new_tokens=2)
    with falls_back(CLASSES, "without labels.*token_stats"):
        model(ids), model(ids)


@also_on_gpus
def test_a_batch_with_no_counted_token():
    model, stock = twins()
    batch = inputs() | {"labels": torch.full((2, 7), -100), "num_items_in_batch": 5}
    loss = switch(model)(**batch).loss
    loss.backward(), stock(**batch).loss.backward()
    assert loss == 0
    check_gradients(model, stock)


def test_a_model_that_does_more_to_its_logits_is_refused_at_the_first_step():
    model = switch(tiny("bamba", **DECODER, **HYBRID, z_loss_coefficient=0.1))
    with pytest.raises(ValueError, match=r"BambaForCausalLM.*logsumexp"):
        model(**inputs(), use_cache=False)
    assert model.eval()(**inputs(), use_cache=False).logits.shape[-1] == CLASSES


def test_a_scale_that_a_submodule_holds():
    small = {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8}
    model, stock = twins("falcon_h1", **DECODER, **small, lm_head_multiplier=0.5)
    check_same_step(switch(model), stock, fused())


@pytest.mark.parametrize(
    "arguments, error",
    [
        ({"label_smoothing": 2.0}, "label_smoothing"),
        ({"z_loss": -1.0}, "z_loss"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"group": 2}, "group"),
        ({"model": torch.nn.Linear(2, 2)}, "exactly one transformers model"),
    ],
)
def test_bad_arguments(arguments, error):
    model = tiny("llama")
    with pytest.raises((ValueError, TypeError), match=error):
        use_fused_head(**{"model": model} | arguments)


@on_ranks(2)
def test_another_call_replaces_the_options_and_keeps_the_shards(ranks):
    model, stock = twins()
    use_fused_head(model, ranks.group, label_smoothing=0.3, eval_logits=False)
    weight, hooks = model.lm_head.weight, dict(model._forward_hooks)
    recipe("transformers head", model=model)
    assert model.eval()(**inputs()).logits is not None
    check_same_step(switch(model.train(), ranks.mesh()), stock, fused(2))
    assert model.lm_head.weight is weight and model._forward_hooks == hooks
    with pytest.raises(ValueError, match="sharded its head in another way"):
        use_fused_head(model, ranks.group, data_parallel="mean")

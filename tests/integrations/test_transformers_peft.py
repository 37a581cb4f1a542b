"""PEFT's adapters on the head itself, beside the stock model with the same ones."""

import copy

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.flop_counter import FlopCounterMode

import oracle
from backends import DEVICE
from breadth import also_on_gpus, cases, fewer_on_gpus
from launching import shared_folder
from manual import recipe
from models import CLASSES, alike, check_same_step, fused, inputs, lora, switch, tiny, twins
from ranks import on_ranks
from shardloss.integrations.transformers import use_fused_head
from trainer_runs import FSDP2, check_same_run, trained
from watching import falls_back, quiet

pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.trainers


def on_head(model, **options):
    return lora(model, **{"target_modules": ["q_proj", "lm_head"], "lora_alpha": 5} | options)


def two_adapters(model):
    model = on_head(model)
    other = peft.LoraConfig(r=3, target_modules=["lm_head"], init_lora_weights=False)
    model.add_adapter("other", other)
    model.base_model.set_adapter(["default", "other"])
    return model


def with_tokens(model, indices=(4, 30, 49)):
    """30 is the padding's id."""
    model = lora(
        model, trainable_token_indices=indices if isinstance(indices, dict) else [*indices]
    )
    for name, parameter in model.named_parameters():
        if "trainable_tokens_delta" in name:
            parameter.data += torch.randn_like(parameter)
    return model


CASES = {
    "LoRA": ("llama", on_head),
    "rsLoRA, tied and capped": ("gemma2", lambda model: on_head(model, use_rslora=True)),
    "both biases": ("phi", lambda model: on_head(model, lora_bias=True)),
    "two adapters": ("llama", two_adapters),
    "tokens, tied": ("gemma2", with_tokens),
    "tokens of the head": ("phi", lambda model: with_tokens(model, {"lm_head": [1, 40]})),
}


USUAL = ["LoRA", "tokens, tied"]
each_case = fewer_on_gpus("case", USUAL, [case for case in CASES if case not in USUAL])


def adapted(case):
    kind, change = CASES[case]
    return alike(change, *twins(kind))


@also_on_gpus
@each_case
def test_on_disabled_and_merged(case):
    model, stock = adapted(case)
    check_same_step(switch(model), stock, fused())
    batch, losses = inputs(), []
    for each, watch in [(model, fused()), (stock, quiet())]:
        with watch, torch.no_grad():
            with each.disable_adapter():
                disabled = each(**batch).loss
            each.merge_adapter()
            losses.append([disabled, each(**batch).loss])
    torch.testing.assert_close(*losses)
    assert not torch.isclose(*losses[0])


@pytest.mark.parametrize("case", USUAL)
def test_compiled(case):
    torch.compiler.reset()
    model, stock = adapted(case)
    switch(model).compile(backend="aot_eager")
    check_same_step(model, stock, quiet(), steps=2)
    assert model(**inputs()).logits is None


def test_dropout_draws_the_stock_mask():
    model, stock = alike(lambda each: on_head(each, lora_dropout=0.5), *twins())
    for each in (switch(model), stock):
        each.register_forward_pre_hook(lambda *_: torch.manual_seed(2) and None)
    check_same_step(model, stock, fused())


def test_a_frozen_head_costs_two_products_and_the_low_rank():
    def flops(**options):
        model, batch = switch(lora(tiny("llama"), **options)), inputs()
        with FlopCounterMode(display=False) as counter:
            model(batch["input_ids"], labels=batch["input_ids"]).loss.backward()
        head = (n for name, n in counter.get_flop_counts().items() if name.endswith(".model.model"))
        return counter.get_total_flops() - sum(sum(each.values()) for each in head)

    tokens, hidden, rank = 12, 16, 8
    dense = flops(target_modules=["q_proj"], r=rank)
    extra = flops(target_modules=["q_proj", "lm_head"], r=rank) - dense
    assert extra == 6 * rank * (tokens * CLASSES + 14 * hidden)


@also_on_gpus
def test_bfloat16_with_float32_adapters():
    model, stock, exact = alike(on_head, *(x.bfloat16() for x in twins()), *twins()[:1])
    exact.load_state_dict(stock.state_dict())
    batch = inputs()
    with fused():
        switch(model)(**batch).loss.backward()
    for each in (stock, exact):
        each(**batch).loss.backward()
    ours, theirs, exact = (
        torch.cat([x.grad.flatten() for x in each.parameters() if x.requires_grad])
        for each in (model, stock, exact)
    )
    assert ours.dtype == torch.float32 and (ours - exact).norm() < 2 * (theirs - exact).norm()


@pytest.mark.parametrize(
    "change, advice",
    [
        (lambda model: on_head(model, use_dora=True), "DoraLinearVariant.*only plain LoRA"),
        (
            lambda model: peft.get_peft_model(model, peft.LoHaConfig(target_modules=["lm_head"])),
            "loha.*only plain LoRA",
        ),
        (lambda model: with_tokens(model).requires_grad_(), "Leave trainable_token_indices out"),
    ],
)
def test_other_variants_are_refused(change, advice):
    with pytest.raises(ValueError, match=advice):
        switch(change(tiny("gemma2")))


def test_a_batch_of_mixed_adapters_gets_whole_logits():
    (model, stock), batch = (each.eval() for each in adapted("LoRA")), inputs()
    batch["adapter_names"] = ["default", "__base__"]
    with falls_back(CLASSES, "adapter_names"):
        loss = switch(model, eval_logits=False)(**batch).loss
    torch.testing.assert_close(loss, stock(**batch).loss)


@also_on_gpus
@each_case
@on_ranks(2)
def test_tensor_parallel(ranks, case):
    model, stock = adapted(case)
    check_same_step(copy.deepcopy(switch(model, ranks.group)), stock, fused(2))
    check_same_step(model.eval(), stock.eval(), quiet())
    weights = (each.get_output_embeddings().weight for each in (model, stock))
    assert torch.equal(*map(oracle.whole, weights))


@on_ranks(2)
def test_tokens_must_come_before_the_sharding(ranks):
    with pytest.raises(ValueError, match="Call get_peft_model before"):
        lora(switch(tiny("gemma2"), ranks.group), trainable_token_indices=[4])(**inputs())


@on_ranks(2)
def test_a_sharded_models_adapter_is_saved_whole(ranks):
    (model, stock), ids = adapted("LoRA"), inputs()["input_ids"]
    with shared_folder(ranks) as folder:
        own = f"{folder}/{ranks.rank}"
        switch(model, ranks.group).save_pretrained(own, save_embedding_layers=False)
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(stock).unload(), own)
    torch.testing.assert_close(loaded(ids).logits, stock(ids).logits)


def under_fsdp(model, mesh, units):
    for module in [*units, model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model


@pytest.mark.gpu
@pytest.mark.parametrize("unit", ["", "lm_head", "lora_A.default lora_B.default base_layer"])
@on_ranks(2)
def test_in_any_units_of_fsdp2(ranks, unit):
    models = adapted("LoRA")
    for each in (switch(models[0]), models[1]):
        head = each.get_output_embeddings()
        units = [head] if unit == "lm_head" else [*map(head.get_submodule, unit.split())]
        under_fsdp(each, ranks.mesh(), units)
    torch.manual_seed(ranks.rank)
    check_same_step(*models, fused(), steps=2)


@pytest.mark.gpu
@on_ranks(2)
def test_fsdp1_as_peft_wraps_it(ranks):
    from peft.utils.other import fsdp_auto_wrap_policy

    model, stock = adapted("LoRA")
    options = {"device_id": torch.cuda.current_device(), "use_orig_params": False}
    model, stock = (
        FullyShardedDataParallel(
            x, ranks.group, auto_wrap_policy=fsdp_auto_wrap_policy(x), **options
        )
        for x in (switch(model), stock)
    )
    assert isinstance(model.get_output_embeddings().lora_B["default"], FullyShardedDataParallel)
    torch.manual_seed(ranks.rank)
    check_same_step(model, stock, fused(), steps=2)


@pytest.mark.gpu
@cases(
    "case, shape",
    [("both biases", None), ("tokens, tied", (2, 2))],
    [("both biases", (2, 2)), ("tokens, tied", None)],
)
@on_ranks(4)
def test_data_parallel_though_fsdp_ignores_the_adapter(ranks, case, shape):
    (model, stock), mesh = adapted(case), ranks.mesh(DEVICE, shape)
    policy = torch.distributed.fsdp.MixedPrecisionPolicy()
    recipe("transformers fsdp", model=model.get_base_model(), mesh=mesh, policy=policy)
    under_fsdp(stock.get_base_model(), mesh, [])
    torch.manual_seed(ranks.rank)
    check_same_step(model.get_base_model(), stock.get_base_model(), quiet(), steps=2)


@pytest.mark.gpu
@cases("case", ["LoRA"], ["tokens of the head"])
@on_ranks(4)
def test_trainer_with_fsdp2_and_a_sharded_head(ranks, case):
    model, stock = adapted(case)
    use_fused_head(model, data_parallel="mean", eval_logits=False)
    with shared_folder(ranks) as folder:
        runs = [trained(each, folder, quiet(), ranks=ranks, **FSDP2) for each in (model, stock)]
    check_same_run(*runs)

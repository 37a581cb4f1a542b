"""TRL's trainers on the fused head, each beside its stock run."""

import copy
import inspect
import logging
import math
import random
import re
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from breadth import cases
from hugging_face import launched, loaded_in_parallel, on_one_device
from launching import shared_folder
from logs import logged
from manual import recipe
from models import CLASSES, SIZES, check_gradients, inputs, tiny, twins
from ranks import on_ranks
from shardloss.integrations import transformers as adapter
from shardloss.integrations._status import Status
from shardloss.integrations.trl import use_fused_head
from shardloss.integrations.trl._heads import Heads
from trainer_runs import FSDP2, weights_of
from watching import quiet, watched

trl = pytest.importorskip("trl")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.trainers,
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

WORDS = {f"w{id}": id for id in range(CLASSES)}
SAMPLING = {"max_completion_length": 4, "temperature": 0.8}
GROUPS = {"num_generations": 2, "beta": 0.1, **SAMPLING}
SETTINGS = {
    "SFT": {},
    "DPO": {"use_weighting": True},
    "KTO": {},
    "GRPO": GROUPS | {"entropy_coef": 0.1},
    "RLOO": GROUPS,
    "Distillation": {"beta": 0.3, **SAMPLING},
}


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(WORDS, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {f"{name}_token": f"w{SIZES[f'{name}_token_id']}" for name in ("pad", "bos", "eos")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def dataset(name):
    import datasets

    draw = random.Random(0)

    def text():
        return "".join(f" w{draw.randint(40, 50)}" for _ in range(draw.randint(2, 5)))

    fields = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "KTO": ["completion"]}
    rows = [{field: text() for field in ["prompt", *fields.get(name, [])]} for _ in range(32)]
    for index, row in enumerate(rows * (name == "KTO")):
        row["label"] = index % 2 == 0
    return datasets.Dataset.from_list(rows)


def on_disk(data, folder):
    is_alone = not torch.distributed.is_initialized()
    if is_alone or torch.distributed.get_rank() == 0:
        data.save_to_disk(folder)
    if not is_alone:
        torch.distributed.barrier()
    return type(data).load_from_disk(folder)


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def make(name, kind, folder, lora=False, unlike_reference=True, change=None, **changes):
    import peft

    torch.manual_seed(0)
    model, given = tiny(kind, "cpu"), {}
    if name in ("GRPO", "RLOO"):
        given["reward_funcs"] = reward
    if name == "Distillation":
        given["teacher_model"] = tiny("cohere", hidden_size=32)
    if lora:
        more = {"init_lora_weights": False, **({} if lora is True else lora)}
        given["peft_config"] = peft.LoraConfig(
            r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", **more
        )
    model.save_pretrained(folder)  # the trainers load their reference model by its name
    model.config._name_or_path = str(folder)
    if unlike_reference:  # or rounding would decide DPO's accuracy
        model.get_input_embeddings().weight.data *= 1.1
    model = change(model) if change else model
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    settings = {"max_steps": 3, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "save_strategy": "no"}
    settings |= {"bf16": False, "disable_tqdm": True, "report_to": "none"}
    settings["model_init_kwargs"] = {"device_map": None}  # or the reference spreads over all GPUs
    args = getattr(trl, f"{name}Config")(str(folder), **settings | SETTINGS[name] | changes)
    given |= {"train_dataset": dataset(name), "processing_class": tokenizer()}
    if args.to_dict().get("precompute_ref_log_probs"):  # the ranks share its cache files
        given["train_dataset"] = on_disk(given["train_dataset"], f"{folder}/data")
    return getattr(trl, f"{name}Trainer")(model=model, args=on_one_device(args), **given)


@contextmanager
def without_trls_heads():
    from trl.kernels import chunked_divergence, chunked_logprob

    with (
        mock.patch.object(chunked_logprob.ChunkedLogProbFunction, "apply", None),
        mock.patch.object(chunked_divergence.ChunkedDivergenceFunction, "apply", None),
        quiet(),
    ):
        yield


def trained(switch, *arguments, ranks=None, **changes):
    with launched(ranks):
        trainer = make(*arguments, **changes)
        before = [each.clone() for each in weights_of(trainer.model)]
        if switch:
            switch(trainer)
        with without_trls_heads() if switch else quiet():
            trainer.train()
        log = [
            {
                name: value
                for name, value in entry.items()
                if "time" not in name and value is not None
            }
            for entry in trainer.state.log_history[:-1]
        ]
        weights = weights_of(trainer.model)
    assert (
        len(log) == 3
        and max((a - b).abs().max() for a, b in zip(before, weights, strict=True)) > 1e-4
    )
    return (log, weights), trainer


def check_same_run(switch, *arguments, **changes):
    (ours, trainer), (stock, _) = (trained(each, *arguments, **changes) for each in (switch, None))
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-5)
    return trainer


def by_the_recipe(trainer):
    recipe("trl", trainer=trainer)


WHOLE = [(name, "gemma2", False) for name in SETTINGS]
WITH_LORA = [(name, "phi", True) for name in SETTINGS]


@cases("name, kind, lora", [*WHOLE, WITH_LORA[1]], WITH_LORA[:1] + WITH_LORA[2:])
def test_metrics_and_weights_are_the_stock_trainers(tmp_path, name, kind, lora):
    check_same_run(by_the_recipe, name, kind, tmp_path, lora=lora)


def test_a_mixture_of_experts_on_a_model_that_was_switched_too(tmp_path):
    def both(trainer):
        use_fused_head(trainer)
        adapter.use_fused_head(trainer.model)

    check_same_run(both, "SFT", "mixtral", tmp_path, loss_type="dft")


@cases("kind, data_parallel", [("gemma2", "mean")], [("phi", None)])
@on_ranks(4)
def test_a_head_that_grpo_casts_to_float32(ranks, kind, data_parallel):
    switch = partial(use_fused_head, data_parallel=data_parallel)
    with shared_folder(ranks) as folder:
        check_same_run(
            switch, "GRPO", kind, folder, ranks=ranks, cast_lm_head_to_fp32=True, **FSDP2
        )


@on_ranks(4)
def test_activation_offloading(ranks):
    switch = partial(use_fused_head, data_parallel="mean")
    with shared_folder(ranks) as folder:
        check_same_run(
            switch, "SFT", "gemma2", folder, ranks=ranks, activation_offloading=True, **FSDP2
        )


@pytest.mark.filterwarnings("ignore:shardloss")
@on_ranks(4)
def test_trls_own_head_may_not_read_a_sharded_weight(ranks):
    with shared_folder(ranks) as folder, launched(ranks):
        trainer = make("SFT", "llama", folder, **FSDP2)
        adapter.use_fused_head(trainer.model, data_parallel="mean")
        with pytest.raises(RuntimeError, match=r"integrations.trl.use_fused_head\(trainer\)"):
            trainer.train()


@on_ranks(4)
def test_a_head_that_peft_trains_under_fsdp2(ranks):
    """The yardstick is DDP's run. TRL's own head gives each shard one rank's gradient."""

    def update(switch, **settings):
        lora = {"modules_to_save": ["lm_head"]}
        (_, weights), trainer = trained(
            switch, "SFT", "llama", folder, lora, ranks=ranks, **settings
        )
        *_, original, own = weights
        assert own.shape == trainer.model.get_output_embeddings().weight.shape
        return own - original

    with shared_folder(ranks) as folder:
        exact, ours, stock = update(None), update(use_fused_head, **FSDP2), update(None, **FSDP2)
    errors = [float((each - exact).norm() / exact.norm()) for each in (ours, stock)]
    assert errors[0] < 1e-4 and errors[1] > 0.05, errors


def first_loss(trainer):
    trainer.train()
    return trainer.state.log_history[0]["loss"]


def precomputing(name, folder, **settings):
    """With logits that are large enough for their rounding to show."""
    with mock.patch.dict(SIZES, initializer_range=1.0):
        settings |= {"precompute_ref_log_probs": True, "bf16": True, "max_steps": 1}
        return make(name, "llama", folder, unlike_reference=False, use_weighting=False, **settings)


@launched()
def test_a_precomputed_reference_gives_the_untrained_model_no_reward(tmp_path):
    for dtypes in ([None], [None, torch.bfloat16]):
        trainer = precomputing("DPO", tmp_path / str(len(dtypes)))
        stored = trainer.train_dataset["ref_chosen_logps"][:]
        for dtype in dtypes:
            use_fused_head(trainer, logits_dtype=dtype)
        change = torch.tensor(trainer.train_dataset["ref_chosen_logps"][:]) - torch.tensor(stored)
        assert (change.abs().max() > 0.01) == (dtype is None)
        assert first_loss(trainer) == pytest.approx(math.log(2), abs=1e-5)


@on_ranks(4)
def test_a_precomputed_reference_that_fsdp_has_dropped(ranks):
    with shared_folder(ranks) as folder, launched(ranks):
        trainer = precomputing("DPO", folder, **FSDP2)
        with pytest.raises(ValueError, match="has not kept the reference"):
            use_fused_head(trainer, logits_dtype=torch.float32)
        use_fused_head(trainer, data_parallel="mean")
        assert first_loss(trainer) == pytest.approx(math.log(2), abs=1e-5)


def test_another_call_replaces_the_options(tmp_path):
    with launched():
        trainer = make("SFT", "llama", tmp_path)
    for size in (4, 2):
        use_fused_head(trainer, chunk_size=size)
        with watched(CLASSES) as seen:
            trainer.model(**inputs(), fused_lm_head=True)
        assert seen.most_rows == size


def test_mixed_precision(tmp_path):
    ours, stock, exact = (
        torch.nn.utils.parameters_to_vector(
            trained(switch, "DPO", "llama", tmp_path, bf16=bf16)[0][1]
        )
        for switch, bf16 in [(use_fused_head, True), (None, True), (None, False)]
    )
    assert 0 < (ours - exact).norm() < 2 * (stock - exact).norm()


@pytest.mark.parametrize(
    "student, teacher",
    [("bfloat16 float32", "float32 float32"), ("float32 bfloat16", "float16 bfloat16")],
)
def test_each_distilled_head_multiplies_in_the_dtype_of_its_hidden_states(student, teacher):
    """Outside autocast, with the dtypes of the hidden states and of the weight."""

    def operands(dtypes):
        hidden, weight = (getattr(torch, name) for name in dtypes.split())
        return torch.randn(2, 5, 16).to("cuda", hidden), torch.randn(CLASSES, 16).to("cuda", weight)

    (hidden, weight), (teacher_hidden, teacher_weight) = operands(student), operands(teacher)
    mask = torch.ones(2, 5, device="cuda")
    heads = Heads(None, Status("a head"))
    loss, *_ = heads.divergence(hidden, teacher_hidden, weight, teacher_weight, mask, beta=0.0)
    ours, theirs = (
        (states.double() @ head.to(states.dtype).double().T).log_softmax(-1)
        for states, head in [(hidden, weight), (teacher_hidden, teacher_weight)]
    )
    expected = (theirs.exp() * (theirs - ours)).sum(-1).mean()
    torch.testing.assert_close(loss, expected.float())


@cases(
    "name, kind, lora, data_parallel",
    [
        ("SFT", "llama", False, None),
        ("KTO", "gemma2", True, "mean"),
        ("GRPO", "llama", False, "mean"),
        ("Distillation", "gemma2", False, "mean"),
    ],
    [
        ("SFT", "gemma2", False, "mean"),
        ("DPO", "phi", False, "mean"),
        ("RLOO", "llama", True, None),
    ],
)
@on_ranks(4)
def test_fsdp2(ranks, name, kind, lora, data_parallel):
    def switch(trainer):
        use_fused_head(trainer, data_parallel=data_parallel)

    with shared_folder(ranks) as folder:
        trainer = check_same_run(switch, name, kind, folder, lora=lora, ranks=ranks, **FSDP2)
    head = trainer.model.get_output_embeddings()
    assert getattr(head, "data_parallel", None) == data_parallel
    assert isinstance(head.weight, DTensor) or not data_parallel


@pytest.mark.parametrize("sharding", ["FSDP", "as it loads", "tensor parallelism", "many tokens"])
@on_ranks(4)
def test_a_weight_that_arrives_sharded(ranks, sharding):
    """The yardstick is the model's own loss, which calls the head."""
    if sharding == "as it loads":  # its `tp_size` is 1
        model, stock = loaded_in_parallel(ranks, "phi", fsdp_size=4)
        torch.manual_seed(ranks.rank)
    elif sharding != "tensor parallelism":
        model, stock = twins("phi")
        for each in (model.lm_head, model, stock.lm_head, stock):
            fully_shard(each, mesh=ranks.mesh())
        torch.manual_seed(ranks.rank)
    else:
        model, stock = loaded_in_parallel(ranks, "llama", tp_size=2, fsdp_size=2)
        torch.manual_seed(ranks.rank // 2)
    trl.trainer.utils.add_fused_lm_head(model, outputs=("log_probs", "mean_logits"))
    trainer, batch = object.__new__(trl.SFTTrainer), inputs()
    trainer.model = model
    use_fused_head(trainer)
    gathers = sharding == "many tokens"
    if gathers and ranks.rank == 0:  # the others must choose as it does
        batch = {name: each.repeat(12, 1) for name, each in batch.items()}
    with quiet(), watched(model.config.vocab_size) as seen:
        (ours := model(**batch, fused_lm_head=True)).loss.backward()
    (theirs := stock(**batch)).loss.backward()
    assert seen.passes > 0 and (seen.most_rows > 0) == gathers
    expected = theirs.loss, theirs.logits[:, :-1].mean(-1) * ours.label_mask
    torch.testing.assert_close((ours.loss, ours.mean_logits), expected)
    check_gradients(model, stock)


def test_compiled(tmp_path):
    torch.compiler.reset()
    check_same_run(use_fused_head, "SFT", "llama", tmp_path, torch_compile_backend="aot_eager")


@launched()
def test_a_samplers_kept_sets(tmp_path):
    """GRPO passes them with vLLM alone, which is not installed."""
    trainers = [make("GRPO", "gemma2", tmp_path) for _ in range(2)]
    use_fused_head(trainers[0])
    ids, results = inputs()["input_ids"], []
    kept = torch.stack([ids, (ids + 5) % CLASSES, torch.full_like(ids, -1)], -1)[:, -4:]
    for trainer in trainers:
        for model in (trainer.model, trainer.ref_model):
            logprob, entropy, _ = trainer._get_per_token_logps_and_entropies(
                model,
                ids,
                torch.ones_like(ids),
                4,
                None,
                model is trainer.model,
                sampling_mask=kept,
            )
            results.append(
                [logprob, entropy, torch.autograd.grad(logprob.sum(), [*model.parameters()])]
            )
    torch.testing.assert_close(results[:2], results[2:], rtol=1e-4, atol=1e-5)


def test_another_trainer_in_the_process_keeps_trls_head(tmp_path):
    with launched():
        ours, other = (make("SFT", "llama", tmp_path) for _ in range(2))
    use_fused_head(ours)
    for trainer, passes in [(ours, 1), (other, 0)]:
        with watched(CLASSES) as seen:
            trainer.model(**inputs(), fused_lm_head=True)
        assert seen.passes == passes


def test_what_cannot_be_served_is_refused_with_nothing_rerouted(tmp_path):
    from trl.trainer import utils

    with launched():
        trainer = make("DPO", "llama", tmp_path)
    forward = trainer.model.forward
    changed = type("Changed", (), {"forward": staticmethod(lambda ctx, hidden, weight: None)})
    for patch, error, text in [
        (mock.patch.object(utils, "_ChunkedLogProbFunction", changed), RuntimeError, "lost.*bias"),
        (mock.patch.object(utils, "_ChunkedLogProbFunction", None), RuntimeError, "is gone"),
        (mock.patch("transformers.integrations.is_deepspeed_zero3_enabled"), ValueError, "ZeRO-3"),
    ]:
        with patch, pytest.raises(error, match=text):
            use_fused_head(trainer)
        assert trainer.model.forward == forward
    with pytest.raises(TypeError, match=r"SFTTrainer, got LlamaForCausalLM"):
        use_fused_head(trainer.model)
    with pytest.raises(ValueError, match="chunk_size"):
        use_fused_head(trainer, chunk_size=0)


@contextmanager
def next_release(value):
    """TRL, with a head that has gained the argument `smoothing=0.0`, and is passed `value`."""
    utils = trl.trainer.utils
    source = inspect.getsource(utils.add_fused_lm_head)
    source, count = re.subn(
        r"(Function\.apply\(.*?),\s*\)\n", rf"\1, {value})\n", source, flags=re.S
    )
    assert count == 1
    signature = inspect.signature(utils._ChunkedLogProbFunction.forward)
    added = inspect.Parameter("smoothing", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=0.0)

    def forward(*args):
        raise AssertionError("TRL's own head has run")

    forward.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])
    with mock.patch.dict(
        vars(utils), _ChunkedLogProbFunction=type("Head", (), {"forward": forward})
    ):
        exec(source, vars(utils))
        with mock.patch.object(
            trl.trainer.sft_trainer, "add_fused_lm_head", utils.add_fused_lm_head
        ):
            yield


def test_a_release_that_has_gained_an_argument(tmp_path):
    stock, _ = trained(None, "SFT", "llama", tmp_path)
    with next_release(0.0):
        ours, _ = trained(use_fused_head, "SFT", "llama", tmp_path)
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-5)
    with next_release(0.1), pytest.raises(RuntimeError, match="its new argument `smoothing`"):
        trained(use_fused_head, "SFT", "llama", tmp_path)


@pytest.mark.skipif(trl.__version__.startswith("1.20."), reason="needs TRL 1.21")
@cases("name", ["DPO", "Distillation"], ["SFT", "GRPO"])
def test_a_head_that_is_padded_past_its_vocabulary(tmp_path, name):
    with mock.patch.dict(SIZES, unpadded_vocab_size=CLASSES, vocab_size=CLASSES + 5):
        # Sampling must not draw the padding either.
        more = {"generation_kwargs": {"suppress_tokens": [*range(CLASSES, CLASSES + 5)]}}
        settings = more if "temperature" in SETTINGS[name] else {}
        check_same_run(use_fused_head, name, "llama", tmp_path, **settings)


@launched()
def test_it_logs_one_line_or_says_why_it_is_off(tmp_path):
    trainer = make("DPO", "llama", tmp_path, max_steps=2)
    use_fused_head(trainer)
    with logged() as records:
        trainer.train()
    assert records == [(logging.INFO, "shardloss: the fused head of DPOTrainer is on")]
    trainer = make("SFT", "llama", tmp_path, max_steps=2, label_smoothing_factor=0.1)
    use_fused_head(trainer)
    with pytest.warns(match="did not run.*label_smoothing_factor"), logged() as records:
        trainer.train()
    assert [level for level, _ in records] == [logging.INFO, logging.WARNING]


@cases(
    "name, lora, order",
    [
        ("SFT", True, "before the trainer"),
        ("SFT", False, "after the trainer"),
        ("DPO", False, "after both"),
        ("Distillation", False, "after the trainer"),
    ],
    [("GRPO", True, "before the trainer"), ("Distillation", True, "after both")],
)
@launched()
def test_the_transformers_adapters_options_are_not_dropped(tmp_path, name, lora, order):
    def with_z_loss(model):
        adapter.use_fused_head(model, z_loss=0.1)
        return model

    first = with_z_loss if order == "before the trainer" else None
    trainer = make(name, "llama", tmp_path, lora=lora, change=first)
    if order == "after both":
        use_fused_head(trainer)
    if not first:
        with_z_loss(trainer.model)
    with pytest.raises(RuntimeError, match=r"z_loss would be lost.*TRL"):
        trainer.train()
    assert trainer.state.global_step == 0


@launched()
def test_a_model_goes_on_to_a_second_trainer_and_a_copy_has_its_own_weights(tmp_path):
    first = make("SFT", "llama", tmp_path, max_steps=1, bf16=True)
    use_fused_head(first)
    first.train()
    second = make("DPO", "llama", tmp_path, max_steps=1, bf16=True, change=lambda _: first.model)
    use_fused_head(second)
    with without_trls_heads():
        second.train()
        twin, batch = copy.deepcopy(second.model), inputs()
        twin.lm_head.weight.data.zero_()
        assert twin(**batch, fused_lm_head=True).loss.item() == pytest.approx(math.log(CLASSES))
    assert second.model(batch["input_ids"]).logits.any()


def rollouts(with_sets):
    """One sequence as the asynchronous trainer's own collator packs it."""
    import numpy as np
    from trl.trainer.async_grpo_trainer import DataCollatorForRollout, TreeRow

    ids, trained = np.arange(3, 12) * 4, np.arange(9) > 2
    likeliest = np.stack([(ids + 5) % CLASSES, ids, (ids + 9) % CLASSES, 0 * ids - 1], 1)
    logprobs = np.tile(np.float32([-3.5, -4, -np.inf if with_sets else -4.5, -np.inf]), (9, 1))
    kept = np.stack([ids, (ids + 5) % CLASSES, (ids + 1) % CLASSES], 1)[trained & with_sets]
    row = TreeRow()
    row.add(
        {
            "input_ids": ids,
            "completion_mask": trained.astype(np.int64),
            "old_log_probs": np.full(9, -1.0 if with_sets else -4.0, np.float32),
            "sampling_mask": kept.flatten(),
            "sampling_mask_counts": 3 * (trained & with_sets),
            "sampler_ids": likeliest,
            "sampler_log_probs": logprobs + 2.5 * with_sets,
            "advantage": 0.7,
            "group_id": 0,
            "metrics": {},
        }
    )
    return {name: each.cuda() for name, each in DataCollatorForRollout(0)([[row]]).items()}


@pytest.mark.parametrize("with_sets", [False, True])
@launched()
def test_the_asynchronous_trainers_loss(tmp_path, with_sets):
    """Its constructor and its loop need vLLM and FlashAttention 3, and its loss needs neither."""
    import accelerate

    losses, models = [], twins("gemma2")
    for model in models:
        trl.trainer.utils.add_fused_lm_head(model, 0.8, outputs=("log_probs", "entropy"))
        trainer = mock.MagicMock(model=model, aux_loss_enabled=False)
        real = object.__new__(trl.AsyncGRPOTrainer)
        trainer.args, real.model = trl.AsyncGRPOConfig(str(tmp_path), bf16=False), model
        trainer.accelerator = accelerate.Accelerator()
        trainer.epsilon_low = trainer.epsilon_high = 0.2
        assert trainer.args.score_centering
        if model is models[0]:
            use_fused_head(real)
        with without_trls_heads() if model is models[0] else quiet():
            losses.append(trl.AsyncGRPOTrainer.compute_loss(trainer, model, rollouts(with_sets)))
        losses[-1].backward()
    torch.testing.assert_close(*losses)
    assert losses[0] != 0
    check_gradients(*models)

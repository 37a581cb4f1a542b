"""torchtitan's own trainer, with FSDP, tensor parallelism and CUDA graphs, beside its stock run."""

import gc
import importlib.util
import json
import logging
import random
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.nn.attention import SDPBackend, sdpa_kernel

import watching
from breadth import cases
from hugging_face import environment
from launching import shared_folder, variables_of
from logs import logged
from manual import recipe
from ranks import on_ranks, own_groups
from trainer_runs import weights_of

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.trainers,
    pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="needs torchtitan"),
]

CLASSES, HIDDEN, TOKENS, STEPS = 52, 16, 16, 4


def write_text_and_tokenizer(folder):
    import tokenizers

    words = {f"w{id}": id for id in range(CLASSES)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["w1", "w2"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "w1", "eos_token": "w2"}')
    draw = random.Random(0)
    texts = (" ".join(draw.choices([*words][3:], k=draw.randint(3, 9))) for _ in range(200))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in texts))


def tiny_llama(parallelism, tied):
    from torchtitan.models.common import ComplexRoPE
    from torchtitan.models.llama3 import build_model_config, flavors

    model = build_model_config("debugmodel", seq_len=TOKENS, parallelism=parallelism)
    model.dim = model.tok_embeddings.embedding_dim = HIDDEN
    model.norm.normalized_shape = model.lm_head.in_features = HIDDEN
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = CLASSES
    model.layers = flavors._build_llama3_layers(
        n_layers=parallelism.pipeline_parallel_degree,
        dim=HIDDEN,
        n_heads=4,
        hidden_dim=32,
        rope=ComplexRoPE.Config(dim=HIDDEN // 4, max_context_length=TOKENS),
        attn_backend="varlen",
        enable_sp=parallelism.enable_sequence_parallel,
    )
    model.enable_weight_tying = tied
    model.local_compile.regions = []  # Inductor would take longer than the whole run
    return model


def job(folder, tensor_ranks, precision, tied=False, **sizes):
    from torchtitan.components import data, loss, optim, validator
    from torchtitan.components.data.sources import IndexedJsonlSource
    from torchtitan.components.data.text_datasets import TextProcessor
    from torchtitan.config.configs import PrecisionConfig, TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.trainer import Trainer

    parallelism = ParallelismConfig(tensor_parallel_degree=tensor_ranks, **sizes)
    source = IndexedJsonlSource.Config(patterns=(str(folder / "text.jsonl"),))
    text = data.SingleDatasetConfig(source=source, processor=TextProcessor.Config())
    adam = optim.AdamW.Config(pattern=".*", lr=0.01, eps=1e-3)
    config = Trainer.Config(
        model=tiny_llama(parallelism, tied),
        loss=loss.CrossEntropyLoss.Config(global_vocab_size=CLASSES),
        optim=optim.Optim.Config(
            optimizer=optim.OptimizersContainer.Config(optimizers=[adam]),
            lr_scheduler=optim.LRSchedulersContainer.Config(warmup_steps=1, min_lr_factor=1.0),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            steps=STEPS,
        ),
        precision=PrecisionConfig(param_dtype=precision),
        dataloader=data.GrainDataLoader.Config(
            dataset=data.ConcatThenSplitPackingConfig(dataset=text),
            max_num_documents=TOKENS,
            shuffle=False,
        ),
        parallelism=parallelism,
        checkpointer=None,
        hf_assets_path=str(folder),
        dump_folder=str(folder),
    )
    config.validator = validator.Validator.Config(freq=3, steps=1, dataloader=config.dataloader)
    config.debug.seed, config.metrics.log_freq, config.comm.train_timeout_seconds = 0, 1, 600
    return config


def plain_attention(query, key, value, starts, *_, scale=None, **__):
    """Causal within each document, as FlashAttention's `varlen_attn` is."""
    places = torch.arange(len(query), device=query.device)
    documents = (places[:, None] >= starts).sum(1)
    mask = (documents[:, None] == documents) & (places[:, None] >= places)
    heads = (each.transpose(0, 1).float() for each in (query, key, value))
    with sdpa_kernel(SDPBackend.MATH):
        output = F.scaled_dot_product_attention(*heads, mask, scale=scale)
    return output.transpose(0, 1).to(query.dtype)


@contextmanager
def launched(ranks):
    """Yields the job's folder. The emulator cannot run FlashAttention, and cards may lack it."""
    from torchtitan.models.common.attention import attention

    with ExitStack() as stack:
        enter = stack.enter_context
        enter(mock.patch.object(attention, "_varlen_attn", plain_attention))
        enter(mock.patch.object(attention, "activate_cuda_flash_attention_impl"))
        # No job here has context parallelism, whose check needs a pin of tests/overrides.txt.
        enter(mock.patch("torchtitan.config.validation.validate_context_parallel"))
        enter(environment(variables_of(ranks)))
        # torchtitan does this when it makes the default group, which here exists already.
        enter(torch.autograd.set_multithreading_enabled(False))
        enter(own_groups())
        stack.callback(gc.enable)  # the trainer collects by its own schedule
        folder = Path(enter(shared_folder(ranks)))
        if ranks.rank == 0:
            write_text_and_tokenizer(folder)
        ranks.gather(None)
        yield folder


def trained(config):
    """Each step's mean and largest loss, gradient norm and terms, a validation, the weights."""
    _clear_sharding_prop_cache()  # it would hand this trainer the equal meshes of the last one
    trainer = config.build()
    metrics, figures = trainer.metrics_processor, []
    stock_log = metrics.log_async

    def noting(step, *values, extra_metrics, **more):
        """A graph's next replay overwrites these tensors."""
        terms = [value for name, value in sorted(extra_metrics.items()) if "_loss/mean" in name]
        figures.extend(map(float, [*values, *terms]))
        stock_log(step, *values, extra_metrics=extra_metrics, **more)

    try:
        with (
            mock.patch.object(metrics, "log_async", wraps=noting) as log,
            mock.patch.object(metrics, "log_validation") as validated,
        ):
            trainer.train()
        has_graphs = trainer.engine._forward_backward_accelerator_graph_enabled
        assert has_graphs != config.training.disable_accelerator_graphs
        assert log.call_count == STEPS and validated.call_count > 1
        (model,) = trainer.engine.model_parts
        weights = torch.cat([each.flatten() for each in weights_of(model)])
        figures += [x.kwargs["loss"] for x in validated.call_args_list if x.kwargs["step"] == 3]
        return torch.tensor(figures), weights
    finally:
        trainer.close()


def trained_on_the_kernels(config):
    with watching.quiet(), watching.counted_passes() as seen, logged() as records:
        result = trained(config)
    assert records == [(logging.INFO, "shardloss: the torchtitan adapter is on")] * bool(
        seen.passes
    )
    assert seen.passes > 0 or config.parallelism.pipeline_parallel_degree > 1
    return result


def with_fused_head(config, data_parallel=False):
    if data_parallel:
        recipe("torchtitan fsdp", config=config, vocab_size=CLASSES)
    else:
        recipe("torchtitan head", config=config, vocab_size=CLASSES)
    return config


def with_fused_loss(config):
    recipe("torchtitan", config=config, vocab_size=CLASSES)
    return config


@contextmanager
def head_never_gathered():
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    gathered, stock = set(), FSDPParam.to_unsharded
    noting = mock.patch.object(
        FSDPParam, "to_unsharded", lambda own: (gathered.add(own._param_fqn), stock(own))
    )
    with noting:
        yield
    assert gathered and "lm_head.weight" not in gathered


PIPELINE = {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2}
LAYOUTS = {
    "FSDP": (1, {}),
    "HSDP": (1, {"data_parallel_replicate_degree": 2}),
    "tensor": (2, {}),
    "tied": (2, {"tied": True}),
    "pipeline": (1, PIPELINE),
    "tensor and pipeline": (2, PIPELINE),
}


@cases("layout", ["tensor", "tied", "pipeline"], ["FSDP", "HSDP", "tensor and pipeline"])
@on_ranks(4)
def test_the_recipes_train_like_the_stock_loss(ranks, layout):
    from torchtitan.components.loss import ChunkedLossWrapper

    def fresh():
        return job(folder, LAYOUTS[layout][0], "float32", **LAYOUTS[layout][1])

    with launched(ranks) as folder:
        stock = fresh()
        stock.loss = ChunkedLossWrapper.Config(loss_fn=stock.loss)
        stock, runs = trained(stock), [trained_on_the_kernels(with_fused_head(fresh()))]
        if layout == "tensor":
            runs.append(trained_on_the_kernels(with_fused_loss(fresh())))
        if layout in ("tied", "tensor and pipeline"):
            with pytest.raises(ValueError, match=f"data_parallel does not work with {layout}"):
                with_fused_head(fresh(), data_parallel=True).build()
        else:
            with head_never_gathered():
                runs.append(trained_on_the_kernels(with_fused_head(fresh(), data_parallel=True)))
    # Attention rounds its inputs to bfloat16, where a last bit can tip a rounding.
    torch.testing.assert_close(runs, [stock] * len(runs), rtol=1e-4, atol=1e-4)


@on_ranks(4)
def test_a_z_loss_and_its_metrics(ranks):
    from shardloss.integrations.torchtitan import CrossEntropyLoss

    with launched(ranks) as folder:
        stock, loss, head, sharded = (job(folder, 2, "float32") for _ in range(4))
        loss.loss = CrossEntropyLoss.Config(global_vocab_size=CLASSES)
        configs = [loss, with_fused_head(head), with_fused_head(sharded, data_parallel=True)]
        for config in (stock, *configs):
            config.loss.z_loss_weight = 0.05
        stock, runs = trained(stock), [trained_on_the_kernels(config) for config in configs]
    assert len(stock[0]) > 5 * STEPS
    torch.testing.assert_close(runs, [stock] * 3, rtol=1e-4, atol=1e-4)


@on_ranks(4)
def test_a_release_that_goes_around_the_kernels_is_noticed(ranks):
    from torchtitan.components import loss as titan

    def stock_loss(self, pred, labels, *_, **__):
        return F.cross_entropy(pred, labels, reduction="sum"), {}

    with (
        launched(ranks) as folder,
        mock.patch.object(titan.CrossEntropyLoss, "__call__", stock_loss),
        pytest.warns(match="the torchtitan adapter did not run"),
        logged() as records,
    ):
        trained(with_fused_loss(job(folder, 1, "float32")))
    assert [level for level, _ in records] == [logging.WARNING]


@on_ranks(4)
def test_mixed_precision(ranks):
    """Ours may be no further from the float32 run than twice the stock run is."""
    from shardloss.integrations.torchtitan import CrossEntropyLoss

    with launched(ranks) as folder:
        stock, exact = (trained(job(folder, 2, each))[1] for each in ("bfloat16", "float32"))
        in_place, head, sharded = (job(folder, 2, "bfloat16") for _ in range(3))
        in_place.loss = CrossEntropyLoss.Config(global_vocab_size=CLASSES, inplace_backward=True)
        for config in (in_place, with_fused_head(head), with_fused_head(sharded, True)):
            ours = trained_on_the_kernels(config)[1]
            assert 0 < (ours - exact).norm() < 2 * (stock - exact).norm()


@on_ranks(4)
def test_fp8_backward(ranks):
    """The weights are no yardstick: Adam scales a rare class's row up, with its FP8 noise."""
    with launched(ranks) as folder:
        stock, _ = trained(job(folder, 1, "float32"))
        for data_parallel in (False, True):
            config = with_fused_head(job(folder, 1, "float32"), data_parallel)
            config.loss.fp8_backward = True
            with watching.in_fp8():
                ours, _ = trained_on_the_kernels(config)
            torch.testing.assert_close(ours[:2], stock[:2])  # the first step's losses
            torch.testing.assert_close(ours, stock, rtol=5e-3, atol=0)
    config.loss.z_loss_weight = 0.1
    with pytest.raises(ValueError, match="fp8_backward cannot give z_loss_weight's metrics"):
        config.loss.build()


@on_ranks(4)
def test_what_the_fused_head_cannot_do_is_refused_by_name(ranks):
    from torchtitan.models.common.linear.hi_mid_lo_linear import HiMidLoLinear

    with launched(ranks) as folder:
        config = with_fused_head(job(folder, 1, "float32"), data_parallel=True)
        config.training.disable_accelerator_graphs = False
        with pytest.raises(ValueError, match="disable_accelerator_graphs"):
            config.build()
    loss, hidden = config.loss.build(), torch.ones(2, 2)
    with pytest.raises(ValueError, match="a HiMidLoLinear, computes"):
        loss.set_lm_head(HiMidLoLinear.Config(in_features=2, out_features=2).build())
    with pytest.raises(ValueError, match="several predictions"):
        loss((hidden, hidden), (hidden, hidden))


@pytest.mark.slow
@pytest.mark.parametrize("tensor_ranks", [1, 2])
@on_ranks(4)
def test_under_the_spmd_type_checker(ranks, tensor_ranks):
    def checked(config):
        config.debug.spmd_typechecking = config.training.disable_accelerator_graphs = True
        return config

    with launched(ranks) as folder:
        stock, *ours = (checked(job(folder, tensor_ranks, "float32")) for _ in range(3))
        stock, runs = trained(stock), [*map(with_fused_head, ours, (False, True))]
        runs = [trained_on_the_kernels(config) for config in runs]
    torch.testing.assert_close(runs, [stock] * 2, rtol=1e-4, atol=1e-4)

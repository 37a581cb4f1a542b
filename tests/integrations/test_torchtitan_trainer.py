"""torchtitan's own trainer, with FSDP, tensor parallelism and CUDA graphs, beside its stock run."""

import gc
import importlib.util
import json
import os
import random
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import watching
from breadth import cases
from launching import shared_folder, variables_of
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
    model.local_compile_regions = []  # Inductor would take longer than the whole run
    return model


def job(folder, tensor_ranks, precision, tied=False, **sizes):
    from torchtitan.components import data, loss, optim, validator
    from torchtitan.components.data.sources import IndexedJsonlSource
    from torchtitan.components.data.text_datasets import TextProcessor
    from torchtitan.config import TrainingConfig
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
            max_context_length=TOKENS,
            steps=STEPS,
            mixed_precision_param=precision,
        ),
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
    return F.scaled_dot_product_attention(*heads, mask, scale=scale).transpose(0, 1).to(query.dtype)


@contextmanager
def launched(ranks):
    """Yields the job's folder. The emulator cannot run FlashAttention, and cards may lack it."""
    from torchtitan.models.common.attention import attention
    from torchtitan.tools import utils

    with ExitStack() as stack:
        enter = stack.enter_context
        enter(mock.patch.object(attention, "_varlen_attn", plain_attention))
        enter(mock.patch.object(utils, "get_cuda_flash_attention_impl", lambda: None))
        enter(mock.patch.dict(os.environ, variables_of(ranks)))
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
    """Each step's mean loss, largest loss and gradient norm, a validation, and the weights."""
    _clear_sharding_prop_cache()  # it would hand this trainer the equal meshes of the last one
    trainer = config.build()
    metrics = trainer.metrics_processor
    try:
        with (
            mock.patch.object(metrics, "log", wraps=metrics.log) as log,
            mock.patch.object(metrics, "log_validation") as validated,
        ):
            trainer.train()
        has_graphs = trainer.engine._forward_backward_cuda_graph_enabled
        assert has_graphs != config.training.disable_cuda_graphs
        assert log.call_count == STEPS and validated.call_count > 1
        (model,) = trainer.engine.model_parts
        weights = torch.cat([each.flatten() for each in weights_of(model)])
        figures = [each for call in log.call_args_list for each in call.args[1:4]]
        figures += [x.kwargs["loss"] for x in validated.call_args_list if x.kwargs["step"] == 3]
        return torch.tensor(figures), weights
    finally:
        trainer.close()


def trained_on_the_kernels(config):
    with watching.quiet(), watching.counted_passes() as seen:
        result = trained(config)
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
def test_what_the_fused_head_cannot_do_is_refused_by_name(ranks):
    from torchtitan.models.common.linear.hi_mid_lo_linear import HiMidLoLinear

    with launched(ranks) as folder:
        config = with_fused_head(job(folder, 1, "float32"), data_parallel=True)
        config.training.disable_cuda_graphs = False
        with pytest.raises(ValueError, match="disable_cuda_graphs"):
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
        config.debug.spmd_typechecking = config.training.disable_cuda_graphs = True
        return config

    with launched(ranks) as folder:
        stock, *ours = (checked(job(folder, tensor_ranks, "float32")) for _ in range(3))
        stock, runs = trained(stock), [*map(with_fused_head, ours, (False, True))]
        runs = [trained_on_the_kernels(config) for config in runs]
    torch.testing.assert_close(runs, [stock] * 2, rtol=1e-4, atol=1e-4)

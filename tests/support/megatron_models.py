"""Megatron-Core's `GPTModel` and `HybridModel` on GPUs, without Transformer Engine or Apex."""

import importlib.metadata
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from ranks import own_groups

if not hasattr(torch.jit, "script"):  # Megatron-Core 0.16 names it on import, but does not use it
    torch.jit.script = lambda function: function

CLASSES, LENGTH, BATCH = 52, 6, 2
try:
    MEGATRON = tuple(map(int, importlib.metadata.version("megatron-core").split(".")[:2]))
except importlib.metadata.PackageNotFoundError:
    MEGATRON = ()


def _layer_norm(cls, config, hidden_size, eps=1e-5, **_):
    """Megatron's wrapper of the same module refuses sequence parallelism, which needs this mark."""
    norm = torch.nn.LayerNorm(hidden_size, eps)
    norm.weight.sequence_parallel = norm.bias.sequence_parallel = config.sequence_parallel
    return norm


@contextmanager
def parallel(tensor=2, pipeline=1):
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import multi_token_prediction, torch_norm

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch_norm.WrappedTorchNorm, "__new__", _layer_norm))
        if hasattr(multi_token_prediction, name := "is_inference_column_parallel_linear"):
            # 0.21's fails without Transformer Engine.
            stack.enter_context(mock.patch.object(multi_token_prediction, name, lambda _: False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # its small fused functions
        stack.enter_context(own_groups())
        parallel_state.initialize_model_parallel(tensor, pipeline)
        stack.callback(parallel_state.destroy_model_parallel)
        random.model_parallel_cuda_manual_seed(0)
        yield parallel_state


def _hybrid(config, layer, **options):
    """Attention and MLP layers in turn. Mamba's need kernels from other packages."""
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    def only(*names):
        parts = {name: getattr(layer.submodules, name) for name in names}
        return ModuleSpec(layer.module, submodules=type(layer.submodules)(**parts))

    layers = HybridStackSubmodules(
        attention_layer=only("input_layernorm", "self_attention", "self_attn_bda"),
        mlp_layer=only("pre_mlp_layernorm", "mlp", "mlp_bda"),
        final_norm=WrappedTorchNorm,
    )
    pattern = "|".join(["*-"] * config.pipeline_model_parallel_size)
    spec = ModuleSpec(HybridStack, submodules=layers)
    return HybridModel(config, spec, CLASSES, LENGTH, pattern, **options)


def gpt(tied=False, hybrid=False, **changes):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    stages = parallel_state.get_pipeline_model_parallel_world_size()
    settings = {
        "num_layers": stages * (1 + hybrid),
        "hidden_size": 16,
        "num_attention_heads": 2,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.3,
        "use_cpu_initialization": True,  # so that twins are alike
        "pipeline_dtype": torch.float32,
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size(),
        "pipeline_model_parallel_size": stages,
    }
    torch.manual_seed(0)
    config = TransformerConfig(**settings | changes)
    spec = gpt_layer_specs.get_gpt_layer_local_spec()
    options = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
        "share_embeddings_and_output_weights": tied,
    }
    if hybrid:
        return _hybrid(config, spec, **options).cuda()
    if config.mtp_num_layers:
        options["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False)
    return GPTModel(config, spec, CLASSES, LENGTH, **options).cuda()


def batch(seed):
    ids = torch.randint(CLASSES, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(seed))
    given = {
        "input_ids": ids[:, :-1],
        "position_ids": torch.arange(LENGTH).expand(BATCH, -1),
        "attention_mask": torch.ones(BATCH, 1, LENGTH, LENGTH).triu(1).bool(),
        "labels": ids[:, 1:].contiguous(),
    }
    return {name: each.cuda() for name, each in given.items()}


def megatrons_batch_invariant_mode():
    """Its flag alone: the emulator cannot run the tensor-core kernels that it switches on."""
    from megatron.core.transformer.custom_layers import batch_invariant_kernels

    return mock.patch.object(batch_invariant_kernels, "_batch_invariant_MODE", True)

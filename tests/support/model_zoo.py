"""Builds any language model class of transformers, from its default config made tiny."""

import inspect

import torch

from models import CLASSES

# The first of these endings that a field has gives its value.
SIZES = {
    ("vocab_size", "vocab_size_per_layer_input"): CLASSES,
    ("first_k_dense_replace", "n_group", "topk_group", "n_groups"): 1,
    ("num_kv_shared_layers", "num_nextn_predict_layers"): 0,
    ("_layers", "n_layer", "depth", "num_blocks"): 2,
    ("_heads", "n_head", "num_head", "experts_per_tok", "moe_topk", "moe_k"): 2,
    ("_experts",): 4,
    ("expand",): 1,
    ("qk_head_dim",): 32,
    ("rotary_dim", "d_state", "state_size", "_lora_rank"): 8,
    ("head_dim", "d_kv", "d_head", "head_size", "kv_channels", "chunk_size"): 16,
    ("intermediate_size", "ffn_dim", "d_ff", "dff", "d_inner", "ffn_hidden_size"): 32,
    ("hidden_size", "d_model", "n_embd", "embed_dim", "embedding_size", "emb_dim", "d_embed"): 32,
    ("word_embed_proj_dim", "hidden_dim", "lru_width", "mamba_d_ssm", "embedding_dim"): 32,
    ("max_position_embeddings", "n_positions", "max_seq_len"): 64,
}
UNSET = ("vocab_size", "head_dim", "num_key_value_heads")  # some configs leave these to the caller
MAPPINGS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")


def class_names():
    from transformers.models.auto import modeling_auto

    tables = (getattr(modeling_auto, f"MODEL_FOR_{each}_MAPPING_NAMES") for each in MAPPINGS)
    return sorted({name for table in tables for name in table.values() if isinstance(name, str)})


def _shrink(config):
    for name, value in list(vars(config).items()):
        size = next((size for ends, size in SIZES.items() if name.endswith(ends)), None)
        if hasattr(value, "sub_configs"):
            _shrink(value)
        elif name.endswith(("_token_id", "_index", "_id")) and type(value) is int and value > 3:
            vars(config)[name] = 0 if name.startswith("pad") else CLASSES - 1
        elif size is not None and (
            name in UNSET if value is None else type(value) is int and value
        ):
            vars(config)[name] = size
        elif type(value) is float and ("drop" in name or "jitter" in name):
            vars(config)[name] = 0.0
        elif isinstance(value, list) and name.endswith(("_types", "_type", "_pattern")):
            vars(config)[name] = [value[0], value[-1]] if value else value
    if getattr(config, "is_encoder_decoder", False):
        for name in ("decoder_start_token_id", "pad_token_id"):
            vars(config)[name] = getattr(config, name, None) or 0
    return config


def build(name, **changes):
    import transformers

    kind = getattr(transformers, name)
    config = _shrink(kind.config_class(**changes))
    with torch.device("meta"):
        if sum(each.numel() for each in kind(config).parameters()) > 10**7:
            raise MemoryError("its config did not become tiny")
    model = kind(config).train()
    with torch.no_grad():  # or a bias of zeros would hide its loss
        for path, each in (*model.named_parameters(), *model.named_buffers()):
            if path.endswith("bias") and each.numel() == CLASSES:
                each.normal_()
    return model


def batch_for(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(4, CLASSES - 1, (2, 8), generator=generator)
    labels = ids.roll(3, 1).masked_fill(torch.rand(2, 8, generator=generator) < 0.3, -100)
    batch = {"input_ids": ids, "labels": labels, "attention_mask": torch.ones_like(ids)}
    if model.config.model_type == "whisper" and model.config.is_encoder_decoder:
        shape = 2, model.config.num_mel_bins, 2 * model.config.max_source_positions
        batch = {"input_features": torch.randn(shape, generator=generator), "labels": labels}
    if "use_cache" in inspect.signature(model.forward).parameters:
        return {name: each.to(model.device) for name, each in batch.items()} | {"use_cache": False}
    return {name: each.to(model.device) for name, each in batch.items()}

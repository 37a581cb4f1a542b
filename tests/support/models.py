"""Tiny transformers models with random weights."""

import torch

CLASSES = 51
SIZES = {
    "vocab_size": CLASSES,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 30,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = {"intermediate_size": 32, "num_key_value_heads": 2}
HYBRID = {"mamba_n_heads": 2, "mamba_d_state": 4, "attn_layer_indices": [0]}
MODELS = {
    "llama": {**DECODER, "tie_word_embeddings": False},
    "gemma2": {**DECODER, "head_dim": 8, "final_logit_softcapping": 2.0},  # tied, scaled, capped
    "cohere": {**DECODER, "logit_scale": 0.25},
    "granite": {**DECODER, "logits_scaling": 4.0},
    "phi": DECODER,  # a bias
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "mixtral": {**DECODER, "num_local_experts": 2, "output_router_logits": True},  # adds a loss
}


def tiny(kind, **changes):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def inputs():
    ids = torch.randint(3, CLASSES, (2, 7))
    ids[0, 1] = SIZES["pad_token_id"]
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(2, 7) < 0.3, -100)}

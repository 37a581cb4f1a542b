"""Tiny transformers models with random weights, and their inputs, on the run's device."""

import copy

import torch
from torch.distributed.tensor import DTensor

import oracle
import watching
from backends import DEVICE, EMULATED
from shardloss.integrations.transformers import use_fused_head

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


def runnable(kinds):
    """On a GPU, Mixtral counts its experts' tokens by an integer `histc`. The emulator has none."""
    return [kind for kind in kinds if not (EMULATED and kind == "mixtral")]


def tiny(kind, device=DEVICE, **changes):
    """The weights are drawn on the host, so every rank gets the same."""
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | changes)
    # With these experts and an attention mask, as under TRL, the emulator runs Mixtral too.
    experts = {} if runnable([kind]) else {"experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **experts).train()
    return model if model.device.type == "meta" else model.to(device)


def inputs():
    ids = torch.randint(3, CLASSES, (2, 7))
    ids[0, 1] = SIZES["pad_token_id"]
    labels = ids.masked_fill(torch.rand(2, 7) < 0.3, -100)
    return {"input_ids": ids.to(DEVICE), "labels": labels.to(DEVICE)}


def switch(model, group=None, **options):
    use_fused_head(model, group, chunk_size=watching.CHUNK, **options)
    return model


def twins(kind="llama", **changes):
    """A model to switch, and the stock one."""
    stock = tiny(kind, **changes)
    return copy.deepcopy(stock), stock


def alike(change, *models):
    """Makes the same change to each model, with the same random numbers."""
    changed = []
    for model in models:
        torch.manual_seed(1)
        changed.append(change(model))
    return changed


def lora(model, **options):
    import peft

    defaults = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **defaults | options))


def fused(ranks=1, classes=CLASSES):
    return watching.fused(classes, ranks)


def check_gradients(model, stock, scale=1):
    """`scale` is about the count of tokens, for a loss that is their sum."""
    theirs = dict(stock.named_parameters())
    assert [name for name, _ in model.named_parameters()] == list(theirs)
    assert any(each.grad is not None for each in theirs.values())
    for name, parameter in model.named_parameters():
        grads = [each.grad for each in (parameter, theirs[name])]
        grads = [each if each is None else oracle.whole(each) for each in grads]
        torch.testing.assert_close(*grads, rtol=1e-4, atol=2e-6 * scale, msg=f"{name}: {{}}".format)
        if isinstance(parameter.grad, DTensor):
            assert parameter.grad.placements == parameter.placements


def check_same_step(model, stock, watch, steps=1, **arguments):
    """Stock transformers computes its loss in float32 at best, so both sides carry that error."""

    def run(each):
        each.zero_grad()
        for _ in range(steps):
            loss = each(**arguments).loss
            loss.backward()
        return loss

    arguments = arguments or inputs()
    with watch:
        loss = run(model)
    assert type(loss) is torch.Tensor and oracle.error(loss, run(stock)) < 2e-6
    check_gradients(model, stock)

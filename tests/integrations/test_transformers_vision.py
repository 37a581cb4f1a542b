"""Vision-language models, with an image in the batch."""

import copy

import pytest
import torch

from models import DECODER, SIZES, check_same_step, fused, inputs, switch

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.trainers

IMAGE = 50  # the id that stands for each of an image's four tokens
TEXT = SIZES | DECODER | {"head_dim": 8}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
TOWER |= {"image_size": 8, "patch_size": 4}
QWEN_TEXT = TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]}}
QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
QWEN_TOWER |= {"patch_size": 2, "out_hidden_size": 16}
CONFIGS = {
    "llava": {"text_config": TEXT, "vision_config": TOWER, "image_token_index": IMAGE},
    "gemma3": {
        "text_config": TEXT,
        "vision_config": TOWER,
        "image_token_index": IMAGE,
        "mm_tokens_per_image": 4,
    },
    "paligemma": {
        "text_config": TEXT,
        "vision_config": TOWER,
        "image_token_index": IMAGE,
        "projection_dim": 16,
    },
    "qwen2_5_vl": {"text_config": QWEN_TEXT, "vision_config": QWEN_TOWER, "image_token_id": IMAGE},
    "qwen3_vl": {
        "text_config": QWEN_TEXT,
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        "image_token_id": IMAGE,
    },
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_step_with_images(kind):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(CONFIGS[kind]))
    stock = transformers.AutoModelForImageTextToText.from_config(config).train()
    batch = inputs()
    batch["input_ids"] = batch["input_ids"].clamp(max=IMAGE - 1)
    batch["input_ids"][:, :4], batch["labels"][:, :4], batch["labels"][:, 5] = IMAGE, -100, 7
    kinds = (batch["input_ids"] == IMAGE).long()
    if kind.startswith("qwen"):
        batch |= {"pixel_values": torch.randn(32, 24), "mm_token_type_ids": kinds}
        batch["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 2)
    else:
        batch["pixel_values"] = torch.randn(2, 3, 8, 8)
        batch |= {} if kind == "llava" else {"token_type_ids": kinds}
    check_same_step(switch(copy.deepcopy(stock)), stock, fused(), **batch)

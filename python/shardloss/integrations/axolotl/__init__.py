"""axolotl: a plugin that fuses the trained model's head. axolotl imports it by name."""

from typing import Any, Literal

import torch
from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel, ConfigDict

from shardloss.integrations.transformers import FusedHeadCallback

__all__ = ["ShardlossPlugin"]


class PluginOptions(BaseModel):
    """Those of `use_fused_head`. YAML reads `1e-4` as a string, which these types convert."""

    model_config = ConfigDict(extra="forbid")

    data_parallel: Literal["mean"] | None = None
    logits_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    chunk_size: int | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    skip_ignored: bool = True
    eval_logits: bool = True
    fp8_backward: bool = False


class ShardlossArgs(BaseModel):
    shardloss: PluginOptions | None = None


class ShardlossPlugin(BasePlugin):
    """List it under `plugins`, and give any options under the key `shardloss`."""

    def get_input_args(self) -> str:
        return f"{__name__}.ShardlossArgs"

    def add_callbacks_pre_trainer(self, cfg: Any, model: object) -> list[Any]:
        options = dict(cfg.shardloss or {})
        if name := options.get("logits_dtype"):
            options["logits_dtype"] = getattr(torch, name)
        return [FusedHeadCallback(**options)]

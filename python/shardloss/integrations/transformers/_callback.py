"""Imported on demand, since it derives from a class of transformers."""

import inspect
from typing import Any

from torch import nn
from transformers import TrainerCallback

from shardloss.integrations.transformers import use_fused_head


class FusedHeadCallback(TrainerCallback):
    """Calls `use_fused_head(model, **options)`, for a trainer that builds its model itself."""

    model: nn.Module | None = None

    def __init__(self, **options: Any) -> None:
        inspect.signature(use_fused_head).bind(None, **options)  # before a large model loads
        self.options = options

    def on_init_end(self, *states: object, model: nn.Module, **others: object) -> None:
        if model is not self.model:
            use_fused_head(model, **self.options)
            self.model = model

    # `add_callback` comes after the first event, and `model_init` makes a new model for each run.
    on_train_begin = on_init_end

"""The names that stored models have for the transformers adapter's classes, where those are gone.

Pickles of formats 1 and 2 import this module by its name.
"""

import warnings
from typing import Any

from torch import Tensor, nn

from shardloss.integrations._transformers.loss import CausalLMLoss
from shardloss.integrations._transformers.modules import ShardedEmbedding, ShardedHead, _new_mixed

__all__ = ["FusedHead", "LossOfFormat1", "ShardedEmbedding", "ShardedHead", "_new_mixed"]

FusedHead = ShardedHead


class LossOfFormat1(CausalLMLoss):
    """It names the model's head, and the model has lost its fused `forward`."""

    head: nn.Module | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.head is not None and self.head.training:
            self.head = None
            warnings.warn(
                "shardloss: this pickle did not keep the fused head, so the model builds whole "
                "logits. Call use_fused_head(model) again",
                stacklevel=2,
            )
        return super().__call__(*args, **kwargs)

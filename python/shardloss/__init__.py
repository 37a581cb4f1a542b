"""Fused cross-entropy for logits that are sharded by vocabulary."""

import sys

from shardloss._api import functional as _functional
from shardloss._api import module as _module
from shardloss._api.functional import (
    cross_entropy,
    distillation_loss,
    linear_cross_entropy,
    linear_distillation_loss,
    linear_token_loss,
    linear_token_stats,
    linear_top_logprobs,
    token_stats,
    top_logprobs,
)
from shardloss._api.layers import embedding, linear
from shardloss._api.module import CrossEntropyLoss, LinearCrossEntropyLoss
from shardloss._buffer.results import Distillation, TokenStats, TopLogprobs
from shardloss._dispatch import context as _context
from shardloss._dispatch.context import loss_parallel

# Pickles name these modules, and `torch.load` knows a permitted class by that name alone.
for _name in ("_functional", "_api.distillation", "_api.top"):
    sys.modules[f"shardloss.{_name}"] = _functional
sys.modules["shardloss._module"] = _module
sys.modules["shardloss._context"] = _context
TokenStats.__module__ = "shardloss._functional"
CrossEntropyLoss.__module__ = "shardloss._module"
Distillation.__module__ = TopLogprobs.__module__ = LinearCrossEntropyLoss.__module__ = "shardloss"

__version__ = "0.3.0"

__all__ = [
    "CrossEntropyLoss",
    "Distillation",
    "LinearCrossEntropyLoss",
    "TokenStats",
    "TopLogprobs",
    "cross_entropy",
    "distillation_loss",
    "embedding",
    "linear",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_token_loss",
    "linear_token_stats",
    "linear_top_logprobs",
    "loss_parallel",
    "token_stats",
    "top_logprobs",
]

"""Fused cross-entropy for logits that are sharded by vocabulary."""

from shardloss._context import loss_parallel
from shardloss._functional import (
    TokenStats,
    cross_entropy,
    linear_cross_entropy,
    linear_token_stats,
    token_stats,
)
from shardloss._module import CrossEntropyLoss

__version__ = "0.1.0"

__all__ = [
    "CrossEntropyLoss",
    "TokenStats",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_token_stats",
    "loss_parallel",
    "token_stats",
]

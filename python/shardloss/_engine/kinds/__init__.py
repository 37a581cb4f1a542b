"""What each kind of call does with rows of logits, around its all-reduce."""

from shardloss._engine.kinds.cross_entropy import CrossEntropy
from shardloss._engine.kinds.distillation import Distillation
from shardloss._engine.kinds.support import IdsOverSupport, OverSupport
from shardloss._engine.kinds.token_stats import SeveralIds, TokenStats
from shardloss._engine.kinds.top_k import TopK

KINDS = {
    "cross_entropy": CrossEntropy(),
    "token_stats": TokenStats(),
    "several_ids": SeveralIds(),
    "support": OverSupport(),
    "ids_over_support": IdsOverSupport(),
    "top_k": TopK(),
    "distillation": Distillation(),
}

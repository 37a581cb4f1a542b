"""Two losses for torchtitan's config, and a twin of its `compute_logprobs`."""

from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

__all__ = ["CrossEntropyLoss", "FusedHeadLoss", "compute_logprobs"]


def __getattr__(name: str) -> Any:
    # The classes derive from torchtitan's, so they exist only once they are asked for.
    if name == "CrossEntropyLoss":
        from shardloss.integrations.torchtitan._loss import CrossEntropyLoss

        return CrossEntropyLoss
    if name == "FusedHeadLoss":
        from shardloss.integrations.torchtitan._head import FusedHeadLoss

        return FusedHeadLoss
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def compute_logprobs(
    logits: Tensor,
    labels: Tensor,
    *,
    vocab_parallel_group: ProcessGroup | None,
    return_entropy: bool = False,
    global_vocab_size: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Per-token log-probabilities, and on request the entropy, in one pass and one all-reduce.

    As in torchtitan, the entropy is a metric without a gradient. Unlike there, it is 0 where the
    label is ignored.
    """
    from shardloss.integrations.torchtitan import _loss

    return _loss.logprobs(logits, labels, vocab_parallel_group, return_entropy, global_vocab_size)

"""A drop-in for Megatron-Core's `vocab_parallel_cross_entropy`."""

from torch import Tensor
from torch.distributed import ProcessGroup

import shardloss

__all__ = ["vocab_parallel_cross_entropy"]


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    tp_group: ProcessGroup | None = None,
) -> Tensor:
    """From `[sequence, batch, vocabulary / tp]` logits to `[sequence, batch]` float32 losses.

    `label_smoothing` is Megatron's: the target keeps `1 - label_smoothing`, and the other classes
    of the whole vocabulary share the rest. `tp_group` defaults to Megatron's tensor-parallel
    group. A target of -100 has loss 0.
    """
    if not 0 <= label_smoothing < 1:
        raise ValueError(f"label_smoothing must be at least 0 and below 1, got {label_smoothing}")
    if tp_group is None:
        from megatron.core.parallel_state import get_tensor_model_parallel_group

        tp_group = get_tensor_model_parallel_group()

    def loss(share: float) -> Tensor:
        return shardloss.cross_entropy(
            vocab_parallel_logits, target, group=tp_group, reduction="none", label_smoothing=share
        )

    if not label_smoothing:
        return loss(0.0)
    # PyTorch's smoothing also goes to the target, so its equivalent is larger, and may pass 1.
    classes = vocab_parallel_logits.shape[-1] * tp_group.size()
    share = label_smoothing * classes / max(classes - 1, 1)
    return loss(share) if share <= 1 else loss(0.0).lerp(loss(1.0), share)

"""Megatron-Core: the fused loss or the fused head for a model, and a drop-in for its function."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn
from torch.distributed import ProcessGroup

import shardloss
from shardloss.integrations._operands import check_options
from shardloss.integrations._patch import Patch
from shardloss.integrations._status import Status
from shardloss.integrations.megatron._switch import (
    Switch,
    check_head,
    in_batch_invariant_mode,
    language_models,
)

__all__ = ["use_fused_head", "use_fused_loss", "vocab_parallel_cross_entropy"]

_STATUS = Status("the fused vocab_parallel_cross_entropy")


def _check_release() -> None:
    Patch().replace("megatron.core.models.gpt:GPTModel", "compute_language_model_loss", Switch.loss)


def _switched(model: nn.Module) -> Switch:
    return vars(model).get("_shardloss") or Switch(model)


def use_fused_loss(model: nn.Module | Sequence[nn.Module]) -> None:
    """Has a model compute its per-token losses from its sharded logits with the fused kernels.

    `model` may be wrapped, or a list of pipeline chunks. `cross_entropy_loss_fusion` no longer
    matters. A negative label has loss 0, and the gradient may overwrite the logits.

    Raises:
        ValueError: naming what it cannot serve. Nothing is changed.
    """
    for part in language_models("use_fused_loss", model):
        _switched(part)


def use_fused_head(
    model: nn.Module | Sequence[nn.Module], *, chunk_size: int | None = None
) -> None:
    """As `use_fused_loss`, and a `GPTModel` or `HybridModel` with labels builds no logits.

    Without labels it returns its logits as before. `chunk_size` is `linear_cross_entropy`'s.
    """
    check_options(chunk_size=chunk_size)
    models = language_models("use_fused_head", model)
    for part in models:
        check_head(part)
    for switch in map(_switched, models):
        switch.has_head = True
        switch.chunk_size = chunk_size
        switch.status.name = f"the fused head of {type(switch.model).__name__}"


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
    if isinstance(label_smoothing, ProcessGroup):
        raise TypeError(
            "label_smoothing got a process group, as when a model calls this in place of its own "
            "bound loss. Call use_fused_loss(model) instead"
        )
    if not 0 <= label_smoothing < 1:
        raise ValueError(f"label_smoothing must be at least 0 and below 1, got {label_smoothing}")
    if tp_group is None:
        from megatron.core.parallel_state import get_tensor_model_parallel_group

        tp_group = get_tensor_model_parallel_group()

    _STATUS.ran()
    loss = partial(
        shardloss.cross_entropy, vocab_parallel_logits, target, group=tp_group, reduction="none"
    )
    if not label_smoothing:
        return loss(invariant=in_batch_invariant_mode())
    # PyTorch's smoothing also goes to the target, so its equivalent is larger, and may pass 1.
    classes = vocab_parallel_logits.shape[-1] * tp_group.size()
    share = label_smoothing * classes / max(classes - 1, 1)
    if share <= 1:
        return loss(label_smoothing=share)
    return loss().lerp(loss(label_smoothing=1.0), share)

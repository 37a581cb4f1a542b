"""Moves labels, and what comes with them, to the positions that predict them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def target_for(
    tokens: Tensor, labels: Tensor | None, shift_labels: Tensor | None, ignore_index: int
) -> Tensor:
    """Position `t` of the logits or hidden states `tokens` gets the one or more ids of `t + 1`."""
    given = labels if shift_labels is None else shift_labels
    if given is None:
        raise ValueError("the loss needs labels or shift_labels, got neither")
    several = given.dim() > 2 and given.shape[:-1] == tokens.shape[:-1]
    target = given.to(tokens.device)
    if shift_labels is None:
        target = F.pad(target, (0, 0) * several + (-1, 1), value=ignore_index)
    if not several and target.numel() == tokens.shape[:-1].numel():
        return target.reshape(tokens.shape[:-1])
    return target


def check_support(labels: Tensor, support: Any, offsets: Any) -> None:
    """Only the shapes, which shifting relies on."""
    if not all(isinstance(each, Tensor) for each in (support, offsets) if each is not None):
        raise TypeError("support and support_offsets must be tensors")
    if support is None:
        return
    labels = labels[..., 0] if labels.dim() > 2 else labels  # several ids share a token's set
    if offsets is None and support.shape[:-1] != labels.shape:
        raise ValueError(
            f"support must have the labels' shape {tuple(labels.shape)} and one more dimension for "
            f"the ids, got {tuple(support.shape)}. Flat ids need support_offsets"
        )
    if offsets is not None and (support.dim(), offsets.shape) != (1, (labels.numel() + 1,)):
        raise ValueError(
            f"with support_offsets, support must be flat and the offsets one more than the "
            f"{labels.numel()} labels, got shapes {tuple(support.shape)} and {tuple(offsets.shape)}"
        )


def shifted_support(
    ids: Tensor, offsets: Tensor | None, target: Tensor, ignore_index: int
) -> tuple[Tensor, Tensor | None]:
    """The target is longer than the caller's labels if PEFT has put a learned prompt in front."""
    target = target[..., 0] if target.dim() > 2 else target
    if offsets is None:
        missing = target.shape[-1] - ids.shape[-2]
        return F.pad(ids, (0, 0, missing - 1, 1), value=ignore_index), None
    starts = offsets[:-1].view(len(target), -1)
    prompt = starts[:, :1].expand(-1, target.shape[-1] - starts.shape[-1])
    offsets = torch.cat([torch.cat([prompt, starts], 1).flatten(), offsets[-1:], offsets[-1:]])
    # A sequence's first set moves to the ignored end of the sequence before. The very first has
    # no such place, so it becomes padding of the next, and the kernels still hear of a bad end.
    first, dropped, following = offsets[:1], offsets[1:2], offsets[2:]
    first = first.where((dropped >= 0) & (dropped <= following[0]), -1)
    ids = ids.masked_fill(torch.arange(len(ids), device=ids.device) < dropped, ignore_index)
    return ids, torch.cat([first, following])

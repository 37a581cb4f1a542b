"""Tells the fused head which tokens belong to responses. verl's RL losses read no others.

verl pads, packs and splits its labels in many ways. So a second set of ids, which marks the
responses, goes through the same code.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_MARK = -1  # padding is never negative
# The labels that the current step's head should get, and their marks.
expected_labels: ContextVar[list[Tensor]] = ContextVar("expected")


def wanted(labels: Tensor) -> Tensor | None:
    """Of flat `labels`, if they are the ones that were marked."""
    known = [each.flatten() for each in expected_labels.get([])]
    return known[1] == _MARK if known and torch.equal(known[0], labels) else None


def marked(batch: Any) -> Any:
    """Like the batch's nested `input_ids`. None if the batch has no responses, as in SFT."""
    if not {"prompts", "responses"} <= set(batch.keys()):
        return None
    ids, prompts = batch["input_ids"], batch["prompts"]
    if prompts.is_nested:
        lengths = prompts.offsets().diff()
    else:
        lengths = batch["attention_mask"][:, : prompts.shape[1]].sum(1)
    offsets, count = ids.offsets(), len(ids.values())
    starts = (offsets[:-1] + lengths).repeat_interleave(offsets.diff(), output_size=count)
    marks = (torch.arange(count, device=starts.device) >= starts) * _MARK
    return torch.nested.nested_tensor_from_jagged(marks, offsets)

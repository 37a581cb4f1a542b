"""Tells the fused head which tokens belong to responses. verl's RL losses read no others.

verl pads, packs and splits its labels in many ways. So a second set of ids, which marks the
responses, goes through the same code.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from shardloss.integrations._patch import Patch

_MARK = -1  # padding is never negative
# The labels that the current step's head should get, and their marks.
_expected: list[Tensor] = []


def wanted(labels: Tensor) -> Tensor | None:
    """Return which of the flat `labels` are responses', if these labels were marked."""
    if _expected and torch.equal(_expected[0].flatten(), labels):
        return _expected[1].flatten() == _MARK
    return None


def _marked(batch: Any) -> Any:
    """Return marks in the shape of the nested `input_ids`, or None for a batch as SFT has it."""
    if not {"prompts", "responses"} <= set(batch.keys()):
        return None
    prompts = batch["prompts"]
    if prompts.is_nested:
        lengths = prompts.offsets().diff()
    else:
        lengths = batch["attention_mask"][:, : prompts.shape[1]].sum(1)
    offsets = batch["input_ids"].offsets()
    count = len(batch["input_ids"].values())
    starts = (offsets[:-1] + lengths).repeat_interleave(offsets.diff(), output_size=count)
    marks = (torch.arange(count, device=starts.device) >= starts) * _MARK
    return torch.nested.nested_tensor_from_jagged(marks, offsets)


def noting(engine: Any, is_megatron: bool) -> Patch:
    """Return the patch for one step of the engine, by which the head learns its responses.

    verl 0.9's `forward_step` calls `self.prepare_model_inputs(...)` before the model. Megatron's
    fused forward then packs the labels by `preprocess_thd_engine(labels, need_roll=True, ...)`.
    """
    marks = None
    expected: list[Tensor] = []

    def preparing(call: Any) -> Any:
        nonlocal marks
        prepared = call()
        batch = [*call.args, *call.keywords.values()][-1]
        if is_megatron:
            marks = _marked(batch) if engine.engine_config.use_fused_kernels else None
        elif "shift_labels" in prepared[0] and (marks := _marked(batch)) is not None:
            batch = batch.exclude("multi_modal_inputs").set("input_ids", marks)
            expected[:] = prepared[0]["shift_labels"], prepare(batch)[0]["shift_labels"]
        return prepared

    def packing(call: Any, need_roll: bool) -> Any:
        packed = call()
        if need_roll and marks is not None:  # only the labels are rolled
            expected[:] = packed[0], call.func(marks, *call.args[1:], **call.keywords)[0]
        return packed

    prepare = engine.prepare_model_inputs
    patch = Patch().set(__name__, "_expected", expected)
    forward = sys.modules.get("verl.models.mcore.model_forward_fused")
    if is_megatron and hasattr(forward, "preprocess_thd_engine"):
        patch.replace(forward, "preprocess_thd_engine", packing)
    return patch.replace(engine, "prepare_model_inputs", preparing)

"""Tells the fused head which tokens belong to responses. verl's RL losses read no others.

verl pads, packs and splits its labels in many ways. So a second set of ids, which marks the
responses, goes through the same code.
"""

import functools
import importlib
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from shardloss.integrations._overriding import overridden

_MARK = -1  # padding is never negative
_MEGATRON_FORWARD = "verl.models.mcore.model_forward_fused"
# The labels that the current step's head should get, and their marks.
_expected: ContextVar[list[Tensor]] = ContextVar("expected")


def wanted(labels: Tensor) -> Tensor | None:
    """Of flat `labels`, if they are the ones that were marked."""
    known = [each.flatten() for each in _expected.get([])]
    return known[1] == _MARK if known and torch.equal(known[0], labels) else None


def _marked(batch: Any) -> Any:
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


def with_responses(forward_step: Any, is_megatron: bool) -> Any:
    """For an engine's method, which calls `prepare_model_inputs` before the model."""

    @functools.wraps(forward_step)
    def step(engine: Any, *args: Any, **kwargs: Any) -> Any:
        prepare, marks, expected = engine.prepare_model_inputs, None, list[Tensor]()

        def noting(*args: Any, **kwargs: Any) -> Any:
            nonlocal marks
            (batch,) = *args, *kwargs.values()
            prepared = prepare(batch)
            if is_megatron:
                marks = _marked(batch) if engine.engine_config.use_fused_kernels else None
            elif "shift_labels" in prepared[0] and (marks := _marked(batch)) is not None:
                marked, _ = prepare(batch.exclude("multi_modal_inputs").set("input_ids", marks))
                expected[:] = prepared[0]["shift_labels"], marked["shift_labels"]
            return prepared

        def packing(pack: Any, ids: Any, **options: Any) -> Any:
            packed = pack(ids, **options)
            if options.get("need_roll") and marks is not None:  # only the labels are rolled
                expected[:] = packed[0], pack(marks, **options)[0]
            return packed

        changes = [(engine, "prepare_model_inputs", noting)]
        forward: Any = importlib.import_module(_MEGATRON_FORWARD) if is_megatron else None
        if hasattr(forward, "preprocess_thd_engine"):
            pack = functools.partial(packing, forward.preprocess_thd_engine)
            changes.append((forward, "preprocess_thd_engine", pack))
        token = _expected.set(expected)
        try:
            with overridden(changes):
                return forward_step(engine, *args, **kwargs)
        finally:
            _expected.reset(token)

    vars(step)["skips_prompts"] = True
    return step

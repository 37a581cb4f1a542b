"""The keywords of the public losses. Each is declared once, in its group.

Their defaults are those of `Options`, but that a loss is a mean, and a tensor or a group is None.
"""

import inspect
from collections.abc import Mapping
from typing import Any, TypedDict, TypeVar, get_args

import torch
from torch import Tensor

from shardloss._buffer.options import Options
from shardloss._dtensor.plain import Group

Public = TypeVar("Public")
_DEFAULTS = Options._field_defaults | {"reduction": "mean"}


class _OfVocabulary(TypedDict, total=False):
    group: Group
    vocab_size: int | None
    vocab_start: int | None
    valid_vocab_size: int | None
    logit_scale: float
    softcap: float | None


class _OfLoss(_OfVocabulary, total=False):
    weight: Tensor | None
    ignore_index: int | None
    reduction: str
    label_smoothing: float
    z_loss: float


class _OfStats(_OfVocabulary, total=False):
    ignore_index: int | None
    temperature: float | Tensor
    entropy: bool
    argmax: bool
    support: Tensor | None
    support_offsets: Tensor | None


class _OfDivergence(_OfVocabulary, total=False):
    ignore_index: int | None
    reduction: str
    beta: float | None
    divergence: str | None
    temperature: float
    soft_weight: float
    hard_weight: float
    teacher_vocab_size: int | None
    teacher_logit_scale: float
    teacher_softcap: float | None


class _OfLogits(TypedDict, total=False):
    inplace_backward: bool
    invariant: bool


class _OfHead(TypedDict, total=False):
    chunk_size: int | None
    data_parallel: str | None
    logits_dtype: torch.dtype | None


class _OfTrainedHead(_OfHead, total=False):
    reduce_input_grad: bool
    skip_ignored: bool


class LossKeywords(_OfLoss, _OfLogits): ...


class LinearLossKeywords(_OfLoss, _OfTrainedHead, total=False):
    fp8_backward: bool


class StatsKeywords(_OfStats, _OfLogits): ...


class LinearStatsKeywords(_OfStats, _OfTrainedHead): ...


class DistillationKeywords(_OfDivergence, total=False):
    inplace_backward: bool


class LinearDistillationKeywords(_OfDivergence, _OfTrainedHead): ...


class TopKeywords(_OfVocabulary, total=False):
    temperature: float | Tensor


class LinearTopKeywords(TopKeywords, _OfHead): ...


def spelled_out(function: Public) -> Public:
    """List the function's `**keywords` in its signature, with their defaults.

    It adds no wrapper, whose one code object would share Dynamo's limit of recompilations.
    """
    signature = inspect.signature(function)  # type: ignore[arg-type]
    *named, rest = signature.parameters.values()
    types = get_args(rest.annotation)[0].__annotations__
    defaults = {name: _DEFAULTS.get(name) for name in types}
    for name, default in defaults.items():
        named.append(
            rest.replace(name=name, kind=rest.KEYWORD_ONLY, default=default, annotation=types[name])
        )
    vars(function).update(__signature__=signature.replace(parameters=named), defaults=defaults)
    return function


def checked(function: Any, keywords: Mapping[str, object]) -> dict[str, Any]:
    """Return the keywords for `Options`. One that the function lacks is refused, as in Python."""
    defaults = function.defaults
    for name in keywords:
        if name not in defaults:
            raise TypeError(
                f"{function.__qualname__}() got an unexpected keyword argument {name!r}"
            )
    return {"reduction": defaults.get("reduction", "none"), **keywords}

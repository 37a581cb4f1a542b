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

Function = TypeVar("Function")
_DEFAULTS = Options._field_defaults | {"reduction": "mean"}


class _Vocabulary(TypedDict, total=False):
    group: Group
    vocab_size: int | None
    vocab_start: int | None
    valid_vocab_size: int | None
    logit_scale: float
    softcap: float | None


class _Loss(_Vocabulary, total=False):
    weight: Tensor | None
    ignore_index: int | None
    reduction: str
    label_smoothing: float
    z_loss: float


class _Stats(_Vocabulary, total=False):
    ignore_index: int | None
    temperature: float | Tensor
    entropy: bool
    argmax: bool
    support: Tensor | None
    support_offsets: Tensor | None


class _Divergence(_Vocabulary, total=False):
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


class _Logits(TypedDict, total=False):
    inplace_backward: bool
    invariant: bool


class _Head(TypedDict, total=False):
    chunk_size: int | None
    data_parallel: str | None
    logits_dtype: torch.dtype | None


class _TrainedHead(_Head, total=False):
    reduce_input_grad: bool
    skip_ignored: bool


class LossKeywords(_Loss, _Logits): ...


class LinearLossKeywords(_Loss, _TrainedHead, total=False):
    fp8_backward: bool


class StatsKeywords(_Stats, _Logits): ...


class LinearStatsKeywords(_Stats, _TrainedHead): ...


class DistillationKeywords(_Divergence, total=False):
    inplace_backward: bool


class LinearDistillationKeywords(_Divergence, _TrainedHead): ...


class TopKeywords(_Vocabulary, total=False):
    temperature: float | Tensor


class LinearTopKeywords(TopKeywords, _Head): ...


def spelled_out(function: Function) -> Function:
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

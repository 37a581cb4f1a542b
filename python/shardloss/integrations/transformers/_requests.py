"""Runs a switched model for other results than its loss: per token, or beside a teacher."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import shardloss
from shardloss.integrations._deferred import Unsupported
from shardloss.integrations._operands import map_tensors, matmul_dtype, moved, plain
from shardloss.integrations.transformers._head import is_fsdp_unit
from shardloss.integrations.transformers._loss import Loss, LossArguments
from shardloss.integrations.transformers._postponed import uncast

Scorer = Callable[[LossArguments], Any]
_MOST_PADDING = 1024  # classes; a larger difference is more likely another tokenizer's


def switched(model: nn.Module) -> Any:
    """Return the `FusedForward` of `model` or of the model that it wraps, or None."""
    found = (vars(module).get("_shardloss_forward") for module in model.modules())
    return next(filter(None, found), None)


def _in_shape_of(labels: Tensor, batch: LossArguments) -> LossArguments:
    """Undo a model's flattening of its tokens, and any cut of its last position."""
    target = batch.target.flatten()
    for cut in (0, 1):
        kept = labels[..., cut:].to(target.device)
        if batch.logits.shape[:-1].numel() == len(target) and torch.equal(kept.flatten(), target):
            # A position that was cut gets its neighbour's logits, and is ignored.
            positions = torch.arange(labels.shape[-1]).clamp(max=kept.shape[-1] - 1)
            return batch._replace(
                logits=batch.logits.reshape(*kept.shape, -1)[..., positions, :],
                target=F.pad(kept, (0, cut), value=batch.ignore_index),
                was_shifted=not cut,
            )
    raise Unsupported("its loss picks among the labels, so results per token have no place")


class RequestedLoss(Loss):
    """Takes the place of a model's loss, keeps `function`'s results, and returns a dummy loss.

    It travels through a model's wrappers as one opaque argument, so that none casts its tensors.
    FSDP would copy a dataclass.
    """

    labels: Tensor  # as the model gets them
    results: Any = None

    def __init__(self, function: Scorer) -> None:
        self.function = function

    def of(self, batch: LossArguments, reduction: str = "mean", **_: Any) -> Tensor:
        if self.results is not None:
            raise Unsupported("it computes two losses from its head")
        is_in_shape = batch.target.shape == self.labels.shape
        self.results = self.function(batch if is_in_shape else _in_shape_of(self.labels, batch))
        shape = batch.target.shape if reduction == "none" else ()
        return torch.zeros(shape, device=batch.logits.device)


def results_of(model: nn.Module, function: Scorer, labels: Tensor, inputs: dict[str, Any]) -> Any:
    """Run a switched model, inside its wrappers, with `function` in place of its loss."""
    name = type(model).__name__
    if not (forward := switched(model)):
        raise ValueError(f"{name} has no fused head. Call use_fused_head(model) first")
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a tensor, got {type(labels).__name__}")
    request = RequestedLoss(function)
    returned = model(**inputs, labels=labels, shardloss_request=request)
    if request.results is None:
        raise RuntimeError(
            f"the call did not reach the fused head: another forward has replaced that of {name}"
        )
    results = uncast(returned, request.results)
    if hasattr(forward.model, "hf_device_map"):
        results = moved(results, labels.device)
    if results[0].dim() and results[0].shape[-1] > labels.shape[-1]:  # PEFT's learned prompt
        return map_tensors(lambda result: result[..., -labels.shape[-1] :], results)
    return results


def shifted_support(
    ids: Tensor, offsets: Tensor | None, labels: Tensor, batch: LossArguments
) -> tuple[Tensor, Tensor | None]:
    """Move each label's kept set to the position that predicts the label."""
    tokens = labels.shape[:2]
    prompt = batch.target.shape[1] - tokens[1]  # PEFT may have put a learned one in front
    if offsets is None and ids.shape[:-1] == tokens:
        return F.pad(ids, (0, 0, prompt - 1, 1), value=batch.ignore_index), None
    if offsets is None or (ids.dim(), offsets.shape) != (1, (tokens.numel() + 1,)):
        raise ValueError(
            f"support must have the labels' shape {tuple(tokens)} and one more dimension for the "
            f"ids, got {tuple(ids.shape)}. Or it must be flat, with one offset more than labels"
        )
    starts = offsets[:-1].view(tokens)
    starts = torch.cat([starts[:, :1].expand(-1, prompt), starts], 1)
    offsets = torch.cat([starts.flatten(), offsets[-1:], offsets[-1:]])
    # A sequence's first set moves to the ignored end of the sequence before. The very first has
    # no such place, so it becomes padding of the next, and the kernels still hear of a bad end.
    first, dropped, following = offsets.tensor_split([1, 2])
    first = first.where((dropped >= 0) & (dropped <= following[0]), -1)
    ids = ids.masked_fill(torch.arange(len(ids), device=ids.device) < dropped, batch.ignore_index)
    return ids, torch.cat([first, following])


def _refuse_logits(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "distillation_loss needs both heads fused, and one model has built whole logits; its "
        "warning says why. Remove the cause, or pass both logits to shardloss.distillation_loss"
    )


def _dense(weight: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    return weight[0] if isinstance(weight, tuple) else weight


def distil(
    student: nn.Module, teacher: nn.Module, labels: Tensor, inputs: dict[str, Any], **options: Any
) -> Any:
    """Run the teacher up to its head, and then the student, with both heads in one loss."""
    kept: dict[str, Any] = {}

    def keep(input: Tensor, weight: Any, **given: Any) -> tuple[Tensor]:
        is_freed = any(map(is_fsdp_unit, teacher.modules())) and not given["data_parallel"]
        operands = map_tensors(
            lambda tensor: tensor.detach().to(matmul_dtype(input), copy=is_freed),
            {
                "teacher_input": input,
                "teacher_weight": weight,
                "teacher_bias": given["linear_bias"],
            },
        )
        kept.update(
            operands, teacher_logit_scale=given["logit_scale"], teacher_softcap=given["softcap"]
        )
        return (input.new_zeros(()),)

    def loss(input: Tensor, weight: Any, **given: Any) -> shardloss.Distillation:
        classes = len(_dense(weight))
        teacher_classes = len(_dense(kept["teacher_weight"]))
        if not isinstance(_dense(weight), DTensor):  # the teacher's shards need the student's
            kept.update(plain(kept))
            if classes != teacher_classes:
                given["teacher_vocab_size"] = teacher_classes
        if (
            0 < abs(classes - teacher_classes) <= _MOST_PADDING
            and given["valid_vocab_size"] is None
        ):
            given["valid_vocab_size"] = min(classes, teacher_classes)
        given |= moved(kept, input.device)
        return shardloss.linear_distillation_loss(input, weight, **given)

    with torch.no_grad():
        results_of(teacher, lambda batch: batch.score(_refuse_logits, keep), labels, inputs)
    return results_of(
        student, lambda batch: batch.score(_refuse_logits, loss, **options), labels, inputs
    )

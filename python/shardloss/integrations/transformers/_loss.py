"""The `loss_function` of a switched model."""

import inspect
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

import shardloss
from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations._operands import map_tensors, moved, plain
from shardloss.integrations._patch import Function
from shardloss.integrations._status import Status

Logits = Tensor | DeferredLogits


class LossArguments(NamedTuple):
    """What a model hands to its `loss_function`, or to PyTorch's cross-entropy."""

    logits: Logits
    target: Tensor
    ignore_index: int
    was_shifted: bool  # by the caller
    items: Tensor | int | None = None  # by which a mean divides
    vocab_size: int | None = None

    def score(self, of_logits: Function, of_head: Function, **options: Any) -> Any:
        """Return what one of the two functions gives. It is plain, since models add to a loss."""
        if options.get("reduction") == "mean" and self.items is not None:
            sums = self.score(of_logits, of_head, **options | {"reduction": "sum"})
            return map_tensors(lambda total: total / moved(self.items, total.device), sums)
        options.update(target=self.target, ignore_index=self.ignore_index)
        logits = self.logits
        if isinstance(logits, DeferredLogits):
            return logits.head.score(of_head, logits.hidden, options | logits.options())
        return plain(of_logits(logits, **options))


class Loss:
    """Turns a model's call of its loss into `LossArguments`, which a subclass's `of` scores."""

    of: Function
    shifts = True  # a masked LM's loss does not
    has_trained = False  # on a fused head or on whole logits, with its options

    def __call__(
        self,
        logits: Logits,
        labels: Tensor | None,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **model_arguments: Any,
    ) -> Any:
        was_shifted = shift_labels is not None or not self.shifts
        target = shift_labels if was_shifted and self.shifts else labels
        if target is None:
            raise ValueError("the loss needs labels or shift_labels, got neither")
        tokens = logits.shape[:-1]
        has_several_ids = target.dim() > 2 and target.shape[:-1] == tokens
        target = target.to(logits.device)
        if not was_shifted:  # position t gets the one or more ids of t + 1
            target = F.pad(target, (0, 0) * has_several_ids + (-1, 1), value=ignore_index)
        if not has_several_ids and target.numel() == tokens.numel():
            target = target.reshape(tokens)
        return self.of(
            LossArguments(logits, target, ignore_index, was_shifted, num_items_in_batch, vocab_size)
        )

    def cross_entropy(
        self, logits: Logits, target: Tensor, ignore_index: int = -100, **options: Any
    ) -> Any:
        """Stand in for `F.cross_entropy`, in a model that calls that itself."""
        legacy = options.pop("size_average", None), options.pop("reduce", None)
        if logits.ndim != 2 or target.is_floating_point() or legacy != (None, None):
            raise Unsupported("its cross-entropy is not one of flat tokens and their class indices")
        return self.of(LossArguments(logits, target, ignore_index, True), **options)


@dataclass(eq=False)
class CausalLMLoss(Loss):
    group: ProcessGroup | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    shifts: bool = True
    fp8_backward: bool = False
    status: Status | None = None  # a switched model reports for its loss

    def of(self, batch: LossArguments, **options: Any) -> Any:
        if self.status is not None:
            self.status.ran()
        if torch.is_grad_enabled():
            self.has_trained = True
        options["label_smoothing"] = options.get("label_smoothing") or self.label_smoothing
        options.setdefault("reduction", "mean")
        if isinstance(batch.logits, DeferredLogits):
            options["fp8_backward"] = self.fp8_backward
        elif not isinstance(batch.logits, DTensor):
            options.update(group=self.group, vocab_size=batch.vocab_size)
        return batch.score(
            shardloss.cross_entropy, shardloss.linear_cross_entropy, z_loss=self.z_loss, **options
        )

    def __deepcopy__(self, memo: object) -> "CausalLMLoss":
        return replace(self)  # groups cannot be copied


def calls_loss_function(model: Any) -> bool:
    """Return whether the model calls its `loss_function`, and not PyTorch's cross-entropy."""
    return "loss_function" in inspect.unwrap(type(model).forward).__code__.co_names


def shifts_labels(loss_function: Function) -> bool | None:
    """Return whether a model's `loss_function` shifts, or None if it is no standard one."""
    from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

    if isinstance(loss_function, Loss):
        return loss_function.shifts
    if loss_function is ForCausalLMLoss or loss_function is ForMaskedLMLoss:
        return loss_function is ForCausalLMLoss
    return None

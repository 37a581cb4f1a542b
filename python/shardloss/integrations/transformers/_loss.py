"""What takes the place of a model's loss: the fused one, or a request for other results."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

import shardloss
from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations._status import Status
from shardloss.integrations.transformers._labels import target_for
from shardloss.integrations.transformers._modules import plain_results


class Batch(NamedTuple):
    """What a model hands to its `loss_function`, or to PyTorch's cross-entropy."""

    logits: Any
    target: Tensor
    ignore_index: int
    was_shifted: bool  # by the caller
    items: Tensor | int | None = None  # by which a sum is to be divided
    vocab_size: int | None = None

    def score(self, of_logits: Any, of_head: Callable[..., Any], **options: Any) -> list[Tensor]:
        """The tensors from one of the two functions. Plain ones, for models add to a loss."""
        logits, options["ignore_index"] = self.logits, self.ignore_index
        if isinstance(logits, DeferredLogits):
            options.update(logits.options())
            return list(logits.head.score(of_head, logits.hidden, self.target, options))
        return plain_results(of_logits(logits, self.target, **options))

    def reduction(self) -> str:
        return "mean" if self.items is None else "sum"

    def divided(self, loss: Tensor) -> Tensor:
        count = self.items.to(loss.device) if isinstance(self.items, Tensor) else self.items
        return loss if count is None else loss / count


Scorer = Callable[[Batch], list[Tensor]]


class Loss:
    """Turns a model's call of its loss into a `Batch`, for `of`."""

    of: Callable[..., Tensor]
    shifts = True  # a masked LM's loss does not
    has_trained = False  # on a fused head or on whole logits, with its options

    def __call__(
        self,
        logits: Any,
        labels: Tensor | None,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **model_arguments: Any,
    ) -> Tensor:
        tokens = logits.hidden if isinstance(logits, DeferredLogits) else logits
        shift_labels = shift_labels if self.shifts else labels
        target = target_for(tokens, labels, shift_labels, ignore_index)
        was_shifted = shift_labels is not None
        return self.of(
            Batch(logits, target, ignore_index, was_shifted, num_items_in_batch, vocab_size)
        )

    def cross_entropy(
        self, logits: Any, target: Tensor, ignore_index: int = -100, **options: Any
    ) -> Tensor:
        """Stand in for `F.cross_entropy`, in a model that calls that itself."""
        legacy = options.pop("size_average", None), options.pop("reduce", None)
        if logits.dim() != 2 or target.is_floating_point() or legacy != (None, None):
            raise Unsupported("its cross-entropy is not one of flat tokens and their class indices")
        return self.of(Batch(logits, target, ignore_index, True), **options)


@dataclass(eq=False)
class CausalLMLoss(Loss):
    group: ProcessGroup | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    shifts: bool = True
    status: Status | None = None  # a switched model reports for its loss

    def of(self, batch: Batch, **options: Any) -> Tensor:
        if self.status is not None:
            self.status.ran()
        if torch.is_grad_enabled():
            self.has_trained = True
        options["label_smoothing"] = options.get("label_smoothing") or self.label_smoothing
        options.setdefault("reduction", batch.reduction())
        if not isinstance(batch.logits, (DeferredLogits, DTensor)):
            options.update(group=self.group, vocab_size=batch.vocab_size)
        (loss,) = batch.score(
            shardloss.cross_entropy, shardloss.linear_cross_entropy, z_loss=self.z_loss, **options
        )
        return batch.divided(loss)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CausalLMLoss":
        return replace(self)  # groups cannot be copied


def _in_shape_of(labels: Tensor, batch: Batch) -> Batch:
    """Undo a model's flattening of its tokens, and any cut of its last position."""
    logits, target = batch.logits, batch.target.flatten()
    is_deferred, labels = isinstance(logits, DeferredLogits), labels.to(target.device)
    tokens = logits.hidden if is_deferred else logits
    for cut in (0, 1):
        kept = labels[..., cut:]
        if tokens.shape[:-1].numel() == len(target) and torch.equal(kept.flatten(), target):
            tokens = F.pad(tokens.reshape(*kept.shape, tokens.shape[-1]), (0, 0, 0, cut))
            return batch._replace(
                logits=logits.of(tokens) if is_deferred else tokens,
                target=F.pad(kept, (0, cut), value=batch.ignore_index),
                was_shifted=not cut,
            )
    raise Unsupported("its loss picks among the labels, so results per token have no place")


class Request(Loss):
    """Keeps `function`'s results, and returns a loss that nobody reads.

    It travels through a model's wrappers as one opaque argument, so that none casts its tensors.
    FSDP would copy a dataclass.
    """

    def __init__(self, function: Scorer) -> None:
        self.function = function
        self.labels: Any = None  # as the model gets them
        self.results: list[Tensor] = []

    def of(self, batch: Batch, **given: Any) -> Tensor:
        if self.results:
            raise Unsupported("it computes two losses from its head")
        shape = batch.target.shape if given.get("reduction") == "none" else ()
        if batch.target.shape != self.labels.shape:
            batch = _in_shape_of(self.labels, batch)
        self.results = self.function(batch)
        return torch.zeros(shape, device=self.results[0].device)


class OnWholeLogits(TorchFunctionMode):
    """Hands a model's own cross-entropy over its vocabulary to `loss`, where it builds logits."""

    def __init__(self, loss: Loss, classes: int) -> None:
        super().__init__()
        self.loss, self.classes = loss, classes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.cross_entropy and args[0].shape[-1] == self.classes:
            func = self.loss.cross_entropy
        return func(*args, **(kwargs or {}))


def calls_loss_function(model: Any) -> bool:
    """The other models call PyTorch's cross-entropy themselves."""
    return "loss_function" in inspect.unwrap(type(model).forward).__code__.co_names


def shifts_labels(model: Any) -> bool | None:
    """Return whether the model's `loss_function` shifts, or None if it is no standard one."""
    from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

    loss = model.loss_function
    if isinstance(loss, Loss):
        return loss.shifts
    return loss is ForCausalLMLoss if loss is ForCausalLMLoss or loss is ForMaskedLMLoss else None

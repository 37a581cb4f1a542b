"""What takes the place of a model's `loss_function`: the loss, or a request for other results."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

import shardloss
from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations._transformers.labels import target_for
from shardloss.integrations._transformers.modules import plain


class Batch(NamedTuple):
    """What a model hands to its `loss_function`."""

    logits: Any
    target: Tensor
    ignore_index: int
    was_shifted: bool  # by the caller
    items: Tensor | int | None  # by which a sum is to be divided
    vocab_size: int | None

    def score(self, of_logits: Any, of_head: Callable[..., Any], **options: Any) -> list[Tensor]:
        """The tensors from one of the two functions. Plain ones, for models add to a loss."""
        logits, options["ignore_index"] = self.logits, self.ignore_index
        if isinstance(logits, DeferredLogits):
            options.update(logits.options())
            scored: list[Tensor] = logits.head.score(of_head, logits.hidden, self.target, options)
            return scored
        results = of_logits(logits, self.target, **options)
        results = [results] if isinstance(results, Tensor) else results
        return [plain(each) for each in results if each is not None]

    def reduction(self) -> str:
        return "mean" if self.items is None else "sum"

    def divided(self, loss: Tensor) -> Tensor:
        count = self.items.to(loss.device) if isinstance(self.items, Tensor) else self.items
        return loss if count is None else loss / count


class CausalLMLoss:
    label_smoothing = z_loss = 0.0

    def __init__(
        self, group: ProcessGroup | None = None, label_smoothing: float = 0.0, z_loss: float = 0.0
    ) -> None:
        self.group, self.label_smoothing, self.z_loss = group, label_smoothing, z_loss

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
        target = target_for(tokens, labels, shift_labels, ignore_index)
        was_shifted = shift_labels is not None
        return self.of(
            Batch(logits, target, ignore_index, was_shifted, num_items_in_batch, vocab_size)
        )

    def of(self, batch: Batch) -> Tensor:
        options: dict[str, Any] = {"label_smoothing": self.label_smoothing, "z_loss": self.z_loss}
        if not isinstance(batch.logits, (DeferredLogits, DTensor)):
            options.update(group=self.group, vocab_size=batch.vocab_size)
        functions = shardloss.cross_entropy, shardloss.linear_cross_entropy
        return batch.divided(batch.score(*functions, reduction=batch.reduction(), **options)[0])

    def __deepcopy__(self, memo: dict[int, Any]) -> "CausalLMLoss":
        return copy.copy(self)  # groups cannot be copied


class Request(CausalLMLoss):
    """Keeps `function`'s results, and returns a loss that nobody reads.

    It travels through a model's wrappers as one opaque argument, so that none casts its tensors.
    """

    def __init__(self, function: Callable[[Batch], list[Tensor]]) -> None:
        self.function = function
        self.results: list[Tensor] = []

    def of(self, batch: Batch) -> Tensor:
        if self.results:
            raise Unsupported("it computes two losses from its head")
        self.results = self.function(batch)
        return torch.zeros((), device=self.results[0].device)


def has_standard_loss(model: Any) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return model.loss_function is ForCausalLMLoss or isinstance(model.loss_function, CausalLMLoss)

"""What takes the place of a model's `loss_function`: the loss, or the per-token results."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

import shardloss
from shardloss.integrations._deferred import DeferredLogits, Unsupported
from shardloss.integrations._sharded_modules import plain
from shardloss.integrations._transformers.labels import shifted_support, target_for


def _tokens(logits: Any) -> Any:
    return logits.hidden if isinstance(logits, DeferredLogits) else logits


class CausalLMLoss:
    # A pickle of format 1 lacks the first two. It names the head, and has lost the fused forward.
    label_smoothing = z_loss = 0.0
    head: nn.Module | None = None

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
        target = target_for(_tokens(logits), labels, shift_labels, ignore_index)
        options: dict[str, Any] = {
            "ignore_index": ignore_index,
            "reduction": "mean" if num_items_in_batch is None else "sum",
            "label_smoothing": self.label_smoothing,
            "z_loss": self.z_loss,
        }
        if isinstance(logits, DeferredLogits):
            options.update(logits.options())
            (loss,) = logits.head.score(
                shardloss.linear_cross_entropy, logits.hidden, target, options
            )
        else:
            if self.head is not None and self.head.training:
                self.head = None
                warnings.warn(
                    "shardloss: this pickle did not keep the fused head, so the model builds whole "
                    "logits. Call use_fused_head(model) again",
                    stacklevel=2,
                )
            if not isinstance(logits, DTensor):
                options.update(group=self.group, vocab_size=vocab_size)
            # Models add plain auxiliary losses to it, and trainers gather it.
            loss = plain(shardloss.cross_entropy(logits, target, **options))
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch

    def __deepcopy__(self, memo: dict[int, Any]) -> "CausalLMLoss":
        twin = copy.copy(self)  # groups cannot be copied
        twin.head = copy.deepcopy(self.head, memo)
        return twin


def has_standard_loss(model: Any) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return model.loss_function is ForCausalLMLoss or isinstance(model.loss_function, CausalLMLoss)


class StatsRequest:
    """Travels through a model's wrappers as one opaque argument, so that none casts it."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.made: list[Tensor] = []


class StatsRecorder:
    """A `loss_function` that keeps the per-token results, and returns a loss that nobody reads."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.results: list[Tensor] = []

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
        if self.results:
            raise Unsupported("it computes two losses from its head")
        target = target_for(_tokens(logits), labels, shift_labels, ignore_index)
        options = {**self.options, "ignore_index": ignore_index}
        if options["support"] is not None and shift_labels is None:
            sets = options["support"], options["support_offsets"]
            options |= shifted_support(*sets, target, ignore_index)
        if isinstance(logits, DeferredLogits):
            options.update(logits.options())
            self.results = logits.head.score(
                shardloss.linear_token_stats, logits.hidden, target, options
            )
        else:
            stats = shardloss.token_stats(logits, target, **options)
            self.results = [plain(each) for each in stats if each is not None]
        return torch.zeros((), device=self.results[0].device)

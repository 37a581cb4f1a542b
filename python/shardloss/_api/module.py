"""`cross_entropy` as a module."""

import copy
from typing import Any

from torch import Tensor, nn

from shardloss._api.functional import cross_entropy
from shardloss._buffer.options import OPTION_TYPES, make_options
from shardloss._dtensor.plain import Group, process_group

_OPTIONS = tuple(name for name in cross_entropy.__kwdefaults__ or () if name in OPTION_TYPES)


class CrossEntropyLoss(nn.Module):
    """Holds the keywords of `shardloss.cross_entropy`. `weight` is a buffer.

    Example:
        >>> import torch, shardloss
        >>> loss_fn = shardloss.CrossEntropyLoss(reduction="sum", valid_vocab_size=2)
        >>> loss_fn(torch.zeros(3, 8), torch.tensor([0, 1, -100]))
        tensor(1.3863)
    """

    weight: Tensor | None
    invariant = False  # pickles of formats 1 and 2 lack it

    def __init__(
        self,
        *,
        group: Group = None,
        vocab_size: int | None = None,
        vocab_start: int | None = None,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        valid_vocab_size: int | None = None,
        inplace_backward: bool = False,
        invariant: bool = False,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.group = group
        self.vocab_size = vocab_size
        self.vocab_start = vocab_start
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.valid_vocab_size = valid_vocab_size
        self.inplace_backward = inplace_backward
        self.invariant = invariant
        # Bad values fail here, not at the first step.
        process_group(group)
        make_options(**self._options())

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS}

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            logits, target, group=self.group, weight=self.weight, **self._options()
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "CrossEntropyLoss":
        # A process group cannot be copied, and a copy of the model should share it.
        memo[id(self.group)] = self.group
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

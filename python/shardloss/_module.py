"""`cross_entropy` as a module."""

import copy
from typing import Any

from torch import Tensor, nn

from shardloss._functional import cross_entropy
from shardloss._options import checked_reduction, make_options
from shardloss._sharding import Group, make_sharding


class CrossEntropyLoss(nn.Module):
    """Holds the keywords of `shardloss.cross_entropy`. `weight` is a buffer."""

    weight: Tensor | None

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
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.group, self.vocab_size, self.vocab_start = group, vocab_size, vocab_start
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing, self.z_loss = label_smoothing, z_loss
        self.logit_scale, self.softcap = logit_scale, softcap
        self.valid_vocab_size, self.inplace_backward = valid_vocab_size, inplace_backward
        # Bad values fail here, not at the first step.
        make_sharding(group, vocab_size, vocab_start)
        make_options(checked_reduction(reduction), ignore_index, **self._formula())

    def _formula(self) -> dict[str, Any]:
        return {
            "label_smoothing": self.label_smoothing,
            "z_loss": self.z_loss,
            "logit_scale": self.logit_scale,
            "softcap": self.softcap,
            "valid_vocab_size": self.valid_vocab_size,
        }

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            logits,
            target,
            group=self.group,
            vocab_size=self.vocab_size,
            vocab_start=self.vocab_start,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            inplace_backward=self.inplace_backward,
            **self._formula(),
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "CrossEntropyLoss":
        # A process group cannot be copied, and a copy of the model should share it.
        memo[id(self.group)] = self.group
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

"""The losses as modules."""

import copy
from typing import Any

from torch import Tensor, nn
from typing_extensions import Unpack

from shardloss._api.functional import cross_entropy, linear_cross_entropy
from shardloss._api.keywords import LinearLossKeywords, LossKeywords, checked, spelled_out
from shardloss._api.prepare import Weight, given_call


class _LossModule(nn.Module):
    """Holds a function's keywords as attributes. The class weights are a buffer."""

    def __init__(self, function: Any, given: Any) -> None:
        super().__init__()
        keywords = function.defaults | checked(function, given)
        given_call(None, **keywords)  # bad values fail here, not at the first step
        self.register_buffer("weight", keywords.pop("weight"))
        vars(self).update(keywords)

    def _keywords(self, function: Any) -> dict[str, Any]:
        return {name: getattr(self, name) for name in function.defaults}

    def __deepcopy__(self, memo: dict[int, Any]) -> "_LossModule":
        # A process group cannot be copied, and a copy of the model should share it.
        memo[id(self.group)] = self.group
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin


class CrossEntropyLoss(_LossModule):
    """`shardloss.cross_entropy` as a module, with the same keywords.

    Example:
        >>> import torch, shardloss
        >>> loss_fn = shardloss.CrossEntropyLoss(reduction="sum", valid_vocab_size=2)
        >>> loss_fn(torch.zeros(3, 8), torch.tensor([0, 1, -100]))
        tensor(1.3863)
    """

    invariant = False  # pickles of formats 1 and 2 lack it

    @spelled_out
    def __init__(self, **keywords: Unpack[LossKeywords]) -> None:
        super().__init__(cross_entropy, keywords)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(logits, target, **self._keywords(cross_entropy))


class LinearCrossEntropyLoss(_LossModule):
    """`shardloss.linear_cross_entropy` as a module, with the same keywords. It has no parameters.

    Example:
        >>> import torch, shardloss
        >>> loss_fn = shardloss.LinearCrossEntropyLoss(z_loss=1e-4)
        >>> loss_fn(torch.randn(3, 8), torch.zeros(4, 8), torch.tensor([0, 3, -100]))
        tensor(1.3865)
    """

    @spelled_out
    def __init__(self, **keywords: Unpack[LinearLossKeywords]) -> None:
        super().__init__(linear_cross_entropy, keywords)

    def forward(
        self,
        input: Tensor,
        linear_weight: Weight,
        target: Tensor,
        linear_bias: Tensor | None = None,
    ) -> Tensor:
        keywords = self._keywords(linear_cross_entropy)
        return linear_cross_entropy(
            input, linear_weight, target, linear_bias=linear_bias, **keywords
        )

"""The losses as modules."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from shardloss._api.functional import cross_entropy, linear_cross_entropy
from shardloss._api.prepare import Weight
from shardloss._buffer.options import OPTION_TYPES, make_options
from shardloss._dtensor.plain import Group, process_group


class _Loss(nn.Module):
    """Holds a function's keywords as attributes. The class weights are a buffer."""

    group: Group
    weight: Tensor | None
    _names: tuple[str, ...]  # of the other keywords

    def __init_subclass__(cls, function: Any = None) -> None:
        if function is not None:
            cls._names = tuple(name for name in function.__kwdefaults__ if name in OPTION_TYPES)

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__()
        self.register_buffer("weight", arguments["weight"])
        for name in ("group", *self._names):
            setattr(self, name, arguments[name])
        # Bad values fail here, not at the first step.
        process_group(self.group)
        make_options(**{name: arguments[name] for name in self._names})

    def _keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("group", "weight", *self._names)}

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Loss":
        # A process group cannot be copied, and a copy of the model should share it.
        memo[id(self.group)] = self.group
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin


class CrossEntropyLoss(_Loss, function=cross_entropy):
    """`shardloss.cross_entropy` as a module, with the same keywords.

    Example:
        >>> import torch, shardloss
        >>> loss_fn = shardloss.CrossEntropyLoss(reduction="sum", valid_vocab_size=2)
        >>> loss_fn(torch.zeros(3, 8), torch.tensor([0, 1, -100]))
        tensor(1.3863)
    """

    invariant = False  # pickles of formats 1 and 2 lack it

    def __init__(
        self,
        *,
        group: Group = None,
        vocab_size: int | None = None,
        vocab_start: int | None = None,
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        valid_vocab_size: int | None = None,
        inplace_backward: bool = False,
        invariant: bool = False,
    ) -> None:
        super().__init__(locals())

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(logits, target, **self._keywords())


class LinearCrossEntropyLoss(_Loss, function=linear_cross_entropy):
    """`shardloss.linear_cross_entropy` as a module, with the same keywords. It has no parameters.

    Example:
        >>> import torch, shardloss
        >>> loss_fn = shardloss.LinearCrossEntropyLoss(z_loss=1e-4)
        >>> loss_fn(torch.randn(3, 8), torch.zeros(4, 8), torch.tensor([0, 3, -100]))
        tensor(1.3865)
    """

    def __init__(
        self,
        *,
        chunk_size: int | None = None,
        reduce_input_grad: bool = True,
        skip_ignored: bool = False,
        data_parallel: str | None = None,
        logits_dtype: torch.dtype | None = None,
        fp8_backward: bool = False,
        group: Group = None,
        vocab_size: int | None = None,
        vocab_start: int | None = None,
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        valid_vocab_size: int | None = None,
    ) -> None:
        super().__init__(locals())

    def forward(
        self,
        input: Tensor,
        linear_weight: Weight,
        target: Tensor,
        linear_bias: Tensor | None = None,
    ) -> Tensor:
        keywords = self._keywords()
        return linear_cross_entropy(
            input, linear_weight, target, linear_bias=linear_bias, **keywords
        )

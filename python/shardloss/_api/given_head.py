"""A head as the caller gave it. Its weight may come in two parts, such as a base and LoRA's."""

from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from shardloss._api import checks
from shardloss._engine.head.products import ALIGNMENT
from shardloss._engine.head.projection import Head
from shardloss._placement.plain import Placed

Weight: TypeAlias = Tensor | tuple[Tensor, Tensor]


class GivenHead(NamedTuple):
    input: Tensor
    weight: Weight
    bias: Tensor | None
    names: str = "input linear_weight linear_bias"

    def dense(self) -> Tensor:
        is_pair = isinstance(self.weight, tuple) and len(self.weight) == 2
        return self.weight[0] if is_pair else self.weight  # type: ignore[return-value]

    def check(self) -> torch.dtype:
        """Returns the dtype of the products."""
        dtype = checks.check_head(self.input, self.dense(), self.bias, self.names)
        if isinstance(self.weight, tuple):
            checks.check_head(self.input, self.weight[1], None, self.names)
        return dtype

    def local(self, sharding: Placed, input: Tensor) -> Head:
        """`input` is local already."""
        _, of_weight, of_bias = self.names.split()
        weight = sharding.local_parameter(of_weight, self.dense())
        bias = None if self.bias is None else sharding.local_parameter(of_bias, self.bias)
        if bias is not None and bias.dim() == 2:  # the engine must refuse it as a bias
            return Head(input, weight, bias[None])
        if not isinstance(self.weight, tuple) or not self.weight[1].shape[1]:
            return Head(input, weight, bias)
        low_rank = sharding.local_parameter(of_weight, self.weight[1])
        if bias is not None and bias.shape != low_rank.shape[:1]:  # one of them fits no weight
            return Head(input, weight, low_rank if bias.shape == weight.shape[:1] else bias)
        # A bias is one more column, for a channel of ones. Zero columns keep the rows aligned.
        rank = low_rank.shape[1]
        if bias is not None:
            low_rank = torch.cat([low_rank, bias[:, None]], 1)
        if padding := -low_rank.shape[1] % ALIGNMENT:
            low_rank = F.pad(low_rank, (0, padding))
        if added := low_rank.shape[1] - rank:
            input = F.pad(input, (0, added), value=1)
        return Head(input, weight, low_rank)

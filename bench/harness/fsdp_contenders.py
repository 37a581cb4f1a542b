"""One forward and backward pass of a head that FSDP2 shards, with each rank's own tokens."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

import shardloss
from shardloss._bench import cases
from shardloss._bench.inputs import UPSTREAM, Contender, Inputs, Outcome, Step

HeadLoss = Callable[[Tensor, Tensor, Tensor], Tensor]  # of hidden states, weight and target


class _Head(nn.Module):
    def __init__(self, case: cases.Case, loss: HeadLoss) -> None:
        super().__init__()
        weight = torch.empty(case.classes, case.hidden, dtype=case.dtype, device="meta")
        self.weight, self.loss = nn.Parameter(weight), loss

    def forward(self, hidden: Tensor, target: Tensor) -> Tensor:
        return self.loss(hidden, self.weight, target)


def _gathered(inputs: Inputs, loss: HeadLoss) -> Step:
    """As in a model's outermost unit, the weight is gathered once for both passes."""
    head: Any = fully_shard(_Head(inputs.case, loss), mesh=inputs.mesh, reshard_after_forward=False)
    head.to_empty(device=inputs.original.device)
    head.weight.detach().to_local().copy_(inputs.original)

    def step() -> Outcome:
        loss: Tensor = head(inputs.hidden, inputs.target)
        loss.backward(torch.full_like(loss, UPSTREAM))
        head.weight.grad = inputs.hidden.grad = None
        return Outcome(loss)

    return step


def _stock(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), target)


def _sharded(inputs: Inputs) -> Step:
    options = {"data_parallel": "mean", **inputs.placing}
    return inputs.step(lambda w, t: shardloss.linear_cross_entropy(inputs.hidden, w, t, **options))


CONTENDERS: dict[str, Contender] = {
    cases.OWN_TOKENS: _sharded,
    cases.GATHERED: lambda inputs: _gathered(inputs, shardloss.linear_cross_entropy),
    cases.FSDP_STOCK: lambda inputs: _gathered(inputs, _stock),
}

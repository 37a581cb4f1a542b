"""An output head and an embedding whose weights may be DTensors sharded by vocabulary."""

from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import shardloss
from shardloss.integrations._deferred import DeferredLogits


def sharded(parameter: nn.Parameter, mesh: DeviceMesh) -> nn.Parameter:
    """Every rank has loaded the same values, so each keeps its rows and nothing is sent."""
    shard = distribute_tensor(parameter.detach(), mesh, [Shard(0)], src_data_rank=None)
    return nn.Parameter(shard.clone(), parameter.requires_grad)


def plain(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    whole = tensor.full_tensor()
    # Models change these in place, which autograd forbids for the view that DTensor returns.
    return whole.clone() if whole.requires_grad else whole


class FusedHead(nn.Linear):
    """Gives whole logits on every rank, unless it is told to defer them or is given a target."""

    def __init__(self, head: nn.Linear, chunk_size: int | None) -> None:
        super().__init__(head.in_features, head.out_features, head.bias is not None, device="meta")
        self.weight, self.bias = head.weight, head.bias
        self.chunk_size, self.defers = chunk_size, False
        self.train(head.training)

    def forward(self, input: Tensor, target: Tensor | None = None, **options: Any) -> Any:
        if target is not None:
            # Computed in here, where FSDP has gathered the weight.
            return shardloss.linear_cross_entropy(
                input,
                self.weight,
                target,
                linear_bias=self.bias,
                chunk_size=self.chunk_size,
                **options,
            )
        if self.defers:
            return DeferredLogits(input)
        if not isinstance(self.weight, DTensor):
            return super().forward(input)
        mesh = self.weight.device_mesh
        if not isinstance(input, DTensor):
            input = DTensor.from_local(input, mesh, [Replicate()] * mesh.ndim, run_check=False)
        # From its own shard alone, each rank would generate different tokens.
        return plain(super().forward(input))


class ShardedEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        weight = cast(DTensor, self.weight)
        mesh, local = weight.device_mesh, weight.to_local()
        start = mesh.get_local_rank() * -(-self.num_embeddings // mesh.size())
        rows = local.shape[0]
        # An id outside the vocabulary stays out of range, so that the lookup still fails.
        valid = (input >= 0) & (input < self.num_embeddings)
        foreign = valid & ((input < start) | (input >= start + rows))
        index = (input - start).masked_fill(foreign, 0).masked_fill(~valid, rows)
        padding = self.padding_idx
        padding = padding - start if padding is not None and 0 <= padding - start < rows else None
        part = F.embedding(index, local, padding).masked_fill(foreign.unsqueeze(-1), 0)
        return plain(DTensor.from_local(part, mesh, [Partial()], run_check=False))


def shard_lookups(embedding: nn.Embedding) -> None:
    """Puts the sharded lookup under the module's own class, whose `forward` may scale it."""
    kind = type(embedding)
    bases = (ShardedEmbedding,) if kind is nn.Embedding else (kind, ShardedEmbedding)
    embedding.__class__ = type(kind.__name__, bases, {})

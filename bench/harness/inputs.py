"""A case's tensors, and what makes a step of a loss on them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from shardloss._bench import cases

Step = Callable[[], Any]  # returns an `Outcome`, if it has a loss
PADDING = 3  # classes that no target names
UPSTREAM = 0.5  # as under gradient accumulation. Given exactly 1, some peers skip a pass


class Outcome(NamedTuple):
    loss: Tensor
    grads: Sequence[Tensor] = ()  # of `Inputs.leaves`


class Skipped(Exception):
    pass


class Inputs:
    """`shard` is this rank's logits, or its rows of the head's weight."""

    def __init__(self, case: cases.Case, mesh: DeviceMesh) -> None:
        self.case, self.mesh, self.group = case, mesh, mesh.get_group()
        self.placing: dict[str, Any] = {"group": self.group, "vocab_size": case.classes}
        self.head_options = {"chunk_size": case.chunk_size, **self.placing}
        device, rank = mesh.device_type, mesh.get_local_rank()
        chunk = -(-case.classes // mesh.size())
        self.width = max(0, min(chunk, case.classes - rank * chunk))
        self.span = slice(rank * chunk, rank * chunk + self.width)
        torch.manual_seed(mesh.size() + 1 + rank if case.own_tokens else 0)
        self.target = torch.randint(case.classes - PADDING, (case.tokens,), device=device)
        if case.ignored:
            self.target[::2] = -100
        self.hidden = torch.randn(case.tokens, case.hidden, dtype=case.dtype, device=device)
        self.hidden.requires_grad_()
        torch.manual_seed(1 + rank)
        shape = (self.width, case.hidden) if case.hidden else (case.tokens, self.width)
        self.original = torch.randn(shape, dtype=case.dtype, device=device)
        self.original *= case.hidden**-0.5 if case.hidden else 2
        self.shard = self.original.clone().requires_grad_(not case.frozen)
        self.leaves = [self.shard] * (not case.frozen) + [self.hidden] * bool(case.hidden)
        self.float32_gradients: dict[str, list[Tensor]] = {}  # by the loss's name

    def restore(self) -> None:
        """Several contenders overwrite their logits."""
        self.shard.data.copy_(self.original)

    def teacher(self) -> Tensor:
        """Return another model's logits, or the weight of its head."""
        return self.original.flip(0)

    def logits(self, shard: Tensor) -> Tensor:
        """Return this rank's logits. A head's ranks add up the input's gradient."""
        if not self.case.hidden:
            return shard
        hidden: Tensor = self.hidden
        if self.mesh.size() > 1:
            hidden = hidden.view_as(hidden)
            hidden.register_hook(self._sum_over_ranks)
        return F.linear(hidden, shard)

    def _sum_over_ranks(self, grad: Tensor) -> None:
        dist.all_reduce(grad, group=self.group)

    def dtensor(self, local: Tensor, classes_dim: int = 1) -> DTensor:
        shape = list(local.shape)
        shape[classes_dim] = self.case.classes
        layout: dict[str, Any] = {"shape": torch.Size(shape), "stride": (shape[1], 1)}
        return DTensor.from_local(local, self.mesh, [Shard(classes_dim)], **layout)

    def whole(self, shard: Tensor) -> Tensor:
        return self.dtensor(shard, 0 if self.case.hidden else 1).full_tensor()

    def step(self, loss: Callable[[Tensor, Tensor], Tensor]) -> Step:
        return lambda: differentiated(loss(self.shard, self.target), self.leaves)

    def support(self) -> Tensor:
        """Return the target and 7 other ids for each token, which follow Zipf's law as words do."""
        random, rank = torch.Generator().manual_seed(0), torch.arange(1, self.case.classes + 1)
        others = torch.multinomial(1 / rank, 7 * self.case.tokens, True, generator=random).view(
            -1, 7
        )
        return torch.column_stack([self.target, others.to(self.target.device)])

    def need_one_rank(self) -> None:
        if self.mesh.size() > 1:
            raise Skipped("cannot shard")

    def need_gpu(self) -> None:
        if self.mesh.device_type != "cuda":
            raise Skipped("needs a GPU")

    def need_equal_shards(self) -> None:
        if self.case.classes % self.mesh.size():
            raise Skipped("needs equal shards")


Contender = Callable[[Inputs], Step]


def differentiated(loss: Tensor, leaves: Sequence[Tensor]) -> Outcome:
    return Outcome(loss, torch.autograd.grad(loss, leaves, torch.full_like(loss, UPSTREAM)))

"""A case's tensors, and what makes a step of a loss on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from shardloss._commands.bench import cases

Step = Callable[[], Any]  # returns the loss, if it has one
PADDING = 3  # classes that no target names


class Skipped(Exception):
    pass


class Inputs:
    """`shard` is this rank's logits, or its rows of the head's weight."""

    def __init__(self, case: cases.Case, mesh: DeviceMesh) -> None:
        self.case, self.mesh, self.group = case, mesh, mesh.get_group()
        self.placing: dict[str, Any] = {"group": self.group, "vocab_size": case.classes}
        device, rank = mesh.device_type, mesh.get_local_rank()
        chunk = -(-case.classes // mesh.size())
        self.width = max(0, min(chunk, case.classes - rank * chunk))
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

    def restore(self) -> None:
        """Several contenders overwrite their logits."""
        self.shard.data.copy_(self.original)

    def dtensor(self) -> Tensor:
        shape = torch.Size((self.case.tokens, self.case.classes))
        return DTensor.from_local(
            self.shard.detach(), self.mesh, [Shard(1)], shape=shape, stride=(shape[1], 1)
        ).requires_grad_()

    def step(self, loss: Callable[[Tensor, Tensor], Tensor]) -> Step:
        leaves = [self.shard] * (not self.case.frozen) + [self.hidden] * bool(self.case.hidden)
        return lambda: differentiated(loss(self.shard, self.target), leaves)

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


def differentiated(loss: Tensor, leaves: list[Any]) -> Tensor:
    # Given an upstream gradient of exactly 1, some peers skip a pass.
    torch.autograd.grad(loss, leaves, torch.full_like(loss, 0.5))
    return loss

"""A case, its tensors on this rank, and what makes a step of a loss on them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from shardloss._buffer.plan import chunk_span

TimedStep = Callable[[], object]  # returns an `Outcome`, if it has a loss
PADDING = 3  # classes that no target names
UPSTREAM = 0.5  # as under gradient accumulation. Given exactly 1, some peers skip a pass


class Case(NamedTuple):
    """A shape, and the contenders that are compared on it."""

    tokens: int
    hidden: int  # 0 if there is no head, and the logits are the input
    vocab: int
    contenders: tuple[str, ...] = ()
    dtype: torch.dtype = torch.bfloat16
    ignored: bool = False  # every other token
    own_tokens: bool = False  # each rank has other tokens, and `tokens` counts one rank's
    frozen: bool = False  # the head's weight takes no gradient
    chunk_size: int | None = None  # of shardloss's heads
    threads: int = 1
    graph: bool = False  # replayed as a CUDA graph, which leaves the host's time out
    timed: bool = True
    beside_previous: bool = False  # takes turns with the case before, to which it is compared
    call: str = ""  # its title in the manual's tables

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def name(self) -> str:
        hidden = f"{self.hidden} hidden x " * bool(self.hidden)
        parts = [
            self.call,
            f"{self.tokens} tokens x {hidden}{self.vocab} vocabulary",
            self.dtype_name,
            "half ignored" * self.ignored,
            "graph" * self.graph,
            f"{self.threads} threads" * (self.threads > 1),
        ]
        return ", ".join(filter(None, parts))

    def shrunk(self) -> "Case":
        """Return the same case at a size that only tests the benchmark itself.

        Its rows are as wide as most of `check`'s, so the two commands share compiled kernels.
        """
        return self._replace(
            tokens=self.tokens.bit_length(),
            hidden=min(self.hidden, 16),
            vocab=4096 + self.vocab % 2,
        )


class Outcome(NamedTuple):
    loss: Tensor
    grads: Sequence[Tensor] = ()  # of `Inputs.leaves`


class Skipped(Exception):
    """A contender cannot run this case."""


class Inputs:
    """A case's random tensors. `shard` is this rank's logits, or its rows of the head's weight."""

    def __init__(self, case: Case, mesh: DeviceMesh) -> None:
        self.case = case
        self.mesh = mesh
        self.group = mesh.get_group() if mesh.size() > 1 else None
        self.device = mesh.device_type
        rank = mesh.get_local_rank()
        owned = chunk_span(case.vocab, rank, mesh.size())
        self.span = slice(owned.start, owned.stop)

        torch.manual_seed(mesh.size() + 1 + rank if case.own_tokens else 0)
        self.target = torch.randint(case.vocab - PADDING, (case.tokens,), device=self.device)
        self.counted = case.tokens
        if case.ignored:
            self.target[::2] = -100
            self.counted //= 2
        self.hidden = self._normal(case.tokens, case.hidden).requires_grad_()
        torch.manual_seed(1 + rank)
        if case.hidden:
            self.original = self._normal(len(owned), case.hidden).mul_(case.hidden**-0.5)
        else:
            self.original = self._normal(case.tokens, len(owned)).mul_(2)
        self.shard = self.original.clone().requires_grad_(not case.frozen)
        self.operands = [self.hidden, self.shard] if case.hidden else [self.shard]
        self.leaves = [operand for operand in self.operands if operand.requires_grad]
        self.float32_gradients: dict[str, list[Tensor]] = {}  # by the loss's name

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.case.dtype, device=self.device)

    def need(self, *needs: str) -> None:
        """Raise `Skipped` unless the case has all of these."""
        is_met = {
            "a GPU": self.device == "cuda",
            "one rank": self.mesh.size() == 1,
            "equal shards": self.case.vocab % self.mesh.size() == 0,
            "a 16-bit dtype": self.case.dtype.itemsize == 2,
            "collectives other than gloo's": dist.get_backend() != "gloo",
        }
        for need in needs:
            if not is_met[need]:
                raise Skipped(f"needs {need}")

    def restore(self) -> None:
        """Undo what a contender wrote over its logits."""
        self.shard.data.copy_(self.original)

    def teacher(self) -> list[Tensor]:
        """Return another model's operands."""
        shard = self.original.flip(0)
        return [self.hidden.detach(), shard] if self.case.hidden else [shard]

    def support(self) -> Tensor:
        """Return the target and 7 other ids for each token, which follow Zipf's law as words do."""
        odds = 1 / torch.arange(1, self.case.vocab + 1)
        random = torch.Generator().manual_seed(0)
        others = odds.multinomial(7 * self.case.tokens, True, generator=random)
        return torch.column_stack([self.target, others.view(-1, 7).to(self.device)])

    def rollout(self) -> tuple[Tensor, Tensor]:
        """Return each token's old log-probability and its advantage, for `policy_loss`."""
        spread = torch.linspace(-1, 1, self.case.tokens, device=self.device)
        return spread - torch.tensor(self.case.vocab).log(), spread.flip(0)

    def logits(self, shard: Tensor) -> Tensor:
        """Return this rank's logits. A head's ranks add up the input's gradient."""
        if not self.case.hidden:
            return shard
        hidden = self.hidden
        if self.mesh.size() > 1:
            hidden = hidden.view_as(hidden)
            hidden.register_hook(self._sum_over_ranks)
        return F.linear(hidden, shard)

    def _sum_over_ranks(self, grad: Tensor) -> None:
        dist.all_reduce(grad, group=self.group)

    def dtensor(self, local: Tensor, classes_dim: int = 1) -> DTensor:
        shape = list(local.shape)
        shape[classes_dim] = self.case.vocab
        return DTensor.from_local(
            local, self.mesh, [Shard(classes_dim)], shape=torch.Size(shape), stride=(shape[1], 1)
        )

    def step(self, function: Callable[..., Tensor], *arguments: Any, **options: Any) -> TimedStep:
        """Return a step that calls the function, and differentiates its mean loss."""

        def step() -> Outcome:
            loss = function(*arguments, **options)
            return differentiated(loss.sum() / self.counted if loss.dim() else loss, self.leaves)

        return step


def differentiated(loss: Tensor, leaves: Sequence[Tensor]) -> Outcome:
    return Outcome(loss, torch.autograd.grad(loss, leaves, torch.full_like(loss, UPSTREAM)))


def policy_loss(logprob: Tensor, entropy: Tensor, old: Tensor, advantage: Tensor) -> Tensor:
    """Return PPO's loss for each token, with a bonus for entropy."""
    ratio = (logprob - old).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) - 0.01 * entropy

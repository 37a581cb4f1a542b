"""One process as a rank of a larger group, whose other ranks do not exist."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import checkout  # noqa: F401

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardloss._bench.cases import Case
from shardloss._bench.inputs import Contender, Inputs, Step


@contextmanager
def one_of(ranks: int, rank: int = 0) -> Iterator[DeviceMesh]:
    """The mesh's collectives return at once, and leave their tensors as they are."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield DeviceMesh.from_group(dist.group.WORLD, "cuda")  # type: ignore[arg-type]
    finally:
        dist.destroy_process_group()


class _NoSumYet(BaseException):
    def __init__(self, buffer: Tensor) -> None:
        self.buffer = buffer.clone()


def _given(sums: list[Tensor], step: Step) -> Step:
    """The step's all-reduces get these sums in turn. That of the input's gradient is left out."""
    kind: Any = dist.ProcessGroup
    fake, method = kind.allreduce, vars(kind)["allreduce"]  # only the second binds its group

    def replaying() -> Any:
        pending = iter(sums)

        def allreduce(group: Any, tensors: list[Tensor], *options: Any) -> Any:
            (buffer,) = tensors
            if buffer.dim() == 1:
                if (total := next(pending, None)) is None:
                    raise _NoSumYet(buffer)
                buffer.copy_(total)
            return fake(group, tensors, *options)

        kind.allreduce = allreduce
        try:
            return step()
        finally:
            kind.allreduce = method

    return replaying


def with_true_sums(contender: Contender, case: Case, ranks: int) -> Contender:
    """Return a contender of ours whose all-reduces give what all ranks would have added up.

    Its kernels check those sums, and would stop at the other ranks' absence. So this process takes
    every rank's step up to the first all-reduce whose sum is unknown, until there is none.
    """
    sums: list[Tensor] = []
    while True:
        buffers = []
        for rank in range(ranks):
            with one_of(ranks, rank) as mesh:
                try:
                    _given(sums, contender(Inputs(case, mesh)))()
                except _NoSumYet as reached:
                    buffers.append(reached.buffer)
                else:
                    return lambda inputs: _given(sums, contender(inputs))
        sums.append(sum(buffers[1:], buffers[0]))

"""Trains with tensor, sequence and FSDP parallelism together, beside one unsharded model.

    torchrun --standalone --nproc-per-node 4 examples/parallel.py

Pairs of ranks share a batch. They split each MLP and the head's vocabulary, and between those they
split the sequence. FSDP shards the parameters over the pairs, which have different batches.
"""

import argparse
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel

import launch
import shardloss

CLASSES, WIDTH, LENGTH, BATCH, IGNORED = 257, 64, 32, 4, -100  # the vocabulary is uneven


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Any:
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    """Predicts a byte from the one before. It returns the sum of the tokens' losses."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.block = nn.Embedding(CLASSES, WIDTH), Block()
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES, bias=False)

    def forward(self, ids: Tensor, target: Tensor) -> Tensor:
        hidden = self.norm(self.block(self.embed(ids)))
        if not isinstance(hidden, DTensor):
            return F.cross_entropy(self.head(hidden).transpose(1, 2), target, reduction="sum")
        # FSDP has gathered its part of the weight for this call, which leaves a vocabulary shard.
        # The head gathers the sequence, and scatters the hidden states' gradient.
        loss: Any = shardloss.linear_cross_entropy(
            hidden, self.head.weight, target, reduction="sum"
        )
        return loss.to_local().clone()  # FSDP warns of a view


def parallelize(model: Model, mesh: DeviceMesh) -> None:
    on_sequence: dict[str, Any] = {"output_layouts": Shard(1), "use_local_output": False}
    plan = {
        "embed": parallel.RowwiseParallel(input_layouts=Replicate(), **on_sequence),
        "block.norm": parallel.SequenceParallel(),
        "block.up": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "block.down": parallel.RowwiseParallel(**on_sequence),
        "norm": parallel.SequenceParallel(),
        "head": parallel.ColwiseParallel(),
    }
    parallel.parallelize_module(model, mesh["tp"], plan)
    fully_shard(model.block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])


def run(name: str, mesh: DeviceMesh | None, batches: Tensor) -> launch.Run:
    torch.manual_seed(0)
    model = Model().to(batches.device)
    if mesh is not None:
        parallelize(model, mesh)

    def loss_and_backward(ids: Tensor) -> Tensor:
        if mesh is not None:
            ids = ids.chunk(mesh["dp"].size())[mesh.get_local_rank("dp")]
        target = ids[:, 1:].masked_fill(ids[:, 1:] == ord(" "), IGNORED)
        loss, count = model(ids[:, :-1], target), (target != IGNORED).sum()
        if mesh is None:
            (mean := loss / count).backward()
            return mean
        # The pairs count different numbers of tokens, and FSDP averages their gradients.
        dist.all_reduce(count, group=mesh.get_group("dp"))
        (loss / count * mesh["dp"].size()).backward()
        dist.all_reduce(mean := loss.detach() / count, group=mesh.get_group("dp"))
        return mean

    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    return launch.train(name, loss_and_backward, optimizer, batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=30)
    if (steps := parser.parse_args().steps) < 1:
        parser.error("--steps must be at least 1")
    world = launch.start()
    if world.size() % 2:
        sys.exit(f"it needs an even number of ranks, got {world.size()}")
    pairs, device = world.size() // 2, world.device_type
    mesh = init_device_mesh(device, (pairs, 2), mesh_dim_names=("dp", "tp"))
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    batches = launch.windows(text, steps, pairs * BATCH, LENGTH + 1).to(device)
    launch.compare(run("shardloss, in parallel", mesh, batches), run("one model", None, batches))
    launch.stop()


if __name__ == "__main__":
    main()

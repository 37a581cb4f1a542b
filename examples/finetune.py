"""Fine-tunes a Hugging Face model twice under FSDP2: with its head kept sharded, and as it comes.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py

It plots both loss curves. The default text is the language reference that ships with Python.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import launch
import pretrained
from shardloss.integrations.transformers import use_fused_head

Parallelize = Callable[[Any, DeviceMesh], object]


def stock_fsdp(model: Any, mesh: DeviceMesh, ignored: set[Any] | None = None) -> None:
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:  # the transformer's layers
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh, ignored_params=ignored)


def fsdp_with_a_sharded_head(model: Any, mesh: DeviceMesh) -> None:
    use_fused_head(model, mesh, data_parallel="mean")
    stock_fsdp(model, mesh, ignored=set(model.get_output_embeddings().parameters()))


FSDP: dict[str, Parallelize] = {
    "shardloss data_parallel": fsdp_with_a_sharded_head,
    "stock FSDP2": stock_fsdp,
}
TENSOR_PARALLEL: dict[str, Parallelize] = {
    "shardloss fused head": use_fused_head,
    "stock loss": lambda model, mesh: None,
}


def train(name: str, model: Any, batches: Tensor, rate: float) -> launch.Run:
    def loss_and_backward(ids: Tensor) -> Tensor:
        loss: Tensor = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        mean = loss.detach() / dist.get_world_size()
        dist.all_reduce(mean)
        return mean

    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, foreach=False)
    return launch.train(name, loss_and_backward, optimizer, batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder"
    )
    parser.add_argument(
        "--tensor-parallel", action="store_true", help="no FSDP: every rank takes the whole batch"
    )
    args, mesh, batches = pretrained.start(parser, "finetune.png")
    if not args.tensor_parallel:
        # Each rank takes its share of the sequences, and ranks beyond their number repeat one.
        shares = batches.chunk(mesh.size(), dim=1)
        batches = shares[mesh.get_local_rank() % len(shares)].contiguous()

    def run(name: str, parallelize: Parallelize) -> launch.Run:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        parallelize(model.to(batches.device).train(), mesh)
        return train(name, model, batches, args.lr)

    runs = [run(*each) for each in (TENSOR_PARALLEL if args.tensor_parallel else FSDP).items()]
    pretrained.finish(runs, Path(args.model).name, mesh, args.plot)


if __name__ == "__main__":
    main()

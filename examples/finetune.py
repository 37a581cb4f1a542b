"""Fine-tunes a Hugging Face model twice, with the sharded fused head and with its stock loss.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py

It plots both loss curves. The default text is the language reference that ships with Python.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoModelForCausalLM

import launch
import pretrained
from shardloss.integrations.transformers import use_fused_head


def run(model_name: str, mesh: DeviceMesh | None, batches: Tensor, rate: float) -> launch.Run:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    model.to(batches.device).train()
    if mesh is not None:
        use_fused_head(model, mesh)

    def loss_and_backward(ids: Tensor) -> Tensor:
        loss: Tensor = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss

    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, foreach=False)
    name = "stock loss" if mesh is None else "shardloss fused head"
    return launch.train(name, loss_and_backward, optimizer, batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder"
    )
    args, mesh, batches = pretrained.start(parser, "finetune.png")
    runs = [run(args.model, each, batches, args.lr) for each in (mesh, None)]
    pretrained.finish(runs, Path(args.model).name, mesh, args.plot)


if __name__ == "__main__":
    main()

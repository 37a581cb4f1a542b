"""Trains a small tensor-parallel language model twice: with shardloss, and with PyTorch's loss.

    torchrun --standalone --nproc-per-node 2 examples/demo.py

The text is Python's own standard library, so nothing is downloaded.
"""

import argparse
import os
import re
import sysconfig
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import parallel

import launch
import shardloss


def read_tokens(vocab_size: int) -> Tensor:
    """Words and punctuation. Token 0 stands for all but the most common."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = re.findall(r"\w+|\S", "\n".join(file.read_text("utf-8") for file in files))
    common = Counter(words).most_common(vocab_size - 1)
    index = {word: number for number, (word, _) in enumerate(common, start=1)}
    return torch.tensor([index.get(word, 0) for word in words])


class LanguageModel(nn.Module):
    """One transformer block."""

    def __init__(self, vocab_size: int, length: int, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.position = nn.Parameter(torch.zeros(length, width))
        self.query_key_value = nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.head = nn.Linear(width, vocab_size, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        def norm(x: Tensor) -> Tensor:
            return F.layer_norm(x, x.shape[-1:])

        x = self.embed(ids) + self.position
        query, key, value = self.query_key_value(norm(x)).chunk(3, -1)
        x = (x + F.scaled_dot_product_attention(query, key, value, is_causal=True)).flatten(0, 1)
        x = x + self.down(F.gelu(self.up(norm(x))))
        logits: Tensor = self.head(norm(x))
        return logits


def run(
    name: str,
    loss_parallel: Callable[[], AbstractContextManager[Any]],
    mesh: DeviceMesh,
    vocab_size: int,
    batches: Tensor,
) -> launch.Run:
    torch.manual_seed(0)
    model = LanguageModel(vocab_size, batches.shape[-1] - 1).to(mesh.device_type)
    plan = {
        "up": parallel.ColwiseParallel(),
        "down": parallel.RowwiseParallel(),
        "head": parallel.ColwiseParallel(use_local_output=False),
    }
    parallel.parallelize_module(model, mesh, plan)

    def loss_and_backward(ids: Tensor) -> Tensor:
        logits = model(ids[:, :-1])
        with loss_parallel():
            loss = F.cross_entropy(logits, ids[:, 1:].flatten())
            loss.backward()
        return loss

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
    return launch.train(name, loss_and_backward, optimizer, batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, help="default: 40, or 5 with --interpret")
    parser.add_argument(
        "--interpret", action="store_true", help="run small, on Triton's CPU interpreter"
    )
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        parser.error("--steps must be at least 1")
    steps, vocab_size, batch, length, kernels = 40, 20000, 16, 64, None
    if args.interpret:
        os.environ.update(TRITON_INTERPRET="1", SHARDLOSS_BACKEND="triton")
        steps, vocab_size, batch, length, kernels = 5, 1000, 2, 8, "interpreted"
    elif "CUDARUN" in os.environ:  # the emulator in tests/emulator, which is far slower than a card
        major, minor = torch.cuda.get_device_capability()
        batch, kernels = 2, f"compiled for sm_{major}{minor} and emulated"

    mesh = launch.start(use_gpus=not args.interpret)
    batches = launch.windows(read_tokens(vocab_size), args.steps or steps, batch, length + 1)
    batches = batches.to(mesh.device_type)
    launch.say(
        f"{mesh.size()} {dist.get_backend()} ranks on {mesh.device_type}, "
        f"{batch * length} tokens x {vocab_size} classes"
    )
    launch.compare(
        run("shardloss.loss_parallel", shardloss.loss_parallel, mesh, vocab_size, batches),
        run("torch loss_parallel", parallel.loss_parallel, mesh, vocab_size, batches),
    )
    if kernels:
        launch.say(f"These were the Triton kernels, {kernels}. The time says nothing of a GPU's.")
    launch.stop()


if __name__ == "__main__":
    main()

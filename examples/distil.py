"""Distils one Hugging Face model into another twice: with fused heads, and in plain PyTorch.

    torchrun --standalone --nproc-per-node 2 examples/distil.py

The models must share a vocabulary, and neither may scale or cap its logits. It plots both curves,
and prints how often the teacher would accept the student's drafts, on batches outside the training.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoModelForCausalLM

import launch
import pretrained
import shardloss
from shardloss.integrations.transformers import use_fused_head

TEMPERATURE, HARD_WEIGHT, TEST_BATCHES = 2.0, 0.5, 8
OPTIONS: dict[str, dict[str, Any]] = {
    "tv": {"divergence": "tv"},
    "kl": {"temperature": TEMPERATURE, "soft_weight": TEMPERATURE**2, "hard_weight": HARD_WEIGHT},
}


def fused_loss(student: Any, teacher: Any, ids: Tensor, divergence: str) -> Tensor:
    def head(model: Any) -> tuple[Tensor, Tensor]:
        hidden = model.base_model(input_ids=ids[:, :-1], use_cache=False).last_hidden_state
        return hidden, model.get_output_embeddings().weight

    result: Any = shardloss.linear_distillation_loss(
        *head(student), *head(teacher), ids[:, 1:], **OPTIONS[divergence]
    )
    return result.loss.to_local()


def plain_loss(
    student: Any, teacher: Any, ids: Tensor, divergence: str, dtype: torch.dtype
) -> Tensor:
    logits, theirs = (
        model(input_ids=ids[:, :-1], use_cache=False).logits.flatten(0, 1).to(dtype)
        for model in (student, teacher)
    )
    if divergence == "tv":
        return (logits.softmax(-1) - theirs.softmax(-1)).abs().sum(-1).mean() / 2
    q, p = ((each / TEMPERATURE).log_softmax(-1) for each in (logits, theirs))
    soft = F.kl_div(q, p, reduction="batchmean", log_target=True)
    return TEMPERATURE**2 * soft + HARD_WEIGHT * F.cross_entropy(logits, ids[:, 1:].flatten())


def run(args: argparse.Namespace, mesh: DeviceMesh | None, batches: Tensor) -> launch.Run:
    # Without dropout, so that the two runs can be compared.
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(batches.device).eval()
        for name in (args.model, args.teacher)
    )
    if mesh is not None:  # it shards each head, and an embedding that is tied to it
        use_fused_head(student, mesh)
        use_fused_head(teacher, mesh)
    teacher.requires_grad_(False)

    name = "plain PyTorch" if mesh is None else "shardloss fused heads"
    plain = partial(plain_loss, dtype=torch.float64 if args.float64 else torch.float32)
    loss_of = partial(plain if mesh is None else fused_loss, student, teacher)

    def loss_and_backward(ids: Tensor) -> Tensor:
        loss = loss_of(ids, args.divergence)
        loss.backward()
        return loss

    @torch.no_grad()
    def acceptance() -> float:
        """The share of the student's drafts that speculative sampling would accept."""
        return 1 - sum(loss_of(ids, "tv").item() for ids in batches[-TEST_BATCHES:]) / TEST_BATCHES

    before = acceptance()
    optimizer = torch.optim.AdamW(student.parameters(), lr=args.lr, foreach=False)
    result = launch.train(name, loss_and_backward, optimizer, batches[:-TEST_BATCHES])
    launch.say(f"{name}: acceptance rate {before:.4f} before, {acceptance():.4f} after")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="name or folder")
    parser.add_argument("--teacher", default="openai-community/gpt2", help="name or folder")
    parser.add_argument(
        "--divergence", choices=OPTIONS, default="kl", help="tv suits a draft model"
    )
    parser.add_argument("--float64", action="store_true", help="for the plain run's loss")
    args, mesh, batches = pretrained.start(parser, "distil.png", TEST_BATCHES)
    runs = [run(args, each, batches) for each in (mesh, None)]
    name = f"{Path(args.teacher).name} into {Path(args.model).name}, {args.divergence.upper()}"
    pretrained.finish(runs, name, mesh, args.plot)


if __name__ == "__main__":
    main()

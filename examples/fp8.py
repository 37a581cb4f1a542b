"""Trains with a bfloat16 head, with `fp8_backward=True`, and with plain FP8, over several seeds.

    python examples/fp8.py

It trains a small model from scratch and fine-tunes a pretrained one, and plots their validation
losses on all tokens and on rare ones. It runs on the CPU, which uses FP8's numbers at any size. A
GPU would keep 16 bits for batches that are this small.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import shardloss

LENGTH = 64  # tokens of a sequence
RARE = 3  # times in the training text, at most
EVALUATIONS = 4


def in_fp8(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    scale = tensor.abs().max().float() / torch.finfo(dtype).max
    return (tensor.float() / scale).to(dtype).float() * scale


class PlainFp8Linear(torch.autograd.Function):
    """The usual recipe: an e5m2 gradient and e4m3 operands, with one scale for each tensor."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(input, weight)
        return F.linear(input, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        input, weight = (in_fp8(tensor, torch.float8_e4m3fn) for tensor in ctx.saved_tensors)
        grad = in_fp8(grads[0], torch.float8_e5m2)
        return grad @ weight, grad.T @ input


def plain_fp8(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return shardloss.cross_entropy(PlainFp8Linear.apply(hidden, weight), target)


HEADS: dict[str, Callable[..., Tensor]] = {
    "bfloat16": shardloss.linear_cross_entropy,
    "fp8_backward": partial(shardloss.linear_cross_entropy, fp8_backward=True),
    "plain FP8": plain_fp8,
}


def head_operands(model: Any, windows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    hidden = model.base_model(windows[:, :-1], use_cache=False).last_hidden_state
    return hidden.flatten(0, 1), model.lm_head.weight, windows[:, 1:].flatten()


class Text:
    """Sequences to train on, and `held_out` others from all over the text."""

    def __init__(self, tokens: Tensor, held_out: int) -> None:
        windows = tokens.unfold(0, LENGTH + 1, LENGTH + 1)
        windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
        self.validation = windows[:held_out]
        self.training = windows[held_out:]
        counts = self.training.flatten().bincount(minlength=int(tokens.max()) + 1)
        self.is_rare = counts[self.validation[:, 1:].flatten()] <= RARE

    @torch.no_grad()
    def losses(self, model: Any) -> list[float]:
        """Return the float32 loss on all held-out tokens, and on the rare ones."""
        operands = head_operands(model.eval(), self.validation)
        losses = shardloss.linear_cross_entropy(*operands, reduction="none")
        return [losses.mean().item(), losses[self.is_rare].mean().item()]


def train(model: Any, head: str, text: Text, steps: int, batch: int, rate: float) -> Tensor:
    """Return both validation losses at each evaluation. The model stays in float32."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps * EVALUATIONS)
    curve = []
    for batches in torch.randint(len(text.training), (EVALUATIONS, steps, batch)):
        for chosen in batches:
            hidden, weight, target = head_operands(model.train(), text.training[chosen])
            HEADS[head](hidden.bfloat16(), weight.bfloat16(), target).backward()
            optimizer.step()
            optimizer.zero_grad()
            decay.step()
        curve.append(text.losses(model))
    return torch.tensor(curve)


def compare(
    title: str, make_model: Callable[[], Any], text: Text, seeds: int, axes: Any, **schedule: Any
) -> None:
    """Each seed gives all heads the same first weights, batches and dropout."""
    curves: dict[str, list[Tensor]] = {head: [] for head in HEADS}
    for seed, head in tqdm([(seed, head) for seed in range(seeds) for head in HEADS], desc=title):
        torch.manual_seed(seed)
        curves[head].append(train(make_model(), head, text, **schedule))
    steps = torch.arange(1, EVALUATIONS + 1) * schedule["steps"]
    kinds = f"all {len(text.is_rare)} tokens", f"{int(text.is_rare.sum())} rare tokens"
    for index, (axis, kind) in enumerate(zip(axes, kinds, strict=True)):
        print(f"{title}, {kind}: each seed's last loss, and its difference from bfloat16's")
        baseline = torch.stack(curves["bfloat16"])[:, -1, index]
        for head, style in zip(HEADS, ("-", "--", ":"), strict=True):
            losses = torch.stack(curves[head])[..., index]
            pairs = zip(losses[:, -1], losses[:, -1] - baseline, strict=True)
            print(f"  {head:14}" + "".join(f"{loss:9.4f} ({gap:+.4f})" for loss, gap in pairs))
            axis.plot(steps, losses.mean(0), style, label=head)
            axis.fill_between(steps, losses.amin(0), losses.amax(0), alpha=0.15)
        axis.set(title=f"{title}: {kind}", xlabel="step", ylabel="validation loss")
        axis.legend()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="name or folder")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100, help="between evaluations, from scratch")
    parser.add_argument("--plot", type=Path, default=Path("results/fp8.png"))
    args = parser.parse_args()
    if min(args.seeds, args.steps) < 1:
        parser.error("--seeds and --steps must be at least 1")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # many are repeated
    words = " ".join(paragraphs).split()
    tokens = torch.tensor(tokenizer(" ".join(words), verbose=False).input_ids)
    figure = Figure(figsize=(10, 7), layout="constrained")
    top, bottom = figure.subplots(2, 2)

    vocabulary, renumbered = tokens.unique(return_inverse=True)
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 3}
    config = LlamaConfig(vocab_size=len(vocabulary), num_hidden_layers=2, **sizes)
    small = partial(AutoModelForCausalLM.from_config, config)
    schedule = {"steps": args.steps, "batch": 6, "rate": 3e-3}
    compare("From scratch", small, Text(renumbered, 96), args.seeds, top, **schedule)

    real = partial(AutoModelForCausalLM.from_pretrained, args.model, dtype=torch.float32)
    schedule = {"steps": -(-args.steps // 12), "batch": 2, "rate": 1e-4}
    compare(Path(args.model).name, real, Text(tokens, 24), args.seeds, bottom, **schedule)
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=90)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()

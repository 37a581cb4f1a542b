"""GRPO with top-p sampling, and the gap between the sampler's and the trainer's log-probabilities.

    torchrun --standalone --nproc-per-node 2 examples/grpo.py

The model is rewarded for avoiding the letter e. The sampler decodes token by token from whole
float32 logits. The trainer scores all tokens at once through a sharded head. Both give the head
bfloat16 operands, and run the body in float32, so that the gap is the head's. The model may neither
scale nor cap its logits.
"""

import argparse
import inspect
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import launch
import shardloss
from shardloss.integrations.transformers import clip_grad_norm_, use_fused_head

TOPICS = ["a dog", "the moon", "a city", "music", "rain"]
TOP_K, IGNORED = 64, -100  # top-k bounds the sets, as it must in vLLM


class Rollout(NamedTuple):
    """Each field starts with [samples, length]."""

    ids: Tensor
    kept: Tensor
    logprob: Tensor
    logits: Tensor


def top_p(logits: Tensor, p: float) -> Tensor:
    """The fewest of the likeliest ids that reach `p`, padded."""
    top = logits.topk(min(TOP_K, logits.shape[-1]))
    probabilities = top.values.softmax(-1)
    return top.indices.masked_fill(probabilities.cumsum(-1) - probabilities >= p, IGNORED)


@torch.no_grad()
def sample(model: Any, prompts: Tensor, length: int, p: float) -> Rollout:
    weight = model.get_output_embeddings().weight.full_tensor().bfloat16().float()
    # transformers has renamed this argument.
    is_renamed = "cache" in inspect.signature(model.base_model.forward).parameters
    cache = {"cache" if is_renamed else "past_key_values": DynamicCache(config=model.config)}
    ids, steps = prompts, []
    for _ in range(length):
        output = model.base_model(input_ids=ids, use_cache=True, **cache)
        logits = F.linear(output.last_hidden_state[:, -1].bfloat16().float(), weight)
        kept = top_p(logits, p)
        kept_ids = kept.where(kept != IGNORED, kept[:, :1])
        masked = torch.full_like(logits, -torch.inf).scatter(
            1, kept_ids, logits.gather(1, kept_ids)
        )
        ids = masked.softmax(-1).multinomial(1)
        logprob = shardloss.token_stats(masked, ids[:, 0], invariant=True).logprob
        steps.append((ids[:, 0], kept, logprob, logits))
    return Rollout._make(torch.stack(each, 1) for each in zip(*steps, strict=True))


def replay(
    model: Any, prompts: Tensor, rollout: Rollout, target: Tensor, mesh: DeviceMesh
) -> tuple[Tensor, dict[str, float]]:
    """The log-probabilities to train on, and the mean gap of each way to compute them."""
    ids = torch.cat([prompts, rollout.ids[:, :-1]], 1)
    hidden = model.base_model(input_ids=ids, use_cache=False).last_hidden_state
    weight = model.get_output_embeddings().weight
    where: dict[str, Any] = {"group": mesh, "vocab_size": len(weight)}

    def of_head(**options: Any) -> Tensor:
        states, rows = hidden[:, -target.shape[1] :], weight.to_local()
        with torch.autocast(mesh.device_type, torch.bfloat16):
            return shardloss.linear_token_stats(states, rows, target, **where, **options).logprob

    def of_same_logits(**options: Any) -> Tensor:
        shard = rollout.logits.chunk(mesh.size(), -1)[mesh.get_local_rank()]
        return shardloss.token_stats(
            shard, target, support=rollout.kept, **where, **options
        ).logprob

    logprob = of_head(support=rollout.kept)
    with torch.no_grad():
        ways = {
            "rounded logits": of_head(logits_dtype=torch.bfloat16),
            "support, rounded logits": of_head(support=rollout.kept, logits_dtype=torch.bfloat16),
            "support, float32 logits": logprob,
            "support, on the sampler's logits": of_same_logits(),
            "the same, invariant": of_same_logits(invariant=True),
        }
        gaps = {name: (each - rollout.logprob)[target != IGNORED] for name, each in ways.items()}
    return logprob, {name: each.abs().mean().item() for name, each in gaps.items()}


def train(args: argparse.Namespace, mesh: DeviceMesh) -> list[dict[str, float]]:
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    use_fused_head(model.to(mesh.device_type).eval(), mesh)  # it shards the head
    optimizer, history = torch.optim.AdamW(model.parameters(), args.lr, foreach=False), []
    end = IGNORED if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    torch.manual_seed(0)  # every rank must draw the same samples
    for step in range(args.steps):
        prompt = tokenizer(f"Here is one sentence about {TOPICS[step % len(TOPICS)]}:").input_ids
        prompts = torch.tensor([prompt] * args.samples, device=mesh.device_type)
        rollout = sample(model, prompts, args.length, args.top_p)
        ends = (rollout.ids == end).int()
        target = rollout.ids.masked_fill(ends.cumsum(1) > ends, IGNORED)

        texts = [tokenizer.decode(row[row != IGNORED]) for row in target]
        rewards = rollout.logprob.new_tensor(
            [-x.lower().count("e") / max(len(x), 1) for x in texts]
        )
        advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
        logprob, gaps = replay(model, prompts, rollout, target, mesh)
        ratio = (logprob - rollout.logprob).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        (-gain[target != IGNORED].mean()).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        history.append({"reward": rewards.mean().item(), **gaps})
        if dist.get_rank() == 0:
            print(f"step {step + 1}: reward {rewards.mean():.3f}, {texts[0]!r}", flush=True)
    return history


def report(history: list[dict[str, float]], title: str, path: Path) -> None:
    figure, steps = Figure(figsize=(10, 4), layout="constrained"), range(1, len(history) + 1)
    gaps, rewards = figure.subplots(1, 2, width_ratios=[2, 1])
    for name in list(history[0])[1:]:
        values = [each[name] for each in history]
        gaps.plot(steps, values, label=name)
        print(f"mean gap with {name}: {sum(values) / len(values):.1e}")
    gaps.set_yscale("symlog", linthresh=1e-8)
    gaps.set(xlabel="step", ylabel="mean |trainer - sampler|", title=title, ylim=(-2e-9, 1))
    figure.legend(loc="outside lower center", ncols=5, fontsize="small")
    rewards.plot(steps, [each["reward"] for each in history], color="black")
    rewards.set(xlabel="step", ylabel="reward: minus the share of the letter e")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"wrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder")
    add("--steps", type=int, default=20)
    add("--samples", type=int, default=8, help="per prompt")
    add("--length", type=int, default=16, help="new tokens per sample")
    add("--top-p", type=float, default=0.9)
    add("--lr", type=float, default=2e-5)
    add("--plot", type=Path, default=Path("results/grpo.png"))
    args = parser.parse_args()
    if min(args.steps, args.samples - 1, args.length) < 1 or not 0 < args.top_p <= 1:
        parser.error("--steps and --length must be at least 1, --samples 2, and --top-p in (0, 1]")
    mesh = launch.start()
    history = train(args, mesh)
    if dist.get_rank() == 0:
        where = f"{mesh.size()} {mesh.device_type.upper()} ranks"
        report(history, f"{Path(args.model).name}, top-p {args.top_p}, {where}", args.plot)
    launch.stop()


if __name__ == "__main__":
    main()

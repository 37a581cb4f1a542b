"""Fine-tunes a Hugging Face model twice, with the sharded fused head and with its stock loss.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py

It plots both loss curves. The default text is the language reference that ships with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import launch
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


def plot(runs: list[launch.Run], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axis = figure.subplots()
    for each, style in zip(runs, ("o", "-"), strict=True):
        label = f"{each.name}: {each.step_ms:.0f} ms a step, {each.peak_mib:.0f} MiB peak"
        axis.plot(range(1, len(each.losses) + 1), each.losses, style, label=label)
    axis.set(xlabel="step", ylabel="loss", title=title)
    axis.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder"
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=128, help="tokens per sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--plot", type=Path, default=Path("results/finetune.png"))
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    try:
        text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read --text: {error}")

    mesh = launch.start()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    batches = launch.windows(tokens, args.steps, args.batch, args.length).to(mesh.device_type)
    runs = [run(args.model, each, batches, args.lr) for each in (mesh, None)]
    difference = launch.compare(*runs)
    if dist.get_rank() == 0:
        where = f"{mesh.size()} {mesh.device_type.upper()} ranks"
        plot(
            runs,
            f"{Path(args.model).name}, {where}: largest difference {difference:.1e}",
            args.plot,
        )
        print(f"wrote {args.plot}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

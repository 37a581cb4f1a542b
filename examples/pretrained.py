"""What the examples on Hugging Face models share: their options, their text and their plot."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoTokenizer

import launch


def start(
    parser: argparse.ArgumentParser, plot: str, spare: int = 0
) -> tuple[argparse.Namespace, DeviceMesh, Tensor]:
    """Returns the options, the ranks, and `spare` batches more than there are steps."""
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's reference")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=128, help="tokens per sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--plot", type=Path, default=Path("results", plot))
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    try:
        text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read --text: {error}")

    mesh = launch.start()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    batches = launch.windows(tokens, args.steps + spare, args.batch, args.length)
    return args, mesh, batches.to(mesh.device_type)


def _plot(runs: list[launch.Run], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axis = figure.subplots()
    for each, style in zip(runs, ("o", "-"), strict=True):
        label = f"{each.name}: {each.step_ms:.0f} ms a step, {each.peak_mib:.0f} MiB peak"
        axis.plot(range(1, len(each.losses) + 1), each.losses, style, label=label)
    axis.set(xlabel="step", ylabel="loss", title=title)
    axis.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def finish(runs: list[launch.Run], name: str, mesh: DeviceMesh, path: Path) -> None:
    difference = launch.compare(*runs)
    if dist.get_rank() == 0:
        where = f"{mesh.size()} {mesh.device_type.upper()} ranks"
        _plot(runs, f"{name}, {where}: largest difference {difference:.1e}", path)
        print(f"wrote {path}")
    launch.stop()

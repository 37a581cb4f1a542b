"""`python -m shardloss bench`."""

import argparse
import importlib.util
import json
from pathlib import Path

import torch
import torch.distributed as dist

from shardloss._commands import machine
from shardloss._commands.bench import cases, plots, tables, targets
from shardloss._commands.bench.contenders import CONTENDERS
from shardloss._commands.bench.inputs import PADDING, Inputs
from shardloss._commands.bench.trial import Trial
from shardloss._contract.options import MAX_VOCAB_SIZE

SUMMARY = "time forward plus backward beside PyTorch and the installed peers, with peak memory"
# Rounds, and seconds in a turn. With turns, a drift in the machine's speed hits all contenders.
_TURNS = {"cpu": (5, 0.6), "cuda": (3, 0.05)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    suites = ", ".join(cases.SUITES)
    add(
        "suite",
        nargs="?",
        choices=cases.SUITES,
        metavar="SUITE",
        help=f"default: one shape. {suites}",
    )
    add("--tokens", type=int, metavar="N", help="in a call")
    add("--vocab", type=int, metavar="V", help="classes of the whole vocabulary")
    add("--hidden", type=int, metavar="H", help="the head's; without a suite, it adds the heads")
    add("--dtype", choices=["bfloat16", "float16", "float32"])
    add("--out", type=Path, default=Path("results"), metavar="FOLDER", help="default: results")
    add("--small", action="store_true", help="tiny shapes, to test this command")
    add("--without", action="append", default=[], choices=CONTENDERS, metavar="CONTENDER")


def _chosen(
    parser: argparse.ArgumentParser, args: argparse.Namespace, device: str
) -> list[cases.Case]:
    for name, least in [("tokens", 1), ("vocab", PADDING + 1), ("hidden", 1)]:
        if (value := getattr(args, name)) is not None and value < least:
            parser.error(f"--{name} must be at least {least}, got {value}")
    if (args.vocab or 0) > MAX_VOCAB_SIZE:
        parser.error(f"--vocab must be at most {MAX_VOCAB_SIZE}, got {args.vocab}")
    shape = args.tokens, args.vocab, args.hidden, args.dtype and getattr(torch, args.dtype)
    if args.suite is None:
        return cases.reshaped(cases.one_shape(device, with_heads=bool(args.hidden)), *shape)
    chosen = cases.SUITES[args.suite]
    if args.hidden and not any(case.hidden for case in chosen):
        parser.error(f"the suite {args.suite} has no head, so --hidden does not apply")
    if device == "cpu" and not (args.small or args.tokens or args.suite.startswith("cpu")):
        parser.error(f"the suite {args.suite} needs a GPU, or fewer --tokens")
    return cases.reshaped(chosen, *shape) if any(shape) else chosen


class _Results:
    """Rewritten after every turn, so that a run that is cut short leaves what it has."""

    def __init__(
        self, args: argparse.Namespace, chosen: list[cases.Case], on: machine.Machine
    ) -> None:
        self.suite, self.small, self.chosen, self.machine = args.suite, args.small, chosen, on
        self.path = args.out / (args.suite or "bench")
        self.rows: list[tables.Row] = []

    def verdicts(self) -> list[str]:
        """The targets are for a suite's own shapes."""
        as_defined = self.chosen is cases.SUITES.get(self.suite) and not self.small
        return targets.verdicts(self.suite, self.rows) if as_defined else []

    def save(self) -> None:
        tables.add_shares(self.rows)
        facts = {"small": self.small, "rows": self.rows, "targets": self.verdicts()}
        self.path.with_suffix(".json").write_text(
            json.dumps(self.machine._asdict() | facts, indent=1) + "\n"
        )
        self.path.with_suffix(".md").write_text(tables.markdown(self.rows, self.machine))
        tables.write_csv(self.rows, self.machine, self.path.with_suffix(".csv"))

    def plot(self) -> None:
        if importlib.util.find_spec("matplotlib"):
            title = (
                f"{self.machine.device}, {self.machine.ranks} rank(s), torch {torch.__version__}"
            )
            plots.plot(self.chosen, self.rows, title, self.path.with_suffix(".png"))


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    on_cpu = (args.suite or "").startswith("cpu") or not torch.cuda.is_available()
    device = "cpu" if on_cpu else "cuda"
    chosen = _chosen(parser, args, device)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be written: {error}")
    rounds, seconds = (1, 0) if args.small else _TURNS[device]

    with machine.ranks_on(device) as mesh:
        # Or a rank may load another's compiled loss_parallel from the disk, and compute nonsense.
        torch.compiler.config.cache_key_tag = f"rank {dist.get_rank()}"
        results, leads = _Results(args, chosen, machine.describe(device)), dist.get_rank() == 0
        machine.say("\n".join([*results.machine.lines(), tables.HEADING]))
        for batch in cases.batches(chosen):
            trials = []
            for case in batch:
                inputs = Inputs(case.shrunk() if args.small else case, mesh)
                trials += [
                    Trial(name, inputs) for name in case.contenders if name not in args.without
                ]
            results.rows += [trial.row for trial in trials]
            for trial in trials * rounds:
                torch.set_num_threads(trial.inputs.case.threads)
                trial.run_round(seconds)
                if leads:
                    results.save()
            if leads:
                print(tables.text([trial.row for trial in trials]), flush=True)
                results.plot()
        written = ", ".join(map(str, sorted(args.out.glob(f"{results.path.name}.*"))))
        machine.say("\n".join([*results.verdicts(), f"Wrote {written}"]))
    return int(any("error" in row and "shardloss" in row["contender"] for row in results.rows))

"""`python -m shardloss bench`."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardloss._bench import memory
from shardloss._bench.contenders import CONTENDERS
from shardloss._bench.inputs import PADDING, Case, Inputs
from shardloss._bench.results import COLUMNS, Results
from shardloss._bench.suites import DEFAULTS, SUITES
from shardloss._bench.tables import sections
from shardloss._bench.trial import ONCE, PACES, Pace, Trial, is_our_failure
from shardloss._buffer.options import MAX_VOCAB_SIZE
from shardloss._self_check import machine, shared_gpu
from shardloss._self_check.machine import UsageError

SUMMARY = "time forward plus backward beside PyTorch and the installed peers, with memory and error"
LEAST_SIZES = {"tokens": 1, "vocab": PADDING + 1, "hidden": 1}


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that the scripts in bench/ share with this command."""
    add = parser.add_argument
    add("--out", type=Path, default="results", metavar="FOLDER", help="default: results")
    add("--small", action="store_true", help="as little work as tests this command")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    suites = f"default: the loss and the head at one shape. {', '.join(SUITES)}"
    add("suites", nargs="*", metavar="SUITE", help=suites)
    add("--tokens", type=int, metavar="N", help="in a call")
    add("--vocab", type=int, metavar="V", help="classes of the whole vocabulary")
    add("--hidden", type=int, metavar="H", help="the head's hidden size")
    add("--dtype", choices=["bfloat16", "float16", "float32"])
    add("--without", action="append", default=[], choices=CONTENDERS, metavar="CONTENDER")
    add_output_arguments(parser)


def _check_arguments(args: argparse.Namespace, device: str) -> None:
    for name, least in LEAST_SIZES.items():
        if (value := getattr(args, name)) is not None and value < least:
            raise UsageError(f"--{name} must be at least {least}, got {value}")
    if (args.vocab or 0) > MAX_VOCAB_SIZE:
        raise UsageError(f"--vocab must be at most {MAX_VOCAB_SIZE}, got {args.vocab}")
    for suite in args.suites:
        if suite not in SUITES:
            raise UsageError(f"a suite must be among {', '.join(SUITES)}, got {suite!r}")
        if device == "cuda" and suite.startswith("cpu"):
            raise UsageError("the suites for a CPU and those for a GPU need a command each")
        if device == "cpu" and not (args.small or args.tokens or suite.startswith("cpu")):
            raise UsageError(f"the suite {suite} needs a GPU, or fewer --tokens")
        if args.hidden and not any(case.hidden for case in SUITES[suite]):
            raise UsageError(f"the suite {suite} has no head, so --hidden does not apply")
        if SUITES[suite][0].own_tokens and os.environ.get("WORLD_SIZE", "1") == "1":
            raise UsageError(
                f"the suite {suite} needs several ranks, since FSDP shards nothing on one: "
                f"torchrun --standalone --nproc-per-node 2 -m shardloss bench {suite}"
            )
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--out must be a folder that can be written: {error}") from None


def _batches(suite: list[Case], args: argparse.Namespace) -> list[list[Case]]:
    """Return the cases at the user's sizes, grouped as they take turns. A repeated one goes."""
    cases: dict[str, Case] = {}
    for case in suite:
        case = case._replace(
            tokens=args.tokens or case.tokens,
            hidden=case.hidden and (args.hidden or case.hidden),
            vocab=args.vocab or case.vocab,
            dtype=getattr(torch, args.dtype or case.dtype_name),
            contenders=tuple(name for name in case.contenders if name not in args.without),
        )
        case = case.shrunk() if args.small else case
        cases.setdefault(case.name, case)
    batches: list[list[Case]] = []
    for case in cases.values():
        batches.append([*batches.pop(), case] if case.beside_previous else [case])
    return batches


def trials_of(cases: list[Case], mesh: DeviceMesh) -> list[Trial]:
    """Return a trial for each contender of each case."""
    torch.compiler.reset()  # or after a few shapes it would stop compiling
    inputs = {case: Inputs(case, mesh) for case in cases}
    return [Trial(name, inputs[case]) for case in cases for name in case.contenders]


def run_in_turns(trials: list[Trial], results: Results, pace: Pace) -> None:
    """Time the trials. The files follow every turn, so a run that is cut short leaves its rows.

    Only rows may outlive this call: NCCL cannot end a group while a graph holds its collective.
    """
    rows = [trial.row for trial in trials]
    results.rows += rows
    for trial in trials * pace.rounds:
        torch.set_num_threads(trial.inputs.case.threads)
        trial.take_turn(pace)
        if dist.get_rank() == 0:
            results.save()
    machine.say(sections(rows, COLUMNS))


def main(args: argparse.Namespace) -> int:
    wants_gpu = not args.suites or not all(suite.startswith("cpu") for suite in args.suites)
    device = "cuda" if wants_gpu and torch.cuda.is_available() else "cpu"
    _check_arguments(args, device)
    suites = {name: SUITES[name] for name in args.suites} or {"bench": DEFAULTS[device]}
    sizes = [f"{name}{size}" for name in LEAST_SIZES if (size := getattr(args, name))]
    changes = list(filter(None, [*sizes, args.dtype, "small" * args.small]))
    pace = ONCE if args.small else PACES[device]
    failed = False
    with machine.ranks_on(device) as mesh, memory.old_objects_frozen():
        # Or a rank may load another's compiled loss_parallel from the disk, and compute nonsense.
        torch.compiler.config.cache_key_tag = f"rank {dist.get_rank()}"
        if device == "cuda" and not machine.has_own_gpu():
            shared_gpu.stage_gathers_on_the_host()
        described = machine.describe(device)
        machine.say("\n".join(described.lines()))
        for name, suite in suites.items():
            machine.say(f"\n# {name}\n")
            results = Results(args.out, name, changes, described)
            for batch in _batches(suite, args):
                run_in_turns(trials_of(batch, mesh), results, pace)
            if dist.get_rank() == 0:
                print(f"Wrote {results.path}.csv, .json and .md", results.plot(), sep="\n")
            failed |= any(map(is_our_failure, results.rows))
        if machine.has_own_gpu():
            (outside,) = machine.largest([memory.outside_allocator()], device)
            machine.say(f"In use outside PyTorch's allocator at the end: {outside / 2**20:.0f} MiB")
    return int(failed)

"""`python -m shardloss bench`."""

import argparse
import os

import torch
import torch.distributed as dist

from shardloss._bench import memory
from shardloss._bench.arguments import SIZES, add_out, add_small
from shardloss._bench.contenders import CONTENDERS
from shardloss._bench.inputs import Case
from shardloss._bench.results import SuiteResults
from shardloss._bench.suites import DEFAULTS, SUITES
from shardloss._bench.trial import ONCE, PACES, is_our_failure, trials_of
from shardloss._self_check import machine
from shardloss._self_check.machine import UsageError

SUMMARY = "time forward plus backward beside PyTorch and the installed peers, with memory and error"
SUITES_HELP = f"default: the loss and the head at one shape. {', '.join(SUITES)}"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokens", type=SIZES["tokens"], help="in a call")
    add("--vocab", type=SIZES["vocab"], help="the size of the whole vocabulary")
    add("--hidden", type=SIZES["hidden"], help="the head's hidden size")
    add("--dtype", choices=["bfloat16", "float16", "float32"])
    add("--without", action="append", default=[], choices=CONTENDERS, metavar="CONTENDER")
    add_out(parser)
    add_small(parser)


def _check_suites(args: argparse.Namespace, device: str) -> None:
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


def run_suites(suites: dict[str, list[Case]], device: str, args: argparse.Namespace) -> int:
    """Return the exit status, which is 1 if a call of shardloss failed."""
    sizes = [f"{name}{size}" for name in SIZES if (size := getattr(args, name))]
    changes = list(filter(None, [*sizes, args.dtype, "small" * args.small]))
    pace = ONCE if args.small else PACES[device]
    failed = False
    with machine.ranks_on(device) as mesh, memory.old_objects_frozen():
        # Or a rank may load another's compiled loss_parallel from the disk, and compute nonsense.
        torch.compiler.config.cache_key_tag = f"rank {dist.get_rank()}"
        if device == "cuda" and not machine.has_own_gpu():
            machine.stage_gathers_on_the_host()
        described = machine.describe(device)
        machine.say("\n".join(described.lines()))
        for name, suite in suites.items():
            machine.say(f"\n# {name}\n")
            results = SuiteResults(args.out, name, changes, described)
            for batch in _batches(suite, args):
                results.take_turns(trials_of(batch, mesh), pace)
            if dist.get_rank() == 0:
                print(f"Wrote {results.path}.csv, .json and .md", results.plot(), sep="\n")
            failed |= any(map(is_our_failure, results.rows))
        if machine.has_own_gpu():
            (outside,) = machine.largest([memory.outside_allocator()], device)
            machine.say(f"In use outside PyTorch's allocator at the end: {outside / 2**20:.0f} MiB")
    return int(failed)


def main(args: argparse.Namespace) -> int:
    wants_gpu = not args.suites or not all(suite.startswith("cpu") for suite in args.suites)
    device = "cuda" if wants_gpu and torch.cuda.is_available() else "cpu"
    _check_suites(args, device)
    suites = {name: SUITES[name] for name in args.suites} or {"bench": DEFAULTS[device]}
    return run_suites(suites, device, args)

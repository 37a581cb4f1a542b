"""The command line of `bench`, and the cases that it asks for."""

import argparse
import os
from pathlib import Path

import torch

from shardloss._bench import cases
from shardloss._bench.contenders import CONTENDERS
from shardloss._bench.inputs import PADDING
from shardloss._buffer.options import MAX_VOCAB_SIZE
from shardloss._self_check.machine import UsageError

_SHAPE = ("tokens", "vocab", "hidden", "dtype")


def _suite(name: str) -> str:
    """Before Python 3.12, argparse's `choices` refuses an empty list."""
    if name not in cases.SUITES:
        raise argparse.ArgumentTypeError(f"must be among {', '.join(cases.SUITES)}, got {name!r}")
    return name


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    suites = f"default: the loss and the head at one shape. {', '.join(cases.SUITES)}"
    add("suites", nargs="*", type=_suite, metavar="SUITE", help=suites)
    add("--tokens", type=int, metavar="N", help="in a call")
    add("--vocab", type=int, metavar="V", help="classes of the whole vocabulary")
    add("--hidden", type=int, metavar="H", help="the head's hidden size")
    add("--dtype", choices=["bfloat16", "float16", "float32"])
    add("--out", type=Path, default=Path("results"), metavar="FOLDER", help="default: results")
    add("--small", action="store_true", help="tiny shapes, to test this command")
    add("--without", action="append", default=[], choices=CONTENDERS, metavar="CONTENDER")


def changes(args: argparse.Namespace) -> list[str]:
    """What the arguments change in a suite's shapes, as in `["tokens128", "float32"]`."""
    given = {name: value for name in _SHAPE if (value := getattr(args, name))}
    words = [value if name == "dtype" else f"{name}{value}" for name, value in given.items()]
    return words + ["small"] * args.small


def device_for(args: argparse.Namespace) -> str:
    for_cpu = {suite.startswith("cpu") for suite in args.suites}
    if not torch.cuda.is_available() or for_cpu == {True}:
        return "cpu"
    if True in for_cpu:
        raise UsageError("the suites for a CPU and those for a GPU need a command each")
    return "cuda"


def chosen(args: argparse.Namespace, device: str) -> dict[str, list[cases.Case]]:
    """The cases of each suite that is named, or those of one shape under the name "bench"."""
    for name, least in [("tokens", 1), ("vocab", PADDING + 1), ("hidden", 1)]:
        if (value := getattr(args, name)) is not None and value < least:
            raise UsageError(f"--{name} must be at least {least}, got {value}")
    if (args.vocab or 0) > MAX_VOCAB_SIZE:
        raise UsageError(f"--vocab must be at most {MAX_VOCAB_SIZE}, got {args.vocab}")
    for suite in args.suites:
        _check_suite(suite, args, device)
    suites = {name: cases.SUITES[name] for name in args.suites} or {
        "bench": cases.one_shape(device)
    }
    if not changes(args):
        return suites
    dtype = args.dtype and getattr(torch, args.dtype)
    sizes = {"tokens": args.tokens, "classes": args.vocab, "hidden": args.hidden, "dtype": dtype}
    given = {name: size for name, size in sizes.items() if size}
    return {name: cases.reshaped(suite, given, args.small) for name, suite in suites.items()}


def _check_suite(suite: str, args: argparse.Namespace, device: str) -> None:
    if args.hidden and not any(case.hidden for case in cases.SUITES[suite]):
        raise UsageError(f"the suite {suite} has no head, so --hidden does not apply")
    if device == "cpu" and not (args.small or args.tokens or suite.startswith("cpu")):
        raise UsageError(f"the suite {suite} needs a GPU, or fewer --tokens")
    alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    if alone and any(case.own_tokens for case in cases.SUITES[suite]):
        raise UsageError(
            f"the suite {suite} needs several ranks, since FSDP shards nothing on one: "
            f"torchrun --standalone --nproc-per-node 2 -m shardloss bench {suite}"
        )

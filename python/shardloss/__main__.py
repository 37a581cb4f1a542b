"""Checks and times shardloss on this machine. Run it alone, or under torchrun for several ranks."""

import argparse
import sys

from shardloss._bench import run as bench
from shardloss._self_check import machine
from shardloss._self_check import run as check


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m shardloss", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help=check.SUMMARY, description=check.SUMMARY)
    of_bench = commands.add_parser("bench", help=bench.SUMMARY, description=bench.SUMMARY)
    of_bench.add_argument("suites", nargs="*", metavar="SUITE", help=bench.SUITES_HELP)
    bench.add_options(of_bench)
    args = parser.parse_args()
    try:
        return check.main() if args.command == "check" else bench.main(args)
    except machine.UsageError as error:
        parser.exit(2, f"{parser.prog} {args.command}: error: {error}\n")


if __name__ == "__main__":
    sys.exit(main())

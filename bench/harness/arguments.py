"""The arguments that `bench` shares with the scripts of a checkout."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from shardloss._bench.inputs import PADDING
from shardloss._buffer.options import MAX_VOCAB_SIZE


def integer_from(least: int, most: float = math.inf) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) <= most:
            raise ArgumentTypeError(f"must be from {least} to {most}, got {text}")
        return int(text)

    return integer


SIZES = {
    "tokens": integer_from(1),
    "vocab": integer_from(PADDING + 1, MAX_VOCAB_SIZE),
    "hidden": integer_from(1),
}


def _folder(text: str) -> Path:
    try:
        Path(text).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentTypeError(f"must be a folder that can be written: {error}") from None
    return Path(text)


def add_out(parser: ArgumentParser, default: str = "results") -> None:
    parser.add_argument("--out", type=_folder, default=default, help=f"default: {default}")


def add_small(parser: ArgumentParser) -> None:
    parser.add_argument("--small", action="store_true", help="as little work as tests this command")

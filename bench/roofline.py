"""Estimates forward plus backward on an H100, at real shapes, beside the peers. It needs no GPU.

    python bench/roofline.py
    python bench/roofline.py --tokens 2048 131072 --hidden 1024 8192 --ranks 1 4 8 --no-peers
    python bench/roofline.py --table       # the README's table
    python bench/roofline.py --recorded    # how good the estimate is

It starts itself under the emulator, whose dry run counts each launch at the card's roofline and
computes nothing. The times are estimates, and leave out the collectives and the host. This process
is rank 0, which has a full shard, and a fake process group stands in for the others. The
gradients' errors come from real steps of the same contenders, on a narrower head and one rank.
"""

import argparse
import ctypes
import gc
import itertools
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from checkout import ROOT

if __name__ == "__main__" and "CUDARUN" not in os.environ:
    _EMULATOR = str(ROOT / "tests/emulator/cudarun/run")
    os.environ["PTXRUN_SHARED_RACES"] = os.environ["PTXRUN_GLOBAL_RACES"] = "allow"  # for peers
    os.execv(_EMULATOR, [_EMULATOR, sys.executable, *sys.argv])

import cudarun  # type: ignore[import-not-found,unused-ignore]
import torch
import torch._inductor.config
from torch.distributed.device_mesh import DeviceMesh

import recorded
from compared import (
    CALLS,
    CONTENDERS,
    ESTIMATES,
    HIDDEN,
    TOKENS,
    VOCAB,
    Call,
    by_place,
    gradient_error,
    table,
)
from other_ranks import one_of
from shardloss._bench.cases import CUT_HEADS, Case
from shardloss._bench.head_contenders import chunk_length
from shardloss._bench.inputs import PADDING, Contender, Inputs, Skipped
from shardloss._bench.memory import old_objects_frozen, peak_bytes, wait_for_autograd
from shardloss._bench.tables import Row, absence, markdown_table
from shardloss._bench.trial import is_our_failure, noting_failure
from shardloss._self_check import machine

SHRINKING = 128  # of the hidden size and the vocabulary, for the steps that give the errors
NAME_WIDTH = 82


class Shape(NamedTuple):
    tokens: int
    hidden: int
    vocab: int
    ranks: int

    def __str__(self) -> str:
        return f"{self.tokens} x {self.hidden} x {self.vocab} / {self.ranks}"


SHAPES = [
    Shape(TOKENS, HIDDEN, VOCAB, 1),
    Shape(TOKENS, HIDDEN, VOCAB, 8),
    Shape(8192, 4096, 100352, 8),
    Shape(16384, 1024, 151936, 1),
]


def _launch_nanoseconds(size: float, flops: float) -> int:
    """What the emulator charges for one launch with 16-bit factors."""
    before = cudarun.counts()
    cudarun.runtime().cudarun_count_launch(ctypes.c_double(size), ctypes.c_double(flops), 2)
    return int((cudarun.counts() - before).nanoseconds)


def floor_ms(call: Call, shape: Shape) -> float:
    """At the emulator's own rates, with nothing for the launches."""
    logits = shape.tokens * -(-shape.vocab // shape.ranks)
    products = _launch_nanoseconds(0, call.products * 2 * logits * shape.hidden)
    passes = _launch_nanoseconds(call.bytes_per_logit * logits, 0)
    return (products + passes - 2 * _launch_nanoseconds(0, 0)) / 1e6


def _second_step(contender: Contender, inputs: Inputs) -> Row:
    """The first one compiles, and fills caches."""
    step = contender(inputs)
    step()
    wait_for_autograd("cuda")
    with peak_bytes("cuda") as peak:
        before = cudarun.counts()
        step()
        counts = cudarun.counts() - before
    figures = {"ms": counts.nanoseconds / 1e6, "launches": counts.launches, "waits": counts.syncs}
    chunk_size = chunk_length(inputs) if inputs.case.hidden else None
    return figures | {"peak_bytes": peak.bytes, "chunk_size": chunk_size}


def estimate(name: str, case: Case, mesh: DeviceMesh) -> Row:
    """The figures of one step, or the reason why there are none."""
    row: Row = {"contender": name}
    wait_for_autograd("cuda")
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()  # or the peak would depend on the blocks that others left
    with noting_failure(row), cudarun.dry():
        if name in CUT_HEADS:
            raise Skipped("the emulator cannot count the matmuls in its kernels")
        row |= _second_step(CONTENDERS[name], Inputs(case, mesh))
    return row


@cache
def _error(name: str, case: Case, chunk_size: int | None) -> Row:
    """With all tokens and the same ratio of the other sizes, every head cuts as many chunks."""
    hidden, classes = -(-case.hidden // SHRINKING), max(case.classes // SHRINKING, PADDING + 1)
    small = replace(case, name="", hidden=hidden, classes=classes, chunk_size=chunk_size)
    with torch._inductor.config.patch(inplace_buffers=False):  # they race in the emulator
        return gradient_error(name, small)


def rows_of(shape: Shape, name: str, with_peers: bool, with_errors: bool) -> list[Row]:
    call = CALLS[name]
    case, floor = call.case(*shape[:3]), floor_ms(call, shape)
    with one_of(shape.ranks) as mesh:
        names = call.contenders(shape.ranks) if with_peers else [call.ours]
        rows = [estimate(contender, case, mesh) for contender in names]
    for row in rows:
        row |= {**shape._asdict(), "call": name, "floor_ms": floor}
        if "ms" in row:
            row["over_floor"] = row["ms"] / floor
            chunk_size = row.pop("chunk_size")
            row |= _error(row["contender"], case, chunk_size) if with_errors else {}
    return rows


def _line(row: Row) -> str:
    error = f"{row['gradient_error']:10.2%}" if "gradient_error" in row else ""
    figures = absence(row) or (
        f"{row['ms']:10.2f}{row['over_floor']:10.2f}{row['launches']:10}{row['waits']:10}"
        f"{row['peak_bytes'] / 2**20:10.0f}{error}"
    )
    return f"    {row['contender']:{NAME_WIDTH}}{figures}"


def beside_the_records() -> str:
    """Return a Markdown table of the estimates for the calls that others have timed on GPUs."""
    lines = [["Call", "GPU", "Commit", "Recorded ms", "Estimated ms", "Ratio"]]
    with one_of(1) as mesh:
        for record in recorded.RECORDS:
            row = estimate(record.contender, record.case, mesh)
            figures = [f"{row['ms']:.2f}", f"{row['ms'] / record.ms:.2f}"] if "ms" in row else []
            cells = [record.case.name, record.gpu, record.commit, f"{record.ms:.2f}"]
            lines.append(cells + (figures or [str(absence(row)), ""]))
    return f"{recorded.CREDIT}\n\n{markdown_table(lines, text_columns=3)}"


def summary(ours: dict[Shape, list[Row]], names: list[str]) -> Iterator[str]:
    """A Markdown table of shardloss's estimated time over the floor, with the launches."""
    titles = [CALLS[name].title for name in names]
    yield f"| Tokens x hidden x classes / ranks | {' | '.join(titles)} |"
    yield "| --- |" + " ---: |" * len(names)
    for shape, rows in ours.items():
        cells = [f"{r['over_floor']:.2f}, {r['launches']}" if "ms" in r else "none" for r in rows]
        yield f"| {shape} | {' | '.join(cells)} |"


def _arguments() -> tuple[argparse.Namespace, list[Shape]]:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    grid = parser.add_argument_group(
        "a grid of all combinations, in place of the four usual shapes"
    )
    defaults = {"tokens": [TOKENS], "hidden": [HIDDEN], "vocab": [VOCAB], "ranks": [1, 8]}
    for name, default in defaults.items():
        grid.add_argument(f"--{name}", type=int, nargs="+", metavar="N", help=f"default: {default}")
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=list(CALLS))
    parser.add_argument("--no-peers", action="store_true", help="shardloss alone")
    parser.add_argument("--errors", action="store_true", help="of the gradients; takes minutes")
    parser.add_argument(
        "--table", action="store_true", help=f"update {ESTIMATES.name}, with errors"
    )
    parser.add_argument("--recorded", action="store_true", help="compare with others' records")
    parser.add_argument("--out", type=Path, default=Path("results"), help="for roofline.json")
    args = parser.parse_args()
    for name in defaults:
        least = PADDING + 1 if name == "vocab" else 1
        if min(values := getattr(args, name) or [least]) < least:
            parser.error(f"--{name} must be at least {least}, got {min(values)}")
    is_grid = any(getattr(args, name) for name in defaults)
    if args.table and is_grid:
        parser.error("--table takes the README's own shape")
    if not (is_grid or args.table):
        return args, SHAPES
    sizes = (getattr(args, name) or default for name, default in defaults.items())
    return args, [Shape(*each) for each in itertools.product(*sizes)]


def _save_estimates(versions: dict[str, str], rows: list[Row]) -> None:
    """The stored rows of other calls and contenders stay."""
    stored = json.loads(ESTIMATES.read_text())
    fields = "call", "ranks", "contender", "ms", "peak_bytes", "gradient_error"
    listed = ",\n".join(
        json.dumps({field: row[field] for field in fields if field in row})
        for row in by_place(stored["rows"] + rows).values()
    )
    named = json.dumps(stored["versions"] | versions)
    ESTIMATES.write_text(f'{{"versions": {named}, "rows": [\n{listed}\n]}}\n')


def main() -> int:
    args, shapes = _arguments()
    os.environ["SHARDLOSS_BACKEND"] = "triton"
    versions, rows, ours = machine.package_versions(), list[Row](), dict[Shape, list[Row]]()
    print("An estimate for an H100, in bfloat16. No time here was measured.")
    print("Versions:", ", ".join(f"{name} {version}" for name, version in versions.items()))
    if args.recorded:
        print(f"\n{beside_the_records()}")
        return 0
    args.out.mkdir(parents=True, exist_ok=True)
    headings = "ms", "/ floor", "Launches", "Waits", "Peak MiB", "Error"
    with old_objects_frozen():
        for shape in dict.fromkeys(shapes):
            print(f"\n{shape!s:{NAME_WIDTH + 4}}{''.join(f'{text:>10}' for text in headings)}")
            for name in args.calls:
                found = rows_of(shape, name, not args.no_peers, args.errors or args.table)
                print(f"  {CALLS[name].title}, floor {found[0]['floor_ms']:.2f} ms")
                print(*map(_line, found), sep="\n", flush=True)
                rows += found
                ours.setdefault(shape, []).append(found[0])
            results = json.dumps({"versions": versions, "rows": rows}, indent=1)
            (args.out / "roofline.json").write_text(results + "\n")
    if args.table:
        _save_estimates(versions, rows)
        print(f"\nFor the README:\n\n{table()}\n\nAll rows:\n\n{table(is_whole=True)}")
    else:
        print("\nshardloss's estimated time over the floor, and its launches:\n")
        print(*summary(ours, args.calls), sep="\n")
    return int(any(map(is_our_failure, rows)))


if __name__ == "__main__":
    sys.exit(main())

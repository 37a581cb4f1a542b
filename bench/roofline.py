"""Estimates forward plus backward on an H100, at real shapes, beside the peers. It needs no GPU.

    python bench/roofline.py
    python bench/roofline.py --tokens 2048 131072 --hidden 1024 8192 --ranks 1 4 8 --no-peers

It starts itself under the emulator, whose dry run counts each launch at the card's roofline and
computes nothing. The times are estimates, and leave out the collectives and the host. This process
is rank 0, which has a full shard, and a fake process group stands in for the others.
"""

import argparse
import ctypes
import gc
import itertools
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from checkout import ROOT

if __name__ == "__main__" and "CUDARUN" not in os.environ:
    _EMULATOR = str(ROOT / "tests/emulator/cudarun/run")
    os.execv(_EMULATOR, [_EMULATOR, sys.executable, *sys.argv])

import cudarun  # type: ignore[import-not-found,unused-ignore]
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from roofline_calls import CALLS, OURS, Call, Contender
from shardloss._commands import machine
from shardloss._commands.bench.cases import Case
from shardloss._commands.bench.inputs import PADDING, Inputs, Skipped
from shardloss._commands.bench.memory import old_objects_frozen, peak_bytes, wait_for_autograd

Row = dict[str, Any]


class Shape(NamedTuple):
    tokens: int
    hidden: int
    vocab: int
    ranks: int

    def __str__(self) -> str:
        return f"{self.tokens} x {self.hidden} x {self.vocab} / {self.ranks}"


SHAPES = [
    Shape(8192, 4096, 128256, 1),
    Shape(8192, 4096, 128256, 8),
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
    return figures | {"peak_bytes": peak.bytes}


def estimate(contender: Contender, case: Case, mesh: DeviceMesh) -> Row:
    """The figures of one step, or the reason why there are none."""
    wait_for_autograd("cuda")
    gc.collect()
    torch.cuda.empty_cache()  # or the peak would depend on the blocks that others left
    try:
        with cudarun.dry():
            return _second_step(contender, Inputs(case, mesh))
    except ModuleNotFoundError as error:
        return {"skipped": f"{error.name} is not installed"}
    except Skipped as reason:
        return {"skipped": str(reason)}
    except torch.OutOfMemoryError:
        return {"skipped": "needs more than the card's memory"}
    except Exception as error:  # one contender's failure must not cost the others their figures
        return {"error": f"{type(error).__name__}: {error}".partition("\n")[0][:200]}


@contextmanager
def _first_of(ranks: int) -> Iterator[DeviceMesh]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield DeviceMesh("cuda", list(range(ranks)))
    finally:
        dist.destroy_process_group()


def rows_of(shape: Shape, names: list[str], with_peers: bool) -> Iterator[Row]:
    with _first_of(shape.ranks) as mesh:
        for name in names:
            call = CALLS[name]
            hidden, floor = shape.hidden if call.products else 0, floor_ms(call, shape)
            case = Case(name, shape.tokens, shape.vocab, (), hidden=hidden, frozen=call.frozen)
            for label, contender in (
                {OURS: call.ours} | (call.peers if with_peers else {})
            ).items():
                row = {**shape._asdict(), "call": name, "contender": label, "floor_ms": floor}
                row |= estimate(contender, case, mesh)
                yield row | ({"over_floor": row["ms"] / floor} if "ms" in row else {})


def _absence(row: Row) -> str:
    return f"FAILED: {row['error']}" if "error" in row else f"skipped: {row['skipped']}"


def _lines(row: Row) -> Iterator[str]:
    if row["contender"] == OURS:
        yield f"  {CALLS[row['call']].title}, floor {row['floor_ms']:.2f} ms"
    if "ms" not in row:
        yield f"    {row['contender']:34}{_absence(row)}"
        return
    counts = f"{row['launches']:10}{row['waits']:10}{row['peak_bytes'] / 2**20:10.0f}"
    yield f"    {row['contender']:34}{row['ms']:10.2f}{row['over_floor']:10.2f}{counts}"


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
    defaults = {"tokens": [8192], "hidden": [4096], "vocab": [128256], "ranks": [1, 8]}
    for name, default in defaults.items():
        grid.add_argument(f"--{name}", type=int, nargs="+", metavar="N", help=f"default: {default}")
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=list(CALLS))
    parser.add_argument("--no-peers", action="store_true", help="shardloss alone")
    parser.add_argument("--out", type=Path, default=Path("results"), help="for roofline.json")
    args = parser.parse_args()
    for name in defaults:
        least = PADDING + 1 if name == "vocab" else 1
        if min(values := getattr(args, name) or [least]) < least:
            parser.error(f"--{name} must be at least {least}, got {min(values)}")
    if not any(getattr(args, name) for name in defaults):
        return args, SHAPES
    sizes = (getattr(args, name) or default for name, default in defaults.items())
    return args, [Shape(*each) for each in itertools.product(*sizes)]


def main() -> int:
    args, shapes = _arguments()
    os.environ["SHARDLOSS_BACKEND"] = "triton"
    versions, rows, ours = machine.package_versions(), list[Row](), dict[Shape, list[Row]]()
    print("An estimate for an H100, in bfloat16. No time here was measured.")
    print("Versions:", ", ".join(f"{name} {version}" for name, version in versions.items()))
    args.out.mkdir(parents=True, exist_ok=True)
    headings = "".join(f"{each:>10}" for each in ("ms", "/ floor", "Launches", "Waits", "Peak MiB"))
    with old_objects_frozen():
        for shape in dict.fromkeys(shapes):
            print(f"\n{shape!s:38}{headings}")
            for row in rows_of(shape, args.calls, not args.no_peers):
                print(*_lines(row), sep="\n", flush=True)
                rows.append(row)
                if row["contender"] == OURS:
                    ours.setdefault(shape, []).append(row)
            results = json.dumps({"versions": versions, "rows": rows}, indent=1)
            (args.out / "roofline.json").write_text(results + "\n")
    print("\nshardloss's estimated time over the floor, and its launches:\n")
    print(*summary(ours, args.calls), sep="\n")
    return int(any("error" in row for row in rows if row["contender"] == OURS))


if __name__ == "__main__":
    sys.exit(main())

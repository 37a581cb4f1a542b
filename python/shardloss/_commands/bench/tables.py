"""The benchmark's results as text, CSV and Markdown."""

import csv
from pathlib import Path
from typing import Any

from shardloss._commands.bench.cases import COPY
from shardloss._commands.machine import Machine

Row = dict[str, Any]
_HEADINGS = ("ms", "GB/s", "Of a copy", "Peak MiB", "Other MiB", "Sent MiB")
_CSV_FIELDS = (
    "case tokens vocab hidden dtype contender ms ms_p20 ms_p80 repeats gb_per_s share_of_copy "
    "peak_bytes outside_bytes sent_bytes loss skipped error"
)
_METHOD = (
    "Times are medians of forward plus backward on the slowest rank, with the contenders taking "
    "turns. GB/s counts the bytes that one rank must move at least, alike for all contenders. "
    "Peak memory is beyond the inputs, and includes the gradients. Other memory is what a GPU "
    "came to hold outside PyTorch's allocator during the contender's first steps, such as NCCL's "
    "buffers; later contenders reuse it. Bytes sent are one rank's, and are counted where each "
    "rank has its own tokens."
)


def heading(suite: str) -> str:
    return f"{f'[{suite}]':44}{''.join(f'{each:>11}' for each in _HEADINGS)}{'Loss':>10}"


def add_shares(rows: list[Row]) -> None:
    copies = {row["case"]: row.get("gb_per_s") for row in rows if row["contender"] == COPY}
    for row in rows:
        if "gb_per_s" in row and (copy := copies.get(row["case"])):
            row["share_of_copy"] = row["gb_per_s"] / copy


def _cells(row: Row) -> list[str]:
    formats = {"ms": ".3f", "gb_per_s": ".1f", "share_of_copy": ".0%"}
    cells = [format(row[name], spec) if name in row else "" for name, spec in formats.items()]
    sizes = (row.get(name) for name in ("peak_bytes", "outside_bytes", "sent_bytes"))
    return [*cells, *("" if size is None else f"{size / 2**20:.1f}" for size in sizes)]


def _absence(row: Row) -> str | None:
    if "error" in row:
        return f"FAILED: {row['error']}"
    return f"skipped: {row['skipped']}" if "skipped" in row else None


def _by_case(rows: list[Row]) -> dict[str, list[Row]]:
    started = [row for row in rows if "peak_bytes" in row or _absence(row)]
    return {row["case"]: [r for r in started if r["case"] == row["case"]] for row in started}


def text(rows: list[Row]) -> str:
    lines = []
    for case, alike in _by_case(rows).items():
        lines.append(case)
        for row in alike:
            loss = f"{row['loss']:10.4f}" if "loss" in row else ""
            figures = _absence(row) or "".join(f"{cell:>11}" for cell in _cells(row)) + loss
            lines.append(f"  {row['contender']:42}{figures}")
    return "\n".join(lines)


def markdown(rows: list[Row], machine: Machine) -> str:
    lines = [*(f"- {line}" for line in machine.lines()), "", _METHOD]
    for alike in _by_case(rows).values():
        first = alike[0]
        hidden = f"{first['hidden']} hidden x " * bool(first["hidden"])
        shape = f"{first['tokens']} tokens x {hidden}{first['vocab']} classes, {first['dtype']}"
        title = first["case"] if first["case"].startswith(shape) else f"{first['case']} ({shape})"
        lines += ["", f"| {' | '.join([title, *_HEADINGS])} |"]
        lines.append("| --- |" + " ---: |" * len(_HEADINGS))
        lines += [
            f"| {' | '.join([r['contender'], *_cells(r)])} |" for r in alike if not _absence(r)
        ]
        if absent := [f"{row['contender']} ({_absence(row)})" for row in alike if _absence(row)]:
            lines += ["", f"Not timed: {', '.join(absent)}."]
    return "\n".join(lines) + "\n"


def write_csv(rows: list[Row], machine: Machine, path: Path) -> None:
    """Each line names the machine, so that files from several can be joined."""
    shared = {"device": machine.device, "ranks": machine.ranks, "backend": machine.backend}
    shared |= {
        f"{name}_version": machine.versions.get(name, "")
        for name in ("shardloss", "torch", "triton")
    }
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*_CSV_FIELDS.split(), *shared], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(row | shared for row in rows)

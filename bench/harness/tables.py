"""The benchmark's results as text, CSV and Markdown."""

import csv
from pathlib import Path
from typing import Any

from shardloss._bench import cases
from shardloss._self_check.machine import Machine

Row = dict[str, Any]
# Each column's heading, its field of a row, the unit in which it is shown, and its format.
_COLUMNS = [
    ("ms", "ms", 1, ".3f"),
    ("Speed-up", "speed_up", 1, ".2f"),
    ("Peak MiB", "peak_bytes", 2**20, ".1f"),
    ("Grad error", "gradient_error", 1, ".1e"),
    ("GB/s", "gb_per_s", 1, ".1f"),
    ("Of a copy", "share_of_copy", 1, ".0%"),
    ("Other MiB", "outside_bytes", 2**20, ".1f"),
    ("Sent MiB", "sent_bytes", 2**20, ".1f"),
    ("MHz", "mhz", 1, ".0f"),
    ("Watts", "watts", 1, ".0f"),
    ("Loss", "loss", 1, ".4f"),
]
_CSV_FIELDS = (
    "case tokens vocab hidden dtype contender ms ms_p20 ms_p80 repeats gb_per_s share_of_copy "
    "peak_bytes outside_bytes sent_bytes loss skipped error"
)
_LAST_CSV_FIELDS = "speed_up gradient_error mhz watts"
_METHOD = (
    "Times are medians of forward plus backward on the slowest rank, with the contenders taking "
    "turns. A speed-up is over stock PyTorch, whose row has 1.00. Peak memory is beyond the "
    "inputs, and includes the gradients. Their error is in relative norm, against PyTorch in "
    "float32. GB/s counts the bytes that one rank must move at least, alike for all contenders. "
    "Other memory is what a GPU came to hold outside PyTorch's allocator during the contender's "
    "first steps, such as NCCL's buffers; later contenders reuse it. Bytes sent are one rank's."
)


def add_ratios(rows: list[Row]) -> None:
    timed = {(row["case"], row["contender"]): row for row in rows if "ms" in row}
    for (case, contender), row in timed.items():
        if "gb_per_s" in row and (copy := timed.get((case, cases.COPY))):
            row["share_of_copy"] = row["gb_per_s"] / copy["gb_per_s"]
        alike = (
            name for name in cases.BASELINES if cases.loss_of(name) == cases.loss_of(contender)
        )
        if baseline := next((timed[case, name] for name in alike if (case, name) in timed), None):
            row["speed_up"] = baseline["ms"] / row["ms"]


def absence(row: Row) -> str | None:
    if "error" in row:
        return f"FAILED: {row['error']}"
    return f"skipped: {row['skipped']}" if "skipped" in row else None


def _by_case(rows: list[Row]) -> dict[str, list[Row]]:
    started = [row for row in rows if "peak_bytes" in row or absence(row)]
    return {row["case"]: [r for r in started if r["case"] == row["case"]] for row in started}


def _cells(rows: list[Row]) -> list[list[str]]:
    """Return one case's headings and figures, without the columns that no row has."""
    first, present = rows[0], [row for row in rows if not absence(row)]
    hidden = f"{first['hidden']} hidden x " * bool(first["hidden"])
    shape = f"{first['tokens']} tokens x {hidden}{first['vocab']} classes, {first['dtype']}"
    title = first["case"] if first["case"].startswith(shape) else f"{first['case']} ({shape})"
    lines = [[title], *([row["contender"]] for row in present)]
    for heading, field, unit, spec in _COLUMNS:
        figures = [format(row[field] / unit, spec) if field in row else "" for row in present]
        if any(figures):
            for line, cell in zip(lines, [heading, *figures], strict=True):
                line.append(cell)
    return lines


def text(rows: list[Row]) -> str:
    lines = []
    for alike in _by_case(rows).values():
        (title, *headings), *figures = _cells(alike)
        width = 2 + max(len(row["contender"]) for row in alike)
        lines.append(title)
        for name, *cells in [["", *headings], *figures]:
            lines.append(f"  {name:{width}}" + "".join(f"{cell:>11}" for cell in cells))
        lines += [f"  {row['contender']:{width}}{absence(row)}" for row in alike if absence(row)]
    return "\n".join(lines)


def markdown_table(lines: list[list[str]], text_columns: int = 1) -> str:
    """The first line has the headings, and the columns after the `text_columns` hold numbers."""
    rule = ["---" if column < text_columns else "---:" for column in range(len(lines[0]))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [lines[0], rule, *lines[1:]])


def markdown(rows: list[Row], machine: Machine) -> str:
    lines = [*(f"- {line}" for line in machine.lines()), "", _METHOD]
    for alike in _by_case(rows).values():
        lines += ["", markdown_table(_cells(alike))]
        if absent := [f"{row['contender']} ({absence(row)})" for row in alike if absence(row)]:
            lines += ["", f"Not timed: {'; '.join(absent)}."]
    return "\n".join(lines) + "\n"


def write_csv(rows: list[Row], machine: Machine, path: Path) -> None:
    """Each line names the machine, so that files from several can be joined."""
    shared = {"device": machine.device, "ranks": machine.ranks, "backend": machine.backend}
    shared |= {
        f"{name}_version": machine.versions.get(name, "")
        for name in ("shardloss", "torch", "triton")
    }
    with path.open("w", newline="") as file:
        fields = [*_CSV_FIELDS.split(), *shared, *_LAST_CSV_FIELDS.split()]
        writer = csv.DictWriter(file, fields, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(row | shared for row in rows)

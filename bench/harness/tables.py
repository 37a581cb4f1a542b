"""Rows of results as Markdown, which also reads well in a terminal."""

from typing import Any

Row = dict[str, Any]
# A format string of a row's fields, by its heading. A field `x_bytes` is also there as `x_mib`.
Columns = dict[str, str]


def _cell(template: str, row: Row) -> str:
    sizes = {key.replace("bytes", "mib"): row[key] / 2**20 for key in row if "bytes" in key}
    try:
        return template.format_map(row | sizes)
    except KeyError:
        return ""


def table(rows: list[Row], columns: Columns, aligned: bool = True) -> str:
    """Return the columns that any row has. Those with a format, after a colon, hold numbers."""
    filled = []
    for heading, template in columns.items():
        cells = [_cell(template, row) for row in rows]
        if any(cells):
            rule, pad = ("---:", str.rjust) if ":" in template else ("---", str.ljust)
            width = max(map(len, [heading, rule, *cells])) if aligned else 0
            filled.append([pad(cell, width) for cell in [heading, rule, *cells]])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*filled, strict=True))


def grouped(rows: list[Row], field: str) -> dict[Any, list[Row]]:
    """Return the rows by their value of this field, in order."""
    return {first[field]: [row for row in rows if row[field] == first[field]] for first in rows}


def sections(rows: list[Row], columns: Columns, aligned: bool = True) -> str:
    """Return a table for each case, and below it why any contender has no figures."""
    blocks = []
    for case, alike in grouped(rows, "case").items():
        measured = [row for row in alike if "peak_bytes" in row]
        reasons = [
            _cell(template, row)
            for template in ("- {contender}: skipped: {skipped}", "- {contender}: FAILED: {error}")
            for row in alike
        ]
        blocks += [
            f"## {case}",
            table(measured, columns, aligned),
            "\n".join(filter(None, reasons)),
        ]
    return "\n\n".join(filter(None, blocks)) + "\n"

"""The benchmark's plots. Only this module needs matplotlib."""

from pathlib import Path

from matplotlib.figure import Figure

from shardloss._bench.contenders import is_ours
from shardloss._bench.tables import Row, grouped

# Each field's label, and the unit in which it is shown.
_UNITS = {"ms": ("ms", 1), "peak_bytes": ("peak MiB", 2**20), "sent_bytes": ("MiB sent", 2**20)}


def _bars(figure: Figure, rows: list[Row]) -> None:
    """Draw each case's contenders one above the other."""
    cases = grouped(rows, "case")
    heights = [len(alike) + 1 for alike in cases.values()]
    figure.set_figheight(0.24 * sum(heights) + 0.45 * len(heights) + 0.7)
    panels = figure.subplots(len(cases), 2, squeeze=False, sharey="row", height_ratios=heights)
    for pair, (case, alike) in zip(panels, cases.items(), strict=True):
        names = [row["contender"] for row in alike]
        colours = ["tab:blue" if is_ours(name) else "tab:gray" for name in names]
        for axis, (field, (label, unit)) in zip(pair, _UNITS.items(), strict=False):
            bars = axis.barh(names, [row.get(field, 0) / unit for row in alike], color=colours)
            axis.bar_label(bars, fmt="%.4g", padding=2)
            axis.set(xticks=[], xmargin=0.2)
            axis.set_title(label, loc="right", fontsize=10)
        pair[0].annotate(case, (0.5, 1.02), xycoords="axes fraction", ha="right")
        pair[0].invert_yaxis()


def _curves(figure: Figure, rows: list[Row]) -> None:
    """Draw each field of each dtype over the token counts."""
    panels = [
        (field, known)
        for alike in grouped(rows, "dtype").values()
        for field in _UNITS
        if (known := [row for row in alike if field in row])
    ]
    names = list(grouped(rows, "contender"))
    for place, (field, known) in enumerate(panels, start=1):
        label, unit = _UNITS[field]
        axis = figure.add_subplot(1, len(panels), place, title=f"{known[0]['dtype']}: {label}")
        for name, points in grouped(known, "contender").items():
            tokens = [row["tokens"] for row in points]
            values = [row[field] / unit for row in points]
            # A peer's line is dashed, since it may hide one of ours.
            style = f"C{names.index(name)}" + ("o-" if is_ours(name) else "x--")
            axis.loglog(tokens, values, style, label=name)
        axis.set_xlabel("tokens a rank")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)


def plot(rows: list[Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    is_sweep = all(row["hidden"] for row in rows) and len(grouped(rows, "tokens")) > 1
    (_curves if is_sweep else _bars)(figure, rows)
    figure.suptitle(title, fontsize=11)
    figure.savefig(path, dpi=100)

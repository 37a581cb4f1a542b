"""The benchmark's plots. Only this module needs matplotlib."""

from pathlib import Path

from matplotlib.figure import Figure

from shardloss._bench.contenders import is_ours
from shardloss._bench.tables import Row, grouped

# Each field's label, and the unit in which it is shown.
_UNITS = {
    "ms": ("ms", 1),
    "estimated_ms": ("estimated ms", 1),
    "peak_bytes": ("peak MiB", 2**20),
    "sent_bytes": ("MiB sent", 2**20),
}


def _rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _fields(rows: list[Row]) -> list[str]:
    return [field for field in _UNITS if all(field in row for row in rows)]


def _bars(figure: Figure, rows: list[Row]) -> None:
    """Draw the time and the peak of each contender, one case below the other."""
    cases = grouped(rows, "case")
    heights = [len(alike) + 1 for alike in cases.values()]
    figure.set_figheight(0.22 * sum(heights) + 0.4 * len(cases) + 0.4)
    grid = figure.subplots(len(cases), 2, squeeze=False, sharey="row", height_ratios=heights)
    for axes, (case, alike) in zip(grid, cases.items(), strict=True):
        names = [row["contender"] for row in alike]
        colours = ["tab:blue" if is_ours(name) else "tab:gray" for name in names]
        for axis, field in zip(axes, _fields(alike), strict=False):
            label, unit = _UNITS[field]
            bars = axis.barh(names, [row[field] / unit for row in alike], color=colours)
            axis.bar_label(bars, fmt=_rounded, padding=2)
            axis.set(xticks=[], xmargin=0.2)
            axis.set_title(label, loc="right", fontsize=10)
        axes[0].annotate(case, (0.5, 1.04), xycoords="axes fraction", ha="right", weight="bold")
        axes[0].invert_yaxis()


def _curves(figure: Figure, rows: list[Row]) -> None:
    """Draw each field of each dtype over the token counts."""
    dtypes = grouped(rows, "dtype").values()
    panels = [(field, alike) for alike in dtypes for field in _fields(alike)]
    names = list(grouped(rows, "contender"))
    for place, (field, alike) in enumerate(panels, start=1):
        label, unit = _UNITS[field]
        title = f"{alike[0]['dtype']}: {label}"
        axis = figure.add_subplot(1, len(panels), place, title=title, xlabel="tokens a rank")
        for name, points in grouped(alike, "contender").items():
            tokens = [row["tokens"] for row in points]
            values = [row[field] / unit for row in points]
            # A peer's line is dashed, since it may hide one of ours.
            style = f"C{names.index(name)}" + ("o-" if is_ours(name) else "x--")
            axis.loglog(tokens, values, style, label=name)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)


def plot(rows: list[Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    is_sweep = all(row.get("hidden") for row in rows) and len(grouped(rows, "tokens")) > 1
    (_curves if is_sweep else _bars)(figure, rows)
    figure.suptitle(title, fontsize=11)
    figure.savefig(path, dpi=100)

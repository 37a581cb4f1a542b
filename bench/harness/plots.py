"""The benchmark's plots."""

from pathlib import Path
from typing import Any

from shardloss._bench import cases
from shardloss._bench.tables import Row


def _bars(rows: list[Row]) -> Any:
    from matplotlib.figure import Figure

    groups: dict[str, list[Row]] = {}
    for row in rows:
        if "ms" in row:
            groups.setdefault(row["case"], []).append(row)
    if not groups:
        return None
    heights = [len(group) + 1 for group in groups.values()]
    figure = Figure(
        figsize=(10, 0.24 * sum(heights) + 0.45 * len(heights) + 0.7), layout="constrained"
    )
    axes = figure.subplots(len(groups), 2, squeeze=False, sharey="row", height_ratios=heights)
    for pair, (case, group) in zip(axes, groups.items(), strict=True):
        names = [row["contender"] for row in group]
        colours = ["tab:blue" if "shardloss" in name else "tab:gray" for name in names]
        for axis, field, scale, unit in zip(
            pair, ("ms", "peak_bytes"), (1, 2**20), ("ms", "extra MiB"), strict=True
        ):
            bars = axis.barh(names, [row[field] / scale for row in group], color=colours)
            axis.bar_label(bars, fmt=lambda x: f"{x:.0f}" if x >= 100 else f"{x:.3g}", padding=2)
            axis.set_title(f"{case}: {unit}", loc="left", fontsize=10)
            axis.set_xticks([])
            axis.margins(x=0.12)
        pair[0].invert_yaxis()
    return figure


def _curves(sweep: list[cases.Case], rows: list[Row]) -> Any:
    """Over the token counts, relative to the unfused loss."""
    from matplotlib.figure import Figure

    found = {(row["case"], row["contender"]): row for row in rows}
    panels = [
        (dtype, field)
        for dtype, timed in dict.fromkeys((case.dtype, case.timed) for case in sweep)
        for field in ("ms", "peak_bytes")[not timed :]
    ]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axis, (dtype, field) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        for index, contender in enumerate(sweep[0].contenders):
            points = [
                (case.tokens / case.hidden, row[field] / base[field])
                for case in sweep
                if case.dtype == dtype
                and field in (row := found.get((case.name, contender), {}))
                and field in (base := found.get((case.name, cases.UNFUSED), {}))
            ]
            if points:
                axis.plot(*zip(*points, strict=True), "o-", color=f"C{index}", label=contender)
        what = "time" if field == "ms" else "whole peak"
        axis.set(xscale="log", xlabel="tokens / hidden", ylim=(0, None))
        axis.set_xticks([0.5, 1, 2, 4, 8, 16], ["1/2", "1", "2", "4", "8", "16"])
        axis.minorticks_off()
        axis.set_title(f"{str(dtype).removeprefix('torch.')}: {what} over unfused", fontsize=10)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _over_own_tokens(rows: list[Row]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = [("ms", 1, "ms"), ("peak_bytes", 2**20, "peak MiB"), ("sent_bytes", 2**20, "MiB sent")]
    counts = sorted({row["tokens"] for row in rows})
    for axis, (field, scale, unit) in zip(figure.subplots(1, 3), panels, strict=True):
        for contender in dict.fromkeys(row["contender"] for row in rows):
            own = [row for row in rows if row["contender"] == contender and field in row]
            values = [row[field] / scale for row in own]
            style = "x--" if contender == cases.FSDP_STOCK else "o-"  # it may hide another line
            axis.plot([row["tokens"] for row in own], values, style, label=contender)
        axis.set(xscale="log", xlabel="tokens a rank", ylim=(0, None))
        axis.set_xticks(counts, map(str, counts))
        axis.minorticks_off()
        axis.set_title(unit, fontsize=10)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _figure(chosen: list[cases.Case], rows: list[Row]) -> Any:
    if not all(case.hidden for case in chosen) or len({case.tokens for case in chosen}) == 1:
        return _bars(rows)
    return _over_own_tokens(rows) if chosen[0].own_tokens else _curves(chosen, rows)


def plot(chosen: list[cases.Case], rows: list[Row], title: str, path: Path) -> bool:
    """Returns False if there is nothing to draw."""
    if (figure := _figure(chosen, rows)) is not None:
        figure.suptitle(title, fontsize=11)
        figure.savefig(path, dpi=100)
    return figure is not None

"""The benchmark's table, its verdicts on the targets, and its plot."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cases
from cases import ALL_OPTIONS, COMPILED, CONTEXT, COPY, EAGER, FLOOR, FUSED, INPLACE, OURS

Row = dict[str, Any]
Target = tuple[str, float, str, float]  # what, measured, ">=" or "<=", goal
_MISSING = float("nan")


def line(row: Row) -> str:
    start = f"{row['case']:30}{row['contender']:32}"
    if "ms" not in row:
        return start + (
            f"skipped: {row['skipped']}" if "skipped" in row else f"FAILED: {row['error']}"
        )
    loss = f"  loss {row['loss']:.4f}" if "loss" in row else ""
    return f"{start}{row['ms']:11.3f} ms{row['peak_bytes'] / 2**20:11.1f} MiB{loss}"


class _Results:
    def __init__(self, rows: list[Row]) -> None:
        self.rows = {(row["case"], row["contender"]): row for row in rows}

    def get(self, case: str, contender: str, field: str = "ms") -> float:
        return float(self.rows.get((case, contender), {}).get(field, _MISSING))

    def ratio(self, case: str, contender: str, other: str) -> float:
        return self.get(case, contender) / self.get(case, other)


def _loss(results: _Results) -> Iterator[Target]:
    names = [case.name for case in cases.SUITES["loss"]]
    for name in names[:2]:
        # The loss moves three shards' worth of bytes where a copy moves two.
        yield f"{name}: share of copy bandwidth", 1.5 * results.ratio(name, COPY, OURS), ">=", 0.9
        yield f"{name}: speed-up over {EAGER}", results.ratio(name, EAGER, OURS), ">=", 8
        peer = "liger vocab-parallel"
        yield f"{name}: speed-up over {peer}", results.ratio(name, peer, OURS), ">=", 3
    for name in names:
        ratios = [results.ratio(name, peer, OURS) for peer in (*cases.PEERS, COMPILED)]
        if measured := [ratio for ratio in ratios if ratio == ratio]:
            yield f"{name}: speed-up over the best peer", min(measured), ">=", 1
    odd = results.get(names[2], OURS) / results.get(names[3], OURS)
    yield "odd width over aligned", odd * 50304 / 50257, "<=", 1.05
    yield (
        "half ignored: speed-up",
        results.get(names[1], OURS) / results.get(names[-1], OURS),
        ">=",
        1.35,
    )


def _options(results: _Results) -> Iterator[Target]:
    name = cases.SUITES["options"][0].name
    for contender in (ALL_OPTIONS, cases.ENTROPY):
        yield f"{contender}: time over plain", results.ratio(name, contender, OURS), "<=", 1.15
    ratio = results.ratio(name, cases.LIGER_SOFTCAP, cases.SOFTCAP)
    yield "soft cap: speed-up over liger", ratio, ">=", 1


def _head(results: _Results) -> Iterator[Target]:
    for name, contender in results.rows:
        if contender == FUSED:
            if (name, cases.PRODUCTS) in results.rows:
                yield (
                    f"{name}: time over products",
                    results.ratio(name, FUSED, cases.PRODUCTS),
                    "<=",
                    1.15,
                )
            yield f"{name}: extra chunks", results.get(name, FUSED, "extra_chunks"), "<=", 2.5


def _tiny(results: _Results) -> Iterator[Target]:
    yield "tiny: speed-up of the context", results.ratio("tiny", EAGER, CONTEXT), ">=", 3


def _cpu(results: _Results) -> Iterator[Target]:
    for name in ("bfloat16", "float32"):
        yield f"{name}: speed-up over eager", results.ratio(name, EAGER, OURS), ">=", 10
        yield f"{name}: the same in place", results.ratio(name, EAGER, INPLACE), ">=", 25
        yield f"{name}: speed-up over compiled", results.ratio(name, COMPILED, OURS), ">=", 4
        yield f"{name}: time over the floor", results.ratio(name, OURS, FLOOR), "<=", 1.4
        yield f"{name}: extra shards", results.get(name, OURS, "shards"), "<=", 1.1
        yield f"{name}: extra shards in place", results.get(name, INPLACE, "shards"), "<=", 0.1
    for contender, field in [(OURS, "ms"), (INPLACE, "ms"), (OURS, "peak_bytes")]:
        larger, base = (
            results.get(name, contender, field) for name in ("ten times the tokens", "bfloat16")
        )
        yield f"ten times the tokens: {contender}: growth of {field}", larger / base, "<=", 10
    yield from _tiny(results)


def _cpu_alone(results: _Results) -> Iterator[Target]:
    for contender in (OURS, INPLACE):
        gain = results.get("one thread", contender) / results.get("two threads", contender)
        yield f"{contender}: speed-up on two threads", gain, ">=", 1.7
    yield from _tiny(results)


_TARGETS = {
    "loss": _loss,
    "options": _options,
    "head": _head,
    "cpu": _cpu,
    "cpu-alone": _cpu_alone,
    "cpu-head": _head,
}


def verdict(what: str, measured: float, relation: str, goal: float) -> str:
    met = measured >= goal if relation == ">=" else measured <= goal
    word = "unmeasured" if measured != measured else "met" if met else "MISSED"
    return f"{word:11}{measured:8.2f} {relation} {goal:<5} {what}"


def verdicts(suite: str, rows: list[Row]) -> list[str]:
    return [verdict(*target) for target in _TARGETS[suite](_Results(rows))]


def plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    groups: dict[str, list[Row]] = {}
    for row in rows:
        if "ms" in row:
            groups.setdefault(row["case"], []).append(row)
    if not groups:
        return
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
    figure.suptitle(title, fontsize=11)
    figure.savefig(path, dpi=100)

"""The files that hold one suite's results."""

import importlib.util
import json
from pathlib import Path

import torch

from shardloss._bench import plots, tables
from shardloss._bench.cases import Case
from shardloss._self_check.machine import Machine


def file_stem(suite: str, ranks: int, changes: list[str]) -> str:
    """Runs that measure different things get different files."""
    return "-".join([suite, f"{ranks}rank{'s' * (ranks > 1)}", *changes])


class Results:
    """Rewritten after every turn, so that a run that is cut short leaves what it has."""

    def __init__(
        self, folder: Path, suite: str, changes: list[str], cases: list[Case], machine: Machine
    ) -> None:
        self.suite, self.changes, self.cases, self.machine = suite, changes, cases, machine
        self.path = folder / file_stem(suite, machine.ranks, changes)
        self.rows: list[tables.Row] = []
        self.can_plot = importlib.util.find_spec("matplotlib") is not None
        self.has_plot = False

    def save(self) -> None:
        tables.add_ratios(self.rows)
        facts = {"suite": self.suite, "changes": self.changes, "rows": self.rows}
        self.path.with_suffix(".json").write_text(
            json.dumps(self.machine._asdict() | facts, indent=1) + "\n"
        )
        self.path.with_suffix(".md").write_text(tables.markdown(self.rows, self.machine))
        tables.write_csv(self.rows, self.machine, self.path.with_suffix(".csv"))

    def plot(self) -> None:
        path = self.path.with_suffix(".png")
        path.unlink(missing_ok=True)  # an earlier run's would pass for this one's
        title = f"{self.machine.device}, {self.machine.ranks} rank(s), torch {torch.__version__}"
        self.has_plot = self.can_plot and plots.plot(self.cases, self.rows, title, path)

    def report(self) -> str:
        suffixes = [".csv", ".json", ".md", *[".png"] * self.has_plot]
        text = "Wrote " + ", ".join(str(self.path.with_suffix(each)) for each in suffixes)
        return text if self.can_plot else f"{text}\nFor a plot too: pip install matplotlib"

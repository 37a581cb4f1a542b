"""The files that hold one suite's results."""

import csv
import json
from pathlib import Path

import torch.distributed as dist

from shardloss._bench.contenders import CONTENDERS
from shardloss._bench.tables import Row, grouped, sections
from shardloss._bench.trial import Pace, Trial
from shardloss._self_check.machine import Machine, say

COLUMNS = {
    "Contender": "{contender}",
    "ms": "{ms:.3f}",
    "Speed-up": "{speed_up:.2f}",
    "Peak MiB": "{peak_mib:.1f}",
    "Grad error": "{gradient_error:.1e}",
    "GB/s": "{gb_per_s:.1f}",
    "Of a copy": "{share_of_copy:.0%}",
    "Other MiB": "{outside_mib:.1f}",
    "Sent MiB": "{sent_mib:.1f}",
    "MHz": "{mhz:.0f}",
    "Watts": "{watts:.0f}",
    "Loss": "{loss:.4f}",
}
_CSV_FIELDS = (
    "case tokens vocab hidden dtype contender ms ms_p20 ms_p80 repeats gb_per_s share_of_copy "
    "peak_bytes outside_bytes sent_bytes loss skipped error device ranks backend "
    "shardloss_version torch_version triton_version speed_up gradient_error mhz watts"
)
_METHOD = (
    "Times are medians of forward plus backward on the slowest rank, with the contenders taking "
    "turns. A speed-up is over stock PyTorch, whose row has 1.00. Peak memory is beyond the "
    "inputs, and includes the gradients. Their error is in relative norm, against PyTorch in "
    "float32. GB/s counts the bytes that one rank must move at least, alike for all contenders. "
    "Other memory is what a GPU came to hold outside PyTorch's allocator during the contender's "
    "first steps, such as NCCL's buffers; later contenders reuse it. Bytes sent are one rank's."
)


def _add_ratios(rows: list[Row]) -> None:
    """Relate one case's times to its copy and to its baselines."""
    timed = {row["contender"]: row for row in rows if "ms" in row}
    baselines = {CONTENDERS[n].loss: timed[n] for n in reversed(timed) if CONTENDERS[n].baseline}
    for name, row in timed.items():
        if copy := timed.get("device copy"):
            row["share_of_copy"] = row["gb_per_s"] / copy["gb_per_s"]
        if baseline := baselines.get(CONTENDERS[name].loss):
            row["speed_up"] = baseline["ms"] / row["ms"]


class SuiteResults:
    """A suite's rows. `changes` names what the user changed in its shapes."""

    def __init__(self, folder: Path, suite: str, changes: list[str], machine: Machine) -> None:
        ranks = f"{machine.ranks}rank" + "s" * (machine.ranks > 1)
        # Runs that measure different things get different files.
        self.path = folder / "-".join([suite, ranks, *changes])
        self.machine = machine
        self.rows: list[Row] = []
        self.facts = machine._asdict() | {"suite": suite, "changes": changes, "rows": self.rows}

    def take_turns(self, trials: list[Trial], pace: Pace) -> list[Row]:
        """Time the trials, and return their rows. The files are rewritten after every turn.

        Only rows may outlive this call: NCCL cannot end a group while a graph holds its collective.
        """
        rows = [trial.row for trial in trials]
        self.rows += rows
        for trial in trials * pace.rounds:
            trial.take_turn(pace)
            if dist.get_rank() == 0:
                self.save()
        say(sections(rows, COLUMNS))
        return rows

    def save(self) -> None:
        for alike in grouped(self.rows, "case").values():
            _add_ratios(alike)
        self.path.with_suffix(".json").write_text(json.dumps(self.facts, indent=1) + "\n")
        machine = "\n- ".join(self.machine.lines())
        tables = sections(self.rows, COLUMNS, aligned=False)
        self.path.with_suffix(".md").write_text(f"- {machine}\n\n{_METHOD}\n\n{tables}")
        # Each line names the machine, so that files from several can be joined.
        versions = {f"{name}_version": text for name, text in self.machine.versions.items()}
        with self.path.with_suffix(".csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, _CSV_FIELDS.split(), extrasaction="ignore")
            writer.writeheader()
            writer.writerows(self.facts | versions | row for row in self.rows)

    def plot(self) -> str:
        """Draw what was measured. Return a line that names the plot, or says why there is none."""
        path = self.path.with_suffix(".png")
        path.unlink(missing_ok=True)  # an earlier run's would pass for this one's
        try:
            from shardloss._bench.plots import plot
        except ImportError:
            return "For a plot too: pip install matplotlib"
        if not (measured := [row for row in self.rows if "peak_bytes" in row]):
            return "There is nothing to plot."
        machine = self.machine
        title = f"{machine.device}, {machine.ranks} rank(s), torch {machine.versions['torch']}"
        plot(measured, title, path)
        return f"The plot is {path}"

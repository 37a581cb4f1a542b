"""The results of `gpu_check.py`, in five files that are rewritten as it goes.

summary.md      each part's status, the manual's tables, and the verdicts of `marks.py`
failures.txt    each failure's name and traceback
results.json    the statuses, and every benchmark's rows
log.txt         all that the parts printed
details.zip     the benchmarks' own tables and plots
"""

import io
import json
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import marks
from compared import PAGES, table_of_page
from shardloss._bench.tables import Row, table

_TAIL = 20000  # characters of a failed part's log, enough for every rank's stack
_COLUMNS = {
    "Part": "{name}",
    "Status": "{status}",
    "Its last line": "{last}",
    "Seconds": "{seconds:d}",
}


def _for_page(page: str, results: Row) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    clocks = [row["mhz"] for row in results["rows"] if "mhz" in row]
    speed = f" at {min(clocks)} to {max(clocks)} MHz" if clocks else ""
    use = "A rehearsal at tiny shapes, of the table for" if results["changes"] else "For"
    origin = f"Measured on one {results['device']}{speed}, with {versions}."
    return f"## {use} {page}\n\n{origin}\n\n{table_of_page(page, results['rows'])}"


class Report:
    """The parts write into `scratch`, from where `publish` collects."""

    def __init__(self, out: Path, scratch: Path) -> None:
        self.out = out
        self.scratch = scratch
        self.failures = out / "failures.txt"
        self.parts: dict[str, Row] = {}
        self.benchmarks: dict[str, Row] = {}
        self.failures.write_text("")

    def _log(self, name: str) -> str:
        path = self.scratch / f"{name}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def expect(self, names: Iterable[str]) -> None:
        self.parts = {name: {"status": "not started"} for name in names}
        self.publish()

    def start(self, name: str) -> Path:
        """Return the path of the part's log."""
        self.parts[name]["status"] = "cut short"  # unless it finishes
        return self.scratch / f"{name}.log"

    def finish(self, name: str, status: str, seconds: float) -> None:
        self.parts[name] = {"status": status, "seconds": round(seconds)}
        print(f"{name}: {status} after {seconds:.0f} s", flush=True)
        if status != "passed":
            with self.failures.open("a") as file:
                file.write(f"===== {name}: {status}\n{self._log(name)[-_TAIL:]}\n\n")

    def summary(self) -> str:
        parts = [
            dict(part, name=name, last=self._log(name).strip().split("\n")[-1].strip("= ")[:100])
            for name, part in self.parts.items()
        ]
        sections = [table(parts, _COLUMNS)]
        for stem, results in self.benchmarks.items():
            rows = [row for row in results["rows"] if "error" in row]
            notes = [f"FAILED: {row['case']}, {row['contender']}: {row['error']}" for row in rows]
            notes += marks.verdicts(results)
            if notes:
                sections.append("\n".join([f"## {stem}", "```", *notes, "```"]))
            if results["suite"] == "table":
                sections += (_for_page(page, results) for page in PAGES)
        return "\n\n".join(sections) + "\n"

    def _replace(self, name: str, content: bytes) -> None:
        """A run that is killed meanwhile leaves the earlier file whole."""
        draft = self.out / "draft"
        draft.write_bytes(content)
        draft.replace(self.out / name)

    def publish(self) -> None:
        with zipfile.ZipFile(details := io.BytesIO(), "w") as archive:
            for path in sorted(self.scratch.iterdir()):
                with suppress(FileNotFoundError, json.JSONDecodeError):  # it is being rewritten
                    if path.suffix == ".json":
                        self.benchmarks[path.stem] = json.loads(path.read_text())
                    elif path.suffix != ".log":
                        archive.writestr(path.name, path.read_bytes())
        results = json.dumps({"parts": self.parts, "benchmarks": self.benchmarks}, indent=1)
        logs = "".join(f"===== {name}\n{self._log(name)}\n" for name in self.parts)
        self._replace("results.json", results.encode())
        self._replace("summary.md", self.summary().encode())
        self._replace("log.txt", logs.encode())
        self._replace("details.zip", details.getvalue())

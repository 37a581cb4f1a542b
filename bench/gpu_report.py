"""The results of `gpu_check.py`, in five files that are rewritten as it goes.

summary.md      each part's status, the README's table, and the verdicts of `marks.py`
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
from typing import Any

import checkout  # noqa: F401

import compared
import marks
from shardloss._bench.tables import markdown_table

_TAIL = 20000  # characters of a failed part's log, enough for every rank's stack


def _for_the_readme(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    clocks = [row["mhz"] for row in results["rows"] if "mhz" in row]
    speed = f" at {min(clocks)} to {max(clocks)} MHz" if clocks else ""
    use = "A rehearsal at tiny shapes, of the table for" if results["changes"] else "For"
    origin = f"Measured on one {results['device']}{speed}, with {versions}."
    return f"## {use} the README\n\n{origin}\n\n{compared.table(results['rows'])}"


class Report:
    """The parts write into `scratch`, from where `publish` collects."""

    def __init__(self, out: Path, scratch: Path) -> None:
        self.out, self.scratch, self.failures = out, scratch, out / "failures.txt"
        self.parts: dict[str, dict[str, Any]] = {}
        self.benchmarks: dict[str, Any] = {}
        out.mkdir(parents=True, exist_ok=True)
        self.failures.write_text("")

    def _log(self, name: str) -> str:
        path = self.scratch / f"{name}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def expect(self, names: Iterable[str]) -> None:
        self.parts = {name: {"status": "not started", "seconds": 0} for name in names}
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
        lines = [["Part", "Status", "Its last line", "Seconds"]]
        for name, part in self.parts.items():
            last = self._log(name).strip().rpartition("\n")[2].strip("= ")[:100]
            lines.append([name, part["status"], last, str(part["seconds"])])
        sections = [markdown_table(lines, text_columns=3)]
        for stem, results in self.benchmarks.items():
            rows = [row for row in results.get("rows", []) if "error" in row]
            notes = [f"FAILED: {row['case']}, {row['contender']}: {row['error']}" for row in rows]
            notes += results.get("marks") or marks.judge(results)
            if notes:
                sections.append("\n".join([f"## {stem}", "```", *notes, "```"]))
            if results.get("suite") == "table":
                sections.append(_for_the_readme(results))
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

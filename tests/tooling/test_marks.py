"""The project's own pass marks: `bench/marks.py`, and those of `bench/host_time.py`."""

import json
import sys

import pytest
from commands import run

import backends
import marks
from manual import ROOT
from shardloss._bench import cases
from shardloss._bench.results import Results
from shardloss._self_check.machine import Machine

ALIKE = {"ms": 1, "peak_bytes": 1, "shards": 1, "chunks": 3, "ranks": 1}


def rows_of(suite, **figures):
    return [
        {"case": case.name, "contender": name, **case.shape(), **figures}
        for case in cases.SUITES[suite]
        for name in case.contenders
    ]


@pytest.mark.parametrize("suite", cases.SUITES)
def test_verdicts(suite):
    def verdicts(**figures):
        return {line.split()[0] for line in marks.verdicts(suite, rows_of(suite, **figures))}

    assert verdicts(skipped="") == {"unmeasured"}
    # All contenders alike: a mark to be faster is missed, and one to be no slower is met.
    alike = {"cpu-alone": {"MISSED"}} | {s: {"met"} for s in ("options", "compiled", "fsdp")}
    assert verdicts(**ALIKE) == alike.get(suite, {"met", "MISSED"})


@pytest.mark.parametrize(
    "suite, changes, status, text",
    [("cpu", [], 1, "MISSED"), ("options", [], 0, "met"), ("cpu", ["small"], 0, "No marks")],
)
def test_the_command_judges_benchs_files(
    suite, changes, status, text, tmp_path, monkeypatch, capsys
):
    results = Results(tmp_path, suite, changes, [], Machine("a CPU", 2, "gloo", 2, "cpu", {}))
    results.rows = rows_of(suite, **ALIKE)
    results.save()
    monkeypatch.setattr(sys, "argv", ["", *map(str, tmp_path.glob("*.json"))])
    assert marks.main() == status and capsys.readouterr().out.splitlines()[1].startswith(text)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(backends.CARD, reason="the emulator does not run beside a card")
def test_the_hosts_time_under_ptxrun_alone(tmp_path):
    """The GPU check's test runs it on cuda tensors."""
    launcher = ["env", "-u", "PYTHONPATH", "-u", "CUDARUN", ROOT / "tests/emulator/ptxrun/run"]
    run("bench/host_time.py", "--small", "--out", tmp_path, launcher=launcher)
    results = json.loads((tmp_path / "host.json").read_text())
    assert results["device"] == "ptxrun"
    assert results["8 ranks"]["shardloss"] > 0 and len(results["marks"]) == 4

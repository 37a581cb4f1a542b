"""The project's own pass marks: `bench/marks.py`, and those of `bench/host_time.py`."""

import json
import sys

import pytest
from commands import run

import backends
import marks
from manual import ROOT
from shardloss._bench.suites import SUITES

ALIKE = {"ms": 1, "peak_bytes": 1}
NO_SPEED_UPS = ["options", "compiled", "fsdp", "sweep", "cpu-sweep"]


def results_of(suite, **figures):
    rows = [
        {"case": case.name, "contender": name, **figures}
        for case in SUITES[suite]
        for name in case.contenders
    ]
    return {"suite": suite, "changes": [], "ranks": 1, "rows": rows}


@pytest.mark.parametrize("suite", SUITES)
def test_verdicts(suite):
    def verdicts(**figures):
        return {line.split()[0] for line in marks.verdicts(results_of(suite, **figures))}

    assert verdicts(skipped="") == {"unmeasured"}
    # All contenders alike: a mark to be faster is missed, and one to be no slower is met.
    alike = {"cpu-alone": {"MISSED"}} | dict.fromkeys(NO_SPEED_UPS, frozenset(["met"]))
    assert verdicts(**ALIKE) == alike.get(suite, {"met", "MISSED"})


@pytest.mark.parametrize(
    "suite, tokens, contender, promised_mib",
    [
        # At 8192 x 2048 x 128256, the gradients take 533 MiB, the room 334 and the input 32.
        ("sweep", 8192, "shardloss fused head", 867),
        ("sweep", 8192, "shardloss fused head, none", 931),
        # At 4096 x 4096 x 128256, they take 1034, the room 256, and four chunks of logits 501.
        ("distil", 4096, "shardloss two heads, KL", 1791),
    ],
)
@pytest.mark.parametrize("factor, word", [(1.048, "met"), (1.052, "MISSED")])
def test_a_head_is_held_to_the_manuals_peak(suite, tokens, contender, promised_mib, factor, word):
    lines = marks.verdicts(results_of(suite, peak_bytes=factor * promised_mib * 2**20))
    wanted = f"{contender}: peak_bytes over the manual's"
    (line,) = (line for line in lines if f"{tokens} tokens" in line and wanted in line)
    assert line.startswith(word)


def test_the_hosts_time_is_judged_against_the_best_peer():
    times = {"shardloss, none": 200, "shardloss": 240, "flash-attn": 400}
    times |= {"liger vocab-parallel": 500, "an empty autograd function": 60}
    rows = [
        {"case": case.name, "contender": name, "microseconds": times[name]}
        for case in marks.HOST_CASES.values()
        for name in case.contenders
    ]
    lines = marks.verdicts({"suite": "host", "changes": [], "rows": rows})
    assert [line.split()[:2] for line in lines] == [["met", "0.500"]] * 2 + [
        ["MISSED", "1.200"]
    ] * 2


@pytest.mark.parametrize(
    "suite, changes, status, text",
    [("cpu", [], 1, "MISSED"), ("options", [], 0, "met"), ("cpu", ["small"], 0, "No marks")],
)
def test_the_command_judges_benchs_files(
    suite, changes, status, text, tmp_path, monkeypatch, capsys
):
    results = results_of(suite, **ALIKE) | {"changes": changes}
    (tmp_path / "results.json").write_text(json.dumps(results))
    monkeypatch.setattr(sys, "argv", ["", *map(str, tmp_path.glob("*.json"))])
    assert marks.main() == status and capsys.readouterr().out.splitlines()[1].startswith(text)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(backends.CARD, reason="the emulator does not run beside a card")
def test_the_hosts_time_under_ptxrun_alone(tmp_path):
    """The GPU check's test runs it on cuda tensors."""
    launcher = [
        "env",
        "-u",
        "CUDARUN",
        f"PYTHONPATH={ROOT}/python",
        ROOT / "tests/emulator/ptxrun/run",
    ]
    run("bench/host_time.py", "--small", "--out", tmp_path, launcher=launcher)
    results = json.loads((tmp_path / "host.json").read_text())
    assert results["device"] == "ptxrun"
    assert results["rows"][0]["microseconds"] > 0 and len(list(marks.verdicts(results))) == 4

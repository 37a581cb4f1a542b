"""`bench/gpu_check.py`: what it runs and when, and how it ends what hangs."""

import json
import sys
import time
import zipfile
from pathlib import Path

import pytest
from commands import run

import gpu_check
from gpu_check import Check, Part, Stage

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the GPU check reads /proc")
SLEEP = "import time; time.sleep(60)"
# As torchrun starts a rank.
LAUNCH = f"""
import subprocess, sys, time
print(subprocess.Popen([sys.executable, "-c", "{SLEEP}"], start_new_session=True).pid)
time.sleep(float(sys.argv[1]))
"""


def python(name, code, *arguments, stem=None):
    return Part(name, ["-c", code, *arguments], stem)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def ends_soon(pid):
    for _ in range(100):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z"):
                return True
        except OSError:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.gpu
def test_the_small_form(tmp_path):
    assert "no part failed" in run("bench/gpu_check.py", "--small", "--out", tmp_path)
    parts = summary(tmp_path)
    assert len(parts) == 4 and len(parts["host"]["marks"]) == 4
    assert json.loads((tmp_path / "host.json").read_text())["8 ranks"]["shardloss"] > 0
    with zipfile.ZipFile(tmp_path / "gpu-check.zip") as archive:
        assert {*archive.namelist(), "gpu-check.zip"} == {path.name for path in tmp_path.iterdir()}
        assert any(name.startswith("options-") for name in archive.namelist())


@on_linux
def test_a_part_that_fails_or_hangs_leaves_the_later_ones_their_time(tmp_path):
    first = [python("hangs", SLEEP), python("fails", "raise SystemExit('broken')")]
    check = Check(tmp_path)
    check.run([Stage(1, first), Stage(29, [python("passes", "")])], seconds=60)
    statuses = {name: part["status"] for name, part in summary(tmp_path).items()}
    assert statuses == {"hangs": "timed out", "fails": "failed", "passes": "passed"}
    assert "broken" in (tmp_path / "log.txt").read_text() and check.report() == 1


@on_linux
@pytest.mark.parametrize("launcher_lives, status", [(60, "timed out"), (1, "passed")])
def test_no_rank_outlives_its_part(tmp_path, launcher_lives, status):
    part = python("ranks", LAUNCH, str(launcher_lives))
    Check(tmp_path).run_part(part, seconds=2 if status == "timed out" else 60)
    entry = summary(tmp_path)["ranks"]
    assert entry["status"] == status and ends_soon(int(entry["last"]))


@on_linux
def test_a_benchmark_is_judged_by_what_it_wrote(tmp_path, capsys):
    times = {"shardloss": 2, "shardloss, all options": 2.2, "shardloss token_stats, entropy": 3}
    rows = [{"case": "8192 x 128256", "contender": name, "ms": ms} for name, ms in times.items()]
    text = json.dumps({"suite": "options", "changes": [], "rows": rows})
    code, check = "import sys; open(sys.argv[1], 'w').write(sys.argv[2])", Check(tmp_path)
    check.run_part(python("writes", code, str(tmp_path / "own.json"), text, stem="own"), 60)
    check.run_part(python("writes nothing", "", stem="own"), 60)
    first, second = ([v.split()[0] for v in part["marks"]] for part in summary(tmp_path).values())
    assert first == ["met", "MISSED", "unmeasured"] and second == []
    assert check.report() == 0 and "MISSED         1.50 <= 1.15" in capsys.readouterr().out


@pytest.mark.parametrize("cores", [2, 16, 128])
def test_the_core_kernels_come_first_and_cover_all_their_tests(cores):
    first, second, *_ = gpu_check.full_stages(1, cores, Path("out"))
    for stage, folder in [(first, "tests/kernels"), (second, "tests/distributed")]:
        shares = [part.arguments[-1] for part in stage.parts if folder in part.arguments]
        assert shares == [f"--part={n + 1}/{len(shares)}" for n in range(len(shares))] != []
        assert len(stage.parts) <= cores


def test_several_cards_run_benchmarks_together():
    def on_ranks(cards):
        parts = [part for stage in gpu_check.full_stages(cards, 16, Path()) for part in stage.parts]
        return {p.name for p in parts if p.stem and f"--nproc-per-node={cards}" in p.arguments}

    assert on_ranks(1) == set() and on_ranks(8) == {"loss-8ranks", "head-8ranks", "fsdp-8ranks"}

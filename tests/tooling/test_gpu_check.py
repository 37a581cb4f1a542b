"""`bench/gpu_check.py`: what it runs and when, what it leaves, and how it ends what hangs.

.ci/rehearse runs the command itself.
"""

import json
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import compared
import gpu_check
from gpu_report import Report
from manual import ROOT
from shardloss._bench.contenders import CONTENDERS
from shardloss._bench.inputs import Case, Inputs
from shardloss._bench.suites import SUITES
from table import with_true_sums

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the GPU check reads /proc")
SLEEP = "import time; time.sleep(60)"
# As torchrun starts a rank.
LAUNCH = f"""
import subprocess, sys, time
print(subprocess.Popen([sys.executable, "-c", "{SLEEP}"], start_new_session=True).pid)
time.sleep(float(sys.argv[1]))
"""


FILES = {"summary.md", "failures.txt", "results.json", "log.txt", "details.zip"}


@pytest.fixture
def report(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "out").mkdir()
    return Report(tmp_path / "out", tmp_path / "scratch")


def statuses(folder):
    parts = json.loads((folder / "results.json").read_text())["parts"]
    return {name: part["status"] for name, part in parts.items()}


def ends_soon(pid):
    for _ in range(100):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z"):
                return True
        except OSError:
            return True
        time.sleep(0.05)
    return False


@on_linux
def test_a_part_that_fails_or_hangs_leaves_the_later_ones_their_time(report):
    first = {"hangs": ["-c", SLEEP], "fails": ["-c", "raise SystemExit('broken')"]}
    gpu_check.run([(1, first), (29, {"passes": ["-c", ""]})], 60, report)
    assert statuses(report.out) == {"hangs": "timed out", "fails": "failed", "passes": "passed"}
    failures = report.failures.read_text()
    assert "broken" in failures and 'File "<string>", line 1' in failures  # where it hung
    assert {path.name for path in report.out.iterdir()} == FILES


@on_linux
@pytest.mark.parametrize("launcher_lives, status", [(60, "timed out"), (1, "passed")])
def test_no_rank_outlives_its_part(report, launcher_lives, status):
    parts = {"ranks": ["-c", LAUNCH, str(launcher_lives)]}
    gpu_check.run([(1, parts)], 2 if status == "timed out" else 60, report)
    assert statuses(report.out) == {"ranks": status}
    assert ends_soon(int((report.out / "log.txt").read_text().splitlines()[1]))


@on_linux
def test_a_run_that_is_killed_leaves_its_failures_and_results(tmp_path):
    (tmp_path / "test_two.py").write_text(
        "import pathlib, time\n"
        "def test_fails(): assert 1 + 1 == 3\n"
        "def test_hangs():\n"
        f"    pathlib.Path('{tmp_path}/scratch/own.csv').write_text('so far')\n"
        f"    while not pathlib.Path('{tmp_path}/end').exists(): time.sleep(0.1)\n"
    )
    script = f"""
from pathlib import Path
from gpu_check import Report, run
report = Report(Path("{tmp_path}/out"), Path("{tmp_path}/scratch"))
tests = ["-m", "pytest", "-v", "-p", "tests.conftest", "-o", "pythonpath={ROOT}/tests/support"]
tests += [f"--failures={{report.failures}}", "{tmp_path}/test_two.py"]
run([(1, {{"tests": tests}}), (1, {{"later": ["-c", ""]}})], 600, report)"""
    (tmp_path / "scratch").mkdir()
    (tmp_path / "out").mkdir()
    details = tmp_path / "out/details.zip"
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT / "bench") as process:
        try:
            while not (details.exists() and zipfile.ZipFile(details).namelist()):
                assert process.poll() is None
                time.sleep(0.1)
        finally:
            process.kill()
            (tmp_path / "end").touch()
    out = tmp_path / "out"
    assert statuses(out) == {"tests": "cut short", "later": "not started"}
    assert "::test_fails" in (out / "failures.txt").read_text()
    assert "assert (1 + 1) == 3" in (out / "failures.txt").read_text()
    assert "::test_hangs" in (out / "log.txt").read_text()
    assert zipfile.ZipFile(details).read("own.csv") == b"so far"
    assert FILES <= {path.name for path in out.iterdir()} <= FILES | {"draft"}


def test_a_benchmark_is_judged_by_what_it_wrote(report):
    times = {"shardloss": 2, "shardloss, all options": 2.2, "shardloss token_stats, entropy": 3}
    case = SUITES["options"][0].name
    rows = [{"case": case, "contender": name, "ms": ms} for name, ms in times.items()]
    rows.append({"case": case, "contender": "liger, soft cap", "error": "its cause"})
    text = json.dumps({"suite": "options", "changes": [], "ranks": 1, "rows": rows})
    for written in (text, text[:20]):  # the second is caught as it is being rewritten
        (report.scratch / "options.json").write_text(written)
        report.publish()
        lines = (report.out / "summary.md").read_text().partition("```\n")[2].splitlines()
        assert [line.split()[0] for line in lines[:4]] == ["FAILED:", "met", "MISSED", "unmeasured"]
        assert json.loads((report.out / "results.json").read_text())["benchmarks"]["options"]


def test_the_readmes_table_has_each_measurement_beside_its_estimate(report):
    place = {"call": "Head, mean loss, 1 GPU", "contender": "shardloss fused head"}
    row = place | {"ms": 12.34, "peak_bytes": 5 << 20, "gradient_error": 0.0025, "mhz": 1755}
    results = {"suite": "table", "changes": [], "rows": [row], "device": "H100", "versions": {}}
    (report.scratch / "table.json").write_text(json.dumps(results))
    report.publish()
    rows = json.loads(compared.ESTIMATES.read_text())["rows"]
    (estimate,) = (row["estimated_ms"] for row in rows if place.items() <= row.items())
    summary = (report.out / "summary.md").read_text()
    assert f"**shardloss fused head** | 12.34 | {estimate:.2f} | 5 | 0.25% |" in summary
    assert "Measured on one H100 at 1755 to 1755 MHz" in summary


@pytest.mark.parametrize("page", compared.PAGES)
def test_the_manual_shows_the_stored_estimates(page):
    """A page with measured times has them in the GPU check's own table."""
    text = (ROOT / page).read_text()
    assert "| Measured ms |" in text or f"\n\n{compared.table_of_page(page)}\n\n" in text


@pytest.mark.gpu
def test_one_rank_of_several_gets_the_whole_groups_loss():
    """Its kernels would stop at a sum without the other ranks, and give another loss."""
    case = Case(24, 16, 3 * 4099, chunk_size=8)
    shards = []
    for rank in range(3):
        with compared.one_of(3, rank) as mesh:
            shards.append(Inputs(case, mesh).original)
    with_sums = with_true_sums(CONTENDERS["shardloss fused head"], case, 3)
    with compared.one_of(3) as mesh:
        inputs = Inputs(case, mesh)
        step = with_sums.make_step(inputs)
        losses = [step().loss.detach() for _ in range(3)]
    logits = F.linear(inputs.hidden.detach(), torch.cat(shards))
    torch.testing.assert_close(losses, [F.cross_entropy(logits.float(), inputs.target)] * 3)


@pytest.mark.parametrize("gpus, cores", [(1, 2), (1, 16), (8, 128)])
def test_every_stage_is_in_one_group_and_names_what_exists(report, gpus, cores):
    names = [name for group in gpu_check.GROUPS.values() for name in group]
    assert len(names) == len(set(names))
    stages = [gpu_check.parts_of(name, gpus, cores, report, small=False) for name in names]
    commands = [arguments for parts in stages for arguments in parts.values()]
    suites = {command[command.index("bench") + 1] for command in commands if "bench" in command}
    assert len(suites) == 7 and suites <= set(SUITES)
    paths = {
        word for command in commands for word in command if word.startswith(("tests", "bench/"))
    }
    assert len(paths) == 5 and all((ROOT / path).exists() for path in paths)
    on_all_gpus = [c for c in commands if "bench" in c and f"--nproc-per-node={gpus}" in c]
    assert len(on_all_gpus) == (gpus > 1)

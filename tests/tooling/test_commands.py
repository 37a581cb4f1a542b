"""The benchmark, the GPU check and the examples, as commands at small sizes."""

import csv
import json
import re
import subprocess
import sys
import time
import zipfile
from unittest import mock

import pytest
import torch

import backends
import gpu_check
from manual import ROOT
from models import tiny
from ranks import TORCHRUN
from shardloss import __main__
from shardloss._commands.bench import cases, targets
from shardloss._commands.bench import run as bench_run


def run(*arguments):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def read_results(folder, suite):
    results = json.loads((folder / f"{suite}.json").read_text())
    assert (folder / f"{suite}.png").stat().st_size > 1000
    assert results["device"] and results["versions"]["torch"]
    assert not [row for row in results["rows"] if "error" in row]
    return results["rows"]


@pytest.mark.slow
def test_the_gpu_check(tmp_path):
    pytest.importorskip("triton")
    assert "no part failed" in run("bench/gpu_check.py", "--small", "--out", tmp_path)
    assert len(json.loads((tmp_path / "summary.json").read_text())) == 13
    for suite in ("options", "head", "sweep", "distil", "sampler"):
        read_results(tmp_path, suite)
    with zipfile.ZipFile(tmp_path / "gpu-check.zip") as archive:
        assert {*archive.namelist(), "gpu-check.zip"} == {path.name for path in tmp_path.iterdir()}
    rows = [row for row in read_results(tmp_path, "loss") if row["case"] == "8192 x 50257"]
    assert all("ms" in row or "skipped" in row for row in rows) and len(rows) == 10
    losses = [row["loss"] for row in rows if "loss" in row]
    assert len(losses) >= 4 and max(losses) - min(losses) < 0.05  # some are rounded to bfloat16


def test_a_part_that_fails_or_hangs_does_not_stop_the_check(tmp_path):
    check = gpu_check.Check(tmp_path)
    check.run("hangs", ["-c", "import time; time.sleep(600)"], time.monotonic() + 0.5)
    check.run("fails", ["-c", "raise SystemExit('broken')"], time.monotonic() + 60)
    check.run("passes", ["-c", ""], time.monotonic() + 60)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [part["status"] for part in summary.values()] == ["timed out", "failed", "passed"]
    assert "broken" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize("suite", cases.SUITES)
def test_verdicts(suite):
    def verdicts(**figures):
        rows = [
            {"case": case.name, "contender": name, **figures}
            for case in cases.SUITES[suite]
            for name in case.contenders
        ]
        return {line.split()[0] for line in targets.verdicts(suite, rows)}

    assert verdicts(skipped="") == {"unmeasured"}
    # All contenders alike: a target to be faster is missed, and one to be no slower is met.
    alike = {"cpu-alone": {"MISSED"}} | {s: {"met"} for s in ("options", "compiled", "fsdp")}
    expected = alike.get(suite, {"met", "MISSED"})
    assert verdicts(ms=1, peak_bytes=1, shards=1, chunks=3, ranks=1) == expected


def test_the_benchmark_under_torchrun(tmp_path):
    run(*TORCHRUN, "bench/benchmark.py", "cpu-head", "--small", "--out", tmp_path)
    rows = {row["contender"]: row for row in read_results(tmp_path, "cpu-head")[:-1]}
    assert rows[cases.UNFUSED]["loss"] == pytest.approx(rows[cases.FUSED]["loss"])
    assert rows[cases.POLICY]["loss"] == pytest.approx(rows[cases.STATS_POLICY]["loss"])


@pytest.mark.slow
def test_the_benchmark_beside_fsdp(tmp_path):
    shape = ["--tokens", "256", "--vocab", "4096", "--hidden", "256"]
    run(*TORCHRUN, "bench/benchmark.py", "cpu-fsdp", *shape, "--out", tmp_path)
    ours, gathered, stock = read_results(tmp_path, "cpu-fsdp")
    assert ours["loss"] == pytest.approx(stock["loss"]) == gathered["loss"]
    # A rank sends half of the weight and of its gradient, or its tokens and the others' gradient.
    assert gathered["sent_bytes"] == stock["sent_bytes"] == 4096 * 256 * 4
    assert 1 < ours["sent_bytes"] / (2 * 256 * 256 * 4) < 1.25


def test_the_benchmark_at_the_users_own_shape(tmp_path):
    shape = ["--tokens", "6", "--vocab", "300", "--hidden", "8", "--dtype", "float32"]
    with (
        mock.patch.object(sys, "argv", ["", "bench", *shape, "--out", str(tmp_path)]),
        mock.patch.dict(bench_run._TURNS, cpu=(1, 0)),
        mock.patch.object(torch, "set_num_threads"),
        torch.compiler.config.patch(cache_key_tag=""),
    ):
        assert __main__.main() == 0
    results = {row["contender"]: row for row in read_results(tmp_path, "bench")}
    with (tmp_path / "bench.csv").open() as file:
        rows = {row["contender"]: row for row in csv.DictReader(file)}
    ours, report = rows[cases.OURS], (tmp_path / "bench.md").read_text()
    assert [ours[name] for name in ("tokens", "vocab", "dtype")] == ["6", "300", "float32"]
    assert float(ours["gb_per_s"]) == pytest.approx(3 * 6 * 300 * 4 / float(ours["ms"]) / 1e6)
    copy = results[cases.COPY]
    assert float(ours["share_of_copy"]) == pytest.approx(1.5 * copy["ms"] / float(ours["ms"]))
    assert int(ours["peak_bytes"]) >= 6 * 300 * 4 and rows[cases.FUSED]["hidden"] == "8"
    assert results[cases.OURS]["loss"] == pytest.approx(results[cases.TORCH]["loss"])
    assert ours["device"] in report and f"torch {ours['torch_version']}" in report
    assert f"| {cases.OURS} | {float(ours['ms']):.3f} |" in report


@pytest.mark.parametrize(
    "arguments, text",
    [
        ("--tokens 0", "--tokens must be at least 1"),
        ("--vocab 99999999", "--vocab must be at most"),
        ("cpu --hidden 8", "has no head"),
        ("--out README.md", "--out must be a folder"),
    ],
)
def test_the_benchmark_names_a_bad_argument(arguments, text, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "argv", ["", "bench", *arguments.split()])
    with pytest.raises(SystemExit):
        __main__.main()
    assert text in capsys.readouterr().err


compiled_only = pytest.mark.skipif(not backends.EMULATOR, reason="needs ptxrun")


@compiled_only
def test_the_host_time_benchmark(tmp_path):
    run("bench/host_time.py", "--rounds", "2", "--out", tmp_path)
    results = json.loads((tmp_path / "host.json").read_text())
    assert results["8 ranks"]["shardloss"] > 0 and len(results["targets"]) == 4


@compiled_only
def test_tuning_the_compiled_kernels(tmp_path):
    entries = ["statistics", "gradient", "pair_statistics", "mixture", "pair_gradient"]
    output = run("bench/tune.py", "--small", "--only", *entries, "--out", tmp_path)
    names = {"Tuning": lambda *values: values}
    exec(output, names)
    times = json.loads((tmp_path / "tune.json").read_text())
    for entry in entries:
        tried = [(row["elements"], row["warps"], row["registers"]) for row in times[entry]]
        assert len(tried) == 2 and names["TUNINGS"][entry] in tried


@compiled_only
def test_the_demo_on_compiled_kernels():
    output = run(*TORCHRUN, "examples/demo.py", "--steps", "3")
    assert "Triton kernels, compiled for sm_90" in output and largest_difference(output) < 1e-5


def largest_difference(output):
    return float(re.search(r"largest difference in loss over \d+ steps: (\S+)", output)[1])


def test_the_demo_on_the_interpreter():
    pytest.importorskip("triton")
    assert (
        largest_difference(run(*TORCHRUN, "examples/demo.py", "--interpret", "--steps", "3")) < 1e-5
    )


def test_the_example_of_three_kinds_of_parallelism():
    four = [each.replace("node=2", "node=4") for each in TORCHRUN]
    output = run(*four, "examples/parallel.py", "--steps", "4")
    assert four != list(TORCHRUN) and largest_difference(output) < 1e-5


@pytest.mark.trainers
def test_the_benchmark_of_a_step_in_trl():
    pytest.importorskip("trl")
    output = run("bench/trl_step.py", "--tokens=32", "--vocab=99", "--hidden=16", "--rounds=1")
    ours, stock = map(float, re.findall(r"MiB, loss (\S+)", output))
    assert ours == pytest.approx(stock, abs=2e-4)


def save_a_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    tiny("llama", vocab_size=385, tie_word_embeddings=True).save_pretrained(tmp_path)
    import tokenizers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(ROOT / "README.md")], vocab_size=385, show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json")
    ).save_pretrained(tmp_path)


@pytest.mark.trainers
def test_the_grpo_example_closes_the_gap(tmp_path):
    save_a_model(tmp_path)
    options = ["--model", tmp_path, "--plot", tmp_path / "gap.png", "--steps", "3", "--length", "6"]
    output = run(*TORCHRUN, "examples/grpo.py", *options)
    gaps = [float(each) for each in re.findall(r"mean gap with .*: (\S+)", output)]
    whole, kept, unrounded, same_logits, invariant = gaps
    assert whole > 10 * kept > 100 * unrounded and 1e-6 > same_logits > invariant == 0
    assert (tmp_path / "gap.png").exists()


@pytest.mark.trainers
@pytest.mark.parametrize("example", ["finetune", "finetune --tensor-parallel", "distil"])
def test_an_example_on_a_model_in_a_folder(tmp_path, example):
    save_a_model(tmp_path)
    options = ["--model", tmp_path, "--text", ROOT / "README.md", "--plot", tmp_path / "loss.png"]
    example, *flags = example.split()
    if example == "distil":
        tiny("llama", vocab_size=385).save_pretrained(tmp_path / "teacher")
        options += ["--teacher", tmp_path / "teacher"]
    options += [*flags, "--steps", "4", "--length", "16"]
    output = run(*TORCHRUN, f"examples/{example}.py", *options)
    assert largest_difference(output) < 1e-5 and (tmp_path / "loss.png").exists()

"""`bench/roofline.py`, against what can be worked out by hand."""

import importlib.util
import json

import pytest
from commands import run

import backends
import compared
from manual import ROOT

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(backends.CARD, reason="the emulator does not run beside a GPU"),
]
TOKENS, HIDDEN, WIDTH = 4096, 1024, 16384
HEADS = ["mean", "mean32", "frozen-mean", "stats", "frozen", "kl"]
OUTSIDE = ["env", "-u", "CUDARUN", f"PYTHONPATH={ROOT}/python"]
BYTES_PER_MS, FLOPS_PER_MS, LAUNCH_MS = 2.8e9, 650e9, 4e-3


def roofline(folder, *arguments):
    """From outside the emulator, which the script must start by itself."""
    output = run("bench/roofline.py", *arguments, "--out", folder, launcher=OUTSIDE)
    assert output.startswith("An estimate")
    return output, json.loads((folder / "roofline.json").read_text())["rows"]


def test_the_loss_and_a_mean_on_eight_ranks(tmp_path):
    shape = [f"--tokens={TOKENS}", f"--hidden={HIDDEN}", f"--vocab={8 * WIDTH}", "--ranks=8"]
    output, rows = roofline(tmp_path, *shape, "--calls", "loss", "mean")
    found = {row["contender"]: row for row in rows}
    loss = found["shardloss"]
    mean = found["shardloss fused head"]
    logits = TOKENS * WIDTH
    passes = 6 * logits / BYTES_PER_MS
    matmuls = 3 * 2 * logits * HIDDEN / FLOPS_PER_MS
    assert loss["over_floor"] == pytest.approx(loss["estimated_ms"] / passes)
    assert mean["over_floor"] == pytest.approx(mean["estimated_ms"] / (matmuls + passes))
    # Four kernels, and the fill of the upstream gradient.
    assert (loss["launches"], loss["syncs"]) == (5, 0)
    assert loss["estimated_ms"] == pytest.approx(passes + 5 * LAUNCH_MS, rel=0.01)
    assert loss["peak_bytes"] == pytest.approx(2 * logits, rel=0.01)
    assert mean["over_floor"] > 1
    assert found["torch loss_parallel"]["estimated_ms"] > 2 * loss["estimated_ms"]
    assert not [row for row in rows if "error" in row]
    assert f" {mean['over_floor']:.2f} |" in output


def test_the_heads_calls_are_near_their_floor(tmp_path):
    """The estimate follows from counts of launches, bytes and operations, so it never varies."""
    _, llama = roofline(tmp_path, "--no-peers", "--calls", "loss", "fp8", *HEADS)
    in_fp8 = [row for row in llama if "fp8" in row["contender"]]
    alone = in_fp8[0]
    tokens, hidden, vocab = compared.LLAMA
    matmuls = 2 * tokens * hidden * vocab * (1 / FLOPS_PER_MS + 2 / 1250e9)
    passes = (6 * tokens + 5 * hidden) * vocab / BYTES_PER_MS
    assert alone["over_floor"] == pytest.approx(alone["estimated_ms"] / (matmuls + passes))
    assert alone["estimated_ms"] <= 33 and not any(row["syncs"] for row in in_fp8)
    rows = [row for row in llama if row["hidden"] and row not in in_fp8]
    for shape in [
        "--vocab=100352 --ranks=8",
        "--tokens=16384 --hidden=1024 --vocab=151936 --ranks=1",
    ]:
        rows += roofline(tmp_path, "--no-peers", *shape.split(), "--calls", *HEADS)[1]
    assert len(rows) == 4 * len(HEADS)
    assert [row for row in rows if not 1 < row["over_floor"] <= 1.08 or row["syncs"]] == []
    # The manual's figures are today's. `roofline.py --table` renews them.
    stored = compared.beside_estimates([])
    for row in llama:
        for field in ("estimated_ms", "peak_bytes"):
            earlier = stored[row["call"], row["contender"]][field]
            assert row[field] == pytest.approx(earlier, rel=0.02), row


def test_the_estimate_beside_times_that_others_recorded():
    output = run("bench/roofline.py", "--recorded", launcher=OUTSIDE)
    lines = [line.rstrip("| ") for line in output.splitlines()[-9:] if "not installed" not in line]
    ratios = [float(line.rpartition("|")[2]) for line in lines]
    assert len(ratios) >= 5 and "the Liger-Kernel project's" in output
    assert f"{min(ratios):.2f} to {max(ratios):.2f}" in (ROOT / "README.md").read_text()


@pytest.mark.slow
def test_the_gradients_errors(tmp_path):
    """PyTorch's chunked head adds its 32 chunks up in bfloat16."""
    shape = ["--tokens=512", "--vocab=128256", "--ranks=1"]
    _, rows = roofline(tmp_path, *shape, "--calls", "mean", "--errors")
    errors = {row["contender"]: row.get("gradient_error") for row in rows}
    chunked = errors["F.linear_cross_entropy, chunking_method=auto"]
    assert 1e-3 < errors["shardloss fused head"] < 3e-3 < chunked < 2e-2


@pytest.mark.slow
def test_every_call_on_a_grid(tmp_path):
    _, rows = roofline(tmp_path, "--tokens", "2048", "4096", "--vocab=50257", "--ranks", "1", "3")
    names = {compared.CALLS[key].ours for key in ("loss", *HEADS)}
    ours = [row for row in rows if row["contender"] in names]
    assert len(ours) == 4 * 7 and not [row for row in rows if "error" in row]
    assert all(row["over_floor"] > 1 and row["syncs"] == 0 for row in ours)
    # A frozen head has no gradient of its weight to multiply or to hold.
    trained, frozen, *_ = (row for row in ours if "log-probabilities" in row["call"])
    matmul_ms = 2 * 2048 * 4096 * 50257 / FLOPS_PER_MS
    assert trained["estimated_ms"] - frozen["estimated_ms"] > 0.99 * matmul_ms
    assert frozen["peak_bytes"] < 2 * 4096 * 50257 < trained["peak_bytes"]
    trl = [row for row in rows if row["contender"].startswith("trl") and row["ranks"] == 1]
    assert {"estimated_ms" in row for row in trl} == {importlib.util.find_spec("trl") is not None}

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
    pytest.mark.skipif(backends.CARD, reason="the emulator does not run beside a card"),
]
TOKENS, HIDDEN, WIDTH = 4096, 1024, 16384
OUTSIDE = ["env", "-u", "PYTHONPATH", "-u", "CUDARUN"]
BYTES_PER_MS, FLOPS_PER_MS, LAUNCH_MS = 2.8e9, 650e9, 4e-3


def roofline(folder, *arguments):
    """From outside the emulator, which the script must start by itself."""
    output = run("bench/roofline.py", *arguments, "--out", folder, launcher=OUTSIDE)
    assert output.startswith("An estimate")
    return output, json.loads((folder / "roofline.json").read_text())["rows"]


def test_the_loss_and_a_mean_on_eight_ranks(tmp_path):
    shape = [f"--tokens={TOKENS}", f"--hidden={HIDDEN}", f"--vocab={8 * WIDTH}", "--ranks=8"]
    output, rows = roofline(tmp_path, *shape, "--calls", "loss", "mean")
    found, logits = {(row["call"], row["contender"]): row for row in rows}, TOKENS * WIDTH
    loss, mean = found["loss", "shardloss"], found["mean", "shardloss fused head"]
    passes, products = 6 * logits / BYTES_PER_MS, 3 * 2 * logits * HIDDEN / FLOPS_PER_MS
    assert loss["floor_ms"] == pytest.approx(passes, rel=1e-4)
    assert mean["floor_ms"] == pytest.approx(products + passes, rel=1e-4)
    # Four kernels, and the fill of the upstream gradient.
    assert (loss["launches"], loss["waits"]) == (5, 0)
    assert loss["ms"] == pytest.approx(passes + 5 * LAUNCH_MS, rel=0.01)
    assert loss["peak_bytes"] == pytest.approx(2 * logits, rel=0.01)
    assert mean["over_floor"] == mean["ms"] / mean["floor_ms"] > 1
    assert found["loss", "torch loss_parallel"]["ms"] > 2 * loss["ms"]
    assert not [row for row in rows if "error" in row]
    cells = [f"{row['over_floor']:.2f}" for row in (loss, mean)]
    assert output.endswith(f"| {8 * WIDTH} | 8 | {' | '.join(cells)} |\n")


def test_the_heads_calls_are_near_their_floor(tmp_path):
    """The estimate follows from counts of launches, bytes and operations, so it never varies."""
    _, rows = roofline(tmp_path, "--no-peers")
    heads = [row for row in rows if row["call"] != "loss"]
    assert len(heads) == 24
    assert [row for row in heads if not 1 < row["over_floor"] <= 1.08 or row["waits"]] == []
    # The manual's figures are today's. `roofline.py --table` renews them.
    stored = json.loads(compared.ESTIMATES.read_text())["rows"]
    stored = {(row["call"], row["ranks"], row["contender"]): row for row in stored}
    for row in (row for row in rows if row["vocab"] == compared.LLAMA[2]):
        earlier = stored[row["call"], row["ranks"], row["contender"]]
        for field in ("ms", "peak_bytes"):
            assert row[field] == pytest.approx(earlier[field], rel=0.02), row


def test_the_estimate_beside_times_that_others_recorded():
    output = run("bench/roofline.py", "--recorded", launcher=OUTSIDE)
    page = (ROOT / "docs/benchmarks.md").read_text()
    lines = [line.rstrip("| ") for line in output.splitlines()[-9:] if "not installed" not in line]
    assert len(lines) >= 5 and "the Liger-Kernel project's" in output
    assert [line for line in lines if line not in page] == []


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
    ours = [row for row in rows if row["contender"] == compared.CALLS[row["call"]].ours]
    assert len(ours) == 4 * 7 and not [row for row in rows if "error" in row]
    assert all(row["over_floor"] > 1 and row["waits"] == 0 for row in ours)
    # A frozen head has no gradient of its weight to multiply or to hold.
    trained, frozen = (next(r for r in ours if r["call"] == call) for call in ("stats", "frozen"))
    assert trained["ms"] - frozen["ms"] > 0.99 * 2 * 2048 * 4096 * 50257 / FLOPS_PER_MS
    assert frozen["peak_bytes"] < 2 * 4096 * 50257 < trained["peak_bytes"]
    trl = [row for row in rows if row["contender"].startswith("trl") and row["ranks"] == 1]
    assert {"ms" in row for row in trl} == {importlib.util.find_spec("trl") is not None}

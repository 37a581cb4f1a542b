"""`python -m shardloss bench`, at small sizes."""

import csv
import ctypes
import json
import sys
from unittest import mock

import pytest
import torch
from commands import SHARDLOSS, run, run_here, torchrun

import backends
import breadth
from ranks import TORCHRUN
from shardloss._bench.contenders import CONTENDERS, named
from shardloss._bench.contenders.registry import Contender
from shardloss._bench.inputs import Case
from shardloss._bench.memory import wait_for_autograd
from shardloss._bench.suites import SUITES
from shardloss._bench.trial import PACES, Pace, Trial

CPU_SUITES = [suite for suite in SUITES if suite.startswith("cpu")]
GPU_SUITES = [suite for suite in SUITES if suite not in CPU_SUITES]
COMPILED = [name for name in CONTENDERS if name.endswith("compiled")]
NOT_EVERYWHERE = named("shardloss*float32 logits", "shardloss*fp8_backward=True")
UNCOMPILED = [f"--without={name}" for name in COMPILED]


def read_rows(folder, stem):
    results = json.loads((folder / f"{stem}.json").read_text())
    assert results["device"] and results["versions"]["torch"]
    assert not [row for row in results["rows"] if "error" in row]
    return results["rows"]


def bare(make_step):
    return Contender(make_step, loss=None, passes=3, baseline=False)


def by_contender(rows):
    return {row["contender"]: row for row in reversed(rows)}


def assert_complete(folder, suite, ranks, without=()):
    """Every contender ran or says why not, ours ran, and all have about the right gradients."""
    stem = f"{suite}-{ranks}-small"
    rows = read_rows(folder, stem)
    small = {}
    for case in SUITES[suite]:
        small.setdefault(case.shrunk().name, case.contenders)
    expected = [(case, name) for case in small for name in small[case] if name not in without]
    assert [(row["case"], row["contender"]) for row in rows] == expected
    for row in rows:
        may_skip = "shardloss" not in row["contender"] or row["contender"] in NOT_EVERYWHERE
        assert "peak_bytes" in row or ("skipped" in row and may_skip), row
        assert row["case"].startswith(f"{row['tokens']} tokens")
        if CONTENDERS[row["contender"]].loss and "loss" in row and "sent_bytes" not in row:
            assert row["gradient_error"] < 0.02, row
    assert (folder / f"{stem}.png").stat().st_size > 1000


@pytest.fixture
def no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.delitem(sys.modules, "shardloss._bench.plots", raising=False)


def test_a_peers_name_lists_its_settings_and_a_misspelt_one_is_refused():
    (name,) = named("liger fused linear, chunk*=4")
    assert name == "liger fused linear, chunk_mem_const=4"
    assert CONTENDERS[name].make_step.keywords == {"chunk_mem_const": 4}
    with pytest.raises(KeyError, match="no contender is named 'ligre'"):
        named("shardloss", "ligre")


@pytest.mark.gpu
def test_every_suite_runs_to_the_end_on_nccl(tmp_path):
    """The loss comes last, for its graphs hold all-reduces when the group is about to end."""
    suites = sorted(set(GPU_SUITES) - {"compiled"}, key=lambda suite: (suite == "loss", suite))
    arguments = *suites, *UNCOMPILED, "--small", "--out", tmp_path
    output = run(*torchrun(2), SHARDLOSS, "bench", *arguments)
    assert "2 nccl ranks" in output and "outside PyTorch's allocator" in output.splitlines()[-1]
    for suite in suites:
        assert_complete(tmp_path, suite, "2ranks", without=COMPILED)
    rows = [row for row in read_rows(tmp_path, "loss-2ranks-small") if row["vocab"] % 2]
    losses = [row["loss"] for row in rows if "loss" in row]
    assert len(losses) >= 4 and max(losses) - min(losses) < 0.05  # some are rounded to bfloat16


@pytest.mark.gpu
@pytest.mark.slow
def test_the_compiled_suite_on_nccl(tmp_path):
    run(*torchrun(2), SHARDLOSS, "bench", "compiled", "head", "--small", "--out", tmp_path)
    assert_complete(tmp_path, "head", "2ranks")
    assert_complete(tmp_path, "compiled", "2ranks")
    rows = by_contender(read_rows(tmp_path, "compiled-2ranks-small"))
    assert rows["torch loss_parallel, compiled"]["loss"] == pytest.approx(
        rows["shardloss"]["loss"], abs=0.05
    )


@pytest.mark.gpu
@pytest.mark.slow
def test_every_suite_on_one_gpu(tmp_path):
    suites = [suite for suite in GPU_SUITES if suite != "fsdp"]
    peers = {"PTXRUN_SHARED_RACES": "allow", "PTXRUN_GLOBAL_RACES": "allow"}
    run(SHARDLOSS, "bench", *suites, "--small", "--out", tmp_path, **peers)
    for suite in suites:
        assert_complete(tmp_path, suite, "1rank")


@pytest.mark.gpu
@pytest.mark.slow
def test_ranks_that_share_a_card_skip_graphs_and_its_other_memory(tmp_path):
    command = SHARDLOSS, "bench", "loss", "--small", "--out", tmp_path
    assert "2 gloo ranks" in run(*TORCHRUN, *command, CUDA_VISIBLE_DEVICES="0")
    for row in read_rows(tmp_path, "loss-2ranks-small"):
        if row["contender"] == "shardloss":
            assert ("skipped" in row) == ("graph" in row["case"]) and "outside_bytes" not in row


@pytest.mark.gpu
@pytest.mark.skipif(backends.CARD, reason="other processes on a card would count too")
def test_memory_outside_the_allocator_is_charged_to_who_took_it(tmp_path, no_matplotlib):
    runtime, pointer, size = ctypes.CDLL(None), ctypes.c_void_p(), 64 << 20

    def taking_buffers(inputs):
        def step():  # once, as NCCL does at a collective's first use
            if not pointer:
                assert runtime.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(size)) == 0

        return step

    def taking_tensors(inputs):
        return lambda: inputs.target.new_empty(size // 8).shape

    contenders = {"buffers": bare(taking_buffers), "tensors": bare(taking_tensors)}
    suite = [Case(8, 0, 64, tuple(contenders))]
    with mock.patch.dict(CONTENDERS, contenders), mock.patch.dict(SUITES, options=suite):
        status, output = run_here("bench", "options", "--small", "--out", tmp_path)
    runtime.cudaFree(pointer)
    rows = read_rows(tmp_path, "options-1rank-small")
    assert [(row["outside_bytes"], row["peak_bytes"]) for row in rows] == [(size, 0), (0, size)]
    assert status == 0 and output.endswith("allocator at the end: 64 MiB\n")


@pytest.mark.gpu
@pytest.mark.parametrize("capability, field", [((9, 0), "ms"), ((8, 0), "skipped")])
def test_fp8_is_skipped_on_a_gpu_without_it(tmp_path, no_matplotlib, capability, field):
    if torch.cuda.get_device_capability() < (8, 9) and field == "ms":
        pytest.skip("this GPU has no FP8")
    suite = [Case(8, 16, 64, named("*fp8_backward=True"))]
    with (
        mock.patch.dict(SUITES, head=suite),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=capability),
    ):
        assert run_here("bench", "head", "--small", "--out", tmp_path)[0] == 0
    assert field in read_rows(tmp_path, "head-1rank-small")[0]


@pytest.mark.gpu
def test_an_earlier_steps_gradients_are_gone_before_a_peak_is_taken():
    leaf = torch.ones(1024, device="cuda", requires_grad=True)
    before = torch.cuda.memory_allocated()
    for _ in range(300):  # autograd's thread is late only now and then
        torch.autograd.grad((leaf * 2).sum(), leaf)
        wait_for_autograd("cuda")
        assert torch.cuda.memory_allocated() <= before


@breadth.cases("suites", [["cpu-head", "cpu-fsdp"]], [CPU_SUITES])
def test_ranks_and_one_rank_keep_their_own_results(tmp_path, suites, no_matplotlib):
    run(*torchrun(2), "-m", "shardloss", "bench", *suites, "--small", "--out", tmp_path)
    assert run_here("bench", "cpu-head", "--small", "--out", tmp_path)[0] == 0
    for suite in suites:
        assert_complete(tmp_path, suite, "2ranks")
    for count, stem in enumerate(["cpu-head-1rank-small", "cpu-head-2ranks-small"], start=1):
        rows = by_contender(read_rows(tmp_path, stem))
        assert rows["shardloss fused head"]["ranks"] == count
        assert rows["linear + shardloss"]["loss"] == pytest.approx(
            rows["shardloss fused head"]["loss"]
        )
        assert rows["shardloss linear_token_loss, policy"]["loss"] == pytest.approx(
            rows["shardloss linear_token_stats, policy"]["loss"]
        )
    rows = by_contender(read_rows(tmp_path, "cpu-fsdp-2ranks-small"))
    assert rows["shardloss data_parallel"]["loss"] == pytest.approx(
        rows["FSDP2, stock loss"]["loss"]
    )
    assert rows["FSDP2, stock loss"]["sent_bytes"] == 4096 * 16 * 4


@pytest.mark.slow
def test_the_bytes_sent_beside_fsdp(tmp_path):
    shape = ["--tokens", "256", "--vocab", "4096", "--hidden", "256"]
    run(*torchrun(2), "-m", "shardloss", "bench", "cpu-fsdp", *shape, "--out", tmp_path)
    ours, gathered, stock = read_rows(tmp_path, "cpu-fsdp-2ranks-tokens256-vocab4096-hidden256")
    assert ours["loss"] == pytest.approx(stock["loss"]) == gathered["loss"]
    # A rank sends half of the weight and of its gradient, or its tokens and the others' gradient.
    assert gathered["sent_bytes"] == stock["sent_bytes"] == 4096 * 256 * 4
    assert 1 < ours["sent_bytes"] / (2 * 256 * 256 * 4) < 1.25


def test_the_users_own_shape(tmp_path, no_matplotlib):
    shape = ["--tokens", "6", "--vocab", "300", "--hidden", "8", "--dtype", "float32"]
    stem = "bench-1rank-tokens6-vocab300-hidden8-float32"
    with mock.patch.dict(PACES, cpu=Pace(1, 0)):
        assert run_here("bench", *shape, *UNCOMPILED, "--out", tmp_path)[0] == 0
    results = by_contender(read_rows(tmp_path, stem))
    with (tmp_path / f"{stem}.csv").open() as file:
        rows = by_contender(list(csv.DictReader(file)))
    ours, report = rows["shardloss"], (tmp_path / f"{stem}.md").read_text()
    assert [ours[name] for name in ("tokens", "vocab", "dtype")] == ["6", "300", "float32"]
    assert float(ours["gb_per_s"]) == pytest.approx(3 * 6 * 300 * 4 / float(ours["ms"]) / 1e6)
    copy = results["device copy"]
    assert float(ours["share_of_copy"]) == pytest.approx(1.5 * copy["ms"] / float(ours["ms"]))
    assert int(ours["peak_bytes"]) >= 6 * 300 * 4 and rows["shardloss fused head"]["hidden"] == "8"
    assert results["shardloss"]["loss"] == pytest.approx(results["F.cross_entropy"]["loss"])
    assert ours["device"] in report and f"torch {ours['torch_version']}" in report
    assert f"| shardloss | {float(ours['ms']):.3f} |" in report


def test_without_arguments_it_times_the_head_too_with_speed_ups(tmp_path, no_matplotlib):
    status, output = run_here("bench", "--small", *UNCOMPILED, "--out", tmp_path)
    rows = by_contender(read_rows(tmp_path, "bench-1rank-small"))
    for ours, stock in [
        ("shardloss", "F.cross_entropy"),
        ("shardloss fused head", "F.linear + F.cross_entropy"),
    ]:
        assert rows[ours]["speed_up"] == rows[stock]["ms"] / rows[ours]["ms"]
        assert rows[stock]["speed_up"] == 1
    assert (
        "speed_up" not in rows["device copy"] and 1e-3 < rows["shardloss"]["gradient_error"] < 3e-3
    )
    assert status == 0 and "Speed-up" in output and "32768" not in output


def _only(tmp_path, make_step, name):
    suite = [Case(8, 4, 64, (name,), torch.float32)]
    contender = CONTENDERS[name]._replace(make_step=make_step)
    with mock.patch.dict(CONTENDERS, {name: contender}), mock.patch.dict(SUITES, cpu=suite):
        status, output = run_here("bench", "cpu", "--small", "--out", tmp_path)
    (row,) = json.loads((tmp_path / "cpu-1rank-small.json").read_text())["rows"]
    return status, output, row


@pytest.mark.parametrize("leaf", [0, 1])
def test_the_error_is_that_of_the_worse_gradient(tmp_path, no_matplotlib, leaf):
    right = CONTENDERS["F.linear + F.cross_entropy"].make_step

    def wrong(inputs):
        inputs.leaves[leaf].register_hook(lambda grad: grad * 1.25)
        return right(inputs)

    assert _only(tmp_path, wrong, "F.linear + F.cross_entropy")[2][
        "gradient_error"
    ] == pytest.approx(0.25, 1e-4)


@pytest.mark.parametrize(
    "name, is_ours", [("trl chunked head", False), ("shardloss fused head", True)]
)
def test_only_our_own_failure_prints_a_traceback(tmp_path, no_matplotlib, capsys, name, is_ours):
    status, output, row = _only(tmp_path, lambda inputs: 1 / 0, name)
    assert "FAILED: ZeroDivisionError" in output and "1 / 0" in row["traceback"]
    assert status == ("Traceback" in capsys.readouterr().err) == is_ours


@pytest.mark.gpu
def test_a_gpus_turn_counts_its_second_half_and_notes_the_clock(tmp_path, no_matplotlib):
    steps = []

    def timed(trial, repeats, pace, on_gpu=Trial._time_on_gpu):
        steps.append(repeats)
        on_gpu(trial, repeats, pace)
        return [100.0] if repeats == 1 else [1.0] * 4 + [2.0] * 4

    suite = [Case(8, 0, 64, ("device copy",))]
    with (
        mock.patch.dict(SUITES, options=suite),
        mock.patch.dict(PACES, cuda=PACES["cuda"]._replace(seconds=0.4, flushed_bytes=0)),
        mock.patch.object(Trial, "_time_on_gpu", timed),
        mock.patch.object(torch.cuda, "clock_rate", return_value=1755),
        mock.patch.object(torch.cuda, "power_draw", return_value=690000),
    ):
        run_here("bench", "options", "--out", tmp_path)
    (row,) = read_rows(tmp_path, "options-1rank")
    assert steps == [1, 8] * 3
    assert [row[field] for field in ("ms", "repeats", "mhz", "watts")] == [2, 12, 1755, 690]


@pytest.fixture
def whole_suite(tmp_path, no_matplotlib):
    """The output of a suite at its own shapes, in a folder that has an earlier run's plot."""
    (tmp_path / "cpu-alone-1rank.png").touch()
    with (
        mock.patch.dict(SUITES, {"cpu-alone": SUITES["cpu-alone"][-1:]}),
        mock.patch.dict(PACES, cpu=Pace(1, 0)),
    ):
        return run_here("bench", "cpu-alone", "--out", tmp_path)[1]


def test_users_see_no_pass_marks(whole_suite, tmp_path):
    everything = whole_suite + "".join(path.read_text() for path in tmp_path.iterdir())
    assert "torch loss_parallel" in whole_suite
    assert not {"met", "MISSED", "unmeasured"} & set(everything.replace('"', " ").split())


def test_a_missing_matplotlib_is_mentioned(whole_suite, tmp_path):
    assert "pip install matplotlib" in whole_suite and ".png" not in whole_suite
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".csv", ".json", ".md"]


@pytest.mark.parametrize(
    "arguments, text",
    [
        ("--tokens 0", "--tokens: must be from 1 to"),
        ("--vocab 99999999", "--vocab: must be from 4 to 16777214"),
        ("cpu --hidden 8", "has no head"),
        ("cpu losses", "must be among loss, "),
        ("loss", "needs a GPU"),
        ("cpu-fsdp --small", "cpu-fsdp needs several ranks"),
        ("cpu fsdp --small", "fsdp needs several ranks"),
        ("--out README.md", "--out: must be a folder"),
    ],
)
def test_a_bad_argument_is_named(arguments, text, capsys, monkeypatch, tmp_path):
    (tmp_path / "README.md").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        run_here("bench", *arguments.split())
    assert text in capsys.readouterr().err


@pytest.mark.gpu
def test_suites_for_a_cpu_and_for_a_gpu_do_not_mix(capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        run_here("bench", "cpu", "loss", "--out", tmp_path)
    assert "need a command each" in capsys.readouterr().err

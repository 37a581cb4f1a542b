"""`python -m shardloss check`: it passes what is right, and fails what is wrong."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from commands import SHARDLOSS, run, run_here, torchrun

import backends
import shardloss
from ranks import WORLD, on_ranks
from shardloss._head import products
from shardloss._self_check import cases as check_cases
from shardloss._self_check import machine
from shardloss._self_check import run as check

CASES = 29
needs_cpu_kernels = pytest.mark.skipif(not backends.kernels, reason="the C++ kernels are not built")


def assert_passed(output, group, backend):
    lines = output.splitlines()
    assert torch.__version__ in lines[0] and lines[2] == f"Process group: {group}"
    assert lines[3].startswith(f"Back end: {backend}")
    assert sum(" ok " in line for line in lines) == CASES and "Every loss matches" in lines[-1]


@pytest.mark.gpu
@pytest.mark.slow  # the test of the wheel runs it on two ranks
@pytest.mark.parametrize("count", [2, 3])
def test_it_passes_on_nccl(count):
    output = run(*torchrun(count), SHARDLOSS, "check")
    assert_passed(output, f"{count} nccl ranks", "triton, compiled")


@pytest.mark.slow
@needs_cpu_kernels
def test_it_passes_on_gloo_under_the_process_groups_nan_check():
    output = run(*torchrun(2), "-m", "shardloss", "check", TORCH_DIST_NAN_CHECK="1")
    assert_passed(output, "2 gloo ranks", "cpu, C++")


@needs_cpu_kernels
def test_a_planted_fault_fails_its_cases_alone():
    from shardloss._backends.cpu import Kernels

    right = Kernels.pair_gradient

    def wrong(self, logits, teacher, out, *rest):
        right(self, logits, teacher, out, *rest)
        out[:, ::2] = 0

    with mock.patch.object(Kernels, "pair_gradient", wrong):
        status, output = run_here("check")
    lines = [line for line in output.splitlines() if " error " in line]
    assert status == 1 and len(lines) == CASES and "FAILED: distillation_loss" in output
    assert all(("MISMATCH" in line) == ("distillation_loss" in line) for line in lines), output


def test_it_covers_every_public_function():
    mesh = mock.Mock(size=lambda: 1, get_local_rank=lambda: 0, device_type="cpu")
    with mock.patch.multiple(
        shardloss, CrossEntropyLoss=mock.Mock, LinearCrossEntropyLoss=mock.Mock
    ):
        covered = {case.name.partition(",")[0] for case in check_cases.cases(mesh)}
    assert set(shardloss.__all__) - covered == {"Distillation", "TokenStats", "TopLogprobs"}


def passes(case):
    error, bound = check.compare(case)
    return error <= bound


# For a case: a kernel, and what spoils its result or its arguments.
FAULTS = {
    "cross_entropy, wide rows": ("gradient", lambda result, args: args[1].mul_(1.02)),
    "cross_entropy, all options": ("gradient", lambda result, args: args[1].mul_(1.0001)),
    "token_stats, 64 ids": ("merge_ids", lambda result, args: result[0][0, 0].fill_(torch.nan)),
    "top_logprobs, k=20": ("merge_top", lambda result, args: result[1][3, -1].add_(1)),
    "linear_cross_entropy": ("gradient", lambda result, args: args[1].mul_(1.05)),
}


@needs_cpu_kernels
@on_ranks(WORLD)
def test_a_small_fault_on_one_rank_fails_on_all(ranks):
    from shardloss._backends.cpu import Kernels

    cases = {case.name: case for case in check_cases.cases(ranks.mesh())}
    for name, (kernel, spoil) in FAULTS.items():
        right = getattr(Kernels, kernel)

        def wrong(self, *args, right=right, spoil=spoil, **keywords):
            result = right(self, *args, **keywords)
            if ranks.rank == 2:
                spoil(result, args)
            return result

        assert passes(cases[name]), name
        with mock.patch.object(Kernels, kernel, wrong):
            assert not passes(cases[name]), name


def rounding_twice_in_backward(out, input, weight, bias, right=products.project):
    """As a BLAS that picks another routine there. Exact logits come out the same."""
    if torch._C._current_graph_task_id() == -1:
        return right(out, input, weight, bias)
    half = weight.shape[1] // 2
    right(out, input[:, :half], weight[:, :half], bias)
    out += input[:, half:] @ weight[:, half:].t()


@on_ranks(WORLD)
def test_recomputed_logits_that_round_differently_fail(ranks):
    cases = {case.name: case for case in check_cases.cases(ranks.mesh())}
    recomputed = [cases[f"linear_{n}, recomputed"] for n in ("token_stats", "distillation_loss")]
    assert all(map(passes, recomputed))
    with mock.patch.object(products, "project", rounding_twice_in_backward):
        assert passes(cases["linear_token_stats"])
        assert not any(map(passes, recomputed))


@pytest.mark.parametrize(
    "command, backend, text",
    [
        ("check", "cuda", "SHARDLOSS_BACKEND must be triton, cpu or reference, got 'cuda'"),
        ("bench", "cpu", "SHARDLOSS_BACKEND=cpu cannot run: it did not load"),
    ],
)
def test_a_bad_back_end_is_named(command, backend, text, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDLOSS_BACKEND", backend)
    monkeypatch.setattr(machine, "resolve", shardloss._backends.resolve.__wrapped__)
    monkeypatch.setattr(shardloss._backends, "_load", lambda *_: "it did not load")
    with pytest.raises(SystemExit, match="2"):
        run_here(command)
    assert capsys.readouterr().err == f"python -m shardloss {command}: error: {text}\n"
    assert not dist.is_initialized()


@on_ranks(WORLD)
def test_a_bad_back_end_on_one_rank_stops_all(ranks):
    with (
        mock.patch.dict(os.environ, SHARDLOSS_BACKEND="cuda" if ranks.rank == 1 else ""),
        pytest.raises(machine.UsageError, match=r"^SHARDLOSS_BACKEND .* 'cuda' \(ranks \[1\]\)$"),
    ):
        machine.describe("cpu")


@pytest.mark.trainers
def test_it_says_whether_each_installed_trainers_adapter_fits():
    utils = pytest.importorskip("trl.trainer.utils")
    verdicts = {line.split()[0]: line for line in check.adapters()}
    assert all(verdicts[name].endswith(": the adapter fits") for name in ("transformers", "trl"))
    assert "DOES NOT FIT" not in verdicts.get("torchtitan", "")
    with mock.patch.object(utils, "_ChunkedLogProbFunction", None):
        (line,) = (line for line in check.adapters() if line.startswith("trl"))
    assert "DOES NOT FIT" in line and "_ChunkedLogProbFunction is gone" in line

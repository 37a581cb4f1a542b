"""`python -m shardloss check`: it passes what is right, and fails what is wrong."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import backends
from ranks import TORCHRUN, on_ranks
from shardloss._commands import check, check_cases

pytestmark = pytest.mark.skipif(not backends.kernels, reason="the C++ kernels are not built")

PLANTED = """
import runpy
from shardloss._backends.cpu import Kernels

right = Kernels.pair_gradient

def wrong(self, logits, teacher, out, *rest):
    right(self, logits, teacher, out, *rest)
    out[:, ::2] = 0

Kernels.pair_gradient = wrong
runpy.run_module("shardloss", run_name="__main__")
"""


def run(*arguments, **variables):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", **variables}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=900
    )


def test_it_passes_under_torchrun_and_the_process_groups_nan_check():
    backend = "triton" if backends.EMULATOR else ""
    command = *TORCHRUN, "-m", "shardloss", "check"
    result = run(*command, TORCH_DIST_NAN_CHECK="1", SHARDLOSS_BACKEND=backend)
    assert result.returncode == 0, result.stdout + result.stderr
    lines = result.stdout.splitlines()
    assert torch.__version__ in lines[0] and lines[2] == "Process group: 2 gloo ranks"
    assert lines[3].startswith("Back end: " + ("triton, compiled" if backend else "cpu, C++"))
    assert sum(" ok " in line for line in lines) == 20 and "Every loss matches" in lines[-1]


def test_a_planted_fault_fails_it():
    result = run("-c", PLANTED, "check", SHARDLOSS_BACKEND="cpu")
    failed = [line for line in result.stdout.splitlines() if "MISMATCH" in line]
    assert result.returncode == 1 and len(failed) == 4, result.stdout + result.stderr
    assert all("distillation_loss" in line for line in failed)


def test_it_covers_every_public_function():
    import shardloss

    mesh = mock.Mock(size=lambda: 1, get_local_rank=lambda: 0, device_type="cpu")
    with mock.patch.object(shardloss, "CrossEntropyLoss"):
        covered = {case.name.partition(",")[0] for case in check_cases.cases(mesh)}
    assert set(shardloss.__all__) - covered == {"Distillation", "TokenStats", "TopLogprobs"}


# For a case: a kernel, and what spoils its result or its arguments.
FAULTS = {
    "cross_entropy, wide rows": ("gradient", lambda result, args: args[1].mul_(1.02)),
    "cross_entropy, all options": ("gradient", lambda result, args: args[1].mul_(1.0001)),
    "token_stats, 64 ids": ("merge_ids", lambda result, args: result[0][0, 0].fill_(torch.nan)),
    "top_logprobs, k=20": ("merge_top", lambda result, args: result[1][3, -1].add_(1)),
    "linear_cross_entropy": ("gradient", lambda result, args: args[1].mul_(1.05)),
}


@on_ranks(4)
def test_a_small_fault_on_one_rank_fails_on_all(ranks):
    from shardloss._backends.cpu import Kernels

    cases = {case.name: case for case in check_cases.cases(ranks.mesh())}
    for name, (kernel, spoil) in FAULTS.items():
        right = getattr(Kernels, kernel)

        def wrong(self, *args, right=right, spoil=spoil):
            result = right(self, *args)
            if ranks.rank == 2:
                spoil(result, args)
            return result

        error, bound = check.compare(cases[name])
        assert error <= bound, name
        with mock.patch.object(Kernels, kernel, wrong):
            error, bound = check.compare(cases[name])
        assert error > bound, name

"""The emulator's own tests, and the tests that a run on the CPU hands to it."""

import platform
import subprocess
import sys

import pytest

import backends
from manual import ROOT
from ranks import TORCHRUN

EMULATOR = ROOT / "tests/emulator"
pytestmark = pytest.mark.skipif(
    not (backends.TRITON and sys.platform == "linux" and platform.machine() == "x86_64"),
    reason="the emulator needs Triton on x86-64 Linux",
)


def run(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_ptxrun():
    output = run(EMULATOR / "ptxrun/run", sys.executable, EMULATOR / "ptxrun/selftest.py")
    assert "ptxrun holds" in output


@pytest.mark.gpu
@pytest.mark.skipif(backends.CARD, reason="the emulator does not run beside a card")
def test_cudarun():
    assert run(sys.executable, *TORCHRUN, EMULATOR / "cudarun/selftest.py").count("holds") == 2


def test_what_needs_compiled_kernels():
    """The interpreter has no launcher, no approximate instruction and only one order of threads."""
    pytest_run = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/kernels"
    summary = run(EMULATOR / "ptxrun/run", *pytest_run).splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary, summary

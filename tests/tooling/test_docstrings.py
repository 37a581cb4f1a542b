"""Each public name's docstring has an example, which gives what it shows."""

import doctest
import subprocess
import sys

import pytest

import shardloss
from manual import block
from ranks import LOOPBACK, TORCHRUN


@pytest.mark.parametrize("name", shardloss.__all__)
def test_the_example(name, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    example = doctest.DocTestParser().get_doctest(
        getattr(shardloss, name).__doc__, {}, name, None, 0
    )
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted >= 3 and not outcome.failed


# A variable that still holds the group keeps its threads alive, and they may abort Python's exit.
LIST_THREADS = """
import pathlib
print(*(each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


@pytest.mark.parametrize("name, ranks", [("first", 0), ("sharded", 2)])
def test_the_readmes_examples_run_as_pasted(name, ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    (tmp_path / "example.py").write_text(block(name) + LIST_THREADS)
    launcher = TORCHRUN if ranks else []
    run = subprocess.run(
        [sys.executable, *launcher, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("True") == max(ranks, 1) and "False" not in run.stdout
    assert "gloo" not in run.stdout

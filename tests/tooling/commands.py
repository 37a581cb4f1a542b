"""Runs the project's commands, in new processes or in this one."""

import os
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import pytest
import torch

from manual import ROOT
from ranks import TORCHRUN
from shardloss import __main__

# `-m shardloss`, for ranks that would all compile the same kernels at once.
SHARDLOSS = str(Path(__file__).with_name("compiling_in_turn.py"))


def torchrun(ranks):
    if torch.cuda.is_available() and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    return [*(each for each in TORCHRUN if "nproc" not in each), f"--nproc-per-node={ranks}"]


def run(*arguments, launcher=(), **variables):
    """Returns what Python prints with these arguments. It must succeed."""
    command, environment = [*launcher, sys.executable, *map(str, arguments)], os.environ | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=900)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its ranks
    assert process.returncode == 0, output + errors
    return output


def run_here(*arguments):
    """`python -m shardloss` on one rank, without a new process. Returns its status and output."""
    with (
        mock.patch.object(sys, "argv", ["", *map(str, arguments)]),
        mock.patch.object(torch, "set_num_threads"),
        mock.patch.dict(os.environ),
        torch.compiler.config.patch(cache_key_tag=""),
        redirect_stdout(StringIO()) as output,
    ):
        return __main__.main(), output.getvalue()

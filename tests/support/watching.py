"""Shows that a trainer's step went through shardloss, and whether it built whole logits."""

import importlib
import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import backends
import oracle
import shardloss
from shardloss._head import fp8

CHUNK = 4  # the `chunk_size` that the watched heads get


def _kernels():
    """Those that the run's device takes by default."""
    backend = "shardloss.triton_kernels" if backends.GPU else "shardloss._backends.cpu"
    return importlib.import_module(backend).Kernels


@contextmanager
def counted_passes():
    seen, kernels = SimpleNamespace(passes=0), _kernels()
    statistics = kernels.statistics

    def counted(*args, **kwargs):
        seen.passes += 1
        return statistics(*args, **kwargs)

    with mock.patch.object(kernels, "statistics", counted):
        yield seen


@contextmanager
def watched(classes, ranks=1):
    """Counts the kernels' passes, and notes the most logits that one product has made."""
    width = -(-classes // ranks)
    widths = {classes, width, classes - width * (ranks - 1)}

    class CommDebugMode(TorchDispatchMode):  # by this name, shardloss runs as it does unwatched
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if any(kind.__name__ == "DTensor" for kind in types):
                return NotImplemented
            result = op(*args, **(kwargs or {}))
            product = op.overloadpacket.__name__ in ("mm", "addmm", "bmm", "linear", "matmul")
            if product and result.shape[-1] in widths:
                seen.most_rows = max(seen.most_rows, result.shape[:-1].numel())
            return result

    with counted_passes() as seen, CommDebugMode():
        seen.most_rows = 0
        yield seen


def counted_fp8_matmuls():
    real = fp8._Factor.multiply
    return mock.patch.object(fp8._Factor, "multiply", autospec=True, side_effect=real)


@contextmanager
def in_fp8(longest_run=None):
    """At sizes where it would not pay. Fails unless an FP8 matmul has run."""
    with (
        mock.patch.object(fp8, "pays", lambda step, runs: True),
        mock.patch.object(fp8, "_RUN", longest_run or fp8._RUN),
        counted_fp8_matmuls() as matmul,
    ):
        yield matmul
    assert matmul.called


@contextmanager
def quiet():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="shardloss")
        yield


@contextmanager
def fused(classes, ranks=1):
    """The kernels must run, on chunks of logits alone, and with no warning of ours."""
    with quiet(), watched(classes, ranks) as seen:
        yield
    assert seen.passes > 0
    assert 0 < seen.most_rows <= CHUNK


@contextmanager
def falls_back(classes, cause):
    """Whole logits must be built, with one warning that names the cause."""
    with pytest.warns(UserWarning, match=cause) as caught, watched(classes) as seen:
        yield
    assert sum("shardloss" in str(each.message) for each in caught) == 1
    assert seen.most_rows > CHUNK


def invariant_batch(classes):
    """Logits, labels, and the invariant log-probability of each token alone, on the device."""
    logits, labels = (each.to(backends.DEVICE) for each in oracle.batch(64, classes, ignored=0))
    tokens = zip(logits.split(1), labels.split(1), strict=True)
    alone = torch.cat([shardloss.token_stats(*each, invariant=True).logprob for each in tokens])
    assert not torch.equal(alone, shardloss.token_stats(logits, labels).logprob)
    return logits, labels, alone

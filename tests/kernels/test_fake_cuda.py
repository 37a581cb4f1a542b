"""The Python layer's CUDA path on fake tensors, where a host sync or a stray CPU tensor raises.

Fake tensors would take the custom ops and skip the passes, so the passes are called directly.
"""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import backends
from shardloss._api import checks
from shardloss._contract.options import Options
from shardloss._contract.plan import Tokens, Upstream
from shardloss._engine import call as calls
from shardloss._engine import rows
from shardloss._engine.head import loss as head_loss
from shardloss._engine.head.forward import Early, Request
from shardloss._engine.head.operands import Head, Needs
from shardloss._engine.head.selection import Selection
from shardloss._placement.plain import PLAIN

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:.*data pointer of FakeTensor")

OPTIONS = {
    "mean": Options(reduction="mean"),
    "none": Options(label_smoothing=0.1, z_loss=1e-4, softcap=30.0, valid_vocab_size=4000),
    "stats": Options(token_stats=True, entropy=True, argmax=True),
}


def _assert_on_cuda(values):
    devices = {v.device.type for v in tree_leaves(values) if torch.is_tensor(v)}
    assert devices <= {"cuda", "meta"}


class OnlyCuda(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # torch 2.11 cannot fake this overload, which only fills `out`.
        result = (
            kwargs["out"] if op is torch.ops.aten.addmm.dtype_out else op(*args, **(kwargs or {}))
        )
        _assert_on_cuda((args, kwargs, result))
        return result


@contextmanager
def fake_cuda(backend):
    from shardloss import triton_kernels
    from shardloss.triton_kernels import launch

    def run(launcher, grid, *arguments):
        _assert_on_cuda(arguments)

    def all_reduce(tensor, **options):
        _assert_on_cuda(tensor)
        return mock.Mock()

    backends.select(backend)
    with (
        mock.patch.object(triton_kernels, "obstacle", lambda device: None),
        mock.patch.object(triton_kernels.Kernels, "asserts", True),
        mock.patch.object(launch, "is_nvidia", lambda: True),
        mock.patch.multiple(launch.Launcher, _interpret=run, _compile=run),
        mock.patch.object(dist, "all_reduce", all_reduce),
        FakeTensorMode(),
        OnlyCuda(),
    ):
        yield
    calls._prepared.cache_clear()
    launch.launcher.cache_clear()


def _call(like, shape, options):
    group, stats = mock.Mock(rank=lambda: 1, size=lambda: 2), options.token_stats
    given = Tokens(
        torch.empty(shape, dtype=torch.int32, device="cuda"),
        None if stats else torch.empty(4002, device="cuda"),
        torch.empty(shape, device="cuda") if stats else None,
    )
    tokens = checks.local_tokens(PLAIN, like, shape, given)
    return calls.Call(options, tokens, group, (group,) * (options.reduction == "mean"))


def _upstream(merged):
    grads = [None if out is None else torch.ones_like(out).flatten() for out in merged[:3]]
    return Upstream(*grads, merged.totals)


def test_the_trap_catches_a_sync_and_a_cpu_tensor():
    with fake_cuda("triton"):
        with pytest.raises(DataDependentOutputException):
            torch.empty((), device="cuda").item()
        with pytest.raises(AssertionError):
            torch.empty(3, device="cuda") * torch.ones(())


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("name", OPTIONS)
def test_loss(backend, name):
    with fake_cuda(backend):
        logits = torch.empty_strided(
            (2, 8, 2001), (9 * 2001, 2001, 1), dtype=torch.bfloat16, device="cuda"
        )
        call = _call(logits, (2, 8), OPTIONS[name])
        kernels = calls.kernels_for(call, logits, 2001)
        merged = rows.forward(call, kernels, logits)
        grad = rows.backward(call, kernels, logits, merged.saved, _upstream(merged))
    assert grad.shape == logits.shape and grad.is_cuda and merged.value.is_cuda
    assert grad.stride(0) % 8 == logits.stride(0) % 8  # which keeps the stores 16 bytes wide


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [500, 50000])
@pytest.mark.parametrize("name", OPTIONS)
def test_head(name, tokens, dtype):
    shapes, needs = [(tokens, 64), (2001, 64), (2001,)], Needs(True, True, True)
    with fake_cuda("triton"):
        head = Head(*(torch.empty(shape, dtype=dtype, device="cuda") for shape in shapes))
        call = _call(head.input, (tokens,), OPTIONS[name])
        merged, held, scale = head_loss._forward(call, head, Request(dtype, needs, name == "mean"))
        late = head_loss._run_backward(call, *head, dtype, needs, merged.saved, *_upstream(merged))
        if isinstance(held, Early):
            assert [
                grad.shape for grad in head_loss.finish_early(call, head, held, scale)
            ] == shapes
    assert [(grad.shape, grad.dtype) for grad in late] == [(shape, dtype) for shape in shapes]


def test_skipping_is_refused_while_a_graph_is_captured():
    with fake_cuda("triton"), mock.patch("torch.cuda.is_current_stream_capturing", lambda: True):
        call = _call(torch.empty(8, 4, device="cuda"), (8,), Options(skip_ignored=True))
        with pytest.raises(RuntimeError, match="skip_ignored=False while capturing"):
            Selection(call)


@pytest.mark.parametrize(
    "options",
    [
        Options(reduction="mean", beta=0.5, hard_weight=1.0, cross_entropy=True),
        Options(token_stats=True, entropy=True, ids=5),
        Options(k=5),
    ],
    ids=["distillation", "several ids", "top"],
)
def test_the_other_kinds(options):
    with fake_cuda("triton"), mock.patch.object(dist, "all_gather_into_tensor"):
        logits = torch.empty(16, 2001, dtype=torch.bfloat16, device="cuda")
        ids = torch.empty(16, 5, dtype=torch.int64, device="cuda")
        others = calls.Others(ids if options.ids else None, logits if options.beta else None)
        call = _call(logits, (16,), options)._replace(others=others)
        call = call._replace(tokens=call.tokens._replace(weight=None))
        merged = rows.forward(call, kernels := calls.kernels_for(call, logits, 2001), logits)
        if not options.k:
            upstream = _upstream(merged)._replace(value=torch.ones_like(merged.value))
            assert rows.backward(call, kernels, logits, merged.saved, upstream).is_cuda
    assert merged.value.shape == (() if options.beta else (16, 5))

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
from shardloss._contract.options import HeadOptions, make_options
from shardloss._contract.tensors import Targets
from shardloss._engine import call as calls
from shardloss._engine import rows
from shardloss._engine.head import step as passes
from shardloss._engine.head.exchange import ReplicatedTokens
from shardloss._engine.head.objectives import Objective
from shardloss._engine.head.projection import Head
from shardloss._engine.head.request import Request
from shardloss._engine.head.setup import Setup
from shardloss._engine.kinds import KINDS
from shardloss._placement.plain import PLAIN

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:.*data pointer of FakeTensor")

OPTIONS = {
    "mean": make_options(reduction="mean"),
    "none": make_options(label_smoothing=0.1, z_loss=1e-4, softcap=30.0, valid_vocab_size=4000),
    "stats": make_options(kind="token_stats", entropy=True, argmax=True),
}


def _assert_on_cuda(values):
    devices = {v.device.type for v in tree_leaves(values) if torch.is_tensor(v)}
    assert devices <= {"cuda", "meta"}


class OnlyCuda(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # torch 2.11 cannot fake these overloads, which only fill `out`.
        result = kwargs["out"] if op._overloadname == "dtype_out" else op(*args, **(kwargs or {}))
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
    given = Targets(
        torch.empty(shape, dtype=torch.int32, device="cuda"),
        None if stats else torch.empty(4002, device="cuda"),
        torch.empty(shape, device="cuda") if stats else None,
    )
    tokens = checks.local_targets(PLAIN, like, shape, given)
    return calls.Call(options, tokens, group, (group,) * (options.reduction == "mean"))


def _upstream(call, outputs):
    grads = [None if each is None else torch.ones_like(each) for each in outputs.results]
    return KINDS[call.options.kind].upstream(grads, outputs.totals)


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
        kernels = calls.kernels_for(call, logits.dtype, 2001)
        outputs = rows.forward(call, kernels, logits)
        grad = rows.backward(call, kernels, logits, outputs.saved, _upstream(call, outputs))
    assert grad.shape == logits.shape and grad.is_cuda and outputs.results[0].is_cuda
    assert grad.stride(0) % 8 == logits.stride(0) % 8  # which keeps the stores 16 bytes wide


@pytest.mark.parametrize(
    "dtype, logits_dtype",
    [(torch.bfloat16, None), (torch.float16, None), (torch.bfloat16, torch.float32)],
    ids=str,
)
@pytest.mark.parametrize("tokens", [500, 50000])
@pytest.mark.parametrize("name", OPTIONS)
def test_head(name, tokens, dtype, logits_dtype):
    options = OPTIONS[name]._replace(head=HeadOptions(logits_dtype=logits_dtype))
    shapes = [(tokens, 64), (2001, 64), (2001,)]
    request = Request(
        dtype, True, True, True, in_checkpoint=False, early=name == "mean", traced=False
    )
    with fake_cuda("triton"):
        head = Head(*(torch.empty(shape, dtype=dtype, device="cuda") for shape in shapes))
        call = _call(head.input, (tokens,), options)
        step, objective = Setup(call, request, head, None), Objective(call)
        outputs, pending = passes.forward(step, objective)
        for each in (pending, passes.Recompute()):
            grads = each.finish(step, objective, outputs.saved, _upstream(call, outputs))
            assert [(grad.shape, grad.dtype) for grad in grads] == [(s, dtype) for s in shapes]


def test_skipping_is_refused_while_a_graph_is_captured():
    with fake_cuda("triton"), mock.patch("torch.cuda.is_current_stream_capturing", lambda: True):
        call = _call(torch.empty(8, 4, device="cuda"), (8,), make_options(skip_ignored=True))
        with pytest.raises(RuntimeError, match="skip_ignored=False while capturing"):
            ReplicatedTokens(call)


@pytest.mark.parametrize(
    "options",
    [
        make_options(
            kind="distillation", reduction="mean", beta=0.5, hard_weight=1.0, cross_entropy=True
        ),
        make_options(kind="several_ids", entropy=True, ids=5),
        make_options(kind="top_k", k=5),
    ],
    ids=["distillation", "several ids", "top"],
)
def test_the_other_kinds(options):
    with fake_cuda("triton"), mock.patch.object(dist, "all_gather_into_tensor"):
        logits = torch.empty(16, 2001, dtype=torch.bfloat16, device="cuda")
        ids = torch.empty(16, 5, dtype=torch.int64, device="cuda")
        teacher = logits if options.kind == "distillation" else None
        call = _call(logits, (16,), options)._replace(
            ids=ids if options.stats.ids else None, teacher=teacher
        )
        call = call._replace(targets=call.targets._replace(weight=None))
        outputs = rows.forward(call, kernels := calls.kernels_for(call, logits.dtype, 2001), logits)
        if options.kind != "top_k":
            assert rows.backward(
                call, kernels, logits, outputs.saved, _upstream(call, outputs)
            ).is_cuda
    assert outputs.results[0].shape == ((16, 5) if teacher is None else ())

"""The Python layer's CUDA path on fake tensors, where a host sync or a stray CPU tensor raises.

Fake tensors would take the custom ops and skip the passes, so the passes are called directly.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import backends
from shardloss import _checks, _head_passes, _passes
from shardloss._frame import Frame
from shardloss._options import TOKEN_STATS, Options
from shardloss._products import scaled
from shardloss._sharding import Sharding

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:.*data pointer of FakeTensor")

OPTIONS = [
    Options("mean"),
    Options("none", label_smoothing=0.1, z_loss=1e-4, softcap=30.0, valid_vocab_size=4000),
    Options(TOKEN_STATS, entropy=True, argmax=True),
]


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
    from shardloss import triton_kernels as kernels

    def launch(kernel, grid, like, *args, **options):
        _assert_on_cuda(args)

    def all_reduce(tensor, **options):
        _assert_on_cuda(tensor)
        return mock.Mock()

    backends.select(backend)
    with ExitStack() as stack:
        for module in (kernels.statistics_kernel, kernels.merge_kernel, kernels.gradient_kernel):
            stack.enter_context(mock.patch.object(module, "launch", launch))
        stack.enter_context(mock.patch.object(kernels.merge_kernel, "INTERPRETED", False))
        stack.enter_context(mock.patch.object(dist, "all_reduce", all_reduce))
        stack.enter_context(FakeTensorMode())
        stack.enter_context(OnlyCuda())
        yield


def _call(like, shape, options):
    group = mock.Mock(rank=lambda: 1, size=lambda: 2)
    sharding = Sharding(group, batch_groups=(group,) * (options.output == "mean"))
    stats = options.output == TOKEN_STATS
    tokens = _checks.make_tokens(
        Frame(sharding),
        like,
        shape,
        torch.empty(shape, dtype=torch.int32, device="cuda"),
        None if stats else torch.empty(4002, device="cuda"),
        torch.empty(shape, device="cuda") if stats else None,
    )
    return tokens, options, sharding


def _upstream(merged, options):
    grads = tuple(None if out is None else torch.ones_like(out) for out in merged[:3])
    return _passes.make_upstream(grads, options, merged.totals, torch.float32)


def test_the_trap_catches_a_sync_and_a_cpu_tensor():
    with fake_cuda("triton"):
        with pytest.raises(DataDependentOutputException):
            torch.empty((), device="cuda").item()
        with pytest.raises(AssertionError):
            torch.empty(3, device="cuda") * torch.ones(())


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: options.output)
def test_loss(backend, options):
    with fake_cuda(backend):
        logits = torch.empty_strided(
            (2, 8, 2001), (9 * 2001, 2001, 1), dtype=torch.bfloat16, device="cuda"
        )
        call = _call(logits, (2, 8), options)
        merged = _passes.forward(logits, *call)
        grad = _passes.backward(logits, *call, merged.saved, _upstream(merged, options))
    assert grad.shape == logits.shape and grad.is_cuda and merged.value.is_cuda
    assert grad.stride(0) % 8 == logits.stride(0) % 8  # which keeps the stores 16 bytes wide


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: options.output)
def test_head(options, dtype):
    with fake_cuda("triton"):
        shapes = [(5000, 64), (2001, 64), (2001,)]
        head = _head_passes.Head(
            *(torch.empty(shape, dtype=dtype, device="cuda") for shape in shapes)
        )
        call = *_call(head.input, (5000,), options), _head_passes.Settings(dtype, 0, *[True] * 4)
        merged, early, factor = _head_passes.forward(head, *call)
        late = _head_passes.backward(head, *call, merged.saved, _upstream(merged, options))
        if options.reduces:
            assert [scaled(grad, factor, dtype).shape for grad in early] == shapes
    assert [grad.shape for grad in late] == shapes
    assert late.weight.dtype == late.bias.dtype == torch.float32

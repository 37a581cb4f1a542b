"""Whatever is slower than it should be says why, once. A profiler's trace says what ran."""

import logging
import warnings
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import backends
import shardloss
from heads import fused, head, leaves_on
from logs import logged
from shardloss import _backends
from shardloss._checks import faults, judge
from shardloss._head import products
from shardloss._self_check import machine


@pytest.fixture
def without_a_c_compiler():
    """Triton builds its driver's module when it is first asked for a device."""
    launch = pytest.importorskip("shardloss.triton_kernels.launch")
    caches = _backends.resolve, _backends.warn_once
    driver = mock.Mock()
    driver.active.get_active_torch_device.side_effect = RuntimeError("Failed to find C compiler")
    with mock.patch.multiple(launch, INTERPRETED=False, driver=driver):
        for cache in caches:
            cache.cache_clear()
        yield
    for cache in caches:
        cache.cache_clear()


def test_a_missing_c_compiler(without_a_c_compiler):
    backends.select(None)
    warns = pytest.warns(RuntimeWarning, match="slow reference.*Failed to find C compiler")
    with warns as caught, logged() as records:
        chosen = [_backends.choose(None, "cuda", dtype) for dtype in (torch.float32, torch.half)]
    assert len(caught) == 1 and {backend.name for backend in chosen} == {"reference"}
    assert records == [(logging.WARNING, str(caught[0].message))]
    assert "SLOW FALLBACK" in (text := machine._backend("cuda")) and "C compiler" in text
    with pytest.raises(RuntimeError, match=r"triton cannot run.*C compiler"):
        _backends.choose("triton", "cuda", torch.float32)


def test_a_device_that_refuses_out_dtype():
    """A CPU does, as GPUs before sm_80 do for bfloat16."""
    a, b = torch.randint(-40, 41, (50, 70)), torch.randint(-40, 41, (70, 3))
    out = torch.ones(50, 3)
    _backends.warn_once.cache_clear()
    with (
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch.object(products, "_refuses_out_dtype", set()),
        mock.patch.object(torch, "mm", wraps=torch.mm) as tried,
        pytest.warns(RuntimeWarning, match="refused out_dtype on cpu: .*aten::mm") as caught,
    ):
        for accumulate in (False, False, True):
            products.multiply_into(out, a.bfloat16(), b.bfloat16(), accumulate)
    assert len(caught) == tried.call_count == 1 and torch.equal(out, (2 * a @ b).float())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_gpu_sums_into_float32_in_one_product(dtype):
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no such product")
    a, b = torch.randint(-40, 41, (64, 128)), torch.randint(-40, 41, (128, 32))
    out = torch.ones(64, 32, device="cuda")
    with warnings.catch_warnings(), mock.patch.object(products, "_multiply_in_blocks") as slow:
        warnings.simplefilter("error")
        for accumulate in (False, True):
            products.multiply_into(out, a.to("cuda", dtype), b.to("cuda", dtype), accumulate)
    assert not slow.called and torch.equal(out.cpu(), (2 * a @ b).float())


@pytest.mark.gpu
def test_an_assert_that_holds_passes_whatever_its_text():
    """The reference back end asserts on the device, where CUDA limits the text's length."""
    every = [fault for fault in vars(faults).values() if isinstance(fault, faults.Fault)]
    absent = torch.zeros(1, dtype=torch.bool, device="cuda")
    with mock.patch.object(torch, "_assert_async", wraps=torch._assert_async) as asserted:
        assert judge.count_faults((fault, absent) for fault in every) == 0
    for fault, call in zip(every, asserted.call_args_list, strict=True):
        assert call.args[1].startswith(fault.text.partition(". ")[0])
    judge.require(~absent[0], "a" * 1000)


def _steps(device):
    tensors, target = head(9, bias=False)
    leaves = leaves_on(device, tensors)
    shardloss.cross_entropy(leaves[0], target.to(device) % 16).backward()
    for reduction in ("mean", "none"):
        fused("cross_entropy", leaves, target, chunk_size=4, reduction=reduction).sum().backward()


def test_a_trace_names_the_passes_and_their_back_end(device):
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiler:
        _steps(device)
    names = [event.name for event in profiler.events() if event.name.startswith("shardloss::")]
    passes = ["forward", "backward", *["head_forward", "head_backward"] * 2]
    assert names == [f"shardloss::{each}[{backends.current()}]" for each in passes]

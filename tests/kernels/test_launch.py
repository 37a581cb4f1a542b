"""The shortcut past Triton's dispatch: right for whatever follows a first call."""

import sys
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

import backends
import shardloss
from oracle import batch, check

pytest.importorskip("triton")

from triton.runtime import driver
from triton.runtime.jit import JITFunction

from shardloss._loss import call
from shardloss.triton_kernels import launch

pytestmark = pytest.mark.compiled


@pytest.fixture(params=["triton"])
def device(request):
    """As at a process's first call."""
    call._prepared.cache_clear()
    launch.launcher.cache_clear()
    yield backends.select(request.param)
    call._prepared.cache_clear()
    launch.launcher.cache_clear()


def _shifted(tensor, by, device):
    memory = torch.empty(tensor.numel() + by, dtype=tensor.dtype, device=device)
    return memory[by:].view(tensor.shape).copy_(tensor)


def _check(device, rows=16, width=2048, by=0, dtype=torch.bfloat16, **options):
    logits, target = (_shifted(each, by, device) for each in batch(rows, width, dtype=dtype))
    check("cross_entropy", logits, target, device, **options)


def test_later_calls_share_nothing_with_the_first_but_its_kernels(device):
    _check(device)  # every pointer, size and stride is a multiple of 16
    with mock.patch.object(JITFunction, "run", side_effect=AssertionError("dispatched")):
        for by in range(1, 9):
            _check(device, rows=by, width=2048 + by % 3, by=by)
        _check(device, rows=1, reduction="none", z_loss=0.1, logit_scale=2.0)
    logits, target = batch(3, 2048, dtype=torch.bfloat16, ignored=0)
    target[1] = -(2**40)
    check("cross_entropy", logits, target, device, ignore_index=-(2**40))
    for dtype in (torch.float16, torch.float32):
        _check(device, by=1, dtype=dtype)


@pytest.mark.gpu
def test_class_weights_at_any_alignment_after_aligned_ones(device):
    logits, target = batch(4, 2048, dtype=torch.bfloat16)
    for of_logits, of_weight in [(0, 0), (0, 1), (3, 0), (2, 2), (4, 4), (0, 0)]:
        weight = _shifted(torch.rand(2048) + 0.5, of_weight, device)
        shifted = _shifted(logits, of_logits, device)
        check("cross_entropy", shifted, target, device, weight=weight, label_smoothing=0.1)


@pytest.mark.gpu
def test_a_triton_that_is_not_understood_gets_its_own_dispatch(device):
    with mock.patch.object(launch, "_IS_KNOWN", False):
        _check(device)
        with mock.patch.object(
            JITFunction, "run", autospec=True, side_effect=JITFunction.run
        ) as run:
            _check(device, by=1)
    assert run.call_count == 3


def test_a_kernel_that_was_specialised_is_noticed(device):
    with mock.patch.object(launch, "_stand_in", lambda value: value):
        _check(device)
        _check(device, rows=3, width=2049, by=1)


def test_a_launch_goes_to_its_tensors_device(device):
    """On two mock cards, whose streams have their numbers."""
    current, launches = [0], []

    @contextmanager
    def device_index(index):
        current.append(index)
        yield
        current.pop()

    def compiled_for(self, arguments):
        loaded_on, compiled = current[-1], mock.MagicMock()
        compiled.run = lambda x, y, z, stream, *rest: launches.append(
            (loaded_on, current[-1], stream)
        )
        compiled.__getitem__.return_value = lambda *rest: compiled.run(1, 1, 1, current[-1])
        return compiled

    with (
        mock.patch.object(driver.active, "get_current_device", lambda: current[-1]),
        mock.patch.object(driver.active, "get_current_stream", lambda index: index),
        mock.patch.object(torch.accelerator, "device_index", device_index),
        mock.patch.object(launch.Launcher, "compiled_for", compiled_for),
        mock.patch.object(launch, "_promises_nothing", lambda compiled: True),
    ):
        order = [(0, 0), (0, 1), (1, 1), (1, 0), (0, 0)]
        for current[0], index in order:
            launch.launcher(None, (), torch.float32, torch.device("cuda", index)).run((1, 1, 1))
    assert launches == [(index,) * 3 for _, index in order]


def test_tritons_launch_hooks_see_each_kernel(device):
    from triton import knobs

    _check(device)
    names = []

    def hook(metadata):
        names.append(metadata.get()["name"])

    knobs.runtime.launch_enter_hook.add(hook)
    try:
        _check(device)
    finally:
        knobs.runtime.launch_enter_hook.remove(hook)
    assert names == ["statistics_kernel", "merge_kernel", "gradient_kernel"]


def test_a_plain_step_makes_few_python_calls(device):
    """No single cost makes up the host's time, so its calls are counted, PyTorch's included."""
    logits, target = (each.to(device) for each in batch(16, 2048, dtype=torch.bfloat16))
    upstream, calls = torch.ones((), device=device), []
    logits.requires_grad_()

    def note(frame, event, _):
        if event == "call" and "emulator" not in frame.f_code.co_filename:
            calls.append(frame.f_code.co_name)

    emulator = sys.modules.get("ptxrun")
    unchecked = emulator.launches_only() if emulator else nullcontext()
    with unchecked, torch.autograd.set_multithreading_enabled(False):
        for profile in (None, note):
            sys.setprofile(profile)
            try:
                torch.autograd.grad(shardloss.cross_entropy(logits, target), logits, upstream)
            finally:
                sys.setprofile(None)
    assert calls.count("run") == 3 and len(calls) <= 99, calls

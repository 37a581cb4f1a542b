"""Instruments for Triton's interpreter."""

import functools
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from shardloss import triton_kernels


@functools.cache
def check_alignment_hints():
    """A false `tl.multiple_of` is a fault on a GPU, but the interpreter would ignore it."""
    record = interpreter.TensorHandle.set_attr

    def checked(handle, name, values):
        if name == "tt.divisibility":
            assert not (handle.data[..., 0] % values[-1]).any(), "false alignment hint"
        record(handle, name, values)

    interpreter.TensorHandle.set_attr = checked


@functools.cache
def skip_repeated_work():
    """Halves the interpreter's time, and changes nothing that it computes."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):  # it would patch triton.language anew at every call of a helper
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def fresh_launch(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, fresh_launch
    # Its overflow checks feed asserts that it does not evaluate.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)


@contextmanager
def traffic():
    """Records what the kernels load and store."""
    accesses = {"load": [], "store": []}
    builder = interpreter.InterpreterBuilder

    def recording(kind, method, mask_position):
        def record(self, pointers, *args):
            mask = np.broadcast_to(args[mask_position].data, pointers.data.shape)
            size = pointers.get_element_ty().primitive_bitwidth // 8
            accesses[kind].append((pointers.data[mask.astype(bool)], size))
            return method(self, pointers, *args)

        return record

    with (
        mock.patch.object(
            builder, "create_masked_load", recording("load", builder.create_masked_load, 0)
        ),
        mock.patch.object(
            builder, "create_masked_store", recording("store", builder.create_masked_store, 1)
        ),
    ):
        yield Traffic(accesses)


@contextmanager
def operations():
    """Records the launches, and PyTorch's operations beyond views and allocations."""
    seen, launch = (
        SimpleNamespace(launches=[], names=[], bytes=0),
        interpreter.GridExecutor.__call__,
    )

    def counted(self, *args, **kwargs):
        seen.launches.append(self.fn.__name__)
        with _disable_current_modes():  # the interpreter makes copies of its own
            return launch(self, *args, **kwargs)

    class MemTracker(TorchDispatchMode):  # by this name, shardloss runs as it does unwatched
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if not op.is_view and "empty" not in op.name() and op.namespace == "aten":
                seen.names.append(op.name())
                seen.bytes += sum(getattr(t, "nbytes", 0) for t in tree_leaves((args, result)))
            return result

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", counted),
        # As on a GPU, where the host does not read the count of faults.
        mock.patch.object(triton_kernels.Kernels, "asserts", True),
        MemTracker(),
    ):
        yield seen


class Traffic:
    def __init__(self, accesses):
        self.accesses = accesses

    def bytes(self, kind, within=None):
        low = 0 if within is None else within.data_ptr()
        high = 2**63 if within is None else low + within.nbytes
        return sum(
            size * int(((addresses >= low) & (addresses < high)).sum())
            for addresses, size in self.accesses[kind]
        )

    def most_stores_to_one_address(self):
        return max(
            Counter(np.concatenate([a for a, _ in self.accesses["store"]]).tolist()).values()
        )

"""PyTorch's private API, where more than one layer needs it or a release may move it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, distributed_c10d
from torch.utils._python_dispatch import _disable_current_modes

# These only look on, and should see the real matmuls and collectives. Ours set `only_observes`.
_OBSERVERS = ("_FlopCounterMode", "CommDebugMode", "MemTracker")
_SELECTIVE = ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode")
# These run a model on uninitialised memory, and throw the results away.
_REHEARSALS = {
    "make_graphed_callables",
    "_forward_metadata_inference",
    "_backward_metadata_inference",
}

_is_alias_of: Callable[[Tensor, Tensor], bool] = vars(torch._C)["_is_alias_of"]
mode_count = torch._C._len_torch_dispatch_stack
under_transform = torch._C._are_functorch_transforms_active
_has_key: Callable[..., bool] = torch._C._dispatch_tls_is_dispatch_key_included
# The modes of export and of `make_fx(pre_dispatch=True)` lie on a stack of their own.
pre_dispatch = partial(_has_key, torch._C.DispatchKey.PreDispatch)
batches_gradients = partial(_has_key, torch._C._parse_dispatch_key("VmapMode"))
graph_task = torch._C._current_graph_task_id
jit_trace = torch._C._get_tracing_state
# `record_function` would dispatch ops of its own, which modes and tracers see.
profiler_range = torch._C._profiler._RecordFunctionFast


def current_stream(device_index: int) -> int:
    """Return the address of a GPU's current stream, without building its Python object."""
    return vars(torch._C)["_cuda_getCurrentRawStream"](device_index)  # type: ignore[no-any-return]


def tracing_modes() -> list[str]:
    """Return the names of this thread's dispatch modes that may record, cache or simulate ops."""
    modes = map(torch._C._get_dispatch_stack_at, range(mode_count()))
    names = (type(mode).__name__ for mode in modes if not hasattr(mode, "only_observes"))
    return [name for name in names if name not in _OBSERVERS]


def outside_selective_checkpoint() -> AbstractContextManager[Any]:
    """Hide the ops from a selective checkpoint, which would replay writes and collectives."""
    is_watched = mode_count() and any(name in _SELECTIVE for name in tracing_modes())
    return _disable_current_modes() if is_watched else nullcontext()


def group_named(name: str) -> ProcessGroup:
    return distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type,unused-ignore]


def global_ranks(group: ProcessGroup) -> list[int]:
    """Return them, or none for a group that was made outside `torch.distributed`."""
    return list(distributed_c10d._world.pg_group_ranks.get(group, ()))


def is_fake(group: ProcessGroup) -> bool:
    """Whether it is of the back end that sends nothing, as in estimates of memory."""
    return distributed_c10d._world.pg_map.get(group, [""])[0] == "fake"


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """Return the hooks that pack and unpack saved tensors here, if there are any."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Set the caller's hooks aside. Any hooks turn off autograd's check of versions."""
    autograd: Any = torch._C._autograd
    removed = []
    while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
        removed.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(removed):
            autograd._push_saved_tensors_default_hooks(*hooks)


def in_rehearsal() -> bool:
    """Return whether PyTorch is warming up a graph or inferring a pipeline's shapes.

    It sets no flag for either, so only the stack shows them.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name not in _REHEARSALS:
        frame = frame.f_back
    return frame is not None


def mend_flop_counters() -> None:
    """Let the active counters take `addmm` with `out_dtype`, on which torch 2.11's raise."""
    for mode in map(torch._C._get_dispatch_stack_at, range(mode_count())):
        if type(mode).__name__ == "_FlopCounterMode":
            from torch.utils.flop_counter import flop_registry

            addmm = torch.ops.aten.addmm
            formulas = mode.counter.flop_registry
            if formulas[addmm] is flop_registry[addmm]:
                formulas[addmm] = lambda _, a, b, *rest, **more: 2 * a.numel() * b.shape[1]


def in_checkpoint() -> bool:
    hooks = saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def in_backward() -> bool:
    return graph_task() != -1


def set_priority(node: Any, like: Any | None) -> None:
    """Give an autograd node the priority of another, or with None the lowest."""
    node._set_sequence_nr(0 if like is None else like._sequence_nr())


def identity(tensor: Tensor) -> int:
    """Return a key for a live tensor. A weak reference to it would break `swap_tensors`."""
    return tensor._cdata


def local_of(tensor: Tensor) -> Tensor:
    """A DTensor's shard as it lies in memory, outside autograd. Other tensors are their own."""
    return getattr(tensor, "_local_tensor", tensor)


def shares_memory(held: object, tensor: Tensor) -> bool:
    """Return whether `held`, or anything in that list, lies in the memory of `tensor`."""
    if isinstance(held, (list, tuple)):
        return any(shares_memory(item, tensor) for item in held)
    return isinstance(held, Tensor) and _is_alias_of(local_of(held), local_of(tensor))


def intercept(library: torch.library.Library, op: Any, route: Callable[..., Any]) -> None:
    """Offers `route` each call of `op` that has a tensor subclass, before autocast and autograd.

    Plain tensors lack this dispatch key, so they never come by. `route` returns NotImplemented
    for what it leaves to PyTorch.
    """
    stock = torch.library.get_kernel(op, "PythonTLSSnapshot")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = route(*args, **kwargs)
        return stock.call_boxed(keys, *args, **kwargs) if result is NotImplemented else result

    library.impl(op, kernel, "PythonTLSSnapshot", with_keyset=True)

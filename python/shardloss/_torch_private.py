"""Every use of PyTorch's private API. Eager calls on plain tensors never import this."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, distributed_c10d

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradXPU", "AutogradPrivateUse1")


def group_named(name: str) -> ProcessGroup:
    return distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type,unused-ignore]


def assert_async(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def saved_tensor_hooks_active() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


class Override:
    """Sends a composite ATen op to `route` when its first argument is a DTensor.

    With gradients on, such an op is decomposed before DTensor's handler table sees it, so it
    needs a kernel at the Autograd keys too. The table serves `inference_mode`. PyTorch's own
    `loss_parallel` uses the table's entries for the decomposed ops, so the two never collide.
    `route` returns NotImplemented for what it leaves to PyTorch.
    """

    def __init__(self, op: Any, route: Callable[..., Any]) -> None:
        from torch.distributed.tensor import DTensor

        self.op, self.route, self.dtensor = op, route, DTensor
        # CPU autocast would make a float32 copy of the logits before the Autograd key.
        autocasts = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "AutocastCPU")
        self.autocast = torch.library.get_kernel(op, "AutocastCPU") if autocasts else None

    def _routed(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        return self.route(*args, **kwargs) if isinstance(args[0], self.dtensor) else NotImplemented

    def kernel(self, *args: Any, **kwargs: Any) -> Any:
        result = self._routed(args, kwargs)
        return self.op._op_dk(_COMPOSITE, *args, **kwargs) if result is NotImplemented else result

    def autocast_kernel(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._routed(args, kwargs)
        if result is NotImplemented and self.autocast is not None:
            return self.autocast.call_boxed(keys, *args, **kwargs)
        return result

    def handler(self, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        return self.kernel(*args, **kwargs)


def _forget_dispatch(overrides: list[Override]) -> None:
    # The Python dispatcher, which tracing uses, remembers which kernel a key led to.
    for override in overrides:
        override.op._dispatch_cache.clear()


def _restore(table: dict[Any, Any], before: dict[Any, Any]) -> None:
    for op, handler in before.items():
        if handler is None:
            table.pop(op, None)
        else:
            table[op] = handler


def install(overrides: list[Override], undo: ExitStack) -> None:
    """Registers the overrides for the whole process, until `undo` is closed."""
    table = overrides[0].dtensor._op_dispatcher._custom_op_handlers
    undo.callback(_restore, table, {each.op: table.get(each.op) for each in overrides})
    undo.callback(_forget_dispatch, overrides)
    # The bare handle: `torch.library.Library` costs more per entry than a small loss does.
    library = torch._C._dispatch_library("IMPL", "aten", "")
    undo.callback(library.reset)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for override in overrides:
            table[override.op] = override.handler
            name = override.op.name().removeprefix("aten::")
            for key in _AUTOGRAD_KEYS:
                library.impl(name, key, override.kernel, False)
            if override.autocast is not None:
                library.impl(name, "AutocastCPU", override.autocast_kernel, True)
    _forget_dispatch(overrides)

"""Every use of PyTorch's private API. Eager calls on plain tensors never import this."""

import warnings
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, distributed_c10d

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@cache
def _autograd_keys() -> tuple[str, ...]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    return tuple("Autograd" + torch._C._dispatch_key_for_device(device) for device in devices)


def group_named(name: str) -> ProcessGroup:
    return distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type,unused-ignore]


def assert_async(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def saved_tensor_hooks_active() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def local_of(dtensor: Any) -> Tensor:
    local: Tensor = dtensor._local_tensor
    return local


@lru_cache(maxsize=128)
def _dtensor_maker(mesh: Any, identity: int, placements: Any, *meta: Any) -> Callable[..., Tensor]:
    """`identity` tells apart equal meshes, which may belong to different process groups."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, placements, TensorMeta(torch.Size(meta[0]), *meta[1:]))
    return lambda local: DTensor(local, spec, requires_grad=False)


def dtensor_of(local: Tensor, mesh: Any, placements: Any, shape: Any, stride: Any) -> Tensor:
    """`DTensor.from_local` outside autograd, without its cost."""
    return _dtensor_maker(mesh, id(mesh), placements, shape, stride, local.dtype)(local)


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
        self.name = op.name().removeprefix("aten::")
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


class Overrides:
    """Registers overrides for the whole process, and takes them back."""

    def __init__(self, *overrides: Override) -> None:
        self.overrides = overrides
        self.dispatcher: Any = overrides[0].dtensor._op_dispatcher
        self.library: Any = None
        self.displaced: dict[Any, Any] = {}
        # PyTorch warns, once per process, when an autocast kernel is replaced.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self.install()
            self.remove()

    def install(self) -> None:
        table = self.dispatcher._custom_op_handlers
        # The bare handle: `torch.library.Library` costs more per entry than a small loss does.
        self.library = torch._C._dispatch_library("IMPL", "aten", "")
        for override in self.overrides:
            for key in _autograd_keys():
                self.library.impl(override.name, key, override.kernel, False)
            if override.autocast is not None:
                self.library.impl(override.name, "AutocastCPU", override.autocast_kernel, True)
            self.displaced[override.op] = table.get(override.op)
            table[override.op] = override.handler
            # The Python dispatcher, which tracing uses, remembers which kernel a key led to.
            override.op._dispatch_cache.clear()

    def remove(self) -> None:
        self.library.reset()
        table = self.dispatcher._custom_op_handlers
        for op, handler in self.displaced.items():
            table.pop(op, None)
            if handler is not None:
                table[op] = handler
            op._dispatch_cache.clear()

"""`loss_parallel()`: its lifetime. What it reroutes is in `_routes`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_CACHE_TAG = "+shardloss.loss_parallel.1"


class _InsideLossParallel(TorchFunctionMode):
    """Changes nothing. Dynamo guards on the modes, so graphs from outside are not reused inside."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return func(*args, **(kwargs or {}))


class _Registration:
    """The dispatcher is one per process: the first entry registers, the last exit undoes it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.entries = 0
        self.undo = ExitStack()

    def __enter__(self) -> None:
        from shardloss import _routes

        with self.lock:
            if self.entries == 0:
                with ExitStack() as undo:
                    _routes.install(undo)
                    self.undo = undo.pop_all()
            self.entries += 1

    def __exit__(self, *exception: object) -> None:
        with self.lock:
            self.entries -= 1
            if self.entries == 0:
                self.undo.close()


_registration = _Registration()


@contextmanager
def _own_compile_caches() -> Iterator[None]:
    """Keeps compiled graphs apart from those made outside, in memory and on disk."""
    config = torch.compiler.config
    tag = config.cache_key_tag
    config.cache_key_tag = tag.removesuffix(_CACHE_TAG) + _CACHE_TAG
    try:
        if _thread.marked:
            yield
        else:
            _thread.marked = True
            try:
                with _InsideLossParallel():
                    yield
            finally:
                _thread.marked = False
    finally:
        config.cache_key_tag = tag


class _ThreadState(threading.local):
    marked = False


_thread = _ThreadState()


@contextmanager
def loss_parallel() -> Iterator[None]:
    """A drop-in for `torch.distributed.tensor.parallel.loss_parallel`.

    Inside it, `F.cross_entropy`, `F.log_softmax`, `F.nll_loss` and `F.linear_cross_entropy`, and
    their modules, work on class-sharded DTensors without gathering them. `backward()` may come
    after it, and plain tensors are unaffected.
    """
    with _registration, _own_compile_caches():
        yield

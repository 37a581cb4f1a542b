"""`loss_parallel()`: its lifetime. What it reroutes is in `_routes`."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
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


def _tag_compile_caches() -> Callable[[], None]:
    """Keeps graphs apart on disk, as the mode does in memory. Returns what undoes it."""
    config = torch.compiler.config
    tag = config.cache_key_tag
    # DTensor traces this rank's groups and slices as constants, but PyTorch's key tells ranks
    # apart only by their device, and ranks share the cache's folder.
    rank = dist.get_rank() if dist.is_initialized() else os.environ.get("RANK")
    config.cache_key_tag = f"{tag.partition(_CACHE_TAG)[0]}{_CACHE_TAG} rank {rank}"
    return partial(setattr, config, "cache_key_tag", tag)


@cache
def _tag_is_per_thread() -> bool:
    """It is one per process in older releases of PyTorch."""
    undo = Context().run(_tag_compile_caches)
    leaked = _CACHE_TAG in torch.compiler.config.cache_key_tag
    if leaked:
        undo()
    return not leaked


class _Registration:
    """The dispatcher is one per process: the first entry registers, the last exit undoes it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.entries = 0
        self.undo: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        with self.lock:
            if self.entries == 0:
                from shardloss._routes import install

                self.undo = [install()]
                if not _tag_is_per_thread():
                    self.undo.append(_tag_compile_caches())
            self.entries += 1

    def __exit__(self, *exception: object) -> None:
        with self.lock:
            self.entries -= 1
            if self.entries == 0:
                for undo in self.undo:
                    undo()


_registration = _Registration()


@contextmanager
def loss_parallel() -> Iterator[None]:
    """A drop-in for `torch.distributed.tensor.parallel.loss_parallel`.

    Inside it, `F.cross_entropy`, `F.log_softmax`, `F.nll_loss` and `F.linear_cross_entropy`, and
    their modules, work on class-sharded DTensors without gathering them. `backward()` may come
    after it, and plain tensors are unaffected.
    """
    with _registration, _InsideLossParallel():
        untag = _tag_compile_caches()
        try:
            yield
        finally:
            untag()

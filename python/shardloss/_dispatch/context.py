"""`loss_parallel()`: its lifetime. What it reroutes is in `routes`."""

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

from shardloss._dispatch import activation
from shardloss._loss.revision import REVISION

_CACHE_TAG = "+shardloss.loss_parallel"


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
    config.cache_key_tag = f"{tag.partition(_CACHE_TAG)[0]}{_CACHE_TAG} {REVISION} rank {rank}"
    return partial(setattr, config, "cache_key_tag", tag)


def _tag_is_per_thread() -> bool:
    """It is one per process in older releases of PyTorch."""
    undo = Context().run(_tag_compile_caches)
    leaked = _CACHE_TAG in torch.compiler.config.cache_key_tag
    if leaked:
        undo()
    return not leaked


_preparing = threading.Lock()


@cache
def _prepare() -> bool:
    """Returns whether each entry must tag the caches for itself."""
    from shardloss._dispatch import routes  # importing DTensor takes a second

    routes.install()
    if not (per_thread := _tag_is_per_thread()):
        activation.on_first_entry.append(_tag_compile_caches)
    return per_thread


@contextmanager
def loss_parallel() -> Iterator[None]:
    """A drop-in for `torch.distributed.tensor.parallel.loss_parallel`.

    Inside it, `F.cross_entropy`, `F.log_softmax`, `F.nll_loss` and `F.linear_cross_entropy`, and
    their modules, work on class-sharded DTensors without gathering them. `backward()` may come
    after it, and plain tensors are unaffected.

    Example:
        >>> import torch, shardloss
        >>> import torch.distributed as dist
        >>> from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> logits = distribute_tensor(torch.zeros(2, 4), init_device_mesh("cpu", (1,)), [Shard(1)])
        >>> with shardloss.loss_parallel():
        ...     loss = torch.nn.functional.cross_entropy(logits, torch.tensor([0, 3]))
        >>> loss.to_local()
        tensor(1.3863)
        >>> dist.destroy_process_group()
    """
    with _preparing:
        tags_itself = _prepare()
    with activation.Inside(), _InsideLossParallel():
        untag = _tag_compile_caches() if tags_itself else None
        try:
            yield
        finally:
            if untag is not None:
                untag()

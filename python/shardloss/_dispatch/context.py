"""`loss_parallel()`: its lifetime. What it reroutes is in `routes`."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import Context
from functools import cache

import torch
import torch.distributed as dist
from torch.overrides import BaseTorchFunctionMode

from shardloss._dispatch import activation
from shardloss._loss.revision import REVISION

_CACHE_TAG = "+shardloss.loss_parallel"


class _InsideLossParallel(BaseTorchFunctionMode):
    """Changes nothing. Dynamo guards on the modes, so graphs from outside are not reused inside."""


@contextmanager
def _tagged_caches() -> Iterator[None]:
    """Keep graphs apart on disk, as the mode does in memory. `config.patch` takes far longer."""
    config = torch.compiler.config
    tag = config.cache_key_tag
    # DTensor traces this rank's groups and slices as constants, but PyTorch's key tells ranks
    # apart only by their device, and ranks share the cache's folder.
    rank = dist.get_rank() if dist.is_initialized() else os.environ.get("RANK")
    config.cache_key_tag = f"{tag.partition(_CACHE_TAG)[0]}{_CACHE_TAG} {REVISION} rank {rank}"
    try:
        yield
    finally:
        config.cache_key_tag = tag


def _tag_is_per_thread() -> bool:
    """It is one per process in older releases of PyTorch."""
    with _tagged_caches():
        return _CACHE_TAG not in Context().run(getattr, torch.compiler.config, "cache_key_tag")


_preparing = threading.Lock()


@cache
def _prepare() -> bool:
    """Returns whether each entry must tag the caches for itself."""
    from shardloss._dispatch import routes  # importing DTensor takes a second

    routes.install()
    if not (per_thread := _tag_is_per_thread()):
        activation.on_first_entry.append(_tagged_caches)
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
    with (
        activation.inside(),
        _InsideLossParallel(),
        _tagged_caches() if tags_itself else nullcontext(),
    ):
        yield

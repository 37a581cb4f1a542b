"""Ranks on loopback, started once and shared by all tests.

With several GPUs, real or emulated, each rank has its own and they use NCCL. Otherwise it is gloo.
"""

import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, nullcontext
from multiprocessing.connection import wait
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import backends
import seeds
from shardloss._self_check import machine

NCCL = torch.cuda.device_count() > 1
WORLD = min(4, torch.cuda.device_count()) if NCCL else 4
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
TIMEOUT_SECONDS = int(
    os.environ.get("SHARDLOSS_TEST_TIMEOUT", 400)
)  # after which a rank counts as hung
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=2"]


class Ranks:
    """What a test sees on one rank."""

    def __init__(self, group, host_group):
        self.group, self.rank, self.world = group, group.rank(), group.size()
        self.host_group = host_group  # gloo, for what the test itself sends

    @functools.cache  # noqa: B019
    def mesh(self, device=backends.DEVICE, shape=None):
        if shape is None:
            return DeviceMesh.from_group(self.group, device)
        names = ("a", "b", "c")[: len(shape)]
        return init_device_mesh(device, shape, mesh_dim_names=names)

    def span(self, size):
        """This rank's part of `size` classes, as `torch.chunk` cuts them."""
        chunk = -(-size // self.world)
        return slice(min(self.rank * chunk, size), min((self.rank + 1) * chunk, size))

    def gather(self, value):
        values = [None] * self.world
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def assert_same_bits(self, tensor):
        bits = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).tolist()
        assert all(theirs == bits for theirs in self.gather(bits))


@contextmanager
def counted_collectives(watch_ops=True):
    """Yields a list that receives the name of each collective that a process group runs."""
    from torch.utils._python_dispatch import TorchDispatchMode

    names = []
    real = dist.ProcessGroup.allreduce

    def all_reduce(*args, **kwargs):
        names.append("all_reduce")
        return real(*args, **kwargs)

    class CommDebugMode(TorchDispatchMode):  # by this name, shardloss runs as it does unwatched
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if any(kind.__name__ == "DTensor" for kind in types):
                return NotImplemented  # count what DTensor does with it
            name = op.name().partition("::")[2]
            bookkeeping = ("allreduce_", "wait_tensor", "_wrap_tensor_autograd")
            if "c10d" in op.namespace and name not in bookkeeping:
                names.append(name)
            return op(*args, **(kwargs or {}))

    # A mode cannot see inside a custom op, so plain all-reduces are counted at the call.
    with (
        mock.patch.object(dist.ProcessGroup, "allreduce", all_reduce),
        CommDebugMode() if watch_ops else nullcontext(),
    ):
        yield names


@contextmanager
def own_groups():
    """Trainers leave their process groups open, and those idle threads add up to whole cores."""
    groups = dist.distributed_c10d._world.pg_map
    before = set(groups)
    yield
    dist.barrier()
    for group in [each for each in groups if each not in before]:
        dist.destroy_process_group(group)
    gc.collect()  # those of earlier tests, which their models have held


class Skipped(NamedTuple):
    reason: str


def _serve(rank, store, connection, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    if backends.GPU:
        torch.cuda.set_device(rank if NCCL else 0)
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=WORLD)
    if backends.GPU and backend == "gloo":
        machine.stage_gathers_on_the_host()
    views = {}
    for size in range(2, WORLD + 1):
        group = dist.group.WORLD if size == WORLD else dist.new_group(range(size))
        host_group = dist.new_group(range(size), backend="gloo") if NCCL else group
        if rank < size:
            views[size] = Ranks(group, host_group)
    gc.freeze()
    while True:
        module, name, world, backend, arguments = connection.recv()
        try:
            backends.select(backend)
            seeds.start()
            getattr(importlib.import_module(module), name).body(views[world], **arguments)
            connection.send(None)
        except pytest.skip.Exception as skipped:
            connection.send(Skipped(skipped.msg))
        except BaseException:
            connection.send(traceback.format_exc())


class Pool:
    def __init__(self, backend="nccl" if NCCL else "gloo"):
        self.backend, self.processes = backend, []

    def _start(self):
        # Forking saves each rank these imports, but they would start CUDA before the fork.
        context = multiprocessing.get_context("spawn" if backends.GPU else "forkserver")
        context.set_forkserver_preload(["pytest", "torch._dynamo", "torch.distributed.fsdp"])
        self.folder = tempfile.TemporaryDirectory()
        self.connections = []
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, f"{self.folder.name}/store", theirs, self.backend)
            )
            process.start()
            theirs.close()
            self.processes.append(process)
            self.connections.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes = []

    def run(self, body, world, arguments):
        if world > WORLD:
            pytest.skip(f"needs {world} GPUs")
        if not self.processes:
            self._start()
        waiting, skips = self.connections[:world], []
        for connection in waiting:
            connection.send((body.__module__, body.__name__, world, backends.current(), arguments))
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while waiting:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            try:
                error = ready[0].recv() if ready else "a rank hangs"
            except (EOFError, OSError):
                error = "a rank died"
            if isinstance(error, Skipped):
                skips.append(error.reason)
            elif error:
                rank = self.connections.index((ready or waiting)[0])
                self.stop()  # the others may be stuck in a collective
                pytest.fail(f"rank {rank} of {world}: {error}", pytrace=False)
            waiting.remove(ready[0])
        if skips:
            assert len(skips) == world, f"only some ranks skipped: {skips}"
            pytest.skip(skips[0])


def on_ranks(*worlds, slow=()):
    """Runs `test(ranks, ...)` on every rank of a group, for each of these group sizes."""
    worlds = [*worlds, *(pytest.param(size, marks=pytest.mark.slow) for size in slow)]

    def decorate(body):
        @pytest.mark.parametrize("world", worlds, ids=lambda size: f"{size}ranks")
        def test(pool, world, **arguments):
            pool.run(body, world, arguments)

        names = ["pool", "world", *list(inspect.signature(body).parameters)[1:]]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        test.__name__, test.__doc__, test.body = body.__name__, body.__doc__, body
        return test

    return decorate

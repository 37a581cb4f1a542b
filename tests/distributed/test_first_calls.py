"""A group's first calls compare their sizes through its store, which never ends a correct job."""

import json
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import shardloss
from oracle import batch
from ranks import on_ranks
from shardloss._checks import history


@contextmanager
def _new_pair(patience=100.0):
    """Yield a new group of this rank and its neighbour."""
    group, _ = dist.new_subgroups(2)
    with mock.patch.object(history, "PATIENCE", patience):
        history.history_of(group)
    yield group
    dist.destroy_process_group(group)


def _check_loss(group, device="cpu", tokens=5):
    logits = torch.arange(tokens * 8.0, device=device).sin().view(tokens, 8)
    target = torch.arange(tokens, device=device) % 8
    loss = shardloss.cross_entropy(logits.chunk(2, 1)[group.rank()], target, group=group)
    torch.testing.assert_close(loss, F.cross_entropy(logits, target))


@on_ranks(4)
def test_ranks_that_would_send_different_sizes(ranks, any_device):
    logits, target = (each.to(any_device) for each in batch(2000, 6))
    x, w = torch.ones(2000, 8, device=any_device), torch.ones(6, 8, device=any_device)
    stats = {"logits": logits, "target": target}
    of_head = {"input": x, "linear_weight": w, "target": target}
    cases = [
        ("token_stats", stats, {"entropy": True}, "entropy. It is False on rank 0 and True on"),
        ("token_stats", stats, {"logits": logits[:1500], "target": target[:1500]}, "is 2000 on"),
        ("token_stats", stats, {"target": target[:, None].repeat(1, 3)}, "ids per token. It is 0"),
        ("token_stats", stats, {"support": target[:, None]}, "support on rank 1"),
        ("token_stats", stats, {"logits": logits.double()}, "float64"),
        ("cross_entropy", stats, {"label_smoothing": 0.1}, "label_smoothing"),
        ("linear_cross_entropy", of_head, {"chunk_size": 1100}, "chunk_size"),
        ("linear_cross_entropy", of_head, {"data_parallel": "sum"}, "data_parallel.*sum on rank 1"),
    ]
    with _new_pair() as group:
        members = zlib.crc32(repr(dist.get_process_group_ranks(group)).encode())
        # An earlier job has left keys on which its ranks agreed.
        stale = json.dumps(["old", zlib.crc32(repr(("old", "old")).encode()), ["same", []]])
        key = f"shardloss/{members}/{history.COMPARED_CALLS - 1}/0/{group.rank()}"
        group.get_group_store().set(key, stale)
        ranks.gather(None)
        for name, given, change, text in cases:
            with pytest.raises(ValueError, match=f"different sizes: .*{text}"):
                getattr(shardloss, name)(**given | (change if group.rank() else {}), group=group)
        with mock.patch.object(history, "_exchange", wraps=history._exchange) as exchange:
            for _ in range(history.COMPARED_CALLS):
                _check_loss(group, any_device)
        assert exchange.call_count == history.COMPARED_CALLS - len(cases)


@on_ranks(4)
def test_a_late_peer(ranks, any_device):
    """The ranks are in step again afterwards, and still compare their sizes."""
    with _new_pair() as group:
        _check_loss(group, any_device)
        state = history.history_of(group)
        if group.rank():
            time.sleep(0.5)
        else:
            state._patience = 0.1
        _check_loss(group, any_device)
        state._patience = 100.0
        with pytest.raises(ValueError, match="different sizes"):
            _check_loss(group, any_device, tokens=2000 + group.rank())


@on_ranks(4)
def test_two_threads_with_a_group_each(ranks):
    """They start in opposite orders on the two ranks, and share one client of the store."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    store = dist.TCPStore("127.0.0.1", ranks.gather(server.port)[0])

    def store_of(group):
        return dist.PrefixStore(group.group_name, store)

    def run(group, delay):
        time.sleep(delay)
        for _ in range(3):
            _check_loss(group)
        assert history.history_of(group)._patience == 100.0

    pairs = [dist.new_subgroups(2, backend="gloo")[0] for _ in "ab"]
    with (
        mock.patch.object(dist.ProcessGroup, "get_group_store", store_of),
        mock.patch.object(history, "PATIENCE", 100.0),
        ThreadPoolExecutor(2) as threads,
    ):
        list(threads.map(run, pairs, [0.3, 0] if ranks.rank % 2 else [0, 0.3]))
    ranks.gather(None)
    for group in pairs:
        dist.destroy_process_group(group)


@pytest.mark.parametrize("state", ["gone", "busy"])
@on_ranks(4)
def test_a_store_that_does_not_answer(ranks, state):
    """One rank's server has shut down, or another thread's `get` holds its client."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = server.port
    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=200))
    holder = threading.Thread(target=store.get, args=["released"])
    if state == "gone":
        del server
    else:
        holder.start()
        time.sleep(0.2)
    with _new_pair(patience=0.1) as group:
        broken = mock.patch.object(dist.ProcessGroup, "get_group_store", lambda _: store)
        if group.rank():
            broken.start()
        try:
            for _ in range(3):
                _check_loss(group)
        finally:
            mock.patch.stopall()
        assert bool(history.history_of(group).calls_to_compare) == (group.rank() == 0)
    if state == "busy":
        assert holder.is_alive()
        server.set("released", "")
        holder.join()


@pytest.mark.parametrize("peer", ["has finished", "never calls"])
@on_ranks(4)
def test_an_absent_peer_is_the_collectives_error(ranks, peer):
    ranks.gather(None)  # the short timeout also covers the group's connecting
    group, _ = dist.new_subgroups(2, timeout=timedelta(seconds=2), backend="gloo")
    ranks.gather(None)  # which must be over before a peer leaves
    if group.rank() == 0:
        with (
            mock.patch.object(history, "PATIENCE", 0.2),
            pytest.raises(RuntimeError, match="gloo") as caught,
        ):
            _check_loss(group)
        assert not isinstance(caught.value, dist.DistStoreError)
    if peer == "never calls":
        ranks.gather(None)
    dist.destroy_process_group(group)
    del group, _
    ranks.gather(None)

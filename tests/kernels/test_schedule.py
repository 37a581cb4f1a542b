"""The head's schedule, as a table."""

import random

import pytest

from shardloss._head.schedule import Workload, make_schedule

# A mean in bfloat16, on one GPU, of Llama 3's head.
MEAN = {"tokens": 8192, "hidden": 4096, "classes": 128256, "world": 1, "on_cpu": False}
MEAN |= {"itemsize": 2, "trains_weight": True, "is_sum": True}
SHARD = {"world": 8, "classes": 16032}
STATS = {"per_token": True, "widened": True, "is_sum": False}
FROZEN = {"trains_weight": False}
OWN_TOKENS = SHARD | {"tokens": 65536, "data_parallel": True, "per_token": True}


@pytest.mark.parametrize(
    "changes, expected",  # runs, the longest, chunks, blocks, and whether the sum is float32
    [
        ({}, (7, 1280, 7, 1, False)),
        ({"tokens": 512}, (1, 512, 1, 1, False)),
        ({"tokens": 2048}, (2, 1024, 2, 1, False)),
        ({"tokens": 32768}, (7, 5120, 7, 1, False)),
        ({"tokens": 131072}, (64, 2048, 64, 1, True)),
        ({"selected": 0}, (1, 0, 1, 1, False)),
        ({"chunk_size": 5000}, (2, 5000, 2, 1, False)),
        ({"chunk_size": 256}, (7, 1280, 32, 1, False)),
        ({"chunk_size": 256, "hidden": 512}, (32, 256, 32, 1, True)),
        ({"itemsize": 4}, (8, 1024, 8, 1, False)),
        ({"widened": True}, (7, 1280, 19, 1, False)),
        (FROZEN, (19, 512, 19, 1, False)),
        (SHARD, (2, 4096, 2, 1, False)),
        (STATS, (1, 8192, 19, 7, False)),
        (STATS | {"tokens": 32768}, (7, 5120, 64, 1, False)),
        (STATS | FROZEN, (19, 512, 19, 7, False)),
        (OWN_TOKENS, (37, 1792, 37, 1, True)),
        (OWN_TOKENS | {"tokens": 4096}, (4, 1024, 4, 1, False)),
        (OWN_TOKENS | {"selected": 8192}, (32, 256, 32, 1, True)),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_table(changes, expected):
    facts = MEAN | changes
    own = facts["classes"], facts.pop("trains_weight"), facts.pop("is_sum")
    found = make_schedule(Workload(**{"selected": facts["tokens"]} | facts), *own)
    longest = max(run[-1].stop - run[0].start for run in found.runs)
    counts = len(found.chunks), len(found.blocks)
    assert (len(found.runs), longest, *counts, found.float32_sum) == expected


def _tiles(parts, count):
    edges = [0, *(part.stop for part in parts)]
    return [part.start for part in parts] == edges[:-1] and edges[-1] == count


def test_collectives_follow_from_what_the_ranks_share():
    rng = random.Random(0)

    def size(bits):
        return rng.randrange(2 ** rng.randint(1, bits))

    def flag():
        return rng.random() < 0.5

    for _ in range(2000):
        tokens, classes = size(17), size(18)
        shared = Workload(
            tokens=tokens,
            selected=rng.choice([tokens, rng.randint(0, tokens)]),
            hidden=size(13),
            classes=classes,
            world=rng.choice([1, 2, 8]),
            on_cpu=flag(),
            itemsize=rng.choice([2, 4, 8]),
            chunk_size=rng.choice([None, 100 + size(14)]),
            per_token=flag(),
            data_parallel=flag(),
            widened=flag(),
            heads=rng.choice([1, 2]),
        )
        widths = classes, rng.randint(0, classes), 0
        schedules = [make_schedule(shared, width, flag(), flag()) for width in widths]
        trained = make_schedule(shared, classes, True, True)
        for width, found in zip(widths, schedules, strict=True):
            assert found.chunks == trained.chunks or shared.world == 1, shared
            assert _tiles(found.chunks, shared.selected), shared
            assert _tiles(found.blocks, width) and _tiles(found.tile_classes, width), shared
            if not shared.on_cpu:
                assert found.blocks[0].stop >= min(2048, width), shared
        if shared.per_token:  # its logits have the same bits, whatever is trained
            assert (trained.chunks, trained.blocks) == (schedules[0].chunks, schedules[0].blocks)
        if shared.itemsize == 2 and not trained.float32_sum:
            # Each run rounds the sum so far. Together that is at most four times the variance.
            assert sum(run[-1].stop for run in trained.runs) <= 4 * shared.selected, shared

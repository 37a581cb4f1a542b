"""The head's schedule, as a table."""

import random
from collections import namedtuple

import pytest

from shardloss._engine.head.schedule import Mode, Shape, make_schedule

# A mean in bfloat16, on one GPU, of Llama 3's head.
SHARED = Shape(
    tokens=16384,
    selected=16384,
    hidden=4096,
    classes=128256,
    world=1,
    on_cpu=False,
    itemsize=2,
    chunk_size=None,
    per_token=False,
    grads_in_forward=True,
    sums_unscaled=True,
)
Own = namedtuple("Own", "valid_width needs_weight_grad needs_any_grad")
OWN = Own(valid_width=128256, needs_weight_grad=True, needs_any_grad=True)
ACCUMULATE, SAVE_LOGITS, RECOMPUTE = Mode.ACCUMULATE, Mode.SAVE_LOGITS, Mode.RECOMPUTE
SHORT = {"tokens": 4096, "selected": 4096}
SHARD = {"world": 8, "classes": 16032, "valid_width": 16032}
OWN_TOKENS = SHARD | {"data_parallel": True, "sums_unscaled": False}
NO_GRAD = {"grads_in_forward": False, "needs_weight_grad": False, "needs_any_grad": False}
STATS = {"grads_in_forward": False, "per_token": True, "widened": True}
FROZEN = STATS | {"grads_in_forward": True, "sums_unscaled": False, "needs_weight_grad": False}
LONG = {"tokens": 131072, "selected": 131072}


@pytest.mark.parametrize(
    "changes, expected",  # the mode, chunks, their length, depth, sums_in_forward, runs and blocks
    [
        ({}, (ACCUMULATE, 5, 3328, 1, True, 5, 1)),
        ({"selected": 5000}, (SAVE_LOGITS, 2, 2560, 1, False, 1, 1)),
        ({"selected": 0}, (SAVE_LOGITS, 1, 0, 1, False, 1, 1)),
        ({"chunk_size": 5000}, (ACCUMULATE, 4, 5000, 1, True, 4, 1)),
        ({"sums_unscaled": False}, (ACCUMULATE, 5, 3328, 1, False, 5, 1)),
        ({"on_cpu": True}, (ACCUMULATE, 16, 1024, 1, True, 16, 1)),
        (SHARD, (SAVE_LOGITS, 1, 16384, 1, False, 1, 1)),
        (SHORT, (SAVE_LOGITS, 2, 2048, 1, False, 1, 1)),
        (SHORT | {"needs_weight_grad": False}, (ACCUMULATE, 2, 2048, 1, False, 2, 1)),
        (SHORT | {"itemsize": 4}, (ACCUMULATE, 2, 2048, 1, True, 2, 1)),
        (SHORT | SHARD, (SAVE_LOGITS, 1, 4096, 1, False, 1, 1)),
        ({"grads_in_forward": False}, (RECOMPUTE, 5, 3328, 1, False, 1, 7)),
        ({"widened": True}, (ACCUMULATE, 15, 1152, 1, True, 8, 1)),
        ({"widened": True, "chunk_size": 5000}, (ACCUMULATE, 4, 5000, 1, True, 4, 1)),
        (SHORT | {"widened": True}, (ACCUMULATE, 4, 1024, 1, False, 1, 1)),
        (STATS, (RECOMPUTE, 15, 1152, 1, False, 1, 6)),
        (STATS | SHARD, (RECOMPUTE, 5, 3328, 2, False, 1, 1)),
        (STATS | LONG, (RECOMPUTE, 114, 1152, 1, False, 57, 1)),
        (STATS | {"on_cpu": True}, (RECOMPUTE, 52, 320, 1, False, 1, 63)),
        (FROZEN, (ACCUMULATE, 15, 1152, 1, False, 15, 6)),
        (OWN_TOKENS, (ACCUMULATE, 4, 4096, 2, False, 4, 1)),
        (OWN_TOKENS | SHORT, (ACCUMULATE, 4, 1024, 2, False, 4, 1)),
        (OWN_TOKENS | STATS, (RECOMPUTE, 5, 3328, 2, False, 5, 1)),
        (NO_GRAD, (RECOMPUTE, 5, 3328, 1, False, 5, 1)),
        (NO_GRAD | STATS, (RECOMPUTE, 15, 1152, 1, False, 1, 6)),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_table(changes, expected):
    shared, own = (
        each._replace(**{name: changes[name] for name in changes if name in each._fields})
        for each in (SHARED, OWN)
    )
    mode, chunks, depth, sums_in_forward, runs, recomputed, blocks = make_schedule(shared, *own)
    runs = recomputed if mode is RECOMPUTE else runs
    found = mode, len(chunks), chunks[0].stop, depth, sums_in_forward, len(runs), len(blocks)
    assert found == expected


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
        shared = Shape(
            tokens=tokens,
            selected=rng.choice([tokens, rng.randint(0, tokens)]),
            hidden=size(13),
            classes=classes,
            world=rng.choice([1, 2, 8]),
            on_cpu=flag(),
            itemsize=rng.choice([2, 4, 8]),
            chunk_size=rng.choice([None, 100 + size(14)]),
            per_token=flag(),
            grads_in_forward=flag(),
            sums_unscaled=flag(),
            data_parallel=flag(),
            widened=flag(),
            heads=rng.choice([1, 2]),
        )
        owns = [Own(width, flag(), flag()) for width in (classes, rng.randint(0, classes), 0)]
        schedules = [make_schedule(shared, *own) for own in owns]
        for own, found in zip(owns, schedules, strict=True):
            assert found[1:4] == schedules[0][1:4], (shared, own)
            assert _tiles(found.chunks, shared.selected) and _tiles(found.blocks, own.valid_width)
            for runs in (found.runs, found.recomputed_runs):
                assert _tiles(runs, shared.selected)
                assert {run.stop for run in runs} <= {chunk.stop for chunk in found.chunks}
            if not shared.on_cpu:
                narrowest = min(block.stop - block.start for block in found.blocks)
                assert narrowest >= min(2048, own.valid_width), (shared, own)
        if shared.per_token:  # its logits have the same bits, whatever is trained
            frozen = shared._replace(grads_in_forward=not shared.grads_in_forward)
            other = make_schedule(frozen, classes, flag(), flag())
            assert (other.chunks, other.blocks) == (schedules[0].chunks, schedules[0].blocks)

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


@pytest.mark.parametrize(
    "changes, mode, chunks, length, depth, sums_in_forward, blocks",
    [
        ({}, ACCUMULATE, 8, 2048, 1, True, 1),
        ({"selected": 5000}, ACCUMULATE, 3, 1728, 1, True, 1),
        ({"selected": 0}, ACCUMULATE, 1, 0, 1, True, 1),
        ({"chunk_size": 5000}, ACCUMULATE, 4, 5000, 1, True, 1),
        ({"sums_unscaled": False}, ACCUMULATE, 8, 2048, 1, False, 1),
        ({"on_cpu": True}, ACCUMULATE, 16, 1024, 1, True, 1),
        (SHARD, ACCUMULATE, 5, 3328, 2, True, 1),
        (SHORT, SAVE_LOGITS, 2, 2048, 1, False, 1),
        (SHORT | {"needs_weight_grad": False}, ACCUMULATE, 2, 2048, 1, False, 1),
        (SHORT | {"itemsize": 4}, ACCUMULATE, 2, 2048, 1, True, 1),
        (SHORT | SHARD, SAVE_LOGITS, 1, 4096, 1, False, 1),
        ({"grads_in_forward": False}, RECOMPUTE, 8, 2048, 1, False, 16),
        ({"grads_in_forward": False, "per_token": True}, RECOMPUTE, 8, 2048, 1, False, 16),
        ({"widened": True}, ACCUMULATE, 16, 1024, 1, True, 1),
        ({"widened": True, "chunk_size": 5000}, ACCUMULATE, 4, 5000, 1, True, 1),
        (SHORT | {"widened": True}, Mode.NARROW, 4, 1024, 1, False, 1),
        (OWN_TOKENS, ACCUMULATE, 4, 4096, 2, False, 1),
        (OWN_TOKENS | SHORT, ACCUMULATE, 4, 1024, 2, False, 1),
        (
            OWN_TOKENS | {"grads_in_forward": False, "per_token": True},
            RECOMPUTE,
            4,
            4096,
            2,
            False,
            1,
        ),
        (NO_GRAD, RECOMPUTE, 8, 2048, 1, False, 1),
        (NO_GRAD | {"per_token": True}, RECOMPUTE, 8, 2048, 1, False, 16),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_table(changes, mode, chunks, length, depth, sums_in_forward, blocks):
    shared, own = (
        each._replace(**{name: changes[name] for name in changes if name in each._fields})
        for each in (SHARED, OWN)
    )
    found = make_schedule(shared, *own)
    assert (found.mode, found.depth, found.sums_in_forward) == (mode, depth, sums_in_forward)
    assert (len(found.chunks), found.chunks[0].stop, len(found.blocks)) == (chunks, length, blocks)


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
        )
        owns = [Own(width, flag(), flag()) for width in (classes, rng.randint(0, classes), 0)]
        schedules = [make_schedule(shared, *own) for own in owns]
        for own, found in zip(owns, schedules, strict=True):
            assert found[1:4] == schedules[0][1:4], (shared, own)
            assert _tiles(found.chunks, shared.selected) and _tiles(found.blocks, own.valid_width)

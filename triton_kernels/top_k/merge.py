"""From every rank's k best to the k best of all, and their log-probabilities.

Each rank's list is in order, so the next class is the best of the lists' heads. That reads little
more than k of the candidates.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardloss._buffer.tensors import Targets, new_top

from ..arguments import Batch, KernelParams, Prepared, Variant, batch_of
from ..formulas import NO_CLASS, block_of_rows, load_token, log_softmax, softcapped
from ..launch import Launcher
from .keys import ABSENT, float_of, key_of


class TopTensors(NamedTuple):
    candidates: Any  # [world, rows, k, 2]
    saved: Any
    logprobs: Any
    ids: Any


@triton.jit
def _load_key(candidate: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Larger for a larger logit, and on a tie for a lower id."""
    key = tl.where(exists, key_of(tl.load(candidate, exists, 0.0)), ABSENT)
    return key.to(tl.int64) << 32 | tl.load(candidate + 1, exists, 0.0).to(tl.int64) ^ NO_CLASS


@triton.jit
def merge_top_kernel(
    at: TopTensors, k: tl.tensor, batch: Batch, config: KernelParams, V: tl.constexpr
) -> None:
    """A row has a lane for each rank. The lanes also collect its results, one each."""
    row = block_of_rows(V)
    lane = tl.arange(0, V.columns)[None, :]
    token = load_token(batch, row, config)
    alone = config.world == 1
    row = row.to(tl.int64)
    heads = at.candidates + (lane.to(tl.int64) * batch.rows + row) * k * 2
    keys = _load_key(heads, token.exists & (lane < config.world))
    for block in range(0, k, V.columns):
        place = row * k + block + lane
        exists = token.exists & (block + lane < k)
        best = _load_key(at.candidates + place * 2, exists & (lane < tl.where(alone, k, 0)))
        for turn in range(tl.where(alone, 0, tl.minimum(k - block, V.columns))):
            winner = tl.max(keys, 1, keep_dims=True)
            best = tl.where(lane == turn, winner, best)
            advances = (
                token.exists & (keys == winner) & (tl.zeros_like(lane) + block + turn + 1 < k)
            )
            heads += tl.where(advances, 2, 0)
            keys = tl.where(advances, _load_key(heads, advances), keys)
        v = softcapped(float_of((best >> 32).to(tl.int32)), config.tanh_scale, V.softcap, V)
        logprobs = log_softmax(v, at.saved + row * V.fields.saved.size, token, V)
        tl.store(at.logprobs + place, logprobs, exists)
        tl.store(at.ids + place, best & NO_CLASS ^ NO_CLASS, exists)


def _launcher(call: Prepared) -> Launcher:
    world = call.plan.world
    capped = call.plan.tanh_scale > 0
    lanes = 32 if world == 1 else max(triton.next_power_of_2(world), 8)
    # The short tanh depends on the shard's width and dtype, and all ranks must get the same bits.
    switches: dict[str, Any] = {"softcap": capped, "exact_tanh": capped}
    variant = Variant(call.plan.fields, rows=max(128 // lanes, 2), columns=lanes, **switches)
    return call.launcher(merge_top_kernel, variant)


def merge_top(
    call: Prepared, candidates: Tensor, targets: Targets, saved: Tensor
) -> tuple[Tensor, Tensor]:
    launch = call.once(_launcher)
    batch = batch_of(targets, saved)
    k = candidates.shape[1]
    results = new_top(saved, targets.target, k)
    launch.run(
        launch.grid(batch.rows), TopTensors(candidates, saved, *results), k, batch, call.params
    )
    return results

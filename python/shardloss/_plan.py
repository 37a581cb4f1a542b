"""The contract between the Python layer and every back end.

With `v = tanh(squash * x)` under a soft cap and `v = x` without, a row's logits are `z = gain * v`.
The statistics kernel fills one flat buffer, which is summed over the group:

    header   per rank: first class, shard width, vocabulary size
    record   per row:  the target's v | FINGERPRINT of the target | world * parts slots
    slot     peak      max v
             total     sum exp(z - max z)
             spread    sum w * (v - peak)                 with label smoothing
             mass      sum w                              with label smoothing
             moment    sum exp(z - max z) * (v - peak)    with entropy
             best      max x                              with argmax
             index     1 + the first class that holds it  with argmax

A rank writes zeros wherever another rank writes a value, so the sum carries slots unchanged.
A slot of zeros is empty. `csrc/kernels.h` mirrors this file.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from shardloss._options import Options

HEADER_FIELDS = 3
FINGERPRINT = 4
SLOTS_START = 1 + FINGERPRINT
SAVED_FIELDS = 5  # per row: peak, total, softmax coefficient, target coefficient, entropy
TOTALS_FIELDS = 3  # summed loss, summed target weight, faults

# Class indices and fingerprints travel as float32, which holds integers up to 2**24.
INVALID_CODE = 2**24 - 1
MAX_VOCAB_SIZE = INVALID_CODE - 1
MAX_WORLD_SIZE = 256
MAX_ROWS = 2**31 - 256

# Few rows are split into parts, so that about this many programs share the work.
_WANTED_PROGRAMS = 1024
_MAX_PARTS = 32


class Tokens(NamedTuple):
    """Contiguous inputs beside the logits; the floats have the buffer's dtype."""

    target: Tensor  # [rows] int64
    weight: Tensor | None = None  # [vocabulary]
    temperature: Tensor | None = None  # [rows]


class Merged(NamedTuple):
    value: Tensor  # the loss, reduced if asked, or the log-probabilities
    logsumexp: Tensor | None
    entropy: Tensor | None
    argmax: Tensor | None
    saved: Tensor  # [rows, SAVED_FIELDS]
    totals: Tensor | None  # [TOTALS_FIELDS]; may be None off the CPU when nothing is reduced


class Upstream(NamedTuple):
    """Gradients of the outputs, each one number or `[rows]` with any stride."""

    value: Tensor | None
    logsumexp: Tensor | None = None
    entropy: Tensor | None = None
    totals: Tensor | None = None  # for a mean: `value` is divided by the summed weight


@dataclass(frozen=True, eq=False)
class Plan:
    """One rank's view of a call. Plans are cached, so back ends may cache by identity."""

    options: Options
    rank: int
    world: int
    vocab_size: int
    classes: int  # classes of the whole vocabulary that are not padding
    start: int
    width: int
    live: int  # columns of this shard that are not padding
    gain: float
    squash: float
    parts: int
    slot: int  # floats per slot
    record: int  # floats per row
    problem: str | None  # why this rank's shard cannot be right

    @property
    def header(self) -> int:
        return HEADER_FIELDS * self.world

    def buffer_size(self, rows: int) -> int:
        return self.header + rows * self.record

    def without_slots(self) -> "Plan":
        return replace(self, parts=0, record=SLOTS_START)


def parts_for(rows: int) -> int:
    """Slots per rank. It ignores the width, so even ranks with wrong shards agree on it."""
    return max(1, min(_MAX_PARTS, _WANTED_PROGRAMS // max(rows, 1)))


def _locate(
    width: int, rank: int, world: int, vocab_size: int | None, vocab_start: int | None
) -> tuple[int, int, str | None]:
    """Returns the shard's first class, the vocabulary size, and what is wrong with them."""
    if vocab_size is None:
        return rank * width, world * width, None
    if vocab_start is not None:
        if 0 <= vocab_start <= vocab_size - width:
            return vocab_start, vocab_size, None
        problem = f"{width} classes from vocab_start={vocab_start} do not fit in"
        return 0, vocab_size, f"{problem} vocab_size={vocab_size}"
    chunk = -(-vocab_size // world)
    start = min(rank * chunk, vocab_size)
    expected = min(chunk, vocab_size - start)
    if width == expected:
        return start, vocab_size, None
    problem = (
        f"vocab_size={vocab_size} over {world} rank(s) gives rank {rank} {expected} classes, but "
        f"it holds {width}. Pass each rank its own shard, with its group, and vocab_start if the "
        "split is not torch.chunk's"
    )
    return 0, vocab_size, problem


def _size_problem(vocab_size: int, classes: int, weight_size: int | None) -> str | None:
    if not 1 <= vocab_size <= MAX_VOCAB_SIZE:
        return f"the shards give vocab_size={vocab_size}; it must be from 1 to {MAX_VOCAB_SIZE}"
    if classes > vocab_size:
        return f"valid_vocab_size={classes} exceeds vocab_size={vocab_size}"
    if weight_size not in (None, vocab_size, classes):
        return (
            f"weight has {weight_size} entries, but must cover the whole vocabulary on every "
            f"rank (vocab_size={vocab_size})"
        )
    return None


@lru_cache(maxsize=512)
def make_plan(
    options: Options,
    width: int,
    parts: int,
    rank: int = 0,
    world: int = 1,
    vocab_size: int | None = None,
    vocab_start: int | None = None,
    weight_size: int | None = None,
) -> Plan:
    """Never raises: a rank that left here would leave the others waiting in the all-reduce.

    A rank with a problem gets a plan that reads nothing and whose header fails on every rank.
    """
    start, vocab_size, problem = _locate(width, rank, world, vocab_size, vocab_start)
    classes = options.valid_vocab_size or vocab_size
    problem = problem or _size_problem(vocab_size, classes, weight_size)
    if problem:
        start, vocab_size, classes = 0, -1, 0
    slot = 2 + 2 * (options.label_smoothing > 0) + options.entropy + 2 * options.argmax
    return Plan(
        options=options,
        rank=rank,
        world=world,
        vocab_size=vocab_size,
        classes=classes,
        start=start,
        width=width,
        live=max(0, min(width, classes - start)),
        gain=(options.softcap or options.logit_scale) / options.temperature,
        squash=options.logit_scale / options.softcap if options.softcap else 0.0,
        parts=parts,
        slot=slot,
        record=SLOTS_START + world * parts * slot,
        problem=problem,
    )

"""One rank's description of a call: its shard, its scales and the layout of its buffer."""

import ctypes
from typing import NamedTuple

from shardloss._checks.facts import ANY, Facts, encode
from shardloss._contract.fields import FINGERPRINT_SIZE, SUPPORT_TAIL, Fields, make_fields
from shardloss._contract.options import MAX_VOCAB_SIZE, Options, as_keywords

MAX_WORLD_SIZE = 256  # up to here, summed fingerprints are exact in float32
REFUSED_SHARD, REFUSED_FIT = -1, -2  # in place of the vocabulary's size
FORWARD_KL, JSD, REVERSE_KL, TOTAL_VARIATION = range(4)  # as in csrc/plan.h
LARGEST_K_FOR_KERNELS = 1024  # they rank by counting, which a sort beats from here on
_FUNCTIONS = {  # of the kinds that are not just "a loss" to the other ranks
    "support": "support",
    "ids_over_support": "support",
    "top_k": "top_k",
    "distillation": "distillation",
}

# Few rows are split into parts, so that about this many programs share the work.
_WANTED_PROGRAMS = 1024
_MAX_PARTS = 32


class Soft(NamedTuple):
    """A distillation's numbers. The plan's own scale is the cross-entropy's, if there is one."""

    scale: float = 0.0
    teacher_scale: float = 0.0
    teacher_tanh_scale: float = 0.0
    beta: float = 0.0
    one_minus_beta: float = 1.0  # which float32 cannot work out from a beta near 1
    soft_weight: float = 0.0
    hard_weight: float = 0.0


class Plan(NamedTuple):
    options: Options
    fields: Fields
    rank: int
    world: int
    classes: int  # of the whole vocabulary, less its padding
    start: int
    width: int
    valid_width: int  # columns of this shard that are not padding
    parts: int  # slots per rank
    scale: float
    tanh_scale: float  # 0 without a cap
    soft: Soft
    divergence: int
    block: int  # columns that share a maximum, on the way to the most probable classes
    blocks: int  # whose maxima follow the buffer, as `[rows, blocks]`, and stay on this rank
    facts: Facts  # those that the options give. A head adds its own in each call.
    entry: tuple[float, ...]  # this rank's, in the buffer's header
    records: int  # where the first record lies
    tail: int  # where a record's slots end
    record_size: int
    refusal: str | None  # why this rank's arguments cannot be right

    @property
    def reads_twice(self) -> bool:
        """Whether the divergence needs both softmaxes' sums before it can add up its terms."""
        return self.divergence in (JSD, TOTAL_VARIATION)

    @property
    def support_tail(self) -> int:
        return self.record_size - SUPPORT_TAIL.size

    def buffer_size(self, rows: int) -> int:
        return self.records + rows * self.record_size


def parts_for(rows: int) -> int:
    """It ignores the width, so even ranks with wrong shards agree on the buffer's size."""
    return 1 if rows > _WANTED_PROGRAMS else min(_MAX_PARTS, _WANTED_PROGRAMS // (rows or 1))


def chunk_span(size: int, rank: int, world: int) -> range:
    """Return a rank's part of `size` classes, as `torch.chunk` cuts them."""
    chunk = -(-size // world)
    return range(min(rank * chunk, size), min((rank + 1) * chunk, size))


def locate(options: Options, width: int, rank: int, world: int) -> tuple[int, int, str | None]:
    """Returns the shard's first class, the vocabulary size, and what is wrong with them."""
    vocab_size, vocab_start = options.vocab_size, options.vocab_start
    if vocab_size is None:
        return rank * width, world * width, None
    if vocab_start is not None:
        if 0 <= vocab_start <= vocab_size - width:
            return vocab_start, vocab_size, None
        refusal = f"{width} classes from vocab_start={vocab_start} do not fit in"
        return 0, vocab_size, f"{refusal} vocab_size={vocab_size}"
    span = chunk_span(vocab_size, rank, world)
    if width == (expected := len(span)):
        return span.start, vocab_size, None
    refusal = (
        f"vocab_size={vocab_size} over {world} rank(s) gives rank {rank} {expected} classes, but "
        f"it holds {width}. Pass each rank its own shard, with its group, and vocab_start if the "
        "split is not torch.chunk's"
    )
    return 0, vocab_size, refusal


def _size_refusal(vocab_size: int, classes: int, weight_size: int | None) -> str | None:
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


def _teacher_refusal(options: Options, start: int, width: int, teacher_width: int) -> str | None:
    valid = options.valid_vocab_size
    if teacher_width == width or (valid is not None and start + min(width, teacher_width) >= valid):
        return None
    return (
        f"the teacher's shard does not line up with the student's: from class {start}, it has "
        f"{teacher_width} classes and the student's has {width}. If their vocabularies are padded "
        "differently, pass valid_vocab_size and teacher_vocab_size"
    )


def _scales(logit_scale: float, cap: float | None, temperature: float) -> tuple[float, float]:
    """Outside and inside a cap's tanh."""
    return (cap or logit_scale) / temperature, logit_scale / cap if cap else 0.0


def _float32(number: float) -> float:
    return ctypes.c_float(number).value


def _soft(options: Options, scale: float) -> Soft:
    own = options.distillation
    teacher = _scales(own.teacher_logit_scale, own.teacher_softcap, options.temperature)
    beta = own.beta or 0.0
    return Soft(scale, *teacher, beta, 1 - beta, own.soft_weight, own.hard_weight)


def divergence_of(options: Options) -> int:
    if options.distillation.divergence == "tv":
        return TOTAL_VARIATION
    return {0: FORWARD_KL, 1: REVERSE_KL}.get(options.distillation.beta or 0, JSD)  # type: ignore[arg-type]


def _maxima_block(k: int, valid_width: int) -> int:
    """Its maxima are written and read, and k blocks are read again. This balances those bytes.

    It is 0 unless the maxima rule out most of the shard.
    """
    if not 0 < k <= LARGEST_K_FOR_KERNELS:
        return 0
    block = 32 if valid_width < 512 * k else 64 if valid_width < 2048 * k else 128
    return block if 2 * k * block <= valid_width > 1024 else 0


def make_plan(
    options: Options,
    width: int,
    parts: int,
    rank: int = 0,
    world: int = 1,
    weight_size: int | None = None,
    has_temperature: bool = False,
    teacher_width: int | None = None,
    misfit: str | None = None,
    exact: bool = False,
) -> Plan:
    """A rank that raised over its own shard would leave the others waiting in the all-reduce.

    So it gets a plan that reads nothing, and whose entry fails on every rank. A `misfit` is what
    the caller has found wrong with this rank's tensors.
    """
    if world > MAX_WORLD_SIZE:
        raise ValueError(f"group may hold at most {MAX_WORLD_SIZE} ranks, got {world}")
    (entropy, argmax, ids), k = options.stats, options.top_k.k
    start, vocab_size, refusal = locate(options, width, rank, world)
    classes = options.valid_vocab_size or vocab_size
    refusal, code = refusal or _size_refusal(vocab_size, classes, weight_size), REFUSED_SHARD
    if misfit:
        refusal, code = misfit, REFUSED_FIT
    if not refusal and teacher_width is not None:
        refusal, code = _teacher_refusal(options, start, width, teacher_width), REFUSED_FIT
    if not refusal and k > classes:
        refusal, code = f"k={k} exceeds the {classes} valid classes", REFUSED_SHARD
    if refusal:
        start, classes, vocab_size = 0, 0, code

    scale, tanh_scale = _scales(options.logit_scale, options.softcap, options.temperature)
    if options.invariant:  # rounded as the kernels do it with a temperature per token
        scale = _float32(options.softcap or options.logit_scale) / _float32(options.temperature)
    soft, has_teacher = Soft(), options.kind == "distillation"
    if has_teacher:
        soft = _soft(options, scale)
        if options.distillation.cross_entropy:
            scale = options.softcap or options.logit_scale
        options = options._replace(reduction="none")  # of the cross-entropy beside the divergence
    smoothing = options.loss.label_smoothing > 0
    given = {name: value for name, value in as_keywords(options).items() if name in Facts._fields}
    facts = Facts(**given)._replace(
        exact=exact,
        function=_FUNCTIONS.get(options.kind, "a loss"),
        parts=parts,
        classes=classes,
        formula=divergence_of(options),
        temperature=ANY if has_temperature else options.temperature,  # the records compare a tensor
    )
    fields = make_fields(smoothing, entropy, argmax, has_teacher, options.invariant)
    valid_width = max(0, min(width, classes - start))
    tail = fields.record.slots + world * parts * fields.slot.size
    tails = {"several_ids": FINGERPRINT_SIZE + ids, "support": SUPPORT_TAIL.size, "distillation": 1}
    tails["ids_over_support"] = tails["several_ids"] + tails["support"]
    block = _maxima_block(k, valid_width)
    return Plan(
        options=options,
        fields=fields,
        rank=rank,
        world=world,
        classes=classes,
        start=start,
        width=width,
        valid_width=valid_width,
        parts=parts,
        scale=scale,
        tanh_scale=tanh_scale,
        soft=soft,
        divergence=divergence_of(options),
        block=block,
        blocks=block and -(-valid_width // block),
        facts=facts,
        entry=(float(start), float(width), float(vocab_size), *encode(facts)),
        records=fields.header + world * fields.entry.size,
        tail=tail,
        record_size=tail + tails.get(options.kind, 0),
        refusal=refusal,
    )

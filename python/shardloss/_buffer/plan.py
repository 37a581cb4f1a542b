"""One rank's description of a call: its shard, its scales and the layout of its buffer."""

import ctypes
from typing import NamedTuple

from shardloss._buffer.fields import FINGERPRINT_SIZE, SAMPLES, SUPPORT_TAIL, Fields, make_fields
from shardloss._buffer.options import MAX_VOCAB_SIZE, Options
from shardloss._checks.facts import ANY, Facts, encode

MAX_WORLD_SIZE = 256  # up to here, summed fingerprints are exact in float32
REFUSED_SHARD, REFUSED_FIT = -1, -2  # in place of the vocabulary's size
FORWARD_KL, JSD, REVERSE_KL, TOTAL_VARIATION, ACCEPTANCE = range(5)  # as in csrc/plan.h
LARGEST_K_FOR_KERNELS = 1024  # they rank by counting, which a sort beats from here on
LONGEST_CHUNK = 32768  # tokens of a head in one all-reduce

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
        return self.divergence in (JSD, TOTAL_VARIATION, ACCEPTANCE)

    @property
    def sums_overlap(self) -> bool:
        return self.divergence in (TOTAL_VARIATION, ACCEPTANCE)

    @property
    def support_tail(self) -> int:
        return self.record_size - SUPPORT_TAIL.size

    def buffer_size(self, rows: int) -> int:
        return self.records + rows * self.record_size

    def first_message_size(self, tokens: int) -> int:
        """Return the floats in a head's first all-reduce.

        It ignores the shard and the targets, so that ranks which differ in those still meet.
        """
        options = self.options
        if not options.has_support and options.data_parallel is None:
            tokens = min(tokens, options.chunk_size or LONGEST_CHUNK)
        record_size = self.record_size - self.world * (self.parts - 1) * self.fields.slot.size
        return self.records + max(tokens, _WANTED_PROGRAMS) * record_size + 4 * SAMPLES


def parts_for(rows: int) -> int:
    """It ignores the width, so even ranks with wrong shards agree on the buffer's size."""
    return 1 if rows > _WANTED_PROGRAMS else min(_MAX_PARTS, _WANTED_PROGRAMS // (rows or 1))


def chunk_span(size: int, rank: int, world: int) -> range:
    """Return a rank's part of `size` classes, as `torch.chunk` cuts them."""
    chunk = -(-size // world)
    return range(min(rank * chunk, size), min((rank + 1) * chunk, size))


def locate(options: Options, width: int, rank: int, world: int) -> tuple[int, int, str | None]:
    """Return the shard's first class, the vocabulary size, and what is wrong with them."""
    vocab_size = options.vocab_size
    vocab_start = options.vocab_start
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


def _size_refusal(options: Options, vocab_size: int, weight_size: int | None) -> str | None:
    classes = options.valid_vocab_size or vocab_size
    if not 1 <= vocab_size <= MAX_VOCAB_SIZE:
        return f"the shards give vocab_size={vocab_size}; it must be from 1 to {MAX_VOCAB_SIZE}"
    if classes > vocab_size:
        return f"valid_vocab_size={classes} exceeds vocab_size={vocab_size}"
    if weight_size not in (None, vocab_size, classes):
        return (
            f"weight has {weight_size} entries, but must cover the whole vocabulary on every "
            f"rank (vocab_size={vocab_size})"
        )
    return f"k={options.k} exceeds the {classes} valid classes" if options.k > classes else None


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


def _scale(options: Options) -> float:
    """Return the scale of the cross-entropy or the log-probabilities, outside a cap's tanh."""
    outer = options.softcap or options.logit_scale
    if options.invariant:  # rounded as the kernels do it with a temperature per token
        return _float32(outer) / _float32(options.temperature)
    return outer if options.cross_entropy else outer / options.temperature


def _soft(options: Options) -> Soft:
    scale, _ = _scales(options.logit_scale, options.softcap, options.temperature)
    teacher = _scales(options.teacher_logit_scale, options.teacher_softcap, options.temperature)
    beta = options.beta or 0.0
    return Soft(scale, *teacher, beta, 1 - beta, options.soft_weight, options.hard_weight)


def divergence_of(options: Options) -> int:
    if options.divergence:
        return TOTAL_VARIATION if options.divergence == "tv" else ACCEPTANCE
    return {0.0: FORWARD_KL, 1.0: REVERSE_KL}.get(options.beta or 0.0, JSD)


def _facts(options: Options, has_temperature: bool) -> Facts:
    named = {name: value for name, value in options._asdict().items() if name in Facts._fields}
    function = options.kind if options.kind in ("top_k", "distillation") else "a loss"
    return Facts(**named)._replace(
        function="support" if options.has_support else function,
        formula=divergence_of(options),
        temperature=ANY if has_temperature else options.temperature,  # the records compare a tensor
    )


def _tail_size(options: Options) -> int:
    of_ids = FINGERPRINT_SIZE + options.ids if options.ids else 0
    return of_ids + SUPPORT_TAIL.size * options.has_support + (options.kind == "distillation")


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
    start, vocab_size, of_shard = locate(options, width, rank, world)
    of_shard = of_shard or _size_refusal(options, vocab_size, weight_size)
    if not (misfit or of_shard) and teacher_width is not None:
        misfit = _teacher_refusal(options, start, width, teacher_width)
    classes = options.valid_vocab_size or vocab_size
    if misfit or of_shard:
        start = classes = 0
        vocab_size = REFUSED_FIT if misfit else REFUSED_SHARD
    valid_width = max(0, min(width, classes - start))

    has_teacher = options.kind == "distillation"
    facts = _facts(options, has_temperature)._replace(exact=exact, parts=parts, classes=classes)
    fields = make_fields(
        options.label_smoothing > 0, options.entropy, options.argmax, has_teacher, options.invariant
    )
    tail = fields.record.slots + world * parts * fields.slot.size
    block = _maxima_block(options.k, valid_width)
    return Plan(
        # Beside a divergence, the merge kernel's cross-entropy stays per token.
        options=options._replace(reduction="none") if has_teacher else options,
        fields=fields,
        rank=rank,
        world=world,
        classes=classes,
        start=start,
        width=width,
        valid_width=valid_width,
        parts=parts,
        scale=_scale(options),
        tanh_scale=_scales(options.logit_scale, options.softcap, options.temperature)[1],
        soft=_soft(options) if has_teacher else Soft(),
        divergence=divergence_of(options),
        block=block,
        blocks=block and -(-valid_width // block),
        facts=facts,
        entry=(float(start), float(width), float(vocab_size), *encode(facts)),
        records=fields.header + world * fields.entry.size,
        tail=tail,
        record_size=tail + _tail_size(options),
        refusal=misfit or of_shard,
    )

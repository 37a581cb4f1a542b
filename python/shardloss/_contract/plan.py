"""One rank's description of a call, and the tensors that its kernels take and give."""

from typing import Any, NamedTuple

from torch import Tensor

from shardloss._contract.fields import (
    ANY,
    FINGERPRINT_SIZE,
    PAIR_SAVED,
    PAIR_TOTALS,
    SAVED,
    TOTALS,
    Agreed,
    Fields,
    make_fields,
)
from shardloss._contract.options import MAX_VOCAB_SIZE, Options

MAX_WORLD_SIZE = 256  # up to here, summed fingerprints are exact in float32
MAX_ROWS = 2**31 - 256
REFUSED_SHARD, REFUSED_HEAD, REFUSED_TEACHER = -1, -2, -3  # in place of the vocabulary's size
LARGEST_K_FOR_KERNELS = 1024  # they rank by counting, which a sort beats from here on

# Few rows are split into parts, so that about this many programs share the work.
_WANTED_PROGRAMS = 1024
_MAX_PARTS = 32


class Tokens(NamedTuple):
    """Contiguous inputs beside the logits; the floats have the buffer's dtype."""

    target: Tensor  # int64, in the tokens' shape
    weight: Tensor | None = None  # [vocabulary]
    temperature: Tensor | None = None  # in the tokens' shape


class Merged(NamedTuple):
    value: Tensor  # the loss, reduced if asked, or the log-probabilities
    logsumexp: Tensor | None
    entropy: Tensor | None
    argmax: Tensor | None
    saved: Tensor  # [rows, SAVED.size]
    totals: Tensor | None  # [TOTALS.size], if the loss is reduced
    divergence: Tensor | None = None
    cross_entropy: Tensor | None = None


class Upstream(NamedTuple):
    """Gradients of the results, each one number or `[rows]` with any stride."""

    value: Tensor | None
    logsumexp: Tensor | None = None
    entropy: Tensor | None = None
    totals: Tensor | None = None  # for a mean: `value` is divided by the summed weight


class Reporting(NamedTuple):
    """How a kernel reports a fault in a token."""

    first_token: int = 0  # the number of the first row, if the rows are a chunk
    deferred: bool = False  # print it, but leave the assert until more ranks know of it


AT_ONCE = Reporting()


class HeadFacts(NamedTuple):
    """What a head adds to `Agreed`, and why this rank's weight or bias cannot be right."""

    head_tokens: int = 0
    ignored_tokens: int = 0  # a digest of their places
    chunk: int = 0
    input_grad: int = 0  # summed never, in forward, or in backward
    input_dtype: float = 0
    hidden_size: int = 0
    refusal: str | None = None


class Soft(NamedTuple):
    """A distillation's numbers. The plan's own gain is the cross-entropy's, if there is one."""

    gain: float = 0.0
    teacher_gain: float = 0.0
    teacher_squash: float = 0.0
    beta: float = 0.0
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
    live: int  # columns of this shard that are not padding
    parts: int  # slots per rank
    gain: float
    squash: float  # 0 without a cap
    soft: Soft
    block: int  # columns that share a maximum, on the way to the most probable classes
    blocks: int  # whose maxima follow the buffer, as `[rows, blocks]`, and stay on this rank
    entry: tuple[float, ...]  # this rank's, in the buffer's header
    records: int  # where the first record lies
    tail: int  # where a record's slots end
    record_size: int
    refusal: str | None  # why this rank's arguments cannot be right

    def buffer_size(self, rows: int) -> int:
        return self.records + rows * self.record_size


def parts_for(rows: int) -> int:
    """It ignores the width, so even ranks with wrong shards agree on the buffer's size."""
    return 1 if rows > _WANTED_PROGRAMS else min(_MAX_PARTS, _WANTED_PROGRAMS // (rows or 1))


def _locate(options: Options, width: int, rank: int, world: int) -> tuple[int, int, str | None]:
    """Returns the shard's first class, the vocabulary size, and what is wrong with them."""
    vocab_size, vocab_start = options.vocab_size, options.vocab_start
    if vocab_size is None:
        return rank * width, world * width, None
    if vocab_start is not None:
        if 0 <= vocab_start <= vocab_size - width:
            return vocab_start, vocab_size, None
        refusal = f"{width} classes from vocab_start={vocab_start} do not fit in"
        return 0, vocab_size, f"{refusal} vocab_size={vocab_size}"
    chunk = -(-vocab_size // world)
    start = min(rank * chunk, vocab_size)
    expected = min(chunk, vocab_size - start)
    if width == expected:
        return start, vocab_size, None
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
        f"{teacher_width} classes and the student's has {width}. They may differ only in padding "
        "past valid_vocab_size"
    )


def _gain_and_squash(scale: float, cap: float | None, temperature: float) -> tuple[float, float]:
    return (cap or scale) / temperature, scale / cap if cap else 0.0


def _maxima_block(k: int, live: int) -> int:
    """Its maxima are written and read, and k blocks are read again. This balances those bytes.

    It is 0 unless the maxima rule out most of the shard.
    """
    if not 0 < k <= LARGEST_K_FOR_KERNELS:
        return 0
    block = 32 if live < 512 * k else 64 if live < 2048 * k else 128
    return block if 2 * k * block <= live > 1024 else 0


def make_plan(
    options: Options,
    width: int,
    parts: int,
    rank: int = 0,
    world: int = 1,
    weight_size: int | None = None,
    has_temperature: bool = False,
    head: HeadFacts = HeadFacts(),  # noqa: B008
    teacher_width: int | None = None,
) -> Plan:
    """A rank that raised over its own shard would leave the others waiting in the all-reduce.

    So it gets a plan that reads nothing, and whose entry fails on every rank.
    """
    if world > MAX_WORLD_SIZE:
        raise ValueError(f"group may hold at most {MAX_WORLD_SIZE} ranks, got {world}")
    start, vocab_size, refusal = _locate(options, width, rank, world)
    classes = options.valid_vocab_size or vocab_size
    refusal, code = refusal or _size_refusal(vocab_size, classes, weight_size), REFUSED_SHARD
    if head.refusal:
        refusal, code = head.refusal, REFUSED_HEAD
    if not refusal and teacher_width is not None:
        refusal, code = _teacher_refusal(options, start, width, teacher_width), REFUSED_TEACHER
    if not refusal and (options.k or 0) > classes:
        refusal, code = f"k={options.k} exceeds the {classes} valid classes", REFUSED_SHARD
    if refusal:
        start, classes, vocab_size = 0, 0, code
    scale, cap, temperature = options.logit_scale, options.softcap, options.temperature
    (gain, squash), soft = _gain_and_squash(scale, cap, temperature), Soft()
    if options.beta is not None:
        teacher = options.teacher_logit_scale, options.teacher_softcap, temperature
        weights = options.soft_weight, options.hard_weight
        soft = Soft(gain, *_gain_and_squash(*teacher), options.beta, *weights)
        gain = (cap or scale) if options.cross_entropy else gain
        options = options._replace(reduction="none")  # the engine reduces a distillation
    smoothing = options.label_smoothing > 0
    agreed = Agreed(
        parts=parts,
        extra_sums=smoothing + 2 * options.entropy + 4 * options.argmax,
        classes=classes,
        ids=options.ids or 0,
        k=min(options.k or 0, MAX_VOCAB_SIZE),
        head_tokens=head.head_tokens % 2**24,
        ignored_tokens=head.ignored_tokens,
        chunk=head.chunk % 2**24,
        input_grad=head.input_grad,
        input_dtype=head.input_dtype,
        hidden_size=head.hidden_size,
        squash=squash,
        gain=ANY if has_temperature else gain,
        gain_per_token=gain if has_temperature else ANY,
        label_smoothing=options.label_smoothing,
        z_loss=options.z_loss,
        soft_gain=soft.gain,
        teacher_gain=soft.teacher_gain,
        teacher_squash=soft.teacher_squash,
        beta=soft.beta,
        soft_weight=soft.soft_weight,
        hard_weight=soft.hard_weight,
    )
    fields = make_fields(smoothing, options.entropy, options.argmax, options.beta is not None)
    live = max(0, min(width, classes - start))
    tail = fields.record.slots + world * parts * fields.slot.size
    tail_size = FINGERPRINT_SIZE + options.ids if options.ids else int(options.beta is not None)
    block = _maxima_block(options.k or 0, live)
    return Plan(
        options=options,
        fields=fields,
        rank=rank,
        world=world,
        classes=classes,
        start=start,
        width=width,
        live=live,
        parts=parts,
        gain=gain,
        squash=squash,
        soft=soft,
        block=block,
        blocks=block and -(-live // block),
        entry=tuple(map(float, (start, width, vocab_size, *agreed))),
        records=fields.header + world * fields.entry.size,
        tail=tail,
        record_size=tail + tail_size,
        refusal=refusal,
    )


def new_merged(like: Tensor, target: Tensor, options: Options) -> Merged:
    """Empty results, with the dtype of `like`."""
    shape: Any = target.shape or ((),)  # PyTorch parses separate sizes faster than a tuple of them
    reduces = options.reduction != "none"
    return Merged(
        like.new_empty(()) if reduces else like.new_empty(*shape),
        like.new_empty(*shape) if options.token_stats else None,
        like.new_empty(*shape) if options.entropy else None,
        target.new_empty(*shape) if options.argmax else None,
        like.new_empty(target.numel(), SAVED.size),
        like.new_empty(TOTALS.size) if reduces else None,
    )


def new_distilled(like: Tensor, target: Tensor, reduction: str, cross_entropy: bool) -> Merged:
    """The same for a distillation."""
    shape = target.shape if reduction == "none" else ()
    return Merged(
        value=like.new_empty(shape),
        logsumexp=None,
        entropy=None,
        argmax=None,
        saved=like.new_empty(target.numel(), PAIR_SAVED.size),
        totals=None if reduction == "none" else like.new_empty(PAIR_TOTALS.size),
        divergence=like.new_empty(shape),
        cross_entropy=like.new_empty(shape) if cross_entropy else None,
    )


def new_id_results(like: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each id's log-probability, and per row what the merge saved followed by each id's `v`."""
    count = ids.shape[-1]
    return like.new_empty(ids.shape), like.new_empty(ids.numel() // count, SAVED.size + count)


def new_top(like: Tensor, target: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The log-probabilities and the ids of the most probable classes."""
    return like.new_empty((*target.shape, k)), target.new_empty((*target.shape, k))


def row_strides(logits: Tensor) -> tuple[int, ...]:
    """Rows per outer index, and the outer, row and class strides."""
    if logits.dim() == 2:
        return (MAX_ROWS, 0, *logits.stride())
    return (logits.shape[1] or 1, *logits.stride())

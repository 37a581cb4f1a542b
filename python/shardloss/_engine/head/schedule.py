"""How one step of a head goes. `make_schedule` decides it all, from plain numbers."""

from enum import Enum
from typing import NamedTuple

from shardloss._contract.fields import SAMPLES
from shardloss._contract.plan import Plan

LONGEST = 16384  # tokens in a default chunk
_MULTIPLE = 64


class _Sizes(NamedTuple):
    elements: int  # of a chunk, so that narrow shards get long ones
    usual: int  # tokens; each chunk reads and writes the weight's whole gradient
    shortest: int  # tokens that are still worth a chunk
    block: int  # classes


_ON_GPU = _Sizes(1 << 27, 2048, 1024, 8192)
_ON_CPU = _Sizes(1 << 23, 1024, 256, 2048)


class Mode(Enum):
    """What the forward pass leaves for the backward pass."""

    RECOMPUTE = "nothing"
    SAVE_LOGITS = "the logits"
    ACCUMULATE = "gradients that lack their factor"
    NARROW = "the same, formed at once from all float32 logits' 16-bit gradient"


class Shape(NamedTuple):
    """What all ranks of the group have in common. Only this may shape a collective."""

    tokens: int
    selected: int  # the tokens that enter the products
    hidden: int
    classes: int  # of a full shard
    world: int
    on_cpu: bool
    itemsize: int  # of a factor
    chunk_size: int | None = None
    per_token: bool = False  # the results are not reduced
    grads_in_forward: bool = True  # the gradients are known in the forward pass, up to one factor
    sums_unscaled: bool = True  # without that factor, they have the same scale on all ranks
    data_parallel: bool = False  # each chunk's tokens are gathered from the ranks that own them
    widened: bool = False  # 16-bit factors give float32 logits
    sparse: bool = False  # only the logits at a support are formed


class Schedule(NamedTuple):
    mode: Mode
    chunks: list[slice]  # of the selected tokens; each has an all-reduce
    depth: int  # chunks in memory: while one's all-reduce travels, the next is computed
    sums_in_forward: bool  # the input's gradient over the ranks; otherwise in the backward pass
    # Of the valid classes. Every pass multiplies each chunk by each block, since a BLAS rounds by
    # shape, and logits that are recomputed must have the bits of the first ones.
    blocks: list[slice]
    tiles: tuple[list[slice], list[slice]]  # the rows and classes that are recomputed at once


def _cut(count: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, count)) for first in range(0, count or 1, size)]


def _chunk_length(shape: Shape, sizes: _Sizes, depth: int) -> tuple[int, bool]:
    """Return the chunk length, and whether keeping all logits takes less memory."""
    tokens, hidden, classes = shape.tokens, shape.hidden, shape.classes or 1
    if shape.chunk_size is not None:
        return shape.chunk_size, tokens <= shape.chunk_size and not shape.data_parallel
    length = min(max(sizes.elements // classes, sizes.usual), LONGEST)
    if shape.data_parallel:  # three chunks' hidden states are on a rank at a time
        length = min(length, max(sizes.elements // (hidden or 1), sizes.usual))
        length = min(length, max(tokens // 4, sizes.shortest))
        return length - length % _MULTIPLE, False
    # Summing in float32 costs the 16-bit logits of `hidden` tokens, and chunks copy their input.
    affordable = (tokens - hidden) * classes // ((classes + 2 * hidden) * depth)
    if affordable >= sizes.shortest:
        length = min(length, affordable)
    length -= length % _MULTIPLE
    return length, tokens <= depth * length or (affordable < sizes.shortest and shape.itemsize == 2)


def _block_width(shape: Shape, width: int, length: int, sizes: _Sizes) -> int:
    """Several blocks cost a copy of the input, and a float32 sum for its gradient."""
    like_a_chunk = max(length * width // (shape.selected or 1), 256)
    size = min(sizes.block, like_a_chunk, width - 3 * shape.hidden)
    return 1 << size.bit_length() - 1 if size >= 128 else width or 1


def make_schedule(shape: Shape, width: int, trains_weight: bool, trains: bool) -> Schedule:
    if shape.sparse and not shape.data_parallel:  # nothing is large enough to be cut
        chunks, classes = [slice(0, shape.selected)], [slice(0, width)]
        return Schedule(Mode.RECOMPUTE, chunks, 1, False, classes, (chunks, classes))
    sizes, depth = _ON_CPU if shape.on_cpu else _ON_GPU, min(shape.world, 2)
    length, is_short = _chunk_length(shape, sizes, depth)
    if shape.widened and shape.chunk_size is None:  # so that a chunk takes the same memory
        length = -(-length // (2 * _MULTIPLE)) * _MULTIPLE
    size, count = length, shape.selected
    if count > size and shape.chunk_size is None:  # equal chunks, so that the last is no sliver
        size = -(-count // (-(-count // size) * _MULTIPLE)) * _MULTIPLE
    chunks = _cut(count, size)

    if not shape.grads_in_forward:
        mode = Mode.RECOMPUTE
    elif is_short and len(chunks) == 1:
        mode = Mode.SAVE_LOGITS
    elif is_short and trains_weight:  # either avoids the weight's float32 sum
        mode = Mode.NARROW if shape.widened else Mode.SAVE_LOGITS
    else:
        mode = Mode.ACCUMULATE
    # Per-token results get blocks in every mode, so that their bits do not depend on the mode.
    has_blocks = shape.per_token or (mode is Mode.RECOMPUTE and trains)
    blocks = classes = [slice(0, width)]
    if has_blocks and not shape.data_parallel:
        blocks = _cut(width, _block_width(shape, width, length, sizes))
    # A second backward pass after another mode goes by chunks, as the forward pass did.
    by_blocks = mode is Mode.RECOMPUTE and not shape.data_parallel
    tiles = ([slice(0, count)], blocks) if by_blocks else (chunks, classes)
    sums_in_forward = shape.grads_in_forward and shape.sums_unscaled and not is_short
    return Schedule(mode, chunks, min(depth, len(chunks)), sums_in_forward, blocks, tiles)


def first_message_size(tokens: int, plan: Plan) -> int:
    """Return the floats in a head's first all-reduce.

    It ignores the shard and the targets, so that ranks which differ in those still meet.
    """
    options = plan.options
    longest = tokens if options.kind == "support" else options.head.chunk_size or LONGEST
    record_size = plan.record_size - plan.world * (plan.parts - 1) * plan.fields.slot.size
    return plan.records + max(min(tokens, longest), 1024) * record_size + 4 * SAMPLES

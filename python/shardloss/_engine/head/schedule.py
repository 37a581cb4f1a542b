"""How one step of a head goes. `make_schedule` decides it all, from plain numbers.

It starts from the pieces that need no more memory than the unfused loss. A GPU adds a fixed
allowance to their memory, and takes the largest pieces that fit.
"""

from enum import Enum
from typing import NamedTuple

from shardloss._contract.fields import SAMPLES
from shardloss._contract.options import SUPPORT_KINDS
from shardloss._contract.plan import Plan

_LONGEST = 16384  # tokens in a chunk without the allowance, which may double it
_MULTIPLE = 64


class _Sizes(NamedTuple):
    elements: int  # of a chunk, so that narrow shards get long ones
    usual: int  # tokens in a run, since each reads and writes the weight's whole gradient
    shortest: int  # tokens that are still worth a chunk
    block: int  # classes, without the allowance
    narrowest: int = 0  # classes that are still worth a product
    allowance: int = 0  # bytes


_ON_GPU = _Sizes(1 << 27, 2048, 1024, 8192, narrowest=2048, allowance=384 << 20)
_ON_CPU = _Sizes(1 << 23, 1024, 256, 2048)


class Mode(Enum):
    """What the forward pass leaves for the backward pass."""

    RECOMPUTE = "nothing"
    SAVE_LOGITS = "the logits"
    ACCUMULATE = "gradients that lack their factor"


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
    grads_in_forward: bool = True  # the gradients are known in the forward pass, up to a factor
    sums_unscaled: bool = True  # without that factor, they have the same scale on all ranks
    data_parallel: bool = False  # each chunk's tokens are gathered from the ranks that own them
    widened: bool = False  # 16-bit factors give float32 logits
    sparse: bool = False  # only the logits at a support are formed
    heads: int = 1  # 2 with a teacher

    @property
    def logit_bytes(self) -> int:
        return self.heads * (4 if self.widened else self.itemsize)

    @property
    def grad_bytes(self) -> int:
        """Return the bytes of a logit's gradient, or 0 if it overwrites the logit."""
        return self.itemsize * self.widened


class Schedule(NamedTuple):
    mode: Mode
    chunks: list[slice]  # of the selected tokens; each has an all-reduce
    depth: int  # chunks in memory: while one's all-reduce travels, the next is computed
    sums_in_forward: bool  # the input's gradient over the ranks; otherwise in the backward pass
    # Runs are whole chunks whose logits' gradient is multiplied at once.
    runs: list[slice]  # of a forward pass that accumulates
    recomputed_runs: list[slice]
    # Of the valid classes. Every pass multiplies each chunk by each block, since a BLAS rounds by
    # shape, and logits that are recomputed must have the bits of the first ones.
    blocks: list[slice]


def _cut(count: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, count)) for first in range(0, count or 1, size or 1)]


def _even(count: int, longest: int) -> int:
    """Return the length of equal parts, so that the last is no sliver."""
    longest = max(longest - longest % _MULTIPLE, _MULTIPLE)
    if count <= longest:
        return count
    return -(-count // (-(-count // longest) * _MULTIPLE)) * _MULTIPLE


def _frugal_length(shape: Shape, sizes: _Sizes) -> tuple[int, bool]:
    """Return the chunk length without an allowance, and whether the batch is short.

    A short batch's 16-bit logits take less memory than chunks and a float32 sum.
    """
    tokens, hidden, classes = shape.tokens, shape.hidden, shape.classes or 1
    if shape.chunk_size is not None:
        return shape.chunk_size, tokens <= shape.chunk_size and not shape.data_parallel
    length, is_short = min(max(sizes.elements // classes, sizes.usual), _LONGEST), False
    if shape.data_parallel:  # three chunks' hidden states are on a rank at a time
        length = min(length, max(sizes.elements // (hidden or 1), sizes.usual))
        length = min(length, _longest(shape, sizes))
        length -= length % _MULTIPLE
    else:
        # Summing in float32 costs the 16-bit logits of `hidden` tokens, and chunks copy the input.
        depth = min(shape.world, 2)
        affordable = (tokens - hidden) * classes // ((classes + 2 * hidden) * depth)
        length = min(length, affordable) if affordable >= sizes.shortest else length
        length -= length % _MULTIPLE
        is_short = tokens <= depth * length or (affordable < sizes.shortest and shape.itemsize == 2)
    return -(-length // (2 * _MULTIPLE)) * _MULTIPLE if shape.widened else length, is_short


def _longest(shape: Shape, sizes: _Sizes) -> int:
    """Return the longest default chunk. Tokens that travel need several, to hide behind others."""
    longest = 2 * _LONGEST
    return min(longest, max(shape.tokens // 4, sizes.shortest)) if shape.data_parallel else longest


def _depth(shape: Shape, length: int) -> int:
    """The first chunk's all-reduce is awaited at once, so two chunks cannot overlap."""
    return 2 if shape.world > 1 and shape.selected > 2 * length else 1


class _Budget:
    """The bytes that a step's logits and their gradient may take, and the pieces that fit them."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.sizes = shape, _ON_CPU if shape.on_cpu else _ON_GPU
        self.frugal, self.is_short = _frugal_length(shape, self.sizes)
        self.allowance = self.sizes.allowance if shape.chunk_size is None else 0
        # Per token.
        self.logits, self.grad = shape.classes * shape.logit_bytes, shape.classes * shape.grad_bytes
        self.states = shape.hidden * shape.itemsize
        self.weight = shape.classes * self.states
        self.weight_sum = shape.classes * shape.hidden * max(4 - shape.itemsize, 0)  # beyond that
        if shape.chunk_size is None:
            length = _even(shape.selected, self.frugal)
            self.for_chunks = length * self._in_flight(min(shape.world, 2)) + self.allowance
            self.for_runs = self.for_chunks + length * self.grad
        self.length = shape.chunk_size or self._chunk_length()

    def _in_flight(self, depth: int) -> int:
        return depth * self.logits + self.states * (5 if self.shape.data_parallel else depth)

    def _chunk_length(self) -> int:
        shape = self.shape
        for depth in (1, 2):
            affordable = self.for_chunks // (self._in_flight(depth) + self.grad or 1)
            longest = _longest(shape, self.sizes) if self.allowance else self.frugal
            length = _even(shape.selected, min(affordable, longest))
            if _depth(shape, length) == 1:
                break
        return length

    def chunk_bytes(self) -> int:
        return self.length * self._in_flight(_depth(self.shape, self.length))

    def run_length(self) -> int:
        """Return the tokens of a weight's product. A 16-bit gradient can wait for more chunks."""
        shape, length = self.shape, self.length
        if not (self.grad and length and self.allowance) or shape.data_parallel:
            return length
        affordable = (self.for_runs - self.chunk_bytes()) // (length * self.grad)
        return length * max(min(affordable, -(-self.sizes.usual // length)), 1)

    def at_once(self) -> Mode | None:
        """Return how the weight's gradient can be one product, which needs no float32 sum."""
        shape, tokens = self.shape, self.shape.selected
        if self.is_short and (not shape.widened or tokens <= self.length):
            return Mode.SAVE_LOGITS
        if shape.data_parallel or not self.allowance:
            return Mode.ACCUMULATE if self.is_short else None
        all_grads = tokens * shape.classes * shape.itemsize
        multiplying = all_grads + self.weight + 2 * tokens * self.states
        if self.is_short:
            peak = max(all_grads + self.for_chunks, multiplying)
        else:
            peak = self.weight + self.weight_sum + tokens * self.states + self.for_runs
        if max(tokens * (self.logits + self.grad), multiplying) <= peak:
            return Mode.SAVE_LOGITS
        fits = shape.widened and max(all_grads + self.chunk_bytes(), multiplying) <= peak
        return Mode.ACCUMULATE if fits or self.is_short else None

    def tile(self, width: int) -> tuple[int, int]:
        """Return the tokens and the classes whose gradient a recomputing pass multiplies at once.

        Runs of tokens cost a float32 sum for the weight's gradient. Blocks of classes cost one for
        the input's, and a copy of the input.
        """
        shape, tokens, narrowest = self.shape, self.shape.selected, self.sizes.narrowest
        like_a_chunk = max(self.frugal * width // (tokens or 1), 256)
        block = min(self.sizes.block, like_a_chunk, width - 3 * shape.hidden)
        block = 1 << block.bit_length() - 1 if block >= 128 else width
        if not narrowest or not tokens:
            return tokens, block if tokens else width
        input_sum = 2 * tokens * self.states
        budget = tokens * block * (shape.logit_bytes + shape.grad_bytes) + self.allowance
        budget += input_sum if block < width else 0
        column = tokens * shape.logit_bytes
        if shape.widened:
            column = tokens * shape.grad_bytes + min(self.length, tokens) * shape.logit_bytes
        if width * column <= budget:
            return tokens, width
        run = self.run_length()
        by_runs = self.weight_sum + run * self.grad + self.length * (self.logits + self.states)
        blocks = -(-width // max((budget - input_sum) // column - _MULTIPLE, narrowest))
        blocks = min(blocks, width // (narrowest + _MULTIPLE * blocks) or 1)
        block = -(-width // (blocks * _MULTIPLE)) * _MULTIPLE
        by_blocks = input_sum + block * column
        # Where both fit, the smaller sum is the faster. Blocks also take more launches.
        if by_runs <= max(budget, by_blocks) and (width <= 2 * tokens or by_blocks > budget):
            return run, width
        return tokens, block


def make_schedule(shape: Shape, width: int, trains_weight: bool, trains: bool) -> Schedule:
    everything, classes = [slice(0, shape.selected)], [slice(0, width)]
    if shape.sparse and not shape.data_parallel:  # nothing is large enough to be cut
        return Schedule(Mode.RECOMPUTE, everything, 1, False, everything, everything, classes)
    budget = _Budget(shape)
    chunks, at_once = _cut(shape.selected, budget.length), budget.at_once()

    mode, runs = Mode.ACCUMULATE, chunks
    if not shape.grads_in_forward:
        mode = Mode.RECOMPUTE
    elif trains_weight and at_once:
        mode, runs = at_once, everything
    elif trains_weight:
        runs = _cut(shape.selected, budget.run_length())
    elif at_once is Mode.SAVE_LOGITS and len(chunks) == 1 and not shape.per_token:
        mode = at_once

    # Per-token results get blocks in every mode, so that their bits do not depend on the mode.
    recomputed_runs, blocks = chunks, classes
    if (shape.per_token or (mode is Mode.RECOMPUTE and trains)) and not shape.data_parallel:
        run, block = budget.tile(width)
        recomputed_runs, blocks = _cut(shape.selected, run), _cut(width, block)
    sums_in_forward = shape.grads_in_forward and shape.sums_unscaled and not at_once
    depth = _depth(shape, budget.length)
    return Schedule(mode, chunks, depth, sums_in_forward, runs, recomputed_runs, blocks)


def first_message_size(tokens: int, plan: Plan) -> int:
    """Return the floats in a head's first all-reduce.

    It ignores the shard and the targets, so that ranks which differ in those still meet.
    """
    options = plan.options
    longest = tokens if options.kind in SUPPORT_KINDS else options.head.chunk_size or 2 * _LONGEST
    record_size = plan.record_size - plan.world * (plan.parts - 1) * plan.fields.slot.size
    return plan.records + max(min(tokens, longest), 1024) * record_size + 4 * SAMPLES

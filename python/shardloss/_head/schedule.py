"""How one step of a head is cut. `make_schedule` decides it all, from plain numbers.

A chunk of tokens has one all-reduce. A run of chunks has one matmul for the weight's gradient, so
its logits' gradient must exist at once, and that is what takes the memory. The rule:

1. A run is as short as still multiplies at full speed.
2. The runs add up in the gradient's own dtype. In 16 bits each of them rounds it, so there are at
   most six and a half, which keeps the error within twice PyTorch's.
3. If a float32 sum beside short runs takes less memory than such long runs, that is taken.
4. Results per token are differentiated in blocks of classes instead, if no runs fit their memory.
"""

from operator import attrgetter
from typing import NamedTuple

from shardloss._buffer.plan import LONGEST_CHUNK

_MOST_ROUNDED_RUNS = 6.5
_SHORTEST_ROUNDED_RUN = 256  # tokens, below which a run would only move the weight's gradient
_MULTIPLE = 128  # tokens or classes in a matmul's tile


class _FastSizes(NamedTuple):
    """What multiplies at full speed: so many bytes of logits, and at least so many tokens."""

    run_bytes: int
    run: int
    float32_run: int  # its sum is twice as large to read and to write
    chunk_bytes: int  # of logits that their gradient overwrites. Others get twice as many
    chunk: int
    block: int  # classes


_ON_GPU = _FastSizes(256 << 20, 1024, 2048, 128 << 20, 512, 2048)
_ON_CPU = _FastSizes(32 << 20, 256, 1024, 32 << 20, 256, 256)


class Workload(NamedTuple):
    """What all ranks of the group have in common. Only this may shape a collective."""

    tokens: int  # under `data_parallel`, as if all ranks had as many as the one with the most
    selected: int  # the tokens that enter the matmuls
    hidden: int
    classes: int  # of a full shard
    world: int
    on_cpu: bool
    itemsize: int  # of a matmul's operands, and so of the logits' gradient
    chunk_size: int | None = None
    per_token: bool = False  # the results are not reduced
    data_parallel: bool = False  # each run is one chunk, whose tokens are gathered from the ranks
    widened: bool = False  # 16-bit operands give float32 logits
    sparse: bool = False  # only the logits at a support are formed
    heads: int = 1  # 2 with a teacher

    @property
    def sizes(self) -> _FastSizes:
        return _ON_CPU if self.on_cpu else _ON_GPU

    @property
    def weight_bytes(self) -> int:
        return self.classes * self.hidden * self.itemsize

    @property
    def logits_bytes(self) -> int:
        """Return the bytes of a token's logits that the gradient does not overwrite."""
        return self.classes * (4 * self.heads if self.widened else self.itemsize * (self.heads - 1))

    @property
    def token_bytes(self) -> int:
        """Return what a token of a run takes: its logits' gradient, and copies of its input."""
        # Three chunks' inputs or their gradients are under way, in two forms.
        if self.data_parallel:
            return (self.classes + 5 * self.hidden) * self.itemsize + self.logits_bytes or 1
        return (self.classes + self.hidden) * self.itemsize or 1


class _Runs(NamedTuple):
    length: int  # tokens
    bytes: int  # beside the gradients
    float32_sum: bool = False


class Schedule(NamedTuple):
    runs: list[list[slice]]  # each run's chunks of the selected tokens
    # Of the valid classes. Every pass multiplies each chunk by each block, since a BLAS rounds by
    # shape, and logits that are recomputed must have the bits of the first ones.
    blocks: list[slice]
    tile_classes: list[slice]  # a tile is a run's gradient for these: a block, or all classes
    float32_sum: bool = False  # of the weight's gradient

    @property
    def chunks(self) -> list[slice]:
        return [chunk for run in self.runs for chunk in run]

    @property
    def longest_chunk(self) -> int:
        return max(chunk.stop - chunk.start for chunk in self.chunks)


def _cut(start: int, stop: int, size: int) -> list[slice]:
    firsts = range(start, stop, size or 1) or [start]
    return [slice(first, min(first + size, stop)) for first in firsts]


def _rounded_up(size: float) -> int:
    return -int(-size // _MULTIPLE) * _MULTIPLE


def _even(count: int, longest: int) -> int:
    """Return the length of equal parts, so that the last is no sliver."""
    if count <= longest:
        return count
    parts = -(-count // max(longest - longest % _MULTIPLE, _MULTIPLE))
    return _rounded_up(count / parts)


def _fast_run(work: Workload, tokens: int) -> int:
    """Return the default run's tokens. It may pass its limits by a few percent of the peak."""
    sizes = work.sizes
    gradients = (tokens + work.classes) * work.hidden * work.itemsize
    affordable = sizes.run_bytes + (sizes.run_bytes + gradients) // 32
    longest = max(affordable // work.token_bytes, sizes.run)
    if work.data_parallel:  # tokens that travel need several chunks, to hide behind each other
        longest = min(longest, max(tokens // 4, sizes.run), LONGEST_CHUNK)
    elif not work.logits_bytes:  # with its copy of the input, it must not pass the unfused loss
        logits = tokens * work.classes * work.itemsize
        affordable = logits + (logits + gradients) // 22
        longest = min(longest, max(affordable // work.token_bytes, _SHORTEST_ROUNDED_RUN))
    return _even(tokens, longest)


def _runs(work: Workload, tokens: int, length: int) -> _Runs:
    """Return runs of this length, or those that 16 bits need in their place."""
    length = min(length, tokens)
    rounded = min(max(_rounded_up(tokens / _MOST_ROUNDED_RUNS), _SHORTEST_ROUNDED_RUN), tokens)
    if work.itemsize > 2 or length >= rounded:
        return _Runs(length, length * work.token_bytes)
    # Half of a float32 sum lies in the gradient's own memory.
    if work.chunk_size is None:
        fewest = work.sizes.run if work.data_parallel else work.sizes.float32_run
        fitting = (work.sizes.run_bytes - work.weight_bytes) // work.token_bytes
        length = _even(tokens, max(min(fitting, length), fewest))
    in_float32 = _Runs(length, length * work.token_bytes + work.weight_bytes, float32_sum=True)
    return min(_Runs(rounded, rounded * work.token_bytes), in_float32, key=attrgetter("bytes"))


def _longest_chunk(work: Workload, trains_weight: bool) -> int:
    """Ranks may differ in what they train, so several ranks take a frozen head's chunks."""
    if trains_weight and work.world == 1 and not (work.logits_bytes or work.per_token):
        return LONGEST_CHUNK
    copied = work.hidden if work.selected < work.tokens else 0
    token_bytes = (work.classes + copied) * work.itemsize + work.logits_bytes
    affordable = work.sizes.chunk_bytes * (2 if work.logits_bytes else 1) // (token_bytes or 1)
    return min(max(affordable, work.sizes.chunk), LONGEST_CHUNK)


def _for_own_tokens(work: Workload) -> _Runs:
    """The collectives pad every rank's piece, so uneven batches take as many runs as full ones."""
    runs = _runs(work, work.tokens, work.chunk_size or _fast_run(work, work.tokens))
    share = work.selected / (work.tokens or 1)
    return runs._replace(length=min(_rounded_up(runs.length * share), runs.length))


def _for_replicated_tokens(work: Workload, chunk: int, width: int) -> tuple[_Runs, int]:
    """Return the runs, and the classes in a block."""
    count = work.selected
    logits = min(chunk, work.selected) * work.logits_bytes
    runs = _runs(work, count, work.chunk_size or _fast_run(work, count))
    # The logits that the gradient does not overwrite are gone before a single run's matmul.
    single = _Runs(count, count * work.token_bytes - min(logits, work.weight_bytes))
    # Blocks take the runs' memory, a copy of the input, and a float32 sum of its gradient.
    for_runs = runs.bytes if work.chunk_size else max(runs.bytes, work.sizes.run_bytes)
    room = for_runs + 2 * count * work.hidden * work.itemsize
    longest = min(single, runs, key=attrgetter("bytes"))
    if not work.per_token:
        return longest, width
    for candidate in (longest, _runs(work, count, _even(count, chunk))):
        if candidate.bytes + logits <= room:
            return candidate, width
    column_bytes = count * work.itemsize + logits // work.classes
    blocks = min(-(-width * column_bytes // for_runs), width // (work.sizes.block + _MULTIPLE))
    return longest, _rounded_up(width / blocks) if blocks > 1 else width


def make_schedule(work: Workload, width: int, trains_weight: bool, is_sum: bool) -> Schedule:
    """Return the schedule for a shard with `width` valid classes.

    `is_sum` says that the forward pass may form the weight's gradient, for which it needs runs.
    """
    count = work.selected
    all_classes = [slice(0, width)]
    if work.data_parallel:
        length, _, float32_sum = _for_own_tokens(work)
        block = width
        chunk = length
    elif work.sparse:  # nothing is large enough to be cut
        return Schedule([[slice(0, count)]], all_classes, all_classes)
    else:
        chunk = work.chunk_size or _longest_chunk(work, trains_weight)
        (length, _, float32_sum), block = _for_replicated_tokens(work, chunk, width)
        chunk = work.chunk_size or _even(length, chunk)
    spans = _cut(0, count, length)
    if work.itemsize == 2 and len(spans) > _MOST_ROUNDED_RUNS and not float32_sum:
        # The half run goes first, where the sum that it rounds is still small.
        spans = [slice(count - span.stop, count - span.start) for span in reversed(spans)]
    runs = [_cut(span.start, span.stop, chunk) for span in spans]
    blocks = _cut(0, width, block)

    # Results per token get the same chunks and blocks whatever is trained, and so the same bits.
    chunks = [chunk for run in runs for chunk in run]
    if not trains_weight:
        return Schedule([[chunk] for chunk in chunks], blocks, all_classes)
    if len(blocks) > 1 and not is_sum:
        return Schedule([chunks], blocks, blocks)
    return Schedule(runs, blocks, all_classes, len(runs) > 1 and (float32_sum or work.sparse))

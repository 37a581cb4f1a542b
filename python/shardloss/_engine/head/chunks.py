"""How a head's logits are cut: by tokens in the forward pass, by classes when recomputed."""

from typing import NamedTuple

import torch

from shardloss._engine.call import Call

LONGEST = 16384
_MULTIPLE = 64


class _Sizes(NamedTuple):
    elements: int  # of a chunk, so that narrow shards get long ones
    usual: int  # tokens; each chunk reads and writes the weight's whole gradient
    shortest: int  # tokens that are still worth a chunk
    block: int  # classes


_ON_GPU = _Sizes(1 << 27, 2048, 1024, 8192)
_ON_CPU = _Sizes(1 << 23, 1024, 256, 2048)


class Chunking(NamedTuple):
    """It follows from sizes that all ranks share, so that their collectives match."""

    length: int
    depth: int  # chunks in memory: while one's all-reduce travels, the next is computed
    short: bool  # all logits together take less memory than chunks and a float32 sum
    given: bool
    block: int

    def cuts(self, count: int) -> list[slice]:
        size = self.length
        if count > size and not self.given:  # equal chunks, so that the last is no sliver
            size = -(-count // (-(-count // size) * _MULTIPLE)) * _MULTIPLE
        return [slice(first, min(first + size, count)) for first in range(0, count or 1, size)]

    def blocks(self, count: int, live: int, hidden: int) -> list[slice]:
        """Several blocks cost a copy of the input, and a float32 sum for its gradient."""
        size = min(self.block, max(self.length * live // (count or 1), 256), live - 3 * hidden)
        size = 1 << size.bit_length() - 1 if size >= 128 else live or 1
        return [slice(first, min(first + size, live)) for first in range(0, live or 1, size)]


def choose(call: Call, hidden: int, width: int, dtype: torch.dtype) -> Chunking:
    options, tokens = call.options, call.tokens.target.numel()
    sizes = _ON_CPU if call.tokens.target.is_cpu else _ON_GPU
    world = 1 if call.group is None else call.group.size()
    depth = min(world, 2)
    if options.chunk_size is not None:
        return Chunking(options.chunk_size, depth, tokens <= options.chunk_size, True, sizes.block)
    classes = -(-options.vocab_size // world) if options.vocab_size else width or 1
    length = min(max(sizes.elements // classes, sizes.usual), LONGEST)
    # Summing in float32 costs the 16-bit logits of `hidden` tokens, and chunks copy their input.
    room = (tokens - hidden) * classes // ((classes + 2 * hidden) * depth)
    cramped = room < sizes.shortest
    length = (length if cramped else min(length, room)) // _MULTIPLE * _MULTIPLE
    short = tokens <= depth * length or (cramped and dtype.itemsize == 2)
    return Chunking(length, depth, short, False, sizes.block)

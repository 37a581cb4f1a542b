"""The passes of the fused output head: logits exist one chunk of tokens at a time."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss import _backends, _passes
from shardloss._options import Options
from shardloss._plan import Merged, Tokens, Upstream
from shardloss._products import multiply_into
from shardloss._sharding import Sharding, plan_for

# Each chunk reads and writes the whole float32 weight gradient, so short ones are memory-bound.
# The limit ignores the shard's width: every rank must cut the same chunks.
_GPU_CHUNK = 2048
_CPU_CHUNK = 1024
_ROW_ALIGNMENT = 64  # elements; tensor cores want aligned leading dimensions

# float16 gradients formed before the loss scale is known are raised to the top of their range.
_FLOAT16_TOP = 2.0**15
_MOST_HEADROOM = 32.0


class Head(NamedTuple):
    input: Tensor  # [tokens, hidden]
    weight: Tensor  # [width, hidden]
    bias: Tensor | None  # [width]


class Gradients(NamedTuple):
    input: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


class Settings(NamedTuple):
    dtype: torch.dtype  # of the logits
    chunk_size: int  # 0: chosen here
    reduce_input_grad: bool
    needs_input: bool
    needs_weight: bool
    needs_bias: bool


def _z_loss_bound(options: Options) -> float:
    """The most that z-loss can add to the gradient of a float16 logit."""
    largest_logit = options.softcap or torch.finfo(torch.float16).max * options.logit_scale
    return 2 * options.z_loss * (largest_logit + 24 * math.log(2))


def forms_gradients_early(options: Options, settings: Settings) -> bool:
    """Whether the forward pass forms the gradients, which saves recomputing the logits."""
    if settings.dtype == torch.float16 and _z_loss_bound(options) > _MOST_HEADROOM:
        return False
    return options.reduces and (
        settings.needs_input or settings.needs_weight or settings.needs_bias
    )


def new_gradients(head: Head, settings: Settings, early: bool) -> Gradients:
    wide = torch.promote_types(settings.dtype, torch.float32)
    input_dtype = wide if early and settings.dtype == torch.float16 else head.input.dtype
    return Gradients(
        head.input.new_empty(head.input.shape, dtype=input_dtype) if settings.needs_input else None,
        head.weight.new_empty(head.weight.shape, dtype=wide) if settings.needs_weight else None,
        head.weight.new_empty(head.weight.shape[0], dtype=wide) if settings.needs_bias else None,
    )


def cut(count: int, size: int, on_cpu: bool) -> list[slice]:
    """The chunks of `count` tokens. A `size` of 0 is chosen here."""
    if not size:
        # Equal chunks, so that the last is no sliver.
        chunks = max(1, -(-count // (_CPU_CHUNK if on_cpu else _GPU_CHUNK)))
        size = max(1, -(-count // (chunks * 128))) * 128
    return [slice(first, min(first + size, count)) for first in range(0, max(count, 1), size)]


class _Chunk(NamedTuple):
    rows: slice
    tokens: Tokens
    input: Tensor
    logits: Tensor  # [1, rows, width]


class _Sweep:
    """The reused buffers of one pass over the chunks, and the three products."""

    def __init__(
        self,
        head: Head,
        tokens: Tokens,
        options: Options,
        sharding: Sharding,
        settings: Settings,
        overlap: bool,
    ) -> None:
        self.input, self.tokens, self.options, self.sharding = head.input, tokens, options, sharding
        self.weight = head.weight.to(settings.dtype)
        self.bias = None if head.bias is None else head.bias.to(settings.dtype)
        self.input_group = sharding.group if settings.reduce_input_grad else None
        self.ignored = (tokens.target == options.ignore_index).unsqueeze(1)
        self.backend = _backends.choose(self.weight)
        self.cuts = cut(head.input.shape[0], settings.chunk_size, head.input.is_cpu)
        self.depth = min(len(self.cuts), 2 if overlap else 1)
        self.width, hidden = head.weight.shape
        size, padded = self.cuts[0].stop, self.width + -self.width % _ROW_ALIGNMENT
        self.inputs = self.weight.new_empty((self.depth, size, hidden))
        self.logits = self.weight.new_empty((self.depth, 1, size, padded))

    def project(self, index: int) -> _Chunk:
        rows = self.cuts[index]
        target, weight, temperature = self.tokens
        tokens = Tokens(target[rows], weight, None if temperature is None else temperature[rows])
        size, turn = rows.stop - rows.start, index % self.depth
        input = self.inputs[turn, :size].copy_(self.input[rows]).masked_fill_(self.ignored[rows], 0)
        logits = self.logits[turn, :, :size, : self.width]
        if self.bias is None:
            torch.mm(input, self.weight.t(), out=logits[0])
        else:
            torch.addmm(self.bias, input, self.weight.t(), out=logits[0])
        return _Chunk(rows, tokens, input, logits)

    def backpropagate(
        self, chunk: _Chunk, saved: Tensor, upstream: Upstream, gradients: Gradients
    ) -> None:
        plan = plan_for(self.options, self.sharding, chunk.tokens, self.width)
        # Ignored tokens enter as zeros, so without a bias their logits are their gradient already.
        self.backend.gradient(
            chunk.logits, chunk.logits, chunk.tokens, plan, saved, upstream, self.bias is not None
        )
        grad, work, accumulate = chunk.logits[0], None, chunk.rows.start > 0
        if gradients.input is not None:
            multiply_into(gradients.input[chunk.rows], grad, self.weight, accumulate=False)
            if self.input_group is not None and chunk.rows is self.cuts[-1]:
                work = dist.all_reduce(gradients.input, group=self.input_group, async_op=True)
        if gradients.weight is not None:
            multiply_into(gradients.weight, grad.t(), chunk.input, accumulate)
        if gradients.bias is not None:
            ones = grad.new_ones((grad.shape[0], 1))
            multiply_into(gradients.bias.unsqueeze(1), grad.t(), ones, accumulate)
        if work is not None:
            work.wait()


def _early_scale(head: Head, tokens: Tokens, options: Options, settings: Settings) -> Tensor:
    """The stand-in for an upstream gradient that is not known yet."""
    one = head.input.new_ones((), dtype=torch.promote_types(settings.dtype, torch.float32))
    if settings.dtype != torch.float16:
        return one
    heaviest = one
    if tokens.weight is not None and tokens.weight.numel():
        heaviest = tokens.weight.abs().max().clamp(min=1e-12)
    bound = (heaviest + _z_loss_bound(options)) * options.logit_scale
    return (_FLOAT16_TOP / bound).log2().floor().exp2()


def _joined(parts: list[Merged], options: Options, sharding: Sharding) -> Merged:
    def join(field: str) -> Any:
        tensors = [getattr(part, field) for part in parts]
        return None if tensors[0] is None else torch.cat(tensors)

    if not options.reduces:
        return Merged._make([*map(join, Merged._fields[:-1]), None])
    totals = join("totals").view(len(parts), -1).sum(0)
    value = _passes.global_mean(totals, sharding) if options.output == "mean" else totals[0].clone()
    return Merged(value, None, None, None, join("saved"), totals)


def forward(
    head: Head, tokens: Tokens, options: Options, sharding: Sharding, settings: Settings
) -> tuple[Merged, Gradients, Tensor | None]:
    """Returns the results, and any early gradients with the factor that makes them true."""
    group = sharding.group
    sweep = _Sweep(
        head, tokens, options, sharding, settings, group is not None and group.size() > 1
    )
    early = forms_gradients_early(options, settings)
    gradients = new_gradients(head, settings, early) if early else Gradients()
    scale = _early_scale(head, tokens, options, settings) if early else None
    parts: list[Merged] = []
    in_flight: list[tuple[_Chunk, Tensor, Any]] = []

    def finish() -> None:
        chunk, buffer, work = in_flight.pop(0)
        if work is not None:
            work.wait()
        plan = plan_for(options, sharding, chunk.tokens, sweep.width)
        merged = _passes.checked_merge(
            sweep.backend, buffer, chunk.tokens, plan, sharding, chunk.rows.start
        )
        parts.append(merged)
        if early:
            sweep.backpropagate(chunk, merged.saved, Upstream(scale), gradients)

    try:
        # A chunk's all-reduce travels while the next chunk's logits are computed.
        for index in range(len(sweep.cuts)):
            chunk = sweep.project(index)
            plan = plan_for(options, sharding, chunk.tokens, sweep.width)
            buffer = sweep.backend.statistics(chunk.logits, chunk.tokens, plan)
            work = None if group is None else dist.all_reduce(buffer, group=group, async_op=True)
            in_flight.append((chunk, buffer, work))
            if len(in_flight) == sweep.depth:
                finish()
        while in_flight:
            finish()
    finally:
        # All ranks raise at the same chunk, so what is in flight completes.
        for _, _, work in in_flight:
            if work is not None:
                work.wait()

    merged = _joined(parts, options, sharding)
    if scale is None:
        return merged, gradients, None
    factor = 1 / scale
    if options.output == "mean" and merged.totals is not None:
        # With no counted token the gradients are zeros, and must stay so.
        factor = torch.where(merged.totals[1] == 0, 0, factor / merged.totals[1])
    return merged, gradients, factor


def backward(
    head: Head,
    tokens: Tokens,
    options: Options,
    sharding: Sharding,
    settings: Settings,
    saved: Tensor,
    upstream: Upstream,
) -> Gradients:
    """Recomputes the logits. The weight and bias gradients are left in their accumulators."""
    sweep = _Sweep(head, tokens, options, sharding, settings, overlap=False)
    gradients = new_gradients(head, settings, early=False)
    for index, rows in enumerate(sweep.cuts):
        grads = (grad[rows] if grad is not None and grad.dim() else grad for grad in upstream[:3])
        part = Upstream._make([*grads, upstream.totals])
        sweep.backpropagate(sweep.project(index), saved[rows], part, gradients)
    return gradients

"""One step of a head, from top to bottom: the forward pass, and three ways to finish it.

The forward pass goes by chunks of tokens. A sum's gradients are known up to one factor, so it can
form them while it has each chunk's logits. Otherwise the backward pass recomputes those. Each
row's log-sum-exp is known by then, so that pass can go by blocks of classes, and one product
finishes each block of the weight's gradient.
"""

from collections import deque
from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._contract.tensors import Outputs, Upstream
from shardloss._engine.call import Call, profiled
from shardloss._engine.head import agreement
from shardloss._engine.head.gradients import Gradients, GradientSums
from shardloss._engine.head.objectives import Objective
from shardloss._engine.head.schedule import Mode
from shardloss._engine.head.setup import Setup


class _Chunk(NamedTuple):
    rows: slice
    call: Call
    input: Tensor
    logits: list[Tensor]
    buffer: Tensor
    kept: Any
    message: Tensor  # starts with the buffer
    work: Any


def _start(step: Setup, objective: Objective, rows: slice, logits: list[Tensor]) -> _Chunk:
    """A chunk's logits and their statistics, which it sends to the other ranks."""
    accumulates = step.schedule.mode is Mode.ACCUMULATE
    inputs = step.inputs(rows, for_weight_grad=accumulates and step.multiplies_input())
    call = step.exchange.call_for(step.call, rows)
    logits = step.project(call, logits, inputs, rows, step.classes)
    call = call._replace(teacher=logits[1]) if step.teacher else call
    buffer, kept = step.kind.statistics(call, step.kernels(call, step.classes), logits[0])
    message, work = buffer, None
    if call.world() > 1:
        if rows.start == 0:
            message = agreement.first_message(step, call, inputs, buffer, objective.name)
        work = dist.all_reduce(message, group=call.group, async_op=True)
    return _Chunk(rows, call, inputs[0], logits, message[: len(buffer)], kept, message, work)


def _summed_chunks(
    step: Setup, objective: Objective, workspace: list[Tensor]
) -> Generator[_Chunk, None, None]:
    """Each chunk once its all-reduce has arrived, while the next one's is under way."""
    chunks, depth, in_flight = step.schedule.chunks, step.schedule.depth, deque[_Chunk]()
    try:
        for index, rows in enumerate(chunks):
            keeps_all = step.schedule.mode is Mode.SAVE_LOGITS
            first = rows.start if keeps_all else index % depth * chunks[0].stop
            logits = [each[first : first + rows.stop - rows.start] for each in workspace]
            in_flight.append(_start(step, objective, rows, logits))
            # Ranks that disagree may have no second chunk in common, so the verdict precedes it.
            while len(in_flight) > (depth - 1 if 0 < index < len(chunks) - 1 else 0):
                yield _arrived(in_flight.popleft())
    finally:
        for chunk in in_flight:  # all ranks raise at the same chunk, so these complete
            _arrived(chunk)


def _arrived(chunk: _Chunk) -> _Chunk:
    if chunk.work is not None:
        chunk.work.wait()
    return chunk


def _merge(step: Setup, chunk: _Chunk) -> Outputs:
    call, kernels = chunk.call, step.kernels(chunk.call, step.classes)
    outputs = step.kind.merge(call, kernels, chunk.logits[0], chunk.buffer, chunk.kept)
    if len(chunk.message) > len(chunk.buffer):
        kernels.compare_inputs(chunk.message)
        step.kind.check(call, kernels, chunk.message)
    return outputs._replace(results=step.exchange.own_results(outputs.results, chunk.rows))


def _unscaled_grad(step: Setup, objective: Objective, chunk: _Chunk, saved: Tensor) -> Tensor:
    upstream = step.exchange.shared(objective.unscaled_upstream(step), chunk.rows)
    return step.differentiate(chunk.call, chunk.logits, step.classes, saved, upstream)


def _at_once(step: Setup, grad: Tensor, unscaled: bool) -> GradientSums:
    """From all rows' gradient, in an order that needs no more memory than the unfused loss."""
    sums, input = GradientSums(step, 1, 1, unscaled), step.student.input
    if step.multiplies_input():
        input = step.exchange.inputs(input, step.rows, step.request.dtype, masked=True)
    sums.parameters.add(grad, input, step.rows, step.classes)
    del input
    sums.add_to_input(step, grad, step.rows, step.classes)
    return sums


def _joined(step: Setup, parts: list[Outputs]) -> Outputs:
    def cat(tensors: Any) -> Tensor:
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    results, saved, totals = zip(*parts, strict=True)
    outputs = parts[0]._replace(saved=cat(saved))
    if outputs.totals is None:
        fields = zip(*results, strict=True)
        spread = [None if each[0] is None else step.exchange.spread(cat(each)) for each in fields]
        return outputs._replace(results=step.kind.Results(*spread))
    if len(parts) == 1 and not step.call.batch_groups:
        return outputs
    return step.kind.reduced(step.call, outputs, torch.stack(totals).sum(0))


@profiled("head_forward", lambda step, _: step.shard_kernels)
def forward(step: Setup, objective: Objective) -> tuple[Outputs, "Pending"]:
    mode, chunks, depth, *_ = step.schedule
    rows = step.rows.stop if mode is Mode.SAVE_LOGITS else depth * chunks[0].stop
    workspace, parts, sums = step.new_logits(rows, step.classes.stop), [], None
    if mode is Mode.NARROW:
        narrowed = step.student.new_logits(step.rows.stop, step.classes.stop, step.request.dtype)
    with closing(_summed_chunks(step, objective, workspace)) as arriving:
        for chunk in arriving:
            parts.append(part := _merge(step, chunk))
            objective.of_chunk(step, part.results, chunk.rows)
            if mode is Mode.ACCUMULATE:
                sums = sums or GradientSums(step, len(chunks), 1, unscaled=True)
                grad = _unscaled_grad(step, objective, chunk, part.saved)
                sums.add(step, step.operand(grad), chunk.input, chunk.rows, step.classes)
            elif mode is Mode.NARROW:
                narrowed[chunk.rows] = _unscaled_grad(step, objective, chunk, part.saved)
    outputs = _joined(step, parts)
    if mode is Mode.NARROW:
        del workspace, chunk
        return outputs, UnscaledGrads(_at_once(step, narrowed, unscaled=True))
    if sums is not None:
        return outputs, UnscaledGrads(sums)
    return outputs, SavedLogits(workspace) if mode is Mode.SAVE_LOGITS else Recompute()


class UnscaledGrads:
    def __init__(self, sums: GradientSums) -> None:
        self.sums = sums
        if sums.input is not None:
            sums.input.wait()

    def finish(
        self, step: Setup, objective: Objective, saved: Tensor, upstream: Upstream
    ) -> Gradients:
        factor = objective.factor(upstream, step.precision.is_float16)
        self.sums.scale_input(step, factor)
        if (common := step.exchange.common_factor(factor)) is not None:
            return self.sums.finish(step, common)
        # The parameters' gradients mix tokens that turn out to have different factors.
        input, step.request = self.sums.input_grad(), step.request._replace(needs_input=False)
        del self.sums
        return Recompute().finish(step, objective, saved, upstream)._replace(input=input)


class SavedLogits:
    def __init__(self, logits: list[Tensor]) -> None:
        self.logits = logits

    def sums(self, step: Setup, saved: Tensor, upstream: Upstream, unscaled: bool) -> GradientSums:
        call = step.exchange.call_for(step.call, step.rows)
        upstream = step.upstream_for(upstream, step.rows)
        grad = step.operand(step.differentiate(call, self.logits, step.classes, saved, upstream))
        self.logits.clear()  # of a teacher's, or of float32 ones
        return _at_once(step, grad, unscaled)

    def finish(
        self, step: Setup, objective: Objective, saved: Tensor, upstream: Upstream
    ) -> Gradients:
        sums = self.sums(step, saved, objective.of_results(upstream), unscaled=False)
        return sums.finish(step)


class Recompute:
    def finish(
        self, step: Setup, objective: Objective, saved: Tensor, upstream: Upstream
    ) -> Gradients:
        chunks, blocks = step.schedule.tiles
        workspace = step.new_logits(chunks[0].stop, blocks[0].stop)
        if len(chunks) == len(blocks) == 1 and step.exchange.holds_all:
            workspace = step.project(
                step.call, workspace, step.inputs(step.rows, False), step.rows, step.classes
            )
            return SavedLogits(workspace).finish(step, objective, saved, upstream)
        upstream = objective.of_results(upstream)
        sums = GradientSums(step, len(chunks), len(blocks), unscaled=False)
        for rows in chunks:
            call = step.exchange.call_for(step.call, rows)
            of_rows = step.upstream_for(upstream, rows)
            inputs = step.inputs(rows, for_weight_grad=step.multiplies_input())
            for classes in blocks:
                width = classes.stop - classes.start
                logits = [each[: len(inputs[0]), :width] for each in workspace]
                logits = step.project(call, logits, inputs, rows, classes)
                grad = step.differentiate(call, logits, classes, saved[rows], of_rows)
                sums.add(step, step.operand(grad), inputs[0], rows, classes)
        return sums.finish(step)


Pending = UnscaledGrads | SavedLogits | Recompute


@profiled("head_backward", lambda step, *_: step.shard_kernels)
def backward(
    step: Setup, pending: Pending, objective: Objective, saved: Tensor, upstream: Upstream
) -> Gradients:
    return pending.finish(step, objective, saved, upstream)

"""A head's two passes.

The forward pass goes by chunks of tokens. If the gradients are known up to a factor, it forms them
while it has each chunk's logits, and the backward pass scales them. That is so for a sum, and for
each token of a frozen head. Otherwise it leaves nothing, and the backward pass recomputes them.
"""

import zlib
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from shardloss._buffer.fields import OF_LOSSES
from shardloss._buffer.tensors import Outputs, Results, Upstream
from shardloss._checks.facts import ANY
from shardloss._head import fp8
from shardloss._head.gradients import Gradients
from shardloss._head.products import ALIGNMENT, Chunk, GradTile, Head, SparseMatrix, UpstreamOf
from shardloss._head.step import Step
from shardloss._loss import passes
from shardloss._loss.call import Call


def _new_logits(step: Step, width: int, first_head: int = 0) -> list[Tensor]:
    """Return room for one chunk's logits of each head. A support needs none."""
    rows = step.schedule.longest_chunk
    heads = step.projections[first_head:] if step.call.support is None else []
    return [head.new_logits(rows, width, step.logits_dtype(head.dtype)) for head in heads]


def _project(
    step: Step, rows: slice, call: Call, inputs: list[Tensor], rooms: list[Tensor], classes: slice
) -> Chunk:
    """Form a chunk's logits for these classes, always in the schedule's blocks."""
    if call.support is not None:
        kernels = step.kernels(call, classes)
        pattern = kernels.pattern_of(call.support, call.targets, call.ids)
        values = step.projections[0].project_sparse(kernels, pattern, inputs[0])
        return Chunk(rows, call._replace(pattern=pattern), inputs, values)
    logits = [room[: rows.stop - rows.start, : classes.stop - classes.start] for room in rooms]
    blocks = step.schedule.blocks if classes == step.classes else [classes]
    for projection, out, input in zip(step.projections, logits, inputs, strict=True):
        for block in blocks:
            columns = slice(block.start - classes.start, block.stop - classes.start)
            projection.project(out[:, columns], input, block)
    return Chunk(
        rows, call._replace(teacher=logits[1]) if step.teacher else call, inputs, logits[0]
    )


def _chunks(step: Step, for_gradients: bool) -> Iterator[Chunk]:
    """Yield each chunk with all its logits, which the next one's overwrite."""
    rooms = _new_logits(step, step.classes.stop)
    for rows in step.schedule.chunks:
        call = step.tokens.gather_call(step.call, rows)
        yield _project(step, rows, call, step.inputs(rows, for_gradients), rooms, step.classes)


def _tiles(step: Step, upstream_of: UpstreamOf) -> Iterator[GradTile]:
    """Yield the logits' gradient."""
    runs, _, tile_classes, _ = step.schedule
    # In the forward pass a block is not contiguous, and by that `project` shapes a bias's matmuls.
    width = tile_classes[0].stop + ALIGNMENT * (len(tile_classes) > 1)
    longest = max(chunks[-1].stop - chunks[0].start for chunks in runs)
    grads = step.projections[0].new_logits(longest * (step.call.support is None), width, step.dtype)
    # Logits in the gradient's dtype are formed where their gradient will lie.
    rooms = _new_logits(step, width, first_head=0 if step.is_widened else 1)
    for chunks in runs:
        run = slice(chunks[0].start, chunks[-1].stop)
        # In this order, nothing that this run needs queues behind the next one's hidden states.
        calls = [step.tokens.gather_call(step.call, rows) for rows in chunks]
        inputs = step.inputs(run, for_gradients=True)
        for classes in tile_classes:
            grad = grads[: run.stop - run.start, : classes.stop - classes.start]
            for rows, call in zip(chunks, calls, strict=True):
                place = slice(rows.start - run.start, rows.stop - run.start)
                outs = rooms if step.is_widened else [grad[place], *rooms]
                chunk = _project(step, rows, call, [x[place] for x in inputs], outs, classes)
                kernels = step.kernels(call, classes)
                passes.backward(chunk.call, kernels, chunk.logits, grad[place], *upstream_of(chunk))
            pattern = chunk.call.pattern
            sparse = pattern and SparseMatrix(kernels, pattern, chunk.logits, step.dtype)
            yield GradTile(sparse or grad, inputs[0], run, classes)
        del inputs, chunk  # before the next run's copy is made


def _gradients(step: Step, upstream_of: UpstreamOf) -> Gradients:
    if (schedule := fp8.schedule_of(step)) is None:
        return Gradients(step, step.schedule, _tiles(step, upstream_of))
    tiles = fp8.tiles(step, schedule, _chunks(step, for_gradients=True), upstream_of)
    return Gradients(step, schedule, tiles)


def _opening(step: Step, chunk: Chunk) -> passes.Opening:
    """Return what decides a head's collectives, or the scale of its summed gradient."""
    tokens = step.tokens
    options = step.call.options
    target = chunk.call.targets.target
    inputs = chunk.inputs
    if not options.data_parallel:  # then all tokens are compared, not just the first chunk's
        target = step.call.targets.target
        inputs = [projection.input for projection in step.projections]
    needs_input = step.needs_grad[0]
    summed_by = 0  # of the input's gradient: nobody, the head or DTensor
    if needs_input and (tokens.sums_grad or options.dtensor_reduces):
        summed_by = 1 if tokens.sums_grad else 2
    plan = step.kernels(chunk.call, step.classes).plan
    facts = plan.facts._replace(
        hidden_size=step.head.input.shape[-1],
        dtypes=(step.dtype, step.head.input.dtype) if summed_by else ANY,
        tokens=target.numel(),
        token_digest=tokens.digest,
        chunk=zlib.crc32(repr(step.schedule.chunks).encode()),
        objective=step.objective.name if needs_input else ANY,
        checkpoint=step.in_checkpoint,
        gradients=summed_by,
    )
    size = plan.first_message_size(target.numel())
    return passes.Opening(any(step.needs_grad), facts, size, inputs, target)


def _score(step: Step, chunk: Chunk) -> Outputs:
    """Return a chunk's results, from all ranks' statistics. The first brings the head's checks."""
    rows, call, _, logits = chunk
    opening = _opening(step, chunk) if call.world() > 1 and rows.start == 0 else None
    outputs = passes.forward(call, step.kernels(call, step.classes), logits, opening)
    results = step.tokens.own_results(outputs.results, rows)
    step.objective.of_chunk(step.tokens, results, rows, any(step.needs_grad))
    return outputs._replace(results=results)


def _joined(step: Step, parts: list[Outputs]) -> Outputs:
    """Return the call's outputs, from those of its chunks."""

    def cat(tensors: tuple[Tensor, ...]) -> Tensor:
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    results, saved, totals = zip(*parts, strict=True)
    outputs = parts[0]._replace(saved=cat(saved))
    if outputs.totals is None:
        fields = zip(*results, strict=True)
        joined = Results._make(None if field[0] is None else cat(field) for field in fields)
        return outputs._replace(results=joined.map(step.tokens.spread))
    if len(parts) == 1 and not step.call.batch_groups:
        return outputs
    return passes.reduced(step.call, outputs.saved, torch.stack(totals).sum(0))


def forward(step: Step) -> tuple[Outputs, Gradients | None]:
    """Return the outputs, and any gradients that lack their factor."""
    tokens = step.tokens
    parts: list[Outputs] = []

    def provisional_upstream(chunk: Chunk) -> tuple[Tensor, Upstream]:
        parts.append(_score(step, chunk))
        upstream = step.objective.unscaled_upstream(tokens, chunk.rows, step.provisional_divisor)
        return parts[-1].saved, upstream

    with passes.profiled("head_forward", step.shard_kernels):
        tokens.cut(step.call, step.schedule.chunks)
        if step.in_forward:
            gradients = _gradients(step, provisional_upstream)
            gradients.end_forward(step)
            return _joined(step, parts), gradients
        return _joined(step, [_score(step, chunk) for chunk in _chunks(step, False)]), None


def note(step: Step, saved: Tensor, upstream: Upstream) -> None:
    """Add this backward pass to the group's ledger, if there is one."""
    tokens = step.tokens
    if tokens.shares_upstream and step.call.world() > 1:
        call = tokens.gather_call(step.call._replace(support=None), step.rows)
        upstream = tokens.gather_upstream(step.objective.of_results(upstream))
        kernels = step.shard_kernels
        if passes.takes_notes(call, kernels):
            rows = passes.for_first_ids(call, kernels, saved, upstream)
            kernels.note_upstream(call.targets, *rows, OF_LOSSES)


def _recompute(step: Step, saved: Tensor, upstream: Upstream) -> Head:
    upstream = step.tokens.gather_upstream(step.objective.of_results(upstream))
    gradients = _gradients(step, lambda c: (saved[c.rows], upstream.of(c.rows)))
    return gradients.finish(step, None, None)


def backward(step: Step, formed: Gradients | None, saved: Tensor, upstream: Upstream) -> Head:
    """Return the gradient of each of the head's tensors."""
    saved = saved[step.rows]
    with passes.profiled("head_backward", step.shard_kernels):
        objective = step.objective
        factor = objective.factor(upstream) if formed is not None and objective.is_sum else None
        value, *others = upstream
        has_others = value is None or any(grad is not None for grad in others)
        common, has_others = step.tokens.open_backward(factor, has_others)
        note(step, saved, upstream)
        if formed is None:
            return _recompute(step, saved, upstream)
        if common is not None:
            return formed.finish(step, factor, common)
        formed.drop_parameters()
        if factor is not None:  # the parameters' gradients mix tokens that have different factors
            input_grad = formed.finish(step, factor, None).input
            of_parameters = replace(step, needs_grad=[False, *step.needs_grad[1:]])
            return _recompute(of_parameters, saved, upstream)._replace(input=input_grad)
        if has_others:  # than a frozen head's first result
            step.recompute_from_now_on()
            formed.input = None
            return _recompute(step, saved, upstream)
        of_tokens = step.tokens.of_selected(objective.factor(upstream).reshape(-1))
        return formed.finish(step, of_tokens, None)

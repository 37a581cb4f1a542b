"""A head's forward pass: a loop over chunks of tokens, which is given an objective.

A summed objective's gradients are known up to one factor, so the loop forms them while it has
each chunk's logits. That saves recomputing those.
"""

from collections import deque
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._contract.fields import ANY
from shardloss._contract.plan import HeadFacts, Merged, Upstream
from shardloss._engine.call import Call, kernels_for, profiled
from shardloss._engine.head import agreement, chunks
from shardloss._engine.head.backward import Kept, backward
from shardloss._engine.head.operands import (
    Gradients,
    Head,
    InputGradient,
    Needs,
    ParameterGradients,
    clear_padding,
    new_gradients,
    new_logits,
    sums_input_grad,
    teacher_of,
    with_teacher_logits,
)
from shardloss._engine.head.products import multiply_into
from shardloss._engine.head.selection import Selection
from shardloss._engine.kinds import kind_of

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Objective(Protocol):
    def upstream(self, merged: Merged, selection: Selection, rows: slice) -> Upstream:
        """Takes a chunk's results, and gives their gradients, up to a common factor."""

    def whole_upstream(self, selection: Selection) -> Upstream:
        """The same for all tokens, after the last chunk."""


class Request(NamedTuple):
    dtype: torch.dtype  # of the logits
    needs: Needs
    early: bool  # the gradients are not to come from recomputed logits
    may_keep: bool = False  # short batches may leave their logits in place of gradients


class Early(NamedTuple):
    """Gradients that lack their factor."""

    gradients: Gradients
    parameters: ParameterGradients | None  # the sums that end in them, unless they have ended
    input_is_summed: bool
    selection: Selection


class _Chunk(NamedTuple):
    rows: slice
    call: Call
    kernels: Kernels
    input: Tensor
    logits: Tensor
    buffer: Tensor
    kept: Tensor | None
    message: Tensor  # holds the buffer
    work: Any


def early_dtype(dtype: torch.dtype) -> torch.dtype | None:
    """float16 has too little range for gradients whose factor, the loss scale, is to come."""
    return torch.float32 if dtype == torch.float16 else None


class _Loop:
    def __init__(self, call: Call, head: Head, request: Request, objective: Objective) -> None:
        self.call, self.objective, self.selection = call, objective, Selection(call)
        dtype, needs, early, _ = request
        tokens, hidden, width = call.tokens.target.numel(), head.input.shape[-1], len(head.weight)
        self.head, self.width = head.for_products(tokens, dtype), width
        chunking = chunks.choose(call, hidden, width, dtype)
        self.cuts = chunking.cuts(self.selection.count)
        self.depth = min(chunking.depth, len(self.cuts))
        # When the input's gradient is summed must not depend on what one rank alone may know.
        self.sums_early = early and not chunking.short
        # Without a weight's gradient there is no float32 sum to avoid.
        self.whole = early and chunking.short and (needs.weight or len(self.cuts) == 1)
        self.kind, self.teacher = kind_of(call.options), teacher_of(call)
        refusal = self.teacher and self.teacher.misfit("teacher_input teacher_weight teacher_bias")
        self.facts = HeadFacts(refusal=head.misfit() or refusal or None)
        if call.group is not None and call.group.size() > 1:
            summed = needs.input and sums_input_grad(call)
            dtypes = 4 * _DTYPES.index(dtype) + _DTYPES.index(head.input.dtype)
            self.facts = HeadFacts(
                head_tokens=tokens,
                ignored_tokens=self.selection.digest,
                chunk=self.cuts[0].stop,
                input_grad=summed * (2 - self.sums_early),
                input_dtype=dtypes if summed else ANY,
                hidden_size=hidden,
                refusal=self.facts.refusal,
            )
        self.live = kernels_for(call, self.head.weight, width).plan.live

        like, size = self.head.weight, self.cuts[0].stop
        self.logits = new_logits(
            like, self.cuts[-1].stop if self.whole else self.depth * size, width
        )
        self.teacher_logits = None
        if self.teacher is not None:
            self.teacher_logits = new_logits(self.teacher.weight, len(self.logits), self.live)
        self.copies = None
        if self.selection.copies(self.head.input, dtype):
            self.copies = like.new_empty((self.depth, size, hidden))
        self.gradients = Gradients()
        if early and not self.whole:
            self.gradients = new_gradients(head, needs, early_dtype(dtype))
        self.parameters = ParameterGradients(self.gradients, slice(self.live), len(self.cuts))
        of_input = self.gradients.input
        self.of_input = None if of_input is None else InputGradient(of_input, self.selection)
        self.streams = any(grad is not None for grad in self.gradients)

    def _start(self, index: int) -> _Chunk:
        rows, turn, (input, weight, _) = self.cuts[index], index % self.depth, self.head
        call = self.selection.call(self.call, rows)
        kernels = kernels_for(call, weight, self.width, HeadFacts() if index else self.facts)
        first = rows.start if self.whole else turn * self.cuts[0].stop
        place, refused = slice(first, first + rows.stop - rows.start), kernels.plan.refusal
        logits, sampled = self.logits[place], [input]
        inputs = self.selection.inputs(
            input, rows, None if self.copies is None else self.copies[turn]
        )
        if not refused:
            self.head.project(logits, inputs, slice(None))
        if self.teacher is not None and self.teacher_logits is not None:
            call = with_teacher_logits(call, out := self.teacher_logits[place])
            sampled.append(self.teacher.input)
            if not refused:
                self.teacher.project(
                    out, self.selection.take(self.teacher.input, rows), slice(self.live)
                )
        buffer, kept = self.kind.statistics(call, kernels, logits)
        message, work = buffer, None
        if kernels.plan.world > 1:
            if index == 0:
                ignored = self.selection.ignored
                message = agreement.with_samples(buffer, kernels.plan, self.call, sampled, ignored)
                buffer = message[: buffer.shape[0]]
            work = dist.all_reduce(message, group=call.group, async_op=True)
        return _Chunk(rows, call, kernels, inputs, logits, buffer, kept, message, work)

    def _finish(self, chunk: _Chunk) -> Merged:
        rows, call, kernels = chunk.rows, chunk.call, chunk.kernels
        if chunk.work is not None:
            chunk.work.wait()
        merged = self.kind.checked_merge(
            call, kernels, chunk.buffer, lambda row: self.selection.position(rows.start + row)
        )
        if chunk.message is not chunk.buffer:
            agreement.judge_samples(chunk.message, call, kernels.plan.world)
        merged = self.kind.finish(call, kernels, chunk.logits, chunk.buffer, merged, chunk.kept)
        upstream = self.objective.upstream(merged, self.selection, rows)
        if self.streams:
            self.kind.gradient(call, kernels, chunk.logits, chunk.logits, merged.saved, upstream)
            grad = chunk.logits[:, : self.live]
            if self.of_input is not None:
                multiply_into(self.of_input.rows[rows], grad, self.head.weight[: self.live], False)
                if self.sums_early and rows is self.cuts[-1]:
                    self.of_input.start_sum(call)
            self.parameters.add(grad, chunk.input)
        return merged

    def run(self) -> list[Merged]:
        parts: list[Merged] = []
        in_flight: deque[_Chunk] = deque()
        try:
            for index in range(len(self.cuts)):
                in_flight.append(self._start(index))
                # Ranks that disagree may have no second chunk in common, so the first one's
                # verdict comes before it.
                if len(in_flight) == self.depth or index == 0:
                    parts.append(self._finish(in_flight.popleft()))
            while in_flight:
                parts.append(self._finish(in_flight.popleft()))
        finally:
            # All ranks raise at the same chunk, so what is in flight completes.
            for chunk in in_flight:
                if chunk.work is not None:
                    chunk.work.wait()
        self.copies = None
        return parts


def _joined(parts: list[Merged], selection: Selection, call: Call) -> Merged:
    """A mean's or sum's results are left to the caller."""

    def per_token(field: str, ignored: int = 0) -> Any:
        tensors = [getattr(part, field) for part in parts]
        if tensors[0] is None or (field != "saved" and call.options.reduction != "none"):
            return None
        whole = selection.spread(torch.cat(tensors), ignored)
        # Detached, because autograd forbids changing a view that a custom function returned.
        return (
            whole if field == "saved" else whole.view((*selection.shape, *whole.shape[1:])).detach()
        )

    totals = None
    if call.options.reduction != "none":
        totals = torch.stack([part.totals for part in parts if part.totals is not None]).sum(0)
    fields = [field for field in Merged._fields if field != "totals"]
    return Merged(totals=totals, **{f: per_token(f, -1 if f == "argmax" else 0) for f in fields})


@profiled("head_forward")
def forward(
    call: Call, head: Head, request: Request, objective: Objective
) -> tuple[Merged, Early | Kept]:
    loop = _Loop(call, head, request, objective)
    merged, selection = _joined(loop.run(), loop.selection, call), loop.selection
    if loop.streams:
        clear_padding(loop.gradients, loop.live)
        if loop.of_input is not None:
            loop.of_input.finish()
        return merged, Early(loop.gradients, loop.parameters, loop.sums_early, selection)
    kept = Kept(
        selection, [t for t in (loop.logits, loop.teacher_logits) if loop.whole and t is not None]
    )
    del loop
    if request.may_keep or not request.early:
        return merged, kept
    partial = call._replace(options=call.options._replace(reduce_input_grad=False))
    upstream, dtype = objective.whole_upstream(selection), request.dtype
    gradients = backward(
        partial, head, dtype, request.needs, merged.saved, upstream, kept, early_dtype(dtype)
    )
    return merged, Early(gradients, None, False, selection)

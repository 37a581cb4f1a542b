"""The pieces of one step of a head, put together. Each pass makes its own from its tensors."""

from torch import Tensor

from shardloss._backends import Kernels
from shardloss._contract.tensors import Upstream
from shardloss._engine.call import Call, kernels_for
from shardloss._engine.head.exchange import ReplicatedTokens
from shardloss._engine.head.precision import Precision
from shardloss._engine.head.projection import Head, Projection
from shardloss._engine.head.request import Request
from shardloss._engine.head.schedule import Own, Schedule, Shared, make_schedule
from shardloss._engine.kinds import KINDS


def schedule_for(
    call: Call, request: Request, rows: int, weight_shape: tuple[int, ...], valid_width: int
) -> Schedule:
    options, target, (width, hidden) = call.options, call.targets.target, weight_shape
    travelling, precision = options.head.data_parallel is not None, Precision(request.dtype)
    shared = Shared(
        tokens=rows if travelling else target.numel(),
        selected=rows,
        hidden=hidden,
        classes=-(-options.vocab_size // call.world()) if options.vocab_size else width,
        world=call.world(),
        on_cpu=target.is_cpu,
        itemsize=request.dtype.itemsize,
        chunk_size=options.head.chunk_size,
        per_token=options.reduction == "none",
        early=request.early,
        sums_unscaled=not (precision.is_float16 or travelling),
        travelling=travelling,
        widened=precision.logits(call) != precision.operand,
        sparse=call.support is not None,
    )
    return make_schedule(shared, Own(valid_width, request.needs_weight, request.needs_any()))


class Setup:
    projection = Projection

    def __init__(
        self,
        call: Call,
        request: Request,
        head: Head,
        teacher: Head | None,
        exchange: ReplicatedTokens | None = None,
    ) -> None:
        self.call, self.request, self.head = call, request, head
        self.kind, self.precision = KINDS[call.options.kind], Precision(request.dtype)
        self.exchange = exchange or ReplicatedTokens(call)
        refusal = head.shape_error()
        if teacher is not None:
            refusal = refusal or teacher.shape_error("teacher_input teacher_weight teacher_bias")
        teacher_width = teacher and len(teacher.weight)
        self._shard = self.precision.logits(call), len(head.weight), teacher_width, refusal
        self.shard_kernels = kernels_for(call, *self._shard)
        width = self.shard_kernels.plan.valid_width
        self.rows, self.classes = slice(0, self.exchange.row_count), slice(0, width)
        self.student = self.projection(head, width, request.dtype)
        self.teacher = teacher and Projection(teacher, width, teacher.weight.dtype)
        shape = len(head.weight), head.input.shape[-1]
        self.schedule = schedule_for(call, request, self.rows.stop, shape, width)
        self.exchange.cut(self.schedule.chunks)

    def kernels(self, call: Call, classes: slice) -> Kernels:
        return kernels_for(call, *self._shard, (classes.start, classes.stop))

    def projections(self) -> list[Projection]:
        return [each for each in (self.student, self.teacher) if each is not None]

    def multiplies_input(self) -> bool:
        """Whether a parameter's gradient is a product with it."""
        return self.request.needs_weight or (self.request.needs_bias and self.head.rank() > 0)

    def new_logits(self, rows: int, width: int) -> list[Tensor]:
        """The student's, and any teacher's."""
        return [
            each.new_logits(rows, width, Precision(each.dtype).logits(self.call))
            for each in self.projections()
        ]

    def inputs(self, rows: slice, for_weight_grad: bool) -> list[Tensor]:
        """The student's hidden states, and any teacher's."""
        return [
            self.exchange.inputs(
                each.input, rows, each.dtype, for_weight_grad and each is self.student
            )
            for each in self.projections()
        ]

    def project(
        self, call: Call, logits: list[Tensor], inputs: list[Tensor], rows: slice, classes: slice
    ) -> list[Tensor]:
        """In the schedule's chunks and blocks, whichever rows and classes a pass takes at once."""
        for projection, out, input in zip(self.projections(), logits, inputs, strict=True):
            for _, tokens in _within(self.schedule.chunks, rows):
                for block, columns in _within(self.schedule.blocks, classes):
                    projection.project(out[tokens, columns], input[tokens], block)
        return logits

    def upstream_for(self, upstream: Upstream, rows: slice) -> Upstream:
        *grads, totals = upstream
        value, logsumexp, entropy = (
            g if g is None or g.dim() == 0 else self.exchange.take(g, rows) for g in grads
        )
        return self.exchange.shared(Upstream(value, logsumexp, entropy, totals), rows)

    def differentiate(
        self, call: Call, logits: list[Tensor], classes: slice, saved: Tensor, upstream: Upstream
    ) -> Tensor:
        """The student's logits become their gradient. The other arguments are for their rows."""
        own, *teacher = logits
        call = call._replace(teacher=teacher[0]) if teacher else call
        self.kind.gradient(call, self.kernels(call, classes), own, own, saved, upstream)
        return own

    def operand(self, grad: Tensor) -> Tensor:
        """The logits' gradient in the products' dtype."""
        if grad.dtype == self.request.dtype:
            return grad
        return self.student.new_logits(len(grad), grad.shape[1], self.request.dtype).copy_(grad)


def _within(parts: list[slice], whole: slice) -> list[tuple[slice, slice]]:
    """`whole` is one of the parts, or all. Each comes with its place in it."""
    return [(whole, slice(None))] if whole in parts else [(part, part) for part in parts]

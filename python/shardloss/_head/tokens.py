"""How tokens reach a head's products, and how their results and gradients get back."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss._backends import Kernels
from shardloss._buffer.tensors import Results, Targets, Upstream
from shardloss._checks.agreement import refuse_capture
from shardloss._checks.buffer import digest
from shardloss._checks.history import history_of
from shardloss._head.products import GradTile, Projection, Sum
from shardloss._loss.call import Call


def per_token(call: Call) -> list[Tensor | None]:
    """Return the target, the temperature and the ids, each with its tokens in one dimension."""
    target, _, temperature = call.targets
    given = target, temperature, call.ids
    return [x if x is None else x.reshape(target.numel(), *x.shape[target.dim() :]) for x in given]


class Tokens:
    """The caller's tokens, of which the selected ones enter the products: all, or the counted ones.

    `rows` count the products' rows. With `data_parallel`, other ranks' tokens are among them.
    """

    parameter_scale = 1.0  # of the parameters' gradients
    shares_upstream = True  # other ranks have these tokens, and must send them the same gradients

    def __init__(self, call: Call, same_tokens: ProcessGroup | None) -> None:
        """The ranks of `same_tokens` sum the input's gradient."""
        target = call.targets.target
        self.group = same_tokens
        self.sums_grad = same_tokens is not None
        self.shape = target.shape
        self.ignored = target.flatten() == call.options.ignore_index
        self.selected = self.row_count = self.padded_count = target.numel()
        self.reads_ignored = call.support is None  # a support's products skip them
        self.positions: Tensor | None = None  # of the selected tokens, if those are not all
        self.zero: Tensor | None = None
        self.digest = 0  # of the skipped tokens' places, which the other targets cannot show

    def _select(self, counted: int) -> None:
        """Leave the ignored tokens out."""
        self.reads_ignored = False
        if counted < self.selected:
            self.selected = self.row_count = counted
            self.positions = torch.nonzero_static(~self.ignored, size=counted)[:, 0]

    def cut(self, call: Call, chunks: list[slice]) -> None:
        """Learn the schedule's chunks."""

    def local(self, rows: slice) -> slice:
        """Return the caller's selected tokens among these rows."""
        return rows

    def take(self, tensor: Tensor, rows: slice) -> Tensor:
        """Return the part in `rows` of a tensor whose first dimension has the caller's tokens."""
        if self.positions is None:
            return tensor[self.local(rows)]
        return tensor.index_select(0, self.positions[self.local(rows)])

    def put_back(self, tensor: Tensor, rows: slice, part: Tensor) -> None:
        """Undo `take`, where that gave a copy."""
        if self.positions is not None:
            tensor.index_copy_(0, self.positions[self.local(rows)], part)

    def of_selected(self, tensor: Tensor) -> Tensor:
        return tensor if self.positions is None else tensor.index_select(0, self.positions)

    def gather_call(self, call: Call, rows: slice) -> Call:
        target, temperature, ids = (x if x is None else self.take(x, rows) for x in per_token(call))
        return call._replace(
            targets=Targets._make((target, call.targets.weight, temperature)),
            ids=ids,
            first_token=rows.start,
            positions=self.positions,
        )

    def inputs(self, input: Tensor, rows: slice, dtype: torch.dtype, masked: bool) -> Tensor:
        """Return hidden states. Ignored ones may hold NaN, so a sum over tokens needs `masked`."""
        states = self.take(input, rows)
        if not (masked and self.reads_ignored):
            return states.to(dtype).contiguous()
        if states.dtype == dtype:
            # One pass, where `masked_fill` copies first. A number would take a launch each time.
            self.zero = states.new_zeros(()) if self.zero is None else self.zero
            return torch.where(self.ignored[rows, None], self.zero, states)
        copy = states.to(dtype, memory_format=torch.contiguous_format)
        return copy.masked_fill_(self.ignored[rows, None], 0)

    def own_results(self, results: Results, rows: slice) -> Results:
        """Return those results of `rows` that belong to the caller's tokens."""
        return results

    def gather_upstream(self, upstream: Upstream, rows: slice | None = None) -> Upstream:
        """Return the gradients of the rows' results, from those of the caller's.

        With `rows`, return those of all their results, from those of `own_results`.
        """
        return upstream if rows else upstream.map_rows(self.of_selected)

    def open_backward(self, factor: Tensor | None, flag: bool) -> tuple[Tensor | None, bool]:
        """Start a backward pass, on all ranks whose tokens are among the rows.

        Return the `factor` of their gradients if it is the same, and whether any sets the `flag`.
        """
        return factor, flag

    def spread(self, values: Tensor) -> Tensor:
        """From a result per selected token to the caller's shape. An ignored token's id is -1."""
        if self.positions is not None:
            filler = 0 if values.is_floating_point() else -1
            whole = values.new_full((len(self.ignored), *values.shape[1:]), filler)
            values = whole.index_copy_(0, self.positions, values)
        # Detached, because autograd forbids changing a view that a custom function returned.
        return values.view((*self.shape, *values.shape[1:])).detach()

    def input_grad(self, grad: Tensor, wide: bool) -> "InputGrad":
        return InputGrad(self, grad, wide)

    def spread_grad(self, grad: Tensor) -> Tensor:
        """In place. No row moves forward, so the last go first."""
        if self.positions is not None:
            # Each step copies its rows. A GPU trades 64 MiB for fewer launches.
            fewest = 64 if grad.is_cpu else (64 << 20) // (grad[0].nbytes or 1)
            step = max(self.selected // 16, fewest)
            for first in reversed(range(0, self.selected, step)):
                rows = slice(first, min(first + step, self.selected))
                grad.index_copy_(0, self.positions[rows], grad[rows].clone())
            grad.masked_fill_(self.ignored[:, None], 0)
        return grad.view(*self.shape, grad.shape[-1])


class ReplicatedTokens(Tokens):
    """Every rank of the group has all tokens, as under tensor parallelism."""

    def __init__(self, call: Call) -> None:
        target = call.targets.target
        options = call.options
        # Only a GPU must wait for the count.
        skips = (target.is_cpu or options.skip_ignored) and not target.is_meta
        sums_grad = options.reduce_input_grad and call.world() > 1
        super().__init__(call, call.group if sums_grad else None)
        if skips and call.support is None:
            refuse_capture(
                target.device, "skip_ignored=True", "Pass skip_ignored=False while capturing"
            )
            on_host = self.ignored.cpu()
            self._select(self.selected - int(on_host.sum()))
            if self.positions is not None and call.world() > 1:
                self.digest = int(digest(on_host))


class InputGrad:
    """Formed for the selected tokens, summed over the group, and then given to all tokens."""

    def __init__(self, tokens: Tokens, grad: Tensor, wide: bool) -> None:
        self.tokens = tokens
        self.grad = grad
        self.total = Sum(grad[: tokens.selected], wide)
        self.work: dist.Work | None = None

    def add(self, projection: Projection, tile: GradTile) -> None:
        projection.add_input_grad(self.total, tile.rows, tile)

    def send(self, kernels: Kernels, factor: Tensor | None) -> None:
        """Round it, times `factor`, and start its sum over the ranks."""
        self.wait()
        self.total.finish(kernels, factor)
        if (group := self.tokens.group) is not None:
            history_of(group).compare_sums(group, self.total.result)
            self.work = dist.all_reduce(self.total.result, group=group, async_op=True)

    def wait(self) -> None:
        if self.work is not None:
            self.work.wait()
        self.work = None

    def result(self) -> Tensor:
        self.wait()
        return self.tokens.spread_grad(self.grad)

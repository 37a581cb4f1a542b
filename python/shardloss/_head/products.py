"""A head's matrix products: hidden states to logits, and the logits' gradient back.

They stay aligned for cuBLAS, and their float32 sums need little memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from shardloss import _torch_private
from shardloss._backends import Kernels, warn_once
from shardloss._buffer.tensors import Pattern, Upstream
from shardloss._loss.call import Call

# What the public functions call a head's input, weight and bias.
STUDENT = "input", "linear_weight", "linear_bias"
TEACHER = "teacher_input", "teacher_weight", "teacher_bias"
ALIGNMENT = 8  # elements: cuBLAS wants 16 bytes of every contiguous extent
_LONGEST_BLOCK = 512
_BIASED_BLOCK = 8 << 20  # logits that are formed apart and then copied: enough to fill a GPU
_refuses_out_dtype: set[tuple[torch.device, torch.dtype]] = set()


class Head(NamedTuple):
    """A linear layer with its input. The gradients of these tensors are a `Head` too."""

    input: Tensor  # [..., hidden], followed by any low-rank term's channels, padded to be aligned
    weight: Tensor  # [width, hidden]
    bias: Tensor | None = None  # [width]
    low_rank: Tensor | None = None  # [width, rank]: more columns of the weight

    def shape_error(self, names: Sequence[str]) -> str | None:
        width, hidden = self.weight.shape
        wanted = self.input.shape[-1]
        input, weight, bias = names
        if self.low_rank is not None:
            rows, rank = self.low_rank.shape
            if rows != width:
                return f"the two parts of {weight} have {width} and {rows} rows"
            wanted -= rank + -rank % ALIGNMENT
        if self.bias is not None and self.bias.shape != (width,):
            got = tuple(self.bias.shape)
            return f"{bias} must have one entry per row of {weight} ({width}), got {got}"
        if hidden != wanted:
            return f"{weight} must be (classes, {wanted}) to match {input}, got {width, hidden}"
        return None


class GradMatrix(Protocol):
    """A gradient of the logits that is no dense tensor."""

    @property
    def T(self) -> "GradMatrix": ...

    def multiply_into(self, out: Tensor, dense: Tensor, accumulate: bool) -> None: ...


@dataclass
class SparseMatrix:
    """Some entries of the logits' gradient, as a `[rows, valid_width]` matrix."""

    kernels: Kernels
    pattern: Pattern
    values: Tensor
    operand: torch.dtype  # to which the other factor of a product is rounded

    def multiply_into(self, out: Tensor, dense: Tensor, accumulate: bool) -> None:
        self.kernels.multiply_sparse(
            out, self.pattern, self.values, dense, self.operand, accumulate
        )

    @cached_property
    def T(self) -> "SparseMatrix":
        """Each class adds up its tokens in their order, where atomic sums would vary."""
        columns, order = self.pattern.by_column or self.pattern.columns.sort(stable=True)
        classes = torch.arange(self.kernels.plan.valid_width + 1, device=order.device)
        pattern = Pattern(
            torch.searchsorted(columns, classes.int()), columns, self.pattern.rows[order]
        )
        return replace(self, pattern=pattern, values=self.values[order])


class Chunk(NamedTuple):
    rows: slice
    call: Call  # with its targets, and any teacher's logits
    inputs: list[Tensor]  # the student's, and any teacher's
    logits: Tensor  # the student's


UpstreamOf = Callable[[Chunk], tuple[Tensor, Upstream]]  # its saved numbers, and its gradients


class GradTile(NamedTuple):
    """A part of the logits' gradient, in the matmuls' dtype."""

    grad: Tensor | GradMatrix
    input: Tensor | None  # its rows' hidden states. None: it serves the input's gradient alone
    rows: slice
    classes: slice
    # What it lacks, already multiplied by the weight and any low-rank term, with its rows' scales.
    multiplied: Sequence[tuple[Tensor, Tensor]] = ()
    for_input: bool = True


def _body(extent: int, leading_stride: int) -> int:
    """Return how much of a contiguous extent to multiply apart from its unaligned tail."""
    worthwhile = extent > 8 * ALIGNMENT and leading_stride % ALIGNMENT == 0
    return extent - extent % ALIGNMENT if worthwhile else extent


def project(out: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    width = out.shape[1]
    if (body := _body(width, out.stride(0))) < width:
        for part in (slice(body), slice(body, width)):
            project(out[:, part], input, weight[part], None if bias is None else bias[part])
    elif out.dtype != input.dtype:
        if out.is_cpu or not _multiply_widening(out, input, weight.t(), accumulate=False):
            _multiply_in_blocks(out.t(), weight, input.t(), accumulate=False)
        if bias is not None:
            out.add_(bias)
    elif bias is None:
        torch.mm(input, weight.t(), out=out)
    elif out.is_cpu or out.is_contiguous():
        torch.addmm(bias, input, weight.t(), out=out)
    else:  # cuBLAS would round the product before it adds the bias
        classes = max(_BIASED_BLOCK // len(out) // 256, 1) * 256
        parts = out.split(classes, 1), weight.split(classes), bias.split(classes)
        for block, rows, entries in zip(*parts, strict=True):
            block.copy_(torch.addmm(entries, input, rows.t(), out=block.new_empty(block.shape)))


def multiply_into(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    """`out = a @ b`, or `out += a @ b`. `out` may be float32 where the factors are narrower."""
    rows, depth = a.shape
    if depth == 0 or out.numel() == 0:
        if not accumulate:
            out.zero_()
    elif a.stride(0) == 1 and (body := _body(rows, a.stride(1))) < rows:
        multiply_into(out[:body], a[:body], b, accumulate)
        multiply_into(out[body:], a[body:], b, accumulate)
    elif a.stride(1) == 1 and (body := _body(depth, a.stride(0))) < depth:
        multiply_into(out, a[:, body:], b[body:], accumulate)
        multiply_into(out, a[:, :body], b[:body], True)
    elif out.dtype == a.dtype:
        torch.addmm(out, a, b, out=out) if accumulate else torch.mm(a, b, out=out)
    elif out.is_cpu or not _multiply_widening(out, a, b, accumulate):
        _multiply_in_blocks(out, a, b, accumulate)


def _multiply_widening(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> bool:
    """False if the device, its library or a setting of PyTorch's refuses `out_dtype`."""
    if (a.device, a.dtype) in _refuses_out_dtype:
        return False
    try:
        if accumulate:
            _torch_private.mend_flop_counters()
            torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
        else:
            torch.mm(a, b, out_dtype=out.dtype, out=out)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except RuntimeError as error:
        _refuses_out_dtype.add((a.device, a.dtype))
        cause = str(error).partition("\n")[0]
        warn_once(
            f"shardloss's fused head multiplies {a.dtype} factors in many slow {out.dtype} "
            f"products, because PyTorch refused out_dtype on {a.device}: {cause}"
        )
        return False
    return True


def _multiply_in_blocks(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    """Widens the factors: a product that is rounded before it is added would bias the sum."""
    rows, depth = (min(max(size // 4, 32), _LONGEST_BLOCK) for size in a.shape)
    for a_part, b_part in zip(a.split(depth, 1), b.split(depth), strict=True):
        right = b_part.to(out.dtype)
        for block, left in zip(out.split(rows), a_part.split(rows), strict=True):
            torch.addmm(block, left.to(out.dtype), right, beta=int(accumulate), out=block)
        accumulate = True


class Sum:
    """A sum of products that ends in the contiguous matrix `result`.

    If it is `wide`, it is float32 until then. Half of its columns lie in a 16-bit result's memory.
    """

    def __init__(self, result: Tensor, wide: bool) -> None:
        self.result = result
        self.pieces = [result]
        if wide and result.element_size() == 2:
            rows, columns = result.shape
            half = 0 if columns % 2 or not rows else columns // (2 * ALIGNMENT) * ALIGNMENT
            back = result.new_empty((rows, columns - half), dtype=torch.float32)
            self.pieces = [result.view(torch.float32)[:, :half] if half else back[:, :0], back]

    def _columns(self, b: Tensor, first_column: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the columns that each piece has in common with `b`, from both."""
        start = -first_column  # of the piece, among `b`'s columns
        for piece in self.pieces:
            first, end = max(start, 0), min(start + piece.shape[1], b.shape[1])
            if first < end:
                yield piece[:, first - start : end - start], b[:, first:end]
            start += piece.shape[1]

    def add(
        self,
        rows: slice,
        a: Tensor | GradMatrix,
        b: Tensor,
        is_first: bool,
        first_column: int = 0,
    ) -> None:
        for piece, part in self._columns(b, first_column):
            if isinstance(a, Tensor):
                multiply_into(piece[rows], a, part, not is_first)
            elif part.numel() and piece.numel():
                a.multiply_into(piece[rows], part, not is_first)
            elif is_first:
                piece[rows].zero_()

    def assign(self, rows: slice, values: Tensor, scales: Tensor, first_column: int) -> None:
        for piece, part in self._columns(values, first_column):
            torch.mul(part, scales, out=piece[rows])

    def finish(self, kernels: Kernels, factor: Tensor | None) -> None:
        """Round the sum into `result`, times `factor`. A later call multiplies it again."""
        kernels.round_sum(self.result, self.pieces, factor)
        self.pieces = [self.result]


class Projection:
    """A head's valid classes, in the dtype of the products. Padding enters none of those."""

    def __init__(self, head: Head, valid_width: int, dtype: torch.dtype) -> None:
        self.head = head
        self.valid_width = valid_width
        self.dtype = dtype
        self.hidden = head.weight.shape[1]

    # These may be copies, which a pass that multiplies nothing can do without.
    @cached_property
    def input(self) -> Tensor:
        input = self.head.input
        return input.reshape(input.shape[:-1].numel(), input.shape[-1])

    @cached_property
    def weight(self) -> Tensor:
        return self.head.weight[: self.valid_width].to(self.dtype)

    @cached_property
    def bias(self) -> Tensor | None:
        bias = self.head.bias
        return None if bias is None else bias[: self.valid_width].to(self.dtype).contiguous()

    @cached_property
    def low_rank(self) -> Tensor | None:
        """Padded like its channels of the input."""
        if self.head.low_rank is None:
            return None
        columns = self.head.low_rank[: self.valid_width].to(self.dtype)
        padding = -columns.shape[1] % ALIGNMENT
        return F.pad(columns, (0, padding)) if padding else columns

    def new_logits(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Rows start at a GPU's cache lines, but cuBLAS fuses a bias only into contiguous ones."""
        weight, bias = self.head[1:3]
        multiple = ALIGNMENT if weight.is_cpu or bias is not None else 64
        return weight.new_empty((rows, width + -width % multiple), dtype=dtype)[:, :width]

    def project(self, out: Tensor, input: Tensor, classes: slice) -> None:
        if not out.numel():
            return
        bias = None if self.bias is None else self.bias[classes]
        project(out, input[:, : self.hidden], self.weight[classes], bias)
        if self.low_rank is not None:
            multiply_into(out, input[:, self.hidden :], self.low_rank[classes].t(), accumulate=True)

    def project_sparse(self, kernels: Kernels, pattern: Pattern, input: Tensor) -> Tensor:
        """Return the logits at the pattern."""
        # The kernels round the rows that they read, so autocast costs no copy.
        self.weight = self.head.weight[: self.valid_width]
        if not self.valid_width:  # such as a head that this rank refuses
            return torch.zeros_like(pattern.columns, dtype=kernels.wide)
        values = kernels.project_values(pattern, input[:, : self.hidden], self.weight, self.bias)
        if self.low_rank is not None:
            values += kernels.project_values(pattern, input[:, self.hidden :], self.low_rank, None)
        return values

    def add_input_grad(self, total: Sum, rows: slice, tile: GradTile) -> None:
        """Add what the tile contributes to these `rows` of the sum."""
        for part, first_column in zip(tile.multiplied, (0, self.hidden), strict=False):
            total.assign(rows, *part, first_column)
        is_first = tile.classes.start == 0 and not tile.multiplied
        total.add(rows, tile.grad, self.weight[tile.classes], is_first)
        if self.low_rank is not None:
            total.add(rows, tile.grad, self.low_rank[tile.classes], is_first, self.hidden)

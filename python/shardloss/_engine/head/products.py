"""Matrix products that stay aligned, and float32 sums of them that need little memory."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from shardloss._backends import Kernels
from shardloss._engine.sparse import SparseFactor, SparseMatrix

ALIGNMENT = 8  # elements: cuBLAS wants 16 bytes of every contiguous extent
_LONGEST_BLOCK = 512
_refuses_out_dtype: set[tuple[torch.device, torch.dtype]] = set()


def _body(extent: int, leading_stride: int) -> int:
    """How much of a contiguous extent to multiply apart from its thin, unaligned tail."""
    worthwhile = extent > 8 * ALIGNMENT and leading_stride % ALIGNMENT == 0
    return extent - extent % ALIGNMENT if worthwhile else extent


def new_logits(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Rows are aligned, and contiguous if they can be: only then does cuBLAS fuse the bias."""
    return torch.empty((rows, width + -width % ALIGNMENT), dtype=dtype, device=device)[:, :width]


def project(out: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    width = out.shape[1]
    if (body := _body(width, out.stride(0))) < width:
        for part in (slice(body), slice(body, width)):
            project(out[:, part], input, weight[part], None if bias is None else bias[part])
    elif out.dtype != input.dtype:
        if out.is_cpu or not _multiply_widening(out, input, weight.t(), accumulate=False):
            _project_in_blocks(out, input, weight)
        if bias is not None:
            out.add_(bias)
    elif bias is None:
        torch.mm(input, weight.t(), out=out)
    else:
        torch.addmm(bias, input, weight.t(), out=out)


def _project_in_blocks(out: Tensor, input: Tensor, weight: Tensor) -> None:
    """Widens the factors, and of the weight only a few rows at a time."""
    classes, input = min(max(len(weight) // 16, 32), _LONGEST_BLOCK), input.to(out.dtype)
    for block, rows in zip(out.split(classes, 1), weight.split(classes), strict=True):
        torch.mm(input, rows.to(out.dtype).t(), out=block)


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
            torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
        else:
            torch.mm(a, b, out_dtype=out.dtype, out=out)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except RuntimeError as error:
        _refuses_out_dtype.add((a.device, a.dtype))
        cause = str(error).partition("\n")[0]
        warnings.warn(
            f"shardloss's fused head multiplies {a.dtype} factors in many slow {out.dtype} "
            f"products, because PyTorch refused out_dtype on {a.device}: {cause}",
            RuntimeWarning,
            stacklevel=2,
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
        self.result, self.pieces = result, [result]
        if wide and result.element_size() == 2:
            rows, columns = result.shape
            half = 0 if columns % 2 or not rows else columns // (2 * ALIGNMENT) * ALIGNMENT
            back = result.new_empty((rows, columns - half), dtype=torch.float32)
            self.pieces = [result.view(torch.float32)[:, :half] if half else back[:, :0], back]

    def _columns(self, b: Tensor, first_column: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Those of each piece that `b` reaches, with its own."""
        start = -first_column  # of the piece, among `b`'s columns
        for piece in self.pieces:
            first, end = max(start, 0), min(start + piece.shape[1], b.shape[1])
            if first < end:
                yield piece[:, first - start : end - start], b[:, first:end]
            start += piece.shape[1]

    def add(
        self,
        rows: slice,
        a: Tensor | SparseMatrix | SparseFactor,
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

    def finish(self, kernels: Kernels, factor: Tensor | None) -> None:
        """It may be called again with another factor."""
        kernels.round_sum(self.result, self.pieces, factor)
        self.pieces = [self.result]

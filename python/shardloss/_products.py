"""Matrix products and scaling that write wider or narrower dtypes without large temporaries."""

import torch
from torch import Tensor

_BLOCK_ROWS = 1024
_BLOCK_ELEMENTS = 1 << 20


def multiply_into(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    """`out = a @ b`, or `out += a @ b`. `out` may be float32 where the factors are narrower."""
    if a.shape[1] == 0 or out.numel() == 0:
        if not accumulate:
            out.zero_()
    elif out.dtype == a.dtype:
        torch.addmm(out, a, b, out=out) if accumulate else torch.mm(a, b, out=out)
    elif out.is_cuda and torch.version.hip is None and out.dtype == torch.float32:
        if accumulate:
            torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
        else:
            torch.mm(a, b, out_dtype=out.dtype, out=out)
    else:
        _multiply_in_blocks(out if accumulate else out.zero_(), a, b)


def _multiply_in_blocks(out: Tensor, a: Tensor, b: Tensor) -> None:
    # A float16 product may overflow before it is widened; bfloat16 has float32's range.
    dtype = torch.float32 if a.dtype == torch.float16 else a.dtype
    depth = _BLOCK_ROWS if dtype != a.dtype else a.shape[1]
    product = out.new_empty((min(_BLOCK_ROWS, out.shape[0]), out.shape[1]), dtype=dtype)
    for a_part, b_part in zip(a.split(depth, 1), b.split(depth), strict=True):
        right = b_part.to(dtype)
        for block, left in zip(out.split(_BLOCK_ROWS), a_part.split(_BLOCK_ROWS), strict=True):
            block += torch.mm(left.to(dtype), right, out=product[: block.shape[0]])


def scaled(tensor: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor * factor` as `dtype`, rounded once. It may overwrite `tensor`."""
    out = tensor if tensor.dtype == dtype else torch.empty_like(tensor, dtype=dtype)
    # A factor without dimensions would itself be rounded to the tensor's dtype.
    factor = factor.reshape(1)
    # A CPU makes a whole float32 temporary for operands of mixed dtypes.
    step = _BLOCK_ELEMENTS if tensor.is_cpu else max(tensor.numel(), 1)
    for source, block in zip(tensor.view(-1).split(step), out.view(-1).split(step), strict=True):
        torch.mul(source, factor, out=block)
    return out

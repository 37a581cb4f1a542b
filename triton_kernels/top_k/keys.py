"""Floats as integers in the same order."""

import triton
import triton.language as tl

LARGEST = tl.constexpr(0x7F800000)  # the key of infinity, and of NaN
ABSENT = tl.constexpr(-0x7FFFFFFF)  # below the key of -inf


@triton.jit
def key_of(x: tl.tensor) -> tl.tensor:
    """Both zeros get 0. The low bits that a 16-bit float lacks are 0 too."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x == x, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), LARGEST)


@triton.jit
def float_of(key: tl.tensor) -> tl.tensor:
    size = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size)

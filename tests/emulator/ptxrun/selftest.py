"""Under ptxrun: right kernels give PyTorch's values, and planted faults are caught."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def rows(
    x, softmax, ordered, running, best, flipped, special, total, N: tl.constexpr, M: tl.constexpr
):
    i, j = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    place = tl.program_id(0) * M * N + i * N + j
    raw = tl.load(x + place)
    v = raw.to(tl.float32)
    e = tl.exp(v - tl.max(v, 1, keep_dims=True))
    tl.store(softmax + place, e / tl.sum(e, 1, keep_dims=True))
    tl.store(ordered + place, tl.sort(raw, 1))
    tl.store(running + place, tl.cumsum(v, 1))
    tl.store(best + tl.program_id(0) * M + i, tl.argmax(v, 1, keep_dims=True))
    tl.store(flipped + tl.program_id(0) * M * N + j * M + i, raw)
    tl.store(
        special + place,
        libdevice.tanh(v) + tl.log(tl.abs(v)) + tl.sqrt(v * v + 1) + libdevice.expm1(v),
    )
    tl.atomic_add(total, tl.sum(v))


@triton.jit
def noise(out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.rand(7, tl.arange(0, N)))


@triton.jit
def convert(x, out, N: tl.constexpr):
    place = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + place, tl.load(x + place).to(out.dtype.element_ty))


@triton.jit(debug=True)
def faulty(x, FAULT: tl.constexpr):
    i = tl.arange(0, 1024)
    if FAULT == "misaligned":
        tl.store(tl.multiple_of(x + 1 + i, 16), 0.0)
    elif FAULT == "illegal":
        tl.store(x + 2000 + i, 0.0)
    elif FAULT == "race":
        tl.store(x + tl.program_id(0) * 1024 + i, tl.load(x + 512 + i))
    elif FAULT == "shared memory":  # a multiply-add rounds the lanes' sums differently
        j = tl.arange(0, 128).to(tl.float32)
        for k in range(16):
            tl.store(x + k, tl.sum(tl.sqrt(j + 2.0 + k) * tl.sqrt(j + 0.3)))
    else:
        tl.device_assert(i < 1023, "planted")


torch.manual_seed(0)
for dtype in (torch.float32, torch.bfloat16, torch.float16):
    x = torch.randn(3, 16, 64).to(dtype)
    softmax, running, special = (torch.empty(x.shape) for _ in range(3))
    ordered, flipped = torch.empty_like(x), x.new_empty(3, 64, 16)
    best, total, v = torch.empty(3, 16, dtype=torch.int64), torch.zeros(()), x.float()
    rows[(3,)](
        x, softmax, ordered, running, best, flipped, special, total, 64, 16, enable_fp_fusion=False
    )
    torch.testing.assert_close(
        (softmax, running, total), (v.softmax(-1), v.cumsum(-1), v.sum()), rtol=1e-5, atol=1e-5
    )
    torch.testing.assert_close(special, v.tanh() + v.abs().log() + (v * v + 1).sqrt() + v.expm1())
    assert (
        torch.equal(ordered, x.sort(-1).values)
        and torch.equal(best, v.argmax(-1))
        and torch.equal(flipped, x.mT)
    )
uniform = torch.empty(4096)
noise[(1,)](uniform, 4096)
assert abs(uniform.mean() - 0.5) < 0.02 and abs(uniform.std() - 12**-0.5) < 0.02
every = torch.arange(2**16).short().view(torch.bfloat16).float()  # ties and subnormals among them
for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
    convert[(64,)](every, narrow := torch.empty(2**16, dtype=dtype), 1024)
    saturated = every.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    torch.testing.assert_close(narrow.float(), saturated.float(), rtol=0, atol=0, equal_nan=True)
for fault in ("misaligned", "illegal", "race", "shared memory", "planted"):
    try:
        faulty[(2 if fault == "race" else 1,)](torch.zeros(2048), fault)
    except RuntimeError as error:
        assert fault in str(error), error
    else:
        raise AssertionError(f"{fault} went unnoticed")
print(f"ptxrun holds on Triton {triton.__version__}")

"""On two ranks under cudarun: right programs give the CPU's values, and planted faults show."""

import copy
import os

import cudarun
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import triton
import triton.language as tl
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))


def raises(word, action):
    try:
        action()
    except (RuntimeError, ValueError) as error:
        assert word in str(error), error
    else:
        raise AssertionError(f"{word!r} went unnoticed")


def syncs(action):
    before = cudarun.counts()
    action()
    return (cudarun.counts() - before).syncs


@triton.jit
def double(x, out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), 2 * tl.load(x + tl.arange(0, N)))


# FSDP2 on NCCL, with its side streams, trains like one model on the CPU.
torch.manual_seed(0)
plain = nn.Sequential(
    nn.Embedding(11, 8), nn.Linear(8, 9), nn.LayerNorm(9), nn.GELU(), nn.Linear(9, 11)
)
model, ids = copy.deepcopy(plain).cuda(), torch.randint(11, (2, 6))
for layer in (model[1], model[4], model):
    fully_shard(layer)
for each, batch in ((plain, ids.flatten()), (model, ids[rank].cuda())):
    optimizer = torch.optim.AdamW(each.parameters(), 0.1)
    for _ in range(3):
        (
            optimizer.zero_grad(),
            nn.functional.cross_entropy(each(batch), batch).backward(),
            optimizer.step(),
        )
assert_close(
    [p.full_tensor().cpu() for p in model.parameters()],
    list(plain.parameters()),
    rtol=1e-3,
    atol=1e-3,
)

# Uneven collectives, and products with a float32 result.
x = torch.arange(16.0, device="cuda") + rank
parts = [x.new_empty(3), x.new_empty(4)]
dist.all_gather(parts, x[: 3 + rank].clone())
assert torch.cat(parts).tolist() == [0, 1, 2, 1, 2, 3, 4]
dist.all_to_all_single(got := x.new_empty(2 + 2 * rank), x[:3], [1 + rank] * 2, [1, 2])
assert got.tolist() == [[0, 1], [1, 2, 2, 3]][rank]
a = torch.randn(5, 64, device="cuda").bfloat16()
assert_close(torch.mm(a, a.T, out_dtype=torch.float32), a.float() @ a.float().T)

# A 16-bit product is rounded before it is added, except to a bias that is fused.
product, bias = a.float() @ a.float().T, a[0, :5]
assert torch.equal(torch.addmm(bias, a, a.T), (product + bias).bfloat16())
torch.addmm(bias, a, a.T, out=(strided := a.new_empty(5, 8)[:, :5]))
assert torch.equal(strided, product.bfloat16() + bias)

# FP8 products.
left, right = a.to(torch.float8_e5m2), a.repeat(4, 1).to(torch.float8_e4m3fn)
scales = x[2], x[3]
found = torch._scaled_mm(left, right[:16].T, *scales, out_dtype=torch.float32)
assert_close(found, left.float() @ right[:16].float().T * (x[2] * x[3]))
raises("divisible by 16", lambda: torch._scaled_mm(left, right.T, *scales))
raises("column-major", lambda: torch._scaled_mm(left, right[:16].T.contiguous(), *scales))
raises("two Float8_e5m2", lambda: torch._scaled_mm(left, right[:16].to(left.dtype).T, *scales))

# An assert's text travels as a kernel's argument.
torch._assert_async(x[1] > 0, "a" * 254)
raises("smaller than 255", lambda: torch._assert_async(x[1] > 0, "a" * 255))

# A missing wait, a stray CPU tensor, and the host's waits.
work = dist.all_reduce(total := torch.ones(4, device="cuda"), async_op=True)
early = total.clone()
work.wait()
assert (early.tolist(), total.tolist()) == ([1] * 4, [2] * 4)
raises("same device", lambda: x + torch.ones(16))
raises("cannot be accessed", lambda: double[(1,)](torch.ones(16), x, 16))
raises("No backend type", lambda: dist.all_reduce(torch.ones(1)))
waits = [
    x.tolist,
    x[0].item,
    x.nonzero,
    lambda: x[x > 0],
    lambda: torch.tensor([1], device="cuda"),
    lambda: x.sort()[0] + 1,
]
assert list(map(syncs, waits)) == [1, 1, 1, 1, 1, 0]

# gloo copies a tensor to the host for most collectives, but not for DTensor's all-gather.
gloo = dist.new_group(backend="gloo")
dist.all_gather_into_tensor(both := x.new_empty(2), x[:1], group=gloo)
assert both.tolist() == [0, 1]
raises("device pointer", lambda: funcol.all_gather_tensor(x, 0, gloo).tolist())
raises("device pointer", lambda: dist.send(x, 1 - rank, group=gloo))

# A graph replays ATen's kernels, Triton's and NCCL's, and refuses a wait.
double[(1,)](x, out := torch.empty_like(x), 16)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    double[(1,)](x + 1, out, 16)
    dist.all_reduce(out)
x.zero_(), graph.replay()
assert out.tolist() == [4] * 16
graph.reset()
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    raises("capturing", (x + 1).tolist)

# A dry run counts real shapes.
with cudarun.dry():
    before, big = cudarun.counts(), torch.empty(65536, 65536, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats(), big @ big
    assert (cudarun.counts() - before)[:3] == (
        1,
        6 * 2**32,
        2**49,
    ) and torch.cuda.max_memory_allocated() >> 30 == 16
dist.destroy_process_group()
print(f"cudarun holds on torch {torch.__version__}")

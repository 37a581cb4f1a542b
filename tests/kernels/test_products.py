"""The head's matrix products: their float32 sums, and what they ask of cuBLAS."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from heads import fused, head, leaves_on
from shardloss._contract.options import Options
from shardloss._contract.tensors import Targets
from shardloss._engine.call import Call, kernels_for
from shardloss._engine.head import products


@pytest.mark.parametrize(
    "shape", [(1, 1), (17, 3), (3, 16), (5, 50), (2, 4112), (0, 32), (9000, 1)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_sum_is_rounded_once(device, shape, dtype):
    """Small integers keep float32 exact, while each product has more digits than 16 bits."""
    a, b = torch.randint(-40, 41, (5, shape[0], 70)), torch.randint(-40, 41, (5, 70, shape[1]))
    result = torch.full(shape, torch.nan, dtype=dtype, device=device)
    total, call = products.Sum(result, wide=True), Call(Options(), Targets(a.to(device)))
    for index, (left, right) in enumerate(zip(a, b, strict=True)):
        total.add(slice(None), left.to(result), right.to(result), is_first=index == 0)
    total.finish(kernels_for(call, dtype, 1), torch.tensor(0.375, device=device))
    assert torch.equal(result.cpu(), ((a @ b).sum(0) * 0.375).to(dtype))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_an_odd_width_leaves_only_thin_products_unaligned(reduction):
    thick = []

    class CommDebugMode(TorchDispatchMode):  # by this name, shardloss runs as it does unwatched
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                matrices = [*args[-2:], kwargs["out"]]
                if min(size for matrix in matrices for size in matrix.shape) >= 8:
                    thick.extend(matrices)
            return op(*args, **(kwargs or {}))

    tensors, target = head(50, hidden=16, classes=1101, bias=False)
    with CommDebugMode():
        leaves = leaves_on("cpu", tensors)
        fused("cross_entropy", leaves, target, chunk_size=20, reduction=reduction).sum().backward()
    assert len(thick) >= 18
    for matrix in thick:
        extent = matrix.shape[matrix.stride().index(1)]
        assert extent % 8 == max(matrix.stride()) % 8 == matrix.storage_offset() % 8 == 0

"""The head's matrix products: their float32 sums, and what they ask of cuBLAS."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from heads import fused, head, leaves_on
from shardloss._engine.head import products


@pytest.mark.parametrize("rows", [1, 15, 16, 17, 100, 2049])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_sum_is_rounded_once(rows, dtype):
    """Small integers keep float32 exact, while each product has more digits than `dtype`."""
    a, b = torch.randint(-40, 41, (5, rows, 70)), torch.randint(-40, 41, (5, 70, 3))
    result = torch.full((rows, 3), torch.nan, dtype=dtype)
    total = products.Sum(result, terms=5)
    for left, right in zip(a, b, strict=True):
        total.add(left.to(dtype), right.to(dtype))
    total.finish(torch.tensor(0.375))
    assert torch.equal(result, ((a @ b).sum(0) * 0.375).to(dtype))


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

"""The head's matrix products: their float32 sums, and what they ask of cuBLAS."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from heads import fused, head, in_blocks_of, leaves_on
from shardloss._buffer.options import Options
from shardloss._buffer.tensors import Targets
from shardloss._head import products
from shardloss._loss.call import Call, kernels_for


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


@pytest.mark.parametrize("classes", [48, 40])
def test_recomputed_logits_have_the_layout_of_the_first_ones(classes):
    """cuBLAS adds a bias within the product only if the logits are contiguous."""
    (tensors, target), layouts, project = head(12, classes=classes), [], products.project

    def watched(out, *factors):
        layouts.append((out.shape, out.is_contiguous()))
        project(out, *factors)

    with (
        mock.patch.object(products, "project", watched),
        in_blocks_of(16),
    ):
        stats = fused("token_stats", leaves_on("cpu", tensors), target.abs() % 40, chunk_size=6)
        forward, layouts[:] = sorted(layouts), []
        stats.logprob.sum().backward()
    assert sorted(layouts) == forward and len(forward) == 6


def test_a_factor_for_each_row(device):
    for wide in (False, True):
        a, b = torch.randint(-4, 5, (5, 6)), torch.randint(-4, 5, (6, 40))
        result, factor = torch.empty(5, 40, dtype=torch.bfloat16, device=device), torch.randn(5)
        total, call = products.Sum(result, wide), Call(Options(), Targets(a.to(device)))
        total.add(slice(None), a.to(result), b.to(result), is_first=True)
        total.finish(kernels_for(call, result.dtype, 1), factor.to(device))
        assert torch.equal(result.cpu(), (a @ b * factor[:, None]).bfloat16())

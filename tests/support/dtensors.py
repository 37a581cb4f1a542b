"""Making DTensors, and checking a function of them under `loss_parallel()`."""

from torch.distributed.tensor import distribute_tensor

import oracle
import shardloss
from oracle import Expected, batch
from ranks import counted_collectives


def spread(tensor, mesh, *placements):
    """Every rank holds `tensor` already, so nothing is sent."""
    tensor = tensor.detach().to(mesh.device_type, copy=True)
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def classes_second(*shape, **options):
    if len(shape) == 1:
        return batch(*shape, **options)
    logits, target = batch(shape[0], *shape[2:], shape[1], **options)
    return logits.movedim(-1, 1).contiguous(), target


def check_in_context(function, logits, mesh, *placements, target=None):
    """`function(logits[, target])` on a DTensor against the same on the whole tensor."""
    others = [] if target is None else [target]
    expected = Expected(lambda x: function(x, *(oracle.whole(t).cpu() for t in others)), logits)
    leaf = spread(logits, mesh, *placements).requires_grad_()
    with shardloss.loss_parallel(), counted_collectives() as collectives:
        result = function(leaf, *(t.to(mesh.device_type) for t in others))
    oracle.backward(result)
    assert set(collectives) <= {"all_reduce"}
    assert leaf.grad.placements == leaf.placements
    expected.check_result(result)
    expected.check_gradient(leaf.grad)
    return result, collectives

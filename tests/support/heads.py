"""Random heads, and their right values."""

from unittest import mock

import torch
import torch.nn.functional as F

import oracle
import shardloss
from oracle import Expected, batch
from shardloss._head import schedule


def head(*tokens, hidden=16, classes=21, dtype=torch.float32, bias=True):
    tensors = [torch.randn(*tokens, hidden), torch.randn(classes, hidden) / hidden**0.5]
    tensors += [torch.randn(classes)] * bias
    return [t.to(dtype) for t in tensors], batch(*tokens, classes, classes=classes - 2)[1]


def unfused(name, target, tensors, scale=1.0, **options):
    """The yardstick is the unfused loss on logits of the tensors' own dtype."""

    def function(*leaves):
        logits = F.linear(*leaves)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return getattr(oracle, name)(logits, target, **options)

    return Expected(function, *tensors, scale=scale, stock_dtype=tensors[0].dtype)


def fused(name, leaves, target, **options):
    bias = leaves[2] if len(leaves) > 2 else None
    device = leaves[0].device
    return getattr(shardloss, f"linear_{name}")(
        *leaves[:2], target.to(device), linear_bias=bias, **oracle.on(device, options)
    )


def in_blocks_of(classes):
    """Gives results per token the blocks that only large heads get."""
    real = schedule._for_replicated_tokens

    def forced(shape, chunk, width):
        return real(shape, chunk, width)[0], classes if shape.per_token else width

    return mock.patch.object(schedule, "_for_replicated_tokens", forced)


def leaves_on(device, tensors):
    return [t.to(device, copy=True).requires_grad_() for t in tensors]


def check_all(expected, result, leaves, scale=1.0):
    oracle.backward(result, scale)
    expected.check_result(result)
    for index, leaf in enumerate(leaves):
        assert leaf.grad.dtype == leaf.dtype
        expected.check_gradient(leaf.grad, index)

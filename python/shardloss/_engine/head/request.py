"""What is known of a head's step when autograd records the call."""

from typing import NamedTuple

import torch

from shardloss import _torch_private
from shardloss._engine.call import Call
from shardloss._engine.head.precision import Precision
from shardloss._engine.head.projection import Head


class Request(NamedTuple):
    dtype: torch.dtype  # of the products
    needs_input: bool  # a gradient
    needs_weight: bool
    needs_bias: bool
    in_checkpoint: bool
    early: bool  # see `schedule.Shared`
    traced: bool
    float32_grads: bool = False  # the weight's `grad_dtype` asks for them

    def needs_any(self) -> bool:
        return self.needs_input or self.needs_weight or self.needs_bias


def make_request(call: Call, dtype: torch.dtype, head: Head, is_sum: bool, traced: bool) -> Request:
    grad_mode = torch.is_grad_enabled()
    input, weight, bias = (grad_mode and x is not None and x.requires_grad for x in head)
    in_checkpoint = grad_mode and _torch_private.in_checkpoint()
    # A checkpoint would keep early gradients, and form them a second time.
    early = is_sum and (input or weight or bias) and not in_checkpoint
    early = early and call.support is None and Precision(dtype).can_accumulate(call)
    float32_grads = not traced and weight and head.weight.is_leaf
    float32_grads = float32_grads and head.weight.grad_dtype == torch.float32  # type: ignore[attr-defined]
    return Request(dtype, input, weight, bias, in_checkpoint, early, traced, float32_grads)

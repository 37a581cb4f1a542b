"""The dtypes of a head's products, and the range that float16 leaves its gradients."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._engine.call import Call

_FLOAT16_TOP = 2.0**15
_MOST_HEADROOM = 32.0


def _z_loss_bound(call: Call) -> float:
    """The most that z-loss can add to the gradient of a float16 logit."""
    options, scheduled = call.options, call.scheduled
    if scheduled is not None and (options.loss.z_loss or "z_loss" in scheduled.names):
        return math.inf
    largest_logit = options.softcap or torch.finfo(torch.float16).max * options.logit_scale
    return 2 * options.loss.z_loss * (largest_logit + 24 * math.log(2))


def _class_weight_bound(call: Call) -> Tensor | float:
    """The same for the loss itself. A class that is no target counts only in the smoothing."""
    (target, weight, _), options = call.targets, call.options
    if weight is None or not (weight.numel() and target.numel()):
        return 1.0
    weight = weight[: options.valid_vocab_size].abs()
    of_targets = weight[target.clamp(0, len(weight) - 1)] * (target != options.ignore_index)
    return (of_targets.max() + options.loss.label_smoothing * weight.mean()).clamp(min=1e-12)


class Precision(NamedTuple):
    operand: torch.dtype  # of the products' factors, and so of the logits' gradient

    def logits(self, call: Call) -> torch.dtype:
        return torch.promote_types(self.operand, call.options.head.logits_dtype or self.operand)

    @property
    def is_float16(self) -> bool:
        """Its gradients need the loss scale, which only the backward pass brings."""
        return self.operand == torch.float16

    def can_accumulate(self, call: Call) -> bool:
        """Whether a sum's gradients can be formed before their factor is known."""
        if not self.is_float16:
            return True
        has_one_unit = call.options.kind == "cross_entropy" and not call.options.head.data_parallel
        return has_one_unit and _z_loss_bound(call) <= _MOST_HEADROOM

    def one(self, call: Call) -> Tensor:
        dtype = torch.float64 if self.operand == torch.float64 else torch.float32
        return call.targets.target.new_ones((), dtype=dtype)

    def unit(self, call: Call) -> Tensor:
        """What stands in for that factor. In float16 it raises them to the top of their range."""
        one = self.one(call)
        if not self.is_float16:
            return one
        bound = one * (_class_weight_bound(call) + _z_loss_bound(call)) * call.options.logit_scale
        return (_FLOAT16_TOP / bound).log2().floor().exp2()

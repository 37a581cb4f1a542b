"""One call on a head: what the caller asks for, and what follows from that and from its tokens."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._backends import Kernels
from shardloss._buffer.options import Options
from shardloss._head import schedule
from shardloss._head.objectives import Objective, TokenLoss, TokenLossObjective, total_weight
from shardloss._head.products import STUDENT, TEACHER, Head, Projection
from shardloss._head.schedule import Schedule
from shardloss._head.tokens import ReplicatedTokens, Tokens
from shardloss._loss.call import Call, kernels_for

_FLOAT16_TOP = 2.0**15
_MOST_HEADROOM = 32.0  # that z-loss may take of float16's range
# Frozen heads whose entropy or log-sum-exp has had a gradient. Their forward passes form none.
_recomputing_heads = set[Hashable]()


def _z_loss_bound(options: Options) -> float:
    """Return the most that z-loss can add to the gradient of a float16 logit."""
    if options.scheduled and (options.z_loss or "z_loss" in options.scheduled):
        return math.inf
    largest_logit = options.softcap or torch.finfo(torch.float16).max * options.logit_scale
    return 2 * options.z_loss * (largest_logit + 24 * math.log(2))


def _class_weight_bound(call: Call) -> Tensor | float:
    """Return the largest class weight that multiplies a logit's gradient."""
    target, weight, _ = call.targets
    options = call.options
    if weight is None or not (weight.numel() and target.numel()):
        return 1.0
    weight = weight[: options.valid_vocab_size].abs()
    of_targets = weight[target.clamp(0, len(weight) - 1)] * (target != options.ignore_index)
    # A class that is no target counts only in the smoothing.
    return (of_targets.max() + options.label_smoothing * weight.mean()).clamp(min=1e-12)


def lack_of_fp8(weight: Tensor, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64:
        return "takes float32, bfloat16 or float16 heads, got float64"
    if weight.is_cpu or weight.is_meta:
        return None
    is_nvidia = weight.is_cuda and torch.version.cuda is not None
    if is_nvidia and torch.cuda.get_device_capability(weight.device) >= (8, 9):
        return None
    name = torch.cuda.get_device_name(weight.device) if weight.is_cuda else weight.device
    return f"needs an NVIDIA GPU with FP8, from compute capability 8.9 on, but this is {name}"


def _use_of(call: Call, head: Head) -> Hashable:
    """Return what tells this use of a head from others, from step to step."""
    return call.options.entropy, call.options.argmax, head.weight.shape


@dataclass(frozen=True)
class Request:
    """A call on a head, with local tensors. A tracer, which cannot count tokens, has only this."""

    call: Call
    dtype: torch.dtype  # of the matmuls' operands, and so of the logits' gradient
    head: Head
    teacher: Head | None
    objective: Objective
    needs_grad: Sequence[bool]  # for each of the head's tensors
    in_forward: bool  # this is the forward pass, and forms the gradients up to a factor
    in_checkpoint: bool
    traced: bool
    float32_grads: Sequence[bool] = (False,) * len(Head._fields)  # as `grad_dtype` asks

    def refusal(self) -> str | None:
        """It may concern this rank alone, so it must not be raised before the all-reduce."""
        if self.call.options.fp8_backward and (lack := lack_of_fp8(self.head.weight, self.dtype)):
            return f"fp8_backward=True {lack}"
        return self.head.shape_error(STUDENT) or (
            self.teacher and self.teacher.shape_error(TEACHER)
        )

    def on_replicated_tokens(self) -> "Step":
        return Step(**vars(self), tokens=ReplicatedTokens(self.call))


def make_request(
    call: Call,
    dtype: torch.dtype,
    head: Head,
    teacher: Head | None,
    loss: TokenLoss | None,
    traced: bool,
) -> Request:
    """Read what only the caller's thread knows: the grad mode, and any checkpoint."""
    objective = Objective(call, dtype) if loss is None else TokenLossObjective(call, dtype, loss)
    options = call.options
    grad_mode = torch.is_grad_enabled()
    grads = [grad_mode and tensor is not None and tensor.requires_grad for tensor in head]
    is_frozen = not any(grads[1:])
    in_checkpoint = grad_mode and _torch_private.in_checkpoint()
    # A checkpoint would keep the gradients, and form them a second time.
    in_forward = any(grads) and not in_checkpoint and call.support is None
    if dtype == torch.float16:  # the loss scale is unknown, so one number must fit all into range
        in_forward &= is_frozen and objective.name != "loss_fn" and options.kind != "distillation"
        in_forward &= call.targets.temperature is None and not options.data_parallel
        in_forward &= _z_loss_bound(options) <= _MOST_HEADROOM
    if in_forward and not objective.is_sum:
        # A token's input gradient is one row times its upstream gradient, if it has just one.
        in_forward = is_frozen and call.ids is None and not traced
        in_forward = in_forward and _use_of(call, head) not in _recomputing_heads
    float32_grads = [
        needed and not traced and tensor.is_leaf and tensor.grad_dtype == torch.float32  # type: ignore[union-attr]
        for tensor, needed in zip(head, grads, strict=True)
    ]
    return Request(
        call,
        dtype,
        head,
        teacher,
        objective,
        grads,
        in_forward,
        in_checkpoint,
        traced,
        float32_grads,
    )


@dataclass(frozen=True, kw_only=True)
class Step(Request):
    """A request with its tokens. Each pass has its own copy, and so its own cached properties."""

    tokens: Tokens

    def recompute_from_now_on(self) -> None:
        _recomputing_heads.add(_use_of(self.call, self.head))

    def one(self) -> Tensor:
        dtype = torch.promote_types(self.dtype, torch.float32)
        return self.call.targets.target.new_ones((), dtype=dtype)

    def provisional_divisor(self) -> Tensor:
        """Return what divides the gradients in the forward pass, until their factor is known.

        In float16 it fills their range. A mean takes its own, so an upstream gradient of 1 costs no
        further rounding.
        """
        call = self.call
        options = self.call.options
        if self.dtype == torch.float16:
            bound = self.one() * (_class_weight_bound(call) + _z_loss_bound(options))
            bound *= options.logit_scale / options.temperature / _FLOAT16_TOP
            return bound.log2().ceil().exp2()
        if self.objective.name != "mean":
            return self.one()
        total = total_weight(call, self.tokens, self.dtype)
        return total if call.targets.weight is None else total.where(total != 0, 1)

    def logits_dtype(self, operands: torch.dtype) -> torch.dtype:
        return torch.promote_types(operands, self.call.options.logits_dtype or operands)

    @cached_property
    def _shard(self) -> tuple[torch.dtype, int, int | None, str | None]:
        widths = len(self.head.weight), self.teacher and len(self.teacher.weight)
        return self.logits_dtype(self.dtype), *widths, self.refusal()

    @cached_property
    def shard_kernels(self) -> Kernels:
        return kernels_for(self.call, *self._shard)

    def kernels(self, call: Call, classes: slice) -> Kernels:
        return kernels_for(call, *self._shard, (classes.start, classes.stop))

    @cached_property
    def rows(self) -> slice:
        return slice(0, self.tokens.row_count)

    @cached_property
    def classes(self) -> slice:
        return slice(0, self.shard_kernels.plan.valid_width)

    @cached_property
    def projections(self) -> list[Projection]:
        """The student's, and any teacher's."""
        heads = [(self.head, self.dtype)]
        heads += [(self.teacher, self.teacher.weight.dtype)] if self.teacher else []
        return [Projection(head, self.classes.stop, dtype) for head, dtype in heads]

    @property
    def is_widened(self) -> bool:
        """Whether the logits are dense and wider than their gradient."""
        is_asked = self.call.options.logits_dtype is not None
        return is_asked and self.dtype.itemsize == 2 and self.call.support is None

    @cached_property
    def schedule(self) -> Schedule:
        call = self.call
        options = self.call.options
        width = len(self.head.weight)
        work = schedule.Workload(
            tokens=self.tokens.padded_count,
            selected=self.rows.stop,
            hidden=self.head.input.shape[-1],
            classes=-(-options.vocab_size // call.world()) if options.vocab_size else width,
            world=call.world(),
            on_cpu=call.targets.target.is_cpu,
            itemsize=self.dtype.itemsize,
            chunk_size=options.chunk_size,
            per_token=options.reduction == "none",
            data_parallel=options.data_parallel is not None,
            widened=self.is_widened,
            sparse=call.support is not None,
            heads=len(self.projections),
        )
        trains_weight = self.needs_grad[1]
        return schedule.make_schedule(work, self.classes.stop, trains_weight, self.objective.is_sum)

    def inputs(self, rows: slice, for_gradients: bool) -> list[Tensor]:
        """Return the student's hidden states, and any teacher's."""
        _, weight, _, low_rank = self.needs_grad
        masks = [for_gradients and (weight or low_rank), False]
        return [
            self.tokens.inputs(projection.input, rows, projection.dtype, masked)
            for projection, masked in zip(self.projections, masks, strict=False)
        ]

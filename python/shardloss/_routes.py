"""What PyTorch's loss functions do with class-sharded DTensors under `loss_parallel()`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardloss import _calls, _checks, _torch_private, _unfused
from shardloss._context import loss_parallel
from shardloss._dtensor import LogitsFrame, axes_sharding, logits_frame
from shardloss._frame import Frame
from shardloss._head_passes import Head
from shardloss._options import Options, checked_reduction, make_options

_REDUCTIONS = ("none", "mean", "sum")  # in the order of ATen's numbers


@functools.lru_cache(maxsize=64)
def _cached_options(reduction: int, ignore_index: int, label_smoothing: float) -> Options:
    return make_options(_REDUCTIONS[reduction], ignore_index, label_smoothing=label_smoothing)


def _aten_options(reduction: int, ignore_index: int, label_smoothing: float) -> Options:
    # `int` pins a symbolic ignore_index, which could not be hashed.
    return _cached_options(reduction, int(ignore_index), label_smoothing)


def _class_dim(logits: Tensor) -> int:
    return 1 if logits.dim() > 1 else 0


def _adjust(frame: Frame, dtype: torch.dtype, like: Tensor) -> None:
    """Gives the result PyTorch's dtype, and lets a checkpoint recompute after the context."""
    frame.result_dtype = dtype
    if _checks.autocasts(like):
        frame.result_dtype = torch.promote_types(dtype, torch.float32)
    if not torch.compiler.is_compiling() and _torch_private.saved_tensor_hooks_active():
        frame.resume = loss_parallel


def _frame(logits: Tensor, dim: int, output: str) -> LogitsFrame:
    _checks.check_rows("logits", logits)
    try:
        frame = logits_frame(logits, dim, output)
    except ValueError as error:
        raise ValueError(f"under loss_parallel(), {error}") from None
    _adjust(frame, logits.dtype, logits)
    return frame


def _index_target(logits: Tensor, target: Tensor) -> Tensor:
    # PyTorch also takes a target of shape (1,) for a single row.
    return target.squeeze(0) if logits.dim() == 1 and target.shape == (1,) else target


def _cross_entropy(
    logits: DTensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    dim = _class_dim(logits)
    options = _aten_options(reduction, ignore_index, label_smoothing)
    frame = _frame(logits, dim, options.output)
    if frame.class_axis is None:
        raise ValueError(
            f"loss_parallel() needs logits that are sharded on the class dimension ({dim}), got "
            f"placements {logits.placements}. Shard them so, or call the loss outside the context"
        )
    if target.is_floating_point() and target.shape == logits.shape:
        return _unfused.soft_cross_entropy(logits, target, weight, options, frame)
    target = _index_target(logits, target)
    tokens = _checks.make_tokens(frame, logits, frame.token_shape, target, weight, None)
    return _calls.on_logits(logits, frame, tokens, options)[0]


def _log_softmax(logits: DTensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    if not -logits.dim() <= dim < logits.dim() or not _is_class_sharded(logits, dim):
        return NotImplemented
    return _unfused.log_softmax(logits, dtype or logits.dtype, _frame(logits, dim, "none"))


def _nll_loss(
    logprobs: DTensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
) -> Any:
    if not _is_class_sharded(logprobs, _class_dim(logprobs)):
        return NotImplemented
    options = _aten_options(reduction, ignore_index, 0.0)
    frame = _frame(logprobs, _class_dim(logprobs), options.output)
    target = _index_target(logprobs, target)
    tokens = _checks.make_tokens(frame, logprobs, frame.token_shape, target, weight, None)
    return _unfused.nll_loss(logprobs, tokens, options, frame)


def _is_class_sharded(tensor: DTensor, dim: int) -> bool:
    return (
        len(axes_sharding(tensor.placements, tensor.dim(), dim)) == 1
        and tensor.is_floating_point()
        and not any(placement.is_partial() for placement in tensor.placements)
    )


def _fused_head(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`F.linear_cross_entropy` is Python alone, so there is no op to register for."""

    def linear_cross_entropy(
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        *,
        linear_bias: Tensor | None = None,
        weight: Tensor | None = None,
        reduction: str = "mean",
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: Any = None,
    ) -> Tensor:
        sharded = isinstance(linear_weight, DTensor) and bool(
            axes_sharding(linear_weight.placements, linear_weight.dim(), 0)
        )
        if not sharded or linear_weight.dim() != 2 or target.is_floating_point():
            # Without `options`, that is a product and then the sharded `F.cross_entropy`.
            return stock(
                input,
                linear_weight,
                target,
                linear_bias=linear_bias,
                weight=weight,
                reduction=reduction,
                ignore_index=ignore_index,
                label_smoothing=label_smoothing,
                options=None if sharded else options,
            )
        ours = make_options(
            checked_reduction(reduction),
            -100 if ignore_index is None else ignore_index,
            label_smoothing=label_smoothing,
        )
        loss: Tensor = _calls.on_head(
            Head(input, linear_weight, linear_bias),
            (target, weight, None),
            ours,
            (None, None, None),
            getattr(options, "batch_chunk_size", None),
            True,
            lambda frame, dtype: _adjust(frame, dtype, input),
        )[0]
        return loss

    return linear_cross_entropy


_OVERRIDES = _torch_private.Overrides(
    _torch_private.Override(torch.ops.aten.cross_entropy_loss.default, _cross_entropy),
    _torch_private.Override(torch.ops.aten.log_softmax.int, _log_softmax),
    _torch_private.Override(torch.ops.aten.nll_loss_nd.default, _nll_loss),
)
_cached_fused_head = functools.cache(_fused_head)


def install() -> Callable[[], None]:
    """Returns the function that undoes it."""
    _OVERRIDES.install()
    functions, name = vars(F), "linear_cross_entropy"
    if name not in functions:
        return _OVERRIDES.remove
    stock = functions[name]
    functions[name] = _cached_fused_head(stock)

    def remove() -> None:
        functions[name] = stock
        _OVERRIDES.remove()

    return remove

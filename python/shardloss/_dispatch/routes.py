"""What PyTorch's loss functions do with class-sharded DTensors under `loss_parallel()`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardloss import _torch_private
from shardloss._api import checks, prepare
from shardloss._buffer.options import Options, make_options
from shardloss._buffer.tensors import Targets
from shardloss._dispatch import activation, unfused
from shardloss._dtensor.placement import LogitsOnMesh, axes_sharding
from shardloss._loss.call import Call
from shardloss._loss.function import logits_loss

_REDUCTIONS = ("none", "mean", "sum")  # in the order of ATen's numbers
_library = torch.library.Library("aten", "IMPL")


def _has_entered() -> bool:
    """Autograd's threads, which recompute checkpoints, work for whoever called backward."""
    return activation.this_thread_inside() or _torch_private.in_backward()


def _is_ours(tensor: Tensor) -> bool:
    """Other threads are served too, but the graphs that they trace stay as they would be."""
    if not (activation.threads and isinstance(tensor, DTensor)):
        return False
    return _has_entered() or type(_torch_private.local_of(tensor)) is Tensor


def _class_dim(logits: Tensor) -> int:
    return 1 if logits.dim() > 1 else 0


def _is_class_sharded(tensor: DTensor, dim: int) -> bool:
    return (
        len(axes_sharding(tensor, dim)) == 1
        and tensor.is_floating_point()
        and not any(placement.is_partial() for placement in tensor.placements)
    )


def _resuming() -> Any:
    """Let a checkpoint that holds these operations recompute them after the context has ended."""
    hooks = None if torch.compiler.is_dynamo_compiling() else _torch_private.saved_tensor_hooks()
    if hooks is None:
        return nullcontext()
    pack, unpack = hooks
    return torch.autograd.graph.saved_tensors_hooks(pack, activation.inside()(unpack))


def _result_dtype(like: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of PyTorch's own result."""
    return torch.promote_types(dtype, torch.float32) if checks.autocasts(like) else dtype


def _layout(logits: DTensor, dim: int, options: Options, dtype: torch.dtype) -> LogitsOnMesh:
    checks.check_rows("logits", logits)
    try:
        layout = LogitsOnMesh(logits, dim, options, None)
    except ValueError as error:
        raise ValueError(f"under loss_parallel(), {error}") from None
    layout.result_dtype = _result_dtype(logits, dtype)
    return layout


def _options(reduction: int, ignore_index: int, label_smoothing: float = 0.0) -> Options:
    return make_options(
        reduction=_REDUCTIONS[reduction], ignore_index=ignore_index, label_smoothing=label_smoothing
    )


def _call(layout: LogitsOnMesh, logits: Tensor, target: Tensor, weight: Tensor | None) -> Call:
    if logits.dim() == 1 and target.shape == (1,):  # PyTorch takes that for a single row
        target = target.squeeze(0)
    given = Targets(target, weight)
    return layout.call(checks.local_targets(layout, logits, layout.token_shape, given))


def _cross_entropy(
    logits: DTensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    if not _is_ours(logits):
        return NotImplemented
    dim = _class_dim(logits)
    if not (activation.this_thread_inside() or _is_class_sharded(logits, dim)):
        return NotImplemented
    options = _options(reduction, ignore_index, label_smoothing)
    soft = target.is_floating_point() and target.shape == logits.shape
    dtype = torch.promote_types(logits.dtype, target.dtype) if soft else logits.dtype
    layout = _layout(logits, dim, options, dtype)
    if layout.class_axis is None:
        raise ValueError(
            f"loss_parallel() needs logits that are sharded on the class dimension ({dim}), got "
            f"placements {logits.placements}. Shard them so, or call the loss outside the context"
        )
    with _resuming():
        if soft:
            return unfused.soft_cross_entropy(layout, logits, target, weight)
        call = _call(layout, logits, target, weight)
        return layout.result(logits_loss(call, layout.activation("logits", logits)).value)


def _log_softmax(logits: DTensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    if _is_ours(logits) and -logits.dim() <= dim < logits.dim() and _is_class_sharded(logits, dim):
        layout = _layout(logits, dim, Options(), logits.dtype)
        with _resuming():
            return layout.like_logits(unfused.log_softmax(layout, logits, dtype or logits.dtype))
    return NotImplemented


def _nll_loss(
    logprobs: DTensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
) -> Any:
    if not (_is_ours(logprobs) and _is_class_sharded(logprobs, _class_dim(logprobs))):
        return NotImplemented
    options = _options(reduction, ignore_index)
    layout = _layout(logprobs, _class_dim(logprobs), options, logprobs.dtype)
    with _resuming():
        return unfused.nll_loss(layout, logprobs, _call(layout, logprobs, target, weight))


@functools.cache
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
        sharded = isinstance(linear_weight, DTensor) and bool(axes_sharding(linear_weight, 0))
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
        with _resuming():
            return prepare.on_head(
                (input, linear_weight, linear_bias),
                target,
                weight=weight,
                reduction=reduction,
                ignore_index=ignore_index,
                label_smoothing=label_smoothing,
                chunk_size=getattr(options, "batch_chunk_size", None),
                result_dtype=_result_dtype(input, input.dtype),
            ).value

    return linear_cross_entropy


@contextmanager
def _swapped_head() -> Iterator[None]:
    stock = vars(F)["linear_cross_entropy"]
    vars(F)["linear_cross_entropy"] = _fused_head(stock)
    yield
    vars(F)["linear_cross_entropy"] = stock


def install() -> None:
    """Once and for good: taking a kernel back would free it under another thread's call."""
    aten = torch.ops.aten
    _torch_private.intercept(_library, aten.cross_entropy_loss.default, _cross_entropy)
    _torch_private.intercept(_library, aten.log_softmax.int, _log_softmax)
    _torch_private.intercept(_library, aten.nll_loss_nd.default, _nll_loss)
    if hasattr(F, "linear_cross_entropy"):
        activation.on_first_entry.append(_swapped_head)

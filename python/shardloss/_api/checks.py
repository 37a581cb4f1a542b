"""Checks of tensor arguments. They see no shard's width, so all ranks reach the same verdict."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._buffer.tensors import MAX_ROWS, Targets
from shardloss._dtensor.plain import Layout
from shardloss._head.products import Head

_FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def are_usual(logits: Tensor, target: Tensor | None) -> bool:
    """Return whether these pass every check and need no conversion, with no tracer at work.

    This spares most calls some twenty steps, or a tenth of their host time.
    """
    return (
        not torch.compiler.is_dynamo_compiling()
        and type(logits) is Tensor
        and type(target) is Tensor
        and not (_torch_private.mode_count() or _torch_private.pre_dispatch())
        and not (_torch_private.under_transform() or _torch_private.jit_trace())
        and logits.dtype in _FLOATS[:3]
        and target.dtype is torch.int64
        and logits.layout is target.layout is torch.strided
        and not (logits.is_nested or target.is_nested or logits.is_neg() or target.is_neg())
        and logits.device == target.device
        and logits.dim() > 0
        and logits.shape[:-1] == target.shape
        and target.is_contiguous()
        and target.numel() <= MAX_ROWS
    )


def check_tracers() -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    if _torch_private.under_transform():
        what = "torch.func transforms, such as grad, jvp and vmap. Use torch.autograd"
    elif _torch_private.jit_trace():
        what = "torch.jit.trace. Use torch.compile or torch.export"
    elif _torch_private.mode_count() and "LocalTensorMode" in _torch_private.tracing_modes():
        what = "LocalTensorMode, whose ranks are simulated. Use real ranks, such as gloo's"
    else:
        return
    raise NotImplementedError(f"shardloss does not support {what}")


def _check_tensor(name: str, tensor: object, like: Tensor | None) -> None:
    if not isinstance(tensor, Tensor):
        hint = ". torch.fx.symbolic_trace is not supported" * isinstance(tensor, torch.fx.Proxy)
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}{hint}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    if like is not None and tensor.device != like.device:
        raise ValueError(f"{name} must be on the device {like.device}, got {tensor.device}")


def check_floats(name: str, tensor: Tensor, like: Tensor | None = None) -> None:
    _check_tensor(name, tensor, like)
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {tensor.dtype}")


def check_rows(name: str, tensor: Tensor) -> None:
    check_tracers()
    check_floats(name, tensor)
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")


def _refuse_gradient(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad, but shardloss gives it none. Detach it")


def _check_constant(name: str, tensor: Tensor, like: Tensor) -> None:
    check_floats(name, tensor, like)
    _refuse_gradient(name, tensor)


def check_class_weights(weight: Tensor, like: Tensor) -> None:
    _check_constant("weight", weight, like)
    if weight.dim() != 1:
        raise ValueError(f"weight must have one entry per class, got shape {tuple(weight.shape)}")


def autocasts(tensor: Tensor) -> bool:
    if tensor.is_cpu or tensor.is_cuda:  # which is faster than asking for the device's type
        return torch.is_autocast_enabled("cpu" if tensor.is_cpu else "cuda")
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def refuse_swapped(input: Tensor, weight: Tensor, target: Tensor | None) -> None:
    """Liger takes the weight first. Then the target fits our weight, and not our input."""
    check_tracers()
    if not all(isinstance(x, Tensor) and x.dim() for x in (input, weight, target)):
        return
    assert target is not None
    if input.dim() != 2 or target.shape[0] == input.shape[0] or weight.dim() < 2:
        return
    if weight.shape[:-1] == target.shape[: weight.dim() - 1]:
        raise ValueError(
            f"input and linear_weight seem to be swapped: target has shape {tuple(target.shape)}, "
            f"which fits linear_weight {tuple(weight.shape)} and not input {tuple(input.shape)}. "
            "Pass the hidden states first, and the weight second"
        )


def check_head(head: Head, names: Sequence[str]) -> torch.dtype:
    """Return the dtype of the matmuls. Whether the shards' shapes fit, the ranks find out."""
    input, weight, bias, low_rank = head
    of_input, of_weight, of_bias = names
    check_rows(of_input, input)
    dtypes = [input.dtype]
    for matrix in (weight,) if low_rank is None else (weight, low_rank):
        check_floats(of_weight, matrix, input)
        if matrix.dim() != 2:
            raise ValueError(f"{of_weight} must be (classes, hidden), got {tuple(matrix.shape)}")
        dtypes.append(matrix.dtype)
    if bias is not None:
        check_floats(of_bias, bias, input)
        dtypes.append(bias.dtype)
    if autocasts(input) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(input.device.type)
    master = torch.float32 if input.element_size() == 2 else input.dtype
    if any(dtype not in (input.dtype, master) for dtype in dtypes):
        raise TypeError(
            f"outside autocast, {of_weight} and {of_bias} must have the dtype of {of_input}, or "
            f"float32 beside a 16-bit one, got {dtypes}"
        )
    return input.dtype


def check_integers(name: str, tensor: Tensor, like: Tensor, what: str = "class indices") -> None:
    _check_tensor(name, tensor, like)
    if tensor.dtype not in _INTEGERS:
        hint = (
            ". For probabilities, pass their logarithms to distillation_loss as the teacher's "
            "logits, or call F.cross_entropy on a DTensor under loss_parallel()"
        ) * (name == "target" and tensor.is_floating_point())
        raise TypeError(f"{name} must hold integer {what}, got {tensor.dtype}{hint}")


def check_teacher(name: str, teacher: Tensor, student: Tensor) -> None:
    check_floats(name, teacher, student)
    if teacher.dim() != student.dim() or teacher.shape[:-1] != student.shape[:-1]:
        raise ValueError(
            f"{name} must have the student's tokens, {tuple(student.shape[:-1])}, before its last "
            f"dimension, got shape {tuple(teacher.shape)}"
        )


def check_token_count(count: int) -> None:
    if count > MAX_ROWS:
        raise ValueError(f"a call takes at most {MAX_ROWS} tokens, got {count}")


def _broadcasts(tensor: Tensor, shape: Sequence[int]) -> bool:
    """Whether each of its first dimensions is the tokens', or 1."""
    return all(
        given == size or given == 1 for given, size in zip(tensor.shape, shape, strict=False)
    )


def _local_broadcast(layout: Layout, name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if tuple(tensor.shape[: len(shape)]) != tuple(shape):
        tensor = layout.whole(name, tensor).expand(*shape, *tensor.shape[len(shape) :])
    return layout.per_token(name, tensor)


def local_targets(layout: Layout, like: Tensor, shape: Sequence[int], given: Targets) -> Targets:
    """Check what goes with logits `like` of token shape `shape`, and take this rank's part.

    The target of `token_stats` may have one more dimension, for several ids.
    """
    target, weight, temperature = given
    check_integers("target", target, like)
    if layout.options.kind == "token_stats" and target.dim() and target.shape[:-1] == shape:
        if target.shape[-1] == 0:
            raise ValueError(
                f"target must hold at least one id per token, got {tuple(target.shape)}"
            )
    elif target.shape != shape:
        raise ValueError(
            f"target must have shape {tuple(shape)}, one class index per token, got "
            f"{tuple(target.shape)}"
        )
    target = layout.per_token("target", target).long().contiguous()
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    if weight is not None:
        check_class_weights(weight, like)
        weight = layout.whole("weight", weight).to(dtype).contiguous()
    if temperature is not None:
        _check_constant("temperature", temperature, like)
        if temperature.dim() not in (0, len(shape)) or not _broadcasts(temperature, shape):
            raise ValueError(
                f"temperature must be a number or have the tokens' shape {tuple(shape)}, in which "
                f"any size may be 1, got {tuple(temperature.shape)}"
            )
        temperature = (
            _local_broadcast(layout, "temperature", temperature, shape).to(dtype).contiguous()
        )
    return Targets(target, weight, temperature)


def local_per_token(layout: Layout, input: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """This rank's rows of each tensor, with the tokens in one dimension."""
    rows = []
    shape = input.shape[:-1]
    for index, tensor in enumerate(tensors):
        name = f"per_token[{index}]"
        _check_tensor(name, tensor, input)
        _refuse_gradient(name, tensor)
        if tensor.dim() < len(shape) or not _broadcasts(tensor, shape):
            raise ValueError(
                f"the shape of {name} must start with the tokens', {tuple(shape)}, in which any "
                f"size may be 1, got {tuple(tensor.shape)}"
            )
        local = _local_broadcast(layout, name, tensor, shape)[None].flatten(0, len(shape))
        rows.append(local.contiguous() if 0 in local.stride() else local)  # `loss_fn` may write
    return rows

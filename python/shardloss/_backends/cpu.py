"""The C++ kernels. `_address` checks every tensor that is not allocated here."""

import ctypes
import warnings
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

import shardloss._cpu_kernels as kernels
from shardloss._options import REDUCTIONS, TOKEN_STATS
from shardloss._plan import SAVED_FIELDS, TOTALS_FIELDS, Merged, Plan, Tokens, Upstream

DEVICES = ("cpu",)
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
# From this size on, malloc maps a buffer afresh, so the advice touches no one else's memory.
_HUGE_PAGE_BYTES = 32 << 20


def _use_torch_threads() -> None:
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        if function := getattr(ctypes.CDLL(str(path)), "torch_parallel_for", None):
            kernels.set_parallel_for(ctypes.cast(function, ctypes.c_void_p).value or 0)
            return
    warnings.warn(
        "shardloss did not find PyTorch's thread pool; its CPU kernels use one thread",
        RuntimeWarning,
        stacklevel=2,
    )


_use_torch_threads()
kernels.select(kernels.instruction_sets()[0])


def _address(
    name: str, tensor: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...], dense: bool = True
) -> int:
    if tensor is None:
        return 0
    fits = tensor.dtype == dtype and tensor.shape == shape and tensor.is_cpu and not tensor.is_neg()
    if not fits or (dense and not tensor.is_contiguous()):
        raise ValueError(
            f"the CPU kernels need {name} as a {'contiguous ' * dense}CPU tensor of {dtype} and "
            f"shape {tuple(shape)}, got {tensor.dtype}, {tuple(tensor.shape)} with strides "
            f"{tensor.stride()} on {tensor.device}"
        )
    address = tensor.data_ptr()
    # FSDP frees a tensor's storage and leaves its shape: the address then counts from null.
    if address == tensor.storage_offset() * dtype.itemsize and tensor.numel():
        raise ValueError(f"{name} has no memory behind it")
    return address


@lru_cache(maxsize=512)
def _plan_fields(plan: Plan) -> tuple[float, ...]:
    options = plan.options
    return (
        *(plan.rank, plan.world, plan.vocab_size, plan.classes, plan.start, plan.width, plan.live),
        *(plan.parts, plan.slot, plan.record, options.ignore_index),
        REDUCTIONS.index(options.output) if options.reduces else 0,
        *(options.output == TOKEN_STATS, options.entropy, options.argmax),
        *(plan.gain, plan.squash, options.label_smoothing, options.z_loss),
    )


def _call_fields(tokens: Tokens, plan: Plan, rows: int) -> tuple[float, ...]:
    target, weight, temperature = tokens
    weights = 0 if weight is None else max(weight.numel(), plan.classes)
    return (
        *_plan_fields(plan),
        rows,
        _address("target", target, torch.int64, (rows,)),
        _address("weight", weight, torch.float32, (weights,)),
        _address("temperature", temperature, torch.float32, (rows,)),
    )


def _rows_fields(name: str, tensor: Tensor, logits: Tensor, plan: Plan) -> tuple[int, ...]:
    outer, inner, _ = logits.shape
    address = _address(name, tensor, logits.dtype, (outer, inner, plan.width), dense=False)
    return address, inner, *tensor.stride()


def _upstream_fields(grad: Tensor | None, rows: int) -> tuple[int, int]:
    if grad is None or grad.dim() == 0:
        return _address("the upstream gradient", grad, torch.float32, ()), 0
    address = _address("the upstream gradient", grad, torch.float32, (rows,), dense=False)
    return address, grad.stride(0)


def _dtype_code(logits: Tensor) -> int:
    if logits.dtype not in _DTYPES:
        raise ValueError(f"the CPU kernels do not take logits of {logits.dtype}")
    return _DTYPES[logits.dtype]


def statistics(logits: Tensor, tokens: Tokens, plan: Plan) -> Tensor:
    rows = logits.shape[0] * logits.shape[1]
    buffer = logits.new_empty(plan.buffer_size(rows), dtype=torch.float32)
    kernels.statistics(
        *_call_fields(tokens, plan, rows),
        _dtype_code(logits),
        *_rows_fields("logits", logits, logits, plan),
        buffer.data_ptr(),
    )
    return buffer


def merge(buffer: Tensor, tokens: Tokens, plan: Plan) -> Merged:
    rows, options = tokens.target.shape[0], plan.options
    address = _address("the buffer", buffer, torch.float32, (plan.buffer_size(rows),))
    merged = Merged(
        value=buffer.new_empty(() if options.reduces else rows),
        logsumexp=buffer.new_empty(rows) if options.output == TOKEN_STATS else None,
        entropy=buffer.new_empty(rows) if options.entropy else None,
        argmax=buffer.new_empty(rows, dtype=torch.int64) if options.argmax else None,
        saved=buffer.new_empty((rows, SAVED_FIELDS)),
        totals=buffer.new_empty(TOTALS_FIELDS),
    )
    outputs = [0 if tensor is None else tensor.data_ptr() for tensor in merged]
    kernels.merge(*_call_fields(tokens, plan, rows), address, *outputs)
    return merged


def gradient(
    logits: Tensor,
    out: Tensor,
    tokens: Tokens,
    plan: Plan,
    saved: Tensor,
    upstream: Upstream,
    clear_ignored: bool = True,
) -> None:
    rows = logits.shape[0] * logits.shape[1]
    fields = (
        *_call_fields(tokens, plan, rows),
        _dtype_code(logits),
        *_rows_fields("logits", logits, logits, plan),
        *_rows_fields("the gradient", out, logits, plan),
        _address("the saved statistics", saved, torch.float32, (rows, SAVED_FIELDS)),
        *_upstream_fields(upstream.value, rows),
        *_upstream_fields(upstream.logsumexp, rows),
        *_upstream_fields(upstream.entropy, rows),
        _address("the totals", upstream.totals, torch.float32, (TOTALS_FIELDS,)),
        clear_ignored,
    )
    if out.nbytes >= _HUGE_PAGE_BYTES and out.data_ptr() != logits.data_ptr():
        kernels.prefer_huge_pages(out.data_ptr(), out.nbytes)
    if out.numel():
        kernels.gradient(*fields)

"""Tensors as the C++ kernels take them: checked addresses, and strides."""

import torch
from torch import Tensor

import shardloss._cpu_kernels as compiled
from shardloss._buffer import fields
from shardloss._buffer.plan import Plan
from shardloss._buffer.tensors import Targets, Upstream, row_strides
from shardloss._checks import faults, ledger
from shardloss._checks.ledger import Ledger

DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of `Dtype` in kernels.h
# From this size on, malloc maps a buffer afresh, so the advice touches no one else's memory.
_HUGE_PAGE_BYTES = 32 << 20


def address_of(
    name: str, tensor: Tensor | None, dtype: torch.dtype, count: int, dense: bool = True
) -> int:
    if tensor is None:
        return 0
    fits = tensor.dtype is dtype and tensor.numel() == count and tensor.is_cpu
    if not fits or tensor.is_neg() or (dense and not tensor.is_contiguous()):
        raise ValueError(
            f"the CPU kernels need {name} as a {'contiguous ' * dense}CPU tensor of {count} x "
            f"{dtype}, got {tensor.dtype}, {tuple(tensor.shape)} with strides {tensor.stride()} "
            f"on {tensor.device}"
        )
    address = tensor.data_ptr()
    # FSDP frees a tensor's storage and leaves its shape: the address then counts from null.
    if address == tensor.storage_offset() * dtype.itemsize and count:
        raise ValueError(f"{name} has no memory behind it")
    return address


def upstream_of(grad: Tensor | None, rows: int) -> tuple[int, int]:
    if grad is None:
        return 0, 0
    count, stride = (1, 0) if grad.dim() != 1 else (rows, grad.stride(0))
    return address_of("the upstream gradient", grad, torch.float32, count, dense=False), stride


def upstreams_of(upstream: Upstream, rows: int) -> tuple[int, ...]:
    value, logsumexp, entropy, _ = upstream
    return *upstream_of(value, rows), *upstream_of(logsumexp, rows), *upstream_of(entropy, rows)


def saved_of(saved: Tensor, count: int) -> int:
    return address_of("the saved statistics", saved, torch.float32, count)


def prepare_pages(out: Tensor, logits: Tensor) -> bool:
    """Returns whether there is a gradient to write."""
    if out.nbytes >= _HUGE_PAGE_BYTES and out.data_ptr() != logits.data_ptr():
        compiled.prefer_huge_pages(out.data_ptr(), out.nbytes)
    return out.numel() > 0


class Prepared:
    ledger: Ledger | None = None

    def __init__(self, plan: Plan, dtype: torch.dtype, device: torch.device) -> None:
        self.plan, self.dtype = plan, dtype
        self.described = compiled.describe(plan, fields, faults, ledger, DTYPES.index(dtype))

    def _with_notes(self, buffer: Tensor) -> Tensor:
        if self.ledger is not None:
            notes = self.ledger.notes.data_ptr()
            compiled.send_notes(self.described, notes, self.ledger.scope, buffer.data_ptr())
        return buffer

    def _call(self, targets: Targets, rows: int) -> tuple[bytes | int, ...]:
        target, weight, temperature = targets
        given = self.described, rows, address_of("target", target, torch.int64, rows)
        if weight is None and temperature is None:
            return *given, 0, 0
        weights = 0 if weight is None else max(weight.numel(), self.plan.classes)
        return (
            *given,
            address_of("weight", weight, torch.float32, weights),
            address_of("temperature", temperature, torch.float32, rows),
        )

    def _rows(
        self, name: str, tensor: Tensor, rows: int, dtype: torch.dtype | None = None
    ) -> tuple[int, ...]:
        if tensor.shape[-1] != self.plan.width:
            raise ValueError(f"{name} must be {self.plan.width} wide, got {tuple(tensor.shape)}")
        address = address_of(name, tensor, dtype or self.dtype, rows * self.plan.width, dense=False)
        return address, *row_strides(tensor)

    def _gradient_rows(self, out: Tensor, rows: int) -> tuple[int, ...]:
        """Float32 logits may have a 16-bit gradient."""
        dtype = out.dtype if self.dtype is torch.float32 and out.dtype in DTYPES else self.dtype
        return *self._rows("the gradient", out, rows, dtype), DTYPES.index(dtype)

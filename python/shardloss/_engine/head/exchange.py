"""How tokens reach a head's products, and how their results and gradients get back."""

import ctypes
import hashlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardloss._contract.tensors import Targets
from shardloss._engine.call import Call


def counts_for_free(target: Tensor) -> bool:
    return target.is_cpu


def _digest(ignored: Tensor) -> int:
    places = ctypes.string_at(ignored.data_ptr(), ignored.numel())
    return int.from_bytes(hashlib.blake2b(places, digest_size=6).digest(), "little")


class ReplicatedTokens:
    """Every rank has all tokens. The selected ones enter the products: all, or the counted ones."""

    def __init__(self, call: Call) -> None:
        target, options = call.targets.target, call.options
        self.group, self.shape, self.selected = call.group, target.shape, target.numel()
        self.sums_grad = options.head.reduce_input_grad and call.world() > 1
        self.ignored = target.flatten() == options.ignore_index
        self.skips = options.head.skip_ignored or counts_for_free(target)
        self.positions: Tensor | None = None  # of the selected tokens, if those are not all
        self.digest = 0  # of the skipped tokens' places, which the other targets cannot show
        if not self.skips:
            return
        if target.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "skip_ignored=True waits for the count of tokens, which a CUDA graph cannot "
                "capture. Pass skip_ignored=False while capturing"
            )
        on_host = self.ignored.cpu()
        if skipped := int(on_host.sum()):
            self.selected, self.digest = self.selected - skipped, _digest(on_host)
            self.positions = torch.nonzero_static(~self.ignored, size=self.selected)[:, 0]

    def take(self, tensor: Tensor, rows: slice = slice(None)) -> Tensor:
        """Of a tensor whose first dimension counts all tokens, these of the selected ones."""
        return (
            tensor[rows] if self.positions is None else tensor.index_select(0, self.positions[rows])
        )

    def call_for(self, call: Call, rows: slice) -> Call:
        (target, weight, temperature), ids = call.targets, call.ids
        temperature = None if temperature is None else self.take(temperature.flatten(), rows)
        return call._replace(
            targets=Targets(self.take(target.flatten(), rows), weight, temperature),
            ids=None if ids is None else self.take(ids.reshape(-1, ids.shape[-1]), rows),
            first_token=rows.start,
            positions=self.positions,
        )

    def inputs(self, input: Tensor, rows: slice, dtype: torch.dtype, masked: bool) -> Tensor:
        """For a product. Ignored tokens may hold NaN, so a sum over tokens needs `masked`."""
        own = self.take(input, rows)
        if not masked or self.skips:
            return own.to(dtype).contiguous()
        if own.dtype == dtype:
            return own.masked_fill(self.ignored[rows, None], 0)
        return own.to(dtype, memory_format=torch.contiguous_format).masked_fill_(
            self.ignored[rows, None], 0
        )

    def spread(self, values: Tensor) -> Tensor:
        """From a result per selected token to the caller's shape. An ignored token's id is -1."""
        if self.positions is not None:
            filler = 0 if values.is_floating_point() else -1
            whole = values.new_full((len(self.ignored), *values.shape[1:]), filler)
            values = whole.index_copy_(0, self.positions, values)
        # Detached, because autograd forbids changing a view that a custom function returned.
        return values.view((*self.shape, *values.shape[1:])).detach()

    def start_sum(self, grad: Tensor) -> Any:
        """Of the input's gradient, whose first rows are the selected tokens'. Returns any work."""
        if self.sums_grad:
            return dist.all_reduce(grad[: self.selected], group=self.group, async_op=True)

    def spread_grad(self, grad: Tensor) -> Tensor:
        """In place. No row moves forward, so the last go first."""
        if self.positions is not None:
            step = max(self.selected // 16, 64)
            for first in reversed(range(0, self.selected, step)):
                rows = slice(first, min(first + step, self.selected))
                grad.index_copy_(0, self.positions[rows], grad[rows].clone())
            grad.masked_fill_(self.ignored[:, None], 0)
        return grad.view(*self.shape, grad.shape[-1])

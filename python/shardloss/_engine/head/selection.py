"""The tokens that enter a head's products: all of them, or the counted ones alone."""

import torch
from torch import Tensor

from shardloss._contract.plan import Tokens
from shardloss._engine.call import Call

_PRIME = 16777213  # below 2**24, so that a digest is exact in float32


def counts_for_free(target: Tensor) -> bool:
    return target.is_cpu


def _refuse_capture(target: Tensor) -> None:
    if target.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "skip_ignored=True waits for the count of tokens, which a CUDA graph cannot capture. "
            "Pass skip_ignored=False while capturing"
        )


class Selection:
    """Unless they are skipped, ignored tokens enter as zeros: their rows may hold anything."""

    def __init__(self, call: Call) -> None:
        target = call.tokens.target
        self.shape, self.count, self.digest = target.shape, target.numel(), 0
        self.ignored = target.flatten() == call.options.ignore_index
        self.index: Tensor | None = None
        self.masks = not (call.options.skip_ignored or counts_for_free(target))
        if not self.masks:
            _refuse_capture(target)
            # Ranks compare a digest of the places, for the targets that are left cannot show them.
            places = torch.arange(1, self.count + 1, device=target.device) * self.ignored
            digest = (places * places % _PRIME * places % _PRIME).sum() % _PRIME
            skipped, self.digest = torch.stack([self.ignored.sum(), digest]).tolist()
            if skipped:
                self.count -= skipped
                self.index = self.ignored.byte().argsort(stable=True)[: self.count]

    def position(self, row: int) -> int:
        return row if self.index is None else int(self.index[row])

    def take(self, tensor: Tensor, rows: slice = slice(None)) -> Tensor:
        """Of a tensor whose first dimension counts all tokens."""
        return tensor[rows] if self.index is None else tensor[self.index[rows]]

    def call(self, call: Call, rows: slice = slice(None)) -> Call:
        """For those selected tokens alone. A teacher's hidden states are left as they are."""
        (target, weight, temperature), others = call.tokens, call.others
        temperature = None if temperature is None else self.take(temperature.flatten(), rows)
        if others.ids is not None:
            others = others._replace(
                ids=self.take(others.ids.reshape(-1, others.ids.shape[-1]), rows)
            )
        tokens = Tokens(self.take(target.flatten(), rows), weight, temperature)
        return call._replace(tokens=tokens, others=others, first_token=rows.start or 0)

    def copies(self, input: Tensor, dtype: torch.dtype) -> bool:
        return self.masks or self.index is not None or input.dtype != dtype

    def inputs(self, input: Tensor, rows: slice, out: Tensor | None) -> Tensor:
        """Those rows of `[tokens, hidden]`, in `out` if they must be copied."""
        if out is None:
            return input[rows]
        out = out[: rows.stop - rows.start]
        if self.index is not None and out.dtype == input.dtype:
            return torch.index_select(input, 0, self.index[rows], out=out)
        out.copy_(self.take(input, rows))
        return out.masked_fill_(self.ignored[rows, None], 0) if self.masks else out

    def spread(self, values: Tensor, ignored: int = 0) -> Tensor:
        """From one row per selected token to one per token."""
        if self.index is None:
            return values
        whole = values.new_full((self.ignored.shape[0], *values.shape[1:]), ignored)
        return whole.index_copy_(0, self.index, values)

    def spread_in_place(self, whole: Tensor) -> None:
        """The same for the first rows of `whole`. No row moves forward, so the last go first."""
        if self.index is not None:
            step = max(self.count // 16, 64)
            for first in reversed(range(0, self.count, step)):
                rows = slice(first, min(first + step, self.count))
                whole.index_copy_(0, self.index[rows], whole[rows].clone())
        whole.masked_fill_(self.ignored[:, None], 0)

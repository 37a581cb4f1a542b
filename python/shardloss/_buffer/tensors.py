"""The tensors that kernels take and give."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardloss._buffer.fields import PAIR_SAVED, PAIR_TOTALS, SAVED, TOTALS
from shardloss._buffer.options import Options

_Tuple = TypeVar("_Tuple")
MAX_ROWS = 2**31 - 256
# `new_tuple(Kind, fields)` skips a named tuple's Python constructor. Every loss call builds some
# thirty of them, which would take a tenth of its host time.
new_tuple: Callable[[type[_Tuple], tuple[Any, ...]], _Tuple] = tuple.__new__  # type: ignore[assignment]
EXACT_ENTRIES = 8  # at most, in a row of a `SplitGradient`
NEGLIGIBLE_ENTRY = 2.0**-8  # of a row's largest. In FP8 its error is below bfloat16's of that one
# Numbers that spread over an octave or more lose this much on average, when rounded to e5m2.
E5M2_SHRINKING = 1.0028
FP8_MULTIPLE = 128  # to which an FP8 matmul's inner dimension is padded


class Targets(NamedTuple):
    """Contiguous inputs beside the logits; the floats have the buffer's dtype."""

    target: Tensor  # int64, in the tokens' shape
    weight: Tensor | None = None  # [vocabulary]
    temperature: Tensor | None = None  # in the tokens' shape


class Support(NamedTuple):
    """The classes that a sampler kept. Token `t` has `ids[offsets[t] : offsets[t + 1]]`."""

    ids: Tensor  # int64 and contiguous, like the offsets; `ignore_index` is padding
    offsets: Tensor


class Pattern(NamedTuple):
    """The entries of a shard's logits that a support and the targets name, row by row.

    An entry whose column is `NO_CLASS` is absent: padding, a repeat, or another rank's class.
    """

    starts: Tensor  # int64 [rows + 1]
    rows: Tensor  # int32 [entries], like the columns
    columns: Tensor
    by_column: tuple[Tensor, Tensor] | None = None  # their stable sort, if it had to be made


class SplitGradient(NamedTuple):
    """A chunk of the logits' gradient: a few exact entries a row, plus `scales[:, None] * tail`.

    The e5m2 tail has two layouts, padded with zeros, whose first `lead` tokens are not its own.
    """

    columns: Tensor  # int32 [rows, EXACT_ENTRIES]; `NO_CLASS` where there is no entry
    exact: Tensor  # float32, like the scales
    scales: Tensor
    sums: Tensor  # of each row of the tail, before it is rounded
    by_token: Tensor | None
    by_class: Tensor | None
    lead: int


class Results(NamedTuple):
    """Of any kind of call, which leaves out what it does not have."""

    value: Tensor  # the loss, reduced if asked, or the log-probabilities
    logsumexp: Tensor | None = None
    entropy: Tensor | None = None
    ids: Tensor | None = None  # the argmax, or the most probable classes
    divergence: Tensor | None = None
    cross_entropy: Tensor | None = None  # beside a divergence
    total: Tensor | None = None  # of a `loss_fn`

    def map(self, function: Callable[[Tensor], Tensor]) -> "Results":
        return Results._make(None if result is None else function(result) for result in self)


class Outputs(NamedTuple):
    """Of a forward pass."""

    results: Results
    saved: Tensor  # a few numbers per row, for the gradient
    totals: Tensor | None = None  # the sums over rows, if the results are reduced


class Upstream(NamedTuple):
    """Gradients of the results, each one number or `[rows]` with any stride."""

    value: Tensor | None
    logsumexp: Tensor | None = None
    entropy: Tensor | None = None
    totals: Tensor | None = None  # for a mean: `value` is divided by the summed weight

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "Upstream":
        *grads, totals = self
        return Upstream._make(
            (*(g if g is None or not g.dim() else function(g) for g in grads), totals)
        )

    def of(self, rows: slice) -> "Upstream":
        return self.map_rows(lambda grad: grad[rows])


class Reporting(NamedTuple):
    """How a kernel reports a fault in a token."""

    first_token: int = 0  # the number of the first row, if the rows are a chunk
    deferred: bool = False  # print it, but leave the assert until more ranks know of it


def new_outputs(like: Tensor, target: Tensor, options: Options) -> Outputs:
    """Return the merge kernel's outputs, empty and with the dtype of `like`."""
    shape: Any = target.shape or ((),)  # PyTorch parses separate sizes faster than a tuple of them
    reduces = options.reduction != "none"
    fields = (
        like.new_empty(()) if reduces else like.new_empty(*shape),
        like.new_empty(*shape) if options.kind == "token_stats" else None,
        like.new_empty(*shape) if options.entropy else None,
        target.new_empty(*shape) if options.argmax else None,
    )
    results = new_tuple(Results, (*fields, None, None, None))
    totals = like.new_empty(TOTALS.size) if reduces else None
    return new_tuple(Outputs, (results, like.new_empty(target.numel(), SAVED.size), totals))


def new_distilled(like: Tensor, target: Tensor, reduction: str, cross_entropy: bool) -> Outputs:
    """The same for a distillation."""
    shape = target.shape if reduction == "none" else ()
    hard = like.new_empty(shape) if cross_entropy else None
    return Outputs(
        Results(like.new_empty(shape), divergence=like.new_empty(shape), cross_entropy=hard),
        like.new_empty(target.numel(), PAIR_SAVED.size),
        None if reduction == "none" else like.new_empty(PAIR_TOTALS.size),
    )


def new_id_results(like: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each id's log-probability, and per row what the merge saved followed by each id's `v`."""
    count = ids.shape[-1]
    return like.new_empty(ids.shape), like.new_empty(ids.numel() // count, SAVED.size + count)


def new_top(like: Tensor, target: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return like.new_empty((*target.shape, k)), target.new_empty((*target.shape, k))


def to_device(
    numbers: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64
) -> Tensor:
    """Return the numbers as a tensor, without waiting for the device."""
    on_host = torch.tensor(numbers, dtype=dtype, device="cpu")
    pinned = on_host.pin_memory() if device.type == "cuda" else on_host
    return pinned.to(device, non_blocking=True)

"""The tensors that kernels take and give."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardloss._contract.fields import PAIR_SAVED, PAIR_TOTALS, SAVED, TOTALS
from shardloss._contract.options import TOKEN_STATS_KINDS, Options
from shardloss._contract.results import Distillation, TopLogprobs

MAX_ROWS = 2**31 - 256
make = tuple.__new__  # builds a named tuple without running Python: a step needs two dozen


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


class SparseRows(NamedTuple):
    """A matrix in compressed rows, with absent entries as in a `Pattern`."""

    starts: Tensor
    columns: Tensor
    values: Tensor


class ForwardOutputs(NamedTuple):
    """Of the merge kernel."""

    value: Tensor  # the loss, reduced if asked, or the log-probabilities
    logsumexp: Tensor | None
    entropy: Tensor | None
    argmax: Tensor | None
    saved: Tensor  # [rows, SAVED.size]
    totals: Tensor | None  # [TOTALS.size], if the loss is reduced


class Outputs(NamedTuple):
    """Of any kind of call's forward pass."""

    results: Any  # one of the tuples in `results`
    saved: Tensor  # a few numbers per row, for the gradient
    totals: Tensor | None  # the sums over rows, if the results are reduced


class Upstream(NamedTuple):
    """Gradients of the results, each one number or `[rows]` with any stride."""

    value: Tensor | None
    logsumexp: Tensor | None = None
    entropy: Tensor | None = None
    totals: Tensor | None = None  # for a mean: `value` is divided by the summed weight


class Reporting(NamedTuple):
    """How a kernel reports a fault in a token."""

    first_token: int = 0  # the number of the first row, if the rows are a chunk
    deferred: bool = False  # print it, but leave the assert until more ranks know of it


AT_ONCE = Reporting()


def new_outputs(like: Tensor, target: Tensor, options: Options) -> ForwardOutputs:
    """Empty, with the dtype of `like`."""
    shape: Any = target.shape or ((),)  # PyTorch parses separate sizes faster than a tuple of them
    reduces, (entropy, argmax, _) = options.reduction != "none", options.stats
    fields = (
        like.new_empty(()) if reduces else like.new_empty(*shape),
        like.new_empty(*shape) if options.kind in TOKEN_STATS_KINDS else None,
        like.new_empty(*shape) if entropy else None,
        target.new_empty(*shape) if argmax else None,
        like.new_empty(target.numel(), SAVED.size),
        like.new_empty(TOTALS.size) if reduces else None,
    )
    return make(ForwardOutputs, fields)


def new_distilled(like: Tensor, target: Tensor, reduction: str, cross_entropy: bool) -> Outputs:
    """The same for a distillation."""
    shape = target.shape if reduction == "none" else ()
    hard = like.new_empty(shape) if cross_entropy else None
    return Outputs(
        Distillation(like.new_empty(shape), like.new_empty(shape), hard),
        like.new_empty(target.numel(), PAIR_SAVED.size),
        None if reduction == "none" else like.new_empty(PAIR_TOTALS.size),
    )


def new_id_results(like: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each id's log-probability, and per row what the merge saved followed by each id's `v`."""
    count = ids.shape[-1]
    return like.new_empty(ids.shape), like.new_empty(ids.numel() // count, SAVED.size + count)


def new_top(like: Tensor, target: Tensor, k: int) -> TopLogprobs:
    return TopLogprobs(like.new_empty((*target.shape, k)), target.new_empty((*target.shape, k)))


def to_device(
    numbers: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64
) -> Tensor:
    """Return the numbers as a tensor, without waiting for the device."""
    on_host = torch.tensor(numbers, dtype=dtype, device="cpu")
    pinned = on_host.pin_memory() if device.type == "cuda" else on_host
    return pinned.to(device, non_blocking=True)


def row_strides(logits: Tensor) -> tuple[int, ...]:
    """Rows per outer index, and the outer, row and class strides."""
    if logits.dim() == 2:
        return (MAX_ROWS, 0, *logits.stride())
    return (logits.shape[1] or 1, *logits.stride())

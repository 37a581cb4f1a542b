"""`F.embedding` and `F.linear` for a weight that stays sharded by rows."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardloss import _layers as layers
from shardloss._api import checks
from shardloss._buffer.options import make_options
from shardloss._buffer.plan import locate
from shardloss._buffer.tensors import Targets
from shardloss._checks.agreement import Agreement
from shardloss._dtensor.data_parallel import agreeing, data_layout
from shardloss._dtensor.plain import Group, Layout, is_dtensor, require_plain
from shardloss._head.products import Head


class _Where(NamedTuple):
    group: Group
    vocab_size: int | None
    data_parallel: str | None


def _shard(
    target: Tensor, given: dict[str, Tensor], where: _Where, agreement: Agreement | None
) -> layers.Shard:
    """Take this rank's rows of the `given` parameters."""
    options = make_options(vocab_size=where.vocab_size, data_parallel=where.data_parallel)
    weight: Any = given["weight"]
    if weight.dim() != 2:
        raise ValueError(f"weight must be (classes, hidden), got {tuple(weight.shape)}")
    if agreement is not None:
        layout = data_layout("weight", weight, options, where.group, agreement)
    elif is_dtensor(weight):
        from shardloss._dtensor import placement  # importing DTensor takes a second

        layout = placement.of_rows(weight, options, where.group)
    else:
        layout = Layout(options, where.group)
    call = layout.call(Targets(target))._replace(wrappers=())
    local = [layout.per_class(name, parameter) for name, parameter in given.items()]
    rank = 0 if call.group is None else call.group.rank()
    located = locate(call.options, len(local[0]), rank, call.world())
    return layers.Shard(call, local, None if target.is_meta else layout.ranks, *located)


def _embedding(
    ids: Tensor, weight: Tensor, padding: int | None, where: _Where, agreement: Agreement | None
) -> Tensor:
    checks.check_rows("weight", weight)
    checks.check_integers("ids", ids, weight)
    ids = require_plain("ids", ids).long().contiguous()
    shard = _shard(ids, {"weight": weight}, where, agreement)
    size = shard.size
    if padding is None:
        return layers.embed(shard, None, None)
    if isinstance(padding, bool) or not (isinstance(padding, int) and -size <= padding < size):
        misfit = f"padding_idx must be one of the {size} classes, got {padding!r}"
        return layers.embed(shard, None, misfit)
    return layers.embed(shard, padding % size, None)


def _linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, where: _Where, agreement: Agreement | None
) -> Tensor:
    given = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    checks.check_rows("input", input)
    for name, parameter in given.items():
        checks.check_floats(name, parameter, input)
    target = require_plain("input", input).new_zeros(input.shape[:-1], dtype=torch.int64)
    shard = _shard(target, given, where, agreement)
    misfit = Head(input, *shard.parameters).shape_error(("input", "weight", "bias"))
    if checks.autocasts(input) and input.dtype != torch.float64:  # before anything is sent
        input = input.to(torch.get_autocast_dtype(input.device.type))
    shard = shard._replace(parameters=[rows.to(input.dtype) for rows in shard.parameters])
    return layers.project(shard, input, misfit)


def embedding(
    ids: Tensor,
    weight: Tensor,
    *,
    padding_idx: int | None = None,
    group: Group = None,
    vocab_size: int | None = None,
    data_parallel: str | None = None,
) -> Tensor:
    """`F.embedding` for a weight that stays sharded by rows, such as one that is tied to the head.

    `ids` and the result are plain tensors, and `padding_idx` counts over the whole vocabulary. The
    other arguments are `linear_cross_entropy`'s. Every rank of the group must make the call.

    Example:
        >>> import torch, shardloss
        >>> weight = torch.arange(6.0).view(3, 2)  # on several ranks, add group=
        >>> shardloss.embedding(torch.tensor([2, 0]), weight).tolist()
        [[4.0, 5.0], [0.0, 1.0]]
    """
    layer = partial(_embedding, ids, weight, padding_idx, _Where(group, vocab_size, data_parallel))
    return layer(None) if data_parallel is None else agreeing(layer, weight, [ids], group)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: Group = None,
    vocab_size: int | None = None,
    data_parallel: str | None = None,
) -> Tensor:
    """All classes' logits for this rank's tokens, from a weight that stays sharded by rows.

    It is for sampling and evaluation. The result is a plain tensor in the input's dtype, or in
    autocast's. The other arguments are `linear_cross_entropy`'s. Every rank of the group must
    make the call.

    Example:
        >>> import torch, shardloss
        >>> weight = torch.arange(6.0).view(3, 2)  # on several ranks, add group=
        >>> shardloss.linear(torch.ones(1, 2), weight).tolist()
        [[1.0, 5.0, 9.0]]
    """
    layer = partial(_linear, input, weight, bias, _Where(group, vocab_size, data_parallel))
    return layer(None) if data_parallel is None else agreeing(layer, [weight, bias], [input], group)

"""`F.embedding` and `F.linear` for a weight that stays sharded by rows."""

from typing import Any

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


def _shard(
    target: Tensor,
    given: dict[str, Any],
    agreement: Agreement | None,
    group: Group,
    **keywords: Any,
) -> layers.Shard:
    """Take this rank's rows of the `given` parameters."""
    options = make_options(**keywords)
    weight = given["weight"]
    if weight.dim() != 2:
        raise ValueError(f"weight must be (classes, hidden), got {tuple(weight.shape)}")
    if agreement is not None:
        layout = data_layout("weight", weight, options, group, agreement)
    elif is_dtensor(weight):
        from shardloss._dtensor import placement  # importing DTensor takes a second

        layout = placement.of_rows(weight, options, group)
    else:
        layout = Layout(options, group)
    call = layout.call(Targets(target))._replace(wrappers=())
    local = [layout.per_class(name, parameter) for name, parameter in given.items()]
    rank = 0 if call.group is None else call.group.rank()
    located = locate(call.options, len(local[0]), rank, call.world())
    return layers.Shard(call, local, None if target.is_meta else layout.ranks, *located)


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

    def layer(agreement: Agreement | None) -> Tensor:
        checks.check_rows("weight", weight)
        checks.check_integers("ids", ids, weight)
        target = require_plain("ids", ids).long().contiguous()
        shard = _shard(
            target,
            {"weight": weight},
            agreement,
            group,
            vocab_size=vocab_size,
            data_parallel=data_parallel,
        )
        return layers.embed(shard, padding_idx)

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
    given = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}

    def layer(agreement: Agreement | None) -> Tensor:
        checks.check_rows("input", input)
        for name, parameter in given.items():
            checks.check_floats(name, parameter, input)
        target = require_plain("input", input).new_zeros(input.shape[:-1], dtype=torch.int64)
        shard = _shard(
            target, given, agreement, group, vocab_size=vocab_size, data_parallel=data_parallel
        )
        autocasts = checks.autocasts(input) and input.dtype != torch.float64
        dtype = torch.get_autocast_dtype(input.device.type) if autocasts else input.dtype
        return layers.project(shard, input.to(dtype))  # before anything is sent

    return layer(None) if data_parallel is None else agreeing(layer, given, [input], group)

"""`F.embedding` and `F.linear` for a weight that stays sharded by rows."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardloss import _layers as layers
from shardloss import _torch_private
from shardloss._api import checks
from shardloss._buffer.options import make_options
from shardloss._buffer.plan import locate
from shardloss._buffer.tensors import Targets
from shardloss._dtensor.data_parallel import agreement_for, data_layout
from shardloss._dtensor.plain import Group, Layout, is_dtensor, require_plain
from shardloss._head.products import Head


def _shard(
    target: Tensor, given: dict[str, Any], group: Group, vocab_size: int | None, mode: str | None
) -> tuple[layers.Shard, str | None]:
    """Take this rank's rows of the `given` parameters, and say what is wrong with their number."""
    options = make_options(vocab_size=vocab_size, data_parallel=mode)
    weight = given["weight"]
    if weight.dim() != 2:
        raise ValueError(f"weight must be (classes, hidden), got {tuple(weight.shape)}")
    ranks = None
    if mode is not None:
        layout, ranks = data_layout("weight", weight, options, group)
    elif is_dtensor(weight):
        from shardloss._dtensor import placement  # importing DTensor takes a second

        layout = placement.of_rows(weight, options, group)
    else:
        layout = Layout(options, group)
    call = layout.call(Targets(target))._replace(wrappers=())
    local = [layout.per_class(name, parameter) for name, parameter in given.items()]
    rank = 0 if call.group is None else call.group.rank()
    start, size, refusal = locate(call.options, len(local[0]), rank, call.world())
    return layers.Shard(call, local, start, size, None if target.is_meta else ranks), refusal


def _embedding(
    ids: Tensor, weight: Tensor, padding: int | None, *where: Any, agreement: Any = None
) -> Tensor:
    checks.check_rows("weight", weight)
    checks.check_integers("ids", ids, weight)
    ids = require_plain("ids", ids).long().contiguous()
    shard, refusal = _shard(ids, {"weight": weight}, *where)
    misfit = None
    if padding is not None:
        size = shard.size
        if isinstance(padding, bool) or not (isinstance(padding, int) and -size <= padding < size):
            misfit = f"padding_idx must be one of the {size} classes, got {padding!r}"
        padding = None if misfit else padding % size
    if shard.ranks is None and shard.call.world() > 1:
        return layers.embed(shard, padding, misfit)
    if misfit or refusal:
        raise ValueError(misfit or refusal)
    if shard.ranks is None:
        return F.embedding(ids, shard.parameters[0], padding)
    return layers.embed_own(shard, padding, shard.ranks, agreement)


def _linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, *where: Any, agreement: Any = None
) -> Tensor:
    given = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    checks.check_rows("input", input)
    for name, parameter in given.items():
        checks.check_floats(name, parameter, input)
    target = require_plain("input", input).new_zeros(input.shape[:-1], dtype=torch.int64)
    shard, refusal = _shard(target, given, *where)
    misfit = Head(input, *shard.parameters).shape_error(("input", "weight", "bias"))
    if checks.autocasts(input) and input.dtype != torch.float64:  # before anything is sent
        input = input.to(torch.get_autocast_dtype(input.device.type))
    shard = shard._replace(parameters=[rows.to(input.dtype) for rows in shard.parameters])
    if shard.ranks is None and shard.call.world() > 1:
        return layers.project(shard, input, misfit)
    if misfit or refusal:
        raise ValueError(misfit or refusal)
    if shard.ranks is None:
        return F.linear(input, *shard.parameters)
    return layers.project_own(shard, input, shard.ranks, agreement)


def _agreeing(layer: Callable[..., Tensor], parameters: list[Any], *arguments: Any) -> Tensor:
    """Whatever raises in here, the other ranks get an error too."""
    tokens, _, _, group, *_ = arguments
    agreement = agreement_for(parameters, [tokens], group)
    with _torch_private.outside_selective_checkpoint(), agreement:
        return layer(*arguments, agreement=agreement)


def _eagerly(*arguments: Any) -> Tensor:
    """The host waits for the ranks' counts. As a decorator, this would import Dynamo with us."""
    return torch.compiler.disable(_agreeing)(*arguments)  # type: ignore[no-any-return]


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
    arguments = ids, weight, padding_idx, group, vocab_size, data_parallel
    if data_parallel is None:
        return _embedding(*arguments)
    return _eagerly(_embedding, [weight], *arguments)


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
    arguments = input, weight, bias, group, vocab_size, data_parallel
    if data_parallel is None:
        return _linear(*arguments)
    return _eagerly(_linear, [weight, bias], *arguments)

"""`F.embedding` and `F.linear` for a weight that stays sharded by rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss import _torch_private
from shardloss._api import checks
from shardloss._contract.options import make_options
from shardloss._contract.plan import chunk_span, locate
from shardloss._engine import layers
from shardloss._engine.head.data_parallel import DataRanks
from shardloss._placement.data_parallel import agreement_for, data_ranks
from shardloss._placement.plain import PLAIN, Group, is_dtensor, process_group


class _Shard(NamedTuple):
    parameters: list[Tensor]  # this rank's rows of the weight, and of any bias
    start: int
    size: int  # of the whole vocabulary
    group: ProcessGroup | None
    ranks: DataRanks | None  # if their tokens differ


def _shard(
    tokens: Tensor, given: dict[str, Any], group: Group, vocab_size: int | None, mode: str | None
) -> _Shard:
    """Check the `given` parameters, and take this rank's rows."""
    options, weight = make_options(vocab_size=vocab_size, data_parallel=mode), given["weight"]
    if weight.dim() != 2 or any(
        each.shape != weight.shape[:1] for each in list(given.values())[1:]
    ):
        shapes = " and ".join(str(tuple(each.shape)) for each in given.values())
        raise ValueError(f"weight must be (classes, hidden) and any bias (classes,), got {shapes}")
    PLAIN.whole("the input", tokens)
    sharding: Any
    sharding, ranks = (PLAIN, None) if mode is None else data_ranks("weight", weight, group, mode)
    if is_dtensor(weight):
        from shardloss._placement.dtensor import RowSharding  # importing DTensor takes a second

        sharding = RowSharding(weight) if mode is None else sharding
        own = sharding.call(options, None, group).group
        local = [sharding.local_parameter(*each) for each in given.items()]
        return _Shard(local, sharding.start, len(weight), own, ranks)
    own, local = process_group(group), [PLAIN.whole(*each) for each in given.items()]
    place = (0, 1) if own is None else (own.rank(), own.size())
    start, size, refusal = locate(options, len(weight), *place)
    if refusal:
        raise ValueError(refusal)
    return _Shard(local, start, size, own, ranks)


def _embedding(
    ids: Tensor, weight: Tensor, padding: int | None, *where: Any, agreement: Any = None
) -> Tensor:
    checks.check_floats("weight", weight)
    checks.check_integers("ids", ids, weight)
    (rows,), start, size, group, ranks = _shard(ids, {"weight": weight}, *where)
    if padding is not None:
        if isinstance(padding, bool) or not (isinstance(padding, int) and -size <= padding < size):
            raise ValueError(f"padding_idx must be one of the {size} classes, got {padding!r}")
        padding %= size
    if ranks is not None and not ids.is_meta:
        return layers.embed_own(ids, rows, start, size, padding, ranks, agreement)
    if group is None or group.size() == 1:
        return F.embedding(ids.long(), rows, padding)
    return layers.embed(ids.long(), rows, start, size, padding, group)


def _linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, *where: Any, agreement: Any = None
) -> Tensor:
    given = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    checks.check_rows("input", input)
    for name, each in given.items():
        checks.check_floats(name, each, input)
    head, _, size, group, ranks = _shard(input, given, *where)
    if weight.shape[1] != input.shape[-1]:
        raise ValueError(f"weight must be (classes, {input.shape[-1]}), got {tuple(weight.shape)}")
    if checks.autocasts(input) and input.dtype != torch.float64:  # before anything is sent
        input = input.to(torch.get_autocast_dtype(input.device.type))
    head = [each.to(input.dtype) for each in head]
    if ranks is not None and not input.is_meta:
        return layers.project_own(input, head, size, ranks, agreement)
    if group is None or group.size() == 1:
        return F.linear(input, *head)
    widths = [len(chunk_span(size, rank, group.size())) for rank in range(group.size())]
    return layers.project(input, head, widths, group)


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

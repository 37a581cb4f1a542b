"""From a caller's kept sets, padded or ragged, to the one form that the engine takes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._api import checks
from shardloss._contract.support_faults import BAD_OFFSETS
from shardloss._contract.tensors import Support
from shardloss._placement.plain import Placed


class Sets(NamedTuple):
    """As the caller gave them."""

    ids: Tensor
    offsets: Tensor | None


def given_sets(support: Tensor | None, offsets: Tensor | None) -> Sets | None:
    if support is None and offsets is not None:
        raise ValueError("support_offsets needs support, the ids that it divides among the tokens")
    return None if support is None else Sets(support, offsets)


def local_support(sharding: Placed, like: Tensor, sets: Sets) -> Support:
    """For logits or hidden states `like`."""
    (ids, offsets), shape = sets, tuple(like.shape[:-1])
    checks.check_integers("support", ids, like)
    if offsets is None:
        if ids.dim() != like.dim() or tuple(ids.shape[:-1]) != shape:
            raise ValueError(
                f"support must have the tokens' shape {shape} and one more dimension for the ids, "
                f"got {tuple(ids.shape)}. Flat ids need support_offsets"
            )
        ids = sharding.per_token("support", ids)
        offsets = torch.arange(math.prod(ids.shape[:-1]) + 1, device=ids.device) * ids.shape[-1]
        return Support(ids.long().contiguous().view(-1), offsets)
    checks.check_integers("support_offsets", offsets, like, "places in support")
    if ids.dim() != 1 or offsets.shape != (math.prod(shape) + 1,):
        raise ValueError(
            f"with support_offsets, support must be flat and the offsets one more than the "
            f"{math.prod(shape)} tokens, got shapes {tuple(ids.shape)} and {tuple(offsets.shape)}"
        )
    local = sharding.ragged("support", ids), sharding.ragged("support_offsets", offsets)
    return Support._make(each.long().contiguous() for each in local)


def check_offsets(support: Support) -> None:
    """On the host, for sets that are about to be cut up there. Otherwise the kernels do it."""
    offsets = support.offsets.cpu()
    if offsets[0] != 0 or offsets[-1] != len(support.ids) or (offsets.diff() < 0).any():
        raise ValueError(BAD_OFFSETS)

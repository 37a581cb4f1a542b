"""A sum of exponentials that depends on no order, after Demmel and Nguyen's reproducible sums.

A class's term is `2 ** (v * rate)`. The product is split exactly into a whole number and a
fraction, so the term's mantissa does not depend on the row's maximum. The term is then written in
base `2 ** BIN_BITS`, and the digits of each place are added up as integers, in a bin. Only the
`BINS` highest places that the row reaches are kept. A part of the row that has seen a lower maximum
holds lower places too, and drops those whole when the parts meet. So every order gives the same
integers, from one read.
"""

import math

import torch
from torch import Tensor

from shardloss._buffer.fields import BIN_BITS, BINS

_BASE = 2**BIN_BITS
_DEEPEST = -100  # as a power of two: far below the last bin
_LARGEST_ALIGNED = 2.0**40  # beyond it, only logits that tie with the maximum count


def _power(v: Tensor, scale: Tensor) -> Tensor:
    """float64 holds the product of two float32 numbers exactly."""
    return v.double() * (scale * math.log2(math.e)).double()


def _anchor(max_logit: Tensor, scale: Tensor) -> Tensor:
    """The highest bin counts units of 2 to this power. No term has a digit above it."""
    whole = _power(max_logit, scale).round()
    aligned = ((whole + 1) / BIN_BITS).floor() * BIN_BITS
    return torch.where(whole.abs() < _LARGEST_ALIGNED, aligned, whole)


def _term(v: Tensor, anchor: Tensor, scale: Tensor) -> Tensor:
    power = _power(v, scale)
    mantissa = ((power - power.round()) * math.log(2)).exp().float().double()
    exponent = (power.round() - anchor).nan_to_num(_DEEPEST).clamp(_DEEPEST, BIN_BITS).long()
    return mantissa * ((exponent + 1023) << 52).view(torch.float64)


def digits(v: Tensor, max_logit: Tensor, scale: Tensor) -> Tensor:
    """Return each term's digits in a new last dimension. Their sums are exact in float64."""
    rest = _term(v, _anchor(max_logit, scale), scale).nan_to_num(0)  # `sum_exp` shows any NaN
    places = []
    for _ in range(BINS):
        places.append(rest.round())
        rest = (rest - places[-1]) * _BASE
    return torch.stack(places, -1)


def packed(bins: Tensor) -> Tensor:
    """Turn `[rows, BINS]` sums of digits into a slot's fields."""
    return torch.stack([bins // _BASE, bins % _BASE], -1).flatten(1).float()


def merged(fields: Tensor, maxima: Tensor, scale: Tensor) -> Tensor:
    """Return each row's sum over its slots, measured from the largest of their `maxima`."""
    bins = fields[0::2].double() * _BASE + fields[1::2]
    max_logit = maxima.amax(0)
    anchor = _anchor(max_logit, scale)
    drop = anchor - _anchor(maxima, scale)
    total = torch.zeros_like(anchor)
    for place in reversed(range(BINS)):
        parts = [bins[place - n] * (drop == n * BIN_BITS) for n in range(place + 1)]
        total = total / _BASE + torch.cat(parts).sum(0)
    return (total / _term(max_logit, anchor, scale)).float()

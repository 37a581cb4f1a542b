"""The pieces that the formulas work on: a block of logits, and a row's softmax."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._buffer.fields import RECORD
from shardloss._buffer.plan import Plan
from shardloss._buffer.tensors import Pattern
from shardloss._checks.buffer import records_of

_BLOCK_ELEMENTS = 1 << 20  # bounds the temporaries
_FEW_ELEMENTS = 1 << 13  # not worth cutting


def step_for(count: int, width: int) -> int:
    """Return how many of `count` rows to take at once: a small part, which stays in the cache."""
    elements = min(max(count * width // 64, _FEW_ELEMENTS), _BLOCK_ELEMENTS)
    return max(1, elements // max(width, 1))


def runs_of_rows(logits: Tensor, plan: Plan) -> Iterator[tuple[slice, Tensor]]:
    """Yield runs of rows, each with a view of their valid columns in three dimensions."""
    if not (plan.valid_width and logits.numel()):
        return
    first = 0
    step = max(1, _BLOCK_ELEMENTS // plan.valid_width)
    grid = (logits if logits.dim() == 3 else logits[None])[..., : plan.valid_width]
    for slab in grid.split(max(1, step // max(grid.shape[1], 1))):
        for run in slab.split(step, dim=1):
            end = first + run.shape[:2].numel()
            yield slice(first, end), run
            first = end


def capped(x: Tensor, tanh_scale: float) -> Tensor:
    """Return `v`, as `shardloss._buffer.fields` defines it."""
    return torch.tanh(x * tanh_scale) if tanh_scale else x


def cap_slope(v: Tensor, tanh_scale: float) -> Tensor | float:
    return tanh_scale * (1 - v * v) if tanh_scale else 1.0


def lowest(like: Tensor) -> float:
    return torch.finfo(like.dtype).min


def packed(offsets: tuple[int, ...], **columns: Tensor) -> Tensor:
    """Return the columns side by side, each at the offset of its name."""
    return torch.stack([columns[n] for n in sorted(columns, key=lambda n: getattr(offsets, n))], -1)


class Block(NamedTuple):
    """Logits of some rows: `[rows, columns]`, or `[entries]` of a pattern, and -inf if absent."""

    x: Tensor
    v: Tensor
    columns: Tensor
    is_target: Tensor
    counted: Tensor  # [rows, 1]
    rows: slice = slice(None)
    pattern: Pattern | None = None

    def spread(self, of_rows: Tensor) -> Tensor:
        """Give each logit its row's number."""
        if self.pattern is None:
            return of_rows[:, None]
        return of_rows.index_select(0, self.pattern.rows)

    def take(self, of_all_rows: Tensor) -> Tensor:
        return self.spread(of_all_rows[self.rows])

    def sum(self, terms: Tensor) -> Tensor:
        if self.pattern is None:
            return terms.sum(1)
        # Unlike `index_add`, it keeps its order on a GPU.
        sums = torch.segment_reduce(terms.double(), "sum", offsets=self.pattern.starts, unsafe=True)
        return sums.to(terms.dtype)

    def max(self, terms: Tensor) -> Tensor:
        if self.pattern is None:
            return terms.amax(1)
        return torch.segment_reduce(terms, "max", offsets=self.pattern.starts, unsafe=True)

    def others(self) -> Tensor:
        return self.v.masked_fill(self.is_target, -math.inf)

    def gaps(self) -> tuple[Tensor, Tensor]:
        """Return each row's largest `v` but the target's, and how far below it the others lie."""
        others = self.others()
        max_logit = self.max(others).clamp(min=lowest(others))
        return max_logit, others - self.spread(max_logit)

    def store(self, table: Tensor, first: int, columns: Tensor) -> None:
        """Write some columns of these rows of the table. An ignored token gets zeros."""
        table[self.rows, first : first + columns.shape[1]] = columns.where(self.counted, 0)

    def store_target(self, table: Tensor, column: int) -> None:
        self.store(table, column, self.sum(self.v.where(self.is_target, 0))[:, None])


def first_slot(plan: Plan) -> int:
    """Return where this rank's slots start in a record."""
    return RECORD.slots + plan.rank * plan.parts * plan.fields.slot.size


def slots_of(buffer: Tensor, plan: Plan) -> Tensor:
    """Return a view of all ranks' slots, as `[fields, slots, rows]`."""
    slots = records_of(buffer, plan)[:, RECORD.slots : plan.tail]
    return slots.unflatten(1, (-1, plan.fields.slot.size)).permute(2, 1, 0)


class Softmax:
    """Each row's softmax, from its slots' maxima and sums, and its target's `v`."""

    def __init__(self, maxima: Tensor, sums: Tensor, picked: Tensor, scale: Tensor | float) -> None:
        self.sums = sums
        self.maxima = maxima.masked_fill(sums == 0, lowest(sums))
        self.max_logit = torch.maximum(self.maxima.amax(0), picked)
        self.drop = (self.maxima - self.max_logit).clamp(min=lowest(sums))
        self.keep = torch.exp(self.drop * scale)  # takes a slot's sums to the row's maximum
        self.gap = picked - self.max_logit
        self.target = torch.exp(self.gap * scale)  # its term of the sum
        self.rest = (self.keep * sums).sum(0)

    @property
    def sum_exp(self) -> Tensor:
        return self.target + self.rest

"""Bundles of tensors, and operations on ragged rows."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tensors:
    """A dataclass whose tensors, nested or not, move together."""

    def parts(self) -> list["Tensor | Tensors | None"]:
        return [getattr(self, name) for name in self.__dataclass_fields__]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed = (
            change(part) if isinstance(part, Tensor) else None if part is None else part.map(change)
            for part in self.parts()
        )
        return type(self)(*changed)

    def leaves(self) -> Iterator[Tensor]:
        for part in self.parts():
            yield from [part] if isinstance(part, Tensor) else [] if part is None else part.leaves()

    def to(self, device: torch.device) -> Self:
        return self if next(self.leaves()).device == device else self.map(lambda tensor: tensor.to(device))


@dataclass(frozen=True)
class Rows(Tensors):
    """Tensors that share their first axis."""

    def take(self, rows: Tensor) -> Self:
        return self.map(lambda tensor: tensor.index_select(0, rows))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        joined = {}
        for entry in fields(cls):
            values = [getattr(part, entry.name) for part in parts]
            joined[entry.name] = values[0].join(values) if isinstance(values[0], Rows) else torch.cat(values)
        return cls(**joined)


def lookup(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, but faster, and with a gradient that adds up in a fixed order."""
    if rows.dim() == 1:
        return table.index_select(0, rows)
    if table.dim() == 2 and not table.requires_grad:  # one call in place of three: one user's list makes dozens
        return torch.embedding(table, rows)
    return table.index_select(0, rows.reshape(-1)).view(*rows.shape, *table.shape[1:])


def true_at(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(1)


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.constant_pad_nd(lengths.cumsum(0), (1, 0))


def spans(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For every position in the given spans: which span it is in, and the position."""
    span = torch.repeat_interleave(lengths)
    shift = starts - (lengths.cumsum(0) - lengths)
    return span, torch.arange(len(span), device=span.device) + shift.index_select(0, span)


def sparse_rows(offsets: Tensor, columns: Tensor, values: Tensor, width: int) -> Tensor:
    # Not `catch_warnings`, which is unsafe among threads.
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)")
    return torch.sparse_csr_tensor(offsets, columns, values, (len(offsets) - 1, width), device=values.device)


def sum_by(group: Tensor, values: Tensor, n_groups: int) -> Tensor:
    return values.new_zeros(n_groups, *values.shape[1:]).index_add_(0, group, values)


def best_in_groups(group: Tensor, score: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Positions and ranks of each group's highest scores, which may not be negative. Ties keep their order."""
    # Non-negative floats sort like their bits, so one integer sort orders by group, then score.
    order = ((group << 32) - score.float().view(torch.int32)).argsort(stable=True)
    first = offsets_of(torch.bincount(group))
    rank = torch.arange(len(order), device=order.device) - lookup(first, lookup(group, order))
    kept = true_at(rank < limit)
    return lookup(order, kept), lookup(rank, kept)


def best_first(scores: Tensor, items: Tensor, count: int) -> Tensor:
    """[B, count]: the columns of each row's highest scores. Of equal scores, the lower item row wins."""
    bits = (scores + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    sortable = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ((sortable.long() << 32) - items).topk(min(count, scores.shape[1]), dim=1).indices


def half_life_weights(ages: Tensor, half_lives: tuple[float, ...]) -> Tensor:
    """[..., half-lives]. The floor keeps clear of denormal numbers, which are slow."""
    return (ages.unsqueeze(-1) * _decay_rates(half_lives, ages.device)).clamp_(min=-60).exp2_()


@cache
@torch.inference_mode(False)
def _decay_rates(half_lives: tuple[float, ...], device: torch.device) -> Tensor:
    return -1 / torch.tensor(half_lives, device=device)


def pair_key(user: Tensor, item: Tensor) -> Tensor:
    """One integer per pair of row numbers, which sorts by the first."""
    return (user << 32) | item


def split_key(key: Tensor) -> tuple[Tensor, Tensor]:
    return key >> 32, key & 0xFFFFFFFF


def mixed(*keys: Tensor) -> Tensor:
    """A 64-bit hash of several integers. Saved models hold its values, so it must never change."""
    state = keys[0].new_zeros((), dtype=torch.long)
    for key in keys:
        state = (state + 0x1E3779B97F4A7C15) ^ key
        for multiplier in (0x3F58476D1CE4E5B9, 0x14D049BB133111EB):
            state = (state ^ ((state >> 32) & 0xFFFFFFFF)) * multiplier
    return state ^ ((state >> 32) & 0xFFFFFFFF)


def occurrences(keys: Tensor) -> Tensor:
    """For each key, how many equal ones come before it."""
    ordered, order = keys.sort(stable=True)
    rank = torch.arange(len(keys), device=keys.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(rank).index_copy_(0, order, rank)


def chunked(group: Tensor, item: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Lay pairs out as rows of at most `width` distinct items, each row from one group: each pair's row and slot."""
    group = pair_key(occurrences(mixed(group, item)), group.unique(return_inverse=True)[1])
    place = occurrences(group)
    return pair_key(group.unique(return_inverse=True)[1], place // width).unique(return_inverse=True)[1], place % width


def in_cells(values: Tensor, row: Tensor, slot: Tensor, fill: float) -> Tensor:
    """[rows, slots] from what `chunked` gave."""
    table = values.new_full((int(row.max()) + 1, int(slot.max()) + 1), fill)
    table[row, slot] = values
    return table


def scramble(key: Tensor, seed: int) -> Tensor:
    """A seeded hash of integers to 31 bits."""
    state = key + (seed + 1) * 0x2545F491
    for multiplier in (0x5851F42D4C957F2D, 0x2127599BF4325C37):
        state = (state ^ (state >> 31)) * multiplier
    return (state >> 32) & 0x7FFFFFFF

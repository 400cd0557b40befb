"""`--max-per`: how many items of a list may share a value."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.dataset import Dataset
from recsys.errors import InputError
from recsys.ingest.columns import words
from recsys.rules.conditions import attribute
from recsys.tensors.containers import Tensors
from recsys.tensors.keys import occurrences, pair_key, split_key
from recsys.tensors.ragged import lookup, sum_by

MAX_GROUPS_PER_ITEM = 64
UNLIMITED = 2**30


@dataclass(frozen=True)
class Caps(Tensors):
    """A group is the items that share one value of one column. Group 0 has no limit, and is the padding."""

    groups: Tensor  # [N, T]
    limits: Tensor  # [groups]
    capacity: Tensor  # []: no list can be longer

    @classmethod
    def of(cls, data: Dataset, name: str, limit: int, allowed: Tensor) -> Self:
        if isinstance(limit, bool) or not isinstance(limit, int) or not 1 <= limit < UNLIMITED:
            raise InputError(f"The most items per {name} must be a whole number from 1, not {limit!r}.")
        column, values = attribute(data, name)
        rows, entries = words(values if column.type == "list" else values.cast("large_string"), "category")
        coded = pc.dictionary_encode(entries)
        item, group = split_key(pair_key(torch.tensor(rows), torch.tensor(coded.indices.to_numpy()) + 1).unique())
        slot = occurrences(item)
        if (width := int(slot.max()) + 1 if len(slot) else 1) > MAX_GROUPS_PER_ITEM:
            raise InputError(f"An item has {width} values of {name}; a cap takes up to {MAX_GROUPS_PER_ITEM}.")
        groups = torch.zeros(len(allowed), width, dtype=torch.long)
        groups[item, slot] = group
        limits = torch.tensor([UNLIMITED] + [limit] * len(coded.dictionary))
        capacity = torch.bincount(group[allowed[item]]).clamp(max=limit).sum() + (allowed & (groups[:, 0] == 0)).sum()
        return cls(groups, limits, torch.minimum(capacity, allowed.sum()))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """All of them at once."""
        starts = accumulate((len(part.limits) for part in parts), initial=0)
        groups = [(part.groups + start) * (part.groups > 0) for part, start in zip(parts, starts, strict=False)]
        capacity = torch.stack([part.capacity for part in parts]).min()
        return cls(torch.cat(groups, dim=1), torch.cat([part.limits for part in parts]), capacity)

    def pick(self, items: Tensor, k: int) -> Tensor:
        """[B, C]: going along each row of `items`, the first k for which there is still room.

        Each round settles every item whose fate no longer depends on an unsettled one. With one value per item, the
        first round settles all.
        """
        groups = lookup(self.groups, items.clamp(min=0)) * (items >= 0)[:, :, None]  # [B, C, T]
        row, place, slot = groups.nonzero().unbind(1)
        # One entry for each group of each item, side by side by row and group, and then in the row's order.
        keys, order = pair_key(row, groups[row, place, slot]).sort(stable=True)
        cell, limit = lookup(row * items.shape[1] + place, order), lookup(self.limits, split_key(keys)[1])
        first = torch.searchsorted(keys, keys)

        def has_no_room(beside: Tensor) -> Tensor:
            counted = lookup(beside.view(-1), cell).long()
            before = counted.cumsum(0) - counted
            return sum_by(cell, before - lookup(before, first) >= limit, items.numel()).view_as(items)

        picked, possible = torch.zeros_like(items, dtype=torch.bool), items >= 0
        while not torch.equal(picked, possible):
            picked = possible & ~has_no_room(possible)
            possible = (picked | (possible & ~has_no_room(picked))) & (picked.cumsum(1) - picked.long() < k)
            picked &= possible
        return picked

    def blocked(self, listed: Tensor, items: Tensor) -> Tensor:
        """[B, len(items)]: the items that are in a group which a row of `listed` (filled with -1) has used up."""
        groups = (lookup(self.groups, listed.clamp(min=0)) * (listed >= 0)[:, :, None]).flatten(1)
        counts = groups.new_zeros(len(groups), len(self.limits), dtype=torch.int32)
        full = counts.scatter_add_(1, groups, torch.ones_like(groups, dtype=torch.int32)) >= self.limits
        n_full = functional.embedding_bag(lookup(self.groups, items), full.T.float().contiguous(), mode="sum")
        return (n_full > 0).T

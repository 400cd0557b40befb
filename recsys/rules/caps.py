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
from recsys.data.products import Products
from recsys.errors import InputError
from recsys.ingest.columns import words
from recsys.rules.conditions import attribute
from recsys.tensors.containers import Tensors
from recsys.tensors.keys import occurrences, pair_key, split_key
from recsys.tensors.ragged import lookup, sum_by

MAX_GROUPS_PER_ITEM = 64
UNLIMITED = 2**30
ONE_PER_PRODUCT = "one variant per product"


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
    def one_per_product(cls, products: Products, allowed: Tensor) -> Self:
        capacity = torch.zeros_like(allowed).index_fill_(0, products.row[allowed], True).sum()
        limits = torch.constant_pad_nd(torch.ones_like(products.row), (1, 0), UNLIMITED)
        return cls(products.row[:, None] + 1, limits, capacity)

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

    def used_up(self, listed: Tensor) -> "FullGroups":
        """By each row of `listed`, which is filled with -1."""
        groups = (lookup(self.groups, listed.clamp(min=0)) * (listed >= 0)[:, :, None]).flatten(1)
        counts = groups.new_zeros(len(groups), len(self.limits), dtype=torch.int32)
        counts.scatter_add_(1, groups, torch.ones_like(groups, dtype=torch.int32))
        return FullGroups(self.groups, counts >= self.limits)


@dataclass(frozen=True)
class FullGroups:
    groups: Tensor  # [N, T]
    is_full: Tensor  # [B, groups]

    def veto(self, rows: slice, items: Tensor) -> Tensor:
        """[rows, len(items)]: the items for which there is no room."""
        is_full = self.is_full[rows].T.float().contiguous()
        return (functional.embedding_bag(lookup(self.groups, items), is_full, mode="sum") > 0).T

    def blocks(self, items: Tensor) -> Tensor:
        """The same for each row's own items, [B, C]."""
        groups = lookup(self.groups, items.clamp(min=0))
        return self.is_full.gather(1, groups.flatten(1)).view_as(groups).any(dim=2)


def named_caps(data: Dataset, limits: Sequence[tuple[str, int]], allowed: Tensor) -> dict[str, Caps]:
    """By their names in words. A list has one variant of a product, unless a cap on the parent says how many."""
    caps = {f"at most {limit} per {name}": Caps.of(data, name, limit, allowed) for name, limit in limits}
    parent = data.schema.parent_column
    if parent and all(attribute(data, name)[0].name != parent for name, _ in limits):
        caps[ONE_PER_PRODUCT] = Caps.one_per_product(data.products, allowed)
    return caps

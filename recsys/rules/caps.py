"""`--max-per`: how many items of a list may share a value."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.data.dataset import Dataset
from recsys.errors import InputError
from recsys.ingest.columns import words
from recsys.rules.conditions import attribute
from recsys.tensors.containers import Tensors
from recsys.tensors.keys import occurrences, pair_key, split_key
from recsys.tensors.ragged import lookup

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
        """[B, C]: going along each row of `items`, the first k for which there is still room."""
        groups = lookup(self.groups, items.clamp(min=0))  # [B, C, T]
        room, waiting, picked = lookup(self.limits, groups), items >= 0, torch.zeros_like(items, dtype=torch.bool)
        rows = torch.arange(len(items), device=items.device)
        for _ in range(min(k, items.shape[1])):
            found, first = waiting.max(dim=1)
            if not found.any():
                break
            picked[rows, first] |= found
            taken = groups[rows, first] * found[:, None]
            room -= (groups[:, :, :, None] == taken[:, None, None, :]).any(dim=3).long()
            waiting &= ~picked & (room > 0).all(dim=2)
        return picked

    def blocked(self, listed: Tensor, items: Tensor) -> Tensor:
        """[B, len(items)]: the items that are in a group which a row of `listed` (filled with -1) has used up."""
        groups = (lookup(self.groups, listed.clamp(min=0)) * (listed >= 0)[:, :, None]).flatten(1)
        counts = groups.new_zeros(len(groups), len(self.limits), dtype=torch.int32)
        full = counts.scatter_add_(1, groups, torch.ones_like(groups, dtype=torch.int32)) >= self.limits
        return full[:, lookup(self.groups, items)].any(dim=2)

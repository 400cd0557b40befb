"""Products: the items that share a parent, such as the sizes and colours of one shirt."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.data.entities import Items
from recsys.data.log import EventLog
from recsys.tensors.containers import Tensors
from recsys.tensors.ragged import lookup


@dataclass(frozen=True)
class Products(Tensors):
    row: Tensor  # [N]: each item's product, as the row of its first variant

    @classmethod
    def of(cls, items: Items, parent_column: str | None) -> Self:
        """An item without a parent is a product by itself."""
        own = torch.arange(len(items))
        if parent_column not in items.attributes:
            return cls(own)
        parents = pc.dictionary_encode(items.attributes[parent_column].cast(pa.large_string()))
        group = torch.tensor(parents.indices.fill_null(-1).to_numpy()).long()
        group = torch.where(group < 0, len(items) + own, group)
        return cls(
            lookup(own.new_zeros(2 * len(items)).scatter_reduce_(0, group, own, "amin", include_self=False), group)
        )

    @cached_property
    def _variants(self) -> EventLog:
        return EventLog.of_items(self.row, torch.arange(len(self.row), device=self.row.device), len(self.row))

    def with_siblings(self, items: EventLog) -> EventLog:
        """Each row's items, and the other variants of their products."""
        variants = self._variants.histories(lookup(self.row, items.item))
        return replace(variants, offsets=lookup(variants.offsets, items.offsets))

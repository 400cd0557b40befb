"""Ranked items for a batch."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.tensors.containers import Rows
from recsys.tensors.selection import best_first
from recsys.tensors.slots import Slots

# Besides the retriever's sources, a list may name these.
OTHER_SOURCES = ("pinned", "explore", "together", "given")
PINNED, EXPLORE, TOGETHER, GIVEN = range(255, 255 - len(OTHER_SOURCES), -1)
LAST = 2**62


@dataclass(frozen=True)
class Lists(Rows):
    item: Tensor  # [B, C], -1 in an empty slot
    score: Tensor  # -inf there
    source: Tensor

    @classmethod
    def of(cls, item: Tensor, score: Tensor, source: int) -> Self:
        return cls(item, score.masked_fill(item < 0, -torch.inf), torch.full_like(item, source, dtype=torch.uint8))

    @property
    def width(self) -> int:
        return self.item.shape[1]

    def at(self, columns: Tensor) -> Self:
        return self.map(lambda values: values.gather(1, columns))

    def best(self, count: int) -> Self:
        return self.at(best_first(self.score, self.item, count))

    def only(self, wanted: Tensor) -> Self:
        return type(self)(self.item.masked_fill(~wanted, -1), self.score.masked_fill(~wanted, -torch.inf), self.source)

    def without(self, forbidden: EventLog | None, n_items: int) -> Self:
        """Without each row's forbidden items, and with each other item once."""
        slots = Slots(self.item, n_items)
        if forbidden is not None:
            slots.strike(slots.occupied, forbidden.user, forbidden.item)
        return self.only(slots.occupied)

    def plus(self, scores: Tensor) -> Self:
        return replace(self, score=self.score + scores)

    def marked(self, source: int) -> Self:
        return replace(self, source=torch.full_like(self.source, source))

    def beside(self, other: Self) -> Self:
        return type(self)(*(torch.cat(pair, dim=1) for pair in zip(self.leaves(), other.leaves(), strict=True)))

    def fitted(self, width: int) -> Self:
        """Cut, or filled with empty slots."""
        if width == self.width:
            return self
        fills = zip(self.leaves(), (-1, -torch.inf, 0), strict=True)
        return type(self)(*(torch.constant_pad_nd(values, (0, width - self.width), fill) for values, fill in fills))

    def packed(self) -> Self:
        """In the same order, with the empty slots last."""
        return self.at((self.item < 0).argsort(dim=1, stable=True))

    def inserting(self, others: Self, places: Tensor) -> Self:
        """`others` take these `places`, which rise along a row and start at 0; or the last ones of a shorter list."""
        ours_before = [
            torch.where(self.item >= 0, 2 * (self.item >= 0).cumsum(1) - 1, LAST),
            torch.where(others.item >= 0, 2 * (places + 1 - (others.item >= 0).cumsum(1)), LAST),
        ]
        return self.beside(others).at(torch.cat(ours_before, dim=1).argsort(dim=1, stable=True))

"""Ranked items for a batch, and keeping them full under caps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.index.exact import Veto
from recsys.rules.caps import Caps
from recsys.tensors.containers import Rows
from recsys.tensors.ragged import true_at
from recsys.tensors.selection import best_first


@dataclass(frozen=True)
class Lists(Rows):
    item: Tensor  # [B, C], -1 in an empty slot
    score: Tensor  # -inf there
    source: Tensor

    def best(self, count: int) -> Self:
        columns = best_first(self.score, self.item, count)
        return self.map(lambda values: values.gather(1, columns))

    def only(self, wanted: Tensor) -> Self:
        return type(self)(self.item.masked_fill(~wanted, -1), self.score.masked_fill(~wanted, -torch.inf), self.source)

    def as_log(self) -> EventLog:
        row, place = (self.item >= 0).nonzero().unbind(1)
        return EventLog.of_items(row, self.item[row, place], len(self.item))


More = Callable[[Tensor, EventLog, Veto], Lists]  # for some rows, the best items that are neither listed nor vetoed


def within_caps(scored: Lists, caps: Caps, k: int, more: More) -> Lists:
    """The best k that the caps allow. A list that comes short searches again, among the items that still fit."""

    def picked(lists: Lists) -> Lists:
        return lists.only(caps.pick(lists.item, k)).best(k)

    lists = picked(scored.best(scored.item.shape[1]))
    short = true_at(lists.item[:, -1] < 0)
    while len(short):
        part = lists.take(short)
        found = more(short, part.as_log(), lambda rows, items, part=part: caps.blocked(part.item[rows], items))  # type: ignore[misc]
        found = found.best(found.item.shape[1])
        part = picked(Lists(*(torch.cat(pair, dim=1) for pair in zip(part.leaves(), found.leaves(), strict=True))))
        lists = Lists(
            *(whole.index_copy(0, short, new) for whole, new in zip(lists.leaves(), part.leaves(), strict=True))
        )
        short = short[(part.item[:, -1] < 0) & (found.item[:, 0] >= 0)]
    return lists

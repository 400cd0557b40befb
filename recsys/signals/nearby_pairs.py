"""Counting the pairs of items that lie near one another in a history."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.tensors.containers import Rows
from recsys.tensors.keys import in_order, pair_key
from recsys.tensors.ragged import lookup, sum_by

# A pair and its offset share one integer, so that counting is a sort of plain values.
ITEM_BITS, OFFSET_BITS = 28, 6


@dataclass(frozen=True)
class Stream(Rows):
    """Histories end to end, in as few bytes as the count needs."""

    item: Tensor  # int32
    n_later: Tensor  # uint8: how many of its user's events come after it, up to 255
    is_target: Tensor  # it may be the second of a pair

    @classmethod
    def of(cls, log: EventLog, is_target: Tensor | None) -> Self:
        is_target = torch.ones_like(log.item, dtype=torch.bool) if is_target is None else is_target
        return cls(log.item.int(), log.steps_back.clamp(max=255).byte(), is_target)

    def pairs(self, events: Tensor, reach: int, is_new: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The sorted key of each pair of one of these events' items and another within `reach`, and its two weights.

        With `is_new`, only the pairs whose later event it marks.
        """
        own, n_later, codes = lookup(self.item, events), lookup(self.n_later, events), []
        offsets = [*range(-reach, 0), *range(1, reach + 1)]
        for number, offset in enumerate(offsets):
            near = (events + offset).clamp_(0, max(len(self.item) - 1, 0))
            other = lookup(self.item, near)
            counts = n_later >= offset if offset > 0 else (lookup(self.n_later, near) >= -offset) & (events >= -offset)
            counts &= (other != own) & lookup(self.is_target, near)
            if is_new is not None:
                counts &= lookup(is_new, near if offset > 0 else events)
            codes.append(((own.long() << ITEM_BITS | other) << OFFSET_BITS | number)[counts])
        code = in_order(torch.cat(codes))
        keys, pair = (code >> OFFSET_BITS).unique_consecutive(return_inverse=True)
        by_offset = torch.tensor([[(offset > 0) / abs(offset), abs(offset) ** -0.3 / 2] for offset in offsets])
        weights = lookup(by_offset.to(code.device), code & (2**OFFSET_BITS - 1))
        return pair_key(keys >> ITEM_BITS, keys & (2**ITEM_BITS - 1)), sum_by(pair, weights, len(keys))

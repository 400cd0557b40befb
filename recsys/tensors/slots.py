"""Where an item stands among a user's candidates: the join that every sparse signal needs."""

import torch
from torch import Tensor

from recsys.tensors.ragged import lookup, sum_by, true_at

SMALL_TABLE = 100_000  # cells


class Slots:
    def __init__(self, candidates: Tensor, n_items: int) -> None:
        """`candidates` is [B, C], with -1 in empty slots. Of an item's copies in a row, the last counts."""
        self.n_users, self.n_slots = candidates.shape
        device = candidates.device
        # The table is [B, width] int16. Large catalogues are renumbered, so width is at most B * C.
        self.column: Tensor | None = None
        self.width = n_items + 1
        if n_items > candidates.numel() and self.n_users * n_items > SMALL_TABLE:
            self.width = candidates.numel() + 1
            self.column = torch.zeros(n_items + 1, dtype=torch.int32, device=device)
            self.column[candidates.flatten() + 1] = torch.arange(1, self.width, dtype=torch.int32, device=device)
            self.column[0] = 0
        small = self.n_slots < 2**15 - 1
        numbers = torch.arange(1, self.n_slots + 1, dtype=torch.int16 if small else torch.int32, device=device)
        columns = self._columns(candidates).long()
        self.table = numbers.new_zeros(self.n_users, self.width)
        self.table.scatter_reduce_(1, columns, numbers.expand_as(columns), "amax")
        self.table[:, 0] = 0
        self.occupied = self.table.gather(1, columns) == numbers  # [B, C]

    def _columns(self, items: Tensor) -> Tensor:
        return items + 1 if self.column is None else lookup(self.column, items + 1)

    def find(self, user: Tensor, item: Tensor) -> tuple[Tensor, Tensor]:
        """For the pairs that are candidates: their flat places in `item`, and their flat slots.

        `user` is [E] and `item` is [E, K].
        """
        number = lookup(self.table.view(-1), (user * self.width)[:, None] + self._columns(item)).view(-1)
        found = true_at(number)
        return found, lookup(user * self.n_slots - 1, found // item.shape[1]) + lookup(number, found)

    def strike(self, mask: Tensor, user: Tensor, item: Tensor) -> None:
        """Clear `mask` [B, C] wherever a candidate is one of these (user, item) pairs."""
        mask.view(-1).index_fill_(0, self.find(user, item[:, None])[1], False)

    def totals(self, slots: Tensor, values: Tensor) -> Tensor:
        """[B, C, V]: the sums of `values` [E, V] by flat slot."""
        sums = sum_by(slots, values, self.n_users * self.n_slots)
        return sums.view(self.n_users, self.n_slots, values.shape[1])

    def spread(self, user: Tensor, item: Tensor, values: Tensor) -> Tensor:
        """[B, C, V]: each candidate's sum of the `values` of its (user, item) pairs."""
        found, slots = self.find(user, item[:, None])
        return self.totals(slots, lookup(values, found))

"""Where an item stands among a user's candidates: the join that every sparse signal needs."""

import torch
from torch import Tensor

from recsys.tensors.keys import pair_key
from recsys.tensors.ragged import lookup, needed, sum_by

SMALL_TABLE = 100_000  # cells


class SlotTable:
    """Each pair's slot number, from 1, is one read away. The table suits a CPU's small batches."""

    def __init__(self, candidates: Tensor, n_items: int) -> None:
        (n_users, n_slots), device = candidates.shape, candidates.device
        # The table is [B, width] int16. Large catalogues are renumbered, so width is at most B * C.
        self.column: Tensor | None = None
        self.width = n_items + 1
        if n_items > candidates.numel() and n_users * n_items > SMALL_TABLE:
            self.width = candidates.numel() + 1
            self.column = torch.zeros(n_items + 1, dtype=torch.int32, device=device)
            self.column[candidates.flatten() + 1] = torch.arange(1, self.width, dtype=torch.int32, device=device)
            self.column[0] = 0
        small = n_slots < 2**15 - 1
        numbers = torch.arange(1, n_slots + 1, dtype=torch.int16 if small else torch.int32, device=device)
        columns = self._columns(candidates).long()
        self.table = numbers.new_zeros(n_users, self.width)
        self.table.scatter_reduce_(1, columns, numbers.expand_as(columns), "amax")
        self.table[:, 0] = 0
        self.occupied = self.table.gather(1, columns) == numbers

    def _columns(self, items: Tensor) -> Tensor:
        return items + 1 if self.column is None else lookup(self.column, items + 1)

    def numbers(self, user: Tensor, item: Tensor) -> Tensor:
        return lookup(self.table.view(-1), (user * self.width)[:, None] + self._columns(item))


class SortedSlots:
    """The same by binary search. For a GPU's batch over a large catalogue, the table would take gigabytes."""

    def __init__(self, candidates: Tensor) -> None:
        items, order = candidates.sort(dim=1, stable=True)
        self.keys = pair_key(torch.arange(len(items), device=items.device)[:, None], items + 1).flatten()
        is_last = (self.keys != torch.constant_pad_nd(self.keys[1:], (0, 1), -1)).view_as(items) & (items >= 0)
        self.occupied = torch.empty_like(is_last).scatter_(1, order, is_last)
        self.number = ((order + 1) * is_last).flatten().int()

    def numbers(self, user: Tensor, item: Tensor) -> Tensor:
        wanted = pair_key(user[:, None], item + 1).contiguous()
        place = torch.searchsorted(self.keys[1:], wanted, right=True, out_int32=True)
        return lookup(self.number, place) * (lookup(self.keys, place) == wanted)


class Slots:
    def __init__(self, candidates: Tensor, n_items: int) -> None:
        """`candidates` is [B, C], with -1 in empty slots. Of an item's copies in a row, the last counts."""
        self.n_users, self.n_slots = candidates.shape
        self.index = SortedSlots(candidates) if candidates.is_cuda and self.n_slots else SlotTable(candidates, n_items)
        self.occupied = self.index.occupied  # [B, C]

    def _cells(self, user: Tensor, item: Tensor) -> Tensor:
        """[E, K] places in a table [B, 1 + C], whose first column takes the items that are no candidates."""
        return self.index.numbers(user, item).long().add_(user[:, None], alpha=1 + self.n_slots)

    def find(self, user: Tensor, item: Tensor) -> tuple[Tensor, Tensor]:
        """For at least the pairs that are candidates: their flat places in `item`, and their cells for `totals`.

        `user` is [E] and `item` is [E, K].
        """
        number = self.index.numbers(user, item).view(-1)
        found = needed(number > 0)
        return found, lookup(user * (1 + self.n_slots), found // item.shape[1]).add_(lookup(number, found))

    def marks(self, user: Tensor, item: Tensor) -> Tensor:
        """[B, C]: the candidates that are among their user's items. `user` is [E] and `item` is [E, K]."""
        marks = self.occupied.new_zeros(self.n_users, 1 + self.n_slots)
        marks.view(-1).index_fill_(0, self._cells(user, item).view(-1), True)
        return marks[:, 1:]

    def strike(self, mask: Tensor, user: Tensor, item: Tensor) -> None:
        """Clear `mask` [B, C] wherever a candidate is one of these (user, item) pairs."""
        mask.masked_fill_(self.marks(user, item[:, None]), False)

    def totals(self, cells: Tensor, values: Tensor) -> Tensor:
        """[B, C, V]: the sums of `values` [E, V] by cell."""
        sums = sum_by(cells, values, self.n_users * (1 + self.n_slots))
        return sums.view(self.n_users, 1 + self.n_slots, values.shape[1])[:, 1:]

    def column_totals(self, cells: Tensor, columns: Tensor) -> Tensor:
        """[V, B, C] from [V, E]. A CPU adds up a few long columns three times faster than many short rows."""
        sums = columns.new_zeros(columns.shape[0], self.n_users * (1 + self.n_slots)).index_add_(1, cells, columns)
        return sums.view(columns.shape[0], self.n_users, 1 + self.n_slots)[:, :, 1:]

    def spread(self, user: Tensor, item: Tensor, values: Tensor) -> Tensor:
        """[B, C, V]: each candidate's sum of the `values` of its (user, item) pairs."""
        return self.totals(self._cells(user, item[:, None]).view(-1), values)

    def for_copies(self, candidates: Tensor, values: Tensor) -> Tensor:
        """`values` [B, C, V], with each copy of an item given those of the one that counts."""
        rows = torch.arange(self.n_users, device=candidates.device)
        slot = (self.index.numbers(rows, candidates).long() - 1).clamp_(min=0)
        return values.gather(1, slot[:, :, None].expand_as(values))

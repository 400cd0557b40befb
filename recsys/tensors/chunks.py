"""Laying loose pairs out as padded rows."""

from torch import Tensor

from recsys.tensors.hashing import mixed
from recsys.tensors.keys import occurrences, pair_key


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

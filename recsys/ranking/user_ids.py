"""A vector for each user who has enough labelled rows."""

import torch
from torch import Tensor, nn

from recsys.nn.layers import id_table
from recsys.tensors.ragged import lookup, true_at


class UserIds(nn.Module):
    users: Tensor  # for each row of the table, its user's row in the model, rising; -1 for the one that others share

    def __init__(self, n_rows: int, width: int, scale: float) -> None:
        super().__init__()
        self.table = id_table(n_rows, width, scale)
        self.register_buffer("users", torch.full((n_rows,), -1))

    def forward(self, user: Tensor) -> Tensor:
        row = torch.searchsorted(self.users[1:], user, right=True)
        vectors: Tensor = self.table(row * (lookup(self.users, row) == user))
        return vectors

    def renumber(self, new_rows: Tensor) -> None:
        """`new_rows` has each user's new row, in the same order, or -1 for one whose vector is to go."""
        users = lookup(new_rows, self.users[1:])
        kept = torch.constant_pad_nd(true_at(users >= 0) + 1, (1, 0))
        self.table = nn.Embedding.from_pretrained(lookup(self.table.weight.detach(), kept))
        self.users = torch.constant_pad_nd(users[users >= 0], (1, 0), -1)

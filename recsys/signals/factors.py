"""A low-rank linear item model. It sees whole histories, where the tower and co-visitation see recent events."""

import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.tensors.hashing import seeded_rows
from recsys.tensors.keys import split_key
from recsys.tensors.ragged import lookup, offsets_of, sparse_rows

RANK = 64
POWER_STEPS = 3


def item_factors(log: EventLog, n_items: int, seed: int) -> Tensor:
    """[N, RANK]: the leading right singular vectors of the degree-normalised user-item matrix, strongest first."""
    user, item = split_key(log.liked_pairs())
    per_user, per_item = torch.bincount(user), torch.bincount(item)
    values = (lookup(per_user, user) + 5.0).rsqrt() * (lookup(per_item, item) + 10.0).rsqrt()
    return low_rank(user, item, values, (log.n_users, n_items), RANK, seed)


def low_rank(user: Tensor, item: Tensor, values: Tensor, shape: tuple[int, int], rank: int, seed: int) -> Tensor:
    """[N, rank] for a sparse matrix whose entries are in the order of their users."""
    n_users, n_items = shape
    per_user, per_item = torch.bincount(user, minlength=n_users), torch.bincount(item, minlength=n_items)
    order = item.argsort(stable=True)
    matrix = sparse_rows(offsets_of(per_user), item, values, n_items)
    flipped = sparse_rows(offsets_of(per_item), user[order], values[order], n_users)
    basis = seeded_rows(n_items, rank, seed).to(item.device)
    for _ in range(POWER_STEPS + 1):
        basis = flipped @ (matrix @ basis)
        # Whitening through the small Gram matrix costs far less than a QR of a million rows.
        strengths, directions = torch.linalg.eigh((basis.T @ basis).double())
        usable = strengths > 1e-6 * strengths[-1]
        basis = basis @ (directions * usable / strengths.clamp(min=1e-30).sqrt()).flip(1).float()
    # Scaled so that dot products are about 1 whatever the catalogue's size.
    return (basis * ((per_item > 0).sum() / rank) ** 0.5).half()

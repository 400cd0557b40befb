"""A low-rank linear item model. It sees whole histories, where the tower and co-visitation see recent events."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from recsys.data.schema import Schema
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.signals.statistics import Observations
from recsys.signals.taste import CLOSENESS, Taste
from recsys.tensors.hashing import seeded_rows
from recsys.tensors.keys import pair_key, split_key
from recsys.tensors.named import NamedColumns
from recsys.tensors.ragged import lookup, offsets_of, sparse_rows, sum_by

RANK = 64
POWER_STEPS = 3
USER_SHRINKAGE, ITEM_SHRINKAGE = 5.0, 10.0  # added to their degrees, so that rare ones weigh little


@register
@dataclass(frozen=True)
class Factors(SignalGroup):
    name = "factors"
    formats: ClassVar = {"vectors": (torch.float16, 2)}

    vectors: Tensor  # [N, RANK]: the leading right singular vectors of the degree-normalised user-item matrix

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(pair=CLOSENESS)

    @classmethod
    def count(cls, observed: Observations) -> Self:
        return cls(observed.once(factorised)[0])

    def pair_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        return batch.once(Taste.of).closeness(self.vectors, candidates.rows)


def liked_pairs(observed: Observations) -> Tensor:
    return observed.log.liked_pairs()


def factorised(observed: Observations) -> tuple[Tensor, Tensor]:
    """The items' factors, and how many users liked each."""
    user, item = split_key(observed.once(liked_pairs))
    _, user, per_user = user.unique_consecutive(return_inverse=True, return_counts=True)  # a sample has few of them
    per_item = torch.bincount(item, minlength=observed.n_items)
    values = (lookup(per_user, user) + USER_SHRINKAGE).rsqrt() * (lookup(per_item, item) + ITEM_SHRINKAGE).rsqrt()
    return low_rank(user, item, values, (len(per_user), observed.n_items), RANK, observed.seed), per_item


def low_rank(user: Tensor, item: Tensor, values: Tensor, shape: tuple[int, int], rank: int, seed: int) -> Tensor:
    """[N, rank] for a sparse matrix whose entries are in the order of their users. Those of one cell add up."""
    n_users, n_items = shape
    if item.is_cuda:  # cuSPARSE takes each cell once, in order
        keys, cell = pair_key(user, item).unique(return_inverse=True)
        (user, item), values = split_key(keys), sum_by(cell, values, len(keys))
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

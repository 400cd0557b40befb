"""Ranking metrics, one value per user."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from recsys.data.log import EventLog
from recsys.tensors.containers import Tensors
from recsys.tensors.keys import pair_key, split_key
from recsys.tensors.ragged import lookup


@dataclass(frozen=True)
class Truth(Tensors):
    """The distinct items of each user's later goal events."""

    keys: Tensor  # sorted (user, item) pairs
    counts: Tensor  # [users]

    @classmethod
    def of(cls, later: EventLog) -> Self:
        return cls.of_pairs(later.goal_events().liked_pairs(), later.n_users)

    @classmethod
    def of_pairs(cls, keys: Tensor, n_users: int) -> Self:
        return cls(keys, torch.bincount(split_key(keys)[0], minlength=n_users))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Each part's users come after those of the one before."""
        firsts = accumulate((len(part.counts) for part in parts), initial=0)
        keys = [
            part.keys + pair_key(part.keys.new_tensor(first), part.keys.new_zeros(()))
            for part, first in zip(parts, firsts, strict=False)
        ]
        return cls(torch.cat(keys), torch.cat([part.counts for part in parts]))

    def where(self, wanted: Tensor) -> Self:
        return self.of_pairs(self.keys[wanted], len(self.counts))

    def hits(self, items: Tensor, users: Tensor | None = None) -> Tensor:
        """[B, k]: which listed items were liked. The lists are those of `users`, or else of everybody."""
        if users is None:
            users = torch.arange(len(items), device=items.device)
        if not len(self.keys):
            return torch.zeros_like(items, dtype=torch.bool)
        asked = pair_key(users[:, None], items)
        return lookup(self.keys, torch.searchsorted(self.keys[:-1], asked)) == asked

    def ndcg(self, items: Tensor) -> Tensor:
        return ndcg(self.hits(items), self.counts)


def discounts(k: int, device: torch.device) -> Tensor:
    return 1 / torch.arange(2, k + 2, device=device).log2()


def ideal_gain(counts: Tensor, k: int) -> Tensor:
    return discounts(k, counts.device).cumsum(0)[counts.clamp(1, k) - 1]


def ndcg(hits: Tensor, counts: Tensor) -> Tensor:
    k = hits.shape[1]
    return (hits * discounts(k, hits.device)).sum(dim=1) / ideal_gain(counts, k)


def recall(hits: Tensor, counts: Tensor) -> Tensor:
    return hits.sum(dim=1) / counts.clamp(min=1)


def hit_rate(hits: Tensor, counts: Tensor) -> Tensor:
    return hits.any(dim=1).float()


def average_precision(hits: Tensor, counts: Tensor) -> Tensor:
    ranks = torch.arange(1, hits.shape[1] + 1, device=hits.device)
    return (hits * hits.cumsum(dim=1) / ranks).sum(dim=1) / counts.clamp(min=1)

"""A user's recent likes, weighed by how recent they are, and how close an item is to them."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from recsys.data.log import EventLog
from recsys.signals.batch import Batch
from recsys.tensors.decay import at_each, half_life_weights
from recsys.tensors.named import NamedColumns
from recsys.tensors.ragged import lookup, sum_by

TASTE_EVENTS = 256
TASTE_HALF_LIVES = (0.3, 4.0, 100.0)  # in events
CLOSENESS = (*at_each("taste", TASTE_HALF_LIVES), "closest_latest", "further_of_last_two")


@dataclass(frozen=True)
class Taste:
    # E events, T half-lives, H the ranker's history
    recent: EventLog
    weights: Tensor  # [E, T], which add up to 1 for each user
    latest: Tensor  # [B, H] items, newest first, filled with -1

    @classmethod
    def of(cls, batch: Batch) -> Self:
        return cls.of_events(batch.queries.liked, batch.ranker_history)

    @classmethod
    def of_events(cls, liked: EventLog, n_latest: int) -> Self:
        recent = liked.recent(TASTE_EVENTS)
        weights = half_life_weights(recent.steps_back, TASTE_HALF_LIVES) * recent.grade[:, None]
        weights /= lookup(sum_by(recent.user, weights, recent.n_users), recent.user)
        return cls(recent, weights, recent.latest(recent.item, n_latest, -1))

    def closeness(self, vectors: Tensor, item: Tensor) -> NamedColumns:
        """Each item's dot product with the user's mean vectors, and with those of their latest items."""
        means = self._means(vectors)
        latest = lookup(vectors, self.latest.clamp(min=0)) * (self.latest >= 0)[:, :, None]
        products = torch.cat([means, latest], dim=1) @ lookup(vectors, item).float().transpose(1, 2)  # [B, T + H, C]
        to_means, to_latest = products.split_with_sizes([means.shape[1], latest.shape[1]], dim=1)
        closest = [to_latest.amax(dim=1, keepdim=True), to_latest[:, :2].amin(dim=1, keepdim=True)]
        return NamedColumns(CLOSENESS, functional.softsign(torch.cat([to_means, *closest], dim=1) / 2).transpose(1, 2))

    def _means(self, vectors: Tensor) -> Tensor:
        """[B, T, D]."""
        had = lookup(vectors, self.recent.item).float()
        if self.recent.n_users == 1:
            return (self.weights.T @ had)[None]
        # One bag for each half-life and user, which spares a product of [E, T, D].
        (n_events, n_means), device = self.weights.shape, had.device
        starts = self.recent.offsets[:-1] + n_events * torch.arange(n_means, device=device)[:, None]
        events = torch.arange(n_events, device=device).repeat(n_means)
        means = functional.embedding_bag(
            events, had, starts.flatten(), mode="sum", per_sample_weights=self.weights.T.flatten()
        )
        return means.view(n_means, self.recent.n_users, had.shape[1]).transpose(0, 1)

"""Signals from the items' own columns."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recsys.data.dataset import Dataset
from recsys.data.features import Features, FeatureSet
from recsys.data.log import EventLog
from recsys.ingest.times import DAY, NEVER
from recsys.tensors.ragged import lookup, sum_by

TOKEN_BUCKETS = 8192  # a user's profile is dense over these, so larger vocabularies share them
OLDEST_DAYS = 100_000


@dataclass(frozen=True)
class Attributes:
    feature_set: FeatureSet
    features: Features
    dates: Tensor  # [N, date features]

    @classmethod
    def of(cls, data: Dataset, device: torch.device) -> Self:
        features, items = data.schema.item_features, data.items
        names = [feature.name for feature in features.features if feature.type == "date" and data.schema.timed]
        dates = torch.empty(len(items), len(names), dtype=torch.long, device=device)
        for at, name in enumerate(names):
            dates[:, at] = torch.tensor(items.attributes[name].fill_null(NEVER).to_numpy(), device=device)
        return cls(features, items.features.to(device), dates)

    def ages(self, item: Tensor, now: Tensor | int) -> Tensor:
        """[B, C, date features], at the time of the request. An item without a date is very old."""
        if not self.dates.shape[1]:
            return self.features.weights.new_empty(*item.shape, 0)
        moment = now[:, :, None] if isinstance(now, Tensor) else now
        return ((moment - lookup(self.dates, item)) / DAY).clamp_(max=OLDEST_DAYS).mul_(4).asinh_()

    def shared(self, recent: EventLog, weights: Tensor, item: Tensor) -> Tensor:
        """[B, C, fields * T]: how much of the history, by `weights` [E, T], shares each of the candidate's fields."""
        n_users, buckets = len(item), min(self.feature_set.first_tokens[-1], TOKEN_BUCKETS)
        if not buckets:
            return weights.new_zeros(*item.shape, 0)
        had, offered = self.features.take(recent.item), self.features.take(item.flatten())
        cells, tokens = had.tokens, offered.tokens
        if buckets == TOKEN_BUCKETS:
            cells, tokens = cells % buckets, tokens % buckets
        if n_users > 1:
            owner = torch.arange(n_users, dtype=torch.int32, device=item.device).repeat_interleave(item.shape[1])
            cells, tokens = cells + (recent.user * buckets)[:, None], tokens + (owner * buckets)[:, None]
        amounts = had.weights[:, :, None] * weights[:, None, :]
        profiles = sum_by(cells.flatten().long(), amounts.flatten(0, 1), n_users * buckets)
        overlap = (
            Features(tokens, offered.weights).pooled(profiles, self.feature_set.field_starts).view(*item.shape, -1)
        )
        return overlap.abs().sqrt_().copysign_(overlap)

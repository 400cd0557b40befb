"""How much of a user's history shares each of an item's attributes."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from recsys.data.features import Features
from recsys.data.log import EventLog
from recsys.data.schema import Schema
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.signals.taste import TASTE_HALF_LIVES, Taste
from recsys.tensors.decay import at_each
from recsys.tensors.named import NamedColumns, Names
from recsys.tensors.ragged import sum_by

TOKEN_BUCKETS = 8192  # a user's profile is dense over these, so larger vocabularies share them
SHARES = at_each("shared", TASTE_HALF_LIVES)


@register
@dataclass(frozen=True)
class Attributes(SignalGroup):
    name = "attributes"

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(pair=by_field(schema.item_features.field_names, SHARES))

    def pair_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        taste = batch.once(Taste.of)
        shares = shared_attributes(batch, taste.recent, taste.weights, candidates.rows)
        return NamedColumns(by_field(batch.schema.item_features.field_names, SHARES), shares)


@lru_cache(64)
def by_field(field_names: Names, names: Names) -> Names:
    return tuple(f"{name}[{field_name}]" for field_name in field_names for name in names)


def shared_attributes(batch: Batch, recent: EventLog, weights: Tensor, item: Tensor) -> Tensor:
    """[B, C, fields * T]: how much of the history, by `weights` [E, T], shares each of the candidate's fields."""
    features = batch.schema.item_features
    n_users, buckets = len(item), min(features.first_tokens[-1], TOKEN_BUCKETS)
    if not buckets:
        return weights.new_zeros(*item.shape, 0)
    had, offered = batch.item_features.take(recent.item), batch.item_features.take(item.flatten())
    cells, tokens = had.tokens, offered.tokens
    if buckets == TOKEN_BUCKETS:
        cells, tokens = cells % buckets, tokens % buckets
    if n_users > 1:
        owner = torch.arange(n_users, dtype=torch.int32, device=item.device).repeat_interleave(item.shape[1])
        cells, tokens = cells + (recent.user * buckets)[:, None], tokens + (owner * buckets)[:, None]
    amounts = had.weights[:, :, None] * weights[:, None, :]
    profiles = sum_by(cells.flatten().long(), amounts.flatten(0, 1), n_users * buckets)
    overlap = Features(tokens, offered.weights).pooled(profiles, features.field_starts).view(*item.shape, -1)
    return overlap.abs().sqrt_().copysign_(overlap)

"""What is popular now, and other facts about each item's users."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from recsys.data.log import Clock, EventLog
from recsys.data.schema import Schema
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.own_items import UserItems
from recsys.signals.registry import register
from recsys.signals.statistics import Observations
from recsys.signals.taste import TASTE_HALF_LIVES, Taste
from recsys.tensors.decay import FOREVER, at_each, half_life_weights
from recsys.tensors.named import NamedColumns, Names
from recsys.tensors.ragged import lookup, sum_by

TRENDING_HALF_LIFE = 0.5  # all are in horizons
HALF_LIVES = (TRENDING_HALF_LIFE, 0.08, 2.0, FOREVER)
RETURNING_HALF_LIVES, CUSTOMER_HALF_LIFE = (0.5, 2.0), 16.0
OLD_AGE = 8  # beyond this, an age mostly tells how long the log is
USERS = at_each("users", HALF_LIVES)
TRENDING, LIFETIME = USERS[0], USERS[-1]
BLENDED = (*USERS, "is_new")
FACTS = ("first_age", "last_age", "user_activity")
RETURNING = at_each("returning", RETURNING_HALF_LIVES)
FACTS_OF_REPEATS = ("return_share", "visits", *RETURNING, "adoption_share", "interval")
MAINSTREAM = (*at_each("trending_taste", TASTE_HALF_LIVES), *at_each("lifetime_taste", TASTE_HALF_LIVES))


@register
@dataclass(frozen=True)
class Popularity(SignalGroup):
    name = "popularity"
    item_references = ("trending",)
    formats: ClassVar = {"signals": (torch.float32, 2), "trending": (torch.int64, 1)}

    signals: Tensor  # [N, S], named by `layout`
    trending: Tensor  # [N] items, most first

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(BLENDED, _facts(schema), MAINSTREAM)

    @classmethod
    def layout(cls, schema: Schema) -> Names:
        return BLENDED + _facts(schema)

    @classmethod
    def count(cls, observed: Observations) -> Self:
        log, schema = (
            observed.log.with_anonymous(observed.store.anonymous.log.to(observed.device)),
            observed.data.schema,
        )
        signals = item_signals(UserItems.of(log, observed.clock), observed.n_items, schema.repeats)
        return cls(signals.select(cls.layout(schema)), signals[TRENDING].argsort(descending=True, stable=True))

    def padded(self, n_items: int, schema: Schema) -> Self:
        nobody, n_old = EventLog.of_items(self.trending[:0], self.trending[:0], 1), len(self.trending)
        blank = item_signals(UserItems.of(nobody, Clock(False, 0, 1)), 1, schema.repeats).select(self.layout(schema))
        signals = torch.cat([self.signals, blank.expand(n_items - n_old, -1)])
        return type(self)(signals, torch.cat([self.trending, torch.arange(n_old, n_items)]))

    def columns(self, schema: Schema, item: Tensor | None = None) -> NamedColumns:
        return NamedColumns(self.layout(schema), self.signals if item is None else lookup(self.signals, item))

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        return self.columns(batch.schema, candidates.rows)

    pair_signals = blend_signals

    def user_signals(self, batch: Batch) -> NamedColumns:
        """How popular the user's recent items are."""
        taste = batch.once(Taste.of)
        popularity = self.columns(batch.schema, taste.recent.item).select((TRENDING, LIFETIME))
        weighed = (popularity[:, :, None] * taste.weights[:, None]).flatten(1)
        return NamedColumns(MAINSTREAM, sum_by(taste.recent.user, weighed, len(batch.queries)))


def _facts(schema: Schema) -> Names:
    return FACTS + FACTS_OF_REPEATS if schema.repeats else FACTS


def item_signals(pairs: UserItems, n_items: int, repeats: bool) -> NamedColumns:
    """[N, signals]. A user counts once per item, so no one account makes a trend."""

    def total(values: Tensor) -> Tensor:
        return sum_by(pairs.item, values, n_items)

    def age(values: Tensor, how: str) -> Tensor:
        extreme = values.new_zeros(n_items).scatter_reduce_(0, pairs.item, values, how, include_self=False)
        return extreme.clamp(max=OLD_AGE).log1p()

    n_users = total(torch.ones_like(pairs.grade))
    counts = NamedColumns(USERS, total(half_life_weights(pairs.last_age, HALF_LIVES) * pairs.grade[:, None]))
    # Relative to the average item, so that the signal means the same as a log grows.
    typical = counts.tensor.sum(dim=0).clamp(min=1e-9) / (n_users > 0).sum().clamp(min=1)
    activity = lookup(pairs.events.lengths, pairs.user).log1p()
    signals = {
        **NamedColumns(USERS, (counts.tensor / typical + 0.1).log()),
        "is_new": n_users == 0,
        "first_age": age(pairs.first_age, "amax"),
        "last_age": age(pairs.last_age, "amin"),
        "user_activity": total(activity - activity.mean()) / (n_users + 3),
    }
    if repeats:
        returned = pairs.visits > 1
        returning = total(half_life_weights(pairs.last_age, RETURNING_HALF_LIVES) * returned[:, None])
        loyalty = (pairs.visits - 0.5).sqrt()[:, None]
        customers = total(half_life_weights(pairs.first_age, (CUSTOMER_HALF_LIFE,)) * loyalty)
        adopting = total(half_life_weights(pairs.first_age, (TRENDING_HALF_LIFE,))).squeeze(1)
        signals |= {
            "return_share": total(returned.float()) / (n_users + 3),
            "visits": total(pairs.visits.log()) / (n_users + 3),
            **NamedColumns(RETURNING, ((returning + 0.1) / (customers + 2)).log()),
            "adoption_share": (adopting + 0.2) / (counts[TRENDING] + 0.4),
            "interval": (total(pairs.first_age - pairs.last_age) / (total(pairs.visits - 1) + 1)).log1p(),
        }
    return NamedColumns.of(signals)

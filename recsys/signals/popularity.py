"""What is popular now, and other facts about each item's users."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from recsys.data.log import Clock, EventLog
from recsys.data.schema import Schema
from recsys.signals.arrivals import Arrivals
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
COUNTS = (*at_each("count", HALF_LIVES), "n_users")
TRENDING_COUNT = COUNTS[0]
FACTS = ("first_age", "last_age", "user_activity")
RETURNING = at_each("returning", RETURNING_HALF_LIVES)
FACTS_OF_REPEATS = ("return_share", "visits", *RETURNING, "adoption_share", "interval")
MAINSTREAM = (*at_each("trending_taste", TASTE_HALF_LIVES), *at_each("lifetime_taste", TASTE_HALF_LIVES))


@register
@dataclass(frozen=True)
class Popularity(SignalGroup):
    name = "popularity"
    item_references = ("trending",)
    formats: ClassVar = {"signals": (torch.float32, 2), "trending": (torch.int64, 1), "counts": (torch.float32, 2)}

    signals: Tensor  # [N, S], named by `layout`
    trending: Tensor  # [N] items, most first
    counts: Tensor  # [N, C], named by COUNTS: what the first signals are made from, so that they can catch up

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(BLENDED, _facts(schema), MAINSTREAM)

    @classmethod
    def layout(cls, schema: Schema) -> Names:
        return BLENDED + _facts(schema) + COUNTS

    @classmethod
    def count(cls, observed: Observations) -> Self:
        pairs = UserItems.of(observed.store.everybody.to(observed.device), observed.clock)
        return cls.of_pairs(pairs, observed.n_items, observed.data.schema)

    @classmethod
    def of_pairs(cls, pairs: UserItems, n_items: int, schema: Schema) -> Self:
        counts = user_counts(pairs, n_items)
        return cls._of(counts, _item_facts(pairs, NamedColumns(COUNTS, counts), schema.repeats), schema)

    @classmethod
    def _of(cls, counts: Tensor, facts: dict[str, Tensor], schema: Schema) -> Self:
        decayed, is_new = counts[:, : len(USERS)], NamedColumns(COUNTS, counts)["n_users"] == 0
        # Relative to the average item, so that the signal means the same as a log grows.
        typical = decayed.sum(dim=0).clamp(min=1e-9) / (~is_new).sum().clamp(min=1)
        signals = NamedColumns.of(facts | {**NamedColumns(USERS, (decayed / typical + 0.1).log()), "is_new": is_new})
        trending = signals[TRENDING].argsort(descending=True, stable=True)
        return cls(signals.select(BLENDED + _facts(schema)).contiguous(), trending, counts)

    def caught_up(self, arrivals: Arrivals) -> Self:
        """The counts and the ages become what a new count would give. The other facts wait for one."""
        clock, n_items, facts = arrivals.clock, arrivals.n_items, dict(self.columns(arrivals.schema))
        elapsed = self.counts.new_tensor((clock.now - arrivals.since.now) / clock.horizon * clock.timed)
        before, after = UserItems.of(arrivals.before, arrivals.since), UserItems.of(arrivals.after, clock)
        fading = torch.constant_pad_nd(half_life_weights(elapsed, HALF_LIVES), (0, 1), 1)
        counts = (self.counts - user_counts(before, n_items)).clamp_(min=0) * fading + user_counts(after, n_items)
        for name, ages, how in (("first_age", after.first_age, "amax"), ("last_age", after.last_age, "amin")):
            older = (facts[name].expm1() + elapsed).masked_fill_(facts["is_new"] > 0, 0 if how == "amax" else OLD_AGE)
            facts[name] = _age_signal(older.scatter_reduce_(0, after.item, ages, how)) * (counts[:, -1] > 0)
        return self._of(counts, facts, arrivals.schema)

    def padded(self, n_items: int, schema: Schema) -> Self:
        nobody, n_old = EventLog.of_items(self.trending[:0], self.trending[:0], 1), len(self.trending)
        blank = self.of_pairs(UserItems.of(nobody, Clock(False, 0, 1)), n_items - n_old, schema)
        blank = replace(blank, trending=blank.trending + n_old)
        return type(self)(*map(torch.cat, zip(self.leaves(), blank.leaves(), strict=True)))

    def columns(self, schema: Schema, item: Tensor | None = None) -> NamedColumns:
        return NamedColumns(BLENDED + _facts(schema), self.signals if item is None else lookup(self.signals, item))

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


def user_counts(pairs: UserItems, n_items: int) -> Tensor:
    """[N, C], named by COUNTS. A user counts once per item, so no one account makes a trend."""
    weights = half_life_weights(pairs.last_age, HALF_LIVES) * pairs.grade[:, None]
    return sum_by(pairs.item, torch.constant_pad_nd(weights, (0, 1), 1), n_items)


def _age_signal(ages: Tensor) -> Tensor:
    return ages.clamp(max=OLD_AGE).log1p()


def _item_facts(pairs: UserItems, counts: NamedColumns, repeats: bool) -> dict[str, Tensor]:
    n_users = counts["n_users"]

    def total(values: Tensor) -> Tensor:
        return sum_by(pairs.item, values, len(n_users))

    def age(values: Tensor, how: str) -> Tensor:
        return _age_signal(torch.zeros_like(n_users).scatter_reduce_(0, pairs.item, values, how, include_self=False))

    activity = lookup(pairs.events.lengths, pairs.user).log1p()
    facts = {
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
        facts |= {
            "return_share": total(returned.float()) / (n_users + 3),
            "visits": total(pairs.visits.log()) / (n_users + 3),
            **NamedColumns(RETURNING, ((returning + 0.1) / (customers + 2)).log()),
            "adoption_share": (adopting + 0.2) / (counts[TRENDING_COUNT] + 0.4),
            "interval": (total(pairs.first_age - pairs.last_age) / (total(pairs.visits - 1) + 1)).log1p(),
        }
    return facts

"""What is popular now, and other facts about each item's users."""

import math
from dataclasses import dataclass, replace
from functools import reduce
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
RATES = at_each("rate", HALF_LIVES[2:])
RATE_SHRINKAGE = 1.5  # users, toward the average item's rate
COUNTS = (*at_each("count", HALF_LIVES), "activity", "n_users")
TRENDING_COUNT = COUNTS[0]
FACTS = ("first_age", "last_age", "user_activity")
RETURNING = at_each("returning", RETURNING_HALF_LIVES)
FACTS_OF_REPEATS = ("return_share", "visits", *RETURNING, "adoption_share", "interval")
REPEAT_TOTALS = ("returned", "log_visits", *RETURNING, "customers", "adopting", "span", "returns")
MAINSTREAM = (*at_each("trending_taste", TASTE_HALF_LIVES), *at_each("lifetime_taste", TASTE_HALF_LIVES))


@dataclass(frozen=True)
class ItemTotals:
    """What `Popularity` is made from. Those of different users add up."""

    counts: Tensor  # [N, C], named by COUNTS
    of_repeats: Tensor  # [N, R], named by REPEAT_TOTALS; or [N, 0]
    first_age: Tensor  # [N]
    last_age: Tensor  # [N], infinite without events

    @classmethod
    def of(cls, pairs: UserItems, n_items: int, repeats: bool) -> Self:
        counts = user_counts(pairs, n_items)
        return cls(
            counts,
            sum_by(pairs.item, _repeat_terms(pairs), n_items) if repeats else counts[:, :0],
            counts.new_zeros(n_items).scatter_reduce_(0, pairs.item, pairs.first_age, "amax"),
            counts.new_full((n_items,), torch.inf).scatter_reduce_(0, pairs.item, pairs.last_age, "amin"),
        )

    def plus(self, other: Self) -> Self:
        ages = self.first_age.maximum(other.first_age), self.last_age.minimum(other.last_age)
        return type(self)(self.counts + other.counts, self.of_repeats + other.of_repeats, *ages)


@register
@dataclass(frozen=True)
class Popularity(SignalGroup):
    name = "popularity"
    item_references = ("trending",)
    formats: ClassVar = {
        "signals": (torch.float32, 2),
        "trending": (torch.int64, 1),
        "counts": (torch.float32, 2),
        "ages": (torch.float32, 1),
    }

    signals: Tensor  # [N, S], named by `_stored`
    trending: Tensor  # [N] items, most first
    counts: Tensor  # [N, C], named by COUNTS: what the first signals are made from, so that they can catch up
    ages: Tensor  # [N]: since its first event, in horizons

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(BLENDED + RATES * schema.timed, _facts(schema), MAINSTREAM)

    @classmethod
    def layout(cls, schema: Schema) -> Names:
        return _stored(schema) + COUNTS

    @classmethod
    def count(cls, observed: Observations) -> Self:
        schema = observed.data.schema
        pairs = (UserItems.of(shard.everybody.to(observed.device), observed.clock) for shard in observed.shards())
        totals = reduce(ItemTotals.plus, (ItemTotals.of(part, observed.n_items, schema.repeats) for part in pairs))
        return cls.of_totals(totals, schema)

    @classmethod
    def of_totals(cls, totals: ItemTotals, schema: Schema) -> Self:
        facts = {"last_age": _age_signal(totals.last_age.nan_to_num(posinf=0))}
        return cls._of(
            totals.counts, totals.first_age, facts | (_repeat_facts(totals) if schema.repeats else {}), schema
        )

    @classmethod
    def _of(cls, counts: Tensor, ages: Tensor, facts: dict[str, Tensor], schema: Schema) -> Self:
        decayed, is_new = counts[:, : len(USERS)], NamedColumns(COUNTS, counts)["n_users"] == 0
        # Relative to the average item, so that the signal means the same as a log grows.
        typical = decayed.sum(dim=0).clamp(min=1e-9) / (~is_new).sum().clamp(min=1)
        facts = facts | {**_rates(decayed[:, 2:], ages, is_new), "first_age": _age_signal(ages)}
        facts["user_activity"] = _user_activity(NamedColumns(COUNTS, counts))
        signals = NamedColumns.of(facts | {**NamedColumns(USERS, (decayed / typical + 0.1).log()), "is_new": is_new})
        trending = signals[TRENDING].argsort(descending=True, stable=True)
        return cls(signals.select(_stored(schema)).contiguous(), trending, counts, ages)

    def caught_up(self, arrivals: Arrivals) -> Self:
        """All becomes what a new count would give, but for the facts of repeats, which wait for one."""
        clock, n_items, facts = arrivals.clock, arrivals.n_items, dict(self.columns(arrivals.schema))
        elapsed = self.counts.new_tensor((clock.now - arrivals.since.now) / clock.horizon * clock.timed)
        before, after = UserItems.of(arrivals.before, arrivals.since), UserItems.of(arrivals.after, clock)
        fading = torch.constant_pad_nd(half_life_weights(elapsed, HALF_LIVES), (0, 2), 1)
        counts = (self.counts - user_counts(before, n_items)).clamp_(min=0) * fading + user_counts(after, n_items)
        was_new, has_users = facts["is_new"] > 0, counts[:, -1] > 0
        ages = (self.ages + elapsed).masked_fill_(was_new, 0).scatter_reduce_(0, after.item, after.first_age, "amax")
        idle = (facts["last_age"].expm1() + elapsed).masked_fill_(was_new, OLD_AGE)
        facts["last_age"] = _age_signal(idle.scatter_reduce_(0, after.item, after.last_age, "amin")) * has_users
        return self._of(counts, ages * has_users, facts, arrivals.schema)

    def padded(self, n_items: int, schema: Schema) -> Self:
        nobody, n_old = EventLog.of_items(self.trending[:0], self.trending[:0], 1), len(self.trending)
        totals = ItemTotals.of(UserItems.of(nobody, Clock(False, 0, 1)), n_items - n_old, schema.repeats)
        blank = self.of_totals(totals, schema)
        blank = replace(blank, trending=blank.trending + n_old)
        return type(self)(*map(torch.cat, zip(self.leaves(), blank.leaves(), strict=True)))

    @property
    def n_users(self) -> Tensor:
        return self.counts[:, -1]

    def columns(self, schema: Schema, item: Tensor | None = None) -> NamedColumns:
        return NamedColumns(_stored(schema), self.signals if item is None else lookup(self.signals, item))

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        return self.columns(batch.schema, candidates.rows)

    pair_signals = blend_signals

    def user_signals(self, batch: Batch) -> NamedColumns:
        """How popular the user's recent items are."""
        taste = batch.once(Taste.of)
        popularity = self.columns(batch.schema, taste.recent.item).select((TRENDING, LIFETIME))
        weighed = (popularity[:, :, None] * taste.weights[:, None]).flatten(1)
        return NamedColumns(MAINSTREAM, sum_by(taste.recent.user, weighed, len(batch.queries)))


def _stored(schema: Schema) -> Names:
    return BLENDED + RATES + _facts(schema)


def _facts(schema: Schema) -> Names:
    return FACTS + FACTS_OF_REPEATS if schema.repeats else FACTS


def user_counts(pairs: UserItems, n_items: int) -> Tensor:
    """[N, C], named by COUNTS. A user counts once per item, so no one account makes a trend."""
    weights = half_life_weights(pairs.last_age, HALF_LIVES) * pairs.grade[:, None]
    activity = lookup(pairs.events.lengths, pairs.user).log1p()
    return sum_by(pairs.item, torch.column_stack([weights, activity, torch.ones_like(activity)]), n_items)


def _user_activity(counts: NamedColumns) -> Tensor:
    """How much longer its users' histories are than usual."""
    activity, n_users = counts["activity"], counts["n_users"]
    return (activity - n_users * (activity.sum() / n_users.sum().clamp(min=1))) / (n_users + 3)


def _rates(counts: Tensor, ages: Tensor, is_new: Tensor) -> NamedColumns:
    """Users per unit of time since the item's first, over the average item's. A count would hold a young item down."""
    half_lives = ages.new_tensor(HALF_LIVES[2:], dtype=torch.float64) / math.log(2)
    exposure = (-torch.expm1(-ages[:, None] / half_lives) * half_lives).float()
    # The first user only starts the clock.
    counts = (counts - half_life_weights(ages, HALF_LIVES[2:])).clamp_(min=0) * ~is_new[:, None]
    expected = exposure * counts.sum(dim=0) / exposure.sum(dim=0).clamp(min=1e-9)
    return NamedColumns(RATES, ((counts + RATE_SHRINKAGE) / (expected + RATE_SHRINKAGE)).log())


def _age_signal(ages: Tensor) -> Tensor:
    return ages.clamp(max=OLD_AGE).log1p()


def _repeat_terms(pairs: UserItems) -> Tensor:
    """[pairs, R], named by REPEAT_TOTALS."""
    returned = pairs.visits > 1
    terms = {
        "returned": returned,
        "log_visits": pairs.visits.log(),
        **NamedColumns(RETURNING, half_life_weights(pairs.last_age, RETURNING_HALF_LIVES) * returned[:, None]),
        "customers": half_life_weights(pairs.first_age, (CUSTOMER_HALF_LIFE,))[:, 0] * (pairs.visits - 0.5).sqrt(),
        "adopting": half_life_weights(pairs.first_age, (TRENDING_HALF_LIFE,))[:, 0],
        "span": pairs.first_age - pairs.last_age,
        "returns": pairs.visits - 1,
    }
    return NamedColumns.of(terms).select(REPEAT_TOTALS)


def _repeat_facts(totals: ItemTotals) -> dict[str, Tensor]:
    counts, sums = NamedColumns(COUNTS, totals.counts), NamedColumns(REPEAT_TOTALS, totals.of_repeats)
    return {
        "return_share": sums["returned"] / (counts["n_users"] + 3),
        "visits": sums["log_visits"] / (counts["n_users"] + 3),
        **NamedColumns(RETURNING, ((sums.select(RETURNING) + 0.1) / (sums["customers"][:, None] + 2)).log()),
        "adoption_share": (sums["adopting"] + 0.2) / (counts[TRENDING_COUNT] + 0.4),
        "interval": (sums["span"] / (sums["returns"] + 1)).log1p(),
    }

"""A user's own items: how often, how lately and how regularly each was taken."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recsys.data.log import Clock, EventLog
from recsys.data.schema import Schema
from recsys.signals.batch import Batch, CandidateItems
from recsys.signals.group import SignalGroup, SignalNames
from recsys.signals.registry import register
from recsys.tensors.decay import at_each, half_life_weights
from recsys.tensors.keys import pair_key
from recsys.tensors.named import NamedColumns, Names
from recsys.tensors.ragged import lookup, offsets_of, sum_by
from recsys.tensors.selection import best_items

TIME_HALF_LIVES = (1.0, 4.0, 16.0)  # in horizons
BASKET_HALF_LIVES = (1.0, 4.0, 16.0)
COUNTS = at_each("count", TIME_HALF_LIVES)
SHARES = (*at_each("basket_share", BASKET_HALF_LIVES), *at_each("period_share", TIME_HALF_LIVES))
SPANS = ("visits", "last_age", "first_age", "interval", "last_interval", "baskets_skipped")
BLENDED = ("is_own", *COUNTS, "basket_share_4", "period_share_4")
OTHERS = tuple(name for name in (*SHARES, "overdue", *SPANS) if name not in BLENDED)


@dataclass(frozen=True)
class UserItems:
    """One row for each pair of a user and an item that they liked."""

    user: Tensor
    item: Tensor
    visits: Tensor
    grade: Tensor
    last_age: Tensor
    first_age: Tensor
    events: EventLog  # the liked ones, with an item counted once per basket
    ages: Tensor  # [events]
    order: Tensor  # [events], by pair and then by time
    offsets: Tensor  # [pairs + 1], into `order`

    @classmethod
    def of(cls, log: EventLog, clock: Clock) -> Self:
        last_in_basket = (log.starts_basket | (log.item != log.item.roll(1))).roll(-1)
        events = log.keep((log.grade > 0) & last_in_basket)
        keys, order = pair_key(events.user, events.item).sort(stable=True)
        visits = keys.unique_consecutive(return_counts=True)[1]
        ages, offsets = clock.ages(events), offsets_of(visits)
        first, last = lookup(order, offsets[:-1]), lookup(order, offsets[1:] - 1)
        user, item, grade = (lookup(column, last) for column in (events.user, events.item, events.grade))
        return cls(
            user, item, visits.float(), grade, lookup(ages, last), lookup(ages, first), events, ages, order, offsets
        )

    def signals(self) -> NamedColumns:
        """[pairs, signals]."""
        events, order = self.events, self.order
        by_time = half_life_weights(self.ages, TIME_HALF_LIVES)
        by_basket = half_life_weights(events.baskets_back, BASKET_HALF_LIVES)
        # A period is one horizon long. "In how many periods did they take it?" is the question that a list answers.
        period = self.ages.long()
        opens_period = (period != period.roll(1)) | events.starts_history
        chances = torch.cat([by_basket * events.starts_basket[:, None], by_time * opens_period[:, None]], dim=1)
        period = lookup(period, order)
        first_in_period = (period != period.roll(1)).index_fill_(0, self.offsets[:-1], True)
        times = lookup(by_time, order)
        taken = [
            times * lookup(events.grade, order)[:, None],
            lookup(by_basket, order),
            times * first_in_period[:, None],
        ]
        pair = torch.repeat_interleave(self.offsets.diff(), output_size=len(order))
        sums = sum_by(pair, torch.cat(taken, dim=1), len(self.item))
        counts, used_chances = sums.split_with_sizes([len(COUNTS), len(SHARES)], dim=1)
        shares = used_chances / (lookup(sum_by(events.user, chances, events.n_users), self.user) + 0.3)

        last = self.offsets[1:] - 1
        before_last = lookup(self.ages, lookup(order, torch.maximum(last - 1, self.offsets[:-1])))
        skipped = lookup(events.baskets_back, lookup(order, last))
        interval = (self.first_age - self.last_age) / (self.visits - 1).clamp(min=1)
        overdue = ((self.last_age + 0.5) / (interval + 0.1)).log() * (self.visits > 1)
        spans = [self.visits, self.last_age, self.first_age, interval, before_last - self.last_age, skipped]
        return NamedColumns.join(
            (("is_own", "overdue"), torch.stack([torch.ones_like(overdue), overdue], dim=1)),
            (COUNTS, counts.log1p()),
            (SHARES, shares.sqrt()),
            (SPANS, torch.stack(spans, dim=1).log1p()),
        )


def own_items(batch: Batch) -> tuple[UserItems, NamedColumns]:
    history = batch.queries.history
    own = UserItems.of(history.final_events() if batch.schema.has_funnel else history, batch.clock)
    return own, own.signals()


def favourites(batch: Batch, allowed: Tensor, count: int) -> Tensor:
    """[B, count]: the allowed items that each user takes most, filled with -1."""
    own, signals = batch.once(own_items)
    strength = (signals["count_4"] + signals["count_16"]) * lookup(allowed, own.item)
    return best_items(own.user, own.item, strength, len(batch.queries), count)


@register
@dataclass(frozen=True)
class OwnItems(SignalGroup):
    name = "own_items"

    @classmethod
    def names(cls, schema: Schema) -> SignalNames:
        return SignalNames(BLENDED, OTHERS, ("repeat_share",)) if schema.offers_own_items else SignalNames()

    def blend_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        return self._spread(BLENDED, batch, candidates)

    def pair_signals(self, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        return self._spread(OTHERS, batch, candidates)

    def user_signals(self, batch: Batch) -> NamedColumns:
        own, history = batch.once(own_items)[0], batch.queries.history
        repeated = sum_by(own.user, own.visits - 1, history.n_users)
        return NamedColumns(("repeat_share",), (repeated / (history.lengths + 3))[:, None])

    def _spread(self, names: Names, batch: Batch, candidates: CandidateItems) -> NamedColumns:
        own, signals = batch.once(own_items)
        return NamedColumns(names, candidates.slots.spread(own.user, own.item, signals.select(names)))

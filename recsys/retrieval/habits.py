"""A user's own items: how often, how lately and how regularly each was taken."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recsys.data.log import Clock, EventLog
from recsys.data.tensors import best_in_groups, half_life_weights, lookup, pair_key, split_key, sum_by

TIME_HALF_LIVES = (1.0, 4.0, 16.0)  # in horizons
BASKET_HALF_LIVES = (1.0, 4.0, 16.0)
N_HABIT_SIGNALS = 13
N_BLENDED_HABITS = 5


@dataclass(frozen=True)
class Habits:
    """One row for each pair of a user and an item that they liked."""

    user: Tensor
    item: Tensor
    visits: Tensor
    grade: Tensor
    last_age: Tensor
    first_age: Tensor
    # The liked events, with an item counted once per basket; and each one's row above.
    events: EventLog
    ages: Tensor
    pair: Tensor

    @classmethod
    def of(cls, log: EventLog, clock: Clock) -> Self:
        last_in_basket = (log.starts_basket | (log.item != log.item.roll(1))).roll(-1)
        events = log.keep((log.grade > 0) & last_in_basket)
        ages = clock.ages(events)
        keys, pair = pair_key(events.user, events.item).unique(return_inverse=True)

        def reduce(values: Tensor, how: str) -> Tensor:
            return values.new_zeros(len(keys)).scatter_reduce_(0, pair, values, how, include_self=False)

        visits = torch.bincount(pair, minlength=len(keys)).float()
        grade, last, first = reduce(events.grade, "amax"), reduce(ages, "amin"), reduce(ages, "amax")
        return cls(*split_key(keys), visits, grade, last, first, events, ages, pair)

    def signals(self) -> Tensor:
        """[pairs, N_HABIT_SIGNALS]. The blend reads the first N_BLENDED_HABITS."""
        events, n_pairs = self.events, len(self.item)
        by_time = half_life_weights(self.ages, TIME_HALF_LIVES) * events.grade[:, None]
        by_basket = half_life_weights(events.baskets_back, BASKET_HALF_LIVES)
        baskets = sum_by(events.user, by_basket * events.starts_basket[:, None], events.n_users)
        counts = sum_by(self.pair, by_time, n_pairs).log1p()
        shares = sum_by(self.pair, by_basket, n_pairs) / lookup(baskets, self.user)
        back = events.baskets_back.float()
        skipped = back.new_zeros(n_pairs).scatter_reduce_(0, self.pair, back, "amin", include_self=False)
        interval = (self.first_age - self.last_age) / (self.visits - 1).clamp(min=1)
        overdue = ((self.last_age + 0.5) / (interval + 0.1)).log() * (self.visits > 1)
        blended = [torch.ones_like(interval), counts[:, 1], counts[:, 2], shares[:, 1], counts[:, 0]]
        spans = [self.visits, self.last_age, self.first_age, interval, skipped]
        return torch.stack([*blended, shares[:, 0], shares[:, 2], overdue, *(span.log1p() for span in spans)], dim=1)

    def favourites(self, signals: Tensor, allowed: Tensor, count: int) -> Tensor:
        """[B, count]: each user's strongest allowed habits, filled with -1."""
        usable = lookup(allowed, self.item)
        kept, rank = best_in_groups(self.user, (signals[:, 1] + signals[:, 2]) * usable, count)
        items = self.item.new_full((self.events.n_users, count), -1)
        items[lookup(self.user, kept), rank] = lookup(self.item, kept)
        return items

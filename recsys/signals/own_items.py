"""A user's own items: how often, how lately and how regularly each was taken."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from recsys.data.log import Clock, EventLog
from recsys.tensors.decay import half_life_weights
from recsys.tensors.keys import pair_key
from recsys.tensors.ragged import lookup, offsets_of, sum_by
from recsys.tensors.selection import best_in_groups

TIME_HALF_LIVES = (1.0, 4.0, 16.0)  # in horizons
BASKET_HALF_LIVES = (1.0, 4.0, 16.0)
N_BLENDED_OWN = 6


@dataclass(frozen=True)
class OwnItems:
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

    def signals(self) -> Tensor:
        """[pairs, signals]. The blend reads the first N_BLENDED_OWN."""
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
        sums = sum_by(torch.repeat_interleave(self.offsets.diff()), torch.cat(taken, dim=1), len(self.item))
        counts = sums[:, :3].log1p()
        shares = (sums[:, 3:] / (lookup(sum_by(events.user, chances, events.n_users), self.user) + 0.3)).sqrt()

        last = self.offsets[1:] - 1
        before_last = lookup(self.ages, lookup(order, torch.maximum(last - 1, self.offsets[:-1])))
        skipped = lookup(events.baskets_back, lookup(order, last))
        interval = (self.first_age - self.last_age) / (self.visits - 1).clamp(min=1)
        overdue = ((self.last_age + 0.5) / (interval + 0.1)).log() * (self.visits > 1)
        spans = torch.stack(
            [self.visits, self.last_age, self.first_age, interval, before_last - self.last_age, skipped], dim=1
        )
        blended = [torch.ones_like(overdue), counts[:, 1], counts[:, 2], counts[:, 0], shares[:, 1], shares[:, 4]]
        return torch.cat([torch.stack([*blended, overdue], dim=1), shares[:, [0, 2, 3, 5]], spans.log1p()], dim=1)

    def favourites(self, signals: Tensor, allowed: Tensor, count: int) -> Tensor:
        """[B, count]: each user's strongest allowed items, filled with -1."""
        usable = lookup(allowed, self.item)
        kept, rank = best_in_groups(self.user, (signals[:, 1] + signals[:, 2]) * usable, count)
        items = self.item.new_full((self.events.n_users, count), -1)
        items[lookup(self.user, kept), rank] = lookup(self.item, kept)
        return items

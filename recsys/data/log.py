"""Events grouped by user, oldest first. The whole log and a batch of histories have the same form."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from recsys.ingest.kinds import FINAL, GOAL, PLAIN_CODE, has_bit
from recsys.ingest.times import DAY, SECOND, wall_clock
from recsys.tensors.containers import Tensors
from recsys.tensors.keys import in_order, pair_key, split_key
from recsys.tensors.ragged import lookup, offsets_of, spans, sum_by, true_at

JUST_NOW = (2 * DAY, 60 * SECOND)  # before and after the wall clock
EXCESS, LEAST_EXCESSIVE = 20, 1000  # times a long history, and events


@dataclass(frozen=True)
class EventLog(Tensors):
    offsets: Tensor  # [users + 1]
    item: Tensor  # [events]
    time: Tensor  # [events] microseconds; without timestamps, its place among all that its user was shown
    grade: Tensor  # [events] from 0 (not a like) to 1
    code: Tensor  # [events] uint8: its action and bits

    @classmethod
    def of_items(cls, user: Tensor, item: Tensor, n_users: int) -> Self:
        """A set of items for each user, in the form of a log."""
        offsets = offsets_of(torch.bincount(user, minlength=n_users))
        return cls(
            offsets,
            item[user.argsort(stable=True)],
            torch.zeros_like(item),
            torch.ones_like(item).float(),
            torch.full_like(item, PLAIN_CODE, dtype=torch.uint8),
        )

    @classmethod
    def of_rows(cls, items: Tensor) -> Self:
        """From [users, any number] items, filled with -1."""
        row, place = (items >= 0).nonzero().unbind(1)
        return cls.of_items(row, items[row, place], len(items))

    def __len__(self) -> int:
        return self.item.shape[0]

    @property
    def n_users(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def columns(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.item, self.time, self.grade, self.code

    @cached_property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    @cached_property
    def longest(self) -> int:
        return int(self.lengths.max()) if self.n_users else 0

    @cached_property
    def user(self) -> Tensor:
        return torch.repeat_interleave(self.lengths, output_size=len(self))

    @cached_property
    def steps_back(self) -> Tensor:
        """For each event, how many of its user's events come after it."""
        return lookup(self.offsets[1:], self.user) - torch.arange(1, len(self) + 1, device=self.item.device)

    @cached_property
    def starts_history(self) -> Tensor:
        return self.steps_back.roll(1) == 0

    @cached_property
    def starts_basket(self) -> Tensor:
        return (self.time != self.time.roll(1)) | self.starts_history

    @cached_property
    def baskets_back(self) -> Tensor:
        """For each event, how many of its user's baskets come after its own."""
        basket = self.starts_basket.cumsum(0)
        return lookup(basket, torch.arange(len(self), device=basket.device) + self.steps_back) - basket

    def users_of(self, events: Tensor) -> Tensor:
        """`user[events]`, without a column of the log's length."""
        return torch.searchsorted(self.offsets, events, right=True) - 1

    def is_among_first(self, counts: Tensor) -> Tensor:
        """[events]: each user's first `counts`."""
        starts, ones = self.offsets[:-1], torch.ones_like(counts, dtype=torch.int8)
        edges = ones.new_zeros(len(self) + 1).index_add_(0, starts, ones)
        return edges.index_add_(0, starts + counts.minimum(self.lengths), -ones)[:-1].cumsum(0, dtype=torch.int8).bool()

    def count_by_user(self, marked: Tensor) -> Tensor:
        counts = torch.constant_pad_nd(marked, (1, 0)).cumsum(0, dtype=torch.int32)
        return lookup(counts, self.offsets).diff().long()

    def histories(self, users: Tensor, start: Tensor | int = 0, stop: Tensor | None = None) -> Self:
        """One row per given user, cut to places `start:stop`. User -1 has no events."""
        if stop is None and isinstance(start, int) and users.shape[0] == 1 and (user := int(users)) >= 0:
            begin, end = self.offsets[user : user + 2].tolist()  # one user's events need no copy
            columns = (column[begin + start : end] for column in self.columns)
            return type(self)(users.new_tensor([0, end - begin - start]), *columns)
        first = lookup(self.offsets, users.clamp(min=0))
        if stop is None:
            stop = lookup(self.offsets, users + 1) - first
        lengths = stop - start
        return self._take(offsets_of(lengths), spans(first + start, lengths)[1])

    def keep(self, wanted: Tensor) -> Self:
        """The same users, with only the wanted events."""
        events = true_at(wanted)
        return self if len(events) == len(self) else self._take(torch.searchsorted(events, self.offsets), events)

    def followed_by(self, later: Self) -> Self:
        """Each user's events, and then their events in `later`."""
        user = torch.cat([self.user, later.user])
        both = type(self)(self.offsets, *map(torch.cat, zip(self.columns, later.columns, strict=True)))
        return both._take(self.offsets + later.offsets, user.argsort(stable=True))

    def with_users_of(self, other: Self) -> Self:
        """Its users come after ours."""
        if not other.n_users:
            return self
        more = replace(other, offsets=other.offsets[1:] + len(self))
        return type(self)(*map(torch.cat, zip(self.leaves(), more.leaves(), strict=True)))

    def recent(self, count: int) -> Self:
        return self if self.longest <= count else self.keep(self.steps_back < count)

    def _take(self, offsets: Tensor, events: Tensor) -> Self:
        return type(self)(offsets, *(lookup(column, events) for column in self.columns))

    def latest(self, values: Tensor, count: int, fill: int) -> Tensor:
        """[users, count]: the values of each user's last events, newest first."""
        if self.n_users == 1:  # a third of the operations, and one user's list makes five such calls
            newest = values.flip(0)[:count]
            return torch.constant_pad_nd(newest, (0, count - newest.shape[0]), fill)[None]
        place = self.offsets[1:, None] - torch.arange(1, count + 1, device=values.device)
        return torch.constant_pad_nd(values, (0, 1), fill).take(place.masked_fill_(place < self.offsets[:-1, None], -1))

    def liked_pairs(self) -> Tensor:
        """The keys of the distinct (user, item) pairs with a liked event, sorted."""
        keys: Tensor = in_order(pair_key(self.user, self.item)[self.grade > 0]).unique_consecutive()
        return keys

    def by_pair(self) -> tuple[Tensor, Tensor, Tensor]:
        """The events' order by user, item and time; in that order, each one's pair; and each pair's last event."""
        keys, order = pair_key(self.user, self.item).sort(stable=True)
        _, pair, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
        return order, pair, lookup(order, counts.cumsum(0) - 1)

    def first_touches(self) -> tuple[Tensor, Tensor]:
        """For each event: whether it is its user's first on that item, and whether any of those is a goal event."""
        order, pair, _ = self.by_pair()
        is_first = pair.diff(prepend=pair.new_full((1,), -1)) > 0
        reaches_goal = lookup(sum_by(pair, lookup(has_bit(self.code, GOAL), order), len(pair)), pair)
        first, reaches = (torch.empty_like(mask).index_copy_(0, order, mask) for mask in (is_first, reaches_goal))
        return first, reaches

    def goal_events(self) -> Self:
        return self.keep(has_bit(self.code, GOAL))

    def final_events(self) -> Self:
        return self.keep(has_bit(self.code, FINAL))

    def users_per_item(self, n_items: int) -> Tensor:
        """[N]: how many users liked each item."""
        return torch.bincount(split_key(self.liked_pairs())[1], minlength=n_items)

    @cached_property
    def busy_length(self) -> int:
        """That of a history which is long, but not among the longest hundredth."""
        lengths = self.lengths[self.lengths > 0]
        return int(lengths.kthvalue(max(len(lengths) * 99 // 100, 1)).values) if len(lengths) else 0

    @property
    def is_excess(self) -> Tensor:
        """[events]: all but the latest of a history that is far longer than any person's."""
        return self.steps_back >= max(EXCESS * self.busy_length, LEAST_EXCESSIVE)

    def repeat_share(self) -> float:
        """The share of liked (user, item, time) events that come back to an item. No one user can decide it."""
        liked = self.keep(self.grade > 0)
        # A basket's copies of one item lie side by side.
        visits = torch.bincount(liked.user[liked.starts_basket | (liked.item != liked.item.roll(1))])
        pairs = np.sort(pair_key(liked.user, liked.item).numpy())
        distinct = torch.from_numpy(np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] >> 32))
        weight = visits.clamp(max=liked.busy_length).double()
        return float((weight * (1 - distinct / visits.clamp(min=1))).sum() / weight.sum().clamp(min=1))


@dataclass(frozen=True)
class Clock:
    """Turns times into ages. The unit is the horizon, so one set of half-lives fits news and furniture."""

    timed: bool
    now: int
    horizon: int  # how far ahead a list should hold: microseconds, or else a number of events
    is_fast: bool = False  # the horizon comes from the items' turnover, and is shorter than the backtest's windows

    def ages(self, log: EventLog) -> Tensor:
        if not self.timed:
            return log.steps_back / self.horizon
        return (self.now - log.time).clamp(min=0) / self.horizon

    def is_misdated(self, times: Tensor) -> Tensor:
        """Dated after the log's end. What has only just happened is not, however old the log is."""
        wall = wall_clock()
        return (times > self.now) & ((times < wall - JUST_NOW[0]) | (times > wall + JUST_NOW[1])) & self.timed

"""The event store: users' histories, what they were only shown, and the events by nobody known."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from recsys.data.dating import Timeline
from recsys.data.log import Clock, EventLog
from recsys.data.splits import Cutoff
from recsys.data.stored_events import EventRows, StoredEvents
from recsys.tensors import spill
from recsys.tensors.containers import Tensors
from recsys.tensors.keys import occurrences, ranges
from recsys.tensors.ragged import lookup


@dataclass(frozen=True)
class EventStore(Tensors):
    interactions: StoredEvents  # users' histories
    unclicked: StoredEvents  # shown to a user, and nothing more
    anonymous: StoredEvents  # by nobody known, as one user's; these count toward popularity alone

    @classmethod
    def of(cls, rows: EventRows, clicked: Tensor, n_users: int, seed: int) -> Self:
        """A long log is sorted in shards, and stays on disk."""
        if len(rows) <= spill.ROWS_IN_MEMORY:
            return cls(*(StoredEvents.of(*part, seed) for part in _divide(rows, clicked, n_users)))
        interactions, unclicked, nobodys = _parts(rows, clicked)
        by_time = (rows.take(part) for part, _ in ranges(rows.time, nobodys, spill.ROWS_IN_MEMORY))
        anonymous = (StoredEvents.of(replace(part, user=torch.zeros_like(part.user)), 1, seed) for part in by_time)
        return cls(
            StoredEvents.on_disk(_sorted_shards(rows, interactions, n_users, seed)),
            StoredEvents.on_disk(_sorted_shards(rows, unclicked, n_users, seed)),
            StoredEvents.on_disk(anonymous).as_one_user(),
        )

    def plus(self, rows: EventRows, clicked: Tensor, n_users: int, timed: bool, seed: int) -> Self:
        """With those of one export's events that they do not hold yet."""
        rows = rows if timed else self.following(rows, n_users)
        parts = zip(self.all, _divide(rows, clicked, n_users), strict=True)
        return type(self)(*(stored.plus(*part, timed, seed) for stored, part in parts))

    def holds(self, rows: EventRows, clicked: Tensor, timed: bool) -> Tensor:
        """[rows]: those that `plus` would leave out."""
        held = torch.ones_like(clicked)
        for stored, (part, _), wanted in zip(self.all, _divide(rows, clicked, 0), _parts(rows, clicked), strict=True):
            held[wanted] = stored.holds(part, timed)
        return held

    def following(self, rows: EventRows, n_users: int) -> EventRows:
        """Events without timestamps, each placed after all that its user has here."""
        ends = [log.latest(log.time, 1, -1).squeeze(1) for log in (self.interactions.log, self.unclicked.log)]
        start = torch.constant_pad_nd(torch.maximum(*ends) + 1, (0, n_users + 1 - len(ends[0])))
        return replace(rows, time=start[rows.user] + occurrences(rows.user))

    @property
    def all(self) -> tuple[StoredEvents, StoredEvents, StoredEvents]:
        return self.interactions, self.unclicked, self.anonymous

    def __len__(self) -> int:
        return sum(len(stored.log) for stored in self.all)

    @property
    def everybody(self) -> EventLog:
        """The users' histories, and one more user for each anonymous event."""
        anonymous = self.anonymous.log
        offsets = torch.arange(len(anonymous) + 1, device=anonymous.item.device)
        return self.interactions.log.with_users_of(replace(anonymous, offsets=offsets))

    @property
    def n_users(self) -> int:
        return self.interactions.log.n_users

    @property
    def sizes(self) -> Tensor:
        """[users]: how many events each has."""
        return self.interactions.log.lengths + self.unclicked.log.lengths

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline.of(*(stored.log.time for stored in self.all))

    def shown(self, seed: int) -> StoredEvents:
        """All that users were shown, with 1 or 0 for its grade."""
        labelled = (
            replace(stored.rows, grade=torch.full_like(stored.log.grade, label))
            for stored, label in ((self.interactions, 1), (self.unclicked, 0))
        )
        return StoredEvents.of(EventRows.join(list(labelled)), self.interactions.log.n_users, seed)

    def as_of(self, cutoff: Cutoff) -> Self:
        unclicked, anonymous = self.unclicked.log, self.anonymous.log
        return type(self)(
            self.interactions.keep(self.interactions.log.is_among_first(cutoff.lengths)),
            self.unclicked.keep(unclicked.time <= cutoff.times[:-1].repeat_interleave(unclicked.lengths)),
            self.anonymous.keep(anonymous.time <= cutoff.times[-1]),
        )

    def since_launch(self, ages: Tensor, clock: Clock) -> Self:
        """Without the events that are older than their item, by `ages` [N]."""
        return type(self)(*(part.where(lambda log: clock.ages(log) <= lookup(ages, log.item)) for part in self.all))

    def well_dated(self, clock: Clock) -> Self:
        return type(self)(*(stored.where(lambda log: ~clock.is_misdated(log.time)) for stored in self.all))

    def to_learn_from(self) -> Self:
        """The events that stand, and only the latest of a bot's, so that it cannot decide the model."""
        interactions, unclicked = (stored.keep(~stored.log.is_excess) for stored in (self.interactions, self.unclicked))
        return type(self)(interactions.standing(), unclicked, self.anonymous.keep(self.anonymous.log.grade > 0))

    def padded(self, n_users: int) -> Self:
        return type(self)(self.interactions.padded(n_users), self.unclicked.padded(n_users), self.anonymous)

    def without_anonymous(self) -> Self:
        return replace(self, anonymous=self.anonymous.between(0, 0))

    def of_users(self, users: Tensor) -> Self:
        return type(self)(self.interactions.histories(users), self.unclicked.histories(users), self.anonymous)


def _sorted_shards(rows: EventRows, wanted: Tensor, n_users: int, seed: int) -> Iterator[StoredEvents]:
    first = 0
    for places, end in ranges(rows.user, wanted, spill.ROWS_IN_MEMORY):
        shard, end = rows.take(places), min(end, n_users)
        yield StoredEvents.of(replace(shard, user=shard.user - first), end - first, seed)
        first = end


def _parts(rows: EventRows, clicked: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Which rows belong in each part of a store."""
    known = rows.user >= 0
    return clicked & known, ~clicked & known, clicked & ~known


def _divide(rows: EventRows, clicked: Tensor, n_users: int) -> list[tuple[EventRows, int]]:
    interactions, unclicked, nobodys = map(rows.where, _parts(rows, clicked))
    return [(interactions, n_users), (unclicked, n_users), (replace(nobodys, user=torch.zeros_like(nobodys.user)), 1)]

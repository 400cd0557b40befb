"""An event store that grows at the cost of its new events: a base, and the histories that have changed since."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Self

import torch
from torch import Tensor

from recsys.data.dating import Timeline
from recsys.data.store import EventStore
from recsys.data.stored_events import EventRows, StoredEvents
from recsys.tensors import spill
from recsys.tensors.keys import in_order, occurrences
from recsys.tensors.ragged import lookup, offsets_of, true_at

ID_ENDINGS = 2**22  # a table of the wanted ids' last bits spares sorting all the others


@dataclass(frozen=True)
class SegmentedStore:
    base: EventStore  # it lacks the users who came later
    users: Tensor  # in order: those whose histories have changed
    changed: EventStore  # their whole histories, and the anonymous events that the base lacks
    n_users: int

    @classmethod
    def of(cls, store: EventStore) -> Self:
        nobody = store.interactions.log.offsets[:0]
        return cls(store, nobody, store.of_users(nobody).without_anonymous(), store.n_users)

    def __len__(self) -> int:
        return len(self.base) + self.n_added

    @cached_property
    def n_added(self) -> int:
        """The events that the base lacks."""
        users, logs = self._in_base, (self.base.interactions.log, self.base.unclicked.log)
        return len(self.changed) - sum(int((log.offsets[users + 1] - log.offsets[users]).sum()) for log in logs)

    @property
    def _in_base(self) -> Tensor:
        return self.users[self.users < self.base.n_users]

    def total(self, count: Callable[[EventStore], Tensor]) -> Tensor:
        """`count(self.whole)`, for a count that adds up over events."""
        replaced = self.base.of_users(self._in_base).without_anonymous()
        return count(self.base) + count(self.changed) - count(replaced)

    @cached_property
    def lengths(self) -> Tensor:
        """[users], of their interactions."""
        lengths = self.base.interactions.log.lengths
        lengths = torch.constant_pad_nd(lengths, (0, self.n_users - len(lengths)))
        return lengths.index_copy_(0, self.users, self.changed.interactions.log.lengths)

    @cached_property
    def timeline(self) -> Timeline:
        logs = (self.base.interactions.log, self.base.unclicked.log)
        old = in_order(torch.cat([log.histories(self._in_base).time for log in logs]))
        times = torch.cat([stored.log.time for stored in self.changed.all])
        n_held = torch.searchsorted(old, times, right=True) - torch.searchsorted(old, times)
        return self.base.timeline.plus(times[occurrences(times) >= n_held])

    def locate(self, users: Tensor) -> tuple[EventStore, Tensor]:
        """A store that has these users' histories, and their rows in it. User -1 has no events."""
        if not self.users.shape[0] and self.n_users == self.base.n_users:
            return self.base, users
        place = torch.searchsorted(self.users, users)
        is_changed = lookup(self._users_and_end, place) == users
        if is_changed.all():
            return self.changed, place
        in_base = users.masked_fill(is_changed | (users >= self.base.n_users), -1)
        if not is_changed.any():
            return self.base, in_base
        old, new = self.base.of_users(in_base), self.changed.of_users(place[is_changed])
        both = EventStore(
            old.interactions.with_users_of(new.interactions), old.unclicked.with_users_of(new.unclicked), new.anonymous
        )
        return both, torch.where(is_changed, len(users) + is_changed.cumsum(0) - 1, torch.arange(len(users)))

    @cached_property
    def _users_and_end(self) -> Tensor:
        return torch.constant_pad_nd(self.users, (0, 1), self.n_users)

    def of_users(self, users: Tensor) -> EventStore:
        """With no anonymous events."""
        store, rows = self.locate(users)
        return store.of_users(rows).without_anonymous()

    def active_since(self, time: int, but_for: Tensor) -> EventStore:
        """The histories of the other users who have an interaction from that time on, and the anonymous events."""

        def is_active(store: EventStore) -> Tensor:
            log = store.interactions.log
            has_any = log.lengths > 0
            return has_any & (lookup(log.time, (log.offsets[1:] - 1).clamp_(min=0)) >= time) if log else has_any

        active = torch.constant_pad_nd(is_active(self.base), (0, self.n_users - self.base.n_users))
        active = active.index_copy_(0, self.users, is_active(self.changed)).index_fill_(0, but_for, False)
        old, new = (store.anonymous.keep(store.anonymous.log.time >= time) for store in (self.base, self.changed))
        return replace(self.of_users(true_at(active)), anonymous=old.with_users_of(new).as_one_user())

    def changes_since(self, earlier: Self) -> tuple[Tensor, EventStore]:
        """The users with other events than they had; and their histories, with the new anonymous events."""
        places = true_at(earlier.padded(self.n_users).of_users(self.users).sizes != self.changed.sizes)
        anonymous = self.changed.anonymous
        anonymous = anonymous.keep(~earlier.changed.anonymous.holds(anonymous.rows, timed=True))
        return self.users[places], replace(self.changed.of_users(places), anonymous=anonymous)

    def holders_of(self, ids: Tensor) -> Tensor:
        """At least the users who have an event with one of these ids, of which 0 is none."""
        if not len(ids := ids[ids != 0]):
            return ids
        has_ending = torch.zeros(ID_ENDINGS, dtype=torch.bool).index_fill_(0, ids % ID_ENDINGS, True)

        def holders(stored: StoredEvents) -> Tensor:
            parts = stored.details.id.split(spill.ROWS_IN_MEMORY)
            alike = true_at(torch.cat([lookup(has_ending, part & (ID_ENDINGS - 1)) for part in parts]))
            return stored.log.users_of(alike[torch.isin(stored.details.id[alike], ids)])

        changed = (self.users[holders(stored)] for stored in self.changed.all[:2])
        return torch.cat([*map(holders, self.base.all[:2]), *changed])

    def padded(self, n_users: int) -> Self:
        return self if n_users == self.n_users else replace(self, n_users=n_users)

    def with_histories(self, users: Tensor, histories: EventStore) -> Self:
        """In place of those that they had. `users` are in order."""
        kept = true_at(~torch.isin(self.users, users))
        users, order = torch.cat([self.users[kept], users]).sort()
        old = self.changed.of_users(kept)
        interactions, unclicked = (
            ours.with_users_of(theirs).histories(order)
            for ours, theirs in zip(old.all[:2], histories.all[:2], strict=True)
        )
        return replace(self, users=users, changed=EventStore(interactions, unclicked, old.anonymous))

    def with_anonymous(self, rows: EventRows, timed: bool, seed: int) -> Self:
        """With those of these events that it does not hold yet."""
        if not len(rows):
            return self
        rows, known = replace(rows, user=torch.zeros_like(rows.user)), self.base.anonymous
        # A copy is told by its number among its like, and those may lie in both segments.
        is_related = (known.log.time >= rows.time.min()) & (known.log.time <= rows.time.max()) & timed
        if len(ids := rows.details.id[rows.details.id != 0]):
            is_related |= torch.isin(known.details.id, ids)
        related = known.keep(is_related).with_users_of(self.changed.anonymous).as_one_user()
        fresh = EventRows.join([self.changed.anonymous.rows, rows.where(~related.holds(rows, timed))])
        return replace(self, changed=replace(self.changed, anonymous=StoredEvents.of(fresh, 1, seed)))

    @cached_property
    def whole(self) -> EventStore:
        """As one store. Once anything has changed, that is a copy of the log."""
        if not len(self.users) and not len(self.changed):
            return self.base.padded(self.n_users)
        anonymous = self.base.anonymous
        if len(self.changed.anonymous.log):
            anonymous = anonymous.with_users_of(self.changed.anonymous).as_one_user().by_time()
        if len(self) <= spill.ROWS_IN_MEMORY:
            return replace(self.of_users(torch.arange(self.n_users)), anonymous=anonymous)
        interactions = StoredEvents.on_disk(self._shards(attrgetter("interactions")))
        return EventStore(interactions, StoredEvents.on_disk(self._shards(attrgetter("unclicked"))), anonymous)

    def _shards(self, part_of: Callable[[EventStore], StoredEvents]) -> Iterator[StoredEvents]:
        base, changed = part_of(self.base).padded(self.n_users), part_of(self.changed)
        lengths = base.log.lengths.index_copy(0, self.users, changed.log.lengths)
        for first, last in spill.row_ranges(offsets_of(lengths)):
            start, stop = torch.searchsorted(self.users, torch.tensor([first, last])).tolist()
            rows = torch.arange(last - first)
            rows[self.users[start:stop] - first] = last - first + torch.arange(stop - start)
            yield base.user_range(first, last).with_users_of(changed.user_range(start, stop)).histories(rows)

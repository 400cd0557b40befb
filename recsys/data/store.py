"""The event store. It keeps what tells events apart, so that overlapping exports do not count twice."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from recsys.data.dating import Timeline
from recsys.data.features import Features
from recsys.data.log import Clock, EventLog
from recsys.data.splits import Cutoff
from recsys.data.standing import still_stands
from recsys.ingest.events import Events
from recsys.tensors import spill
from recsys.tensors.containers import Rows, Tensors
from recsys.tensors.hashing import mixed, scramble
from recsys.tensors.keys import occurrences, pair_key, ranges
from recsys.tensors.ragged import lookup, offsets_of, spans, sum_by, true_at


@dataclass(frozen=True)
class EventDetails(Rows):
    """What is kept of an event besides its item, time and grade."""

    type: Tensor  # int16, a hash of its event_type, or 0
    id: Tensor  # a hash of its event_id, or 0
    order_id: Tensor  # int32, a hash of its order_id, or 0
    context: Features


@dataclass(frozen=True)
class EventRows(Rows):
    """Events in any order, with row numbers for ids."""

    user: Tensor  # -1 for nobody
    item: Tensor
    time: Tensor
    grade: Tensor
    code: Tensor
    details: EventDetails

    @classmethod
    def of(cls, events: Events, user: Tensor, item: Tensor, context: Features) -> Self:
        """`user` and `item` are the rows of the events' ids. Without timestamps, each user's events are in order."""
        time = occurrences(user) if events.time is None else events.time
        return cls(
            user, item, time, events.grade, events.code, EventDetails(events.type, events.id, events.order_id, context)
        )

    def __len__(self) -> int:
        return len(self.user)

    def where(self, wanted: Tensor) -> Self:
        return self if wanted.all() else self.take(true_at(wanted))


@dataclass(frozen=True)
class StoredEvents(Tensors):
    log: EventLog
    details: EventDetails  # in the log's order

    @classmethod
    def of(cls, rows: EventRows, n_users: int, seed: int) -> Self:
        offsets, order = offsets_of(torch.bincount(rows.user, minlength=n_users)), _in_order(rows, seed)
        log = EventLog(offsets, *(lookup(column, order) for column in (rows.item, rows.time, rows.grade, rows.code)))
        return cls(log, rows.details.take(order))

    @classmethod
    def on_disk(cls, shards: Iterable[Self]) -> Self:
        """The users of one shard after those of another."""
        whole = spill.spilled(shard._with_offsets(shard.log.lengths) for shard in shards)
        return whole._with_offsets(offsets_of(whole.log.offsets))

    def _with_offsets(self, offsets: Tensor) -> Self:
        return replace(self, log=replace(self.log, offsets=offsets))

    def as_one_user(self) -> Self:
        return self._with_offsets(self.log.offsets[[0, -1]])

    def by_time(self) -> Self:
        """For one user's events."""
        order = self.log.time.argsort(stable=True)
        return self.map(lambda column: column if column is self.log.offsets else lookup(column, order))

    def with_users_of(self, other: Self) -> Self:
        return type(self)(self.log.with_users_of(other.log), EventDetails.join([self.details, other.details]))

    def between(self, first: int, last: int) -> Self:
        """These events as one user's, with no copy."""
        events = self._with_offsets(self.log.offsets[:0]).map(lambda column: column[first:last])
        return events._with_offsets(self.log.offsets.new_tensor([0, len(events.log)]))

    def user_range(self, first: int, last: int) -> Self:
        """With no copy of their events."""
        offsets = self.log.offsets[first : last + 1]
        return self.between(int(offsets[0]), int(offsets[-1]))._with_offsets(offsets - offsets[0])

    @property
    def rows(self) -> EventRows:
        return EventRows(self.log.user, *self.log.columns, self.details)

    def histories(self, users: Tensor) -> Self:
        log = self.log.histories(users)
        return type(self)(log, self.details.take(spans(lookup(self.log.offsets, users.clamp(min=0)), log.lengths)[1]))

    def keep(self, wanted: Tensor) -> Self:
        if len(wanted) > spill.ROWS_IN_MEMORY:
            return self if wanted.all() else self.on_disk(self._kept_shards(wanted))
        return self._keep_in_memory(wanted)

    def _keep_in_memory(self, wanted: Tensor) -> Self:
        log = self.log.keep(wanted)
        return self if log is self.log else type(self)(log, self.details.take(true_at(wanted)))

    def _kept_shards(self, wanted: Tensor) -> Iterator[Self]:
        offsets = self.log.offsets
        for first, last in spill.row_ranges(offsets):
            yield self.user_range(first, last)._keep_in_memory(wanted[offsets[first] : offsets[last]])

    def where(self, is_wanted: Callable[[EventLog], Tensor]) -> Self:
        """`is_wanted` marks events, and is given whole histories."""
        return self.keep(
            torch.cat([is_wanted(self.user_range(*users).log) for users in spill.row_ranges(self.log.offsets)])
        )

    def standing(self) -> Self:
        stands = still_stands(self.log)
        return self if stands is None else self.keep(stands)

    def plus(self, rows: EventRows, n_users: int, timed: bool, seed: int) -> Self:
        if len(fresh := rows.where(~self.holds(rows, timed))):
            return self.of(EventRows.join([self.rows, fresh]), n_users, seed)
        return self.padded(n_users)

    def padded(self, n_users: int) -> Self:
        """With more users, who have no events."""
        n_new = n_users - self.log.n_users
        return self._with_offsets(torch.constant_pad_nd(self.log.offsets, (0, n_new), len(self.log))) if n_new else self

    def holds(self, rows: EventRows, timed: bool) -> Tensor:
        named = rows.details.id != 0
        held = named.clone()
        if named.any():  # the lines of an order may share an id
            alike = true_at(torch.isin(self.details.id, rows.details.id[named]))
            held &= torch.isin(mixed(rows.details.id, rows.item), mixed(self.details.id[alike], self.log.item[alike]))
        if not timed or not len(rows):
            return held
        known = self.rows.where((self.log.time >= rows.time.min()) & (self.log.time <= rows.time.max()))
        # Two events with different ids are different events, however alike.
        for asked, among in ((~named, known), (named & ~held, known.where(known.details.id == 0))):
            held[asked] = _is_among(rows.where(asked), among)
        return held


def _is_among(rows: EventRows, known: EventRows) -> Tensor:
    """By user, item, time, type and occurrence number. An event without a type matches one of any type."""

    def count(keys: Tensor, stock: Tensor) -> Tensor:
        stock = stock.sort().values
        return torch.searchsorted(stock, keys, right=True) - torch.searchsorted(stock, keys)

    ours, theirs = (mixed(part.user, part.item, part.time) for part in (rows, known))
    our_type, their_type = rows.details.type.long(), known.details.type.long()
    typed = count(mixed(ours, our_type), mixed(theirs, their_type)) + count(ours, theirs[their_type == 0])
    return occurrences(mixed(ours, our_type)) < torch.where(our_type == 0, count(ours, theirs), typed)


def _in_order(rows: EventRows, seed: int) -> Tensor:
    user, time = rows.user, rows.time
    if (time[1:] >= time[:-1]).all():
        order = user.int().argsort(stable=True)
    else:
        order = time.argsort(stable=True)
        order = lookup(order, lookup(user.int(), order).argsort(stable=True))
    time, user = lookup(time, order), lookup(user, order)
    starts = (time != time.roll(1)) | (user != user.roll(1))
    # Events that share a time are a basket. A hash orders them, since the item's id or the file's
    # order would plant a pattern that serving never sees.
    places = true_at(~(starts & starts.roll(-1)))
    tied, basket = rows.take(lookup(order, places)), lookup(starts, places).cumsum(0)
    rest = mixed(
        tied.details.id ^ tied.details.order_id, tied.details.type.long(), *tied.details.context.tokens.long().unbind(1)
    )
    by_grade = tied.grade.view(torch.int32).long() << 32 | rest & 0xFFFFFFFF
    within = by_grade.argsort(stable=True)
    # The salt is the basket's own contents, so the order is the same in the whole log and in any batch.
    salt = lookup(sum_by(basket, mixed(tied.item, tied.time), len(basket) + 1), basket)
    within = within[pair_key(basket, scramble(salt + tied.item, seed))[within].argsort(stable=True)]
    return order.index_copy_(0, places, order[places[within]])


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

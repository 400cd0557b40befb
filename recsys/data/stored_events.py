"""Events in order, with what tells them apart, so that overlapping exports do not count twice."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from recsys.data.features import Features
from recsys.data.log import EventLog
from recsys.data.standing import still_stands
from recsys.ingest.events import Events
from recsys.tensors import spill
from recsys.tensors.containers import Rows, Tensors
from recsys.tensors.hashing import mixed, scramble
from recsys.tensors.keys import occurrences, pair_key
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

"""Logs that remember what tells their events apart, so that overlapping exports do not count twice."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from recsys.data.features import Features
from recsys.data.log import EventLog
from recsys.ingest.events import Events
from recsys.tensors.containers import Rows, Tensors
from recsys.tensors.hashing import mixed, scramble
from recsys.tensors.keys import occurrences, pair_key
from recsys.tensors.ragged import lookup, offsets_of, spans, sum_by, true_at

EXCESS, LEAST_EXCESSIVE = 20, 1000  # times a long history, and events


@dataclass(frozen=True)
class Marks(Rows):
    """What is kept of an event besides its item, time and grade."""

    type: Tensor  # int16, a hash of its event_type, or 0
    id: Tensor  # a hash of its event_id, or 0
    context: Features


@dataclass(frozen=True)
class Entries(Rows):
    """Events in any order, with row numbers for ids."""

    user: Tensor  # -1 for nobody
    item: Tensor
    time: Tensor
    grade: Tensor
    marks: Marks

    @classmethod
    def of(cls, events: Events, user: Tensor, item: Tensor, context: Features) -> Self:
        """`user` and `item` are the rows of the events' ids."""
        time = torch.zeros_like(item) if events.time is None else events.time
        return cls(user, item, time, events.grade, Marks(events.type, events.id, context))

    def __len__(self) -> int:
        return len(self.user)

    def where(self, wanted: Tensor) -> Self:
        return self if wanted.all() else self.take(true_at(wanted))


@dataclass(frozen=True)
class Ledger(Tensors):
    log: EventLog
    marks: Marks  # in the log's order

    @classmethod
    def of(cls, entries: Entries, n_users: int, seed: int) -> Self:
        offsets, order = offsets_of(torch.bincount(entries.user, minlength=n_users)), _in_order(entries, seed)
        log = EventLog(offsets, *(lookup(column, order) for column in (entries.item, entries.time, entries.grade)))
        return cls(log, entries.marks.take(order))

    @property
    def entries(self) -> Entries:
        return Entries(self.log.user, self.log.item, self.log.time, self.log.grade, self.marks)

    def histories(self, users: Tensor) -> Self:
        log = self.log.histories(users)
        return type(self)(log, self.marks.take(spans(lookup(self.log.offsets, users.clamp(min=0)), log.lengths)[1]))

    def keep(self, wanted: Tensor) -> Self:
        return type(self)(self.log.keep(wanted), self.marks.take(true_at(wanted)))

    def plus(self, entries: Entries, n_users: int, timed: bool, seed: int) -> Self:
        if len(fresh := entries.where(~self._holds(entries, timed))):
            return self.of(Entries.join([self.entries, fresh]), n_users, seed)
        return self.padded(n_users)

    def padded(self, n_users: int) -> Self:
        """With more users, who have no events."""
        offsets = torch.constant_pad_nd(self.log.offsets, (0, n_users - self.log.n_users), len(self.log))
        return replace(self, log=replace(self.log, offsets=offsets))

    def _holds(self, entries: Entries, timed: bool) -> Tensor:
        named = entries.marks.id != 0
        held = named & torch.isin(entries.marks.id, self.marks.id[self.marks.id != 0]) if named.any() else named.clone()
        if not timed or not len(entries):
            return held
        known = self.entries.where(self.log.time >= entries.time.min())
        # Two events with different ids are different events, however alike.
        for asked, among in ((~named, known), (named & ~held, known.where(known.marks.id == 0))):
            held[asked] = _is_among(entries.where(asked), among)
        return held


def _is_among(entries: Entries, known: Entries) -> Tensor:
    """By user, item, time, type and occurrence number. An event without a type matches one of any type."""

    def count(keys: Tensor, stock: Tensor) -> Tensor:
        stock = stock.sort().values
        return torch.searchsorted(stock, keys, right=True) - torch.searchsorted(stock, keys)

    ours, theirs = (mixed(part.user, part.item, part.time) for part in (entries, known))
    our_type, their_type = entries.marks.type.long(), known.marks.type.long()
    typed = count(mixed(ours, our_type), mixed(theirs, their_type)) + count(ours, theirs[their_type == 0])
    return occurrences(mixed(ours, our_type)) < torch.where(our_type == 0, count(ours, theirs), typed)


def _in_order(entries: Entries, seed: int) -> Tensor:
    user, time = entries.user, entries.time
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
    tied, basket = entries.take(lookup(order, places)), lookup(starts, places).cumsum(0)
    rest = mixed(tied.marks.id, tied.marks.type.long(), *tied.marks.context.tokens.long().unbind(1))
    by_grade = tied.grade.view(torch.int32).long() << 32 | rest & 0xFFFFFFFF
    within = by_grade.argsort(stable=True)
    # The salt is the basket's own contents, so the order is the same in the whole log and in any batch.
    salt = lookup(sum_by(basket, mixed(tied.item, tied.time), len(basket) + 1), basket)
    within = within[pair_key(basket, scramble(salt + tied.item, seed))[within].argsort(stable=True)]
    return order.index_copy_(0, places, order[places[within]])


@dataclass(frozen=True)
class Ledgers(Tensors):
    taken: Ledger  # users' histories
    passed: Ledger  # shown to a user, and not clicked
    anonymous: Ledger  # taken by nobody known, as one user's; these count toward popularity alone

    @classmethod
    def of(cls, entries: Entries, clicked: Tensor, n_users: int, timed: bool, seed: int) -> Self:
        """From events in any order; unless `timed`, from each user's events oldest first."""
        entries = entries if timed else replace(entries, time=occurrences(entries.user))
        return cls(*(Ledger.of(*part, seed) for part in _divide(entries, clicked, n_users)))

    def plus(self, entries: Entries, clicked: Tensor, n_users: int, timed: bool, seed: int) -> Self:
        """With those of one export's events that they do not hold yet."""
        if not timed:
            ends = [ledger.log.latest(ledger.log.time, 1, -1).squeeze(1) for ledger in (self.taken, self.passed)]
            following = torch.constant_pad_nd(torch.maximum(*ends) + 1, (0, n_users + 1 - len(ends[0])))
            entries = replace(entries, time=following[entries.user] + occurrences(entries.user))
        parts = zip(self.all, _divide(entries, clicked, n_users), strict=True)
        return type(self)(*(ledger.plus(*part, timed, seed) for ledger, part in parts))

    @property
    def all(self) -> tuple[Ledger, Ledger, Ledger]:
        return self.taken, self.passed, self.anonymous

    def __len__(self) -> int:
        return sum(len(ledger.log) for ledger in self.all)

    def shown(self, seed: int) -> Ledger:
        """All that users were shown, with 1 or 0 for its grade."""
        labelled = (
            replace(ledger.entries, grade=torch.full_like(ledger.log.grade, label))
            for ledger, label in ((self.taken, 1), (self.passed, 0))
        )
        return Ledger.of(Entries.join(list(labelled)), self.taken.log.n_users, seed)

    def before(self, time: int) -> Self:
        return type(self)(*(ledger.keep(ledger.log.time < time) for ledger in self.all))

    def without_excess(self) -> Self:
        """With only the latest events of a history that is far longer than any person's, to learn and count from."""

        def trimmed(ledger: Ledger) -> Ledger:
            limit = max(EXCESS * ledger.log.busy_length, LEAST_EXCESSIVE)
            return ledger if ledger.log.longest <= limit else ledger.keep(ledger.log.steps_back < limit)

        return type(self)(trimmed(self.taken), trimmed(self.passed), self.anonymous)

    def padded(self, n_users: int) -> Self:
        return type(self)(self.taken.padded(n_users), self.passed.padded(n_users), self.anonymous)

    def of_users(self, users: Tensor) -> Self:
        return type(self)(self.taken.histories(users), self.passed.histories(users), self.anonymous)


def _divide(entries: Entries, clicked: Tensor, n_users: int) -> list[tuple[Entries, int]]:
    known = entries.user >= 0
    nobodys = entries.where(clicked & ~known)
    return [
        (entries.where(clicked & known), n_users),
        (entries.where(~clicked & known), n_users),
        (replace(nobodys, user=torch.zeros_like(nobodys.user)), 1),
    ]

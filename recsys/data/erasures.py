"""Who was erased, in a form that lists no id, and how to keep their old events out."""

from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa
import torch
from torch import Tensor

from recsys.data.dataset import Dataset
from recsys.data.dating import ZONE_AHEAD
from recsys.data.entities import Users
from recsys.data.ids import IdMap
from recsys.data.store import EventStore
from recsys.ingest.events import Events
from recsys.ingest.ids import by_code, canonical, fingerprints
from recsys.ingest.keyed import KeyedTable
from recsys.ingest.times import NEVER, wall_clock
from recsys.tensors.containers import Rows
from recsys.tensors.hashing import mixed
from recsys.tensors.ragged import lookup, true_at

ERASED = "of an erased person"
_USER_SALTS, _SESSION_SALTS = (1, 2), (3, 4)  # model folders hold the keys, so these must never change


@dataclass(frozen=True)
class Erasures(Rows):
    """An id can be tested against them, but not read from them."""

    key: Tensor  # sorted
    until: Tensor  # its events up to this time are gone

    @classmethod
    def none(cls) -> Self:
        return cls(*torch.zeros(2, 0, dtype=torch.long))

    @classmethod
    def as_of_now(cls, users: pa.Array, sessions: Tensor) -> Self:
        """`sessions` are hashes. A time without a zone is read as UTC, so an old event may seem hours ahead."""
        key = torch.cat([_keys(fingerprints(users), _USER_SALTS), _keys(sessions, _SESSION_SALTS)])
        return cls.none().plus(cls(key, torch.full_like(key, wall_clock() + ZONE_AHEAD)))

    def __len__(self) -> int:
        return len(self.key)

    def plus(self, more: Self) -> Self:
        if not more:
            return self
        both = self.join([self, more])
        key, place = both.key.unique(return_inverse=True)
        return type(self)(key, torch.full_like(key, NEVER).scatter_reduce_(0, place, both.until, "amax"))

    def with_sessions(self, sessions: Tensor, until: Tensor) -> Self:
        return self.plus(type(self)(_keys(sessions, _SESSION_SALTS), until))

    def without(self, users: pa.Array) -> Self:
        return self.take(true_at(~torch.isin(self.key, _keys(fingerprints(users), _USER_SALTS))))

    def of_users(self, ids: pa.Array) -> Tensor:
        """`until` for each, or NEVER for one who was not erased."""
        if pa.types.is_dictionary(ids.type):
            return by_code(ids, self.of_users(ids.dictionary), NEVER)
        return self._until(_keys(fingerprints(canonical(ids)), _USER_SALTS))

    def of_sessions(self, hashes: Tensor) -> Tensor:
        return self._until(_keys(hashes, _SESSION_SALTS)).masked_fill_(hashes == 0, NEVER)

    def _until(self, keys: Tensor) -> Tensor:
        if not self:
            return torch.full_like(keys, NEVER)
        place = torch.searchsorted(self.key[:-1], keys)
        return lookup(self.until, place).masked_fill_(lookup(self.key, place) != keys, NEVER)

    def from_events(self, events: Events) -> Events:
        """Without theirs, or the anonymous ones of the sessions that these events show to be theirs."""
        if not self:
            return events
        erasures, logins, timed = self, events.logins, events.time is not None
        if logins:
            until = self.of_users(logins.user)
            is_theirs = is_erased(until, logins.order, timed)
            erasures, logins = self.with_sessions(logins.session[is_theirs], until[is_theirs]), logins.where(~is_theirs)
        until = torch.maximum(self.of_users(events.user), erasures.of_sessions(events.session))
        return events.dropping(is_erased(until, events.order, timed), ERASED, logins or None)

    def from_users(self, keyed: KeyedTable, active: IdMap) -> KeyedTable:
        """Without their rows, but for those who have come back, and so are among the `active`."""
        if not self:
            return keyed
        return keyed.dropping((self.of_users(keyed.ids) > NEVER) & (active.rows(keyed.ids) < 0), "erased users")

    def name_any(self, users: Users, rows: Tensor) -> bool:
        """Whether any of these users or sessions was erased."""
        until = torch.maximum(self.of_users(users.ids.text(rows)), self.of_sessions(users.session[rows]))
        return bool((until > NEVER).any())

    def from_data(self, data: Dataset) -> tuple[Dataset, Tensor] | None:
        """The data without them, and the rows of the users who stay. None if it holds nothing of theirs."""
        if not self:
            return None
        logins, timed, until = data.logins, data.schema.timed, self.of_users(data.users.ids.all_text())
        is_theirs = is_erased(until[logins.user], logins.order, timed)
        erasures = self.with_sessions(logins.session[is_theirs], until[logins.user[is_theirs]])
        until = torch.maximum(until, erasures.of_sessions(data.users.session))
        if not (until > NEVER).any():
            return None
        interactions, unclicked = (
            stored.keep(~is_erased(lookup(until, stored.log.user), stored.log.time, timed))
            for stored in (data.store.interactions, data.store.unclicked)
        )
        store, logins = EventStore(interactions, unclicked, data.store.anonymous), logins.take(true_at(~is_theirs))
        stays = (until == NEVER) | (interactions.log.lengths + unclicked.log.lengths > 0)
        if stays.index_fill_(0, logins.user, True).all() and len(store) == len(data.store) and not is_theirs.any():
            return None
        return _only_users(replace(data.with_store(store), logins=logins), true_at(stays)), true_at(stays)


def is_erased(until: Tensor, times: Tensor, timed: bool) -> Tensor:
    """A later event is that of someone who has come back. Without timestamps, or in the future, none is later."""
    is_later = (times > until) & (times <= wall_clock() + ZONE_AHEAD) & timed
    return (until > NEVER) & ~is_later


def _keys(hashes: Tensor, salts: tuple[int, int]) -> Tensor:
    """Either hash alone could be run backwards."""
    first, second = (mixed(hashes.new_tensor(salt), hashes) for salt in salts)
    return first ^ second


def _only_users(data: Dataset, rows: Tensor) -> Dataset:
    users = Users(data.users.ids.kept(rows), data.users.features.take(rows), data.users.session[rows])
    new_row = torch.full((len(data.users.ids),), -1).index_copy_(0, rows, torch.arange(len(rows)))[data.logins.user]
    logins = replace(data.logins, user=new_row).take(true_at(new_row >= 0))
    return replace(data.with_store(data.store.of_users(rows)), users=users, logins=logins)

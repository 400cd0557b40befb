"""Whose events are whose. A login gives the session's earlier anonymous events to the user."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.data.entities import Users
from recsys.data.features import FeatureSet
from recsys.data.store import EventStore
from recsys.data.stored_events import EventRows
from recsys.ingest.events import Events
from recsys.ingest.ids import fingerprints
from recsys.ingest.sessions import LoginRows, prefixed, session_names
from recsys.ingest.times import NEVER
from recsys.tensors.containers import Rows
from recsys.tensors.ragged import true_at


@dataclass(frozen=True)
class Logins(Rows):
    """By session and time. Of one user's logins in a row, only the last is kept."""

    session: Tensor  # a hash of its id
    order: Tensor  # the time; without timestamps, the place in the file that is being read, or else NEVER
    user: Tensor

    @classmethod
    def none(cls) -> Self:
        return cls(*torch.zeros(3, 0, dtype=torch.long))

    @classmethod
    def of(cls, rows: LoginRows | None, row_of: Callable[[pa.Array], Tensor]) -> Self:
        if rows is None:
            return cls.none()
        logins = cls(rows.session, rows.order, row_of(rows.user))
        return cls.none().plus(logins.take(logins.user.argsort(stable=True)))  # a tie must not turn on the file's order

    def plus(self, later: Self) -> Self:
        if not len(later.user):
            return self
        both = self.join([self, later])
        both = both.take(_by_session(both.session, both.order))
        is_last = (both.session != both.session.roll(-1)) | (both.user != both.user.roll(-1))
        return both.take(true_at(is_last.index_fill_(0, torch.tensor(len(is_last) - 1), True)))

    def stored(self, timed: bool) -> Self:
        """A place in one file says nothing of the next."""
        return self if timed else replace(self, order=torch.full_like(self.order, NEVER))

    def owners(self, sessions: Tensor) -> Tensor:
        """The row of the user who last logged in to each, or -1."""
        if not len(self.user):
            return torch.full_like(sessions, -1)
        at = torch.searchsorted(self.session, sessions, right=True) - 1
        return self.user[at].masked_fill_(self.session[at] != sessions, -1)

    def attributed(self, user: Tensor, session: Tensor, order: Tensor) -> Tensor:
        """Each event's user: for one with a `session`, whoever logged in to that next."""
        if not len(self.user) or not len(events := true_at(session != 0)):
            return user
        by_session = _by_session(torch.cat([session[events], self.session]), torch.cat([order[events], self.order]))
        is_login = by_session >= len(events)
        events, following = events[by_session[~is_login]], is_login.cumsum(0)[~is_login]
        is_claimed = torch.constant_pad_nd(self.session, (0, 1))[following] == session[events]
        return user.index_copy(0, events[is_claimed], self.user[following[is_claimed]])


def _by_session(session: Tensor, order: Tensor) -> Tensor:
    by_order = order.argsort(stable=True)
    return by_order[session[by_order].argsort(stable=True)]


def identify(events: Events, users: Users, features: FeatureSet, earlier: Logins) -> tuple[Users, Tensor, Logins]:
    """The users with those of the events added, each event's row among them, and the events' logins."""
    ids = users.ids.extended(events.user)
    ids = ids.extended(events.logins.user) if events.logins else ids
    logins, own = Logins.of(events.logins, ids.rows), ids.rows(events.user)
    user = earlier.plus(logins).attributed(own, events.session, events.order)
    session = events.session * (user == own)
    if len(logins.user) or len(earlier.user):  # a new session whose events have all gone to users needs no row
        used = torch.cat([user, logins.user]).unique()
        used = used[used >= len(users.ids)]
        names, row_of = ids.text(used), torch.arange(len(ids) + 1).index_fill_(0, torch.tensor(len(ids)), -1)
        ids = users.ids.extended(names)
        row_of[used] = ids.rows(names)
        user, logins = row_of[user], replace(logins, user=row_of[logins.user])
    users, anonymous = users.grown(ids, features), true_at(session != 0)
    return replace(users, session=users.session.index_copy(0, user[anonymous], session[anonymous])), user, logins


def handed_over(store: EventStore, session_of: Tensor, logins: Logins, timed: bool, seed: int) -> EventStore:
    """With sessions' stored events given to the users of these new logins. `session_of` is by user."""
    if not torch.isin(session_of[session_of != 0], logins.session).any():
        return store
    kept, moved = [], []
    for stored in (store.interactions, store.unclicked):
        rows = stored.rows
        user = logins.attributed(
            rows.user, session_of[rows.user], rows.time if timed else torch.full_like(rows.time, -1)
        )
        kept.append(stored.keep(user == rows.user))
        moved.append(replace(rows, user=user).where(user != rows.user))
    rows = EventRows.join(moved)
    clicked, order = torch.arange(len(rows)) < len(moved[0]), rows.time.argsort(stable=True)
    return replace(store, interactions=kept[0], unclicked=kept[1]).plus(
        rows.take(order), clicked[order], len(session_of), timed, seed
    )


def known_session_names(known: Users, has_users: bool, sessions: pa.Array, users: pa.Array | None) -> pa.Array:
    """`session_names` for a model: a session keeps the id that it has there, and never takes a user's."""
    others = pa.array([], sessions.type) if users is None else users
    names = session_names(sessions, others if has_users or len(others) else None)
    row = known.ids.rows(sessions)
    is_itself = (row >= 0) & (known.session[row] == fingerprints(sessions))
    needs_prefix = (row >= 0) | (known.ids.rows(prefixed(sessions)) >= 0)
    return pc.if_else(
        pa.array(is_itself.numpy()), sessions, pc.if_else(pa.array(needs_prefix.numpy()), prefixed(sessions), names)
    )
